"""What a request needs beside its row and the router's blocks: a slot for its adapter, and pages for its media."""

import numpy as np

from jaxserve.config import EngineInfo
from jaxserve.request import Request
from jaxserve.scheduler import media, slots
from jaxserve.scheduler.plan import Encode
from jaxserve.scheduler.state import limits_of


class Holdings:
    """The router knows of neither, so a request may have to wait for them in its batch."""

    def __init__(self, info: EngineInfo) -> None:
        self._limits = limits_of(info)
        self._pool, self._slots = media.empty_pool(info.encoder_pages), slots.empty(info.max_loras)
        self._slot_of: dict[str, int] = {}  # of each request that has what it needs; -1 with no adapter

    def has(self, request: Request) -> bool:
        return request.request_id in self._slot_of or not (request.adapter or request.media)

    def take(self, request: Request, computed: int) -> bool:
        """All that it needs, or nothing."""
        slot: int | None = -1
        if request.adapter is not None:
            slot = slots.find(self._slots, np.array([*self._slot_of.values(), -1]) + 1, request.adapter)
        if slot is None or not media.has_room(self._pool, request, computed, (), self._limits):
            return False
        if request.adapter is not None:
            self._slots = slots.used(self._slots, slot, request.adapter)
        self._pool = media.hold(self._pool, request, 0, computed, self._limits)
        self._slot_of[request.request_id] = slot
        return True

    def slot(self, request: Request) -> int:
        return self._slot_of.get(request.request_id, -1)

    def media(self, request: Request) -> tuple[Encode, ...]:
        held = self._pool.held.get(request.request_id)
        return held.media if held else ()

    def reach(self, request: Request, computed: int) -> list[Encode]:
        """Those to encode for a step that computes up to there. The images behind it give their pages back."""
        if (held := self._pool.held.get(request.request_id)) is None:
            return []
        reached = [each for each in held.media if (each.medium.start or 0) < computed]
        if len(reached) > held.encoded:
            others = {**self._pool.held, request.request_id: held._replace(encoded=len(reached))}
            self._pool = self._pool._replace(held=others)
        if passed := sum(one.start is not None and one.start + one.length <= computed for one, _ in reached):
            self._pool = media.release(self._pool, request.request_id, passed)
        return reached[held.encoded :]

    def release(self, request: Request) -> None:
        self._slot_of.pop(request.request_id, None)
        if request.request_id in self._pool.held:
            self._pool = media.release(self._pool, request.request_id)
