"""A token's work between two matmuls, done by one warpgroup.

Arrays of tokens come cut into rows of `CUT` columns, or of half a head. Each function calls `wait` before it reads the
result of the matmul before it, and has started its other loads by then.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, Int

from jaxserve.kernels.layouts import PIECE, ROW_INDEX, ROWS, Ref, arange, full, padded, per_row
from jaxserve.kernels.tile import divide

CUT = 64
GATED_ROWS = 2 * PIECE  # in a task of `gate`
_NOWHERE = -(2**29)  # a row that is still negative when it is doubled or moved

type Wait = Callable[[], None]


class Input(NamedTuple):
    """Where a matmul's input goes."""

    x: Ref
    scale: Ref = None  # [tokens], if x is FP8
    static_scale: Ref = None  # [1], or None for a scale from each token's largest value
    unrounded: Ref = None  # the same in 16 bits, if x is FP8 and adapters read it

    @property
    def for_adapters(self) -> "Input":
        return Input(self.x if self.unrounded is None else self.unrounded)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Split:
    shares: int
    rows: int  # of a token


class Sums(NamedTuple):
    """A matmul's result, and what is still to be done to it."""

    values: Ref  # [shares, tokens, outputs], cut
    split: Split
    x_scale: Ref = None  # [tokens]
    scale: Ref = None  # [outputs], cut
    bias: Ref = None  # [outputs], cut
    adapted: Ref = None  # [tokens, outputs], cut: what adapters add

    def load(self, ops: Any, token: Array, row: Int[Array, " n"]) -> Float32[Array, "n columns"]:
        (rows, columns), first = self.values.shape, row + token * self.split.rows

        def load(ref: Ref, index: Array) -> Array:
            return ops.load_rows(ref, index, 0, padded(columns))

        shares = [load(self.values, first + at) for at in range(0, rows, rows // self.split.shares)]
        total = functools.reduce(operator.add, (share.astype(jnp.float32) for share in shares))
        if self.scale is not None:
            total *= load(self.scale, row) * self.x_scale[token]
        if self.adapted is not None:
            total += load(self.adapted, first).astype(jnp.float32)
        return total if self.bias is None else total + load(self.bias, row).astype(jnp.float32)


def _rows(count: int, first: ArrayLike = 0, size: int | None = None) -> Int[Array, " n"]:
    row = arange(size or padded(count, PIECE), ROW_INDEX) + first
    return jnp.where(row < count, row, _NOWHERE)


def _fold(op: Callable[[Array, Array], Array], x: Float32[Array, "n CUT"]) -> Float32[Array, "PIECE CUT"]:
    """The part of a reduction that needs no exchange between threads."""
    return functools.reduce(op, (x[i : i + PIECE] for i in range(0, len(x), PIECE)))


def _give(ops: Any, token: Array, index: Int[Array, " n"], x: Float32[Array, "n CUT"], to: Input) -> None:
    if to.unrounded is not None:
        ops.store_rows(to.unrounded, index, 0, ops.narrow(x, to.unrounded.dtype))
    if to.scale is not None:
        if to.static_scale is None:
            largest = _fold(jnp.maximum, jnp.abs(x)).max(axis=1).max()
            scale = jnp.maximum(largest, 1e-30) / float(jnp.finfo(to.x.dtype).max)
        else:
            scale = to.static_scale[0]
        to.scale[token] = scale
        x *= 1 / scale
    ops.store_rows(to.x, index, 0, ops.narrow(x, to.x.dtype))


def quantize(ops: Any, token: Array, wait: Wait, *, x: Ref, to: Input) -> None:
    rows = x.shape[0] // to.scale.shape[0]
    index = _rows(rows) + token * rows
    wait()
    _give(ops, token, index, ops.load_rows(x, index, 0, CUT).astype(jnp.float32), to)


def keep_own(ops: Any, piece: Array, wait: Wait, *, sums: Sums, slots: Ref, run: int, to: Ref) -> None:
    """For a `PIECE` of rows: keeps the run of each token's adapter. The rest may never have been computed."""
    row = _rows(to.shape[0], piece * PIECE, PIECE)
    token = lax.div(jnp.maximum(row, 0), sums.split.rows)
    first = (row - token * sums.split.rows) * CUT - ops.load_entries(slots, token, ROW_INDEX) * int(run)
    column = per_row(first, CUT, ROWS) + plgpu.broadcasted_iota(jnp.int32, (PIECE, CUT), 1, layout=ROWS)
    wait()
    own = jnp.where((column >= 0) & (column < int(run)), sums.load(ops, jnp.int32(0), row), 0.0)
    ops.store_rows(to, row, 0, ops.narrow(own, to.dtype))


def reorder(ops: Any, token: Array, wait: Wait, *, x: Ref, order: Ref, to: Ref) -> None:
    """`x[order]`, for weights that have their columns in that order."""
    rows = order.shape[0]
    parts = [_rows(rows, first, min(4 * PIECE, padded(rows - first, PIECE))) for first in range(0, rows, 4 * PIECE)]
    for number, row in enumerate(parts):
        inputs = ops.load_rows(order, row, 0, CUT) + token * (rows * CUT)
        if number == 0:
            wait()
        ops.store_rows(to, row + token * rows, 0, ops.load_entries(x, inputs, ROWS).astype(to.dtype))


def gate(ops: Any, task: Array, wait: Wait, *, sums: Sums, to: Input) -> None:
    """SwiGLU, for a part of a token. So a scale for FP8 must be static."""
    rows = sums.split.rows // 2
    each = -(-rows // GATED_ROWS)
    token = divide(task, each)
    row = _rows(rows, (task - token * each) * GATED_ROWS, GATED_ROWS)
    wait()
    gates, ups = sums.load(ops, token, row), sums.load(ops, token, row + rows)
    _give(ops, token, row + token * rows, jax.nn.silu(gates) * ups, to)


def add(ops: Any, token: Array, wait: Wait, *, residual: Ref, sums: Sums, total: Ref) -> Float[Array, "n CUT"]:
    """Stores `residual + sums` in `total`, and gives it."""
    row = _rows(sums.split.rows)
    index = row + token * sums.split.rows
    x = ops.load_rows(residual, index, 0, CUT)
    wait()
    x = (sums.load(ops, token, row) + x.astype(jnp.float32)).astype(x.dtype)
    ops.store_rows(total, index, 0, x)
    return x


def add_and_norm(
    ops: Any,
    token: Array,
    wait: Wait,
    *,
    residual: Ref,
    sums: Sums | None,
    total: Ref,
    gain: Ref,
    eps: float,
    to: Input,
) -> None:
    rows = gain.shape[0]
    index, gains = _rows(rows) + token * rows, ops.load_rows(gain, _rows(rows), 0, CUT)
    if sums is None:
        x = ops.load_rows(residual, index, 0, CUT).astype(jnp.float32)
    else:
        x = add(ops, token, wait, residual=residual, sums=sums, total=total).astype(jnp.float32)
    scale = lax.rsqrt(_fold(jnp.add, x * x).sum(axis=1).sum() / (rows * CUT) + eps)
    _give(ops, token, index, x * scale * gains.astype(jnp.float32), to)


def rotate_and_write(
    ops: Any,
    token: Array,
    wait: Wait,
    *,
    sums: Sums,
    rotation: tuple[Ref, Ref],
    slots: Ref,
    q: Ref,
    caches: tuple[Ref, Ref],
    scales: tuple[Ref, Ref],
    gains: tuple[Ref, Ref] | None,
    eps: float,
) -> None:
    """Splits the sums into heads, norms and turns queries and keys, and stores them all. A row is half of a head."""
    heads, count, columns = q.shape[0] // (2 * slots.shape[0]), sums.split.rows // 2, padded(q.shape[1])
    head, kv_heads, slot = _rows(count), (count - heads) // 2, slots[token]
    # Values are not turned. The second half of the sines has no sign.
    turned = head < heads + kv_heads
    cos, sin = (ops.load_rows(table, jnp.where(turned, 2 * token + 1, -1), 0, columns) for table in rotation)
    factor, places = full(head.shape, 1, ROW_INDEX), [(q, jnp.where(head < heads, head + token * heads, -1))]
    stored = (slot >= 0) & (slot < caches[0].shape[0] // (2 * kv_heads))
    for first, cache, scale in zip((heads, heads + kv_heads), caches, scales, strict=True):
        its = (head >= first) & (head < first + jnp.where(stored, kv_heads, 0))
        places.append((cache, jnp.where(its, head + (slot * kv_heads - first), -1)))
        factor = factor if scale is None else jnp.where(its, 1 / scale[0], factor)
    wait()
    low, high = (sums.load(ops, token, 2 * head + half) for half in (0, 1))
    if gains is not None:
        scale = lax.rsqrt((low * low + high * high).sum(axis=1) / (2 * q.shape[1]) + eps)
        normed = head < heads, (head >= heads) & turned

        def gained(x: Array, half: int) -> Array:
            rows = (jnp.where(its, full(head.shape, half, ROW_INDEX, jnp.int32), -1) for its in normed)
            q_gain, k_gain = (ops.load_rows(*at, 0, columns) for at in zip(gains, rows, strict=True))
            gain = (q_gain + k_gain).astype(jnp.float32) * per_row(scale, columns, ROWS)
            return x * (gain + per_row(jnp.where(turned, 0.0, 1.0), columns, ROWS))

        low, high = gained(low, 0), gained(high, 1)
    cos += per_row(jnp.where(turned, 0.0, 1.0), columns, ROWS)
    for half, x in enumerate((low * cos - high * sin, high * cos + low * sin)):
        x = x if scales[0] is None else x * per_row(factor, columns, ROWS)
        rounded = {dtype: ops.narrow(x, dtype) for dtype in (q.dtype, caches[0].dtype)}
        for ref, index in places:
            ops.store_rows(ref, 2 * index + half, 0, rounded[ref.dtype])
