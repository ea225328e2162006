"""The recent transitions, in memory: snapshots of the state, and what was applied to each.

This runs in every step, so it keeps references and encodes nothing. It only lets go of what is large and decides
nothing: media's arrays, grammars, logits, and a prompt's list of Python integers.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxserve.params import SamplingParams, group_size, scores_prompt
from jaxserve.request import Media, Request, Retention
from jaxserve.scheduler import lookahead, policy, step
from jaxserve.scheduler.plan import Admission, Encode, Plan
from jaxserve.scheduler.queue import Queue
from jaxserve.scheduler.state import TOKEN, Job, State

MOST_BYTES = 128 << 20
_STRETCHES = 8  # the oldest is dropped whole, so the history is from 7/8 of its limit to all of it
# What Python spends on each, beside its contents.
_ENTRY_BYTES, _PLAN_BYTES, _REQUEST_BYTES, _CHOICE_BYTES, _END_BYTES = 600, 1200, 800, 200, 80
_NO_TOKENS = np.zeros(0, TOKEN)
_NOBODY = Request(request_id="", prompt_token_ids=())

type Transition = Callable[..., Any]


class Asked(NamedTuple):
    """All that the scheduler reads of a request, and the id that its client knows."""

    request_id: str
    label: str | None
    prompt: bytes
    priority: int
    cache_salt: str | None
    adapter: str | None
    media: tuple[Media, ...]
    retention: tuple[Retention, ...]
    max_tokens: int | None
    min_tokens: int
    choices: int
    beams: bool
    scored: bool
    stop_token_ids: bytes
    ignore_eos: bool

    @classmethod
    def of(cls, request: Request, prompt: bytes | None = None) -> "Asked":
        params = request.params
        return cls(
            request.request_id,
            request.label,
            np.asarray(request.prompt_token_ids).astype(TOKEN).tobytes() if prompt is None else prompt,
            request.priority,
            request.cache_salt,
            request.adapter,
            tuple(map(_without_data, request.media)),
            request.retention,
            params.max_tokens,
            params.min_tokens,
            group_size(params),
            params.use_beam_search,
            scores_prompt(params),
            np.fromiter(params.stop_token_ids, TOKEN).tobytes() if params.stop_token_ids else b"",
            params.ignore_eos,
        )

    def request(self) -> Request:
        """One that the scheduler cannot tell from the original."""
        params = SamplingParams(
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            n=self.choices,
            use_beam_search=self.beams,
            prompt_logprobs=0 if self.scored else None,
            stop_token_ids=np.frombuffer(self.stop_token_ids, TOKEN).tolist(),
            ignore_eos=self.ignore_eos,
        )
        prompt: Any = np.frombuffer(self.prompt, TOKEN)
        same = {name: getattr(self, name) for name in Request.__annotations__.keys() & self._fields}
        return Request(prompt_token_ids=prompt, params=params, **same)

    @property
    def nbytes(self) -> int:
        texts = len(self.request_id) + len(self.label or "") + len(self.cache_salt or "")
        parts = len(self.media) + len(self.retention)
        return _REQUEST_BYTES + len(self.prompt) + len(self.stop_token_ids) + texts + 200 * parts


class Held(NamedTuple):
    """A request that the engine keeps from the scheduler for now."""

    request_id: str
    label: str | None
    reason: str


def hold(state: State, held: list[Held]) -> State:
    """Stands in the history for a wait that the scheduler does not see."""
    return state


@dataclass(slots=True)
class Entry:
    at: float  # `time.monotonic`
    transition: Transition
    arguments: tuple[Any, ...]
    plan: Plan | None = None  # that it gave
    error: str | None = None  # the type of what it raised. A message might quote a prompt


@dataclass(slots=True)
class Stretch:
    state: State  # its jobs have an `Asked` in place of a request, and its queue is a tuple
    held: tuple[Held, ...]
    nbytes: int
    entries: list[Entry] = field(default_factory=list)
    steps: int = 0


class Capture(NamedTuple):
    """A history as it was at one moment."""

    state: State
    held: tuple[Held, ...]
    entries: list[Entry]


class History:
    """Only `capture` may be called from another thread than the one that steps."""

    def __init__(self, state: State, most_steps: int, most_bytes: int = MOST_BYTES) -> None:
        self._count = min(_STRETCHES, most_steps)
        self._steps_each, self._bytes_each = most_steps // self._count, most_bytes // _STRETCHES
        self._most_bytes, self._full_at = most_bytes, 0
        self._held: dict[str, Held] = {}
        self._in_flight: dict[int, Plan] = {}  # the lean forms of those that have one
        self._waiting: dict[tuple[int, int], tuple[Job, int]] = {}  # the last snapshot's jobs and sizes, by rank
        self._stretches = deque[Stretch]()
        self._begin_stretch(state)

    @property
    def nbytes(self) -> int:
        return sum(stretch.nbytes for stretch in self._stretches)

    def add(self, before: State, after: State, entry: Entry) -> None:
        """It replaces the entry's arguments and plan with lean ones. If the transition raised, `after` is `before`."""
        stretch, transition, size = self._stretch, entry.transition, _ENTRY_BYTES
        is_step = transition is policy.schedule
        is_full = stretch.nbytes >= self._full_at or (is_step and stretch.steps >= self._steps_each)
        if is_full and transition is not lookahead.extend:  # which stays with the plan that it extends
            stretch = self._begin_stretch(before)
        if is_step:
            stretch.steps += 1
        elif transition is step.commit_scored:
            plan, tokens, _, _, verified = entry.arguments
            lean = self._in_flight.pop(plan.number, None) or _lean_plan(plan)
            entry.arguments = lean, np.array(tokens, TOKEN), None, None, verified  # `tokens` may view the device's
            size += len(tokens) * (20 if verified else 4)
        elif transition is lookahead.extend:
            entry.arguments = entry.arguments[1:]
            size += 17 * len(entry.arguments[0].drafts)
        else:
            size += self._keep_news(entry, after)
        if (plan := entry.plan) is not None:
            if plan.admitted or plan.encodes:
                entry.plan = self._in_flight[plan.number] = _lean_plan(plan)
            size += _PLAN_BYTES + 25 * len(plan.rows) + plan.tokens.nbytes + plan.new_pages.nbytes
        stretch.entries.append(entry)
        stretch.nbytes += size

    def capture(self) -> Capture:
        stretches = tuple(self._stretches)  # each of these copies is one step of the interpreter
        entries = [entry for stretch in stretches for entry in stretch.entries.copy()]
        return Capture(stretches[0].state, stretches[0].held, entries)

    def _keep_news(self, entry: Entry, after: State) -> int:
        """For the transitions that do not come with each step. Gives the size of what it keeps."""
        if entry.transition is step.submit_any:
            [requests] = entry.arguments
            jobs = [None if entry.error else after.waiting.find(request.request_id) for request in requests]
            asked = [Asked.of(each, job.prompt if job else None) for each, job in zip(requests, jobs, strict=True)]
            self._let_go(each.request_id for each in asked)
            entry.arguments = (asked,)
            return sum(each.nbytes for each in asked)
        arguments = entry.arguments = tuple(each.copy() if isinstance(each, list) else each for each in entry.arguments)
        if entry.transition is step.abort:
            self._let_go(arguments[0])
        elif entry.transition is hold:
            self._held.update((held.request_id, held) for held in arguments[0])
            return sum(_REQUEST_BYTES + len(held.label or "") for held in arguments[0])
        return sum(len(each) * (100 if isinstance(each, list) else 1) for each in arguments if _is_sized(each))

    def _let_go(self, request_ids: Iterable[str]) -> None:
        for name in request_ids if self._held else ():
            self._held.pop(name, None)

    def _begin_stretch(self, state: State) -> Stretch:
        """The one before it stays whatever its size, so there is always a history."""
        earlier, self._waiting = self._waiting, {}
        for job in state.waiting:  # most of a long queue is as it was; the fields after the request say which
            known = earlier.get(job.rank)
            self._waiting[job.rank] = known if known and known[0][2:] == job[2:] else _lean_job(job)
        lean, size = _lean_state(state, self._waiting.values())
        self._stretch, self._full_at = Stretch(lean, tuple(self._held.values()), size), size + self._bytes_each
        self._stretches.append(self._stretch)
        while len(self._stretches) > max(self._count, 2) or (
            len(self._stretches) > 2 and self.nbytes + self._bytes_each > self._most_bytes
        ):
            self._stretches.popleft()
        return self._stretch


