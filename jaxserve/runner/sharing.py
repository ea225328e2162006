"""Finds the rows that start with the same pages, so that attention can read those pages once for all of them."""

import bisect

import numpy as np
from jaxtyping import Int

from jaxserve.scheduler.plan import Plan

_PAGE = np.dtype(np.int32)


class Sharing:
    """Keeps the rows sorted by the pages that they were admitted with: a row shares no page that it gets later.

    In sorted order, what two rows share is the least that any neighbours between them share. So the entry of a row
    that has ended does no harm, and stays until the row is reused.
    """

    def __init__(self, max_rows: int, page_size: int) -> None:
        self._page_size = page_size
        self._pages = [b""] * max_rows
        self._sorted = list(range(max_rows))
        self._common = [0] * (max_rows + 1)  # tokens that each sorted row shares with the one before it
        self._index()

    def admit(self, plan: Plan) -> None:
        # An admitted row's pages come as one run from place 0, after all other changes but the pages for drafts.
        runs = np.split(plan.new_pages[:, 2].astype(_PAGE), np.flatnonzero(plan.new_pages[:, 1] == 0))
        for (row, request, tokens, *_), run in zip(plan.admitted, runs[len(runs) - len(plan.admitted) :], strict=True):
            run = run[: -(-len(tokens) // self._page_size)]
            if request.params.use_beam_search:  # it may give up any page past its prompt's
                run = run[: (len(request.prompt_token_ids) - 1) // self._page_size]
            place = self._sorted.index(row)
            del self._sorted[place]
            self._common[place : place + 2] = [min(self._common[place : place + 2])]
            pages = self._pages[row] = run.tobytes()
            place = bisect.bisect(self._sorted, pages, key=self._pages.__getitem__)
            self._common[place : place + 1] = [self._shared(pages, place - 1), self._shared(pages, place)]
            self._sorted.insert(place, row)
        self._index()

    def arrange(self, rows: Int[np.ndarray, " rows"]) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """An order that makes neighbours of the rows that share, and how many tokens each shares with the last."""
        places = self._places[rows]
        order = places.argsort()
        shared = np.zeros(len(rows), np.int64)
        if len(rows) > 1:
            shared[1:] = np.minimum.reduceat(self._common_array, places[order] + 1)[:-1]
        return order, shared

    def _shared(self, pages: bytes, place: int) -> int:
        if not 0 <= place < len(self._sorted):
            return 0
        other = self._pages[self._sorted[place]]
        count = min(len(pages), len(other)) // _PAGE.itemsize
        differs = np.frombuffer(pages, _PAGE, count) != np.frombuffer(other, _PAGE, count)
        return (int(differs.argmax()) if differs.any() else count) * self._page_size

    def _index(self) -> None:
        self._places, self._common_array = np.argsort(self._sorted), np.array(self._common)
