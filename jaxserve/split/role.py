"""Joins an engine to its peers. The engine and the step loop know split serving by `Split` alone."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.metrics.transfers import Transfers
from jaxserve.net import ports, tls
from jaxserve.request import Event, Request
from jaxserve.scheduler.transfers import keys_of
from jaxserve.split import tickets, wire
from jaxserve.split.context import Context
from jaxserve.split.generation import Generation
from jaxserve.split.options import SplitOptions
from jaxserve.split.peers import Peer, RefusedError
from jaxserve.split.service import Pull, Service
from jaxserve.split.wire import Claim, MismatchError, PeerError, Prompt

if TYPE_CHECKING:
    from jaxserve.engine.core import Engine

logger = logging.getLogger("jaxserve")

_POLL_SECONDS = 0.002  # between steps that have nothing to launch
_STUCK_SECONDS = 0.25  # of such steps, while a peer's prompt is queued


class _Moving(EngineOptions):
    moves_pages = True


class Split:
    """It is made before the engine, so that a bad file or port fails at once. Only the step thread may use it."""

    def __init__(self, server: SplitOptions, options: EngineOptions, counts: Transfers) -> None:
        if options.tensor_parallel_size > 1:
            raise InvalidInputError("--kv-role cannot be used with a --tensor-parallel-size above 1")
        self._server, self._counts, self._reuses = server, counts, options.enable_prefix_caching
        # Pages travel through the prefix cache. If that is off, a salt of its own keeps each request's apart.
        self.engine_options = replace(_Moving(**vars(options)), enable_prefix_caching=True)
        self._secret = wire.Secret(server.kv_secret_file) if server.kv_secret_file is not None else None
        self._own_tls, self._peers_tls = tls.load(server)[0], tls.for_context_peers(server, server.kv_ca_certs)
        self._resources = contextlib.ExitStack()
        self.address: ports.Address | None = None
        if server.kv_port is not None:
            self.address = self._resources.enter_context(ports.reserve(server.host, server.kv_port))
        self._bell, self._button = map(self._resources.enter_context, socket.socketpair())
        self._bell.setblocking(False)
        self._button.setblocking(False)
        self._generation: Generation | None = None
        self._stuck_at: float | None = None

    def join(self, engine: "Engine") -> None:
        """Opens the port, and greets the peers. Raises if one of them has another secret or model."""
        from jaxserve.split.fingerprint import fingerprint  # imports JAX

        server, timeout = self._server, self._server.kv_transfer_timeout
        if engine.info.encoder and engine.info.encoder.cross:
            raise InvalidInputError("--kv-role cannot be used with an encoder-decoder model")
        if engine.runner.mesh:
            raise InvalidInputError("--kv-role needs JAX's first device: choose the card with CUDA_VISIBLE_DEVICES")
        engine.info = replace(engine.info, kv_instance=os.urandom(tickets.INSTANCE_BYTES).hex())
        self._engine, self._context = engine, Context(engine, timeout, self._counts)
        if secret := self._secret:
            ours = fingerprint(engine.runner, engine.info)
            watch = self._resources.enter_context(contextlib.closing(wire.Watch()))
            if self.address:
                service = Service(engine.info, ours, secret, watch, timeout, self._arrived, self._wake)
                service.start(self.address, self._own_tls)
                self._resources.callback(service.stop)
                logger.info("Generation servers get pages at %s, %s TLS", self.address, _with(self._own_tls))
            if names := list(dict.fromkeys(server.context_peers or ())):
                peers = [Peer(name, self._peers_tls, secret, ours, watch, timeout) for name in names]
                with ThreadPoolExecutor(len(peers)) as threads:
                    list(threads.map(_greet, peers))
                for peer in peers:
                    if peer.instance.hex() == engine.info.kv_instance:
                        raise InvalidInputError(f"--context-peers {peer.address} is this server itself")
                self._generation = Generation(engine, peers, self._counts, self._wake)
                self._resources.callback(self._generation.close)
                logger.info("Prompts go to %s, %s TLS", ", ".join(names), _with(self._peers_tls))
        engine.join(self)

    def close(self) -> None:
        self._resources.close()

    @property
    def num_waiting(self) -> int:
        return 0 if self._generation is None else len(self._generation)

    def admit(self, requests: Iterable[Request]) -> list[Request]:
        """Those that can be queued now. The others go to `Engine.enter` later. Adapters are digests by now."""
        ready = []
        for request in requests:
            handover, own = request.handover, self._salted(request)
            if self._context.takes(request):
                if self._generation and not handover:  # or it could wait for pages whose sender waits for it
                    self._generation.give_way(keys_of(own, self._engine.state.limits))
                ready.append(self._context.begin(request, own))
                continue
            source: Prompt | Claim = Prompt.of(request)
            if handover:
                source = Claim(handover.ticket, Prompt.of(request).digest())
                is_own = tickets.instance_of(handover.ticket).hex() == self._engine.info.kv_instance
                if is_own or self._generation is None:
                    ready.append(self._claim_own(own, source))
                    continue
            if self._generation is None:
                ready.append(own)
            else:
                self._generation.hold(own, source)
        return ready

    def ended(self, events: list[Event]) -> None:
        self._context.ended(events)
        if self._generation is not None:
            self._generation.ended(events)

    def forget(self, request_ids: Collection[str]) -> None:
        self._context.forget(request_ids)
        if self._generation is not None:
            self._generation.forget(request_ids)

    def attend(self) -> None:
        """Does what the calls' threads and the clock have made due."""
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(1 << 16)
        stuck = self._free_if_stuck()
        self._context.attend()
        if self._generation:
            self._generation.attend(begin=not stuck)

    def fileno(self) -> int:
        """Readable when `attend` has something new to do."""
        return self._bell.fileno()

    def patience(self, seconds: float | None) -> float | None:
        """How long the step loop may sleep, if it would sleep that long. Its spinning would starve the calls."""
        if self._engine.busy:
            return _POLL_SECONDS if self._engine.plan is None else 0
        expiry = self._context.next_expiry
        waits = [seconds, expiry and max(expiry - time.monotonic(), 0), _POLL_SECONDS if self._context.reads else None]
        return min((wait for wait in waits if wait is not None), default=None)

    def _free_if_stuck(self) -> bool:
        """Servers that are each other's peers can each hold, for their own transfers, the room that the other needs."""
        now = time.monotonic()
        if self._engine.plan is not None or not self._context.queued:
            self._stuck_at = None
        elif self._stuck_at is None:
            self._stuck_at = now + _STUCK_SECONDS
        elif now > self._stuck_at and self._generation:
            self._stuck_at = None
            self._generation.give_way()
            return True
        return False

    def _claim_own(self, request: Request, claim: Claim) -> Request:
        if (kept := self._context.take(claim.ticket, claim.digest)) is None:
            self._counts.recompute("its context_phase_params have expired, were used, or are not from a context peer")
            return request
        self._context.release(kept.name)
        self._counts.requests.add()
        return replace(request, cache_salt=kept.cache_salt)

    def _salted(self, request: Request) -> Request:
        return request if self._reuses else replace(request, cache_salt=os.urandom(16).hex())

    def _arrived(self, pull: Pull) -> None:
        self._context.arrivals.append(pull)
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # it is ringing already, or closed
            self._button.send(b"\0")


def _greet(peer: Peer) -> None:
    try:
        with peer.call():
            pass
    except MismatchError as error:
        raise InvalidInputError(f"The context server {peer.address} is refused: {error}") from None
    except (PeerError, RefusedError) as error:  # it may start later
        peer.fail(PeerError(error))


def _with(credentials: object) -> str:
    return "without" if credentials is None else "with"
