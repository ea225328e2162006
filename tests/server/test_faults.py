"""Whatever goes wrong, each protocol's client gets one end for each request: its whole result, or an error."""

import contextlib
import math
import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.numpy import load_file, save_file

from tests.checkpoints import SPECIAL_TOKENS, write_tiny_llama, write_tokenizer
from tests.frontends.triton.client import grpc_client
from tests.server.callers import CALLERS
from tests.server.fake_engine import HOLD, inject, release
from tests.server.harness import PATIENCE, SMALL_ENGINE, Server, eventually, fails, is_gone, tokens

PROMPT = "the water of the way"
HEALTH = health_pb2.HealthCheckResponse
HUNG = "a step hangs: it has taken more than the 1 s of step_timeout"


@pytest.fixture
def start(tmp_path):
    return lambda *flags: Server(write_tokenizer(tmp_path), "--max-num-seqs=64", *flags)


@pytest.fixture
def start_bare(tmp_path):
    return lambda *flags: Server(tmp_path, "--skip-tokenizer-init", *flags)


def end_of(caller, *arguments):
    try:
        return caller(*arguments)
    except Exception as error:
        return error


@contextlib.contextmanager
def held_calls(server):
    """Each has had its first token. After the block, the dict has how each has ended."""
    ends, all_begun = {}, first_tokens(server) + len(CALLERS)
    with ThreadPoolExecutor(len(CALLERS)) as pool:
        calls = {caller: pool.submit(end_of, caller, server, PROMPT, HOLD) for caller in CALLERS}
        try:
            eventually(lambda: any(call.done() for call in calls.values()) or first_tokens(server) == all_begun)
            assert not [call.result() for call in calls.values() if call.done()]
            yield ends
        except BaseException:
            server.process.kill()
            raise
        ends |= {caller.__name__: call.result() for caller, call in calls.items()}


def first_tokens(server):
    return sum(
        value for key, value in server.metrics().items() if key.startswith("vllm:time_to_first_token_seconds_count")
    )


def assert_all_failed(ends, reason=""):
    assert len(ends) == len(CALLERS)
    assert not {name: end for name, end in ends.items() if not (isinstance(end, Exception) and reason in str(end))}


def test_a_hung_step_fails_every_probe_and_call_and_exits(start, tmp_path):
    with start("--step-timeout=1") as server:
        children, health = server.ready().children(), health_pb2_grpc.HealthStub(server.channel)
        watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
        assert next(watch).status == HEALTH.SERVING
        with held_calls(server) as ends, grpc_client(server) as triton:
            assert triton.is_server_live()
            inject(tmp_path, "hang")
            assert next(watch).status == HEALTH.NOT_SERVING
            server.process.send_signal(signal.SIGSTOP)  # or it would close the ports in two seconds
            assert [server.http(path).status for path in ("/health", "/v2/health/live")] == [503, 503]
            assert health.Check(health_pb2.HealthCheckRequest()).status == HEALTH.NOT_SERVING
            assert not triton.is_server_live() and not triton.is_server_ready()
            server.process.send_signal(signal.SIGCONT)
        assert_all_failed(ends, HUNG)
        assert server.exit_status() == 1 and server.log.endswith(f"error: {HUNG}\n")
        assert all(map(is_gone, children)) and (tmp_path / "dumped-stall").exists()


def test_a_hang_that_holds_the_gil_is_found_too_and_in_a_drain(start_bare, tmp_path):
    with start_bare("--step-timeout=1", "--drain-timeout=3000") as server:
        children, stream = server.ready().children(), server.held_stream()
        server.process.terminate()
        eventually(lambda: "Stopping" in server.log)
        inject(tmp_path, "hang_with_the_gil")
        with fails("UNAVAILABLE", HUNG):
            next(stream)
        assert server.exit_status() == 1 and all(map(is_gone, children))
        assert " in hang_with_the_gil\n" in server.log


