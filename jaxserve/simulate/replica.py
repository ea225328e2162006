"""One server under one load: `StepLoop` and `Engine.step`, with a clock in place of the device and the front ends."""

import heapq
from collections.abc import Mapping

import numpy as np

from jaxserve import scheduler
from jaxserve.bench import stats
from jaxserve.bench.stats import Trace
from jaxserve.bench.workload import Load, Sample
from jaxserve.engine.loop import queue_is_full
from jaxserve.errors import InvalidInputError
from jaxserve.request import Request, SamplingParams
from jaxserve.simulate.profile import Engine, Profile
from jaxserve.simulate.work import Meter

_LONGEST_SECONDS = 1e9  # a clock that is far past it is too coarse for a step


def run(profile: Profile, load: Load, targets: Mapping[str, float]) -> stats.Run:
    """Prompts must be token ids."""
    if load.arrivals and not load.arrivals[-1] < _LONGEST_SECONDS:
        raise InvalidInputError("the requests would take over 30 years to come: raise the rate, or --burstiness")
    replica = Replica(profile, load)
    while replica.unfinished:
        replica.turn()
    result = stats.summarise(replica.traces, targets, replica.background)
    result.max_concurrency, result.request_rate = load.concurrency, load.rate
    result.preemptions = replica.state.num_preemptions
    return result


def limits_of(engine: Engine) -> scheduler.Limits:
    return scheduler.Limits(
        num_pages=engine.kv_cache_tokens // engine.block_size,
        max_model_len=engine.max_model_len,
        block_size=engine.block_size,
        max_num_seqs=engine.max_num_seqs,
        max_num_batched_tokens=engine.max_num_batched_tokens,
        enable_prefix_caching=engine.enable_prefix_caching,
        batch_scheduler_policy=engine.batch_scheduler_policy,
        window=engine.window,
        sinks=engine.sink_token_length if engine.window else 0,
    )


class Replica:
    """The host and the device each have a clock. Background streams come first, and the load once they all decode."""

    def __init__(self, profile: Profile, load: Load) -> None:
        self._profile, self._load, engine = profile, load, profile.engine
        self.state = scheduler.initial_state(limits_of(engine))
        self.traces: list[Trace] = []
        self.background: list[Trace] = []
        self.unfinished = len(load.samples)
        self._meter = Meter(engine.max_num_seqs, engine.block_size, engine.window)
        self._host = self._device = 0.0
        self._pending: scheduler.Plan | None = None
        self._coming: list[tuple[float, int, Sample, Trace]] = []  # a heap, by when each reaches the engine
        self._live: dict[str, Trace] = {}
        self._unsent, self._streams = iter(load.samples), len(load.background)
        self._starting = set(map(str, range(self._streams)))  # the background streams with no token yet
        for sample in load.background:
            self._send(sample, 0.0, self.background)
        if not self._starting:
            self._begin(0.0)

    def turn(self) -> None:
        profile, pending, due = self._profile, self._pending, self._device
        if pending is None and not self._live:
            self._host = max(self._host, self._coming[0][0])
        else:
            self.state, plan = scheduler.schedule(self.state)
            self._pending = plan if plan.num_tokens else None
            if plan.num_tokens:
                counts = self._meter.count(plan)
                launch = profile.seconds("launch", counts)
                start = self._host + profile.seconds("start", {"launch_ms": launch * 1e3})  # part way through it
                self._device, self._host = max(due, start) + profile.device_seconds(counts), self._host + launch
            if pending is not None:
                self._host = max(self._host, due)
                self._commit(pending)
        self._take_arrivals()

    def _commit(self, plan: scheduler.Plan) -> None:
        self.state, events = scheduler.commit(self.state, plan, np.zeros(plan.num_samples, np.int32))
        counts = {"step": 1.0, "event": len(events), "ended": 0}
        seen = self._host + self._profile.seconds("outbound", counts)
        for event in events:
            trace = self._live[event.request_id]
            trace.times.append(seen)
            trace.counts.append(1)
            if event.finish_reason:
                counts["ended"] += 1
                trace.cached_tokens = event.num_cached_tokens
                self._end(int(event.request_id), self._live.pop(event.request_id), seen)
        if self._starting:
            self._starting -= {event.request_id for event in events}
            if not self._starting:
                self._begin(seen)
        self._host += self._profile.seconds("commit", counts)

    def _take_arrivals(self) -> None:
        engine, requests, tokens = self._profile.engine, [], 0
        full = self.state.num_waiting >= engine.max_queued_requests
        arrived = []
        while self._coming and self._coming[0][0] <= self._host:
            arrived.append(heapq.heappop(self._coming))
        for _, number, sample, trace in arrived:
            if full or len(self._live) >= engine.max_num_seqs + engine.max_queued_requests:
                trace.error = queue_is_full(engine.max_queued_requests)
                self._end(number, trace, self._host)
                continue
            assert not isinstance(sample.prompt, str)
            params = SamplingParams(max_tokens=sample.output_len, ignore_eos=True)
            requests.append(Request(request_id=str(number), prompt_token_ids=sample.prompt, params=params))
            self._live[str(number)] = trace
            tokens += len(sample.prompt)
        if requests:
            self.state = scheduler.submit(self.state, requests)
            self._host += self._profile.seconds("intake", {"request": len(requests), "token": tokens})

    def _begin(self, now: float) -> None:
        load = self._load
        for offset, sample in zip(load.arrivals or [0.0] * (load.concurrency or 0), self._unsent, strict=False):
            self._send(sample, now + offset, self.traces)

    def _send(self, sample: Sample, due: float, kept: list[Trace]) -> None:
        trace, number = (
            Trace(sample.name, due, prompt_tokens=len(sample.prompt)),
            len(self.traces) + len(self.background),
        )
        kept.append(trace)
        delay = self._profile.seconds("inbound", {"request": 1, "token": len(sample.prompt)})
        heapq.heappush(self._coming, (due + delay, number, sample, trace))

    def _end(self, number: int, trace: Trace, now: float) -> None:
        trace.ended = now
        if number < self._streams:
            trace.error = (
                "it ran out of room before the run ended; shorten the run, or raise max_model_len or the cache"
            )
            return
        self.unfinished -= 1
        if sample := next(self._unsent, None):
            self._send(sample, now, self.traces)
