"""A client process, which sends its share of a run's requests and notes when their tokens come.

It exchanges lines of JSON with its parent on stdin and stdout, and exits as soon as stdin closes. For each run:

    a `Job`          -> null, once it is connected and its background streams decode
    the start time   -> null, once its requests have ended
    null             -> its `Outcome`
"""

import asyncio
import contextlib
import gc
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

import msgspec
import uvloop

from jaxserve.bench import grpc_driver, openai_driver
from jaxserve.bench.stats import Trace
from jaxserve.bench.target import Target
from jaxserve.bench.workload import Sample
from jaxserve.errors import GenerationError

_MOST_CONNECTIONS = 16

type Connection = grpc_driver.Connection | openai_driver.Connection


class Job(msgspec.Struct, frozen=True, kw_only=True):
    target: Target
    salt: str  # keeps the prefixes that other runs cached out of this one
    samples: list[Sample]
    arrivals: list[float] | None  # when each is due, in seconds from the start; None keeps `concurrency` of them open
    concurrency: int
    background: list[Sample]


class Outcome(msgspec.Struct, frozen=True):
    traces: list[Trace]
    background: list[Trace]
    cpu_seconds: float


def connect(target: Target) -> Connection:
    return grpc_driver.Connection(target) if target.endpoint is None else openai_driver.Connection(target)


async def send_at_times(job: Job, connections: Iterator[Connection], start: float) -> list[Trace]:
    """A request is timed from when it was due, so a client that falls behind cannot flatter the server."""
    tasks = []
    for sample, offset in zip(job.samples, job.arrivals or (), strict=True):
        await _sleep_until(start + offset)
        tasks.append(asyncio.create_task(_request(next(connections), sample, job.salt, start + offset)))
    return await asyncio.gather(*tasks)


async def keep_open(job: Job, connections: Iterator[Connection], start: float) -> list[Trace]:
    queue, traces = iter(job.samples), []

    async def user(connection: Connection) -> None:
        for sample in queue:
            traces.append(await _request(connection, sample, job.salt, time.monotonic()))

    await _sleep_until(start)
    await asyncio.gather(*map(user, itertools.islice(connections, job.concurrency)))
    return traces


async def _sleep_until(moment: float) -> None:
    while (left := moment - time.monotonic()) > 0:  # the loop's timers round, and may fire early
        await asyncio.sleep(left)


async def _request(connection: Connection, sample: Sample, salt: str, due: float) -> Trace:
    trace = await _follow(connection, sample, salt, due, lambda: True)
    if trace.error is None and (tokens := sum(trace.counts)) != sample.output_len:
        trace.error = f"the output had {tokens} tokens, not {sample.output_len}; check max_model_len and ignore_eos"
    return trace


async def _background(
    connection: Connection, sample: Sample, salt: str, decoding: asyncio.Event, over: asyncio.Event
) -> Trace:
    """Reads one message past the end of the run, so that a stall which is open then is counted."""

    def go_on() -> bool:
        decoding.set()
        return not over.is_set()

    trace = await _follow(connection, sample, salt, time.monotonic(), go_on)
    decoding.set()
    if trace.error is None and not over.is_set():
        trace.error = "it ran out of room before the run ended; shorten the run, or raise max_model_len or the cache"
    return trace


async def _follow(connection: Connection, sample: Sample, salt: str, due: float, go_on: Callable[[], bool]) -> Trace:
    trace = Trace(sample.name, due)
    try:
        async with contextlib.aclosing(connection.stream(sample, salt)) as messages:
            async for message in messages:
                if message.prompt_tokens:
                    trace.prompt_tokens, trace.cached_tokens = message.prompt_tokens, message.cached_tokens
                if message.late and trace.counts:
                    trace.counts[-1] += message.tokens
                elif message.tokens:
                    trace.times.append(time.monotonic())
                    trace.counts.append(message.tokens)
                    if not go_on():
                        break
    except GenerationError as error:
        trace.error = str(error)
    trace.ended = time.monotonic()
    return trace


async def _main() -> None:
    orders: asyncio.Queue[bytes] = asyncio.Queue()
    threading.Thread(target=_listen, args=(asyncio.get_running_loop(), orders), daemon=True).start()
    while True:
        job = msgspec.json.decode(await orders.get(), type=Job)
        pool = [connect(job.target) for _ in range(min(job.concurrency + len(job.background), _MOST_CONNECTIONS))]
        async with contextlib.AsyncExitStack() as stack:
            for connection in pool:
                stack.push_async_exit(connection.__aexit__)
            await _run(job, pool, orders)


async def _run(job: Job, pool: list[Connection], orders: asyncio.Queue[bytes]) -> None:
    # Connecting is not timed. If the server has gone, the requests will say so.
    await asyncio.gather(*(connection.state() for connection in pool), return_exceptions=True)
    connections, over = itertools.cycle(pool), asyncio.Event()
    streams = []
    for sample in job.background:
        decoding = asyncio.Event()
        streams.append(asyncio.create_task(_background(next(connections), sample, job.salt, decoding, over)))
        await decoding.wait()
    gc.freeze()  # a full collection would look like a gap
    _answer(None)

    start, cpu_before = float(await orders.get()), time.process_time()
    traces = await (keep_open if job.arrivals is None else send_at_times)(job, connections, start)
    cpu_seconds = time.process_time() - cpu_before
    _answer(None)

    await orders.get()
    over.set()
    _answer(Outcome(traces, await asyncio.gather(*streams), cpu_seconds))


def _listen(loop: asyncio.AbstractEventLoop, orders: asyncio.Queue[bytes]) -> None:
    for line in sys.stdin.buffer:
        loop.call_soon_threadsafe(orders.put_nowait, line)
    os._exit(1)


def _answer(message: Outcome | None) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    uvloop.run(_main())
