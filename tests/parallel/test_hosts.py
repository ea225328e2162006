"""One replica in two real processes, over loopback."""

import contextlib
import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams, scheduler
from jaxserve.config import EngineOptions
from jaxserve.hosts import links, plans
from jaxserve.text.tokenizer import load_tokenizer
from tests.checkpoints import write_tiny_llama
from tests.engine.test_images import as_url
from tests.parallel.conftest import PROMPTS, ROOMY
from tests.parallel.test_results import write_adapter
from tests.references import load_reference, vision
from tests.server.harness import PATIENCE, Server, ask, fails, tokens
from tests.vision_checkpoints import write_tiny_vision

ONE_BUCKET = ["--dtype=float32", "--kv-cache-tokens=512", "--max-num-seqs=2", "--max-num-batched-tokens=2"]
ENDLESS = {"temperature": 0, "max_tokens": 500, "ignore_eos": True}


class Replica(contextlib.ExitStack):
    def __init__(self, model, *flags, shards=2, follower_model=None, follower_flags=()):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as free:
            flags = [*flags, "-tp", str(shards), "--nnodes=2", f"--master-port={free.getsockname()[1]}"]
        variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(shards // 2)}
        self.leader = self.enter_context(Server(model, *flags, fake=False, variables=variables))
        flags += ["--node-rank=1", "--headless", *follower_flags]
        self.follower = self.enter_context(Server(follower_model or model, *flags, fake=False, variables=variables))

    def ready(self):
        self.leader.ready()
        return self


def complete(server, prompt, **settings):
    body = {"prompt": prompt, "return_token_ids": True, "ignore_eos": "guided_regex" not in settings} | settings
    reply = json.loads(server.http("/v1/completions", body).read())
    assert "choices" in reply, reply
    return reply["choices"]


def test_a_plan_arrives_as_it_left():
    state = scheduler.initial_state(scheduler.Limits(num_pages=64, max_model_len=1024, max_num_batched_tokens=32))
    request = scheduler.Request(request_id="a", prompt_token_ids=[5, 6, 7], params=SamplingParams(logit_bias={3: 1}))
    _, plan = scheduler.schedule(scheduler.submit(state, [request]))
    got = plans.decode(plans.encode(plans.Consider(plan))).plan
    for name in ("rows", "starts", "counts", "samples", "tokens", "new_pages"):
        np.testing.assert_array_equal(getattr(got, name), getattr(plan, name), strict=True)
    assert got.admitted[0].request == request


def test_hosts_compare_their_tokenizers_and_jaxs_share_of_the_card(folder, tmp_path, monkeypatch):
    def settings(model):
        return links._settings(EngineOptions(model=str(model)), load_tokenizer(str(model)))

    def differing(ours, theirs):
        return [key for key in ours if ours[key] != theirs[key]]

    ours, copy, other = settings(folder), *(shutil.copytree(folder, tmp_path / name) for name in "ab")
    assert not differing(ours, settings(copy))
    definition = json.loads((other / "tokenizer.json").read_text())
    definition["model"]["merges"].pop()
    (other / "tokenizer.json").write_text(json.dumps(definition))
    assert differing(ours, settings(other)) == ["the tokenizer's checksum"]
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.123")
    assert differing(ours, settings(copy)) == ["XLA_CLIENT_MEM_FRACTION"]


def test_only_a_connection_with_the_secret_is_taken():
    with links._listen("127.0.0.1", 0) as listener:
        stranger, member = (socket.create_connection(listener.getsockname()) for _ in range(2))
        stranger.sendall(b"b" * 32)
        member.sendall(b"a" * 32)
        connection, _ = links._accept(listener, b"a" * 32)
    with stranger, connection, links._framed(member) as members:
        connection.send_bytes(b"plan")
        assert (members.recv_bytes(), stranger.recv(1)) == (b"plan", b"")


@pytest.mark.slow
def test_two_hosts_equal_transformers_and_a_killed_follower_ends_the_replica(folder):
    with Replica(folder, *ONE_BUCKET, shards=4) as replica:
        leader, case = replica.ready().leader, load_reference("tiny")["cases"][0]
        request = ask(case["prompt_token_ids"], temperature=0, max_tokens=32, ignore_eos=True)
        assert tokens(leader.stub.GenerateStream(request, timeout=PATIENCE)) == case["token_ids"]
        assert leader.stats().compiles_since_ready == 0
        stream = leader.stub.GenerateStream(ask(**ENDLESS), timeout=PATIENCE)
        next(stream)
        replica.follower.process.kill()
        with fails("UNAVAILABLE"):
            list(stream)
        assert leader.exit_status() == 1
        assert "error: host 1 (127.0.0.1) was lost: its connection has closed" in leader.log


@pytest.mark.slow
def test_followers_keep_up_with_seeds_grammars_beams_drafts_and_adapters(folder, tmp_path):
    """If a follower sampled another token, its half of the cache would spoil the leader's logprobs."""
    adapter, drafts = write_adapter(tmp_path, folder), {"method": "ngram", "num_speculative_tokens": 2}
    flags = ["--dtype=float32", "--kv-cache-tokens=512", "--max-num-seqs=2", "--max-num-batched-tokens=4"]
    flags += [f"--lora-modules=a={adapter}", f"--speculative-config={json.dumps(drafts)}"]
    asked = [
        {"temperature": 1, "n": 2},
        {"temperature": 1, "model": "a", "repetition_penalty": 1.2},
        {"temperature": 1, "guided_regex": "( [a-z]{2,5}){30}"},
        {"temperature": 1, "allowed_token_ids": [300, 301]},
        {"use_beam_search": True, "n": 2, "guided_regex": "( [a-z]{2,5}){30}"},
    ]
    with Replica(folder, *flags) as replica, ThreadPoolExecutor() as pool:
        leader = replica.ready().leader
        replies = list(pool.map(lambda its: complete(leader, PROMPTS[1], max_tokens=24, logprobs=0, **its), asked))
        assert leader.stats().accepted_tokens > 0
        leader.process.terminate()
        assert (leader.exit_status(), replica.follower.exit_status()) == (0, 1)
        assert "host 0 has stopped" in replica.follower.log
    with LLM(folder, **ROOMY, lora_modules={"a": adapter}) as llm:
        for settings, choice in ((its, choice) for its, reply in zip(asked, replies, strict=True) for choice in reply):
            ids, params = choice["token_ids"], SamplingParams(max_tokens=1, prompt_logprobs=0)
            (scored,) = llm.generate([PROMPTS[1] + ids], params, adapter=settings.get("model"))
            expected = [entry[i].logprob for i, entry in zip(ids, scored.prompt_logprobs[-len(ids) :], strict=True)]
            assert len(ids) == 24
            np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_images_reach_the_follower_and_a_frozen_one_ends_the_replica(tmp_path):
    model = write_tiny_vision(tmp_path)
    with Replica(model, *ONE_BUCKET) as replica:
        leader = replica.ready().leader
        body = {"messages": vision.conversation(as_url), "temperature": 0, "max_tokens": 8}
        reply = json.loads(leader.http("/v1/chat/completions", body).read())
        replica.follower.process.send_signal(signal.SIGSTOP)
        with fails("UNAVAILABLE"):
            list(leader.stub.GenerateStream(ask(**ENDLESS), timeout=PATIENCE))
        assert leader.exit_status() == 1
        assert "host 1 (127.0.0.1) was lost: it has been silent for 30 s" in leader.log
    with LLM(model, **ROOMY | {"kv_cache_tokens": 512}) as llm:
        (expected,) = llm.chat(vision.conversation(), SamplingParams(temperature=0, max_tokens=8))
    assert reply["choices"][0]["message"]["content"] == expected.outputs[0].text


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["flag", "checkpoint"])
def test_a_followers_fault_is_told_by_the_leader(folder, tmp_path, fault):
    (write_tiny_llama(tmp_path) / "model.safetensors").write_bytes(b"short")
    own = {"follower_flags": ["--tensor-parallel-size=4"]} if fault == "flag" else {"follower_model": tmp_path}
    with Replica(folder, *ONE_BUCKET, **own) as replica:
        assert replica.leader.exit_status() == replica.follower.exit_status() == 1
        told = {"flag": "parallel_size is 2 on host 0, but 4 on host 1", "checkpoint": "host 1 (127.0.0.1) failed: "}
        assert told[fault] in replica.leader.log


@pytest.mark.slow
def test_a_follower_that_hangs_with_the_gil_ends_with_its_leader(folder, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("""
import sys
if "--node-rank=1" in sys.orig_argv:
    from jaxserve.hosts import plans
    from tests.server.fake_engine import hang_with_the_gil
    plans.follow = lambda runner, grammars, receive: hang_with_the_gil(receive())
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Replica(folder, *ONE_BUCKET, "--step-timeout=2") as replica:
        with fails("UNAVAILABLE", "a step hangs"):
            list(replica.ready().leader.stub.GenerateStream(ask(**ENDLESS), timeout=PATIENCE))
        assert replica.leader.exit_status() == 1
        assert replica.follower.exit_status() != 0
