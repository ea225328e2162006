"""A matmul of few tokens, which is bound by reading its weights: how it is dealt out, loaded and computed.

The weights are the left operand of `wgmma`, so few tokens waste no arithmetic, and integers are widened in registers.
A task is a tile of outputs by a share of the inputs. Each share's sums are stored apart, to be added in a fixed order.
Many tokens, which only deterministic mode brings here, are cut into bands, and each band has all those tasks.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from jaxserve.kernels.layouts import (
    LINE,
    MATRIX_COLUMN,
    MATRIX_ROW,
    Boxes,
    Ref,
    arange,
    padded,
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
FEW_TOKENS = 128  # up to here the tokens are one band, and reading the weights takes longer than the arithmetic
_MOST_BAND = 192  # tokens. A wider `wgmma` needs more than the 128 registers that each thread starts with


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
    """For `rings`. With few tokens, the weights get all the room that a few steps of inputs leave."""
    stored, x_type = matrix.values.dtype, matrix.input_type(dtype)
    x_lines = matrix.packing * x_type.itemsize // stored.itemsize  # for each line of weights
    bands = -(-tokens // (_MOST_BAND if x_lines == 1 else FEW_TOKENS))
    band = padded(-(-tokens // bands), 8)
    lines = 2 if matrix.groups is None and band * x_lines * LINE <= 8 * KIB else 1
    x_bytes = band * lines * x_lines * LINE
    groups = 0 if matrix.groups is None else lines * LINE * 2 // matrix.group_size
    room, slot_bytes = target.smem - _OTHER_BYTES, TILE * (lines * LINE + 4 * groups)
    least = room // (slot_bytes + x_bytes) if tokens > FEW_TOKENS else 2 if x_bytes > 16 * KIB else 3
    slots = (room - least * x_bytes) // slot_bytes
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
        tiles(x_slots, lines * x_lines, band, stored=x_type),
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


def count_blocks(outputs: int, each: int, sms: int) -> int:
    """Those that have tasks, of which a tile has `each`: as few as take no longer, so that they all end together."""
    tasks = -(-outputs // TILE) * each
    return -(-tasks // -(-tasks // sms))


class Task(NamedTuple):
    tile: Array
    share: Array
    token: Array | int  # the first of its band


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
        return count_blocks(self.matrix.outputs, self.shares * self._bands, self.target.sms)

    @property
    def _tokens(self) -> int:
        return math.prod(self.x.shape) // self.matrix.inputs

    @property
    def _band(self) -> int:
        return self.inputs.tiles.shape[2]

    @property
    def _bands(self) -> int:
        return -(-self._tokens // self._band)

    @property
    def _stride(self) -> int:
        """The steps that a share takes before the next has its turn. That decides the order of the sums.

        A step has one line or two, by the number of tokens. In deterministic mode, a turn has two either way.
        """
        return 2 // self.weights.tiles.shape[1] if self.target.deterministic and self.matrix.groups is None else 1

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
            turns = -(-self.matrix.inputs // (self._depth * self._stride))
            return divide(turns + (self.shares - 1) - share, self.shares) * self._stride
        steps = divide(self.used_inputs() + (self._depth - 1), self._depth)
        if self._undivided:
            return jnp.where(share == 0, steps, 0)
        return divide(steps + (self.shares - 1) - share, self.shares)

    def _each_task(self, block: Array, count: Array, work: Callable[[Task, list["Stretch"]], None]) -> Array:
        """Calls `work(task, runs)` for this block's tasks, and counts on."""

        def turn(number: Array, count: Array) -> Array:
            task, runs = self._task(number * self.blocks + block, tiles), []
            for part in filter(None, (self, self.extra)):
                runs.append(Stretch(part, count, part._steps(task.share)))
                count += runs[-1].steps
            work(task, runs)
            return count

        tiles: Any = -(-self.matrix.outputs // TILE)
        if self.used_outputs is not None:
            tiles = divide(self.used_outputs() + (TILE - 1), TILE)
        turns = divide(tiles * (self.shares * self._bands) + (self.blocks - 1) - block, self.blocks)
        return lax.fori_loop(0, jnp.where(block < self.blocks, turns, 0), turn, count)

    def _task(self, number: Array, tiles: Any) -> Task:
        if self._bands == 1:
            tile = divide(number, self.shares)
            return Task(tile, number - tile * self.shares, 0)
        # Blocks that run side by side have every band of a few tiles, in one share, so most reads hit the L2 cache.
        rest = divide(number, self._bands)
        share = lax.div(rest, jnp.int32(tiles))
        # The last band may overlap the one before it. Both then store the same bits.
        token = jnp.minimum((number - rest * self._bands) * self._band, self._tokens - self._band)
        return Task(rest - share * tiles, share, token)

    def _first_input(self, share: Array, step: Array) -> Array:
        """The shares take turns along a row, so blocks that run side by side read the same pages of DRAM."""
        if self._undivided:
            return step * self._depth
        if self._stride == 1:
            return (step * self.shares + share) * self._depth
        return (step + (divide(step, self._stride) * (self.shares - 1) + share) * self._stride) * self._depth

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

        def load(task: Task, run: Stretch, step: Array) -> None:
            def prefetch(later: Array) -> None:
                self._copy_weights(task, later, jnp.int32(0), prefetch=True)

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

            part._fill(ring, now, functools.partial(part._copy_weights, task, step))

        def work(task: Task, runs: list[Stretch]) -> None:
            for run in runs:
                pl.loop(0, run.steps)(functools.partial(load, task, run))

        return self._each_task(block, count, work)

    def load_inputs(self, block: Array, count: Array, await_extra: Callable[[], None]) -> Array:
        def load(task: Task, run: Stretch, step: Array) -> None:
            self._fill(self.inputs, run.first + step, functools.partial(run.part._copy_inputs, task, step))

        def work(task: Task, runs: list[Stretch]) -> None:
            for run in runs:
                if run.part is not self:
                    pl.when(run.steps > 0)(await_extra)
                pl.loop(0, run.steps)(functools.partial(load, task, run))

        return self._each_task(block, count, work)

    def _copy_weights(self, task: Task, step: Array, slot: Array, *, prefetch: bool = False) -> None:
        """A gated tile's rows are 8 of the gate and then the same 8 of the other half, over and over."""
        ring, matrix, halves, (outputs, width) = self.weights, self.matrix, 1 + self.gated, self.matrix.values.shape
        mode = "prefetch" if prefetch else "once" if self._bands == 1 else "shared"
        copy, first = functools.partial(self._copy, ring, slot, mode=mode), self._first_input(task.share, step)
        rows, box = (outputs // halves // 8, halves, 8), (TILE // halves // 8, halves, 8)
        strides, at = (8, outputs // halves, 1), (task.tile * box[0], 0, 0)
        boxes = Boxes((*rows, width), (*(stride * width for stride in strides), 1), (*box, ring.tiles.shape[-1]))
        copy(matrix.values, boxes, (*at, divide(first, matrix.packing)), ring.tiles.at[slot])
        if matrix.groups is not None:
            boxes = Boxes((matrix.groups.shape[0], *rows), (outputs, *strides), (ring.groups.shape[2], *box))
            copy(matrix.groups, boxes, (divide(first, matrix.group_size), *at), ring.groups.at[slot])

    def _copy_inputs(self, task: Task, step: Array, slot: Array) -> None:
        ring, inputs, at = self.inputs, self.matrix.inputs, (task.token, self._first_input(task.share, step))
        boxes = Boxes((self._tokens, inputs), (inputs, 1), ring.tiles.shape[2:])
        self._copy(ring, slot, self.x, boxes, at, ring.tiles.at[slot, : self._x_lines], mode="shared")

    def _copy(self, ring: Ring, slot: Array, *what: Any, mode: str) -> None:
        barrier = None if self.target.interpret else ring.filled.at[slot]
        self.target.stream_ops.copy_boxes(*what, barrier, mode=mode)

    def compute(self, block: Array, count: Array, worker: Array) -> Array:
        empty = plgpu.ACC((64, self._band), jnp.float32)

        def work(task: Task, runs: list[Stretch]) -> None:
            def add(runs: list[Stretch], acc: Ref) -> None:
                for run in runs:
                    pl.loop(0, run.steps)(functools.partial(run.part._fold, acc, task, run.first, worker))

            def total(runs: list[Stretch], acc: Ref) -> Array:
                add(runs, acc)
                return acc[...]

            scaled, finish = self._prepare(task, worker, runs[0].first)
            # The extra steps must not get the weights' scale.
            early, late = (runs, []) if self.matrix.scale is None else (runs[:1], runs[1:])
            sums = scaled(pl.run_scoped(functools.partial(total, early), empty))
            if late and self.target.interpret:  # it has no accumulator that starts from a value
                sums += pl.run_scoped(functools.partial(total, late), empty)
            elif late:
                sums = pl.run_state(functools.partial(add, late))(plgpu.ACC.init(sums))
            finish(sums)

        return self._each_task(block, count, work)

    def _fold(self, acc: Ref, task: Task, first: Array, worker: Array, step: Array) -> None:
        ops, interpret = self.target.ops, self.target.interpret
        places = [(ring, *ring.place(first + step)) for ring in self.rings]
        if interpret:  # it has one thread, which plays every part in turn
            self._copy_weights(task, step, places[0][1])
            self._copy_inputs(task, step, places[1][1])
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

    def _prepare(self, task: Task, worker: Array, count: Array) -> tuple[Callable, Callable]:
        """Starts to read the scales. Gives the function that applies them, and the one that stores the sums."""
        ops, matrix, tokens, (tile, share, first_token) = self.target.ops, self.matrix, self._band, task
        first, width = tile * TILE + worker * 64, matrix.outputs // (1 + self.gated)
        source = arange(64, MATRIX_ROW) + first
        if self.gated:
            source = divide(source, 16) * 8 + (source & 7) + (divide(source, 8) & 1) * width
        scale = None if matrix.scale is None else ops.load_entries(matrix.scale, source, MATRIX_ROW)
        if matrix.bias is not None:
            bias = ops.load_entries(matrix.bias, jnp.where(share == 0, source, -1), MATRIX_ROW)
        if self.x_scale is not None:
            if not self.target.interpret:  # the scales were stored with the inputs
                slot, lap = self.inputs.place(count)
                ops.wait(self.inputs.filled.at[slot], lap)
            x_scale = ops.load_entries(self.x_scale, arange(tokens, MATRIX_COLUMN) + first_token, MATRIX_COLUMN)

        def scaled(sums: Float32[Array, "64 tokens"]) -> Float32[Array, "64 tokens"]:
            if scale is not None:
                sums *= per_row(scale, tokens)
            return sums if self.x_scale is None else sums * per_column(x_scale, 64)

        def finish(sums: Float32[Array, "64 tokens"]) -> None:
            if matrix.bias is not None:
                sums += per_row(bias, tokens)
            if self.gated:
                sums = self.target.stream_ops.swiglu(sums)
            at = share * self._tokens + first_token, divide(first, 1 + self.gated)
            self.target.stream_ops.store_transposed(self.out, width, *at, sums, gated=self.gated)

        return scaled, finish


class Stretch(NamedTuple):
    """A task's steps in one product."""

    part: Product
    first: Array  # the block's count at its start
    steps: Array
