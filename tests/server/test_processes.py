"""How the server starts, shares its load, stops and fails."""

import contextlib
import os
import signal
import socket

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jaxserve.errors import InvalidInputError
from jaxserve.frontends.options import ServerOptions
from jaxserve.net import ports
from jaxserve.net.options import DEFAULT_PORTS
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceStub
from tests.frontends.triton.client import conversation
from tests.server.fake_engine import CRASH, HOLD, release
from tests.server.harness import PATIENCE, Server, ask, eventually, fails, is_gone, tokens


@pytest.fixture
def start(tmp_path):
    return lambda *flags: Server(tmp_path, "--skip-tokenizer-init", *flags)


def last_line(server):
    return server.log.splitlines()[-1]


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_to_the_whole_group_drains_and_exits_0(start, tmp_path, stop):
    with start("--api-server-count=2", "--drain-timeout=3000") as server, contextlib.ExitStack() as stack:
        children = server.ready().children()
        idle, busy = (stack.enter_context(conversation(server)) for _ in range(2))  # Triton's streams, left open
        ids = {"input_ids": [5], "input_lengths": 1, "request_output_len": 2}
        idle.send("tensorrt_llm", **ids)
        idle.until_final()
        for name in ("kept", "stopped"):
            busy.send("tensorrt_llm", name, **ids, seed=HOLD)
        streams = [server.held_stream(InferenceStub(server.connect())) for _ in range(4)]
        whole = server.stub.Generate.future(ask(seed=HOLD, max_tokens=4))
        eventually(lambda: server.stats().running_requests == 7)
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING

        os.killpg(server.process.pid, stop)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        server.process.terminate()  # a repeat changes nothing
        eventually(lambda: InferenceStub(server.connect()).Info.future(pb.InfoRequest()).exception())
        assert "UNAVAILABLE] the server is shutting down" in str(idle.next())
        busy.send("tensorrt_llm", "stopped", stop=True)
        assert list(busy.until_final(2)) == ["stopped"]
        release(tmp_path)

        assert [tokens(stream) for stream in streams] == [[6, 7, 5]] * 4
        assert tokens([whole.result()]) == [5, 6, 7, 5]
        assert busy.until_final()["kept"][0]["output_ids"].tolist() == [[[5, 5, 5]]]
        assert server.exit_status() == 0  # though the health watcher is still there
        assert len(children) == 3 and all(map(is_gone, children))
        assert "Traceback" not in server.log


@pytest.mark.parametrize("flag", ["--drain-timeout=0.2", "--drain-timeout=3000"], ids=["timeout", "Ctrl-C"])
@pytest.mark.slow
def test_a_drain_that_is_cut_short_tells_its_callers(start, flag):
    with start(flag) as server:
        stream = server.ready().held_stream()
        server.process.terminate()
        if flag.endswith("3000"):
            eventually(lambda: "Stopping" in server.log)
            server.process.send_signal(signal.SIGINT)
        with fails("UNAVAILABLE", "shutting down"):
            next(stream)
        assert server.exit_status() == 0


@pytest.mark.parametrize(("module", "name"), [("engine_process", "engine"), ("front_end_process", "front-end")])
def test_one_death_ends_every_call_and_process(start, module, name):
    with start("--api-server-count=2") as server:
        children = server.ready().children()
        streams = [server.held_stream(InferenceStub(server.connect())) for _ in range(8)]
        server.children(module)[0].kill()
        for stream in streams:
            with fails("UNAVAILABLE"):
                next(stream)
        assert server.exit_status() == 1
        assert last_line(server).startswith(f"error: the {name} process was ended by signal 9")
        assert all(map(is_gone, children))


def test_a_step_that_raises_ends_the_server(start):
    with start() as server:
        with fails("UNAVAILABLE", "the device is gone"):
            server.ready().stub.Generate(ask(seed=CRASH), timeout=PATIENCE)
        assert server.exit_status() == 1
        assert last_line(server) == "error: RuntimeError: the device is gone"


