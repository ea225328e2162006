"""Retention priorities: free pages of a lower one are evicted first. Until a request sets one, they cost nothing."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxserve.request import DEFAULT_RETENTION, Request
from jaxserve.scheduler.pages import UNMARKED, Marks, PagePool, Pages, frozen, unmarked, updated

if TYPE_CHECKING:
    from jaxserve.scheduler.state import State


def mark(pool: PagePool, request: Request, table: Pages, places: Pages, block_size: int) -> PagePool:
    """Gives the pages that a row lets go, at these places of its table, the priorities that its request asks for."""
    prompt = len(request.prompt_token_ids)
    marks = unmarked(max(len(table), prompt // block_size)).copy()
    for start, end, priority, seconds in sorted(request.retention, key=lambda each: each.priority):
        first, stop = (prompt, None) if start is None else (start, prompt if end is None else min(end, prompt))
        if stop is None or first < stop:  # a page with tokens of several ranges gets the highest
            covered = slice(first // block_size, stop and -(-stop // block_size))
            marks[covered] = priority, -math.inf if seconds is None else -seconds
    # A page is of no use without those before it, so it lifts them. Only a cached one counts.
    pages = table[places]
    cached = pool.tags[pages] != 0
    marks[places[~cached]] = -1, 0
    order = np.lexsort((-marks[:, 1], marks[:, 0]))
    highest = np.maximum.accumulate(order.argsort()[::-1])[::-1]
    marks = marks[order[highest]]
    places = places[cached & np.signbit(marks[places, 1])]  # the rest keep what they had
    before = unmarked(len(pool.refs)) if pool.marks is None else pool.marks
    return pool._replace(marks=updated(before, table[places], marks[places]))


def is_in_use(state: "State") -> bool:
    return state.pool.marks is not None or (state.host is not None and state.host.marks is not None)


def advance(state: "State", now: float) -> "State":
    """Starts the times of new marks, ends those that have run out, and sorts the free pages. `now` is in seconds."""
    pool, host = state.pool, state.host
    if pool.marks is not None:
        marks = _aged(pool.marks, now)
        ranks = DEFAULT_RETENTION if marks is None else marks[pool.free, 0].astype(np.int8)
        ranks = np.where(pool.tags[pool.free] == 0, np.int8(-1), ranks)
        in_order = (ranks[:-1] <= ranks[1:]).all()
        pool = pool._replace(
            marks=marks, free=pool.free if in_order else frozen(pool.free[ranks.argsort(kind="stable")])
        )
    if host is not None and host.marks is not None:
        host = host._replace(marks=_aged(host.marks, now))
    return replace(state, pool=pool, host=host)


def _aged(marks: Marks, now: float) -> Marks | None:
    if (due := (marks[:, 1] <= now).nonzero()[0]).size:
        ends = marks[due, 1]
        ends = np.where(np.signbit(ends), now - ends, ends)
        marks = updated(marks, due, np.where((ends > now)[:, None], np.stack([marks[due, 0], ends], 1), UNMARKED))
    return marks if (marks[:, 0] != DEFAULT_RETENTION).any() else None
