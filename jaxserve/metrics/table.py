"""Counters and histograms in memory that the server's processes share.

Each process adds to a row of its own, so there is no lock, and a reading sums the rows. Every process must declare the
same series in the same order.
"""

import mmap
import os
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

_CELLS = 1 << 14  # in a row


class Table:
    def __init__(self, descriptor: int, row: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, 0)).cast("d")
        self._all = np.frombuffer(memory).reshape(-1, _CELLS)
        self._own = memory[row * _CELLS : (row + 1) * _CELLS]
        self._used = 0

    @staticmethod
    def make_room(descriptor: int, rows: int) -> None:
        os.ftruncate(descriptor, rows * _CELLS * 8)

    def reserve(self, count: int) -> tuple["memoryview[float]", np.ndarray]:
        """The next cells of this process, and those of all processes."""
        cells = slice(self._used, self._used + count)
        if cells.stop > _CELLS:
            raise MemoryError("there are too many metrics: serve fewer models")
        self._used = cells.stop
        return self._own[cells], self._all[:, cells]


class Number:
    """A counter, or a gauge that is the sum of each process's part."""

    def __init__(self, table: Table) -> None:
        self._own, self._all = table.reserve(1)

    def add(self, amount: float = 1) -> None:
        self._own[0] += amount

    def set(self, value: float) -> None:
        self._own[0] = value

    def read(self) -> float:
        return float(self._all.sum())


class Histogram:
    def __init__(self, table: Table, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self._own, self._all = table.reserve(len(bounds) + 2)  # then the bucket with no bound, then the sum

    def add(self, value: float, times: int = 1) -> None:
        self._own[bisect_left(self.bounds, value)] += times
        self._own[-1] += value * times

    def read(self) -> tuple[list[float], float]:
        """How many values were at most each bound, then how many there were; and their sum."""
        cells = self._all.sum(axis=0)
        return cells[:-1].cumsum().tolist(), float(cells[-1])

    def count(self) -> float:
        return float(self._all[:, :-1].sum())
