"""How many drafts each row gets. It reads no clock, so a run repeats."""

import numpy as np
from jaxtyping import Float, Int

from jaxserve.runner.speculative.tree import Tree

# A step of this many tokens takes twice as long as a step of one.
GPU_RIDGE, CPU_RIDGE = 256, 32

_MEMORY = 0.9  # the weight that a row's record keeps from one step to the next
_START = 1.4, 0.6  # a new row counts as having had these hits and misses
_PATIENCE = 5  # times as long for a tree that is used whole, which must run for a while before it has good drafts
_OVERHEAD = 0.01  # of a step, for verifying at all
_PROBE_SHARE = 0.01  # of the time, for finding out whether drafts have become worth making again
_LEAST_PROBE_GAP = 12  # steps


class Pace:
    """A node is drafted if its chance of saving a step is more than the share of a step that it costs."""

    def __init__(self, tree: Tree, max_rows: int, *, level_cost: float, ridge: int, whole: bool) -> None:
        """`level_cost` is the share of a step that proposing one depth takes. With `whole`, it is all nodes or none."""
        self._tree, self._level_cost, self._ridge, self._whole = tree, level_cost, ridge, whole
        self._tallies = np.zeros((max_rows, 2))
        deepest = np.maximum.accumulate(tree.depths)
        self._costs = _OVERHEAD + level_cost * (deepest[1:] > deepest[:-1])
        self._probe_gap = max(_LEAST_PROBE_GAP, round((level_cost + _OVERHEAD) / _PROBE_SHARE))
        self._steps, self._patience = 0, _PATIENCE if whole else 1

    def admit(self, row: int) -> None:
        self._tallies[row] = np.multiply(_START, self._patience)

    def counts(self, rows: Int[np.ndarray, " rows"], tokens: int) -> Int[np.ndarray, " rows"]:
        """For a step that has `tokens` tokens without the drafts. All rows probe in the same step."""
        self._steps += 1
        # Also while a row has no drafts, so that one good probe brings them back.
        self._tallies *= _MEMORY ** (1 / self._patience)
        hits, misses = self._tallies[rows].T
        rates = hits / (hits + misses + 1e-9)
        load = len(rows) / (self._ridge + tokens)
        counts = self._worthwhile(rates, load)
        if self._steps % self._probe_gap == 0:
            counts = np.maximum(counts, self._worthwhile(np.ones(1), load).clip(0, None if self._whole else 1))
        return counts

    def record(
        self, rows: Int[np.ndarray, " rows"], drafted: Int[np.ndarray, " rows"], accepted: Int[np.ndarray, " rows"]
    ) -> None:
        """`drafted` counts the nodes that a row had room for, even if its proposer then had no guess."""
        deepest = np.maximum.accumulate(self._tree.depths)[drafted]
        self._tallies[rows] += np.stack([accepted, accepted < deepest], axis=1)

    def _worthwhile(self, rates: Float[np.ndarray, " rows"], load: float) -> Int[np.ndarray, " rows"]:
        tree, nodes = self._tree, len(self._tree) - 1
        if self._whole:
            saved = (rates[:, None] ** np.arange(1, tree.depth + 1)).sum(axis=1)
            return nodes * (saved > _OVERHEAD + nodes * load)
        worth = rates[:, None] ** tree.depths[1:] * tree.shares[1:] > self._costs + load
        return np.logical_and.accumulate(worth, axis=1).sum(axis=1)
