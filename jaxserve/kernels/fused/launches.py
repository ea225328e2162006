"""A layer's work for many tokens, which is bound by arithmetic: cuBLAS multiplies, with one kernel between each two."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxserve.kernels.fused import rowwise
from jaxserve.kernels.fused.rowwise import CUT, GATED_ROWS, Input, Split, Sums
from jaxserve.kernels.fused.work import Work, value_of
from jaxserve.kernels.matrix import Matrix


class Launches(Work):
    def each_token(self, function: Callable[..., Any], tasks: int = 1, **operands: Any) -> None:
        def body(refs: dict[str, Any]) -> None:
            function(self.target.ops, lax.axis_index("block"), lambda: None, **refs)

        self.launch(body, getattr(function, "func", function).__name__, self.tokens * tasks, operands)

    def project(self, matrix: Matrix, x: Input, columns: int = CUT) -> Sums:
        """The scales and the bias are left to the reader. Sums of FP8 that are not yet scaled overflow float16."""
        dtype = jnp.float32 if matrix.fp8 and self.dtype == jnp.float16 else self.dtype
        # cuBLAS would fill the card with small tiles, which read more. In halves, 256 by 4,096 is an eighth faster.
        shares = 2 if not matrix.fp8 and self.tokens * matrix.outputs <= 2**20 and matrix.inputs >= 8192 else 1
        left, right = value_of(x.x).reshape(self.tokens, -1), matrix.values
        if shares > 1:
            left, right = (side.reshape(len(side), shares, -1) for side in (left, right))
        last, batch = (left.ndim - 1,), (1,) if shares > 1 else ()
        values = lax.dot_general(left, right, ((last, last), (batch, batch)), preferred_element_type=dtype)
        scale, bias = (None if row is None else row.reshape(-1, columns) for row in (matrix.scale, matrix.bias))
        sums = Sums(values.reshape(-1, columns), Split(shares, matrix.outputs // columns), x.scale, scale, bias)
        if (low_rank := matrix.low_rank) is None:
            return sums
        own = self.own_runs(low_rank, self.project(Matrix(low_rank.a), x.for_adapters))
        return sums._replace(adapted=(value_of(own).reshape(self.tokens, -1) @ low_rank.b.T).reshape(-1, columns))

    def gated(self, matrix: Matrix, x: Input, reader: Matrix) -> Input:
        at_once = not reader.fp8 or reader.input_scale is not None
        to = self.input_of(reader) if at_once else Input(self.buffer(reader.inputs))
        self.each_token(rowwise.gate, -(-reader.inputs // (GATED_ROWS * CUT)), sums=self.project(matrix, x), to=to)
        return to if at_once else self.rounded_for(reader, to.x)
