"""The context side, on the step thread: computes prompts, pins their pages, and reads them out for the calls."""

import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxserve.metrics.transfers import Transfers
from jaxserve.request import Event, Request
from jaxserve.scheduler import pages, transfers
from jaxserve.split.service import Pull
from jaxserve.split.wire import Claim, Offer, Prompt

if TYPE_CHECKING:
    from jaxserve.engine.core import Engine

MOST_TICKETS = 4096  # past that, the oldest expires early
_AHEAD, _MOST_AHEAD = 4, 16  # blocks that wait in host memory for a call, and for all calls beside each one's first


class Kept(NamedTuple):
    """A computed prompt. Its pages are pinned under `name`."""

    name: str
    digest: bytes
    cache_salt: str | None  # as the scheduler had it
    pages: dict[int, int]  # by place
    expires: float


@dataclass
class _Sending:
    name: str
    pages: list[int]  # those not read yet
    block_pages: int


class Context:
    def __init__(self, engine: "Engine", timeout: float, counts: Transfers) -> None:
        assert engine.runner.paging is not None
        self._paging = engine.runner.paging
        self._engine, self._timeout, self._counts = engine, timeout, counts
        self.arrivals = deque[Pull]()  # from the calls' threads
        self._pulls: dict[str, Pull] = {}  # whose prompts are in the engine
        self._computing: dict[str, tuple[Request, bytes]] = {}  # with each prompt's digest
        self._tickets: dict[bytes, Kept] = {}  # the oldest first
        self._sending: dict[Pull, _Sending] = {}

    @property
    def next_expiry(self) -> float | None:
        return next((kept.expires for kept in self._tickets.values()), None)

    @property
    def reads(self) -> bool:
        """Whether pages wait to be read, for room in a call's queue or in the staging memory. Neither rings."""
        return bool(self._sending)

    @property
    def queued(self) -> bool:
        """Whether a peer's prompt waits for a row."""
        return any(name in self._engine.state.waiting for name in self._pulls)

    def takes(self, request: Request) -> bool:
        return request.request_id in self._pulls or bool(request.handover and request.handover.keep)

    def begin(self, request: Request, salted: Request) -> Request:
        self._computing[request.request_id] = salted, Prompt.of(request).digest()
        return salted

    def take(self, ticket: bytes, digest: bytes) -> Kept | None:
        """The caller must release its pin."""
        kept = self._tickets.get(ticket)
        return self._tickets.pop(ticket) if kept and kept.digest == digest else None

    def ended(self, events: Iterable[Event]) -> None:
        """Between a commit and the next plan, while the pages of the requests that it ended are all still cached."""
        for event in events if self._computing else ():
            if event.finish_reason and not event.more and (name := event.request_id) in self._computing:
                if event.error:
                    self.forget([name], event.error)
                    continue
                request, digest = self._computing.pop(name)
                kept = self._pin(request, digest)
                if request.handover:
                    self._tickets[request.handover.ticket] = kept
                else:
                    self._offer(self._pulls.pop(name), kept)

    def forget(self, request_ids: Collection[str], reason: str = "its adapter could not be read") -> None:
        for name in request_ids:
            self._computing.pop(name, None)
            if pull := self._pulls.pop(name, None):
                pull.replies.put(Offer(refusal=reason))

    def attend(self) -> None:
        while self.arrivals:
            self._arrive(self.arrivals.popleft())
        if gone := [name for name, pull in self._pulls.items() if pull.closed]:
            self._engine.abort(gone)
        now = time.monotonic()
        while (expiry := self.next_expiry) and (expiry < now or len(self._tickets) > MOST_TICKETS):
            self.release(self._tickets.pop(next(iter(self._tickets))).name)
            self._counts.expired.add()
        if self._sending:
            self._read()

    def release(self, name: str) -> None:
        self._engine.ledger.apply(transfers.release, [name])

    def _arrive(self, pull: Pull) -> None:
        source, request = pull.order.source, pull.request
        if isinstance(source, Claim):
            if kept := self.take(source.ticket, source.digest):
                return self._offer(pull, kept)
            return pull.replies.put(Offer(refusal="its pages have expired, were claimed, or had another adapter"))
        assert request is not None
        if request.adapter is not None:
            if (name := self._engine.adapters.name_of(request.adapter)) is None:
                return pull.replies.put(Offer(refusal="it has not loaded the request's adapter"))
            request = replace(request, adapter=name)
        self._pulls[request.request_id] = pull
        self._engine.submit([request])

    def _pin(self, request: Request, digest: bytes) -> Kept:
        keys, name = transfers.keys_of(request, self._engine.state.limits), f"kept:{request.request_id}"
        found, held = self._engine.ledger.apply(transfers.pin, name, keys)
        by_place = dict(zip(places_of(found, keys), held.tolist(), strict=True))
        return Kept(name, digest, request.cache_salt, by_place, time.monotonic() + self._timeout)

    def _offer(self, pull: Pull, kept: Kept) -> None:
        order, paging = pull.order, self._paging
        if not kept.pages.keys() >= set(order.places):
            self.release(kept.name)
            return pull.replies.put(Offer(refusal="it no longer has all of the prompt's pages"))
        size = min(order.block_pages, paging.block_pages)
        pull.replies.put(Offer(block_pages=size))
        self._sending[pull] = _Sending(kept.name, [kept.pages[place] for place in order.places], size)

    def _read(self) -> None:
        """A read is a snapshot, so the pin ends with the last one, before its block has been sent."""
        paging, ahead = self._paging, sum(pull.replies.qsize() for pull in self._sending)
        for pull, sending in list(self._sending.items()):
            while sending.pages and not pull.closed and paging.room > 0:
                if pull.replies.qsize() >= (_AHEAD if ahead < _MOST_AHEAD else 1):
                    break
                part, sending.pages = sending.pages[: sending.block_pages], sending.pages[sending.block_pages :]
                pull.replies.put((paging.read(np.array(part, pages.PAGE)), len(part)))
                self._counts.sent_pages.add(len(part))
                ahead += 1
            if pull.closed or not sending.pages:
                self.release(self._sending.pop(pull).name)


def places_of(some: bytes, keys: bytes) -> list[int]:
    by_key = {key: place for place, key in enumerate(pages.split_keys(keys).tolist())}
    return [by_key[key] for key in pages.split_keys(some).tolist()]
