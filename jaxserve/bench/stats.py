"""From when each request's tokens came to the figures of a run. `docs/benchmarking.md` defines each."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np


class Trace(msgspec.Struct, gc=False):
    """What happened to one request. Times are `time.monotonic()`, which all processes of a machine share."""

    name: str
    due: float
    ended: float = 0.0
    times: list[float] = msgspec.field(default_factory=list)  # of each message that had tokens
    counts: list[int] = msgspec.field(default_factory=list)  # its tokens
    prompt_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None


class Latency(msgspec.Struct, frozen=True):
    mean: float
    p50: float
    p99: float
    max: float


class Failure(msgspec.Struct, frozen=True):
    reason: str
    count: int
    example: str  # one of the requests


class Run(msgspec.Struct, kw_only=True):
    """One row of the table. Rates are per second, and a figure that does not apply is None."""

    max_concurrency: int | None = None
    request_rate: float | None = None
    replicas: int | None = None  # in a simulation, of which this is one
    completed: int
    failed: int
    duration_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    request_throughput: float
    input_throughput: float
    output_throughput: float
    request_goodput: float | None
    ttft_ms: Latency | None
    gap_ms: Latency | None
    tpot_ms: Latency | None
    e2el_ms: Latency | None
    background_gap_ms: Latency | None
    tokens_per_message: float | None
    failures: list[Failure]
    compiles: int | None = None
    preemptions: int | None = None
    client_cpu: float | None = None  # the share of a core that the busiest client process used

    @property
    def good(self) -> int:
        """The requests that met every target."""
        return round((self.request_goodput or 0) * self.duration_s)


def summarise(traces: Sequence[Trace], targets: Mapping[str, float], background: Sequence[Trace] = ()) -> Run:
    """A run lasts from its first request's due time to its last one's end. A failed request adds only its time."""
    start, end = min(trace.due for trace in traces), max(trace.ended for trace in traces)
    duration = end - start
    completed = [trace for trace in traces if trace.error is None]
    latencies = [_latencies(trace) for trace in completed]
    # An output that came in one message has no time per token, and so cannot miss that target.
    good = sum(all(own.get(metric, 0) * 1e3 <= most for metric, most in targets.items()) for own in latencies)
    input_tokens = sum(trace.prompt_tokens for trace in completed)
    output_tokens = sum(sum(trace.counts) for trace in completed)
    return Run(
        completed=len(completed),
        failed=len(traces) - len(completed),
        duration_s=duration,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=sum(trace.cached_tokens for trace in completed),
        request_throughput=len(completed) / duration,
        input_throughput=input_tokens / duration,
        output_throughput=output_tokens / duration,
        request_goodput=good / duration if targets else None,
        ttft_ms=_spread(own["ttft"] for own in latencies),
        gap_ms=_spread(_gaps(completed, start, end)),
        tpot_ms=_spread(own["tpot"] for own in latencies if "tpot" in own),
        e2el_ms=_spread(own["e2el"] for own in latencies),
        background_gap_ms=_spread(_gaps(background, start, end)),
        tokens_per_message=output_tokens / sum(len(trace.counts) for trace in completed) if completed else None,
        failures=_failures([*traces, *background]),
    )


def _latencies(trace: Trace) -> dict[str, float]:
    first, last = trace.times[0], trace.times[-1]
    latencies = {"ttft": first - trace.due, "e2el": last - trace.due}
    if later_tokens := sum(trace.counts[1:]):
        latencies["tpot"] = (last - first) / later_tokens
    return latencies


def _gaps(traces: Iterable[Trace], start: float, end: float) -> Iterable[float]:
    """The whole wait for each message that overlaps the run. Dividing it among the tokens would hide a stall."""
    pairs = (pair for trace in traces for pair in itertools.pairwise(trace.times))
    return (after - before for before, after in pairs if after >= start and before <= end)


def _spread(seconds: Iterable[float]) -> Latency | None:
    ms = np.fromiter(seconds, float) * 1e3
    return Latency(float(ms.mean()), *np.percentile(ms, [50, 99, 100]).tolist()) if len(ms) else None


def _failures(traces: Sequence[Trace]) -> list[Failure]:
    examples = {trace.error: trace.name for trace in reversed(traces)}
    counts = Counter(trace.error for trace in traces if trace.error is not None)
    return [Failure(reason, count, examples[reason]) for reason, count in counts.most_common()]
