"""Gets one prompt's pages from the context servers, in a thread, as blocks in pinned memory."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from jaxserve.scheduler.pages import KEY_BYTES
from jaxserve.split import tickets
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
        try:
            for peer in peers:
                if self.failure is None or self._cancelled or self._orders == _MOST_ORDERS:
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
        order, paging = self._order, self._paging
        with peer.call(self._opened) as call:
            if isinstance(order.source, Claim) and tickets.instance_of(order.source.ticket) != call.instance:
                self.failure = "the server that gave its context_phase_params has restarted, or is not a context peer"
                return
            self._orders += 1
            size, began = call.order(replace(order, places=order.places[self.pages :])), time.monotonic()
            while count := min(size, len(order.places) - self.pages):
                block = paging.block(call.block(paging.form, count, self._vocab_size))
                self.seconds, began = self.seconds + (now := time.monotonic()) - began, now
                self.blocks.append((self._keys[self.pages * KEY_BYTES :][: count * KEY_BYTES], block))
                self.pages += count
                self._wake()
            self.failure = None
            peer.succeed()

    def _opened(self, call: Call) -> None:
        self._call = call
        if self._cancelled:
            call.cancel()
