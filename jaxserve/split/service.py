"""A context server's port. Each call has a thread, which checks the order and sends what the step thread reads."""

import os
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np

from jaxserve.config import EngineInfo
from jaxserve.engine.messages import MAX_QUEUED_BYTES
from jaxserve.errors import InvalidInputError
from jaxserve.request import Request
from jaxserve.split import validation, wire
from jaxserve.split.wire import NONCE_BYTES, Claim, Greeting, Offer, Order, PeerError, Prompt

MOST_CALLS = 256
_MOST_ORDER_BYTES = MAX_QUEUED_BYTES // 4


@dataclass(eq=False)
class Pull:
    """One call. `replies` gets an `Offer`, and then each block with its count of pages; None ends it early."""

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
        handlers = {wire.METHOD: grpc.stream_stream_rpc_method_handler(self._serve)}
        self._server = grpc.server(
            ThreadPoolExecutor(MOST_CALLS, "jaxserve-context"),
            [grpc.method_handlers_generic_handler(wire.SERVICE, handlers)],
            options=[*wire.GRPC_OPTIONS, ("grpc.so_reuseport", 1)],
            maximum_concurrent_rpcs=MOST_CALLS,
        )

    def start(self, address: str, tls: grpc.ServerCredentials | None) -> None:
        self._server.add_insecure_port(address) if tls is None else self._server.add_secure_port(address, tls)
        self._server.start()

    def stop(self) -> None:
        self._server.stop(None).wait()

    def _serve(self, incoming: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        knock = dict(call.invocation_metadata()).get(wire.KNOCK, b"")
        nonce, challenge, reader = knock[:NONCE_BYTES], os.urandom(NONCE_BYTES), wire.Reader(incoming)
        if not self._secret.proves(knock[NONCE_BYTES:], "knock", nonce):
            call.abort(grpc.StatusCode.UNAUTHENTICATED, "the secret is missing or wrong")
        # gRPC drops a generator whose call has ended, so only this callback is sure to run.
        if not call.add_callback(lambda: self._watch.forget(call.cancel)):
            return
        self._watch.allow(call.cancel, self._timeout)
        yield self._secret.proof("context", nonce)
        yield from wire.framed(Greeting(challenge, bytes.fromhex(self._info.kv_instance), self._fingerprint))
        try:
            if not self._secret.proves(reader.take(wire.PROOF_BYTES), "generation", challenge):
                call.abort(grpc.StatusCode.UNAUTHENTICATED, "the secret is missing or wrong")
            pull = self._checked(reader.message(Order, _MOST_ORDER_BYTES))
        except (PeerError, InvalidInputError) as error:
            yield from wire.framed(Offer(refusal=str(error)))
            return
        if call.add_callback(lambda: self._close(pull)):
            self._arrived(pull)
            yield from self._send(pull, call)

    def _checked(self, order: Order) -> Pull:
        validation.check_order(order, self._info)
        source: Prompt | Claim = order.source
        if isinstance(source, Claim):
            return Pull(order, None)
        return Pull(order, validation.request_for(source, f"peer:{os.urandom(8).hex()}", order.priority, self._info))

    def _send(self, pull: Pull, call: grpc.ServicerContext) -> Iterator[bytes]:
        if (offer := pull.replies.get()) is None:
            return
        self._watch.allow(call.cancel, self._timeout)
        yield from wire.framed(offer)
        left = 0 if offer.refusal else len(pull.order.places)
        while left and (reply := pull.replies.get()):
            block, count = reply
            for array in block.numpy():
                yield from wire.pieces(np.ascontiguousarray(array[:count]))
            self._watch.allow(call.cancel, self._timeout)
            left -= count

    def _close(self, pull: Pull) -> None:
        pull.closed = True
        pull.replies.put(None)
        self._wake()
