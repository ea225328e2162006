"""Which adapter each slot on the device has. A slot is busy while a row uses it, and keeps its adapter after that."""

import numpy as np
from jaxtyping import Int64

type Slots = tuple[tuple[int, str | None], ...]  # each with its adapter's digest, the least recently used first


def empty(count: int) -> Slots:
    return tuple((slot, None) for slot in range(count))


def find(slots: Slots, by_row: Int64[np.ndarray, " rows"], adapter: str) -> int | None:
    """The slot that has the adapter, or else the one that has been idle longest. `by_row` counts slots from 1."""
    for slot, its in slots:
        if its == adapter:
            return slot
    users = np.bincount(by_row, minlength=len(slots) + 1)[1:]
    return next((slot for slot, _ in slots if not users[slot]), None)


def used(slots: Slots, slot: int, adapter: str | None) -> Slots:
    return (*(entry for entry in slots if entry[0] != slot), (slot, adapter))
