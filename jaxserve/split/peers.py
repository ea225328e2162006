"""A generation server's calls to its context servers. They block, so each runs in a thread."""

import contextlib
import logging
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec
import numpy as np

from jaxserve.split import wire
from jaxserve.split.connection import Connection
from jaxserve.split.wire import Greeting, MismatchError, Offer, Order, PeerError

logger = logging.getLogger("jaxserve")

_REST_SECONDS = 2.0  # from a peer's failure to the next call
_MOST_REPLY_BYTES = 1 << 16


class RefusedError(Exception):
    """A sound peer cannot give this prompt's pages."""


class Peer:
    def __init__(
        self,
        address: str,
        tls: ssl.SSLContext | None,
        secret: wire.Secret,
        fingerprint: dict[str, str],
        watch: wire.Watch,
        timeout: float,
    ) -> None:
        self.address, self.tls, self.secret, self.watch, self.timeout = address, tls, secret, watch, timeout
        self.instance = b""  # as it last greeted
        self._fingerprint, self._failed, self._fault = fingerprint, -_REST_SECONDS, ""
        self._mute = False  # since a call timed out before its greeting, as on a host that is gone
        self._trial: object = None  # of the one call that then waits for it

    @property
    def resting(self) -> bool:
        return (self._mute and self._trial is not None) or time.monotonic() < self._failed + _REST_SECONDS

    @contextlib.contextmanager
    def call(self, opened: Callable[["Call"], None] = lambda call: None) -> Iterator["Call"]:
        """Gives a call whose peer has the secret and the same model. A fault of the socket's becomes a `PeerError`."""
        call, greeted, patience = None, False, min(wire.GREETING_SECONDS, self.timeout)
        self._trial = trial = object()
        try:
            call = Call(self, self._connect(patience))
            opened(call)
            self.watch.allow(call.time_out, patience)
            self.instance, self._mute, greeted = call.greet(self._fingerprint), False, True
            yield call
        except (OSError, PeerError) as error:
            if isinstance(error, TimeoutError) or (call and call.timed_out):
                self._mute = not greeted
                raise PeerError("it fell silent") from None
            if isinstance(error, OSError):
                raise PeerError(f"its connection failed: {error.strerror or error!s:.300}") from None
            raise
        finally:
            if self._trial is trial:
                self._trial = None
            if call:
                self.watch.forget(call.time_out)
                call.close()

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

    def _connect(self, seconds: float) -> Connection:
        host, _, port = self.address.rpartition(":")
        try:
            connected = socket.create_connection((host := host.strip("[]"), int(port)), seconds)
            if self.tls:
                connected = self.tls.wrap_socket(connected, server_hostname=host, do_handshake_on_connect=False)
        except ValueError as error:  # as for a label of over 63 characters
            raise PeerError(f"its name cannot be used: {error}") from None
        return Connection(connected)


class Call:
    def __init__(self, peer: Peer, connection: Connection) -> None:
        self._peer, self._connection, self.timed_out = peer, connection, False

    def cancel(self) -> None:
        """From any thread."""
        self._connection.cut()

    def time_out(self) -> None:
        self.timed_out = True
        self.cancel()

    def close(self) -> None:
        self._connection.close()

    def greet(self, fingerprint: dict[str, str]) -> bytes:
        """Gives the peer's instance. Nothing of a prompt has been sent yet."""
        connection, secret, nonce = self._connection, self._peer.secret, os.urandom(wire.NONCE_BYTES)
        try:
            connection.begin()
            verdict = self._show(wire.PROTOCOL + nonce + secret.proof("knock", nonce))
        except ssl.SSLCertVerificationError:
            raise
        except (OSError, PeerError):  # whether an alert, a reset or an end comes first is a race, so none is named
            guess = "have no TLS, or may not trust this server's certificate" if self._peer.tls else "need TLS"
            raise PeerError(f"it hung up before its greeting: it may {guess}") from None
        _check_welcome(verdict)
        if not secret.proves(connection.hear(wire.PROOF_BYTES), "context", nonce):
            raise MismatchError("it has another secret")
        greeting = connection.message(Greeting, _MOST_REPLY_BYTES)
        for name, ours in fingerprint.items():
            if (theirs := greeting.fingerprint.get(name)) != ours:
                raise MismatchError(f"its {name} is {theirs!r:.200}, and this server's is {ours!r:.200}")
        self._challenge, self.instance = greeting.challenge, greeting.instance
        return greeting.instance

    def order(self, order: Order) -> int:
        """Waits until the prompt has been computed, and gives the pages in a block."""
        if len(body := msgspec.msgpack.encode(order)) > wire.MOST_ORDER_BYTES:
            raise RefusedError(f"the prompt takes {len(body)} bytes, and the limit is {wire.MOST_ORDER_BYTES}")
        self._peer.watch.allow(self.time_out, self._peer.timeout)
        _check_welcome(self._show(self._peer.secret.proof("generation", self._challenge)))
        self._connection.send(body)
        offer = self._connection.message(Offer, _MOST_REPLY_BYTES)
        if offer.refusal is not None:
            raise RefusedError(f"{offer.refusal!r:.300}")
        if not 0 < offer.block_pages <= order.block_pages:
            raise PeerError(f"it offered blocks of {offer.block_pages} pages")
        return offer.block_pages

    def fill(self, block: Iterable[np.ndarray]) -> None:
        """Only the sizes are checked."""
        self._peer.watch.allow(self.time_out, self._peer.timeout)
        for array in block:
            self._connection.fill(array)

    def _show(self, proof: bytes) -> bytes:
        self._connection.say(proof)
        return self._connection.hear(len(wire.WELCOME))


def _check_welcome(verdict: bytes) -> None:
    if verdict == wire.OTHER_SECRET:
        raise MismatchError("it has another secret")
    if verdict == wire.FULL:
        raise RefusedError("it is full")
    if verdict != wire.WELCOME:
        raise PeerError("it is not a --kv-port of this version, or it needs TLS")
