"""With a sliding window, a row holds only a span of its pages, which moves along with it.

A row's table keeps its length. The `dropped` entries after those of its sinks name pages that it no longer holds, and
nothing reads them.
"""

import numpy as np
from jaxtyping import Bool, Int, Int64

from jaxserve.scheduler import pages
from jaxserve.scheduler.pages import Pages
from jaxserve.scheduler.state import Draft, Limits

type Rows = Int[np.ndarray, " rows"]


def drop(draft: Draft, rows: Rows) -> None:
    """Frees the pages that no later plan of these rows will read. They stay in the prefix cache, if they are in it."""
    columns, sinks = draft.columns, draft.limits.sink_pages
    behind = draft.limits.pages_behind(columns.computed[rows])
    moved = behind > columns.dropped[rows]
    rows, behind = rows[moved], behind[moved]
    if not len(rows):
        return
    draft.seal(rows[columns.sealed[rows] < np.minimum(sinks + behind, columns.filled[rows])].tolist())
    spans = list(zip(rows.tolist(), columns.dropped[rows].tolist(), behind.tolist(), strict=True))
    for row, start, stop in spans:
        if draft.job(row).request.retention:
            draft.retain(row, sinks + np.arange(start, stop))
    left = np.concatenate([pages.unpack(draft.tables[row])[sinks + start : sinks + stop] for row, start, stop in spans])
    while len(left):  # `release` takes each page once, and rows may share some
        firsts = np.sort(np.unique(left, return_index=True)[1])
        draft.pool, left = pages.release(draft.pool, left[firsts]), np.delete(left, firsts)
    columns.dropped[rows] = behind


def started_rows(draft: Draft) -> Rows:
    """All but those that wait for their group's leader. A vacant row has computed nothing."""
    started = draft.columns.computed > 0
    for leader in draft.columns.leads.nonzero()[0].tolist():
        started[list(draft.group(leader)[1:])] = False
    return started.nonzero()[0]


def lacking(draft: Draft) -> Int[np.ndarray, " rows"]:
    """For each row that is part way through a prompt, the pages that would fill its span again."""
    columns = draft.columns
    wanted = np.minimum(draft.limits.pages_for(columns.known), columns.dropped + columns.span)
    return (wanted - columns.held).clip(0) * (columns.promised - columns.computed > 1)


def refill(draft: Draft, counts: Int[np.ndarray, " rows"]) -> list[Int64[np.ndarray, "3 changes"]]:
    """Gives each row that many pages, and says which."""
    changes, held = [], draft.columns.held
    for row in counts.nonzero()[0].tolist():
        draft.pool, grown = pages.allocate(draft.pool, counts.item(row))
        draft.tables[row] += grown.tobytes()
        changes.append(np.stack([np.full_like(grown, row), held[row] + np.arange(len(grown)), grown]))
        held[row] += len(grown)
    return changes


def lookup(draft: Draft, keys: bytes) -> Pages:
    """A table for the longest prefix whose sinks and window are cached. What lies between need not be."""
    found = pages.find_each(draft.pool, keys)
    count, sinks = longest(draft.limits, found >= 0), draft.limits.sink_pages
    found[sinks : sinks + draft.limits.pages_behind(count * draft.limits.block_size)] = 0
    return found[:count]


def longest(limits: Limits, there: Bool[np.ndarray, " pages"]) -> int:
    """The pages of the longest prefix whose sinks and window are there; with no window, all of it must be."""
    counts = np.arange(len(there) + 1)
    sinks = np.minimum(counts, limits.sink_pages)
    firsts = sinks + limits.pages_behind(counts * limits.block_size)
    missing = np.concatenate([[0], np.cumsum(~there)])
    return int(((missing == missing[firsts]) & (missing[sinks] == 0)).nonzero()[0][-1])
