"""A generation server's calls to its context servers. They block, so each runs in a thread."""

import contextlib
import logging
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence

import grpc
import numpy as np

from jaxserve.split import validation, wire
from jaxserve.split.wire import Greeting, MismatchError, Offer, Order, PeerError

logger = logging.getLogger("jaxserve")

_GREETING_SECONDS = 5.0  # it needs no step, so a peer that takes longer is down
_REST_SECONDS = 2.0  # from a peer's failure to the next call
_MOST_REPLY_BYTES = 1 << 16
_CHANNEL_OPTIONS = (
    *wire.GRPC_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_reconnect_backoff_ms", int(1000 * _REST_SECONDS)),
)

type Form = Sequence[tuple[str, int]]  # the type and width of each array of a page


class RefusedError(Exception):
    """A sound peer cannot give this prompt's pages."""


class Peer:
    def __init__(
        self,
        address: str,
        tls: grpc.ChannelCredentials | None,
        secret: wire.Secret,
        fingerprint: dict[str, str],
        watch: wire.Watch,
        timeout: float,
    ) -> None:
        self.address, self.secret, self.watch, self.timeout = address, secret, watch, timeout
        self.instance = b""  # as it last greeted
        self.calls: set[Call] = set()
        self._fingerprint, self._failed, self._fault = fingerprint, -_REST_SECONDS, ""
        target = f"dns:///{address}"  # or a host named unix would be a socket's file
        self.channel = (
            grpc.insecure_channel(target, _CHANNEL_OPTIONS)
            if tls is None
            else grpc.secure_channel(target, tls, _CHANNEL_OPTIONS)
        )

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._failed + _REST_SECONDS

    @contextlib.contextmanager
    def call(self, opened: Callable[["Call"], None] = lambda call: None) -> Iterator["Call"]:
        """Gives a call whose peer has the secret and the same model. A fault of gRPC's becomes a `PeerError`."""
        self.calls.add(call := Call(self))
        try:
            opened(call)
            self.instance = call.greet(self._fingerprint)
            yield call
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise MismatchError("it has another secret") from None
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise RefusedError("it is full, or sent a piece that is too large") from None
            cause = "it fell silent" if call.timed_out else f"{error.code().name}: {error.details()!r:.300}"
            raise PeerError(cause) from None
        finally:
            self.calls.discard(call)
            call.cancel()
            self.watch.forget(call.time_out)

    def fail(self, error: PeerError) -> None:
        self._failed = time.monotonic()
        if self._fault != (fault := str(error)):
            self._fault = fault
            level = logging.ERROR if isinstance(error, MismatchError) else logging.WARNING
            logger.log(level, "The context server %s is not used for now: %s", self.address, fault)

    def succeed(self) -> None:
        if self._fault:
            self._fault = ""
            logger.info("The context server %s is in use again", self.address)


class Call:
    def __init__(self, peer: Peer) -> None:
        self._peer, self._nonce, self.timed_out = peer, os.urandom(wire.NONCE_BYTES), False
        self._outgoing = queue.SimpleQueue[bytes | None]()
        knock = self._nonce + peer.secret.proof("knock", self._nonce)
        method = peer.channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
        self._stream = method(iter(self._outgoing.get, None), metadata=[(wire.KNOCK, knock)])
        self._reader = wire.Reader(self._stream)

    def cancel(self) -> None:
        """From any thread."""
        self._stream.cancel()
        self._outgoing.put(None)

    def time_out(self) -> None:
        self.timed_out = True
        self.cancel()

    def greet(self, fingerprint: dict[str, str]) -> bytes:
        """Gives the peer's instance. Nothing of a prompt has been sent yet."""
        self._peer.watch.allow(self.time_out, min(_GREETING_SECONDS, self._peer.timeout))
        if not self._peer.secret.proves(self._reader.take(wire.PROOF_BYTES), "context", self._nonce):
            raise MismatchError("it has another secret")
        greeting = self._reader.message(Greeting, _MOST_REPLY_BYTES)
        for name, ours in fingerprint.items():
            if (theirs := greeting.fingerprint.get(name)) != ours:
                raise MismatchError(f"its {name} is {theirs!r:.200}, and this server's is {ours!r:.200}")
        self._challenge, self.instance = greeting.challenge, greeting.instance
        return greeting.instance

    def order(self, order: Order) -> int:
        """Waits until the prompt has been computed, and gives the pages in a block."""
        self._peer.watch.allow(self.time_out, self._peer.timeout)
        for piece in (self._peer.secret.proof("generation", self._challenge), *wire.framed(order), None):
            self._outgoing.put(piece)
        offer = self._reader.message(Offer, _MOST_REPLY_BYTES)
        if offer.refusal is not None:
            raise RefusedError(f"{offer.refusal!r:.300}")
        if not 0 < offer.block_pages <= order.block_pages:
            raise PeerError(f"it offered blocks of {offer.block_pages} pages")
        return offer.block_pages

    def block(self, form: Form, count: int, vocab_size: int) -> list[np.ndarray]:
        self._peer.watch.allow(self.time_out, self._peer.timeout)
        arrays = [self._reader.fill(np.empty((count, width), dtype)) for dtype, width in form]
        for array in arrays:
            validation.check_pages(array, vocab_size)
        return arrays
