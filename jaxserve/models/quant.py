"""Quantised weights: how a matrix is rounded, and how each type multiplies.

`quantize` gives the tensors that a checkpoint stores, and `make_weight` packs them for the device. A type's `project`
multiplies in XLA; its `matrix` hands the same arrays to the fused kernel, unless `unfused` says what that lacks.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jaxtyping import Array, Float, Float32, Int8, Int32, UInt32

from jaxserve.kernels.matrix import Matrix, join_groups, pack_int4, split_groups, unpack_int4
from jaxserve.models.layers import Quantized, project

FP8_KINDS = ("fp8", "fp8_static")  # whose activations are FP8 too
# The option has only some of these, and no `fp8_a16`: the others hold checkpoints that come quantised.
GROUP_SIZES = {"int4": 64} | {f"{kind}_g{size}": size for kind in ("int4", "int8", "fp8") for size in (16, 32, 64, 128)}

_FP8_MAX = 448.0
_FP8_ROWS = 16  # cuBLASLt multiplies FP8 only in multiples of this
_TINY = 1e-30  # stands in for the range of a row of zeros


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Fp8Weight:
    """E4M3 with a scale a row. Activations are rounded to E4M3 too, by `input_scale` or else a scale a token."""

    weight: Float[Array, "outputs inputs"]
    weight_scale: Float32[Array, "outputs 1"]
    input_scale: Float32[Array, ""] | None = None
    weights_only: bool = field(metadata={"static": True})

    def project(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        if self.weights_only:
            return _project_widened(x, self.weight, self.weight_scale)
        wide = x.astype(jnp.float32)
        scale = _row_scales(wide, _FP8_MAX) if self.input_scale is None else self.input_scale
        rounded = jnp.pad(_to_fp8(wide / scale), ((0, -len(x) % _FP8_ROWS), (0, 0)))
        # XLA gives cuBLASLt a product of two FP8 operands only if no vector of scales stands between them and the dot,
        # so the scales come after it. The unscaled sums overflow float16.
        sums = project(rounded, self.weight, jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32)
        return (sums[: len(x)] * scale * self.weight_scale.T).astype(x.dtype)

    @property
    def unfused(self) -> str | None:
        return "FP8 weights for 16-bit activations" if self.weights_only else None

    def matrix(self) -> Matrix:
        input_scale = None if self.input_scale is None else self.input_scale.reshape(1)
        return Matrix(self.weight, self.weight_scale, input_scale=input_scale)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Int8Weight:
    """Integers from -128 to 127, with a scale a row."""

    weight: Int8[Array, "outputs inputs"]
    weight_scale: Float32[Array, "outputs 1"]
    unfused: ClassVar[None] = None

    def project(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return _project_widened(x, self.weight, self.weight_scale)

    def matrix(self) -> Matrix:
        return Matrix(self.weight, self.weight_scale)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Int4Weight:
    """Integers from 0 to 15, with a scale and a zero point for each group of neighbouring inputs."""

    weight: UInt32[Array, "outputs inputs/8"]
    groups: UInt32[Array, "groups outputs"]  # see `join_groups`
    order: Int32[Array, " inputs"] | None = None  # the input that each column multiplies

    def project(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        # They wait for `x`. Else XLA widens every layer's matrices in one launch, which takes 7 GiB for an 8B model.
        x, weight, groups = lax.optimization_barrier((x, self.weight, self.groups))
        scale, zero = split_groups(lax.optimization_barrier(groups.T))
        return _project_groups(x, unpack_int4(weight), scale, zero, self.order)

    @property
    def unfused(self) -> str | None:
        size = self.matrix().group_size
        return f"groups of {size} inputs" if size < 32 else None

    def matrix(self) -> Matrix:
        return Matrix(self.weight, groups=self.groups, order=self.order)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class GroupedWeight:
    """Int8 or E4M3, with a scale for each group of neighbouring inputs. Integers have a zero point too."""

    weight: Array  # [outputs, inputs]
    weight_scale: Float32[Array, "outputs groups"]
    weight_zero_point: Int8[Array, "outputs groups"] | None = None
    order: Int32[Array, " inputs"] | None = None
    unfused: ClassVar[str] = "8-bit weights in groups or blocks"

    def project(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return _project_groups(x, self.weight, self.weight_scale, self.weight_zero_point, self.order)

    def matrix(self) -> Matrix:
        raise TypeError(f"the fused layers have no {self.unfused}")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitWeight:
    """Projections of one input that cannot be stacked, since each has its columns in an order of its own."""

    parts: tuple[Quantized, ...]
    unfused: ClassVar[str] = "activation orders that differ between the projections of one input"

    def project(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return jnp.concatenate([part.project(x) for part in self.parts], axis=1)

    def matrix(self) -> Matrix:
        raise TypeError(f"the fused layers have no {self.unfused}")


def _project_groups(
    x: Float[Array, "tokens inputs"],
    levels: Array,
    scale: Float32[Array, "outputs groups"],
    zero: Array | None,
    order: Int32[Array, " inputs"] | None,
) -> Float[Array, "tokens outputs"]:
    steps = levels.reshape(*scale.shape, -1).astype(jnp.float32)
    weight = (steps if zero is None else steps - zero[..., None]) * scale[..., None]
    x = x if order is None else x.at[:, order].get(mode="promise_in_bounds")
    return project(x, weight.reshape(levels.shape).astype(x.dtype), x.dtype)


def _project_widened(
    x: Float[Array, "tokens inputs"], weight: Array, scale: Float32[Array, "outputs 1"]
) -> Float[Array, "tokens outputs"]:
    """Both 16-bit types hold every 8-bit value exactly, so the only rounding is the result's."""
    return (project(x, weight.astype(x.dtype), jnp.float32) * scale.T).astype(x.dtype)


