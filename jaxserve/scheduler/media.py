"""The second pool of pages, for an encoder's outputs, and the choice of what a step encodes.

A request gets the pages of all its media when it is admitted, so a running one never waits for any. They belong to the
request, not to a row. Each medium is encoded in the step whose chunk first reaches it.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.request import Media, Request
from jaxserve.scheduler.pages import KEY_BYTES, PAGE, Pages, frozen
from jaxserve.scheduler.plan import Encode

if TYPE_CHECKING:
    from jaxserve.scheduler.state import Limits


class Held(NamedTuple):
    row: int  # the request's first
    media: tuple[Encode, ...]  # those that it has not passed
    encoded: int  # how many of them plans have encoded


class MediaPool(NamedTuple):
    free: Pages
    held: Mapping[str, Held]  # by request id


def empty_pool(size: int) -> MediaPool:
    return MediaPool(frozen(np.arange(size, dtype=PAGE)), {})


def check(request: Request, limits: "Limits") -> None:
    """Raises if the request's media are out of place, or could never be held together."""
    end = 0
    for medium in request.media:
        checks.integer("a medium's length", medium.length, 1)
        if len(medium.digest) != KEY_BYTES:
            checks.refuse("a medium's digest", f"{KEY_BYTES} bytes", medium.digest)
        if medium.start is None:
            if len(request.media) > 1:
                raise InvalidInputError("an input that the decoder attends across to must be a request's only medium")
        elif medium.start < end or (end := medium.start + medium.length) > len(request.prompt_token_ids):
            raise InvalidInputError("media must lie inside the prompt, in its order, and must not overlap")
    if (needed := _count_pages(request.media, limits)) > limits.num_encoder_pages:
        sizes = needed * limits.block_size, limits.num_encoder_pages * limits.block_size
        raise InvalidInputError("the request's media take {} tokens, but the encoder's pages hold {}".format(*sizes))


def marks(media: Sequence[Media], block_size: int, first: int = 0) -> dict[int, bytes]:
    """What the keys of pages hash beside their tokens, counted from page `first`. Later keys inherit it."""
    by_page: dict[int, bytes] = {}
    for medium in media:
        if medium.start is not None:
            page = medium.start // block_size - first
            by_page[page] = by_page.get(page, b"") + medium.digest + struct.pack("<qq", medium.start, medium.length)
    return by_page


def has_room(pool: MediaPool, request: Request, cached: int, planned: Sequence[Encode], limits: "Limits") -> bool:
    """Whether a request with `cached` tokens can have its pages, and compute a token beside the `planned` encodes."""
    media = _ahead(request, cached)
    at_once = sum(medium.length for medium in media if _due(medium, request) <= cached)
    fits = not (planned and at_once) or at_once <= _budget_left(planned, limits)
    return fits and _count_pages(media, limits) <= len(pool.free)


def hold(pool: MediaPool, request: Request, row: int, cached: int, limits: "Limits") -> MediaPool:
    free, media = pool.free, []
    for medium in _ahead(request, cached):
        pages, free = np.split(free, [limits.pages_for(medium.length)])
        media.append(Encode(medium, frozen(pages.copy())))
    return MediaPool(free, {**pool.held, request.request_id: Held(row, tuple(media), 0)}) if media else pool


def encode(
    pool: MediaPool, request: Request, start: int, stop: int, planned: list[Encode], limits: "Limits"
) -> tuple[MediaPool, int]:
    """Adds to `planned` what a chunk needs, as far as the budget goes, and gives where the chunk must stop.

    The step's first encode always fits, and so does all that the next token of its request needs.
    """
    held, is_first = pool.held[request.request_id], not planned
    count, left = held.encoded, _budget_left(planned, limits)
    for each in held.media[count:]:
        if (due := max(_due(each.medium, request), start)) >= stop:
            break
        if planned and each.medium.length > left and not (is_first and due == start):
            stop = due
            break
        planned.append(each)
        count, left = count + 1, left - each.medium.length
    return MediaPool(pool.free, {**pool.held, request.request_id: held._replace(encoded=count)}), stop


def release(pool: MediaPool, request_id: str, count: int | None = None) -> MediaPool:
    """Frees the pages of a request's first media, or of all. Plans run in order, so the next one may write to them."""
    others = dict(pool.held)
    row, media, encoded = others.pop(request_id)
    if count is not None and count < len(media):
        others[request_id] = Held(row, media[count:], encoded - count)
    return MediaPool(frozen(np.concatenate([*(each.pages for each in media[:count]), pool.free])), others)


def release_passed(
    pool: MediaPool, computed: Int64[np.ndarray, " rows"], groups: Mapping[str, tuple[int, ...]]
) -> MediaPool:
    """Frees each medium that all the rows of its request have computed."""
    for request_id, (row, media, _) in pool.held.items():
        if media[0].medium.start is not None:
            position = min(map(computed.item, groups.get(request_id, (row,))))
            if count := sum(_is_behind(each.medium, position) for each in media):
                pool = release(pool, request_id, count)
    return pool


def _ahead(request: Request, position: int) -> list[Media]:
    return [medium for medium in request.media if not _is_behind(medium, position)]


def _is_behind(medium: Media, position: int) -> bool:
    return medium.start is not None and medium.start + medium.length <= position


def _due(medium: Media, request: Request) -> int:
    """The first position that cannot be computed without it.

    A prompt's last token may be planned as a decoding row's, or for each choice of a group, and neither waits.
    """
    return min(medium.start or 0, len(request.prompt_token_ids) - 2)


def _budget_left(planned: Sequence[Encode], limits: "Limits") -> int:
    return limits.max_num_encoder_tokens - sum(each.medium.length for each in planned)


def _count_pages(media: Sequence[Media], limits: "Limits") -> int:
    return sum(limits.pages_for(medium.length) for medium in media)
