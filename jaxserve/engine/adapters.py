"""Knows adapters by name, keeps those used last in host memory, and holds requests while others are read again."""

import heapq
import itertools
import reprlib
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxserve.adapters import Adapter, Base, tensorrt
from jaxserve.adapters.reading import find_adapter, read_found
from jaxserve.checkpoint import Checkpoint
from jaxserve.config import MOST_ADAPTERS, EngineOptions
from jaxserve.errors import CheckpointError, EngineStoppedError, InvalidInputError, OverloadedError, UnknownAdapterError
from jaxserve.request import Event, Request

_IDLE_SECONDS = 0.005  # that a step with nothing else to do waits for a file
_FRESH_SECONDS = 10  # that tensors are kept for the request that they came with

NO_SLOTS = "this engine takes no adapters: set enable_lora or lora_modules"


def unknown(name: str, known: Collection[str], max_loras: int) -> UnknownAdapterError:
    if not max_loras:
        return UnknownAdapterError(f"there is no adapter named {name!r:.200}: {NO_SLOTS}")
    if tensorrt.is_task(name):
        return UnknownAdapterError(f"{name:.200} is not in the cache: send its lora_weights and lora_config again")
    others = reprlib.repr([other for other in known if not tensorrt.is_task(other)])
    return UnknownAdapterError(f"there is no adapter named {name!r:.200}; those loaded are {others}")


class Content(NamedTuple):
    digest: str
    origin: Checkpoint | None  # None if it came as tensors, and so cannot be read again


class Prepared(NamedTuple):
    content: Content
    staged: Any  # packed for the device


