"""The step loop, which its clients reach from another thread or process."""

import contextlib
import logging
import selectors
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jaxserve import errors
from jaxserve.engine import exhaustion
from jaxserve.engine.link import Link, Message
from jaxserve.engine.loads import Loads
from jaxserve.engine.messages import (
    Abort,
    AbortChoice,
    AdapterNames,
    Answer,
    AskStats,
    Cancel,
    Encode,
    Failed,
    Load,
    LoadTensors,
    Order,
    QueuedBytes,
    Refused,
    Scheduled,
    Stats,
    Stepped,
    Submit,
    Tensor,
    ToLoop,
    Unload,
    array_bytes,
    too_many_bytes,
)
from jaxserve.engine.watchdog import Pulse
from jaxserve.request import Event, Request

if TYPE_CHECKING:
    from jaxserve.engine.core import Engine
    from jaxserve.metrics.recorder import Recorder
    from jaxserve.split.role import Split

logger = logging.getLogger("jaxserve")

_POLL_SECONDS = 0.002  # between looks at the adapters that are loading, when there is nothing to step
# Large messages may take this long after a step, or this share of its time. The device has the next step meanwhile.
_READ_SECONDS, _READ_SHARE = 0.002, 0.25


def describe(error: BaseException) -> str:
    """An unexpected error in one line."""
    line = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
    return f"{exhaustion.ADVICE} ({line})" if exhaustion.is_exhaustion(error) else line


def queue_is_full(max_queued_requests: int) -> str:
    return f"the queue is full: max_queued_requests is {max_queued_requests}"


