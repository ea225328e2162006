"""`jaxserve serve --num-replicas` on a real Ray, which listens on loopback alone."""

import contextlib
import importlib.util
import json
import re
import secrets
import signal
import ssl
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import psutil
import pytest
import trustme

from jaxserve.replicas.command import ON_LOOPBACK, VARIABLES
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceStub
from tests.checkpoints import write_tiny_llama, write_tokenizer
from tests.server import fake_engine
from tests.server.harness import ROOT, SMALL_ENGINE, Server, ask, environment, eventually, fails, is_gone, tokens

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")]


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    """Or Ray would keep one in the home folder."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())


@contextlib.contextmanager
def replicas(model, *flags, variables=None, **settings):
    """It must end well, and leave no process."""
    variables = {"JAX_PLATFORMS": "cpu"} if variables is None else variables
    with Server(model, "--served-model-name=tiny", *flags, variables=variables, **settings) as server:
        try:
            yield server.ready()
        finally:
            started = below(server.process) if server.process.poll() is None else []
            server.process.terminate()
            status = server.exit_status()
        assert status == 0
        eventually(lambda: all(map(is_gone, started)))


def below(process, module=None):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * (module is None or module in child.cmdline())
    return found


def running(server):
    """Each replica's running requests."""
    samples = server.metrics().items()
    return sorted(value for name, value in samples if name.startswith("vllm:num_requests_running"))


def client(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def held_events(server):
    stream = client(server).completions.create(
        model="tiny", prompt=[50, 60], max_tokens=4, seed=fake_engine.HOLD, stream=True
    )
    next(stream)
    return stream


def test_prefixes_get_more_cache_hits_than_round_robin(tmp_path):
    """The real engine, which also gives transformers' tokens through both protocols."""
    from benchmarks.replica_routing import chat

    case = json.loads((ROOT / "tests/references/tiny.json").read_text())["cases"][0]
    model, hits = write_tiny_llama(tmp_path, max_position_embeddings=2048), {}
    for policy in ("prefix", "round_robin"):
        flags = *SMALL_ENGINE, "--kv-cache-tokens=32768", "--num-replicas=2", f"--routing-policy={policy}"
        with replicas(model, *flags, fake=False) as server:
            hits[policy] = figures = chat(server.url, chats=12, turns=4, concurrency=4, words=30)
            print(policy, figures)
            assert len(figures["requests_by_replica"]) == 2 and min(figures["requests_by_replica"]) >= 12
            streamed = tokens(server.stub.GenerateStream(ask(case["prompt"], temperature=0, max_tokens=32)))
            assert streamed == case["token_ids"]
            whole = client(server).completions.create(model="tiny", prompt=case["prompt"], temperature=0, max_tokens=32)
            assert whole.choices[0].text == case["text"]
    assert hits["prefix"]["cached_share"] > hits["round_robin"]["cached_share"] + 0.05


def test_a_killed_replica_fails_its_streams_alone_and_comes_back(tmp_path):
    with replicas(write_tokenizer(tmp_path), "--num-replicas=2") as server, ThreadPoolExecutor(4) as pool:
        assert not [
            (one.cmdline(), socket.laddr)
            for one in [psutil.Process(server.process.pid), *below(server.process)]
            for socket in one.net_connections()
            if socket.status == "LISTEN" and socket.laddr.ip.removeprefix("::ffff:") not in ("127.0.0.1", "::1")
        ]
        assert not any("dashboard.py" in " ".join(one.cmdline()) for one in below(server.process))

        def load(stop):
            answers = []
            while not stop.is_set():
                answers.append(tokens([server.stub.Generate(ask(max_tokens=3))]))
                answers.append(server.http("/v1/completions", {"prompt": [5, 6], "max_tokens": 2}).status)
            return answers

        for victim in ("engine", "actor"):
            (tmp_path / "release").unlink(missing_ok=True)
            calls = [server.held_stream() for _ in range(4)]
            events = [held_events(server) for _ in range(4)]
            assert running(server) == [4, 4]
            stop = threading.Event()
            loads = [pool.submit(load, stop) for _ in range(2)]
            try:
                engine = below(server.process, "jaxserve.server.engine_process")[0]
                (engine if victim == "engine" else engine.parent().parent()).kill()
                eventually(lambda engine=engine: is_gone(engine))
                eventually(lambda: len(running(server)) == 1)
                eventually(lambda: len(running(server)) == 2)
            finally:
                stop.set()
            for done in loads:
                assert len(done.result()) > 2 and all(answer in ([5, 6, 7], 200) for answer in done.result())
            fake_engine.release(tmp_path)
            assert Counter(map(_ending, calls + events)) == {"whole": 4, "error": 4}

        (tmp_path / "release").unlink()
        call, events = server.held_stream(), held_events(server)
        assert running(server) == [1, 1]  # the new one takes calls
        call.cancel()
        events.close()
        eventually(lambda: running(server) == [0, 0])

        call = server.held_stream()
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.http("/health").status == 503)
        fake_engine.release(tmp_path)
        assert tokens(call) == [6, 7, 5]