def test_a_killed_supervisor_leaves_no_orphan(start):
    with start() as server:
        children, stream = server.ready().children(), server.held_stream()
        server.process.kill()
        with fails("UNAVAILABLE"):
            next(stream)
        eventually(lambda: all(map(is_gone, children)))


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_a_signal_during_start_up_leaves_no_orphan(start, tmp_path, stop, status):
    (tmp_path / "stall-start").touch()
    with start() as server:
        eventually((tmp_path / "stalled").exists)
        children = server.children()
        server.process.send_signal(stop)
        assert server.exit_status() == status
        eventually(lambda: all(map(is_gone, children)))
        assert "Traceback" not in server.log


def test_a_failed_start_up_ends_with_its_cause(start, tmp_path):
    (tmp_path / "fail-start").touch()
    with start() as server:
        assert server.exit_status() == 1
        assert last_line(server) == "error: MemoryError: the card is full"


@pytest.mark.slow
def test_a_second_server_cannot_share_the_port_but_a_later_one_can_have_it(start):
    with start() as first:
        port = first.ready().address.rpartition(":")[2]
        with start(f"--grpc-port={port}") as second:
            assert second.exit_status() == 1
            assert second.log == f"error: cannot listen on host '127.0.0.1', port {port}: Address already in use\n"
        first.stats()  # a connection that the server closes lingers on its port
        first.process.terminate()
        assert first.exit_status() == 0
    with start(f"--grpc-port={port}") as third:
        assert third.ready().stats().running_requests == 0


def test_a_port_is_reserved_before_anything_listens_on_it():
    with ports.reserve("localhost", 0) as (host, port):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((host, port))
        with pytest.raises(InvalidInputError, match="in use"), ports.reserve(host, port):
            pass


def test_a_default_port_that_is_taken_gives_way_once_another_is_named(monkeypatch):
    with ports.reserve("127.0.0.1", 0) as taken:
        for name in DEFAULT_PORTS:
            monkeypatch.setitem(DEFAULT_PORTS, name, taken.port)
        with ports.reserve_all(ServerOptions(port=0)) as addresses:
            assert len({taken, *addresses}) == 4
        for options in (ServerOptions(), ServerOptions(port=0, grpc_port=taken.port)):
            with pytest.raises(InvalidInputError, match="in use"), ports.reserve_all(options):
                pass


def test_the_queue_is_bounded_across_front_ends(start, tmp_path):
    with start("--api-server-count=2", "--max-num-seqs=1", "--max-queued-requests=2") as server:
        running = server.ready().held_stream()
        waiting = [InferenceStub(server.connect()).Generate.future(ask(max_tokens=1)) for _ in range(2)]
        eventually(lambda: server.stats().waiting_requests == 2)
        for _ in range(8):
            with fails("RESOURCE_EXHAUSTED", "max_queued_requests is 2"):
                InferenceStub(server.connect()).Generate(ask(), timeout=PATIENCE)
        release(tmp_path)
        assert tokens(running) == [6, 7, 5]
        assert tokens(call.result() for call in waiting) == [5, 5]
        assert tokens([server.stub.Generate(ask(max_tokens=1))]) == [5]


def test_without_a_tokenizer_only_ids_are_served(start):
    with start() as server:
        output = server.ready().stub.Generate(ask(max_tokens=2, logprobs=0)).outputs[0]
        assert (output.token_ids, output.text) == ([5, 6], "")
        assert not output.logprobs[0].by_token_id[5].HasField("decoded_token")
        for method, request in [
            (server.stub.Generate, ask("text")),
            (server.stub.Generate, ask(stop=["."])),
            (server.stub.Generate, pb.GenerateRequest(messages=[{"role": "user", "content": "a"}])),
            (server.stub.Tokenize, pb.TokenizeRequest(prompt="a")),
            (server.stub.Detokenize, pb.DetokenizeRequest(token_ids=[5])),
        ]:
            with fails("INVALID_ARGUMENT", "skip_tokenizer_init"):
                method(request)
