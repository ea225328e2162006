"""How tiles lie in registers and in shared memory.

Beware: Mosaic takes `jnp.where(array, scalar, ...)` of integers to be unsigned, which the interpreter does not.
"""

from typing import Any, NamedTuple

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

type Ref = Any  # Pallas has no one type for references and views of them

PIECE = 16  # the rows that a warpgroup moves at once
LINE = 128  # bytes: of a cache line, and of a row of a swizzled tile


def swizzled(dtype: Any) -> tuple[Any, Any]:
    return plgpu.TilingTransform((8, LINE // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(LINE)  # type: ignore[abstract]


TILED = swizzled(jnp.bfloat16)

# For matmuls: `wgmma` and `mma` lay their results out alike.
MATRIX = plgpu.Layout.WGMMA
MATRIX_ROW, MATRIX_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
# For moving rows: thread t has row t // 8 of each piece, and in it 8 adjacent columns of each 64.
ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((PIECE, 64), (4, 64), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
ROW_INDEX = ROWS.reduce(1)


class Boxes(NamedTuple):
    """A strided view of an array, and the shape of the boxes that are copied from it. Outside it are zeros."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


def arange(count: int, layout: Any) -> Int[Array, " count"]:
    return plgpu.broadcasted_iota(jnp.int32, (count,), 0, layout=layout)


def full(shape: tuple[int, ...], value: float, layout: Any, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def per_row(x: Shaped[Array, " rows"], columns: int, layout: Any = MATRIX) -> Shaped[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (len(x), columns), [0]), layout)


def per_column(x: Shaped[Array, " columns"], rows: int) -> Shaped[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (rows, len(x)), [1]), MATRIX)


def padded(size: int, multiple: int = 64) -> int:
    return -(-size // multiple) * multiple