def _ending(stream):
    try:
        list(stream)
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.UNAVAILABLE
    except openai.APIError as error:
        assert error.body["code"] == 503
    else:
        return "whole"
    return "error"


def test_load_adds_a_replica_and_idleness_removes_it(tmp_path):
    flags = "--max-replicas=2", "--target-ongoing-requests=2", "--upscale-delay-s=0", "--downscale-delay-s=0"
    with replicas(write_tokenizer(tmp_path), "--num-replicas=1", *flags) as server:
        assert running(server) == [0]
        assert below(server.process, "jaxserve.server.engine_process")[0].nice() == psutil.Process().nice()
        calls = [server.held_stream() for _ in range(6)]
        eventually(lambda: running(server) == [0, 6])
        calls.append(server.held_stream())
        assert running(server) == [1, 6]
        for call in calls:
            call.cancel()
        eventually(lambda: len(below(server.process, "jaxserve.server.engine_process")) == 1)
        assert tokens([server.stub.Generate(ask(max_tokens=3))]) == [5, 6, 7]


def test_a_model_that_cannot_load_ends_the_command_with_the_cause(tmp_path):
    (write_tokenizer(tmp_path) / "fail-start").touch()
    with Server(tmp_path, "--num-replicas=1", variables={"JAX_PLATFORMS": "cpu"}) as server:
        assert server.exit_status() == 1
        assert re.search("^error: a replica could not start: .*the card is full", server.log, re.MULTILINE)


_CLUSTER = """
import sys, ray
from jaxserve.replicas import cluster
with cluster.connected(None, num_gpus=4):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


def test_flags_and_cards_reach_the_replicas_of_an_existing_cluster(tmp_path):
    """Ray hands out the cards that it is told of, and the fake engine opens none."""
    authority, adapter = trustme.CA(), fake_engine.save_adapter(tmp_path / "adapter", 100)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    flags = [f"--ssl-certfile={tmp_path}/server.pem", "--api-key=secret", f"--lora-modules=up={adapter}"]
    flags += ["--max-input-tokens=8", "--gpu-memory-utilization=0.4", "--tensor-parallel-size=2", "--num-replicas=2"]
    variables = environment(fake=True) | VARIABLES | ON_LOOPBACK | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _CLUSTER], env=variables, text=True, **pipes) as head:
        flags.append(f"--ray-address={head.stdout.readline().strip()}")
        with replicas(write_tokenizer(tmp_path), *flags, variables=ON_LOOPBACK | {"JAX_PLATFORMS": ""}) as server:
            engines = below(head, "jaxserve.server.engine_process")
            cards = [engine.environ()["CUDA_VISIBLE_DEVICES"].split(",") for engine in engines]
            assert [len(own) for own in cards] == [2, 2] and sorted(cards[0] + cards[1]) == list("0123")

            channel = grpc.secure_channel(server.address, grpc.ssl_channel_credentials(authority.cert_pem.bytes()))
            stub, key = InferenceStub(server.resources.enter_context(channel)), [("authorization", "Bearer secret")]
            assert stub.Info(pb.InfoRequest(), metadata=key).device == "fake, with 0.4 of the card"
            shifted = ask(max_tokens=3)
            shifted.adapter = "up"
            assert tokens(stub.GenerateStream(shifted, metadata=key)) == [105, 106, 107]
            with fails("UNAUTHENTICATED"):
                stub.Generate(shifted)
            with fails("INVALID_ARGUMENT", "--max-input-tokens is 8"):
                stub.Generate(ask([5] * 9), metadata=key)
            server.tls = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
            assert server.http("/v1/models").status == 401
            models = json.load(server.http("/v1/models", headers=dict(key)))
            assert [model["id"] for model in models["data"]] == ["tiny", "up"]
        eventually(lambda: all(map(is_gone, engines)))
        assert head.poll() is None
