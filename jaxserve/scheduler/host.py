"""The host's tier of the cache: what it keeps, what goes there next, and what that replaces.

Pages travel and are kept in blocks, since each copy costs host time. Those of a block were neighbours in the order of
eviction, so they are mostly of one prefix. Pages are copied shortly before their turn comes; one that is evicted sooner
is read out before the step that overwrites it. So no page is ever held back for a store.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int64

from jaxserve.request import DEFAULT_RETENTION
from jaxserve.scheduler import pages
from jaxserve.scheduler.pages import KEY_BYTES, PAGE, Listed, Marks, PagePool, Pages, frozen, unmarked, updated

_MOST_AHEAD = 1024  # pages that are copied before their eviction; at most a quarter of the host's
_AGES = 2.0**44  # more blocks than are ever used


class Store(NamedTuple):
    block: int
    pages: Pages  # of the device


class Load(NamedTuple):
    block: int
    keys: bytes  # of its pages


class HostPool(NamedTuple):
    pool: PagePool  # for its keys alone. Page i is in block i // block_pages
    used: Int64[np.ndarray, " blocks"]  # higher if used later; 0 if never
    offered: Bool[np.ndarray, " pages"]  # the device's pages that need no copy ahead of their eviction
    marks: Marks | None = None  # by block: the highest of its pages'
    loads: tuple[Load, ...] = ()  # that the engine has not been told of
    num_stored: int = 0  # pages, as the next is
    num_loaded: int = 0

    @property
    def block_pages(self) -> int:
        return len(self.pool.tags) // len(self.used)

    @property
    def num_cached(self) -> int:
        return int(np.count_nonzero(self.pool.tags))


def empty_pool(blocks: int, block_pages: int, device_pages: int) -> HostPool:
    pool = pages.empty_pool(blocks * block_pages)
    return HostPool(pool, frozen(np.zeros(blocks, np.int64)), frozen(np.zeros(device_pages, bool)))


def load(host: HostPool, found: Pages) -> tuple[HostPool, list[int]]:
    """Orders the blocks of these pages of the host, which are those of a prefix, in its order."""
    size, blocks = host.block_pages, list(dict.fromkeys((found // host.block_pages).tolist()))
    loads = tuple(Load(block, host.pool.keys[block * size : (block + 1) * size].tobytes()) for block in blocks)
    used = _touched(host.used, np.array(blocks[::-1]))
    return host._replace(used=used, loads=host.loads + loads, num_loaded=host.num_loaded + len(found)), blocks


def forget(host: HostPool, keys: bytes) -> HostPool:
    found = pages.find_each(host.pool, keys)
    return host._replace(pool=pages.forget(host.pool, found[found >= 0]))


def store(host: HostPool, pool: PagePool, room: int, busy: Collection[int]) -> tuple[HostPool, list[Store]]:
    """Finds blocks for the pages that `pool` has evicted, and, up to `room` blocks in all, for those that are next.

    `busy` blocks are being loaded, and stay.
    """
    size, lost = host.block_pages, Listed.join(pool.evicted or ())
    if len(lost.pages):
        host, lost = _absent(host._replace(offered=updated(host.offered, lost.pages, False)), lost, used=True)
    # What is left of a last block is filled with pages from any distance.
    spare = -len(lost.pages) % size
    near = _unoffered(host, pool, pool.free[: min(len(host.pool.tags) // 4, _MOST_AHEAD)])
    count = spare + max(min((len(near) - spare) // size, room - -(-len(lost.pages) // size)), 0) * size
    if count:
        ahead = (near if count <= len(near) else _unoffered(host, pool, pool.free))[:count]
        host = host._replace(offered=updated(host.offered, ahead, True))
        host, more = _absent(host, pages.listed(pool, ahead), used=False)
        lost = Listed.join([lost, more])
    return _place(host, lost, busy) if len(lost.pages) else (host, [])


def _unoffered(host: HostPool, pool: PagePool, free: np.ndarray) -> Pages:
    return free[(pool.tags.take(free) != 0) & ~host.offered.take(free)].astype(PAGE)


def _absent(host: HostPool, listed: Listed, *, used: bool) -> tuple[HostPool, Listed]:
    """Those that the host lacks. With `used`, the blocks of the others count as new, and gain their priorities."""
    found = pages.find_each(host.pool, listed.keys.tobytes())
    if used and (there := found >= 0).any():
        blocks, marks = found[there] // host.block_pages, listed.marks[there]
        host = host._replace(used=_touched(host.used, blocks))
        for block in np.unique(blocks[marks[:, 0] > DEFAULT_RETENTION]).tolist():
            host = _marked(host, block, np.concatenate([marks[blocks == block], _marks(host)[block, None]]))
    return host, listed.take(found < 0)


def _place(host: HostPool, listed: Listed, busy: Collection[int]) -> tuple[HostPool, list[Store]]:
    """Each block replaces the oldest of the lowest priority, unless that is higher than its own."""
    listed = listed.take(np.sort(np.unique(listed.keys, return_index=True)[1]))  # prompts side by side leave copies
    size, stores = host.block_pages, list[Store]()
    keys, tags = host.pool.keys.copy(), host.pool.tags.copy()
    for start in range(0, len(listed.pages), size):
        part = listed.take(slice(start, start + size))
        priorities = np.where(host.used == 0, -1, _marks(host)[:, 0])
        priorities[list(busy)] = np.inf
        block = int((priorities * _AGES + host.used).argmin())
        if priorities[block] > part.marks[:, 0].max():
            continue
        host = _marked(host._replace(used=_touched(host.used, np.array([block]))), block, part.marks)
        own, count = slice(block * size, (block + 1) * size), len(part.pages)
        keys[own], tags[own] = bytes(KEY_BYTES), 0
        keys[own][:count], tags[own][:count] = part.keys, pages.tags_of(part.keys.tobytes())
        stores.append(Store(block, frozen(part.pages)))
    pool = host.pool._replace(keys=frozen(keys), tags=frozen(tags))
    return host._replace(pool=pool, num_stored=host.num_stored + sum(len(each.pages) for each in stores)), stores


def _marks(host: HostPool) -> Marks:
    return unmarked(len(host.used)) if host.marks is None else host.marks


def _marked(host: HostPool, block: int, marks: Marks) -> HostPool:
    order = np.lexsort((np.abs(marks[:, 1]), marks[:, 0]))
    highest = marks[order[-1]]
    if host.marks is None and highest[0] == DEFAULT_RETENTION:
        return host
    return host._replace(marks=updated(_marks(host), block, highest))


def _touched(used: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    return updated(used, blocks, used.max() + 1 + np.arange(len(blocks)))
