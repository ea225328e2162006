"""The pool of cache pages: who holds them, which prefixes they keep, and which is evicted next."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64, Int32, Int64, Shaped, UInt16
from numpy.typing import ArrayLike

from jaxserve.request import DEFAULT_RETENTION

type Pages = Int64[np.ndarray, " count"]
# A retention priority, and the time at which it ends; or, until the scheduler is next told the time, minus its seconds.
type Marks = Float64[np.ndarray, "count 2"]

PAGE = np.dtype(np.int64)  # a row's page table is kept as the bytes of these
KEY_BYTES = 16
_KEY = np.dtype(f"V{KEY_BYTES}")
_PAGE_HASH = hashlib.blake2b(digest_size=KEY_BYTES)  # copying one is quicker than making one
UNMARKED = np.array([DEFAULT_RETENTION, np.inf])


class Listed(NamedTuple):
    """Cached pages, as they were at one moment."""

    pages: Pages
    keys: Shaped[np.ndarray, " count"]
    marks: Marks

    @staticmethod
    def join(parts: Sequence["Listed"]) -> "Listed":
        return Listed(*map(np.concatenate, zip(*parts, strict=True))) if parts else _NONE_LISTED

    def take(self, which: np.ndarray | slice) -> "Listed":
        return Listed(*(column[which] for column in self))


_NONE_LISTED = Listed(np.zeros(0, PAGE), np.zeros(0, _KEY), np.zeros((0, 2)))


class PagePool(NamedTuple):
    refs: UInt16[np.ndarray, " pages"]
    free: Int32[np.ndarray, " free"]  # pages with no reference: empty ones, then cached ones, oldest first
    keys: Shaped[np.ndarray, " pages"]  # the hash of the prefix that ends with this page
    tags: UInt16[np.ndarray, " pages"]  # bits of the key, quick to scan; 0 if the page is not cached
    followers: Int32[np.ndarray, " pages"]  # the page that was last cached after this one: a guess, which may be stale
    marks: Marks | None = None  # None while all have the default
    evicted: tuple[Listed, ...] | None = None  # with a host tier: what it has not been offered yet


def empty_pool(size: int) -> PagePool:
    zeros, each = frozen(np.zeros(size, np.uint16)), frozen(np.arange(size, dtype=np.int32))
    return PagePool(zeros, each, frozen(np.zeros(size, _KEY)), zeros, each)


def allocate(pool: PagePool, count: int) -> tuple[PagePool, Pages]:
    """Takes the first `count` free pages, evicting their prefixes."""
    pages = pool.free[:count].astype(PAGE)
    if not count:
        return pool, pages
    refs, tags = updated(pool.refs, pages, 1), updated(pool.tags, pages, 0)
    marks, evicted = pool.marks, pool.evicted
    if evicted is not None and len(cached := pages[pool.tags[pages] != 0]):
        evicted += (listed(pool, cached),)
    if marks is not None and (marks[pages] != UNMARKED).any():
        marks = updated(marks, pages, UNMARKED)
    return PagePool(refs, pool.free[count:], pool.keys, tags, pool.followers, marks, evicted), pages


def listed(pool: PagePool, pages: Pages) -> Listed:
    return Listed(pages, pool.keys[pages], unmarked(len(pages)) if pool.marks is None else pool.marks[pages])


def unmarked(count: int) -> Marks:
    return np.broadcast_to(UNMARKED, (count, 2))


def share(pool: PagePool, pages: Pages) -> PagePool:
    """Adds a reference to each of these cached pages."""
    if not len(pages):
        return pool
    before = pool.refs[pages]
    refs = updated(pool.refs, pages, before + 1)
    free = pool.free if np.count_nonzero(before) == len(pages) else frozen(pool.free[refs.take(pool.free) == 0])
    return PagePool(refs, free, *pool[2:])


def release(pool: PagePool, pages: Pages) -> PagePool:
    """Drops one row's references. Its last page is evicted first, as a prefix is of no use without its start."""
    after = pool.refs[pages] - 1
    freed = pages[after == 0][::-1]
    cached = pool.tags[freed] != 0
    free = frozen(np.concatenate([freed[~cached], pool.free, freed[cached]], dtype=np.int32))
    return PagePool(updated(pool.refs, pages, after), free, *pool[2:])


