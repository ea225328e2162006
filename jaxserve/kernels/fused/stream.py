"""A matmul of few tokens, which is bound by reading its weights: how it is dealt out, loaded and computed.

The weights are the left operand of `wgmma`, so few tokens waste no arithmetic, and integers are widened in registers.
A task is a tile of outputs by a share of the inputs. Each share's sums are stored apart, to be added in a fixed order.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from jaxserve.kernels.layouts import (
    LINE,
    MATRIX,
    MATRIX_COLUMN,
    MATRIX_ROW,
    Boxes,
    Ref,
    arange,
    per_column,
    per_row,
    swizzled,
)
from jaxserve.kernels.matrix import Matrix
from jaxserve.kernels.tile import divide
from jaxserve.kernels.tiling import KIB, Target

WORKERS = 2  # warpgroups that compute, 64 outputs each
TILE = 64 * WORKERS
_OTHER_BYTES = 3 * KIB  # of shared memory, each rounded up: the barriers, room for reductions, and Mosaic's own
_MOST_SHARES = 8


class Ring(NamedTuple):
    """Slots of shared memory that pass from a loader to the workers. `count` numbers a block's steps."""

    tiles: Ref
    groups: Ref  # of int4 weights, or None
    filled: Ref  # a barrier for each slot
    freed: Ref

    def place(self, count: Array) -> tuple[Array, Array]:
        """The slot, and how often it was used before."""
        lap = divide(count, self.tiles.shape[0])
        return count - lap * self.tiles.shape[0], lap


