"""`jaxserve bench serve`, against a mock whose answers are scripted and against the real server."""

import asyncio
import itertools
import json
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from jaxserve import EngineStoppedError, GenerationError
from jaxserve.bench import client, load
from jaxserve.bench.grpc_driver import Connection
from jaxserve.bench.options import BACKGROUND_INPUT_LEN, LoadOptions
from jaxserve.bench.target import Target
from jaxserve.bench.workload import Sample
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1 import inference_pb2_grpc as rpc
from tests.server.fake_engine import release
from tests.server.harness import COMMAND, PATIENCE, Server, environment, eventually, is_gone

LIMITS = {"vocab_size": 50, "max_model_len": 4096, "max_num_seqs": 8, "kv_cache_tokens": 1 << 16, "block_size": 16}


class Mock(rpc.InferenceServicer):
    """Answers with two tokens a message. It reports a compile for each request, and calls `admit` before each."""

    def __init__(self):
        self.requests, self.open, self.most_open, self.lock = [], 0, 0, threading.Lock()
        self.admit = lambda request, context: None

    def Info(self, request, context):
        return pb.InfoResponse(**LIMITS, stats=pb.EngineStats(compiles_since_ready=len(self.requests)))

    def GenerateStream(self, request, context):
        with self.lock:
            self.requests.append(request)
            self.open += 1
            self.most_open = max(self.most_open, self.open)
        try:
            self.admit(request, context)
        finally:
            with self.lock:
                self.open -= 1
        if len(request.prompt_token_ids) == BACKGROUND_INPUT_LEN:
            yield from self.background(context)
            return
        if request.prompt == "refuse":
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
        for _ in range(1 if request.prompt == "cut" else request.sampling_params.max_tokens // 2):
            yield pb.GenerateResponse(outputs=[pb.CompletionOutput(token_ids=[1, 2])], num_prompt_tokens=5)


@pytest.fixture
def mock():
    servicer, server = Mock(), grpc.server(ThreadPoolExecutor(16))
    rpc.add_InferenceServicer_to_server(servicer, server)
    servicer.port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield servicer
    server.stop(0).wait()


def job(count, **fields):
    samples = [Sample(str(index), "a", 2) for index in range(count)]
    return client.Job(
        **{"target": Target(""), "salt": "s", "samples": samples, "arrivals": None, "background": []} | fields
    )


def test_a_fixed_concurrency_is_held_and_failures_are_reported(mock, tmp_path):
    together = threading.Barrier(3)
    mock.admit = lambda request, context: together.wait(PATIENCE)
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "report.json"
    prompts.write_text("\n".join(json.dumps({"prompt": text}) for text in ["a", "refuse", "b", "c", "cut", "d"]))
    files = {"dataset_path": prompts, "output_json": output}
    with pytest.raises(GenerationError, match="2 of the requests failed"):
        load.benchmark(LoadOptions(grpc_port=mock.port, max_concurrency=[3], output_len=6, **files))
    (run,) = json.loads(output.read_bytes())["runs"]
    wanted = {"completed": 4, "failed": 2, "input_tokens": 20, "output_tokens": 24, "tokens_per_message": 2}
    assert {name: run[name] for name in wanted} == wanted
    assert (mock.most_open, run["compiles"]) == (3, 6)
    reasons = {failure["example"][-6:]: failure["reason"] for failure in run["failures"]}
    assert reasons["line 2"] == "RESOURCE_EXHAUSTED: the queue is full"
    assert "2 tokens, not 6" in reasons["line 5"]


def test_an_open_loop_waits_for_no_answer_and_times_from_when_a_request_was_due(mock):
    together = threading.Barrier(3)
    mock.admit = lambda request, context: together.wait(PATIENCE)
    start = time.monotonic() - 1000  # a client that has fallen behind

    async def send():
        async with Connection(Target(f"127.0.0.1:{mock.port}")) as connection:
            timed = job(3, concurrency=3, arrivals=[0, 10, 1000.05])
            return await client.send_at_times(timed, itertools.repeat(connection), start)

    traces = asyncio.run(send())
    assert [trace.due for trace in traces] == [start, start + 10, start + 1000.05]
    assert all(trace.error is None and trace.times[0] >= traces[-1].due for trace in traces)


def test_shares_add_up():
    jobs = load.share(job(10, concurrency=5, background=list("abc")), 2)
    assert [(one.concurrency, len(one.samples), one.background) for one in jobs] == [(3, 6, ["a", "c"]), (2, 4, ["b"])]
    jobs = load.share(job(3, concurrency=3, arrivals=[0, 1, 2]), 2)
    assert [([sample.name for sample in one.samples], one.arrivals) for one in jobs] == [
        (["0", "2"], [0, 2]),
        (["1"], [1]),
    ]
    assert len(load.share(job(10, concurrency=1), 8)) == 1


def test_ctrl_c_keeps_the_finished_runs_and_leaves_no_process(mock, tmp_path):
    def hold_the_second_run(request, context):
        if request.cache_salt != mock.requests[0].cache_salt:
            eventually(lambda: not context.is_active())

    mock.admit, output = hold_the_second_run, tmp_path / "report.json"
    flags = ["--num-prompts=2", "--max-concurrency=1", "--max-concurrency=2", f"--output-json={output}"]
    command = [*COMMAND, "bench", "serve", f"--grpc-port={mock.port}", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(fake=False), **pipes) as process:
        try:
            eventually(lambda: len(mock.requests) == 4 or process.poll() is not None)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGINT)
            shown, log = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert (process.returncode, len(children)) == (130, 2), log
    assert all(map(is_gone, children)) and "Traceback" not in log
    assert "1 open" in shown and len(json.loads(output.read_bytes())["runs"]) == 1
    eventually(lambda: not mock.open)


