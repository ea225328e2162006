"""What must hold of every state and plan. A replay checks it, and so do the tests; an engine does not."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Int64

from jaxserve.scheduler.pages import PAGE, Pages, unpack
from jaxserve.scheduler.plan import Plan
from jaxserve.scheduler.state import Limits, State


class BrokenInvariantError(Exception):
    pass


def check_state(state: State) -> None:
    columns, limits, pool = state.columns, state.limits, state.pool
    lengths = np.fromiter(map(len, state.tables), np.int64) // PAGE.itemsize
    _require(np.array_equal(columns.held, lengths), "a row's count of pages is not its table's length")
    _require((columns.held - columns.dropped <= columns.span).all(), "a row holds more pages than its span")
    tables, kept, _ = _tables(state)
    held = np.concatenate([tables[kept], *state.pins.values(), *(each.pages for each in state.inbound.values())])
    holders = _counts(held, limits.num_pages)
    _require(np.array_equal(pool.refs, holders), "a page's count of references is not the number of its holders")
    is_free = _counts(pool.free, limits.num_pages)
    _require(np.array_equal(is_free, holders == 0), "the free pages are not those that have no holder")
    encoders = [state.media.free, *(each.pages for its in state.media.held.values() for each in its.media)]
    once = (_counts(np.concatenate(encoders), limits.num_encoder_pages) == 1).all()
    _require(once, "a page of the encoder's is lost, or in two places")
    if state.media.held:
        running = {job.request.request_id for job in state.jobs if job}
        _require(state.media.held.keys() <= running, "a request that is not running holds pages of the encoder's")
    adapters = {job.request.adapter for job in state.jobs if job} - {None}
    _require(len(adapters) <= limits.max_loras, "more adapters are running than there are slots")


def check_plan(plan: Plan, limits: Limits) -> None:
    _require(plan.num_tokens == plan.counts.sum() <= limits.max_num_batched_tokens, "a plan is over its token budget")
    _require(plan.num_seqs == len(set(plan.rows.tolist())) <= limits.max_num_seqs, "a plan has a row twice")
    _require((plan.counts > 0).all(), "a plan has a row with no tokens")
    _require((plan.starts + plan.counts < limits.max_model_len).all(), "a plan reaches max_model_len")
    # Past the budget go only one medium, or the two that end a prompt.
    lengths = [each.medium.length for each in plan.encodes]
    fits = sum(lengths) <= limits.max_num_encoder_tokens or lengths[1:] in ([], [1])
    _require(fits, "a plan is over its encoder budget")
    _require(plan.num_tokens or not (plan.encodes or plan.admitted), "a plan that will not be run admits or encodes")


def check_writes(state: State, in_flight: Iterable[Plan]) -> None:
    """No plan writes to a page that is shared or cached. Only a leader does, for its whole group."""
    (tables, kept, firsts), columns, size = _tables(state), state.columns, state.limits.block_size
    grouped = np.zeros(len(firsts), bool)
    grouped[[row for rows in state.groups.values() for row in rows]] = True
    for plan in in_flight:
        own = (columns.since[plan.rows] <= plan.number) & ~grouped[plan.rows]
        rows, starts, stops = plan.rows[own], plan.starts[own] // size, -(-(plan.starts + plan.counts)[own] // size)
        counts = stops - starts
        inside = (starts >= 0) & (stops <= columns.held[rows])
        _require(inside.all(), "a plan writes past the end of a row's pages")
        places = np.repeat(firsts[rows] + starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        written = tables[places[kept[places]]]
        _require((state.pool.refs[written] == 1).all(), "a plan writes to a shared page")
        _require(not state.pool.tags[written].any(), "a plan writes to a cached page")


def _tables(state: State) -> tuple[Pages, Bool[np.ndarray, " places"], Int64[np.ndarray, " rows"]]:
    """All rows' tables end to end, which of those pages they still hold, and where each row's begins."""
    columns, tables = state.columns, unpack(b"".join(state.tables))
    firsts, kept = np.cumsum(columns.held) - columns.held, np.ones(len(tables), bool)
    for row in columns.dropped.nonzero()[0].tolist():
        start = firsts[row] + state.limits.sink_pages
        kept[start : min(start + columns.dropped[row], firsts[row] + columns.held[row])] = False
    return tables, kept, firsts


def _counts(pages: np.ndarray, size: int) -> Int64[np.ndarray, " size"]:
    _require(not len(pages) or 0 <= pages.min() <= pages.max() < size, "a page is outside its pool")
    return np.bincount(pages, minlength=size)


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise BrokenInvariantError(otherwise)
