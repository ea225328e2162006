"""With a sliding window, a row holds only a span of its pages, which moves along with it.

A row's table keeps its length. Its first `dropped` entries name pages that it no longer holds, and nothing reads them.
"""

import numpy as np
from jaxtyping import Int, Int64

from jaxserve.scheduler import pages
from jaxserve.scheduler.pages import KEY_BYTES, PAGE, Pages
from jaxserve.scheduler.state import Draft

type Rows = Int[np.ndarray, " rows"]


def drop(draft: Draft, rows: Rows) -> None:
    """Frees the pages that no later plan of these rows will read. They stay in the prefix cache, if they are in it."""
    columns = draft.columns
    behind = draft.limits.pages_behind(columns.computed[rows])
    moved = behind > columns.dropped[rows]
    rows, behind = rows[moved], behind[moved]
    if not len(rows):
        return
    draft.seal(rows[columns.sealed[rows] < np.minimum(behind, columns.filled[rows])].tolist())
    spans = zip(rows.tolist(), columns.dropped[rows].tolist(), behind.tolist(), strict=True)
    left = np.concatenate([pages.unpack(draft.tables[row])[start:stop] for row, start, stop in spans])
    while len(left):  # `release` takes each page once, and rows may share some
        firsts = np.sort(np.unique(left, return_index=True)[1])
        draft.pool, left = pages.release(draft.pool, left[firsts]), np.delete(left, firsts)
    # A page whose step is still in flight is never offered: by then it may be another's.
    columns.dropped[rows], columns.sealed[rows] = behind, np.maximum(columns.sealed[rows], behind)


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
    """A table for the longest prefix whose window is cached. What lies behind that need not be."""
    found = pages.find_each(draft.pool, keys)
    counts = np.arange(len(keys) // KEY_BYTES + 1)
    firsts = draft.limits.pages_behind(counts * draft.limits.block_size)
    missing = np.concatenate([[0], np.cumsum(found < 0)])
    count = int((missing == missing[firsts]).nonzero()[0][-1])
    return np.concatenate([np.zeros(firsts[count], PAGE), found[firsts[count] : count]])
