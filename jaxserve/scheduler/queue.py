"""The waiting jobs, in the order in which they are served.

A queue is immutable, as all of the state is. It is kept in short runs, so a change copies one run and the list of runs,
and shares the rest with the queue before it.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxserve.scheduler.state import Job

type Run = tuple[Any, ...]  # of tuples, sorted by their first fields, which all differ

_SHORTEST, _LONGEST = 32, 128  # of a run that has neighbours
_KEY = itemgetter(0)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Queue:
    _jobs: tuple[Run, ...] = ()
    _ranks: tuple[Run, ...] = ()  # each request's id with its job's rank
    _length: int = 0
    num_paused: int = 0  # jobs that have run before

    @classmethod
    def of(cls, jobs: Iterable["Job"]) -> "Queue":
        return cls().changed(add=jobs)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator["Job"]:
        return itertools.chain.from_iterable(self._jobs)

    def __contains__(self, request_id: str) -> bool:
        return _find(self._ranks, request_id) is not None

    def find(self, request_id: str) -> "Job | None":
        entry = _find(self._ranks, request_id)
        return entry and _find(self._jobs, entry[1])

    def gone_from(self, later: "Queue") -> list[str]:
        """The ids that a later queue lacks. The runs that the two share are not searched."""
        shared = set(map(id, later._ranks))
        return [name for run in self._ranks if id(run) not in shared for name, _ in run if name not in later]

    def changed(self, *, remove: Iterable["Job"] = (), add: Iterable["Job"] = ()) -> "Queue":
        """Jobs are known by their ranks, so a newer form of one may stand for it in `remove`."""
        jobs, ranks, length, paused = list(self._jobs), list(self._ranks), self._length, self.num_paused
        for job in remove:
            _remove(ranks, job.request.request_id)
            length, paused = length - 1, paused - (_remove(jobs, job.rank).num_cached_tokens is not None)
        for job in add:
            _add(ranks, (job.request.request_id, job.rank))
            _add(jobs, job)
            length, paused = length + 1, paused + (job.num_cached_tokens is not None)
        return Queue(tuple(jobs), tuple(ranks), length, paused)


def _locate(runs: tuple[Run, ...] | list[Run], key: Any) -> tuple[int, int]:
    """The run in which that key is or belongs, and its place there."""
    index = bisect.bisect(runs, key, 1, key=lambda run: run[0][0]) - 1
    return index, bisect.bisect_left(runs[index], key, key=_KEY)


def _find(runs: tuple[Run, ...], key: Any) -> Any:
    if not runs:
        return None
    index, place = _locate(runs, key)
    run = runs[index]
    return run[place] if place < len(run) and run[place][0] == key else None


def _add(runs: list[Run], entry: tuple[Any, ...]) -> None:
    if not runs:
        return runs.append((entry,))
    index, place = _locate(runs, entry[0])
    run = runs[index]
    runs[index : index + 1] = _cut((*run[:place], entry, *run[place:]))


def _remove(runs: list[Run], key: Any) -> Any:
    index, place = _locate(runs, key)
    run = runs[index]
    runs[index] = run[:place] + run[place + 1 :]
    if len(run) <= _SHORTEST:
        pair = slice(max(index - 1, 0), max(index + 1, 2))
        runs[pair] = _cut(sum(runs[pair], ()))
    return run[place]


def _cut(run: Run) -> list[Run]:
    if len(run) > _LONGEST:
        return [run[: len(run) // 2], run[len(run) // 2 :]]
    return [run] if run else []
