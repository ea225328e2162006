"""Pages that leave the device or come to it, be the other end the host's tier or another server.

They travel under their keys. What arrives joins the prefix cache, so a request finds it by the usual lookup, and
computes whatever never came. Pages that await their contents are given up before any row is preempted, and those that
have them give way to a job that needs the room. So only a pin, or a sender that stalls, can hold the queue up.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaxserve.request import Request
from jaxserve.scheduler import host, pages, window
from jaxserve.scheduler.host import Load, Store
from jaxserve.scheduler.pages import KEY_BYTES, PAGE, Pages, frozen
from jaxserve.scheduler.state import Draft, Inbound, Job, Limits, State
from jaxserve.scheduler.step import make_job


def keys_of(request: Request, limits: Limits) -> bytes:
    """Those of the prompt's pages that a cache may supply."""
    job = make_job(request, 0, limits)
    return job.keys[KEY_BYTES : (job.fork_at // limits.block_size + 1) * KEY_BYTES]


def pin(state: State, name: str, keys: bytes) -> tuple[State, bytes, Pages]:
    """Holds the cached pages of a request that has just ended, until `release`. Gives their keys, and them."""
    draft = Draft(state)
    _unpin(draft, name)
    found = pages.find_each(draft.pool, keys)
    places = _needed(draft.limits, window.longest(draft.limits, found >= 0))
    held = frozen(found[places])
    draft.pool, draft.pins = pages.share(draft.pool, held), {**draft.pins, name: held}
    return draft.freeze(), pages.split_keys(keys)[places].tobytes(), held


def expect(state: State, name: str, keys: bytes) -> tuple[State, bytes | None]:
    """Makes room for a request's prefix, and gives the keys that it lacks; or None, if there is no room now."""
    draft = Draft(state)
    draft.let_go([name])
    places = _needed(draft.limits, len(keys) // KEY_BYTES)
    opened = _open(draft, name, pages.split_keys(keys)[places], pages.find_each(draft.pool, keys)[places])
    # Beside others, each is left a page for the end of its prompt and one to grow into, or it would soon be given up.
    users = len(draft.inbound) + state.num_running
    if not opened or (users > 1 and len(draft.pool.free) < users + len(draft.inbound)):
        return state, None
    return draft.freeze(), b"".join(draft.inbound[name].awaited)


def awaits(state: State, name: str) -> bool:
    return name in state.inbound and bool(state.inbound[name].awaited)


def wants(state: State, keys: bytes) -> bool:
    """Whether any of these keys is awaited."""
    each = pages.split_keys(keys).tolist()
    return any(not inbound.awaited.keys().isdisjoint(each) for inbound in state.inbound.values())


def destinations(state: State, keys: bytes) -> list[Pages]:
    """What `arrive` would give now, unless a key comes twice."""
    each = pages.split_keys(keys).tolist()
    found = [(one.pages, [one.awaited.get(key, -1) for key in each]) for one in state.inbound.values() if one.awaited]
    return [np.append(held, -1)[places] for held, places in found if max(places) >= 0]


def arrive(state: State, keys: bytes) -> tuple[State, list[Pages]]:
    """For each transfer that awaits some of the keys: a page for each key, or -1.

    They must be written before the next plan runs, and after the stores that `moves` has to give.
    """
    draft, each, targets = Draft(state), pages.split_keys(keys), []
    for name, inbound in state.inbound.items():
        awaited = dict(inbound.awaited)
        places = np.array([awaited.pop(key, -1) for key in each.tolist()], PAGE)
        if (come := places >= 0).any():
            targets.append(np.where(come, inbound.pages[places], -1))
            previous = np.maximum(places[come] - 1, 0)
            before = inbound.pages[previous]
            draft.pool = pages.remember(draft.pool, targets[-1][come], each[come].tobytes(), before)
            draft.inbound = {**draft.inbound, name: inbound._replace(awaited=awaited)}
    return draft.freeze(), targets


def release(state: State, names: Iterable[str]) -> State:
    """Ends these pins and transfers. What has arrived stays cached."""
    draft, names = Draft(state), list(names)
    draft.let_go(names)
    for name in names:
        _unpin(draft, name)
    return draft.freeze()


def moves(state: State, room: int) -> tuple[State, list[Store], tuple[Load, ...]]:
    """The host tier's copies. Stores must be launched before the latest plan is, and loads end in `arrive`.

    `room` is how many blocks could be stored with no wait. Only evictions go past it.
    """
    if state.host is None or not (room or state.pool.evicted or state.host.loads):
        return state, [], ()
    busy = {block for inbound in state.inbound.values() if inbound.awaited for block in inbound.blocks}
    after, stores = host.store(state.host, state.pool, room, busy)
    if after is state.host and not after.loads:
        return state, [], ()
    return replace(state, pool=state.pool._replace(evicted=()), host=after._replace(loads=())), stores, after.loads


def is_awaited(draft: Draft, job: Job, hits: int) -> bool:
    """Whether the job's own transfer is under way, or one that brings its next page."""
    own, key = draft.inbound.get(job.request.request_id), job.keys[(hits + 1) * KEY_BYTES : (hits + 2) * KEY_BYTES]
    return bool(own and own.awaited) or (job.borrows and any(key in each.awaited for each in draft.inbound.values()))


def fetch(draft: Draft, name: str, keys: bytes, hits: int) -> bool:
    """Begins to load a prefix, if the host adds a block or more to the `hits` of the device: less is soon computed."""
    assert draft.host is not None
    if len(keys) // KEY_BYTES < hits + draft.host.block_pages:
        return False
    following = keys[hits * KEY_BYTES : (hits + 1) * KEY_BYTES]
    if not (draft.limits.window or len(pages.lookup(draft.host.pool, following, np.zeros(0, PAGE)))):
        return False  # as for most prompts, and far quicker than what follows
    found, hosted = pages.find_each(draft.pool, keys), pages.find_each(draft.host.pool, keys)
    count = window.longest(draft.limits, (found >= 0) | (hosted >= 0))
    if count < hits + draft.host.block_pages:
        return False
    places = _needed(draft.limits, count)
    draft.let_go([name])
    if not _open(draft, name, pages.split_keys(keys)[places], found[places]):
        return False
    draft.host, blocks = host.load(draft.host, hosted[places][found[places] < 0])
    draft.inbound = {**draft.inbound, name: draft.inbound[name]._replace(blocks=tuple(blocks))}
    return True


def _needed(limits: Limits, count: int) -> Pages:
    """The places that a row reads of a prefix of that many pages."""
    return limits.kept(np.arange(count), limits.pages_behind(count * limits.block_size))


def _open(draft: Draft, name: str, keys: np.ndarray, found: Pages) -> bool:
    lacking, pool = (found < 0).nonzero()[0], pages.share(draft.pool, found[found >= 0])
    if len(lacking) > len(pool.free):
        return False
    draft.pool, fresh = pages.allocate(pool, len(lacking))
    awaited = dict(zip(keys[lacking].tolist(), lacking.tolist(), strict=True))
    draft.inbound = {**draft.inbound, name: Inbound(pages.updated(found, lacking, fresh), awaited)}
    return True


def _unpin(draft: Draft, name: str) -> None:
    if name in draft.pins:
        draft.pool = pages.release(draft.pool, draft.pins[name])
        draft.pins = {other: held for other, held in draft.pins.items() if other != name}