def test_background_streams_decode_throughout(mock, tmp_path):
    output, one_token = tmp_path / "report.json", pb.GenerateResponse(outputs=[pb.CompletionOutput(token_ids=[1])])

    def decode_until_cancelled(context):
        while context.is_active():
            yield one_token
            time.sleep(0.005)

    mock.background = decode_until_cancelled
    flags = {"input_len": 20, "output_len": 2, "num_prompts": 3, "request_rate": [50.0], "background_streams": 3}
    load.benchmark(LoadOptions(grpc_port=mock.port, output_json=output, plot=tmp_path / "plot.png", **flags))
    (run,) = json.loads(output.read_bytes())["runs"]
    assert [len(request.prompt_token_ids) for request in mock.requests] == [512] * 3 + [20] * 3
    assert (run["completed"], run["output_tokens"], run["request_rate"], run["gap_ms"]) == (3, 6, 50, None)
    assert run["background_gap_ms"] is not None
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    mock.background = lambda context: [one_token]
    with pytest.raises(GenerationError, match="1 of the requests failed"):
        load.benchmark(LoadOptions(grpc_port=mock.port, **flags | {"background_streams": 1, "num_prompts": 1}))


def test_the_real_server_is_waited_for_while_it_loads(tmp_path):
    output, sizes = tmp_path / "report.json", {"input_len": 20, "output_len": 30, "num_prompts": 12}
    (tmp_path / "stall-start").touch()
    with Server(tmp_path, "--skip-tokenizer-init") as server:
        port = int(server.loading().address.rpartition(":")[2])
        eventually(lambda: server.http("/v2/health/live").status == 200)
        with pytest.raises(EngineStoppedError, match="the model is loading"):
            load.benchmark(LoadOptions(grpc_port=port, **sizes))
        threading.Timer(0.3, release, [tmp_path]).start()
        load.benchmark(LoadOptions(grpc_port=port, output_json=output, ready_check_timeout_sec=PATIENCE, **sizes))
    (run,) = json.loads(output.read_bytes())["runs"]
    assert (run["completed"], run["input_tokens"], run["output_tokens"], run["compiles"]) == (12, 240, 360, 0)


def test_a_server_that_is_not_there():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(EngineStoppedError, match="no jaxserve server answers at 127"):
            load.benchmark(LoadOptions(grpc_port=reserved.getsockname()[1]))
