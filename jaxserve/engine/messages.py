"""What a step loop and its clients say to each other."""

from typing import Self

import msgspec
import numpy as np

from jaxserve.config import EngineStats
from jaxserve.engine.link import Message
from jaxserve.request import Event, Media, Request

MAX_QUEUED_BYTES = 4 << 30  # of the arrays of requests that have not begun


def array_bytes(request: Request) -> int:
    return sum(len(item.data) for item in request.media) + len(request.params.draft_logits or b"")


def too_many_bytes() -> str:
    return f"the queue is full: its requests' images, audio and other arrays may take {MAX_QUEUED_BYTES >> 20} MiB"


class QueuedBytes:
    """The sizes of the arrays that wait, by their requests. One request may have any size."""

    def __init__(self) -> None:
        self._sizes: dict[str | int, int] = {}
        self._total = 0

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def reserve(self, key: str | int, size: int) -> bool:
        """False if there is no room."""
        if size:
            if self._sizes and self._total + size > MAX_QUEUED_BYTES:
                return False
            self._sizes[key] = size
            self._total += size
        return True

    def release(self, key: str | int) -> None:
        self._total -= self._sizes.pop(key, 0)


class Tensor(msgspec.Struct, array_like=True):
    data: memoryview  # into the message as it was received, so that no step waits for a copy
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        return cls(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, array.dtype.name, array.shape)

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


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


class Order(Message):
    """Gets an `Answer`."""

    ticket: int


class Load(Order):
    name: str
    path: str
    replace: bool


class LoadTensors(Order):
    name: str
    weights: Tensor
    config: Tensor


class Unload(Order):
    name: str


class Encode(Order):
    media: tuple[Media, ...]


class Answer(Message):
    ticket: int
    value: Tensor | None = None
    error: str | None = None  # the name of a class in `jaxserve.errors`
    reason: str = ""


class AdapterNames(Message):
    """All of them, with their paths. A client has the newest before any later `Answer` or `Stats`."""

    paths: dict[str, str | None]


class Stepped(Message):
    events: list[Event]


class Scheduled(Message):
    """These requests got a row, not always for the first time."""

    request_ids: list[str]
    when: float  # by `time.monotonic`, which all processes share


class Refused(Message):
    """The queue had no room for this request, or its adapter has gone."""

    request_id: str
    reason: str
    error: str = "OverloadedError"


class Stats(Message):
    stats: EngineStats


class Failed(Message):
    """The sender's last message."""

    reason: str


type ToLoop = Submit | Abort | AbortChoice | AskStats | Cancel | Load | LoadTensors | Unload | Encode
type FromLoop = Stepped | Scheduled | Refused | Stats | Failed | Cancel | Answer | AdapterNames