def restored(lean: State) -> State:
    """A snapshot as a state that transitions take."""

    def whole(job: Any) -> Job:
        return _with_request(job, job.request.request())

    return replace(
        lean, jobs=tuple(job and whole(job) for job in lean.jobs), waiting=Queue.of(map(whole, lean.waiting))
    )


def _with_request(job: Job, request: Any) -> Job:
    return job._replace(request=request, followers=tuple(each._replace(request=request) for each in job.followers))


def _lean_job(job: Job) -> tuple[Job, int]:
    """With its size."""
    asked = Asked.of(job.request, job.prompt)
    size = sum(len(each.keys) + len(each.output) + len(each.guess) for each in (job, *job.followers))
    size += _CHOICE_BYTES * len(job.followers) + _END_BYTES * len(job.ends)
    return _with_request(job, asked), asked.nbytes + size


def _lean_state(state: State, waiting: Collection[tuple[Job, int]]) -> tuple[State, int]:
    running = [job and _lean_job(job) for job in state.jobs]
    pools = [state.pool, state.host.pool] if state.host else [state.pool]
    size = state.table.nbytes + state.recent.nbytes + sum(map(len, (*state.outputs, *state.tables)))
    size += sum(column.nbytes for pool in pools for column in pool if isinstance(column, np.ndarray))
    size += sum(each[1] for each in (*running, *waiting) if each)
    held = {name: each._replace(media=_lean_encodes(each.media)) for name, each in state.media.held.items()}
    queue: Any = tuple(job for job, _ in waiting)
    jobs = tuple(each and each[0] for each in running)
    return replace(state, jobs=jobs, waiting=queue, media=state.media._replace(held=held)), size


def _lean_plan(plan: Plan) -> Plan:
    if not (plan.admitted or plan.encodes):
        return plan
    admitted = tuple(Admission(each.row, _NOBODY, _NO_TOKENS, each.choice, slot=each.slot) for each in plan.admitted)
    return replace(plan, admitted=admitted, encodes=_lean_encodes(plan.encodes))


def _lean_encodes(encodes: Iterable[Encode]) -> tuple[Encode, ...]:
    return tuple(Encode(_without_data(each.medium), each.pages) for each in encodes)


def _without_data(medium: Media) -> Media:
    return Media(medium.digest, b"", "", (), medium.length, medium.start)


def _is_sized(value: object) -> bool:
    return isinstance(value, list | bytes | str)
