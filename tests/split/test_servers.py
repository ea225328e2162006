"""`jaxserve serve` as context and generation servers: real processes over loopback, some of which are killed."""

import functools
import json
import os
import re
import signal
import socket
import ssl

import grpc
import numpy as np
import pytest
import trustme
from tritonclient.utils import InferenceServerException

from jaxserve.v1.inference_pb2_grpc import InferenceStub
from tests.checkpoints import write_tiny_llama
from tests.frontends.triton import client as triton
from tests.frontends.triton.repositories import DECOUPLED, _tensors, write_model
from tests.references import load_reference
from tests.server.harness import PATIENCE, Server, ask, eventually, fails, tokens
from tests.split.nodes import SECRET, Relay, prompt, write_secret

pytestmark = pytest.mark.slow

FLAGS = ["--dtype=float32", "--kv-cache-tokens=2048", "--max-num-seqs=4", "--max-num-batched-tokens=16"]
FLAGS += ["--served-model-name=tiny"]
CASE = max(load_reference("tiny")["cases"], key=lambda case: len(case["prompt_token_ids"]))
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
LONG = 2000  # tokens, whose pages take 64 MB in the wide model: more than the sockets and the blocks read ahead hold


@pytest.fixture(scope="module")
def start(folder, secret, tmp_path_factory):
    programs = f"--compile-cache-dir={tmp_path_factory.mktemp('programs')}"

    def start(*flags, secret=secret, folder=folder):
        flags = *FLAGS, programs, *flags, *[f"--kv-secret-file={secret}"] * bool(secret)
        return Server(folder, *flags, fake=False, variables={"JAX_COMPILATION_CACHE_DIR": ""})

    return start


@pytest.fixture(scope="module")
def single(start):
    with start(secret=None) as server:
        yield server.ready()


def kv_port(server):
    return int(re.search(r"get pages at \S+:(\d+)", server.ready().log)[1])


@pytest.fixture(scope="module")
def context(start, single):
    with start("--kv-role=context", "--kv-port=0", "--kv-transfer-timeout=10") as server:
        yield server.ready()


@pytest.fixture(scope="module")
def generation(start, context):
    with start("--kv-role=generation", f"--context-peers=127.0.0.1:{kv_port(context)}") as server:
        yield server.ready()


def count(server, name):
    return server.metrics()[f'jaxserve:kv_transfer_{name}_total{{model_name="tiny"}}']


def output(server, ids):
    return tokens([server.stub.Generate(ask(ids, **GREEDY), timeout=PATIENCE)])


def held(server):
    return (stats := server.stats()).total_pages - stats.free_pages


def kill(server):
    os.killpg(server.process.pid, signal.SIGKILL)
    server.process.wait()


def infer(server, kind, model="tensorrt_llm", **values):
    values = {"request_output_len": 8, "exclude_input_in_output": True} | values
    with triton.grpc_client(server) as client:
        parameters = {"request_type": kind} if kind else None
        return triton.read(client.infer(model, triton.tensors(values), parameters=parameters))


def test_every_front_end_sends_its_prompts_to_the_context_server(single, context, generation):
    def texts(server):
        words = "the water of people " * 12
        yield json.load(server.http("/v1/completions", {"prompt": f"a {words}", **GREEDY}))["choices"][0]["text"]
        yield json.load(server.http("/generate", {"inputs": f"b {words}", "parameters": {"max_new_tokens": 8}}))
        yield json.load(server.http("/v2/models/ensemble/generate", {"text_input": f"c {words}", "max_tokens": 8}))

    before = count(generation, "requests")
    assert output(generation, CASE["prompt_token_ids"]) == CASE["token_ids"][:8]
    assert list(texts(generation)) == list(texts(single))
    bls = infer(generation, None, "disaggregated_serving_bls", input_ids=prompt(1))
    assert bls["output_ids"].tolist() == [[output(single, prompt(1))]]
    assert (count(generation, "requests") - before, count(generation, "recomputed")) == (5, 0)
    assert count(generation, "received_pages") == count(context, "sent_pages")
    family = (
        'nv_trt_llm_disaggregated_serving_metrics{{disaggregated_serving_type="{}",model="tensorrt_llm",version="1"}}'
    )
    metrics = generation.metrics()
    assert metrics[family.format("request_count")] == before + 5 and metrics[family.format("kv_cache_transfer_ms")] > 0
    for server in (context, generation):
        server.wait_until_idle()
        assert server.stats().compiles_since_ready == 0
        assert SECRET not in server.log and "Traceback" not in server.log
    with fails("INVALID_ARGUMENT", "only computes prompts"):
        output(context, prompt(1))


