"""A recording as a timeline, in the JSON of Chrome's trace events, which ui.perfetto.dev opens."""

import itertools
from collections.abc import Iterator
from typing import Any

from jaxserve.replay import schema
from jaxserve.replay.lives import Lives
from jaxserve.replay.schema import unpacked

type Event = dict[str, Any]

_SCHEDULER, _REQUESTS = 1, 2  # as processes
_STEPS, _QUEUE = 1, 2  # as threads of the first
_FIRST_REQUEST = 10  # a thread's number must be the only one in the trace


def trace(lives: Lives) -> dict[str, Any]:
    events = [
        _title("process_name", _SCHEDULER, 0, "Scheduler"),
        _title("thread_name", _SCHEDULER, _STEPS, "Steps"),
        _title("thread_name", _SCHEDULER, _QUEUE, "Why the queue waits"),
        _title("process_name", _REQUESTS, 0, "Requests"),
    ]
    return {"traceEvents": [*events, *_steps(lives), *_queue(lives), *_requests(lives)], "displayTimeUnit": "ms"}


def _steps(lives: Lives) -> Iterator[Event]:
    """A step lasts until the next is planned, or until its commit if the engine then rests."""
    steps = lives.recording.steps
    commits = {step.input.plan: place for place, step in enumerate(steps) if isinstance(step.input, schema.Commit)}
    for place, following in itertools.pairwise([*(place for place, _ in lives.plans()), len(steps) - 1]):
        outcome = steps[place].outcome
        for name, value in (("Free pages", outcome.free_pages), ("Rows", outcome.running), ("Queue", outcome.waiting)):
            yield {"ph": "C", "pid": _SCHEDULER, "name": name, "ts": _micros(lives, place), "args": {"count": value}}
        if (plan := outcome.plan) and plan.counts:
            tokens, seqs = int(unpacked(plan.counts).sum()), len(plan.samples)
            details = {"plan": plan.number, "rows": seqs, "tokens": tokens, "admitted": len(plan.admitted)}
            end = min(following, commits.get(plan.number, following))
            yield _slice(lives, _SCHEDULER, _STEPS, "decode" if tokens == seqs else "prefill", place, end, details)


def _queue(lives: Lives) -> Iterator[Event]:
    """The reason of the request that holds up the others, or else the one that they share."""
    steps = lives.recording.steps

    def reason(place: int) -> str | None:
        if not (why := steps[place].why) or not steps[place].outcome.waiting:
            return None
        if len(why.waits) >= steps[place].outcome.waiting and why.blocker is None:
            return why.waits[0][1]
        return next((reason for name, reason, _ in why.waits if name == why.blocker), why.rest)

    runs = [(name, next(places)) for name, places in itertools.groupby((place for place, _ in lives.plans()), reason)]
    for (name, first), (_, last) in itertools.pairwise([*runs, (None, len(steps) - 1)]):
        if name is not None:
            yield _slice(lives, _SCHEDULER, _QUEUE, name, first, last, {})


def _requests(lives: Lives) -> Iterator[Event]:
    for thread, (name, life) in enumerate(lives.by_name.items(), _FIRST_REQUEST):
        yield _title("thread_name", _REQUESTS, thread, lives.client_id(name))
        about = {"prompt_tokens": life.request.length, "priority": life.request.priority} if life.request else {}
        for phase in life.phases:
            detail = {} if phase.detail is None else {"for" if phase.kind == "held" else "cached_tokens": phase.detail}
            yield _slice(lives, _REQUESTS, thread, phase.kind, phase.first, phase.last, about | detail)


def _title(kind: str, process: int, thread: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": name}}


def _slice(lives: Lives, process: int, thread: int, name: str, first: int, last: int | None, args: Event) -> Event:
    start, end = _micros(lives, first), _micros(lives, last)
    return {"ph": "X", "pid": process, "tid": thread, "name": name, "ts": start, "dur": end - start, "args": args}


def _micros(lives: Lives, place: int | None) -> int:
    """Whole ones, so that a slice never overlaps the next by a rounding."""
    return round(lives.time(place) * 1e6)
