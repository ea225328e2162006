"""Runs the copies of pages that the scheduler asks for, and tells it of those that have arrived."""

import itertools
from collections import deque

import jax
import numpy as np

from jaxserve.engine.ledger import Ledger
from jaxserve.runner.paging import WRITTEN_AT_ONCE, Block, Paging, Staged
from jaxserve.scheduler import transfers
from jaxserve.scheduler.pages import KEY_BYTES

_LEAST_AHEAD = 2  # blocks that a step may store before their eviction


class Mover:
    def __init__(self, paging: Paging, ledger: Ledger) -> None:
        self._paging, self._ledger = paging, ledger
        # Pinning is slow, so all of it is done now. XLA gives a dropped block's memory to the next.
        self._host = {index: paging.read(np.zeros(0, int)) for index in range(paging.host_blocks)}
        jax.block_until_ready(self._host)
        self._queued: deque[tuple[bytes, Block]] = deque()
        self._staged: deque[tuple[bytes, Staged]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._staged)

    def bring(self, keys: bytes, block: Block) -> None:
        """Queues a block whose first pages have these keys. Only those that are awaited are written."""
        self._queued.append((keys, block))

    def land(self, *, wait: bool) -> None:
        """Before a step is planned: writes the blocks that are on the device; with `wait`, all that are under way."""
        if not self.busy:
            return
        self.begin()
        ready = len(list(itertools.takewhile(lambda each: wait or each[1].is_ready(), self._staged)))
        for _ in range(ready):
            self._write(*self._staged.popleft())
            self._stage()

    def begin(self, room: int = 0) -> None:
        """Before a step is launched: begins the loads, and reads out the pages that have been evicted."""
        stores, loads = self._ledger.apply(transfers.moves, room)
        self._queued.extend((keys, self._host[index]) for index, keys in loads)
        self._stage()
        for index, pages in stores:
            del self._host[index]
            self._host[index] = self._paging.read(pages)

    def store_ahead(self, tokens: int) -> None:
        """After a step of that many tokens was launched: copies up to twice as many, which is quicker than the step."""
        paging = self._paging
        pace = max(2 * tokens // (paging.block_pages * self._ledger.state.limits.block_size), _LEAST_AHEAD)
        self.begin(min(pace, paging.room))

    def _write(self, keys: bytes, staged: Staged) -> None:
        targets = self._ledger.apply(transfers.arrive, keys)
        if self._queued:  # their memory is wanted. For the last ones the device waits, while the host plans the step
            jax.block_until_ready(staged.blocks)
        for pages in targets:
            self._paging.write(staged, pages)

    def _stage(self) -> None:
        paging, state = self._paging, self._ledger.state
        while self._queued and (room := paging.most_staged - sum(len(staged.blocks) for _, staged in self._staged)):
            keys, blocks = b"", list[Block]()
            while self._queued and len(blocks) < min(room, WRITTEN_AT_ONCE):
                its_keys, block = self._queued.popleft()
                if transfers.wants(state, its_keys):
                    keys += its_keys.ljust(paging.block_pages * KEY_BYTES, b"\0")
                    blocks.append(block)
            if blocks:
                self._staged.append((keys, paging.stage(blocks, transfers.destinations(state, keys))))
