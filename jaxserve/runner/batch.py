"""Pads a plan to a bucket and packs it into one array, so that a step costs one copy to the device."""

import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxserve.runner.sharing import Sharing
from jaxserve.scheduler.plan import IN_FLIGHT, Plan

# Mosaic's operands must start on a 256-byte boundary, and XLA may hand it a slice of the packed array as it lies.
_ALIGNMENT = 64

# On a GPU, eight rows cost a matmul no more than one does.
_GPU_TOKENS = (8, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048)
_GPU_SAMPLES = (8, 32, 64, 128, 256)
# A CPU compiles slowly, and multiplies one row more slowly than two.
_CPU_TOKENS = (2, 8, 32, 64, 128, 256)
_CPU_SAMPLES = (2, 8, 32)


@dataclass(frozen=True, slots=True)
class Buckets:
    """The sizes that a program is compiled for, smallest first."""

    sizes: tuple[int, ...]

    @classmethod
    def up_to(cls, most: int, first: tuple[int, ...]) -> "Buckets":
        sizes = list(first)
        while sizes[-1] < most:
            sizes += [sizes[-1] * 3 // 2, sizes[-1] * 2]
        return cls((*(size for size in sizes if size < most), most))

    def fit(self, count: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, count)]


def token_buckets(most: int, *, gpu: bool) -> Buckets:
    return Buckets.up_to(most, _GPU_TOKENS if gpu else _CPU_TOKENS)


def sample_buckets(most: int, *, gpu: bool) -> Buckets:
    return Buckets.up_to(most, _GPU_SAMPLES if gpu else _CPU_SAMPLES)


class Fields(NamedTuple):
    """The parts of a packed step: views on the host, slices on the device. Padding is zeros unless it says so."""

    tokens: Any  # [tokens]; -1 - row stands for the last token that was sampled for that row
    rows: Any  # [seqs]
    kv_lengths: Any  # [seqs]
    shared_prefix: Any  # [seqs]
    query_starts: Any  # [seqs + 1], padded with the number of tokens
    sample_indices: Any  # [max_rows], where on the token axis each sampled sequence ends
    sample_rows: Any  # [max_rows], padded with max_rows, which scatters drop
    sample_positions: Any  # [max_rows], the position that the sampled token will have


@dataclass(frozen=True, slots=True)
class Layout:
    """Where the fields lie in the packed array of one token bucket."""

    tokens: int
    max_rows: int

    def _spans(self) -> list[slice]:
        seqs, spans, start = min(self.tokens, self.max_rows), [], 0
        for length in (self.tokens, seqs, seqs, seqs, seqs + 1, *[self.max_rows] * 3):
            spans.append(slice(start, start + length))
            start += length + -length % _ALIGNMENT
        return spans

    def unpack(self, packed: Any) -> Fields:
        return Fields(*(packed[span] for span in self._spans()))

    def idle(self) -> Int32[np.ndarray, " packed"]:
        """A step of padding alone, which changes nothing."""
        spans = Fields(*self._spans())
        packed = np.zeros(spans[-1].stop, np.int32)
        packed[spans.sample_rows] = self.max_rows
        return packed

    def pack(self, plan: Plan, sharing: Sharing) -> Int32[np.ndarray, " packed"]:
        packed = self.idle()
        fields, seqs, samples = self.unpack(packed), plan.num_seqs, plan.num_samples
        ends, lengths = np.cumsum(plan.counts), plan.starts + plan.counts
        fields.tokens[: plan.num_tokens] = plan.tokens
        in_flight = plan.tokens[ends - 1] == IN_FLIGHT
        fields.tokens[ends[in_flight] - 1] = -1 - plan.rows[in_flight]
        fields.rows[:seqs] = plan.rows
        fields.kv_lengths[:seqs] = lengths
        fields.query_starts[1:] = plan.num_tokens
        fields.query_starts[1 : seqs + 1] = ends
        fields.sample_indices[:samples] = ends[plan.samples] - 1
        fields.sample_rows[:samples] = plan.rows[plan.samples]
        fields.sample_positions[:samples] = lengths[plan.samples]

        # The leading rows have a token each, so they can change places without moving the others.
        singles = int(np.count_nonzero(ends == np.arange(1, seqs + 1)))
        order, fields.shared_prefix[:singles] = sharing.arrange(plan.rows[:singles])
        for field in (fields.tokens, fields.rows, fields.kv_lengths):
            field[:singles] = field[order]
        sampled = plan.samples[:singles]
        fields.sample_indices[: np.count_nonzero(sampled)] = order.argsort()[sampled]
        return packed