def remember(pool: PagePool, pages: Pages, keys: bytes, predecessors: Pages) -> PagePool:
    """Offers full pages to later lookups."""
    if not keys:
        return pool
    return PagePool(
        pool.refs,
        pool.free,
        updated(pool.keys, pages, np.frombuffer(keys, _KEY)),
        updated(pool.tags, pages, tags_of(keys)),
        updated(pool.followers, predecessors, pages),
        *pool[5:],
    )


def forget(pool: PagePool, pages: Pages) -> PagePool:
    return pool._replace(tags=updated(pool.tags, pages, 0))


def lookup(pool: PagePool, keys: bytes, guess: Pages) -> Pages:
    """The pages of the longest cached run at the start of `keys`.

    It checks `guess` at once, then follows the pool's guesses and scans the tags where one is wrong, so there is no
    index to keep consistent.
    """
    if len(guess := guess[: len(keys) // KEY_BYTES]):
        halves = pool.keys.take(guess).view(np.uint64) == np.frombuffer(keys, np.uint64, 2 * len(guess))
        right = halves[::2] & halves[1::2] & (pool.tags[guess] != 0)
        guess = guess if right.all() else guess[: right.argmin()]
        return np.concatenate([guess, lookup(pool, keys[len(guess) * KEY_BYTES :], guess[:0])])
    key_of, tag_of, follower_of, tags = pool.keys.item, pool.tags.item, pool.followers.item, tags_of(keys)
    found, page = [], 0
    for index, key in enumerate(np.frombuffer(keys, _KEY).tolist()):
        if key_of(page) != key or not tag_of(page):
            copies = [page for page in (pool.tags == tags[index]).nonzero()[0].tolist() if key_of(page) == key]
            if not copies:
                break
            page = max(copies, key=pool.refs.item)  # prompts that ran side by side leave several
        found.append(page)
        page = follower_of(page)
    return np.array(found, PAGE)


def find_each(pool: PagePool, keys: bytes) -> Pages:
    """The cached page for each key, or -1. Of several, it is the one that most rows hold."""
    wanted = np.zeros(2**16, bool)
    wanted[tags_of(keys)] = True
    likely = wanted.take(pool.tags).nonzero()[0]
    likely = likely[pool.refs[likely].argsort(kind="stable")]
    by_key = dict(zip(pool.keys[likely].tolist(), likely.tolist(), strict=True))
    return np.array([by_key.get(key, -1) for key in np.frombuffer(keys, _KEY).tolist()], PAGE)


def split_keys(keys: bytes) -> Shaped[np.ndarray, " count"]:
    return np.frombuffer(keys, _KEY)


def unpack(table: bytes) -> Pages:
    return np.frombuffer(table, PAGE)


def root_key(salt: str | None, adapter: str | None = None, cross: bytes | None = None) -> bytes:
    """What a request's chain of keys starts from, given the digests of its adapter and of what it attends across to.

    Each is hashed apart from the others and from pages, so that none can pose as another.
    """
    key = hashlib.blake2b((salt or "").encode(), digest_size=KEY_BYTES, person=b"salt").digest()
    if adapter is not None:
        key = hashlib.blake2b(key + adapter.encode(), digest_size=KEY_BYTES, person=b"adapter").digest()
    return key if cross is None else hashlib.blake2b(key + cross, digest_size=KEY_BYTES, person=b"cross").digest()


def chain(key: bytes, tokens: bytes, page_bytes: int, marks: Mapping[int, bytes] | None = None) -> bytes:
    """The keys of the full pages of `tokens`, which follow the page with this `key`. Some also hash their `marks`."""
    keys: list[bytes] = []
    for end in range(page_bytes, len(tokens) + 1, page_bytes):
        digest = _PAGE_HASH.copy()
        digest.update(key + tokens[end - page_bytes : end])
        if marks:
            digest.update(marks.get(len(keys), b""))
        key = digest.digest()
        keys.append(key)
    return b"".join(keys)


def frozen(column: np.ndarray) -> np.ndarray:
    column.setflags(write=False)
    return column


def tags_of(keys: bytes) -> np.ndarray:
    return np.frombuffer(keys, np.uint16)[:: KEY_BYTES // 2] | 1


def updated(column: np.ndarray, where: np.ndarray | int, value: ArrayLike) -> np.ndarray:
    column = column.copy()
    column[where] = value
    return frozen(column)
