"""Chooses a replica by prefix and load. It needs no Ray, tokenizer or clock."""

import hashlib
import itertools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_FIRST_STRIDE = 64  # bytes: about a page of tokens
_BYTES_FOR_A_CALL = 128  # of cached prompt, that outweigh one open call
_SLACK = 4  # open calls: a prefix outweighs no more than this, or a quarter of the lightest load
_REMEMBERED = 1 << 16  # marks for each replica: some 1,500 different prompts of 1,000 tokens


class Mark(NamedTuple):
    """It stands for the first `length` bytes of a prompt."""

    length: int
    digest: bytes


def marks_of(prompt: bytes, scope: bytes = b"") -> list[Mark]:
    """Prompts of different `scope`, as of two adapters or salts, share none. Strides grow, so 64 MiB has 200."""
    hashed = hashlib.blake2b(hashlib.blake2b(scope).digest(), digest_size=8)
    marks, start = [], 0
    while (end := start + max(_FIRST_STRIDE, start // 16)) <= len(prompt):
        hashed.update(prompt[start:end])
        marks.append(Mark(start := end, hashed.digest()))
    return marks


class Sent:
    """The prefixes that a replica was last sent. This is a guess at its cache, and a wrong one costs only time."""

    def __init__(self, capacity: int = _REMEMBERED) -> None:
        self._digests: OrderedDict[bytes, None] = OrderedDict()
        self._capacity = capacity

    def add(self, marks: Sequence[Mark]) -> None:
        for mark in reversed(marks):  # tails are forgotten before heads, as in the cache
            self._digests[mark.digest] = None
            self._digests.move_to_end(mark.digest)
        while len(self._digests) > self._capacity:
            self._digests.popitem(last=False)

    def held(self, marks: Sequence[Mark]) -> int:
        """How many bytes of this prompt it has seen."""
        return max((mark.length for mark in itertools.takewhile(lambda m: m.digest in self._digests, marks)), default=0)


def rank[R](loads: Mapping[R, int], held: Mapping[R, int]) -> list[R]:
    """The replicas, best first, from their open calls and the prompt's bytes that they hold. Ties keep their order."""
    longest, slack = max(held.values(), default=0), max(_SLACK, min(loads.values(), default=0) / 4)
    return sorted(loads, key=lambda one: loads[one] + min((longest - held[one]) / _BYTES_FOR_A_CALL, slack))
