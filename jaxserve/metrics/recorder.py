"""The series that are kept, and how requests and steps add to them."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxserve.errors import EngineStoppedError, GenerationError, InvalidInputError, OverloadedError
from jaxserve.metrics.progress import Progress
from jaxserve.metrics.table import Histogram, Number, Table
from jaxserve.metrics.transfers import Transfers
from jaxserve.speculation import MAX_DRAFTS

if TYPE_CHECKING:
    from jaxserve.scheduler.plan import Plan

# Each set has all of vLLM's bounds, so that queries on one `le` carry over.
_SHORT = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.04, 0.05, 0.06, 0.075, 0.08, 0.1, 0.15, 0.2, 0.25)
_TOKEN_SECONDS = (*_SHORT, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560)
_LONG = (10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_REQUEST_SECONDS = (0.001, 0.01, 0.03, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, *_LONG)
_SIZES = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_STEP_SIZES = tuple(2**power for power in range(15))

_FAILURES = {InvalidInputError: "validation", OverloadedError: "overloaded", GenerationError: "generation"}


class Recorder:
    """A front end's `EngineClient` reports every request here, whatever its protocol. The step loop reports steps."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.submitted, self.prompt_tokens, self.cached_tokens, self.output_tokens = (Number(table) for _ in range(4))
        self.outcomes = {reason: Number(table) for reason in ("stop", "length", "abort", "error")}
        self.failures = {name: Number(table) for name in _FAILURES.values()}
        self.accepted_at = [Number(table) for _ in range(MAX_DRAFTS)]
        self.accepted_lengths = Histogram(table, _SIZES[:4])
        self.first_token, self.token_gap, self.time_per_token, self.checking = (
            Histogram(table, _TOKEN_SECONDS) for _ in range(4)
        )
        self.latency, self.queueing, self.inference, self.prefill, self.decode = (
            Histogram(table, _REQUEST_SECONDS) for _ in range(5)
        )
        self.prompt_length, self.output_length, self.longest_output, self.max_tokens = (
            Histogram(table, _SIZES) for _ in range(4)
        )
        self.choices = Histogram(table, _SIZES[:5])
        self.step_tokens, self.step_rows = Histogram(table, _STEP_SIZES), Histogram(table, _STEP_SIZES)
        self.step_seconds, self.publishing, self.detokenizing = (
            {method: Histogram(table, _TOKEN_SECONDS) for method in ("prefill", "decode")} for _ in range(3)
        )
        self.prompt_rows, self.decode_rows, self.prefill_tokens = (Number(table) for _ in range(3))  # in the last step
        self.transfers = Transfers(table)
        self.models: dict[str, ModelCalls] = {}

    def model(self, name: str, version: str, *, runs_engine: bool) -> "ModelCalls":
        """The calls to one of Triton's models. Ask for each while the routes are added, in a fixed order.

        The engine's load is shown under the model that `runs_engine`.
        """
        if name not in self.models:
            self.models[name] = ModelCalls(self._table, version, runs_engine)
        return self.models[name]

    def refused(self, error: Exception) -> None:
        for kind, name in _FAILURES.items():
            if isinstance(error, kind):
                self.failures[name].add()

    def queued(self, progress: Progress) -> None:
        self.submitted.add()
        self.checking.add(progress.queued - progress.arrived)

    def began(self, progress: Progress) -> None:
        self.prompt_tokens.add(progress.prompt_tokens)
        self.cached_tokens.add(progress.cached_tokens)
        self.first_token.add(progress.first_token - progress.arrived)

    def stepped(self, method: str, tokens: int, gaps: list[float], accepted: list[int], seconds: float) -> None:
        """Requests that ran in the same two steps have the same gap, so there are few different ones."""
        self.output_tokens.add(tokens)
        self.detokenizing[method].add(seconds)
        for gap, times in Counter(gaps).items():
            self.token_gap.add(gap, times)
        for count, times in Counter(accepted).items() if accepted else ():
            self.accepted_lengths.add(count, times)
            for position in self.accepted_at[:count]:
                position.add(times)

    def ended(self, progress: Progress) -> None:
        self.outcomes[progress.outcome or "abort"].add()
        if progress.outcome not in ("stop", "length"):
            return
        self.latency.add(progress.last_token - progress.arrived)
        self.queueing.add(progress.scheduled - progress.queued)
        self.inference.add(progress.last_token - progress.scheduled)
        self.prefill.add(progress.first_token - progress.scheduled)
        self.decode.add(decoding := progress.last_token - progress.first_token)
        self.time_per_token.add(decoding / max(progress.longest_output - 1, 1))
        self.prompt_length.add(progress.prompt_tokens)
        self.output_length.add(progress.tokens)
        self.longest_output.add(progress.longest_output)
        self.choices.add(progress.params.n)
        if progress.params.max_tokens is not None:
            self.max_tokens.add(progress.params.max_tokens)

    def launched(self, plan: "Plan", seconds: float) -> None:
        decoding, rows, tokens = _decoding_rows(plan), plan.num_seqs, plan.num_tokens
        self.prompt_rows.set(rows - decoding)
        self.decode_rows.set(decoding)
        self.prefill_tokens.set(tokens - decoding)
        self.step_tokens.add(tokens)
        self.step_rows.add(rows)
        self.step_seconds["decode" if decoding == rows else "prefill"].add(seconds)

    def published(self, plan: "Plan", seconds: float) -> None:
        self.publishing["decode" if _decoding_rows(plan) == plan.num_seqs else "prefill"].add(seconds)


