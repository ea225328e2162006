"""Gets one prompt's pages from the context servers, in a thread, as blocks in pinned memory."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from jaxserve.scheduler.pages import KEY_BYTES
from jaxserve.split import tickets, validation
from jaxserve.split.peers import Call, Peer, RefusedError
from jaxserve.split.wire import Claim, Order, PeerError

if TYPE_CHECKING:
    from jaxserve.runner.paging import Paging

logger = logging.getLogger("jaxserve")

_MOST_ORDERS = 2  # for one prompt, as each may take a whole timeout


class Fetch:
    """The step thread takes from `blocks`. Once it has seen `done`, no more will come."""

    def __init__(self, order: Order, keys: bytes, paging: "Paging", vocab_size: int, wake: Callable[[], None]) -> None:
        self._order, self._keys, self._paging, self._vocab_size, self._wake = order, keys, paging, vocab_size, wake
        self.blocks = deque[tuple[bytes, Any]]()  # with their keys
        self.done = self._cancelled = False
        self.failure: str | None = "no context server is in use"
        self.pages = 0  # that have come
        self.seconds = 0.0  # from each offer to its last block
        self._call: Call | None = None
        self._orders = 0

    def cancel(self) -> None:
        self._cancelled = True
        if self._call:
            self._call.cancel()

    def run(self, peers: Sequence[Peer]) -> None:
        """Tries them in turn. One that takes over from another sends only what is still lacking."""
        most = 1 if isinstance(self._order.source, Claim) else _MOST_ORDERS  # only one server has a claim's pages
        try:
            for peer in peers:
                if self.failure is None or self._cancelled or self._orders == most:
                    break
                try:
                    self._pull(peer)
                except (PeerError, RefusedError) as error:
                    self.failure = f"{peer.address}: {error}"
                    if isinstance(error, PeerError) and not self._cancelled:
                        peer.fail(error)
        except Exception as error:  # as when pinned memory has run out
            logger.exception("A prompt's pages could not be taken")
            self.failure = type(error).__name__
        finally:
            self.done = True
            self._wake()

    def _pull(self, peer: Peer) -> None:
        order = self._order
        with peer.call(self._opened) as call:
            if isinstance(order.source, Claim) and tickets.instance_of(order.source.ticket) != call.instance:
                self.failure = "the server that gave its context_phase_params has restarted, or is not a context peer"
                return
            self._orders += 1
            self._receive(call, call.order(replace(order, places=order.places[self.pages :])))
            self.failure = None
            peer.succeed()

    def _receive(self, call: Call, size: int) -> None:
        """Into two buffers in turn: a second thread checks and pins one while the other fills."""
        total, since = len(self._order.places), time.monotonic() - self.seconds
        buffers = [[np.empty((size, width), dtype) for dtype, width in self._paging.form] for _ in range(2)]
        keeping: Future[None] | None = None
        with ThreadPoolExecutor(1, "jaxserve-pages") as second:
            for turn, start in enumerate(range(self.pages, total, size)):
                arrays = [array[: total - start] for array in buffers[turn % 2]]
                try:
                    call.fill(arrays)
                finally:
                    if keeping:
                        keeping.result()
                keeping = second.submit(self._keep, arrays, since)
            if keeping:
                keeping.result()

    def _keep(self, arrays: list[np.ndarray], since: float) -> None:
        for array in arrays:
            validation.check_pages(array, self._vocab_size)
        start, stop = self.pages, self.pages + len(arrays[0])
        self.blocks.append((self._keys[start * KEY_BYTES : stop * KEY_BYTES], self._paging.block(arrays)))
        self.pages, self.seconds = stop, time.monotonic() - since
        self._wake()

    def _opened(self, call: Call) -> None:
        self._call = call
        if self._cancelled:
            call.cancel()
