"""A context server's port. Each call has a thread, which checks the order and sends what the step thread reads."""

import contextlib
import logging
import os
import queue
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from msgspec.msgpack import encode

from jaxserve.config import EngineInfo
from jaxserve.errors import InvalidInputError
from jaxserve.net.ports import Address
from jaxserve.request import Request
from jaxserve.split import validation, wire
from jaxserve.split.connection import Connection
from jaxserve.split.door import Door
from jaxserve.split.wire import NONCE_BYTES, Claim, Greeting, Offer, Order, PeerError, Prompt

logger = logging.getLogger("jaxserve")

MOST_CALLS = 256
_POLL_SECONDS = 0.1  # between looks at a caller that waits for the step thread


@dataclass(eq=False)
class Pull:
    """One call. `replies` gets an `Offer`, and then each block with its count of pages."""

    order: Order
    request: Request | None  # None for a claim
    replies: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    closed: bool = False


class Service:
    """`arrived` and `wake` are called from the calls' threads."""

    def __init__(
        self,
        info: EngineInfo,
        fingerprint: dict[str, str],
        secret: wire.Secret,
        watch: wire.Watch,
        timeout: float,
        arrived: Callable[[Pull], None],
        wake: Callable[[], None],
    ) -> None:
        self._info, self._fingerprint, self._secret, self._watch = info, fingerprint, secret, watch
        self._timeout, self._arrived, self._wake = timeout, arrived, wake
        self._threads, self._calls = ThreadPoolExecutor(MOST_CALLS, "jaxserve-context"), set[Connection]()

    def start(self, address: Address, tls: ssl.SSLContext | None) -> None:
        self._door = Door(address, tls, self._knocked)

    def stop(self) -> None:
        self._door.close()
        for call in self._calls.copy():
            call.cut()
        self._threads.shutdown()

    def _knocked(self, caller: socket.socket, knock: bytes) -> None:
        nonce = knock[len(wire.PROTOCOL) :][:NONCE_BYTES]
        if not knock.startswith(wire.PROTOCOL):
            verdict = wire.OTHER_PROTOCOL
        elif not self._secret.proves(knock[-wire.PROOF_BYTES :], "knock", nonce):
            verdict = wire.OTHER_SECRET
        elif len(self._calls) >= MOST_CALLS:
            verdict = wire.FULL
        else:
            self._calls.add(call := Connection(caller))
            try:
                self._threads.submit(self._run, call, nonce)
            except RuntimeError as error:  # it is queued all the same, so a later thread will close it
                logger.warning("A generation server's call is dropped: %s", error)
                call.cut()
            return
        with caller, contextlib.suppress(OSError):
            caller.send(verdict)

    def _run(self, call: Connection, nonce: bytes) -> None:
        try:
            self._watch.allow(call.cut, min(wire.GREETING_SECONDS, self._timeout))  # a knock can be replayed
            self._serve(call, nonce)
        except (OSError, PeerError):  # the caller has gone, or was too slow
            pass
        except Exception:
            logger.exception("A prompt's pages could not be sent")
        finally:
            self._watch.forget(call.cut)
            self._calls.discard(call)
            call.close()

    def _serve(self, call: Connection, nonce: bytes) -> None:
        challenge = os.urandom(NONCE_BYTES)
        call.begin()
        call.say(wire.WELCOME + self._secret.proof("context", nonce))
        call.send(encode(Greeting(challenge, bytes.fromhex(self._info.kv_instance), self._fingerprint)))
        if not self._secret.proves(call.hear(wire.PROOF_BYTES), "generation", challenge):
            return call.say(wire.OTHER_SECRET)
        self._watch.allow(call.cut, self._timeout)
        call.say(wire.WELCOME)
        try:
            pull = self._checked(call.message(Order, wire.MOST_ORDER_BYTES))
        except (PeerError, InvalidInputError) as error:
            return call.send(encode(Offer(refusal=str(error))))
        try:
            self._arrived(pull)
            self._send(pull, call)
        finally:
            pull.closed = True
            self._wake()

    def _checked(self, order: Order) -> Pull:
        validation.check_order(order, self._info)
        source: Prompt | Claim = order.source
        if isinstance(source, Claim):
            return Pull(order, None)
        return Pull(order, validation.request_for(source, f"peer:{os.urandom(8).hex()}", order.priority, self._info))

    def _send(self, pull: Pull, call: Connection) -> None:
        offer = _reply(pull, call)
        self._watch.allow(call.cut, self._timeout)
        call.send(encode(offer))
        left = 0 if offer.refusal else len(pull.order.places)
        while left:
            block, count = _reply(pull, call)
            for array in block.numpy():
                call.send(array[:count])
            self._watch.allow(call.cut, self._timeout)
            left -= count


def _reply(pull: Pull, call: Connection) -> Any:
    while not call.has_ended:
        with contextlib.suppress(queue.Empty):
            return pull.replies.get(timeout=_POLL_SECONDS)
    raise PeerError("it has gone")