class StepLoop:
    """Steps an engine for the clients at the other ends of `connections`, and waits for none of them.

    A client that stops reading submits nothing either, so what piles up for it is bounded by its live requests.
    """

    def __init__(
        self,
        engine: "Engine",
        connections: Sequence[socket.socket],
        max_queued_requests: int,
        *,
        max_concurrent_requests: int | None = None,
        metrics: "Recorder | None" = None,
        split: "Split | None" = None,
        pulse: Pulse | None = None,
        between_steps: Callable[[], None] = lambda: None,
    ) -> None:
        self._engine, self._max_queued, self._max_live = engine, max_queued_requests, max_concurrent_requests
        self._metrics, self._split, self._pulse = metrics, split, pulse or Pulse()
        self._between_steps = between_steps
        self._links = [Link(connection, ToLoop) for connection in connections]
        self._owners: dict[str, Link] = {}  # of the live requests
        self._queued_bytes = QueuedBytes()  # of those that have arrays and no event yet
        self._loads = Loads(engine.adapters)
        self._told = dict.fromkeys(self._links, engine.adapters.version)  # which names each client was last sent
        self._version = engine.adapters.version
        self._selector = selectors.DefaultSelector()
        for link in self._links:
            self._selector.register(link, selectors.EVENT_READ, link)
        if split is not None:
            self._selector.register(split, selectors.EVENT_READ)

    def run(self) -> None:
        """Returns when every client has gone. If the engine raises, the clients are told before this raises too."""
        with contextlib.closing(self._selector), contextlib.closing(self._loads):
            try:
                while self._links:
                    self._turn()
            except BaseException as error:
                self._engine.ledger.dump("crash")  # first, since a server ends soon after its clients are told
                for link in self._links:
                    link.send(Failed(f"the engine failed: {describe(error)}"))
                raise
            finally:
                self._pulse.rest()
                for link in self._links:
                    link.socket.close()

    def abandon(self, reason: str) -> None:
        """Tells the clients of a hang, from another thread. If the step ever returns, the loop ends."""
        for link in list(self._links):
            with contextlib.suppress(OSError):  # it has just returned, and failed
                link.send(Failed(reason))
                link.socket.shutdown(socket.SHUT_RDWR)

    def _turn(self) -> None:
        self._between_steps()
        engine, began = self._engine, time.monotonic()
        if self._split is not None:
            self._split.attend()
        if engine.busy:
            self._step()
        if self._loads.pending:
            for link, ticket, error in self._loads.finish():
                self._answer(link, ticket, error=error)
        if self._version != engine.adapters.version:
            self._spread_names()
        patience = max(_READ_SECONDS, _READ_SHARE * (time.monotonic() - began))
        sleep = 0 if engine.busy else _POLL_SECONDS if self._loads.pending else None
        self._pulse.rest()
        ready = self._selector.select(sleep if self._split is None else self._split.patience(sleep))
        self._pulse.work()
        if ready:
            self._attend(ready, time.monotonic() + patience)

    def _step(self) -> None:
        began, ending = time.monotonic(), self._engine.plan
        events = self._engine.step()
        if self._metrics is not None and (plan := self._engine.plan) is not None:
            self._metrics.launched(plan, time.monotonic() - began)
            seated: defaultdict[Link, list[str]] = defaultdict(list)
            for admission in plan.admitted:
                if owner := self._owners.get(admission.request.request_id):
                    seated[owner].append(admission.request.request_id)
            for link, request_ids in seated.items():
                self._send(link, Scheduled(request_ids, began))
        stepped = time.monotonic()
        self._publish(events)
        if self._metrics is not None and ending is not None:
            self._metrics.published(ending, time.monotonic() - stepped)

    def _publish(self, events: list[Event]) -> None:
        owners = self._owners
        batches: defaultdict[Link | None, list[Event]] = defaultdict(list)
        for event in events:
            last = event.finish_reason and not event.more
            owner = owners.pop(event.request_id, None) if last else owners.get(event.request_id)
            batches[owner].append(event)
        if self._queued_bytes:
            for event in events:
                self._queued_bytes.release(event.request_id)
        for link, batch in batches.items():
            if link is not None:
                self._send(link, Stepped(batch))

    def _send(self, link: Link, message: Message) -> None:
        if not link.send(message):
            self._selector.modify(link, selectors.EVENT_READ | selectors.EVENT_WRITE, link)

    def _attend(self, ready: list[tuple[selectors.SelectorKey, int]], until: float) -> None:
        arrivals: dict[str, tuple[Link, Request]] = {}
        aborts: list[str] = []
        askers: list[Link] = []
        orders: list[tuple[Link, Order]] = []
        for key, mask in ready:
            if (link := key.data) is None:  # the peers' threads, which the next turn attends to
                continue
            if mask & selectors.EVENT_WRITE and link.flush():
                self._selector.modify(link, selectors.EVENT_READ, link)
                self._tell_names(link)
            if (received := link.receive(until)) is None:
                aborts += self._drop(link)
            for message in received or ():
                match message:
                    case Submit(request):
                        arrivals[request.request_id] = link, request
                    case Abort(request_id):
                        if not arrivals.pop(request_id, None):
                            aborts.append(request_id)
                    case AbortChoice(request_id, index):
                        self._engine.abort_choice(request_id, index)
                    case Cancel():
                        for other in set(self._links) - {link}:
                            self._send(other, message)
                    case AskStats():
                        askers.append(link)
                    case Order():
                        orders.append((link, message))
        if live := [request_id for request_id in aborts if self._owners.pop(request_id, None)]:
            self._engine.abort(live)
            for request_id in live:
                self._queued_bytes.release(request_id)
        if arrivals:
            self._admit(list(arrivals.values()))
        for link, order in orders:  # after the arrivals, which an unload must not overtake
            self._obey(link, order)
        for link in askers:
            self._tell_names(link)
            self._send(link, Stats(self._engine.stats()))

    def _admit(self, arrivals: list[tuple[Link, Request]]) -> None:
        arrivals = [(link, request) for link, request in arrivals if self._has_adapter(link, request)]
        # Free rows count as room, so that a burst which can start at once is not refused for a short queue.
        room = self._engine.info.max_num_seqs + self._max_queued - len(self._owners)
        if self._engine.num_waiting >= self._max_queued:
            room = 0
        reason = queue_is_full(self._max_queued)
        if self._max_live is not None and self._max_live - len(self._owners) < room:
            room = self._max_live - len(self._owners)
            reason = f"the server is full: max_concurrent_requests is {self._max_live}"
        for link, request in arrivals[room:]:
            self._send(link, Refused(request.request_id, reason))
        if admitted := [(link, request) for link, request in arrivals[:room] if self._reserve(link, request)]:
            self._owners.update((request.request_id, link) for link, request in admitted)
            self._engine.submit([request for _, request in admitted])

    def _has_adapter(self, link: Link, request: Request) -> bool:
        try:
            self._engine.adapters.check(request.adapter)
        except errors.UnknownAdapterError as error:
            self._send(link, Refused(request.request_id, str(error), type(error).__name__))
            return False
        return True

    def _reserve(self, link: Link, request: Request) -> bool:
        if not (fits := self._queued_bytes.reserve(request.request_id, array_bytes(request))):
            self._send(link, Refused(request.request_id, too_many_bytes()))
        return fits

    def _obey(self, link: Link, order: Order) -> None:
        try:
            match order:
                case Load() | LoadTensors():
                    self._loads.begin(link, order)
                case Unload(ticket, name):
                    self._engine.adapters.unload(name)
                    self._answer(link, ticket)
                case Encode(ticket, media):
                    self._answer(link, ticket, Tensor.of(self._engine.encode(media)))
        except (errors.InvalidInputError, errors.OverloadedError) as error:
            self._answer(link, order.ticket, error=error)

    def _answer(self, link: Link, ticket: int, value: Tensor | None = None, error: Exception | None = None) -> None:
        self._spread_names()  # first, so that the other clients have them by the time that this one's caller acts
        if error is not None and type(error).__module__ != errors.__name__:
            logger.error("An adapter could not be loaded", exc_info=error)
            error = errors.CheckpointError(f"The adapter could not be loaded: {describe(error)}")
        if link in self._told:
            self._tell_names(link)
            self._send(
                link, Answer(ticket, value) if error is None else Answer(ticket, None, type(error).__name__, str(error))
            )

    def _spread_names(self) -> None:
        """A client that is behind in reading gets them when it has caught up, so they do not pile up for it."""
        self._version = self._engine.adapters.version
        for link in self._links:
            if link.flushed:
                self._tell_names(link)

    def _tell_names(self, link: Link) -> None:
        if self._told[link] != (version := self._engine.adapters.version):
            self._told[link] = version
            self._send(link, AdapterNames(self._engine.adapters.paths()))

    def _drop(self, link: Link) -> list[str]:
        """Forgets a client that has gone, and returns its live requests."""
        self._selector.unregister(link)
        self._links.remove(link)
        del self._told[link]
        link.socket.close()
        return [request_id for request_id, owner in self._owners.items() if owner is link]
