"""`jaxserve bench serve`: shares each run of a sweep among client processes, and gathers what they saw."""

import asyncio
import contextlib
import logging
import operator
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence

import msgspec

from jaxserve import checks
from jaxserve.bench import stats, workload
from jaxserve.bench.client import Job, Outcome, connect
from jaxserve.bench.options import CHAT_ENDPOINT, ENDPOINT, VOCAB_SIZE, LoadOptions
from jaxserve.bench.report import new_report, printable, publish, raise_for_failures
from jaxserve.bench.target import ServerState, Target
from jaxserve.bench.workload import Load
from jaxserve.errors import EngineStoppedError, GenerationError, InvalidInputError
from jaxserve.frontends.openai.options import json_flag

logger = logging.getLogger("jaxserve")

# One process reads about 10,000 messages a second. Half of the cores are left to a server on this machine.
MOST_CLIENTS = min(max((os.cpu_count() or 1) // 2, 2), 8)
_NOTICE_SECONDS = 0.05  # for every client to hear of the start before it comes

type Client = subprocess.Popen[bytes]


def benchmark(options: LoadOptions) -> None:
    from_file = workload.file_samples(options)
    if options.endpoint == CHAT_ENDPOINT and not (from_file and all(isinstance(one.prompt, str) for one in from_file)):
        raise InvalidInputError(f"--endpoint {CHAT_ENDPOINT} needs a --dataset-path whose prompts are all text")
    target = _target(options)
    server = _ask(target, options.ready_check_timeout_sec)
    target = msgspec.structs.replace(target, model=server.engine["model"])
    samples = from_file or workload.random_samples(options, server.limits)
    workload.check_fit(samples, server.limits)
    if options.background_streams and server.limits.max_model_len == checks.INT32_MAX:
        raise InvalidInputError("--background-streams needs a server whose /v1/models gives max_model_len")
    loads = workload.loads(options, samples, server.limits)
    report = new_report("serve", server.engine, options)
    try:
        for number, load in enumerate(loads, 1):
            logger.info("Run %d of %d: %d requests to %s", number, len(loads), len(samples), target.address)
            report.runs.append(_run(options, target, load))
    finally:  # the runs that ended are worth having after Ctrl-C or a server's death
        if report.runs:
            publish(report, options.output_json, options.plot)
    raise_for_failures(report)


def share(whole: Job, processes: int) -> list[Job]:
    """Deals the requests out in turn. At a fixed concurrency, a process gets them in proportion to its part of it."""
    processes = min(processes, max(whole.concurrency, len(whole.background)))
    jobs = []
    for process in range(processes):
        own = [index for index in range(len(whole.samples)) if index % whole.concurrency % processes == process]
        jobs.append(
            msgspec.structs.replace(
                whole,
                samples=[whole.samples[index] for index in own],
                arrivals=None if whole.arrivals is None else [whole.arrivals[index] for index in own],
                concurrency=len(range(process, whole.concurrency, processes)),
                background=whole.background[process::processes],
            )
        )
    return jobs


def _target(options: LoadOptions) -> Target:
    if options.base_url is None:
        return Target(options.address, options.api_key)
    # A file's ids are the user's own business, but random ones must lie in the vocabulary.
    draws_ids = options.dataset_path is None or options.background_streams
    vocab_size = options.vocab_size or (VOCAB_SIZE if draws_ids else checks.INT32_MAX)
    extra = json_flag("extra_body", options.extra_body)
    return Target(options.address, options.api_key, options.endpoint or ENDPOINT, options.model, vocab_size, extra)


def drive(started: list[Client], target: Target, load: Load) -> list[Outcome]:
    """Runs one load. `started` gains the clients that it lacks, and may be used again."""
    whole = Job(
        target=target,
        salt=uuid.uuid4().hex,
        samples=load.samples,
        arrivals=load.arrivals,
        concurrency=load.concurrency or len(load.samples),
        background=load.background,
    )
    jobs = share(whole, MOST_CLIENTS)
    start_clients(started, len(jobs))
    used = started[: len(jobs)]
    _exchange(used, jobs)
    _exchange(used, [time.monotonic() + _NOTICE_SECONDS] * len(jobs))
    return [msgspec.json.decode(line, type=Outcome) for line in _exchange(used, [None] * len(jobs))]


def _run(options: LoadOptions, target: Target, load: Load) -> stats.Run:
    before = _ask(target)
    with clients() as started:
        outcomes = drive(started, target, load)
    traces = [trace for outcome in outcomes for trace in outcome.traces]
    run = stats.summarise(traces, options.targets(), [trace for outcome in outcomes for trace in outcome.background])
    run.max_concurrency, run.request_rate = load.concurrency, load.rate
    run.client_cpu = max(outcome.cpu_seconds for outcome in outcomes) / (run.duration_s + _NOTICE_SECONDS)
    with contextlib.suppress(EngineStoppedError):  # the report then says that these are not known
        after = _ask(target)
        if before.counts and after.counts:
            run.compiles, run.preemptions = map(operator.sub, after.counts, before.counts)
    return run


def _ask(target: Target, wait: float = 0) -> ServerState:
    async def ask() -> ServerState:
        async with connect(target) as connection:
            return await connection.state(wait)

    try:
        return asyncio.run(ask())
    except GenerationError as error:
        kind = "jaxserve" if target.endpoint is None else "OpenAI-compatible"
        raise EngineStoppedError(f"no {kind} server answers at {target.address} ({printable(str(error))})") from None


@contextlib.contextmanager
def clients() -> Iterator[list[Client]]:
    """An empty list, whose processes end with the block."""
    started: list[Client] = []
    try:
        yield started
    finally:
        for client in started:
            client.kill()
        for client in started:
            with contextlib.suppress(BrokenPipeError), client:  # closes its pipes, and waits
                pass


def start_clients(started: list[Client], count: int) -> None:
    """Each has its own process group, so that Ctrl-C comes here alone, and ends them all."""
    command, pipe = [sys.executable, "-P", "-m", "jaxserve.bench.client"], subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # they run the code that this process runs
    while len(started) < count:
        started.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, process_group=0))


def _exchange(clients: list[Client], orders: Sequence[Job | float | None]) -> list[bytes]:
    """Gives each client its order, then waits for all of the answers."""
    for client, order in zip(clients, orders, strict=True):
        assert client.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # its death shows as a missing answer
            client.stdin.write(msgspec.json.encode(order) + b"\n")
            client.stdin.flush()
    answers = []
    for client in clients:
        assert client.stdout is not None
        answers.append(client.stdout.readline())
        if not answers[-1].endswith(b"\n"):
            raise GenerationError(f"a client process ended with status {client.wait()}")
    return answers
