"""A whole server whose engine runs in this process, so that each step can be timed beside what the clients saw."""

import contextlib
import gc
import select
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import msgspec

from jaxserve.bench import load as loading
from jaxserve.bench.stats import Trace
from jaxserve.bench.target import Target
from jaxserve.bench.workload import Load
from jaxserve.config import EngineOptions
from jaxserve.engine import intake
from jaxserve.engine.loop import StepLoop
from jaxserve.engine.watchdog import shared_file
from jaxserve.errors import GenerationError
from jaxserve.frontends.options import ServerOptions
from jaxserve.metrics.recorder import Recorder
from jaxserve.metrics.table import Table
from jaxserve.net import ports
from jaxserve.request import Event, Request
from jaxserve.scheduler.plan import Plan
from jaxserve.server.control import Loaded, Ready, Start
from jaxserve.server.supervisor import _Process
from jaxserve.simulate.work import Counts, Meter

if TYPE_CHECKING:
    from jaxserve.engine.core import Engine

_POLL_SECONDS = 0.005


class Turn(msgspec.Struct, gc=False):
    """One turn of the step loop: it launches a step, waits for the one before, and takes in new requests."""

    began: float
    launched: float = 0.0
    waited: float = 0.0  # as `launched`, if no step was in flight
    counts: Counts | None = None  # of the step that it launched
    events: int = 0  # of the step that it waited for
    ended: int = 0  # requests that those end
    arrivals: int = 0
    arrived_tokens: int = 0
    idle: bool = False  # it left the engine with nothing to do


class Passage(msgspec.Struct, gc=False):
    """A request, as the engine saw it."""

    submitted: float
    first_turn: int = -1  # that gave a token
    last_turn: int = -1


class Recording(msgspec.Struct):
    """All that was measured under one load."""

    turns: list[Turn]
    traces: list[Trace]
    passages: list[Passage | None]  # for each trace; None if its prompt is also another's
    background: list[Trace]
    preemptions: int


class TimedServer:
    """While a load runs, this process only steps: its main thread waits for the clients."""

    def __init__(self, engine: "Engine", target: Target, clients: list[loading.Client]) -> None:
        self.engine, self._target, self._clients = engine, target, clients
        self.failure = Future[None]()
        self.steps: list[tuple[Turn, Plan | None, list[Event]]] = []  # of the last load
        self._submitted: list[tuple[float, list[Request]]] = []
        self._meter = Meter(engine.info.max_num_seqs, engine.info.block_size, engine.info.window)
        self._turn = Turn(0.0)
        self._hook(engine)

    def record(self, load: Load) -> Recording:
        self.steps, self._submitted, before = [], [], self.engine.stats().preemptions
        outcomes = loading.drive(self._clients, self._target, load)
        while not (self.failure.done() or self._is_at_rest()):
            time.sleep(_POLL_SECONDS)
        if self.failure.done():
            self.failure.result()
        traces = [trace for outcome in outcomes for trace in outcome.traces]
        background = [trace for outcome in outcomes for trace in outcome.background]
        if failed := next((trace for trace in traces if trace.error), None):
            raise GenerationError(f"a timed request failed: {failed.error}")
        for turn, plan, events in self.steps:
            turn.counts = self._meter.count(plan) if plan else None
            turn.events, turn.ended = len(events), sum(event.finish_reason is not None for event in events)
        by_prompt, prompts = self._passages(), {sample.name: tuple(sample.prompt) for sample in load.samples}
        passages = [by_prompt[prompts[trace.name]] for trace in traces]
        turns, preemptions = [turn for turn, _, _ in self.steps], self.engine.stats().preemptions - before
        return Recording(turns, traces, passages, background, preemptions)

    def _is_at_rest(self) -> bool:
        return not self.engine.busy and (not self.steps or self.steps[-1][0] is self._turn)

    def _passages(self) -> dict[tuple[Any, ...], Passage | None]:
        by_id, by_prompt = {}, dict[tuple[Any, ...], Passage | None]()
        for when, requests in self._submitted:
            for request in requests:
                prompt, by_id[request.request_id] = tuple(request.prompt_token_ids), Passage(when)
                by_prompt[prompt] = None if prompt in by_prompt else by_id[request.request_id]
        for number, (_, _, events) in enumerate(self.steps):
            for passage in (by_id[event.request_id] for event in events):
                passage.first_turn, passage.last_turn = number if passage.first_turn < 0 else passage.first_turn, number
        return by_prompt

    def _hook(self, engine: Any) -> None:
        """The hooks only note things down. All counting is left until the load has ended."""
        step, commit, submit = engine.step, engine._commit, engine.submit

        def timed_step() -> list[Event]:
            turn = self._turn = Turn(time.monotonic())
            events: list[Event] = step()
            if not turn.waited:
                turn.launched = turn.waited = time.monotonic()
            self.steps.append((turn, engine.plan, events))
            turn.idle = engine.plan is None and not engine.busy
            return events

        def timed_commit(runner: Any, launched: Any) -> Any:
            self._turn.launched = time.monotonic()
            launched.wait()
            self._turn.waited = time.monotonic()
            return commit(runner, launched)

        def timed_submit(requests: Iterable[Request]) -> None:
            requests = list(requests)
            self._submitted.append((time.monotonic(), requests))
            self._turn.arrivals += len(requests)
            self._turn.arrived_tokens += sum(len(request.prompt_token_ids) for request in requests)
            submit(requests)

        engine.step, engine._commit, engine.submit = timed_step, timed_commit, timed_submit


