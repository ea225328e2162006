"""The checks on a finished soak, and its report."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from benchmarks.soak.asks import PROTOCOLS, Fate
from benchmarks.soak.client import OVERLOAD, Tally
from benchmarks.soak.server import State

MOST_BYTES_A_REQUEST = 64
FATES = get_args(Fate.__value__)
_LEAST_OVERLOAD = 0.9 * OVERLOAD  # the share of patient requests is drawn, and the last ones served call for no more


@dataclass(frozen=True, kw_only=True)
class Run:
    """Under one policy."""

    policy: str
    warm_up: Tally
    rest: Tally
    seconds: float  # of the rest
    ready: State
    warm: State
    end: State
    answers_before: list[str]
    answers_after: list[str]
    complaints: list[str]
    exit_status: int

    @property
    def whole(self) -> Tally:
        return self.warm_up + self.rest

    @property
    def overload(self) -> float:
        """Of the callers that wait for their answers: how many came for each that got one."""
        served, refused = (self.rest.count(fate, patient=True) for fate in ("served", "refused"))
        return (served + refused) / max(served, 1)

    @property
    def grown(self) -> dict[str, int]:
        """The system may drop a library's pages at any time, which must not hide growth elsewhere."""
        kinds = (self.end.resident, self.warm.resident), (self.end.private, self.warm.private)
        return {name: max(end[name] - warm.get(name, 0) for end, warm in kinds) for name in self.end.resident}

    @property
    def growth(self) -> float:
        """Bytes a request. A process that has shrunk does not make up for one that has grown."""
        return sum(max(size, 0) for size in self.grown.values()) / max(self.rest.sent, 1)

    def since_ready(self, name: str, label: str = "") -> int:
        return self.end.metric(name, label) - self.ready.metric(name, label)


def failures(run: Run) -> Iterator[str]:
    yield from _of_accounts(run)
    stats = run.end.stats
    if stats.running_requests or stats.waiting_requests:
        yield f"requests: {stats.running_requests} still run, and {stats.waiting_requests} wait"
    if stats.free_pages != stats.total_pages:
        yield f"pages: {stats.total_pages - stats.free_pages} of {stats.total_pages} are neither free nor cached"
    if stats.compiles_since_ready:
        yield f"compiles: {stats.compiles_since_ready} since the server was ready"
    if run.answers_after != run.answers_before:
        yield "answers: a fixed prompt has another answer than before"
    if run.growth >= MOST_BYTES_A_REQUEST:
        yield f"memory: it grew by {run.growth:.0f} bytes a request, and must stay under {MOST_BYTES_A_REQUEST}"
    if run.complaints:
        yield f"log: {len(run.complaints)} errors, of which the first is {run.complaints[0]!r}"
    if run.exit_status:
        yield f"exit: SIGTERM ended the server with status {run.exit_status}"
    yield from _of_load(run)


def _of_accounts(run: Run) -> Iterator[str]:
    """The server's counters must agree with the clients. A caller that has left cannot know its request's fate."""
    tally = run.whole
    for breach, count in tally.breaches.most_common():
        yield f"requests: {count} x {breach}"
    if run.end.open_requests:
        yield f"accounts: the server's requests and their ends differ by {run.end.open_requests}"
    if failed := run.since_ready("tgi_request_failure", "generation"):
        yield f"accounts: {failed} requests failed in the server"
    counted = {
        "served": run.since_ready("tgi_request_success"),
        "refused": run.since_ready("tgi_request_failure", "overloaded"),
        "bad": run.since_ready("tgi_request_failure", "validation"),
    }
    for fate, count in counted.items():
        if count < tally.count(fate):
            yield f"accounts: the server counts {count} as {fate}, and the clients {tally.count(fate)}"
    if (total := sum(counted.values()) + run.since_ready("tgi_request_failure", "dropped")) > tally.sent:
        yield f"accounts: the server counts {total} ends of {tally.sent} requests"


def _of_load(run: Run) -> Iterator[str]:
    """A run that never strained the server proves nothing."""
    if run.overload < _LEAST_OVERLOAD:
        yield (
            f"load: only {run.overload:.2f} times what was served. Give more --clients or a higher --api-server-count, "
            "whichever are short of CPU, or more --tokens"
        )
    if bool(preemptions := run.end.stats.preemptions) != (run.policy == "max_utilization"):
        yield f"load: {preemptions} preemptions under {run.policy}"
    if not run.since_ready("vllm:prefix_cache_hits_total"):
        yield "load: no prefix was found in the cache"
    if missing := [f"{by} {fate}" for by in PROTOCOLS for fate in FATES if not run.whole.count(fate, protocol=by)]:
        yield f"load: there was no request of these kinds: {', '.join(missing)}"


def report(run: Run) -> Iterator[str]:
    tally, rest = run.whole, run.rest
    yield f"{run.policy}: {tally.sent} requests, of which {run.warm_up.sent} were the warm-up"
    yield " " * 14 + "".join(f"{fate:>11}" for fate in FATES)
    for protocol in (*PROTOCOLS, None):
        yield f"  {protocol or 'all':<12}" + "".join(f"{tally.count(fate, protocol=protocol):>11}" for fate in FATES)
    yield (
        f"  {rest.sent / run.seconds:.0f} requests/s for {run.seconds:.0f} s, at {run.overload:.2f} times what was "
        f"served; {run.since_ready('vllm:generation_tokens_total')} output tokens, "
        f"{run.since_ready('vllm:prefix_cache_hits_total')} from the prefix cache, "
        f"{run.end.stats.preemptions} preemptions"
    )
    yield f"  resident memory since the warm-up: {run.growth:.1f} bytes a request"
    for name, size in run.end.resident.items():
        busy = (run.end.cpu_seconds[name] - run.warm.cpu_seconds.get(name, 0)) / run.seconds
        private = run.end.private[name] - run.warm.private.get(name, 0)
        yield (
            f"    {name}: {size / 2**20:.1f} MiB, {run.grown[name] / 2**10:+.0f} KiB ({private / 2**10:+.0f} private), "
            f"on {busy:.2f} cores"
        )
    yield f"  clients: on {', '.join(f'{seconds / run.seconds:.2f}' for seconds in rest.cpu_seconds)} cores"