class Adapters:
    """A request keeps the content that its adapter's name had when it came. That stays here until the request ends.

    Only the `prepare` methods may be called from other threads.
    """

    def __init__(self, options: EngineOptions, base: Base | None) -> None:
        """Checks `lora_modules`, for which it needs no weights. `base` is None if the engine has no slots."""
        self._base, self._download_dir = base, options.download_dir
        self._max_loras = options.max_loras if base else 0
        self._capacity = options.host_loras
        self._names: dict[str, Content] = {}
        self.version = 0  # of the names
        self._staged: OrderedDict[str, Any] = OrderedDict()  # by digest, the least recently used first
        self._reading: dict[str, tuple[Content, Future[Any]]] = {}  # each has a place beside the staged
        self.held: dict[str, tuple[Request, Content]] = {}
        self._lines: dict[str, OrderedDict[str, int]] = {}  # the same by digest, each id with the turn of its arrival
        self._arrivals = itertools.count()
        self.users: dict[str, tuple[str, str]] = {}  # the name and digest, of each live request that is not held
        self._uses = Counter[str]()
        self._asked = Counter[str]()  # names, of the users and of the held
        self._fresh: dict[str, float] = {}
        self._leaving: str | None = None  # takes no more requests, so that a held one gets its place in the end
        self._reader = ThreadPoolExecutor(1, "jaxserve-adapter")
        self._stage: Callable[[Adapter], Any] | None = None
        self._unstaged: dict[str, Adapter] = {}
        for name, path in ((base and options.lora_modules) or {}).items():
            self._names[name], adapter = self._read(path)
            if len(self._unstaged) < self._capacity:
                self._unstaged[adapter.digest] = adapter

    def begin(self, stage: Callable[[Adapter], Any]) -> None:
        self._stage = stage
        for digest in list(self._unstaged):
            self._staged[digest] = stage(self._unstaged.pop(digest))

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)
        self._stage = None
        self._staged.clear()
        self._reading.clear()

    def staged(self, digest: str) -> Any:
        return self._staged[digest]

    def paths(self) -> dict[str, str | None]:
        return {name: origin.name if origin else None for name, (_, origin) in self._names.items()}

    def name_of(self, digest: str) -> str | None:
        return next((name for name, content in self._names.items() if content.digest == digest), None)

    def check(self, name: str | None) -> None:
        if name is not None and name not in self._names:
            raise unknown(name, self._names, self._max_loras)

    def prepare(self, path: str) -> Prepared:
        content, adapter = self._read(path)
        return Prepared(content, self._packed(adapter))

    def prepare_tensors(self, weights: np.ndarray, config: np.ndarray) -> Prepared:
        base = self._enabled()
        try:
            adapter = tensorrt.from_tensors(weights, config, base)
            return Prepared(Content(adapter.digest, None), self._packed(adapter))
        except (InvalidInputError, CheckpointError) as error:
            raise InvalidInputError(f"the adapter in lora_weights cannot be used: {error}") from error

    def install(self, name: str, prepared: Prepared, *, overwrite: bool = True) -> None:
        (digest, origin), earlier = prepared.content, self._names.get(name)
        if earlier and not overwrite:
            raise InvalidInputError(f"an adapter named {name!r:.200} is loaded already")
        if not earlier and len(self._names) >= MOST_ADAPTERS:
            raise InvalidInputError(f"at most {MOST_ADAPTERS} adapters may be loaded: unload one first")
        if digest not in self._staged and (digest in self._reading or self._make_room(rather=earlier)):
            self._reading.pop(digest, None)
            self._staged[digest] = prepared.staged
        if origin is None:
            if digest not in self._staged or digest == self._leaving:
                raise OverloadedError(
                    f"requests are using all the adapters that fit: max_cpu_loras is {self._capacity}"
                )
            self._fresh[digest] = time.monotonic() + _FRESH_SECONDS
        self._names[name] = prepared.content
        self.version += 1
        if earlier:
            self._drop_if_orphaned(earlier.digest)

    def unload(self, name: str) -> None:
        self.check(name)
        self.version += 1
        self._drop_if_orphaned(self._names.pop(name).digest)

    def admit(self, requests: Iterable[Request]) -> list[Request]:
        """Those that can go on now, with digests for their adapters' names. It holds the others."""
        ready = []
        for request in requests:
            if request.adapter is None:
                ready.append(request)
                continue
            self._asked[request.adapter] += 1
            if (content := self._names[request.adapter]).digest in self._staged and content.digest != self._leaving:
                ready.append(self._use(request, content.digest))
            else:
                self.held[request.request_id] = request, content
                self._lines.setdefault(content.digest, OrderedDict())[request.request_id] = next(self._arrivals)
        return ready

    def release(self, *, idle: bool) -> tuple[list[Request], list[Event]]:
        """The held requests that can now go on, and the last events of those that never will."""
        if idle and self._reading:
            wait([reading for _, reading in self._reading.values()], _IDLE_SECONDS, FIRST_COMPLETED)
        elif idle:
            time.sleep(_IDLE_SECONDS / 5)
        ready, failed = self._finish_reads()
        full, self._leaving = False, None
        # In the order of arrival. If the first of a line stays, so do the others.
        firsts = sorted(map(_first, self._lines.values()))
        while firsts:
            _, content = self.held[request_id := heapq.heappop(firsts)[1]]
            if content.digest in self._staged:
                if content.digest != self._leaving:
                    ready.append(self._use(self._unhold(request_id), content.digest))
                    if line := self._lines.get(content.digest):
                        heapq.heappush(firsts, _first(line))
            elif content.digest not in self._reading and not full:
                if full := not self._make_room():
                    self._choose_leaver()
                else:
                    self._reading[content.digest] = content, self._reader.submit(self._read_again, content)
        return ready, failed

    def forget(self, request_ids: Collection[str]) -> None:
        """They have ended."""
        for request_id in request_ids:
            if request_id in self.held:
                _discount(self._asked, str(self._unhold(request_id).adapter))
                self._leaving = self._leaving if self.held else None
            if user := self.users.pop(request_id, None):
                _discount(self._asked, user[0])
                _discount(self._uses, user[1])
                if user[1] not in self._uses:
                    self._drop_if_orphaned(user[1])
        if self._reading and request_ids:
            for digest in [digest for digest in self._reading if digest not in self._lines]:
                self._reading.pop(digest)[1].cancel()

    def in_use(self, *, running: Iterable[str]) -> dict[str, Any]:
        """Fields of `EngineStats`, given the requests that have rows."""
        seated = Counter(self.users[one][0] for one in set(running if self.users else ()) if one in self.users)
        return {"running_adapters": tuple(sorted(seated)), "waiting_adapters": tuple(sorted(self._asked - seated))}

    def _enabled(self) -> Base:
        if self._base is None:
            raise InvalidInputError(NO_SLOTS)
        return self._base

    def _read(self, path: str) -> tuple[Content, Adapter]:
        base = self._enabled()
        adapter = read_found(origin := find_adapter(path, download_dir=self._download_dir), base)
        return Content(adapter.digest, origin), adapter

    def _read_again(self, content: Content) -> Any:
        assert content.origin is not None
        if (adapter := read_found(content.origin, self._enabled())).digest != content.digest:
            raise CheckpointError(f"{content.origin.name} has changed since it was loaded. Load it again.")
        return self._packed(adapter)

    def _packed(self, adapter: Adapter) -> Any:
        if (stage := self._stage) is None:
            raise EngineStoppedError("the engine was closed")
        staged = self._staged.get(adapter.digest)
        return stage(adapter) if staged is None else staged

    def _unhold(self, request_id: str) -> Request:
        request, (digest, _) = self.held.pop(request_id)
        del self._lines[digest][request_id]
        if not self._lines[digest]:
            del self._lines[digest]
        return request

    def _use(self, request: Request, digest: str) -> Request:
        self.users[request.request_id] = str(request.adapter), digest
        self._uses[digest] += 1
        self._staged.move_to_end(digest)
        self._fresh.pop(digest, None)
        return replace(request, adapter=digest)

    def _finish_reads(self) -> tuple[list[Request], list[Event]]:
        ready, failed = [], []
        for digest in [digest for digest, (_, reading) in self._reading.items() if reading.done()]:
            read, reading = self._reading.pop(digest)
            if (error := reading.exception()) is None:
                self._staged[digest] = reading.result()
            for request_id in list(self._lines.get(digest, ())):
                if error is None:
                    ready.append(self._use(self._unhold(request_id), digest))
                elif self.held[request_id][1] == read:  # another folder may still have the same content
                    request = self._unhold(request_id)
                    _discount(self._asked, str(request.adapter))
                    reason = f"the adapter {request.adapter!r:.200} could not be read again: {error}"
                    failed.append(Event(request_id, None, "error", error=reason))
        return ready, failed

    def _make_room(self, rather: Content | None = None) -> bool:
        """Evicts, if it must, what is being replaced or else the least recently used of those that no request has."""
        if len(self._staged) + len(self._reading) < self._capacity:
            return True
        now = time.monotonic()
        first = (
            [rather.digest] if rather and Counter(one.digest for one in self._names.values())[rather.digest] < 2 else []
        )
        for digest in itertools.chain(first, self._staged):
            if digest in self._staged and digest not in self._uses and self._fresh.get(digest, 0) < now:
                self._evict(digest)
                return True
        return False

    def _choose_leaver(self) -> None:
        """If it can, one that has a path, whose requests will only wait."""
        pathless = {content.digest for content in self._names.values() if content.origin is None}
        now = time.monotonic()
        candidates = [digest for digest in self._staged if self._fresh.get(digest, 0) < now]
        self._leaving = min(candidates, key=pathless.__contains__, default=None)
        if self._leaving in pathless:
            self._forget_tensors(self._leaving)

    def _drop_if_orphaned(self, digest: str) -> None:
        needed = digest in self._uses or digest in self._lines
        if digest in self._staged and not needed and all(one.digest != digest for one in self._names.values()):
            self._evict(digest)

    def _evict(self, digest: str) -> None:
        del self._staged[digest]
        self._fresh.pop(digest, None)
        self._forget_tensors(digest)

    def _forget_tensors(self, digest: str | None) -> None:
        for name in [name for name, content in self._names.items() if content == (digest, None)]:
            del self._names[name]
            self.version += 1


def _first(line: OrderedDict[str, int]) -> tuple[int, str]:
    request_id = next(iter(line))
    return line[request_id], request_id


def _discount(counts: Counter[str], key: str) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
