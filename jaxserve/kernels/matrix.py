"""A projection's weights, of any type, as the fused kernels take them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, UInt8, UInt32


class Matrix(NamedTuple):
    """Arrays outside a kernel, and references inside. What a type lacks is None."""

    values: Any  # [outputs, inputs] of 16-bit floats, E4M3 or int8; or [outputs, inputs / 8] of uint32, for int4
    scale: Any = None  # float32[outputs, 1]
    groups: Any = None  # uint32[groups, outputs]: see `join_groups`
    input_scale: Any = None  # float32[1]. E4M3 weights with none round each token by its own largest input
    bias: Any = None  # [outputs]
    order: Any = None  # int32[inputs]: the input that each column multiplies
    low_rank: Any = None  # the adapters' `LowRank`, if there are any

    @property
    def packing(self) -> int:
        return 1 if self.groups is None else 8

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * self.packing

    @property
    def group_size(self) -> int:
        return self.inputs // self.groups.shape[0]

    @property
    def fp8(self) -> bool:
        return self.values.dtype == jnp.float8_e4m3fn

    def input_type(self, dtype: Any) -> jnp.dtype:
        return jnp.dtype(self.values.dtype if self.fp8 else dtype)


def pack_int4(pairs: UInt8[Any, "outputs inputs/2"]) -> UInt32[Any, "outputs inputs/8"]:
    """From two inputs a byte, to the order in which `wgmma`'s threads hold them. Takes NumPy's arrays, or JAX's.

    Of each 32 inputs, word c has 8i + 2c at bit 4i, and the one after it at bit 4i + 16.
    """
    runs = pairs.reshape(len(pairs), -1, 4, 4)
    words: Any = sum((runs[:, :, i].astype(np.uint32) * 0x1001 & 0x000F000F) << 4 * i for i in range(4))
    return words.reshape(len(pairs), -1)


def unpack_int4(words: UInt32[Array, "outputs inputs/8"]) -> UInt32[Array, "outputs inputs"]:
    shifts = 4 * lax.iota(jnp.uint32, 4)[:, None, None] + 16 * lax.iota(jnp.uint32, 2)
    return (words.reshape(len(words), -1, 1, 4, 1) >> shifts & 15).reshape(len(words), -1)


def join_groups(scale: Float[Any, "*shape"], zero: UInt8[Any, "*shape"]) -> UInt32[Any, "*shape"]:
    """A float32's leading 24 bits, which hold any 16-bit scale exactly, above a byte with the zero point."""
    return (scale.astype(np.float32).view(np.uint32) + 0x80) >> 8 << 8 | zero


def split_groups(words: UInt32[Array, "*shape"]) -> tuple[Float32[Array, "*shape"], UInt32[Array, "*shape"]]:
    return lax.bitcast_convert_type(words >> 8 << 8, jnp.float32), words & 15