@contextlib.contextmanager
def timed_server(options: EngineOptions) -> Iterator[TimedServer]:
    """It listens on free ports of 127.0.0.1."""
    server = ServerOptions(port=0, grpc_port=0, metrics_port=0, disable_log_stats=True)
    with contextlib.ExitStack() as stack:
        addresses = stack.enter_context(ports.reserve_all(server))
        start = Start(options, server, addresses, stack.enter_context(shared_file()))
        Table.make_room(start.metrics, 1 + server.front_ends)
        connections, front_ends = [], []
        for number in range(1, server.front_ends + 1):
            ours, theirs = socket.socketpair()
            connections.append(stack.enter_context(ours))
            process = _Process(
                "front-end", "front_end_process", msgspec.structs.replace(start, number=number), [theirs]
            )
            stack.enter_context(process.link.socket)
            stack.callback(process.reap, 0)
            front_ends.append(process)
        clients = stack.enter_context(loading.clients())
        loading.start_clients(clients, loading.MOST_CLIENTS)
        engine = _start_engine(options)
        stack.callback(gc.unfreeze)
        timed = TimedServer(engine, Target(str(addresses.grpc)), clients)
        metrics = Recorder(Table(start.metrics, 0))
        loop = StepLoop(engine, connections, options.max_queued_requests, metrics=metrics)
        thread = threading.Thread(target=_run, args=(loop, timed.failure), daemon=True)
        thread.start()
        try:
            for process in front_ends:
                process.link.send(Loaded(engine.info))
            for process in front_ends:
                _await_ready(process)
            yield timed
        finally:
            for process in front_ends:
                process.reap(0)
            thread.join()  # it ends with its last client
            engine.close()


def _start_engine(options: EngineOptions) -> "Engine":
    """As the server's own process does."""
    gc.disable()
    try:
        from jaxserve.engine.core import Engine  # imports JAX

        engine = Engine(options, intake.tokenizer_for(options), warm=True)
        gc.collect()
        gc.freeze()
        return engine
    finally:
        gc.enable()


def _run(loop: StepLoop, failure: Future[None]) -> None:
    try:
        loop.run()
        raise GenerationError("the front ends have ended")
    except BaseException as error:
        failure.set_exception(error)


def _await_ready(process: _Process) -> None:
    while True:
        select.select([process], [], [])
        if (reports := process.reports()) is None:
            raise process.death()
        if any(isinstance(report, Ready) for report in reports):
            return
