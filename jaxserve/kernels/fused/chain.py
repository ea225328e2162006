"""A layer's work for few tokens, in one launch, so that reading weights never stops between its matmuls.

Each SM has one block, of four warpgroups. One streams weights into shared memory, matrix after matrix, and waits for
nothing but room. Two multiply. The last does the work between matmuls, a token a block, and then streams the inputs.
Blocks wait for each other through counters in global memory, and meanwhile the next matrix fills the shared memory.

Deterministic mode runs many tokens this way too, since cuBLAS promises no order for its sums.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxserve.kernels.fused import rowwise, stream
from jaxserve.kernels.fused.rowwise import CUT, Input, Split, Sums
from jaxserve.kernels.fused.stream import WORKERS, Product, Rings
from jaxserve.kernels.fused.work import Buffer, Work
from jaxserve.kernels.layouts import LINE, PIECE, ROW_INDEX, Ref, arange, full
from jaxserve.kernels.low_rank import LowRank
from jaxserve.kernels.matrix import Matrix
from jaxserve.kernels.tile import divide
from jaxserve.kernels.tiling import Target

COUNTERS = (2 * PIECE, LINE // 4)  # one for each stage, at the start of a cache line of its own
_MOST_NARROW_SHARES = 16  # with 8 or 32, a layer of 64 tokens takes 2 to 4 us longer

_MOST_TURNS = 4  # for which idle blocks keep tasks to themselves


class _Registers(NamedTuple):
    """For a thread of each warpgroup. Those of the four add up to 512."""

    weights: int
    worker: int
    rest: int


_USUAL = _Registers(40, 144, 184)
_SCALED_BANDS = _Registers(40, 160, 152)  # with FP8, a worker also holds a scale for each token of its band


class Tasks(NamedTuple):
    """Work between matmuls."""

    run: Callable[[Array, Callable[[], None]], Any]
    size: int
    blocks: int
    backwards: bool  # from the last block down


type Stage = Product | Tasks


def zeroed_counters() -> Int32[Array, "count line"]:
    return jnp.zeros(COUNTERS, jnp.int32)


class Chain(Work):
    """Notes the stages, each of which needs the one before it, and launches them at the end."""

    def __init__(self, target: Target, tokens: int, dtype: Any, counters: Int32[Array, "count line"]) -> None:
        super().__init__(target, tokens, dtype)
        self._counters = counters
        self._functions: list[Callable[..., Any]] = []
        self._operands: list[dict[str, Any]] = []

    def each_task(self, function: Callable[..., Any], count: int, idle: int = 0, **operands: Any) -> None:
        ops, sms = self.target.ops, self.target.sms
        blocks = min(max(idle, -(-count // _MOST_TURNS)), sms) if idle else sms
        self._functions.append(
            lambda rings, **refs: Tasks(functools.partial(function, ops, **refs), count, blocks, idle > 0)
        )
        self._operands.append(operands)

    def project(self, matrix: Matrix, x: Input, columns: int = CUT, *, gated: bool = False) -> Sums:
        shares, outputs = 1 if gated else stream.count_shares(matrix, self.target.sms), matrix.outputs // (1 + gated)
        out = self.buffer(shares * outputs, columns)
        operands = {"matrix": matrix._replace(order=None, low_rank=None), "x": x.x, "x_scale": x.scale, "out": out}
        if matrix.order is not None:  # adapters still read the inputs as they came
            operands["x"] = self.buffer(matrix.inputs)
            self.each_token(rowwise.reorder, x=x.x, order=matrix.order.reshape(-1, CUT), to=operands["x"])
        if low_rank := matrix.low_rank:
            idle = self.target.sms - stream.count_blocks(matrix.outputs, shares, self.target.sms)
            own = self.own_runs(low_rank, self._narrow(low_rank, x.for_adapters, idle), idle)
            operands["extra"] = low_rank._replace(a=None, slots=None), own

        def make(rings: tuple[Rings, Rings], extra: Any = None, **refs: Any) -> Product:
            product = Product(target=self.target, rings=rings[0], shares=shares, gated=gated, **refs)
            if extra is None:
                return product
            its = {"matrix": Matrix(extra[0].b), "x": extra[1], "x_scale": None, "used_inputs": _used(extra[0])}
            return replace(product, extra=replace(product, rings=rings[1], **its))

        self._functions.append(make)
        self._operands.append(operands)
        return Sums(out, Split(shares, outputs // columns))

    def _narrow(self, low_rank: LowRank, x: Input, idle: int) -> Sums:
        """The adapters' first product, in small shares. The blocks that the projection leaves `idle` come first."""
        (width, inputs), sms = low_rank.a.shape, self.target.sms
        tiles = -(-width // stream.TILE)
        shares = max(min((idle if idle >= 8 * tiles else sms) // tiles, _MOST_NARROW_SHARES, inputs // 128), 1)

        def make(rings: tuple[Rings, Rings], low_rank: LowRank, **refs: Any) -> Product:
            sizes: dict[str, Any] = {"shares": shares, "gated": False, "used_outputs": _used(low_rank)}
            return Product(target=self.target, rings=rings[1], matrix=Matrix(low_rank.a), x_scale=None, **sizes, **refs)

        self._functions.append(make)
        out = self.buffer(shares * width)
        self._operands.append({"low_rank": low_rank._replace(b=None, slots=None), "x": x.x, "out": out})
        return Sums(out, Split(shares, width // CUT))

    def gated(self, matrix: Matrix, x: Input, reader: Matrix) -> Input:
        return self.rounded_for(reader, self.project(matrix, x, gated=True).values)

    def finish(self, *results: Any) -> tuple[Any, ...]:
        target, zeros = self.target, Buffer(COUNTERS, jnp.int32)
        first = next(its for its in self._operands if "matrix" in its)  # the matrices all have one type

        def body(refs: tuple, *scratch: Ref) -> None:
            rings = stream.rings(*scratch)
            stages = [make(rings=rings, **its) for make, its in zip(self._functions, refs[0], strict=True)]
            if target.interpret:
                _stand_in(target, stages)
            else:
                _run(target, stages, rings[0], *refs[1:], many=self.tokens > stream.FEW_TOKENS)

        self.launch(
            body,
            "layer",
            1 if target.interpret else target.sms,
            (self._operands, jax.new_ref(self._counters), zeros),
            scratch_types=stream.scratch(target, first["matrix"], self.tokens, self.dtype, adapted="extra" in first),
            num_threads=1 if target.interpret else WORKERS + 2,
            thread_name="warpgroup",
        )
        return super().finish(*results, zeros)[:-1]


def _used(low_rank: LowRank) -> Callable[[], Array]:
    return lambda: low_rank.used[0] * int(low_rank.run)


def _run(target: Target, stages: Sequence[Stage], rings: Rings, counters: Ref, zeros: Ref, *, many: bool) -> None:
    """`counters` must hold zeros, and `zeros` will. No buffer is written twice, so only readers have to wait.

    A product with adapters comes after their first product and `keep_own`, but only its extra steps wait for those.
    With `many` tokens, a block has many tasks between two matmuls, so it waits and counts once for them all.
    """
    products = {number: stage for number, stage in enumerate(stages) if isinstance(stage, Product)}
    ops, block, role = target.stream_ops, lax.axis_index("block"), lax.axis_index("warpgroup")
    registers = _SCALED_BANDS if many and any(each.matrix.fp8 for each in products.values()) else _USUAL
    target.ops.init_barriers(*(pair for ring in rings for pair in ((ring.filled, 1), (ring.freed, WORKERS))))

    def await_stage(number: int) -> None:
        if number >= 0:
            stage = stages[number]
            total = WORKERS * stage.blocks if isinstance(stage, Product) else target.sms if many else stage.size
            ops.await_count(counters, number, total)

    def source(number: int) -> int:
        return number - (3 if products[number].extra else 1)

    def place(stage: Stage) -> Array:
        backwards = stage.used_outputs is not None if isinstance(stage, Product) else stage.backwards
        return target.sms - 1 - block if backwards else block

    def run_tasks(number: int, stage: Tasks, turns: Array) -> None:
        def count_up() -> None:
            if number < len(stages) - 1:
                ops.count_up(counters, number)

        def one_task(turn: Array) -> None:
            stage.run(place(stage) + turn * stage.blocks, lambda: None if many else await_stage(number - 1))
            if not many:
                count_up()

        if many:
            await_stage(number - 1)
        pl.loop(0, turns)(one_task)
        if many:
            count_up()

    @pl.when(role == WORKERS)
    def _() -> None:
        plgpu.set_max_registers(registers.weights, action="decrease")
        count = jnp.int32(0)
        for number, product in products.items():
            before = [earlier for earlier in products if earlier <= source(number)]
            awaited = (before[-1], source(number)) if before and product.used_outputs is None else ()
            waits = [functools.partial(await_stage, stage) for stage in awaited]
            count = product.load_weights(place(product), count, waits)

        @pl.when(block == 0)
        def _() -> None:
            index = arange(COUNTERS[0], ROW_INDEX) * COUNTERS[1]
            target.ops.store_entries(zeros, index, full(index.shape, 0, ROW_INDEX, jnp.int32), ROW_INDEX)

    @pl.when(role < WORKERS)
    def _() -> None:
        plgpu.set_max_registers(registers.worker, action="increase")
        count = jnp.int32(0)
        for number, product in products.items():
            count = product.compute(place(product), count, role)
            pl.when(place(product) < product.blocks)(functools.partial(ops.count_up, counters, number))

    @pl.when(role > WORKERS)
    def _() -> None:
        plgpu.set_max_registers(registers.rest, action="increase")
        count = jnp.int32(0)
        for number, stage in enumerate(stages):
            busy = place(stage) < stage.blocks
            if isinstance(stage, Product):
                pl.when(busy)(functools.partial(await_stage, source(number)))
                count = stage.load_inputs(place(stage), count, functools.partial(await_stage, number - 1))
            else:
                turns = jnp.where(busy, divide(stage.size + (stage.blocks - 1) - place(stage), stage.blocks), 0)
                run_tasks(number, stage, turns)


def _stand_in(target: Target, stages: Sequence[Stage]) -> None:
    """The interpreter's blocks do not run at once, so one thread does the work of them all, stage by stage."""

    def turn(stage: Stage, i: Array) -> None:
        if isinstance(stage, Product):
            stage.compute(i // WORKERS, jnp.int32(0), i % WORKERS)
        else:
            stage.run(i, lambda: None)

    for stage in stages:
        pl.loop(0, target.sms * WORKERS if isinstance(stage, Product) else stage.size)(functools.partial(turn, stage))
