"""The layers that architectures share. Each computes in float32 and rounds once."""

from typing import Protocol, runtime_checkable

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels import low_rank
from jaxserve.kernels.matrix import Matrix


def project(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    if len(x) == 1 and jnp.dtype(dtype) != weight.dtype:
        # For one row, XLA would first widen the whole matrix to float32, which takes five times as long.
        return project(lax.optimization_barrier(jnp.tile(x, (2, 1))), weight, dtype)[:1]
    # A GPU's default for float32 is TF32, which keeps 10 bits.
    precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
    return lax.dot_general(x, weight, (((1,), (1,)), ((), ())), precision=precision, preferred_element_type=dtype)


@runtime_checkable
class Quantized(Protocol):
    """A pytree that stands for a matrix, and multiplies by it in its own way."""

    def project(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]: ...

    @property
    def unfused(self) -> str | None:
        """What it has that the fused kernel has not, which rules out `matrix`."""

    def matrix(self) -> Matrix: ...


class Linear(nnx.Module):
    """Keeps the weight in the checkpoint's layout, so loading transposes nothing."""

    fixed_order = False  # of its sums, for deterministic mode

    def __init__(
        self, weight: Float[Array, "outputs inputs"] | Quantized, bias: Float[Array, " outputs"] | None = None
    ) -> None:
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(
        self, x: Float[Array, "tokens inputs"], adapters: low_rank.LowRank | None = None
    ) -> Float[Array, "tokens outputs"]:
        weight = self.weight.get_value()
        y = weight.project(x) if isinstance(weight, Quantized) else project(x, weight, x.dtype)
        if adapters is not None:
            y = self._adapted(x, y, adapters)
        return y if self.bias is None else y + self.bias[...]

    def _adapted(self, x: Array, y: Array, adapters: low_rank.LowRank) -> Float[Array, "tokens outputs"]:
        multiply = low_rank.multiply_apart if self.fixed_order else low_rank.multiply
        return (y + multiply(x, adapters)).astype(x.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, weight: Float[Array, " hidden"], eps: float) -> None:
        self.weight = nnx.Param(weight)
        self.eps = eps

    def __call__(self, x: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens hidden"]:
        wide = x.astype(jnp.float32)
        scale = lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * scale * self.weight[...]).astype(x.dtype)
