"""What a recording has in place of tokens, keys and ids.

The scheduler asks two things of tokens: whether two pages have the same key, and whether a token ends its request. So
keys are numbered in the order in which they are met, and a text's stand-in is all zeros but for the last token of each
full page, which is that page's number. An end token is `END`. Nothing here is a function of a token, so nothing can
be searched for by trying tokens, and a key depends on all the text before it, so its frequency says nothing of them.
"""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from jaxserve import scheduler
from jaxserve.replay.schema import Ints, packed, unpacked
from jaxserve.scheduler.pages import KEY_BYTES, split_keys
from jaxserve.scheduler.state import TOKEN

FAILED, END = -1, 1


class Numbers[T: Hashable](dict[T, int]):
    """Gives each value that it has not met the next number."""

    def __missing__(self, value: T) -> int:
        number = self[value] = len(self)
        return number

    def each(self, values: Iterable[T]) -> list[int]:
        return list(map(self.__getitem__, values))


class PageNumbers(Numbers[bytes]):
    def __init__(self) -> None:
        super().__init__({bytes(KEY_BYTES): 0, b"": END})  # no page has either

    def of(self, keys: bytes) -> Ints:
        return packed(self.each(split_keys(keys).tolist()))


class Limits(scheduler.Limits):
    """Those of a replay, in which a page's key is its number."""

    def chain(self, key: bytes, tokens: bytes, marks: Mapping[int, bytes] | None) -> bytes:
        return keys(np.frombuffer(tokens, TOKEN)[self.block_size - 1 :: self.block_size].tobytes())


def keys(numbers: Ints) -> bytes:
    halves = np.zeros((len(numbers) // 4, KEY_BYTES // 8), "<u8")
    halves[:, 0] = 2 * unpacked(numbers)  # a tag ignores the lowest bit
    return halves.tobytes()


def text(length: int, pages: Ints, block_size: int) -> np.ndarray:
    tokens = np.zeros(length, TOKEN)
    if pages:
        tokens[block_size - 1 :: block_size] = unpacked(pages)
    return tokens
