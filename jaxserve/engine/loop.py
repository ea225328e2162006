"""The step loop, and the messages by which its clients reach it from another thread or process."""

import contextlib
import selectors
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from jaxserve.config import EngineStats
from jaxserve.request import Event, Request

if TYPE_CHECKING:
    from jaxserve.engine.core import Engine
    from jaxserve.metrics.recorder import Recorder

_LENGTH = struct.Struct("<Q")  # a step's logits may pass 4 GiB
_READ_BYTES = 1 << 18  # from a client in one step: some 60,000 ids, which take a few milliseconds to hash


class Message(msgspec.Struct, tag=True, array_like=True):
    """What travels on a `Link`."""


class Submit(Message):
    request: Request


class Abort(Message):
    request_id: str


class AbortChoice(Message):
    """The request goes on until its last event, or an `Abort`."""

    request_id: str
    index: int


class AskStats(Message):
    pass


class Cancel(Message):
    """The loop passes it on to its other clients, since any of them may have a call that its user gave this id."""

    call_id: str


class Stepped(Message):
    events: list[Event]


class Scheduled(Message):
    """These requests got a row, not always for the first time."""

    request_ids: list[str]
    when: float  # by `time.monotonic`, which all processes share


class Refused(Message):
    """The queue had no room for this request."""

    request_id: str
    reason: str


class Stats(Message):
    stats: EngineStats


class Failed(Message):
    """The sender's last message."""

    reason: str


type ToLoop = Submit | Abort | AbortChoice | AskStats | Cancel
type FromLoop = Stepped | Scheduled | Refused | Stats | Failed | Cancel


class Link:
    """One end of a socket pair that carries whole messages and never blocks.

    What the socket cannot take waits here until the owner calls `flush`. A peer that is gone shows in `receive` alone.
    """

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(incoming)
        self._inbox, self._outbox = bytearray(), bytearray()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Message) -> bool:
        """True if nothing is left to flush."""
        body = self._encoder.encode(message)
        self._outbox += _LENGTH.pack(len(body)) + body
        return self.flush()

    def flush(self) -> bool:
        """True if nothing is left to flush."""
        try:
            del self._outbox[: self.socket.send(self._outbox)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._outbox.clear()
        return not self._outbox

    def receive(self) -> list[Any] | None:
        """The messages that one read completes, or None once the peer is gone."""
        try:
            received = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None
        if not received:
            return None
        inbox, messages = self._inbox, []
        inbox += received
        while len(inbox) >= _LENGTH.size and len(inbox) >= (end := _LENGTH.size + _LENGTH.unpack_from(inbox)[0]):
            messages.append(self._decoder.decode(inbox[_LENGTH.size : end]))
            del inbox[:end]
        return messages


def describe(error: BaseException) -> str:
    """An unexpected error in one line."""
    return ": ".join([type(error).__name__, *str(error).splitlines()[:1]])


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
    ) -> None:
        self._engine, self._max_queued, self._max_live = engine, max_queued_requests, max_concurrent_requests
        self._metrics = metrics
        self._links = [Link(connection, ToLoop) for connection in connections]
        self._owners: dict[str, Link] = {}  # of the live requests
        self._selector = selectors.DefaultSelector()
        for link in self._links:
            self._selector.register(link, selectors.EVENT_READ, link)

    def run(self) -> None:
        """Returns when every client has gone. If the engine raises, the clients are told before this raises too."""
        engine = self._engine
        with contextlib.closing(self._selector):
            try:
                while self._links:
                    if engine.busy:
                        self._step()
                    if ready := self._selector.select(0 if engine.busy else None):
                        self._attend(ready)
            except BaseException as error:
                for link in self._links:
                    link.send(Failed(f"the engine failed: {describe(error)}"))
                raise
            finally:
                for link in self._links:
                    link.socket.close()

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
        for link, batch in batches.items():
            if link is not None:
                self._send(link, Stepped(batch))

    def _send(self, link: Link, message: Message) -> None:
        if not link.send(message):
            self._selector.modify(link, selectors.EVENT_READ | selectors.EVENT_WRITE, link)

    def _attend(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        arrivals: dict[str, tuple[Link, Request]] = {}
        aborts: list[str] = []
        askers: list[Link] = []
        for key, mask in ready:
            link = key.data
            if mask & selectors.EVENT_WRITE and link.flush():
                self._selector.modify(link, selectors.EVENT_READ, link)
            if (messages := link.receive()) is None:
                aborts += self._drop(link)
            for message in messages or ():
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
        if live := [request_id for request_id in aborts if self._owners.pop(request_id, None)]:
            self._engine.abort(live)
        if arrivals:
            self._admit(list(arrivals.values()))
        for link in askers:
            self._send(link, Stats(self._engine.stats()))

    def _admit(self, arrivals: list[tuple[Link, Request]]) -> None:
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
        if admitted := arrivals[:room]:
            self._owners.update((request.request_id, link) for link, request in admitted)
            self._engine.submit([request for _, request in admitted])

    def _drop(self, link: Link) -> list[str]:
        """Forgets a client that has gone, and returns its live requests."""
        self._selector.unregister(link)
        self._links.remove(link)
        link.socket.close()
        return [request_id for request_id, owner in self._owners.items() if owner is link]