@pytest.mark.slow
def test_loading_idling_being_stopped_and_sigusr1_end_nothing(start_bare, tmp_path):
    limit = 2
    (tmp_path / "stall-start").touch()
    with start_bare(f"--step-timeout={limit}") as server:
        eventually((tmp_path / "stalled").exists)
        os.killpg(server.process.pid, signal.SIGUSR1)
        time.sleep(1.25 * limit)
        release(tmp_path)
        (engine,) = server.ready().children("engine_process")
        (tmp_path / "release").unlink()
        server.stats()
        os.killpg(server.process.pid, signal.SIGUSR1)
        eventually((tmp_path / "dumped-signal").exists)
        time.sleep(1.25 * limit)

        stream = server.held_stream()
        inject(tmp_path, "hang")  # so that it is stopped inside one step
        eventually((tmp_path / "struck").exists)
        engine.suspend()
        time.sleep(1.25 * limit)
        os.killpg(server.process.pid, signal.SIGSTOP)
        time.sleep(1.25 * limit)
        engine.resume()
        os.killpg(server.process.pid, signal.SIGCONT)
        time.sleep(0.1 * limit)
        release(tmp_path)
        assert tokens(stream) == [6, 7, 5]
        assert server.http("/health").status == 200


def test_a_killed_supervisor_leaves_no_engine_that_hangs_with_the_gil(start_bare, tmp_path):
    with start_bare() as server:
        children, stream = server.ready().children(), server.held_stream()
        inject(tmp_path, "hang_with_the_gil")
        eventually((tmp_path / "struck").exists)
        try:
            server.process.kill()
            with fails("UNAVAILABLE"):
                next(stream)
            eventually(lambda: all(map(is_gone, children)))
        finally:
            for child in (child for child in children if not is_gone(child)):
                child.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("fail", "the device is gone"), ("exhaust", "Lower gpu_memory_utilization or kv_cache_tokens")],
)
def test_a_step_that_fails_tells_every_client_why(start, tmp_path, fault, reason):
    with start() as server:
        with held_calls(server.ready()) as ends:
            inject(tmp_path, fault)
        assert_all_failed(ends, reason)
        assert server.exit_status() == 1 and reason in server.log.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "reason"), [("engine_process", "the engine "), ("front_end_process", ""), (None, " has stopped")]
)
def test_no_client_takes_a_killed_process_for_the_end_of_its_text(start, victim, reason):
    with start("--api-server-count=2") as server:
        children = server.ready().children()
        with held_calls(server) as ends:
            (server.children(victim)[0] if victim else server.process).kill()
        assert_all_failed(ends, reason)
        assert server.exit_status() == (1 if victim else -signal.SIGKILL)
        eventually(lambda: all(map(is_gone, children)))


def test_sigterm_under_load_finishes_every_request_that_the_engine_took(start, tmp_path):
    """Half of the callers keep calling until they are turned away, and the others are held until then."""
    with start("--drain-timeout=3000") as server:
        server.ready()
        expected, served, busy = {caller: caller(server, PROMPT, 0) for caller in CALLERS}, Counter(), threading.Event()

        def keep_calling(caller):
            while (end := end_of(caller, server, PROMPT, 0)) == expected[caller]:
                served[caller] += 1
                if len(served) == len(CALLERS):
                    busy.set()
            return end

        with held_calls(server) as ends, ThreadPoolExecutor(len(CALLERS)) as pool:
            last_calls = {caller.__name__: pool.submit(keep_calling, caller) for caller in CALLERS}
            busy.wait(PATIENCE)
            server.process.terminate()
            assert_all_failed({name: call.result() for name, call in last_calls.items()})
            submitted = server.metrics()["tgi_request_count"]
            release(tmp_path)
        assert busy.is_set() and submitted == served.total() + 2 * len(CALLERS)
        assert ends == {caller.__name__: text for caller, text in expected.items()}
        assert server.exit_status() == 0 and "Traceback" not in server.log


@pytest.mark.slow
def test_a_nan_fails_one_call_of_each_client_and_no_other(tmp_path):
    tensors = load_file((folder := write_tiny_llama(tmp_path)) / "model.safetensors")
    tensors["model.embed_tokens.weight"][len(SPECIAL_TOKENS) + ord("\a")] = math.nan
    save_file(tensors, folder / "model.safetensors")
    with Server(folder, *SMALL_ENGINE, fake=False) as server, ThreadPoolExecutor(2 * len(CALLERS)) as pool:
        expected = [caller(server.ready(), PROMPT * 4, 0) for caller in CALLERS]
        pairs = [
            [pool.submit(end_of, caller, server, PROMPT * 4 + tail, 0) for tail in ("\a", "")] for caller in CALLERS
        ]
        assert_all_failed({caller: bad.result() for caller, (bad, _) in zip(CALLERS, pairs, strict=True)}, "NaN")
        assert [good.result() for _, good in pairs] == expected
        server.wait_until_idle()