def has_fp8_arithmetic() -> bool:
    """True from Ada (8.9) on. A CPU emulates it, so that it gives the answers of those cards."""
    capability = getattr(jax.local_devices()[0], "compute_capability", None)
    return capability is None or float(capability) >= 8.9


def make_weight(quantization: str, tensors: Mapping[str, Any]) -> Quantized:
    if quantization.startswith("int4"):
        groups = join_groups(tensors["weight_scale"], tensors["weight_zero_point"])
        return Int4Weight(weight=pack_int4(tensors["weight"]), groups=groups.T, order=tensors.get("order"))
    if quantization in GROUP_SIZES:
        return GroupedWeight(**tensors)
    if quantization == "int8":
        return Int8Weight(**tensors)
    return Fp8Weight(**tensors, weights_only=quantization not in FP8_KINDS or not has_fp8_arithmetic())


def tensor_types(quantization: str, outputs: int, inputs: int) -> dict[str, ShapeDtypeStruct]:
    """The tensors that `quantize` makes of a matrix."""
    groups = (outputs, inputs // GROUP_SIZES.get(quantization, inputs))
    if quantization.startswith("int4"):
        return {
            "weight": ShapeDtypeStruct((outputs, inputs // 2), jnp.uint8),
            "weight_scale": ShapeDtypeStruct(groups, jnp.bfloat16),
            "weight_zero_point": ShapeDtypeStruct(groups, jnp.uint8),
        }
    dtype = jnp.int8 if quantization.startswith("int8") else jnp.float8_e4m3fn
    zero = {"weight_zero_point": ShapeDtypeStruct(groups, jnp.int8)} if quantization.startswith("int8_g") else {}
    return {
        "weight": ShapeDtypeStruct((outputs, inputs), dtype),
        "weight_scale": ShapeDtypeStruct(groups, jnp.float32),
    } | zero


def quantize(quantization: str, matrix: Float32[Any, "outputs inputs"]) -> dict[str, Any]:
    """Rounds to the nearest level, each row by itself. Takes and gives NumPy's arrays, or JAX's."""
    xp = matrix.__array_namespace__()
    if not quantization.startswith("int4"):
        rows, fp8 = matrix.reshape(-1, GROUP_SIZES.get(quantization, matrix.shape[1])), quantization.startswith("fp8")
        scale = _row_scales(rows, _FP8_MAX if fp8 else 127)
        levels = _to_fp8(rows / scale) if fp8 else xp.round(rows / scale).astype(xp.int8)
        fields = {"weight": levels, "weight_scale": scale}
        fields |= {"weight_zero_point": xp.zeros(len(rows), xp.int8)} if quantization.startswith("int8_g") else {}
        return {key: values.reshape(len(matrix), -1) for key, values in fields.items()}
    groups = matrix.reshape(len(matrix), -1, GROUP_SIZES[quantization])
    low, high = groups.min(axis=2, initial=0), groups.max(axis=2, initial=_TINY)
    scale = ((high - low) / 15).astype(jnp.bfloat16)
    step = scale.astype(xp.float32)  # the levels are chosen for the scale as it is stored
    zero = xp.round(-low / step)
    levels = (xp.round(groups / step[..., None]) + zero[..., None]).clip(0, 15).astype(xp.uint8).reshape(matrix.shape)
    packed = levels[:, 0::2] | levels[:, 1::2] << 4  # an even input in the low four bits
    return {"weight": packed, "weight_scale": scale, "weight_zero_point": zero.astype(xp.uint8)}


def _row_scales(x: Float32[Any, "rows columns"], largest: float) -> Float32[Any, "rows 1"]:
    return abs(x).max(axis=1, keepdims=True, initial=_TINY) / largest


def _to_fp8(x: Float32[Any, "rows columns"]) -> Float[Any, "rows columns"]:
    """E4M3 has no infinity: what is out of range would become NaN."""
    return x.clip(-_FP8_MAX, _FP8_MAX).astype(jnp.float8_e4m3fn)