@pytest.mark.parametrize("settings", [{}, {"runtime_top_k": 20, "seed": 3}, {"beam_width": 2}])
def test_triton_runs_a_batch_in_two_phases(single, context, generation, settings):
    rows = np.array([prompt([row, *repr(settings).encode()]) for row in range(2)], np.int32)
    values = {"request_output_len": 8, "exclude_input_in_output": True} | settings
    values = {name: np.repeat(triton.array(name, value), 2, 0) for name, value in values.items()} | {"input_ids": rows}
    first, before = infer(context, "context_only", **values), count(generation, "received_pages")
    assert first["output_ids"].shape == (2, 1, 1) and held(context) == 12
    second = infer(generation, "generation_only", context_phase_params=first["context_phase_params"], **values)
    assert second["output_ids"].tolist() == infer(single, None, **values)["output_ids"].tolist()
    assert "beam_width" in settings or (second["output_ids"][..., :1] == first["output_ids"]).all()
    assert (count(generation, "received_pages") - before, held(context)) == (12, 0)


def test_triton_refuses_what_is_out_of_place_and_unclaimed_pages_expire(single, context, generation):
    params = infer(context, "context_only", input_ids=prompt(2))["context_phase_params"]
    for server, kind, values, message in [
        (generation, "generation_only", {"input_ids": prompt(3), "context_phase_params": params}, "same input_ids"),
        (generation, "generation_only", {"context_phase_params": params[:, :-1]}, "unchanged"),
        (generation, "generation_only", {}, "must be given with"),
        (generation, None, {"context_phase_params": params}, "and only then"),
        (generation, "context_only", {}, "send context_only to a context server"),
        (generation, "prefill", {}, "request_type must be one of"),
        (context, "generation_only", {"context_phase_params": params}, "only computes prompts"),
        (single, "context_only", {}, "--kv-role"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            infer(server, kind, **{"input_ids": prompt(2)} | values)
    eventually(lambda: count(context, "expired") == 1)
    late = infer(generation, "generation_only", input_ids=prompt(2), context_phase_params=params)
    assert late["output_ids"].tolist() == [[output(single, prompt(2))]]
    assert (held(context), count(generation, "recomputed")) == (0, 1) and "have expired" in generation.log


def test_a_repository_of_context_generation_and_their_bls(start, single, tmp_path):
    inputs = "input_ids INT32 -1", "request_output_len INT32 1", "exclude_input_in_output BOOL 1"
    made = "output_ids INT32 -1 -1", "context_phase_params UINT8 -1"
    body = _tensors("input", *inputs, "streaming BOOL 1", made[1]) + _tensors("output", *made)
    for name in ("before", "after"):
        write_model(tmp_path, name, body, gpt_model_path=f"/engines/{name}")
    write_model(tmp_path, "joined", body + DECOUPLED, context_model_name="before", generation_model_name="after")
    with start("--kv-role=both", f"--model-repository={tmp_path}", secret=None) as server:
        expected = output(single, prompt(4))
        params = infer(server.ready(), "context_only", "before", input_ids=prompt(4))["context_phase_params"]
        assert held(server) == 6
        outputs = infer(server, "generation_only", "after", input_ids=prompt(4), context_phase_params=params)
        assert (outputs["output_ids"].tolist(), count(server, "requests"), held(server)) == ([[expected]], 1, 0)
        pieces = triton.streamed(server, "joined", input_ids=prompt(4), request_output_len=8, streaming=True)
        assert [token for piece in pieces for token in piece["output_ids"].ravel()] == expected


@pytest.fixture(scope="module")
def wide(start, tmp_path_factory):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128, "max_position_embeddings": 2048}
    return functools.partial(start, folder=write_tiny_llama(tmp_path_factory.mktemp("wide"), **sizes))


def stalled(context, generation, relay, seed=6):
    """A call whose transfer has stopped part of the way through, while both sides hold its pages."""
    relay.allowance = 10 << 20
    call = generation.stub.Generate.future(ask(prompt(seed, LONG), **GREEDY), timeout=PATIENCE)
    eventually(lambda: relay.allowance == 0 or call.done())
    assert (held(context), held(generation), call.done()) == (124, 124, False)
    return call


def test_either_side_dies_hangs_or_stops_mid_transfer(wide):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = "--kv-role=both", f"--kv-port={port}", "--kv-transfer-timeout=15"
    with Relay(port) as relay, wide(*own) as context:
        expected = output(context.ready(), prompt(6, LONG))  # and from now on it has the prompt cached
        calling = "--kv-role=generation", f"--context-peers={relay.address}"
        for stop in (signal.SIGKILL, signal.SIGSTOP):
            with wide(*calling) as doomed:
                call = stalled(context, doomed.ready(), relay)
                os.killpg(doomed.process.pid, stop)
                if stop == signal.SIGKILL:
                    relay.cut()
                    with fails("UNAVAILABLE"):
                        call.result()
                context.wait_until_idle()
            relay.cut()

        with wide(*calling) as generation:
            short = output(context, [7, 8])
            call = stalled(context, generation.ready(), relay)
            assert output(generation, [7, 8]) == short and not call.done()  # other steps go on
            kill(context)
            relay.cut()
            assert tokens([call.result()]) == expected
            assert (count(generation, "recomputed"), count(generation, "requests"), held(generation)) == (1, 0, 0)
            assert 0 < count(generation, "received_pages") < 124

            with wide(*own) as reborn:
                seeds = iter(range(100, 10**6))
                reborn.ready()
                eventually(lambda: output(generation, prompt(next(seeds), 20)) and count(generation, "requests"))

                expected = output(reborn, prompt(7, LONG))
                call = stalled(reborn, generation, relay, 7)
                reborn.process.terminate()
                assert reborn.exit_status() == 0 and not call.done()
                relay.cut()
                assert (tokens([call.result()]), held(generation)) == (expected, 0)
                assert "Traceback" not in generation.log + context.log + reborn.log


def test_a_server_does_not_start_with_another_secret(start, context, tmp_path):
    other = write_secret(tmp_path, "another secret of enough length")
    with start("--kv-role=generation", f"--context-peers=127.0.0.1:{kv_port(context)}", secret=other) as server:
        assert server.exit_status() == 1 and "is refused: it has another secret" in server.log


def test_pages_move_under_the_servers_tls(start, single, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "authority")
    (issued := authority.issue_cert("127.0.0.1")).private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "own")
    tls = f"--ssl-certfile={own}", f"--ssl-ca-certs={ca}", "--ssl-cert-reqs=2"
    with start("--kv-role=context", "--kv-port=0", *tls) as context, Relay(kv_port(context)) as relay:
        flags = "--kv-role=generation", f"--context-peers={relay.address}", f"--kv-ca-certs={ca}"
        with start(*flags, *tls) as server:
            identity = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
            credentials = grpc.ssl_channel_credentials(ca.read_bytes(), *identity)
            channel = grpc.secure_channel(server.ready().address, credentials, [("grpc.enable_http_proxy", 0)])
            server.stub = InferenceStub(server.resources.enter_context(channel))
            server.tls = ssl.create_default_context(cafile=ca)
            server.tls.load_cert_chain(own)
            assert output(server, prompt(9)) == output(single, prompt(9))
            assert count(server, "received_pages") == 6 and b"kv_cache_dtype" not in relay.seen
        with start(*flags) as server:  # it has no certificate to show
            assert output(server.ready(), prompt(9)) == output(single, prompt(9))
            assert count(server, "received_pages") == 0 and "is not used for now" in server.log
