"""The generation side, on the step thread: holds requests while their pages come into the prefix cache.

A request is then queued as any other. It finds those pages by the usual lookup, and computes whatever never came.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from jaxserve.metrics.transfers import Transfers
from jaxserve.params import scores_prompt
from jaxserve.request import Event, Request
from jaxserve.scheduler import transfers
from jaxserve.scheduler.pages import KEY_BYTES, split_keys
from jaxserve.scheduler.policy import WORTH_WAITING
from jaxserve.split import tickets
from jaxserve.split.context import places_of
from jaxserve.split.fetch import Fetch
from jaxserve.split.peers import Peer
from jaxserve.split.wire import Claim, Order, Prompt

if TYPE_CHECKING:
    from jaxserve.engine.core import Engine

# Prompts that are being fetched or wait for a row, for each peer and in all. They hold pages meanwhile.
_AHEAD, _MOST_AHEAD = 16, 256


class _Held(NamedTuple):
    rank: tuple[int, int]
    request: Request
    source: Prompt | Claim
    keys: bytes


class Generation:
    def __init__(self, engine: "Engine", peers: Sequence[Peer], counts: Transfers, wake: Callable[[], None]) -> None:
        assert engine.runner.paging is not None
        self._paging = engine.runner.paging
        self._engine, self._peers, self._counts, self._wake = engine, peers, counts, wake
        self._ahead = min(_AHEAD * len(peers), _MOST_AHEAD)
        self._threads = ThreadPoolExecutor(2 * self._ahead, "jaxserve-generation")  # cancelled ones linger briefly
        self._held: list[_Held] = []  # in the scheduler's order
        self._ranks: dict[str, tuple[int, int]] = {}  # of those
        self._fetching: dict[str, tuple[Request, Fetch, Peer, int]] = {}
        self._fetched: dict[str, int] = {}  # of the live requests that got all their pages: the tokens in those
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._held) + len(self._fetching)

    def hold(self, request: Request, source: Prompt | Claim) -> None:
        keys = b"" if scores_prompt(request.params) else transfers.keys_of(request, self._engine.state.limits)
        rank = self._ranks[request.request_id] = request.priority, next(self._arrivals)
        bisect.insort(self._held, _Held(rank, request, source, keys))

    def forget(self, request_ids: Collection[str]) -> None:
        gone = set(request_ids)
        for name in gone:
            if rank := self._ranks.pop(name, None):
                del self._held[bisect.bisect_left(self._held, (rank,))]
            self._fetched.pop(name, None)
        for name in gone & self._fetching.keys():
            self._fetching.pop(name)[1].cancel()
            self._engine.ledger.apply(transfers.release, [name])

    def ended(self, events: Iterable[Event]) -> None:
        for event in events if self._fetched else ():
            if event.finish_reason and not event.more:
                brought = self._fetched.pop(event.request_id, 0)
                if event.num_cached_tokens < brought and not event.error:
                    self._counts.recompute("its pages came, but were evicted before there was room to run it")

    def give_way(self, keys: bytes | None = None) -> None:
        """Gives up the transfers that await any of these keys, or else all. Their prompts are computed here."""
        state = self._engine.state
        each = None if keys is None else split_keys(keys).tolist()
        awaiting = {name: state.inbound[name].awaited for name in self._fetching.keys() & state.inbound.keys()}
        names = [name for name, awaited in awaiting.items() if each is None or not awaited.keys().isdisjoint(each)]
        self._engine.ledger.apply(transfers.release, names)

    def attend(self, *, begin: bool = True) -> None:
        if ready := [request for name in list(self._fetching) if (request := self._follow(name))]:
            self._engine.enter(ready)
        # As in the scheduler, nothing overtakes a prompt that waits for room.
        passed: list[Request] = []
        begin = begin and not (self._held and self._is_crowded())
        while begin and self._held and self._begin(self._held[0], passed):
            del self._ranks[self._held.pop(0).request.request_id]
        if passed:
            self._engine.enter(passed)

    def close(self) -> None:
        for _, fetch, _, _ in self._fetching.values():
            fetch.cancel()
        self._threads.shutdown(cancel_futures=True)

    def _is_crowded(self) -> bool:
        """Whether the queue has let go of pages that were fetched. Another transfer would now evict those."""
        state = self._engine.state
        if len(state.waiting) > len(self._fetched):
            return any(name in state.waiting and name not in state.inbound for name in self._fetched)
        names = (job.request.request_id for job in state.waiting)
        return any(name in self._fetched and name not in state.inbound for name in names)

    def _begin(self, held: _Held, passed: list[Request]) -> bool:
        """False if it must wait. A request for which nothing is fetched is added to `passed`."""
        engine, (_, request, source, keys), before = self._engine, held, self._engine.state
        name, ahead = request.request_id, len(self._fetching) + before.num_waiting + len(passed)
        peers = self._choose(source, keys)
        if not peers or not (keys or isinstance(source, Claim)):
            if keys:
                self._counts.recompute("no context server is in use")
            passed.append(request)
            return True
        if ahead >= self._ahead:
            return False
        _, wanted = transfers.expect(before, name, keys)  # only a look ahead
        if wanted is None:  # each holder of pages ends, and then the longest prompt fits
            return False
        # Another transfer brings a long run of the same pages, which this one would then not share.
        if transfers.wants(before, wanted[(before.limits.pages_for(WORTH_WAITING) - 1) * KEY_BYTES :][:KEY_BYTES]):
            return False
        engine.ledger.apply(transfers.expect, name, keys)
        if not (wanted or isinstance(source, Claim)):  # a claim for no pages frees them
            passed.append(request)
            return True
        order = Order(source, places_of(wanted, keys), self._paging.block_pages, request.priority)
        fetch = Fetch(order, wanted, self._paging, engine.info.vocab_size, self._wake)
        self._fetching[name] = request, fetch, peers[0], len(keys) // KEY_BYTES * before.limits.block_size
        self._threads.submit(fetch.run, peers)
        return True

    def _choose(self, source: Prompt | Claim, keys: bytes) -> list[Peer]:
        """The least loaded first. Among equals, prompts that start alike go to one, which may have them cached."""
        usable = [peer for peer in self._peers if not peer.resting]
        if isinstance(source, Claim):
            return sorted(usable, key=lambda peer: peer.instance != tickets.instance_of(source.ticket))
        loads = Counter(peer for _, _, peer, _ in self._fetching.values())
        return sorted(usable, key=lambda peer: (loads[peer], hash((keys[:KEY_BYTES], peer.address))))

    def _follow(self, name: str) -> Request | None:
        """Passes on what has come. Gives the request once it need wait here no longer."""
        engine, (request, fetch, _, tokens) = self._engine, self._fetching[name]
        done = fetch.done  # before the blocks, so that none is missed
        while fetch.blocks:
            assert engine.mover is not None
            engine.mover.bring(*fetch.blocks.popleft())
        if not done and name in engine.state.inbound:
            return None
        del self._fetching[name]
        self._counts.received_pages.add(fetch.pages)
        self._counts.seconds.add(fetch.seconds)
        if done and fetch.failure is None:
            self._counts.requests.add()
            self._fetched[name] = tokens
        else:
            fetch.cancel()
            engine.ledger.apply(transfers.release, [name])
            self._counts.recompute(fetch.failure if done else "other requests needed its pages")
        return request
