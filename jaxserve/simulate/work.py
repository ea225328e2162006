"""What a step's time depends on. Fitting and simulating both count it here."""

import numpy as np
from jaxtyping import Int

from jaxserve.runner.sharing import Sharing
from jaxserve.scheduler.plan import Plan

type Counts = dict[str, float]

_LEAST_SHARED = 256  # tokens: attention reads a shorter prefix for each row


class Meter:
    """Must see every plan of an engine, in order."""

    def __init__(self, max_num_seqs: int, block_size: int, window: int | None) -> None:
        self._sharing, self._window = Sharing(max_num_seqs, block_size), window

    def count(self, plan: Plan) -> Counts:
        if plan.admitted:
            self._sharing.admit(plan)
        counts, keys = plan.counts, plan.starts + plan.counts
        single = counts == 1
        shared = self._shared(plan.rows[single], keys[single])
        if self._window is not None:
            keys = np.minimum(keys, self._window)
        chunks = list(zip(counts[~single].tolist(), keys[~single].tolist(), strict=True))
        return {
            "step": 1,
            "token": plan.num_tokens,
            "row": plan.num_seqs,
            "sample": plan.num_samples,
            "key": int(keys[single].sum()) - shared,
            "shared_key": shared,
            "chunk_key": sum(seen for _, seen in chunks),
            "pair": sum(_pairs(count, seen) for count, seen in chunks),
            "admission": min(len(plan.admitted), 1),
            "admitted_row": len(plan.admitted),
            "admitted_token": sum(len(admission.tokens) for admission in plan.admitted),
        }

    def _shared(self, rows: Int[np.ndarray, " rows"], keys: Int[np.ndarray, " rows"]) -> int:
        """The keys that decoding rows have in common with a neighbour, and so read together."""
        _, shared = self._sharing.arrange(rows if self._window is None else rows[keys <= self._window])
        return int(shared[shared >= _LEAST_SHARED].sum())


def _pairs(count: int, seen: int) -> float:
    """Of a query and a key, where the last of `count` queries sees `seen` keys."""
    return count * (seen - min(count, seen) / 2)
