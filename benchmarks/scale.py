"""Runs large jobs at a tenth of their size and at all of it, and prints the CPU time and peak memory for each unit.

The model is tiny, and its attention reads only the last 64 keys, so any growth is the engine's own. The library still
keeps every page. The protocols' outputs come from the tests' mock engine. Needs Linux and no GPU. Exits with 1 if a
unit of the large job takes over twice the CPU time.

    JAX_PLATFORMS=cpu python benchmarks/scale.py
"""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import itertools
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import aiohttp
import grpc
import psutil
from made_up_tokenizer import write_tokenizer

from jaxserve import LLM, SamplingParams
from jaxserve.request import Request
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceStub

QUEUED, PROMPTS, PROMPT, OUTPUT = 10_000, 100_000, 128_000, 20_000
VOCAB, ROWS = 512, 32
CONFIG = {"model_type": "llama", "vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 32}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 2**17}
OPTIONS = {"load_format": "dummy", "dtype": "float32", "max_attention_window_size": 64, "max_num_seqs": ROWS}
OPTIONS |= {"max_model_len": 2**17, "kv_cache_tokens": 2**18, "max_num_batched_tokens": 256}
STOPS = [start + "§§§§" for start in ("e", " ", "1", "t")]  # which often begin, and never end
TEASE = "the§§ 1§§§ e§ and a word"  # the mock engine repeats its prompt
PROTOCOLS = ("completions", "chat", "tgi", "triton", "grpc")
PARTS = ("library", "server", "outputs")

type Job = Callable[[int], Callable[[], object]]  # prepares what is timed, for that many units

draw, names = random.Random(0), map(str, itertools.count())


class Table:
    def __init__(self, only: str) -> None:
        self.only, self.sound = only, True
        print("| Job | Units | Process | CPU, µs a unit: tenth | whole | Peak memory, bytes a unit: tenth | whole |")
        print("|" + "---|" * 7)

    def add(self, title: str, size: int, job: Job, processes: dict[str, psutil.Process]) -> None:
        if not re.search(self.only, title):
            return
        job(size // 100)()  # what is done once is not counted
        tenth, whole = (self.measure(job, count, list(processes.values())) for count in (size // 10, size))
        for name, small, large in zip(processes, tenth, whole, strict=True):
            cells = (f"{value:,.{int(value < 100)}f}" for pair in zip(small, large, strict=True) for value in pair)
            print("|", " | ".join([title, f"{size:,}", name, *cells]), "|", flush=True)
            self.sound &= large[0] <= 2 * small[0]

    def measure(self, job: Job, count: int, processes: list[psutil.Process]) -> list[tuple[float, float]]:
        work = job(count)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # the peak starts again from here
        before = list(map(usage, processes))
        work()
        pairs = zip(before, map(usage, processes), strict=True)
        return [(1e6 * (new[0] - old[0]) / count, max(new[1] - old[1], 0) / count) for old, new in pairs]


def usage(process: psutil.Process) -> tuple[float, int]:
    """CPU seconds so far, and the peak of resident bytes."""
    peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return time.clock_gettime((~process.pid << 3) | 2), 1024 * int(peak)  # as clock_getcpuclockid gives it


def ids(count: int) -> list[int]:
    return draw.choices(range(1, VOCAB), k=count)


def text(count: int) -> str:
    """Of that many tokens: no two of these characters merge."""
    return "".join(draw.choices("!#$%&*+;<=>?@^~", k=count))


def library(table: Table, folder: str) -> None:
    from jaxserve.models.config import ModelConfig

    with mock.patch.object(ModelConfig, "widest_window", None):
        llm = LLM(folder, **OPTIONS)
    llm._engine.warm_up()
    engine, add = llm._engine, partial(table.add, processes={"library": psutil.Process()})
    one = partial(SamplingParams, max_tokens=1)

    def generate(prompts: Any, params: SamplingParams) -> Callable[[], object]:
        return partial(llm.generate, prompts, params, use_tqdm=False)

    def queue(requests: list[Request]) -> None:
        for request in requests:
            engine.submit([request])
            engine.stats()
        for request in requests[::2]:
            engine.abort([request.request_id])
        while engine.busy:
            engine.step()

    def queued(count: int) -> Callable[[], None]:
        request = partial(Request, params=one())
        given = [request(request_id=f"q{next(names)}", prompt_token_ids=ids(8), priority=n % 7) for n in range(count)]
        return partial(queue, given)

    def cached(count: int) -> Callable[[], object]:
        (again := generate(ids(count), one()))()
        return again

    add("Queued one by one, with stats; half cancelled", QUEUED, queued)
    add("Prompts in one `generate`", PROMPTS, lambda count: generate([text(8) for _ in range(count)], one()))
    add("Prompt, as ids", PROMPT, lambda count: generate(ids(count), one()))
    add("Prompt, as text", PROMPT, lambda count: generate(text(count), one()))
    add("Prompt, cached", PROMPT, cached)
    add("Prompt, with logprobs", PROMPT, lambda count: generate(ids(count), one(prompt_logprobs=1)))
    penalised = one(max_tokens=16, repetition_penalty=1.2, frequency_penalty=0.1, no_repeat_ngram_size=4)
    add("Prompt, with penalties", PROMPT, lambda count: generate(ids(count), penalised))
    long = partial(SamplingParams, stop=STOPS, logprobs=2, frequency_penalty=0.001)
    add("Output, with stops and logprobs", OUTPUT, lambda count: generate(ids(8), long(max_tokens=count)))


class Caller:
    def __init__(self, session: aiohttp.ClientSession, stub: InferenceStub) -> None:
        self.session, self.stub = session, stub

    async def post(self, path: str, **body: Any) -> bytes:
        async with self.session.post(path, json=body) as reply:
            content = await reply.read()
        if reply.status != 200 or b'"error"' in content:
            raise RuntimeError(f"{path}: {content[-500:]!r}")
        return content

    async def until(self, field: str, count: int) -> None:
        while getattr((await self.stub.Info(pb.InfoRequest())).stats, field) != count:
            await asyncio.sleep(0.02)

    async def queue(self, count: int) -> None:
        """Half by HTTP and half by gRPC, behind one request that takes every row."""
        endless = pb.SamplingParams(max_tokens=2**16, n=ROWS)
        blocker = self.stub.Generate(pb.GenerateRequest(prompt="a", sampling_params=endless))
        await self.until("running_requests", ROWS)
        calls: list[asyncio.Future[Any]] = []
        while len(calls) < count:
            for priority in range(25):
                ask = pb.GenerateRequest(prompt=text(8), priority=priority, sampling_params={"max_tokens": 1})
                post = self.post("/v1/completions", prompt=text(8), priority=priority, max_tokens=1)
                calls += map(asyncio.ensure_future, (self.stub.Generate(ask), post))
            await self.until("waiting_requests", len(calls))
            await (await self.session.get("/metrics")).read()
        draw.shuffle(calls)
        for _ in range(count // 2):
            calls.pop().cancel()
            await asyncio.sleep(0)
        await self.until("waiting_requests", len(calls))
        blocker.cancel()
        await asyncio.gather(*calls)

    async def prompt(self, count: int) -> None:
        await self.post("/v1/completions", prompt=text(count), max_tokens=1, echo=True, logprobs=1)

    async def output(self, protocol: str, stream: bool, count: int) -> None:
        asked: dict[str, Any] = {"max_tokens": count, "stop": STOPS}
        suffix = "_stream" * stream
        if protocol == "grpc":
            ask = pb.GenerateRequest(prompt=TEASE, sampling_params=asked | {"logprobs": 2})
            parts = (
                [part async for part in self.stub.GenerateStream(ask)] if stream else [await self.stub.Generate(ask)]
            )
            reply = parts[-1].outputs[0].finish_reason.encode().join([b'"', b'"'])
        elif protocol == "completions":
            reply = await self.post("/v1/completions", prompt=TEASE, logprobs=2, stream=stream, **asked)
        elif protocol == "chat":
            asked |= {"messages": [{"role": "user", "content": TEASE}], "logprobs": True, "top_logprobs": 2}
            reply = await self.post("/v1/chat/completions", stream=stream, **asked)
        elif protocol == "tgi":
            parameters = {"max_new_tokens": count, "stop": STOPS, "do_sample": True, "details": True, "top_n_tokens": 2}
            reply = await self.post(f"/generate{suffix}", inputs=TEASE, parameters=parameters)
        else:
            asked = {"max_tokens": count, "stop_words": STOPS, "top_k": 100, "return_log_probs": True, "stream": stream}
            reply = await self.post(f"/v2/models/ensemble/generate{suffix}", text_input=TEASE, **asked)
        if b'"length"' not in reply and not (protocol == "triton" and len(reply) > 4 * count):
            raise RuntimeError(f"{protocol} ended early: {reply[-500:]!r}")


@contextlib.contextmanager
def started(folder: str, mock_engine: bool) -> Iterator[tuple[str, str, dict[str, psutil.Process]]]:
    """The server's HTTP and gRPC addresses, and its processes."""
    options = OPTIONS | {"max_queued_requests": QUEUED, "api_server_count": 1, "port": 0, "grpc_port": 0}
    options |= {"metrics_port": 0, "chat_template": "{{ messages[0].content }}"}
    command = [sys.executable, "-m", "jaxserve", "serve", folder, *(f"--{key}={to}" for key, to in options.items())]
    root, path = Path(__file__).resolve().parents[1], Path(folder, "log")
    variables = os.environ | ({"PYTHONPATH": f"{root / 'tests/server/site'}:{root}"} if mock_engine else {})
    with path.open("w") as file, subprocess.Popen(command, stderr=file, env=variables) as server:
        try:
            while "Ready after" not in (log := path.read_text()):
                if server.poll() is not None:
                    sys.exit(path.read_text())
                time.sleep(0.2)
            children = psutil.Process(server.pid).children()
            engine, front = ([one for one in children if name in str(one.cmdline())] for name in ("engine_", "front_"))
            url, address = (re.findall(each, log)[0] for each in (r"HTTP on ([^\s,]+)", r"gRPC (?:at|on) (\S+)"))
            yield url, address, ({} if mock_engine else {"engine": engine[0]}) | {"front end": front[0]}
        finally:
            server.terminate()


def served(table: Table, folder: str, jobs: list[tuple[Any, ...]], *, mock_engine: bool) -> None:
    """A job is a title, a size, and a method of `Caller` with its arguments."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with started(folder, mock_engine) as (url, address, processes):

        async def call(work: Callable[..., Any], *args: Any) -> None:
            http = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
            options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
            async with http, grpc.aio.insecure_channel(address, options) as rpc:
                await work(Caller(http, InferenceStub(rpc)), *args)

        def job(work: list[Any], count: int) -> Callable[[], None]:
            return lambda: runner.run(call(*work, count))

        with asyncio.Runner() as runner:
            for title, size, *work in jobs:
                table.add(title, size, partial(job, work), processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="", help="a pattern for the jobs' titles")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text(json.dumps(CONFIG | {"eos_token_id": 0}))
        write_tokenizer(folder, Path(folder))
        config.write_text(json.dumps(CONFIG | {"eos_token_id": None}))  # so that every output runs to its length
        table = Table(args.only)
        if "library" in args.parts:
            library(table, folder)
        if "server" in args.parts:
            queue = "Served: queued, with metrics; half cancelled", QUEUED, Caller.queue
            prompt = "Served: prompt, echoed with logprobs", PROMPT, Caller.prompt
            served(table, folder, [queue, prompt], mock_engine=False)
        if "outputs" in args.parts:
            kinds = itertools.product(PROTOCOLS, {"whole": False, "streamed": True}.items())
            jobs = [(f"Output, {api}, {how}", OUTPUT, Caller.output, api, stream) for api, (how, stream) in kinds]
            served(table, folder, jobs, mock_engine=True)
    sys.exit(not table.sound)


if __name__ == "__main__":
    main()
