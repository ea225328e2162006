"""Decode over an FP8 cache, for an item of at most 16 rows of queries: the keys are dealt out among the four warps.

Each warp has all the queries, widens its own keys in registers, and keeps its own softmax until the item ends. That
takes a quarter of the arithmetic of a full tile, which could not keep up with memory.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from jaxserve.kernels.layouts import MATRIX, PIECE, ROW_INDEX, ROWS, Ref, arange, per_row
from jaxserve.kernels.tile import Softmax, Tile, divide


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dealt(Tile):
    """Row 16w + i is query i in warp w."""

    def _row(self, layout: Any) -> Int[Array, " rows"]:
        return arange(self.rows, layout) & (PIECE - 1)

    def _key_of(self, shape: tuple[int, ...]) -> Int[Array, "rows columns"]:
        row, column = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX) for axis in (0, 1))
        return divide(column, 4) * PIECE + divide(row, PIECE) * 4 + (column & 3)

    def joined(
        self, fp8_ops: Any, acc: Float32[Array, "64 dim"], softmax: Softmax, via: Ref, logs: Ref
    ) -> tuple[Float[Array, "16 dim"], Float32[Array, " 16"]]:
        """The rows, and the log2 of each one's sum of weights."""
        self.ops.sync_warpgroup()
        fp8_ops.store_dealt(self.divided(acc, softmax), via)
        logs[...] = softmax.log
        self.ops.sync_warpgroup()
        rows, sizes = plgpu.load(via, layout=ROWS), plgpu.load(logs, layout=ROW_INDEX, optimized=False)
        warps = [slice(first, first + PIECE) for first in range(0, self.rows, PIECE)]
        top = functools.reduce(jnp.maximum, (sizes[warp] for warp in warps))
        weights = [jnp.exp2(sizes[warp] - top) for warp in warps]
        total = functools.reduce(operator.add, weights)
        shares = (per_row(weight / total, via.shape[1], ROWS) for weight in weights)
        parts = (rows[warp].astype(jnp.float32) * share for warp, share in zip(warps, shares, strict=True))
        return functools.reduce(operator.add, parts).astype(via.dtype), top + jnp.log2(total)
