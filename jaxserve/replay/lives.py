"""What became of each request, read from a recording's outcomes alone, whatever this scheduler would decide."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from jaxserve.replay import schema

type Kind = Literal["held", "queued", "preempted", "running"]


@dataclass(slots=True)
class Phase:
    kind: Kind
    first: int  # the place of the step that began it; -1 if that was before the recording
    detail: str | int | None = None  # why it is held, or how many tokens the prefix cache supplied
    last: int | None = None  # of the step that ended it, if any has


@dataclass(slots=True)
class Life:
    request: schema.Request | None = None  # None if it never reached the scheduler
    phases: list[Phase] = field(default_factory=list)
    finishes: list[tuple[int, int, str]] = field(default_factory=list)  # step, choice and reason

    def enter(self, phase: Phase) -> None:
        self.leave(phase.first)
        self.phases.append(phase)

    def leave(self, place: int) -> None:
        if self.phases and self.phases[-1].last is None:
            self.phases[-1].last = place


class Lives:
    def __init__(self, recording: schema.Recording) -> None:
        self.recording, self.by_name = recording, defaultdict[int, Life](Life)
        self._start = recording.steps[0].at if recording.steps else 0.0
        self._begin(recording.snapshot)
        for place, step in enumerate(recording.steps):
            if step.outcome.error is None:
                self._follow(place, step)

    def time(self, place: int | None) -> float:
        """Of a step, in seconds from the first. None stands for the last."""
        steps = self.recording.steps
        return steps[-1 if place is None else max(place, 0)].at - self._start if steps else 0.0

    def seconds(self, phase: Phase) -> float:
        return self.time(phase.last) - self.time(phase.first)

    def client_id(self, name: int) -> str:
        """Users' text."""
        if not 0 <= name < len(self.recording.names):
            return f"#{name}"
        return self.recording.names[name].label or self.recording.names[name].id

    def plans(self, first: int = 0, last: int | None = None) -> Iterator[tuple[int, float]]:
        """The places of the steps that made a plan, from one place up to another, each with the time until the next."""
        steps = self.recording.steps
        between = range(max(first, 0), len(steps) if last is None else last)
        places = [place for place in between if isinstance(steps[place].input, schema.Schedule)]
        for place, following in itertools.pairwise([*places, last]):
            assert place is not None
            yield place, self.time(following) - self.time(place)

    def _begin(self, snapshot: schema.Snapshot) -> None:
        for request in snapshot.requests:
            self.by_name[request.name].request = request
        for name, reason in snapshot.held:
            self.by_name[name].enter(Phase("held", -1, reason))
        for job in (group[0] for group in snapshot.waiting if group):
            self.by_name[job.name].enter(Phase("queued" if job.first_cached is None else "preempted", -1))
        for name in {row.job.name for row in snapshot.rows}:
            self.by_name[name].enter(Phase("running", -1))

    def _follow(self, place: int, step: schema.Step) -> None:
        lives, given, outcome = self.by_name, step.input, step.outcome
        match given:
            case schema.Hold():
                for name, reason in given.held:
                    lives[name].enter(Phase("held", place, reason))
            case schema.Submit():
                for request in given.requests:
                    lives[request.name].request = request
                    lives[request.name].enter(Phase("queued", place))
            case schema.Abort():  # it may name a request that is held, or one that has ended
                for life in filter(None, map(lives.get, given.names)):
                    life.leave(place)
        for name in outcome.requeued:
            lives[name].enter(Phase("preempted", place))
        for _, name, cached in outcome.plan.admitted if outcome.plan else ():
            if not (phases := lives[name].phases) or phases[-1].kind != "running":
                lives[name].enter(Phase("running", place, cached))
        for name, choice, reason in outcome.ended:
            lives[name].finishes.append((place, choice, reason))
        for name in outcome.gone:
            lives[name].leave(place)


def reason_for(name: int, why: schema.Why | None, *, queued: bool) -> tuple[str, int | None] | None:
    """Why a plan left a request out, and whom it waited for."""
    if why is None:
        return None
    own = next(((reason, other) for each, reason, other in why.waits if each == name), None)
    return own or ((why.rest, why.blocker) if queued and why.rest else None)
