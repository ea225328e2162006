"""A layer's work for few tokens, in one launch, so that reading weights never stops between its matmuls.

Each SM has one block, of four warpgroups. One streams weights into shared memory, matrix after matrix, and waits for
nothing but room. Two multiply. The last does the work between matmuls, a token a block, and then streams the inputs.
Blocks wait for each other through counters in global memory, and meanwhile the next matrix fills the shared memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxserve.kernels.fused import stream
from jaxserve.kernels.fused.rowwise import CUT, Input, Split, Sums
from jaxserve.kernels.fused.stream import WORKERS, Product
from jaxserve.kernels.fused.work import Buffer, Work
from jaxserve.kernels.layouts import LINE, PIECE, ROW_INDEX, Ref, arange, full
from jaxserve.kernels.matrix import Matrix
from jaxserve.kernels.tile import divide
from jaxserve.kernels.tiling import Target

COUNTERS = (PIECE, LINE // 4)  # one for each stage, at the start of a cache line of its own

type Stage = Product | Callable[..., Any]


def zeroed_counters() -> Int32[Array, "count line"]:
    return jnp.zeros(COUNTERS, jnp.int32)


class Chain(Work):
    """Notes the stages, each of which needs the one before it, and launches them at the end."""

    def __init__(self, target: Target, tokens: int, dtype: Any, counters: Int32[Array, "count line"]) -> None:
        super().__init__(target, tokens, dtype)
        self._counters = counters
        self._functions: list[Callable[..., Any]] = []
        self._operands: list[dict[str, Any]] = []

    def each_token(self, function: Callable[..., Any], **operands: Any) -> None:
        self._functions.append(lambda rings, **refs: functools.partial(function, self.target.ops, **refs))
        self._operands.append(operands)

    def project(self, matrix: Matrix, x: Input, columns: int = CUT, *, gated: bool = False) -> Sums:
        shares, outputs = 1 if gated else stream.count_shares(matrix, self.target.sms), matrix.outputs // (1 + gated)
        out = self.buffer(shares * outputs, columns)
        self._functions.append(functools.partial(Product, target=self.target, shares=shares, gated=gated))
        self._operands.append({"matrix": matrix, "x": x.x, "x_scale": x.scale, "out": out})
        return Sums(out, Split(shares, outputs // columns))

    def gated(self, matrix: Matrix, x: Input, reader: Matrix) -> Input:
        return self.rounded_for(reader, self.project(matrix, x, gated=True).values)

    def finish(self, *results: Any) -> tuple[Any, ...]:
        target, zeros = self.target, Buffer(COUNTERS, jnp.int32)
        matrix = next(its["matrix"] for its in self._operands if "matrix" in its)  # they all have one type

        def body(refs: tuple, *scratch: Ref) -> None:
            rings = stream.rings(*scratch)
            stages = [make(rings=rings, **its) for make, its in zip(self._functions, refs[0], strict=True)]
            if target.interpret:
                _stand_in(target, stages, self.tokens)
            else:
                _run(target, stages, self.tokens, rings, *refs[1:])

        self.launch(
            body,
            "layer",
            1 if target.interpret else target.sms,
            (self._operands, jax.new_ref(self._counters), zeros),
            scratch_types=stream.scratch(target, matrix, self.tokens, self.dtype),
            num_threads=1 if target.interpret else WORKERS + 2,
            thread_name="warpgroup",
        )
        return super().finish(*results, zeros)[:-1]


def _run(
    target: Target, stages: Sequence[Stage], tokens: int, rings: Sequence[stream.Ring], counters: Ref, zeros: Ref
) -> None:
    """`counters` must hold zeros, and `zeros` will. No buffer is written twice, so only readers have to wait."""
    products = {number: stage for number, stage in enumerate(stages) if isinstance(stage, Product)}
    ops, block, role = target.stream_ops, lax.axis_index("block"), lax.axis_index("warpgroup")
    target.ops.init_barriers(*(pair for ring in rings for pair in ((ring.filled, 1), (ring.freed, WORKERS))))

    def await_stage(number: int) -> None:
        if number >= 0:
            ops.await_count(counters, number, WORKERS * products[number].blocks if number in products else tokens)

    def one_token(number: int, stage: Callable[..., Any], turn: Array) -> None:
        stage(block + turn * target.sms, lambda: await_stage(number - 1))
        if number < len(stages) - 1:
            ops.count_up(counters, number)

    @pl.when(role == WORKERS)
    def _() -> None:
        plgpu.set_max_registers(40, action="decrease")
        count = jnp.int32(0)
        for before, (number, product) in zip([None, *products], products.items(), strict=False):
            awaited = () if before is None else (before, number - 1)
            count = product.load_weights(block, count, [functools.partial(await_stage, stage) for stage in awaited])

        @pl.when(block == 0)
        def _() -> None:
            index = arange(PIECE, ROW_INDEX) * COUNTERS[1]
            target.ops.store_entries(zeros, index, full(index.shape, 0, ROW_INDEX, jnp.int32), ROW_INDEX)

    @pl.when(role < WORKERS)
    def _() -> None:
        plgpu.set_max_registers(144, action="increase")
        count = jnp.int32(0)
        for number, product in products.items():
            count = product.compute(block, count, role)
            pl.when(block < product.blocks)(functools.partial(ops.count_up, counters, number))

    @pl.when(role > WORKERS)
    def _() -> None:
        plgpu.set_max_registers(184, action="increase")
        count, turns = jnp.int32(0), divide(tokens + (target.sms - 1) - block, target.sms)
        for number, stage in enumerate(stages):
            if isinstance(stage, Product):
                pl.when(block < stage.blocks)(functools.partial(await_stage, number - 1))
                count = stage.load_inputs(block, count)
            else:
                pl.loop(0, turns)(functools.partial(one_token, number, stage))


def _stand_in(target: Target, stages: Sequence[Stage], tokens: int) -> None:
    """The interpreter's blocks do not run at once, so one thread does the work of them all, stage by stage."""

    def turn(stage: Stage, i: Array) -> None:
        if isinstance(stage, Product):
            stage.compute(i // WORKERS, jnp.int32(0), i % WORKERS)
        else:
            stage(i, lambda: None)

    for stage in stages:
        pl.loop(0, target.sms * WORKERS if isinstance(stage, Product) else tokens)(functools.partial(turn, stage))