def scratch(target: Target, matrix: Matrix, tokens: int, dtype: Any, *, adapted: bool) -> list[Any]:
    """For `rings`. The weights get all the room that a few steps of inputs leave."""
    stored, x_type = matrix.values.dtype, matrix.input_type(dtype)
    x_lines = matrix.packing * x_type.itemsize // stored.itemsize  # for each line of weights
    # A step's depth decides which inputs each share gets, and so the order of the sums.
    lines = 2 if matrix.groups is None and (64 if target.deterministic else tokens) * x_lines * LINE <= 8 * KIB else 1
    x_bytes = tokens * lines * x_lines * LINE
    groups = 0 if matrix.groups is None else lines * LINE * 2 // matrix.group_size
    room, slot_bytes = target.smem - _OTHER_BYTES, TILE * (lines * LINE + 4 * groups)
    slots = (room - (2 if x_bytes > 16 * KIB else 3) * x_bytes) // slot_bytes
    x_slots = min((room - slots * slot_bytes) // x_bytes, 8)

    def tiles(*shape: int, stored: Any) -> Any:
        views = [
            plgpu.SMEM((*shape, LINE // kind.itemsize), kind, transforms=swizzled(kind))
            for kind in dict.fromkeys(map(jnp.dtype, (stored, dtype) if adapted else (stored,)))
        ]
        return views if len(views) == 1 or target.interpret else plgpu.RefUnion(*views)

    return [
        tiles(slots, lines, WORKERS, 64, stored=stored),
        plgpu.SMEM((slots, 1, groups, WORKERS, 64), jnp.uint32) if groups else None,
        tiles(x_slots, lines * x_lines, tokens, stored=x_type),
        None if target.interpret else target.ops.barriers(2 * (slots + x_slots)),
    ]


class Rings(NamedTuple):
    weights: Ring
    inputs: Ring


def rings(weights: Sequence[Ref], groups: Ref, inputs: Sequence[Ref], barriers: Ref) -> tuple[Rings, Rings]:
    """For the model's matrices; and the same memory in 16 bits, for adapters'."""
    ends = itertools.accumulate([0, *[weights[0].shape[0]] * 2, *[inputs[0].shape[0]] * 2])
    sets = [None if barriers is None else barriers.at[start:stop] for start, stop in itertools.pairwise(ends)]
    own = Rings(Ring(weights[0], groups, *sets[:2]), Ring(inputs[0], None, *sets[2:]))
    return own, Rings(Ring(weights[-1], None, *sets[:2]), Ring(inputs[-1], None, *sets[2:]))


def count_shares(matrix: Matrix, blocks: int) -> int:
    """How many ways to split the inputs, so that a narrow matrix too has a task for most blocks."""
    tiles = -(-matrix.outputs // TILE)
    return max(min(blocks // tiles, _MOST_SHARES, matrix.inputs // 256), 1)


def count_blocks(outputs: int, shares: int, sms: int) -> int:
    """Those that have tasks: as few as take no longer, so that they all end together."""
    tasks = -(-outputs // TILE) * shares
    return -(-tasks // -(-tasks // sms))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product:
    """`x @ matrix.T`, inside a kernel. A `gated` one gives SwiGLU of the first half of the outputs and the second."""

    target: Target
    matrix: Matrix  # of references
    x: Ref  # [tokens, inputs], in any shape
    x_scale: Ref  # [tokens] if x is FP8, else None
    out: Ref  # [shares, tokens, outputs], in any shape
    rings: Rings
    shares: int
    gated: bool
    # Adapters' matrices are read only as far as their slots are in use.
    used_outputs: Callable[[], Array] | None = None
    used_inputs: Callable[[], Array] | None = None
    extra: "Product | None" = None  # one with the same outputs, whose steps end each task

    @property
    def weights(self) -> Ring:
        return self.rings.weights

    @property
    def inputs(self) -> Ring:
        return self.rings.inputs

    @property
    def blocks(self) -> int:
        return count_blocks(self.matrix.outputs, self.shares, self.target.sms)

    @property
    def _depth(self) -> int:
        """Inputs in a step."""
        return self.weights.tiles.shape[1] * self.weights.tiles.shape[-1] * self.matrix.packing

    @property
    def _x_lines(self) -> int:
        return self._depth // self.inputs.tiles.shape[-1]

    @property
    def _undivided(self) -> bool:
        """Whether the first share takes every step. Else an adapter's slot would decide which sum it joins."""
        return self.target.deterministic and self.used_inputs is not None

    def _steps(self, share: Array) -> Array:
        if self.used_inputs is None:
            return divide(-(-self.matrix.inputs // self._depth) + (self.shares - 1) - share, self.shares)
        steps = divide(self.used_inputs() + (self._depth - 1), self._depth)
        if self._undivided:
            return jnp.where(share == 0, steps, 0)
        return divide(steps + (self.shares - 1) - share, self.shares)

    def _each_task(self, block: Array, count: Array, work: Callable[[Array, Array, list["Stretch"]], None]) -> Array:
        """Calls `work(tile, share, runs)` for this block's tasks, and counts on."""

        def turn(number: Array, count: Array) -> Array:
            task = number * self.blocks + block
            tile = divide(task, self.shares)
            share, runs = task - tile * self.shares, []
            for part in filter(None, (self, self.extra)):
                runs.append(Stretch(part, count, part._steps(share)))
                count += runs[-1].steps
            work(tile, share, runs)
            return count

        tiles: Any = -(-self.matrix.outputs // TILE)
        if self.used_outputs is not None:
            tiles = divide(self.used_outputs() + (TILE - 1), TILE)
        turns = divide(tiles * self.shares + (self.blocks - 1) - block, self.blocks)
        return lax.fori_loop(0, jnp.where(block < self.blocks, turns, 0), turn, count)

    def _first_input(self, share: Array, step: Array) -> Array:
        """The shares take turns along a row, so blocks that run side by side read the same pages of DRAM."""
        return (step if self._undivided else step * self.shares + share) * self._depth

    def _fill(self, ring: Ring, count: Array, copy: Callable[[Array], None]) -> None:
        ops, (slot, lap) = self.target.ops, ring.place(count)
        pl.when(lap > 0)(lambda: ops.wait(ring.freed.at[slot], lap - 1))
        copy(slot)
        ops.arrive(ring.filled.at[slot])

    def load_weights(self, block: Array, count: Array, waits: Sequence[Callable[[], None]]) -> Array:
        """`waits` are for what the inputs await.

        While DRAM is saturated, an exchange between blocks hardly moves. So it ends after the ring has filled, and
        DRAM would idle through the rest of it: instead, a little more goes to the L2 cache as each wait ends.
        """
        ring, ops = self.weights, self.target.ops
        slots, unit = ring.tiles.shape[0], 2 // ring.tiles.shape[1]  # the steps in 32 KiB
        in_flight = unit if self.matrix.groups is not None else 2 * unit  # more lengthens the queues, and gains nothing

        def load(tile: Array, share: Array, run: Stretch, step: Array) -> None:
            def prefetch(later: Array) -> None:
                self._copy_weights(tile, self._first_input(share, later), jnp.int32(0), prefetch=True)

            def pause() -> None:
                for i, wait in enumerate(waits):
                    wait()
                    pl.loop(step + i * unit, jnp.minimum(run.steps, step + (i + 1) * unit))(prefetch)

            part, now = run.part, run.first + step
            if part is self:
                pl.when(now - count == slots)(pause)

            @pl.when(now >= in_flight)
            def _() -> None:
                slot, lap = ring.place(now - in_flight)
                ops.wait(ring.filled.at[slot], lap)

            part._fill(ring, now, functools.partial(part._copy_weights, tile, part._first_input(share, step)))

        def work(tile: Array, share: Array, runs: list[Stretch]) -> None:
            for run in runs:
                pl.loop(0, run.steps)(functools.partial(load, tile, share, run))

        return self._each_task(block, count, work)

    def load_inputs(self, block: Array, count: Array, await_extra: Callable[[], None]) -> Array:
        def load(share: Array, run: Stretch, step: Array) -> None:
            copy = functools.partial(run.part._copy_inputs, run.part._first_input(share, step))
            self._fill(self.inputs, run.first + step, copy)

        def work(tile: Array, share: Array, runs: list[Stretch]) -> None:
            for run in runs:
                if run.part is not self:
                    pl.when(run.steps > 0)(await_extra)
                pl.loop(0, run.steps)(functools.partial(load, share, run))

        return self._each_task(block, count, work)

    def _copy_weights(self, tile: Array, first: Array, slot: Array, *, prefetch: bool = False) -> None:
        """A gated tile's rows are 8 of the gate and then the same 8 of the other half, over and over."""
        ring, matrix, halves, (outputs, width) = self.weights, self.matrix, 1 + self.gated, self.matrix.values.shape
        copy = functools.partial(self._copy, ring, slot, mode="prefetch" if prefetch else "once")
        rows, box = (outputs // halves // 8, halves, 8), (TILE // halves // 8, halves, 8)
        strides, at = (8, outputs // halves, 1), (tile * box[0], 0, 0)
        boxes = Boxes((*rows, width), (*(stride * width for stride in strides), 1), (*box, ring.tiles.shape[-1]))
        copy(matrix.values, boxes, (*at, divide(first, matrix.packing)), ring.tiles.at[slot])
        if matrix.groups is not None:
            boxes = Boxes((matrix.groups.shape[0], *rows), (outputs, *strides), (ring.groups.shape[2], *box))
            copy(matrix.groups, boxes, (divide(first, matrix.group_size), *at), ring.groups.at[slot])

    def _copy_inputs(self, first: Array, slot: Array) -> None:
        ring, inputs, box = self.inputs, self.matrix.inputs, self.inputs.tiles.shape[2:]
        boxes = Boxes((box[0], inputs), (inputs, 1), box)
        self._copy(ring, slot, self.x, boxes, (0, first), ring.tiles.at[slot, : self._x_lines], mode="shared")

    def _copy(self, ring: Ring, slot: Array, *what: Any, mode: str) -> None:
        barrier = None if self.target.interpret else ring.filled.at[slot]
        self.target.stream_ops.copy_boxes(*what, barrier, mode=mode)

    def compute(self, block: Array, count: Array, worker: Array) -> Array:
        empty = plgpu.ACC((64, self.inputs.tiles.shape[2]), jnp.float32)

        def work(tile: Array, share: Array, runs: list[Stretch]) -> None:
            def add(runs: list[Stretch], acc: Ref) -> None:
                for run in runs:
                    pl.loop(0, run.steps)(functools.partial(run.part._fold, acc, tile, share, run.first, worker))

            def total(runs: list[Stretch], acc: Ref) -> Array:
                add(runs, acc)
                return acc[...]

            scaled, finish = self._prepare(tile, share, worker, runs[0].first)
            # The extra steps must not get the weights' scale.
            early, late = (runs, []) if self.matrix.scale is None else (runs[:1], runs[1:])
            sums = scaled(pl.run_scoped(functools.partial(total, early), empty))
            if late and self.target.interpret:  # it has no accumulator that starts from a value
                sums += pl.run_scoped(functools.partial(total, late), empty)
            elif late:
                sums = pl.run_state(functools.partial(add, late))(plgpu.ACC.init(sums))
            finish(sums)

        return self._each_task(block, count, work)

    def _fold(self, acc: Ref, tile: Array, share: Array, first: Array, worker: Array, step: Array) -> None:
        ops, interpret = self.target.ops, self.target.interpret
        places = [(ring, *ring.place(first + step)) for ring in self.rings]
        if interpret:  # it has one thread, which plays every part in turn
            self._copy_weights(tile, self._first_input(share, step), places[0][1])
            self._copy_inputs(self._first_input(share, step), places[1][1])
        for ring, slot, lap in [] if interpret else places:
            ops.wait(ring.filled.at[slot], lap)
        self._multiply(acc, places[0][1], places[1][1], worker)
        for ring, slot, _ in [] if interpret else places:
            ops.arrive(ring.freed.at[slot])

    def _multiply(self, acc: Ref, slot: Array, x_slot: Array, worker: Array) -> None:
        (weights, groups, *_), x, matrix, ops = self.weights, self.inputs.tiles, self.matrix, self.target.stream_ops
        for line in range(self._x_lines):
            right = x.at[x_slot, line].transpose((1, 0))
            if weights.dtype == x.dtype:
                plgpu.wgmma(acc, weights.at[slot, line, worker], right)
                continue
            tile, first = divmod(line * 64, weights.shape[-1] * matrix.packing)
            group = None if groups is None else groups.at[slot, 0, line * 64 // matrix.group_size, worker]
            later = groups.at[slot, 0, 2 * line + 1, worker] if group is not None and matrix.group_size == 32 else None
            ops.multiply(acc, ops.widen_levels(weights.at[slot, tile, worker], first, group, x.dtype, later), right)
            if 0 < line < self._x_lines - 1 and x.shape[2] > 32:
                plgpu.wgmma_wait(1)  # frees the registers of the line before
        plgpu.wgmma_wait(0)

    def _prepare(self, tile: Array, share: Array, worker: Array, count: Array) -> tuple[Callable, Callable]:
        """Starts to read the scales. Gives the function that applies them, and the one that stores the sums."""
        ops, matrix, tokens = self.target.ops, self.matrix, self.inputs.tiles.shape[2]
        row, width = arange(64, MATRIX_ROW) + (tile * TILE + worker * 64), matrix.outputs // (1 + self.gated)
        column, source, kept = row, row, row < width
        if self.gated:
            column, second = divide(row, 16) * 8 + (row & 7), divide(row, 8) & 1
            source, kept = column + second * width, (column < width) & (second == 0)
        scale = None if matrix.scale is None else ops.load_entries(matrix.scale, source, MATRIX_ROW)
        if matrix.bias is not None:
            bias = ops.load_entries(matrix.bias, jnp.where(share == 0, source, -1), MATRIX_ROW)
        if self.x_scale is not None:
            if not self.target.interpret:  # the scales were stored with the inputs
                slot, lap = self.inputs.place(count)
                ops.wait(self.inputs.filled.at[slot], lap)
            x_scale = ops.load_entries(self.x_scale, arange(tokens, MATRIX_COLUMN), MATRIX_COLUMN)

        def scaled(sums: Float32[Array, "64 tokens"]) -> Float32[Array, "64 tokens"]:
            if scale is not None:
                sums *= per_row(scale, tokens)
            return sums if self.x_scale is None else sums * per_column(x_scale, 64)

        def finish(sums: Float32[Array, "64 tokens"]) -> None:
            if matrix.bias is not None:
                sums += per_row(bias, tokens)
            if self.gated:
                sums = jax.nn.silu(sums) * self.target.stream_ops.swap_eights(sums)
            start = per_row(jnp.where(kept, column + share * (tokens * width), -(2**30)), 8)
            token = plgpu.broadcasted_iota(jnp.int32, (64, 8), 1, layout=MATRIX)
            first = lax.optimization_barrier(start + token * width)  # or every index would be kept in a register
            for i in range(0, tokens, 8):
                ops.store_entries(self.out, first + i * width, sums[:, i : i + 8], MATRIX)

        return scaled, finish


class Stretch(NamedTuple):
    """A task's steps in one product."""

    part: Product
    first: Array  # the block's count at its start
    steps: Array
