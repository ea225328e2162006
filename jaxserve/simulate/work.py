"""What a step's time depends on. Fitting and simulating both count it here."""

import numpy as np
from jaxtyping import Int

from jaxserve import checks
from jaxserve.runner.sharing import Sharing
from jaxserve.scheduler.plan import Plan

type Counts = dict[str, float]

_LEAST_SHARED = 256  # tokens: attention reads a shorter prefix for each row


class Meter:
    """Must see every plan of an engine, in order."""

    def __init__(self, max_num_seqs: int, block_size: int, window: int | None) -> None:
        self._sharing, self._window = Sharing(max_num_seqs, block_size), window or checks.INT32_MAX

    def count(self, plan: Plan) -> Counts:
        if plan.admitted:
            self._sharing.admit(plan)
        ends, single = plan.starts + plan.counts, plan.counts == 1
        keys, shared = np.minimum(ends, self._window), self._shared(plan.rows[single & (ends <= self._window)])
        chunks = zip(plan.starts[~single].tolist(), ends[~single].tolist(), strict=True)
        return {
            "step": 1,
            "token": plan.num_tokens,
            "row": plan.num_seqs,
            "sample": plan.num_samples,
            "key": int(keys[single].sum()) - shared,
            "shared_key": shared,
            "chunk_key": int(keys[~single].sum()),
            "pair": sum(self._pairs(end) - self._pairs(start) for start, end in chunks),
            "admission": min(len(plan.admitted), 1),
            "admitted_row": len(plan.admitted),
            "admitted_token": sum(len(admission.tokens) for admission in plan.admitted),
        }

    def _shared(self, rows: Int[np.ndarray, " rows"]) -> int:
        """The keys that decoding rows have in common with a neighbour, and so read together."""
        _, shared = self._sharing.arrange(rows)
        return int(shared[shared >= _LEAST_SHARED].sum())

    def _pairs(self, length: int) -> float:
        """Of a query and a key that it sees, in that many tokens."""
        seen = min(length, self._window)
        return seen * (length - seen / 2)