def _decoding_rows(plan: "Plan") -> int:
    """A row with several tokens, or with no sample, is in its prompt."""
    return int((plan.samples & (plan.counts == 1)).sum())


class ModelCalls:
    """Times are in seconds. `read()` on any of these gives the whole server's figure."""

    def __init__(self, table: Table, version: str, runs_engine: bool) -> None:
        self.version, self.runs_engine = version, runs_engine
        self._last_call, self._last_calls = table.reserve(1)
        self.successes, self.inferences = Number(table), Number(table)
        self.failures = {reason: Number(table) for reason in ("REJECTED", "CANCELED", "BACKEND", "OTHER")}
        self.success_time, self.failure_time, self.input_time, self.queue_time, self.compute_time, self.output_time = (
            Number(table) for _ in range(6)
        )
        self.first_response_ms = Histogram(table, (100, 500, 2000, 5000))
        self.input_length, self.output_length = (Histogram(table, (10, 50, 100, 500, 1000)) for _ in range(2))

    def last_call(self) -> float:
        """By `time.time`; 0 if there was none."""
        return float(self._last_calls.max())

    @contextlib.contextmanager
    def call(self) -> Iterator["Call"]:
        """Counts the block as one call, which fails if the block raises."""
        call = Call(self)
        self._last_call[0] = time.time()
        try:
            yield call
        except BaseException as error:
            self.failures[_reason(error)].add()
            self.failure_time.add(time.monotonic() - call.arrived)
            raise
        self._succeeded(call, time.monotonic())

    def _succeeded(self, call: "Call", now: float) -> None:
        self.successes.add()
        self.inferences.add(call.batch_size)
        self.success_time.add(now - call.arrived)
        if not (ran := [progress for progress in call.requests if progress.first_token]):
            return self.compute_time.add(now - call.arrived)
        queued, scheduled = min(one.queued for one in ran), min(one.scheduled for one in ran)
        ended = max(one.last_token for one in ran)
        self.input_time.add(queued - call.arrived)
        self.queue_time.add(scheduled - queued)
        self.compute_time.add(ended - scheduled)
        self.output_time.add(now - ended)
        for progress in ran:
            self.input_length.add(progress.prompt_tokens)
            self.output_length.add(progress.tokens)


class Call:
    """Set `batch_size`, and `requests` to the `progress` of each stream that the call opens."""

    def __init__(self, model: ModelCalls) -> None:
        self.arrived = time.monotonic()
        self.batch_size = 1
        self.requests: Sequence[Progress] = ()
        self._unanswered: ModelCalls | None = model

    def responded(self) -> None:
        """Only the first response is timed, so it may be called with each."""
        if (model := self._unanswered) is not None:
            self._unanswered = None
            model.first_response_ms.add(1000 * (time.monotonic() - self.arrived))


def _reason(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError | GeneratorExit | ConnectionError):
        return "CANCELED"
    if isinstance(error, OverloadedError | EngineStoppedError):
        return "REJECTED"
    return "BACKEND" if isinstance(error, GenerationError | InvalidInputError) else "OTHER"
