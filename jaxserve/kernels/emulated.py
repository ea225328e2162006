"""The modules of PTX in plain Pallas, for the interpreter, which cannot run inline code. Copies finish at once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jaxserve.kernels.layouts import TILED, Boxes, Ref, padded
from jaxserve.kernels.matrix import split_groups, unpack_int4


def _take(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _put(ref: Ref, shape: tuple[int, ...], index: Array, store: Callable[[Array, Ref], None]) -> None:
    @pl.loop(0, len(index))
    def _(i: Array) -> None:
        inside = (index[i] >= 0) & (index[i] < np.prod(shape))
        pl.when(inside)(lambda: store(i, ref.at[jnp.unravel_index(index[i], shape)]))


def load_entries(ref: Ref, index: Int[Array, " *n"], layout: object) -> Shaped[Array, " *n"]:
    entries = _take(ref[...].ravel(), index)
    return entries.astype(jnp.float32) if ref.dtype.itemsize == 2 else entries


def store_entries(ref: Ref, index: Int[Array, " n"], values: Shaped[Array, " n"], layout: object) -> None:
    _put(ref, ref.shape, index, lambda i, entry: entry.set(values[i]))


def load_rows(ref: Ref, index: Int[Array, " n"], column: ArrayLike, columns: int) -> Shaped[Array, "n columns"]:
    rows = _take(ref[...].reshape(-1, ref.shape[-1]), index)
    return lax.dynamic_slice_in_dim(jnp.pad(rows, ((0, 0), (0, columns))), column, columns, axis=1)


def store_rows(ref: Ref, index: Int[Array, " n"], column: ArrayLike, values: Shaped[Array, "n columns"]) -> None:
    dim = ref.shape[-1]

    def store(i: Array, row: Ref) -> None:
        if values.shape[1] >= dim:
            row[...] = values[i, :dim]
            return
        last = padded(dim) - 64  # a part of a row is 64 columns, and only the last can overhang
        pl.when(jnp.less(column, last))(lambda: row.at[pl.ds(jnp.int32(column), 64)].set(values[i]))
        pl.when(jnp.equal(column, last))(lambda: row.at[last:].set(values[i, : dim - last]))

    _put(ref, ref.shape[:-1], index, store)


def copy_rows(ref: Ref, index: Int[Array, " n"], tile: Ref, *, once: bool = False) -> None:
    tile[...] = load_rows(ref, index, 0, tile.shape[1])


def widen(raw: Ref, tile: Ref, *, hopper: bool) -> None:
    tile[...] = raw[...][:, : tile.shape[1]].astype(tile.dtype)


def _dealt(raw: Ref, columns: int) -> Float[Array, "warps 16 columns"]:
    return raw[...][:, :columns].astype(jnp.float32).reshape(4, 4, 4, -1).swapaxes(0, 1).reshape(4, 16, -1)


def dealt_scores(q: Ref, raw: Ref) -> Float[Array, "64 16"]:
    return (q[...][:16].astype(jnp.float32) @ _dealt(raw, q.shape[1]).mT).reshape(64, 16)


def dealt_accumulate(acc: Float[Array, "64 dim"], weights: Float[Array, "64 16"], raw: Ref) -> Float[Array, "64 dim"]:
    return acc + (weights.astype(jnp.float32).reshape(4, 16, 16) @ _dealt(raw, acc.shape[1])).reshape(acc.shape)


def store_dealt(acc: Float[Array, "64 dim"], tile: Ref) -> None:
    tile[...] = acc.astype(tile.dtype)


def narrow(x: Float[Array, "m n"], dtype: Any) -> Float[Array, "m n"]:
    largest = float(jnp.finfo(dtype).max)
    return (x.clip(-largest, largest) if dtype.itemsize == 1 else x).astype(dtype)


def any_positive(x: Float[Array, "m n"]) -> Bool[Array, ""]:
    return (x > 0).any()


def publish_tiles() -> None:
    plgpu.commit_smem()


def barriers(count: int) -> plgpu.Barrier:
    return plgpu.Barrier(num_barriers=count)


def arrive(barrier: Ref) -> None:
    plgpu.barrier_arrive(barrier)


def wait(barrier: Ref, phase: ArrayLike) -> None:
    plgpu.barrier_wait(barrier)


def copy_pieces(cache: Ref, index: Int[Array, " n"], tile: Ref, barrier: Ref) -> None:
    copy_rows(cache, index, tile)
    publish_tiles()
    arrive(barrier)


def copy_boxes(ref: Ref, boxes: Boxes, at: Sequence[ArrayLike], tiles: Ref, barrier: Ref, *, mode: str) -> None:
    number, *places = jnp.indices((tiles.shape[0], *boxes.box))
    places[-1] += number * boxes.box[-1]
    places = [place + first for place, first in zip(places, at, strict=True)]
    inside = jnp.stack([place < size for place, size in zip(places, boxes.shape, strict=True)]).all(axis=0)
    index = sum(place * stride for place, stride in zip(places, boxes.strides, strict=True))
    tiles[...] = _take(ref[...].ravel(), jnp.where(inside, index, -1)).reshape(tiles.shape)
    publish_tiles()


def widen_levels(tile: Ref, first: int, groups: Ref, dtype: Any, later: Ref = None) -> Float[Array, "64 64"]:
    if groups is None:
        return tile[...][:, first : first + 64].astype(dtype)
    levels = unpack_int4(tile[...][:, first // 8 : first // 8 + 8]).astype(dtype)
    scale, zero = split_groups(jnp.stack([groups[...], (groups if later is None else later)[...]], 1).repeat(32, 1))
    return (levels - zero.astype(dtype)) * scale.astype(dtype)


def multiply(acc: Ref, left: Float[Array, "m k"], right: Ref) -> None:
    """The interpreter's `wgmma` takes nothing from registers."""

    def run(tile: Ref) -> None:
        tile[...] = left
        publish_tiles()
        plgpu.wgmma(acc, tile, right)
        plgpu.wgmma_wait(0)

    pl.run_scoped(run, plgpu.SMEM(left.shape, left.dtype, transforms=TILED), collective_axes="warpgroup")


def swiglu(x: Float[Array, "64 n"]) -> Float[Array, "64 n"]:
    row = jnp.arange(len(x))
    return jax.nn.silu(x[row & ~8]) * x[row | 8]


def store_transposed(
    ref: Ref, width: int, row: ArrayLike, column: ArrayLike, x: Float[Array, "64 n"], *, gated: bool
) -> None:
    values = (x.reshape(4, 2, 8, -1)[:, 0].reshape(32, -1) if gated else x).T.astype(ref.dtype)
    rows, columns = jnp.indices(values.shape)
    ref[...] = ref[...].reshape(-1, width).at[rows + row, columns + column].set(values, mode="drop").reshape(ref.shape)


def _nothing(*args: object) -> None:
    """The interpreter runs a warpgroup as one thread."""


commit_copies = wait_copies = sync_warpgroup = _nothing
