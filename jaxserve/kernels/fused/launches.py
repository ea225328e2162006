"""A layer's work for many tokens, which is bound by arithmetic: cuBLAS multiplies, with one kernel between each two."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxserve.kernels.fused import rowwise
from jaxserve.kernels.fused.rowwise import CUT, GATED_ROWS, Input, Split, Sums
from jaxserve.kernels.fused.work import Work, value_of
from jaxserve.kernels.low_rank import LowRank
from jaxserve.kernels.matrix import Matrix


class Launches(Work):
    def each_task(self, function: Callable[..., Any], count: int, idle: int = 0, **operands: Any) -> None:
        def body(refs: dict[str, Any]) -> None:
            function(self.target.ops, lax.axis_index("block"), lambda: None, **refs)

        self.launch(body, getattr(function, "func", function).__name__, count, operands)

    def project(self, matrix: Matrix, x: Input, columns: int = CUT) -> Sums:
        """The scales and the bias are left to the reader. Sums of FP8 that are not yet scaled overflow float16."""
        dtype = jnp.float32 if matrix.fp8 and self.dtype == jnp.float16 else self.dtype
        # cuBLAS would fill the card with small tiles, which read more. In halves, 256 by 4,096 is an eighth faster.
        shares = 2 if not matrix.fp8 and self.tokens * matrix.outputs <= 2**20 and matrix.inputs >= 8192 else 1
        values, adapted = self._multiply(x.x, matrix.values, shares, dtype), None
        if matrix.low_rank is not None:
            adapted = self._adapted(matrix.low_rank, x.for_adapters)
            if shares == 1 and not matrix.fp8:  # the larger matmul adds it as it stores, at little cost
                values, adapted = values + lax.optimization_barrier(adapted), None
        scale, bias, adapted = (
            None if y is None else y.reshape(-1, columns) for y in (matrix.scale, matrix.bias, adapted)
        )
        return Sums(
            values.reshape(-1, columns), Split(shares, matrix.outputs // columns), x.scale, scale, bias, adapted
        )

    def _adapted(self, low_rank: LowRank, x: Input) -> Float[Array, "tokens outputs"]:
        """The first matrix has so few rows that only shares of the inputs give each SM a tile."""
        width, inputs = low_rank.a.shape
        tiles = -(-self.tokens // 128) * -(-width // 128)
        shares = math.gcd(inputs // CUT, 16, 1 << max(self.target.sms // tiles, 1).bit_length() - 1)
        sums = Sums(self._multiply(x.x, low_rank.a, shares, self.dtype).reshape(-1, CUT), Split(shares, width // CUT))
        return self._multiply(self.own_runs(low_rank, sums), low_rank.b, 1, self.dtype)

    def _multiply(self, x: Any, right: Array, shares: int, dtype: Any) -> Float[Array, "*shares tokens outputs"]:
        left = value_of(x).reshape(self.tokens, -1)
        if shares > 1:
            left, right = (side.reshape(len(side), shares, -1) for side in (left, right))
        last, batch = (left.ndim - 1,), (1,) if shares > 1 else ()
        return lax.dot_general(left, right, ((last, last), (batch, batch)), preferred_element_type=dtype)

    def gated(self, matrix: Matrix, x: Input, reader: Matrix) -> Input:
        at_once = not reader.fp8 or reader.input_scale is not None
        to = self.input_of(reader) if at_once else Input(self.buffer(reader.inputs))
        tasks = self.tokens * -(-reader.inputs // (GATED_ROWS * CUT))
        self.each_task(rowwise.gate, tasks, sums=self.project(matrix, x), to=to)
        return to if at_once else self.rounded_for(reader, to.x)
