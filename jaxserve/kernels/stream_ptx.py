"""What a chain of matmuls needs beyond `ptx`: boxes copied by TMA, shared counters, integer weights, and its sums.

`emulated` has the same functions for the interpreter.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import memref
from jaxtyping import Array, ArrayLike, Float, Float32

from jaxserve.kernels.inline import (
    INPUT,
    PLAIN,
    SCALAR,
    Word,
    array_of,
    asm,
    each,
    global_address,
    inline,
    shared_address,
    thread,
    word_type,
    words_of,
)
from jaxserve.kernels.layouts import LINE, MATRIX, Boxes, Ref, swizzled
from jaxserve.kernels.ptx import HALVES

_PATIENCE = 2**25  # polls, which take tens of seconds


@dataclasses.dataclass(frozen=True)
class _Strided(mgpu.MemRefTransform):
    boxes: Boxes

    def apply(self, ref: ir.Value) -> ir.Value:
        shape, strides = list(self.boxes.shape), list(self.boxes.strides)
        kind = ir.MemRefType.get(shape, ir.MemRefType(ref.type).element_type, ir.StridedLayoutAttr.get(0, strides))
        return memref.reinterpret_cast(kind, ref, [], [], [], [0], shape, strides)


def copy_boxes(ref: Ref, boxes: Boxes, at: Sequence[ArrayLike], tiles: Ref, barrier: Ref, *, mode: str) -> None:
    """Fills each of `tiles` with a box. The first starts `at` there, and the others follow it along the last axis.

    The barrier awaits the bytes, but the warpgroup must still `arrive`. In the `mode` "once" they are the first to
    leave the L2 cache; in "shared" they are not; in "prefetch" they go no further than it, and nothing awaits them.
    """
    size, count, rank = math.prod(boxes.box) * ref.dtype.itemsize, tiles.shape[0], len(at)
    swizzle = boxes.box[-1] * ref.dtype.itemsize == LINE
    place = ", ".join(f"${4 + i}" for i in reversed(range(rank)))
    ptx, source = f"elect.sync _|p, -1; setp.lt.and.u32 p, $3, {count}, p;", f"[$1, {{{place}}}]"
    if mode == "prefetch":
        ptx += f"@p cp.async.bulk.prefetch.tensor.{rank}d.L2.global {source};"
    else:
        ptx += (
            f".reg .b64 policy; createpolicy.fractional.L2::evict_{'first' if mode == 'once' else 'normal'}.b64 policy;"
            f"@p mbarrier.expect_tx.shared.b64 [$2], {size}; @p cp.async.bulk.tensor.{rank}d.shared::cluster.global"
            f".mbarrier::complete_tx::bytes.L2::cache_hint [$0], {source}, [$2], policy;"
        )
    kind = plgpu.RefType(swizzled(tiles.dtype)) if swizzle else PLAIN

    @inline((ref, INPUT), (tiles, kind), (barrier, PLAIN), *((jnp.int32(i), SCALAR) for i in at))
    def _(ctx: Any, ref: Any, tiles: Any, barrier: Any, *at: Any) -> None:
        # Mosaic's own copy takes no cache hint.
        tensor = ctx._get_tma_desc(ref, (_Strided(boxes),), None, boxes.box, LINE if swizzle else None, None)
        *outer, column = (next(each(i)) for i in at)
        for first in range(0, count, 4):  # a box for each warp
            box = Word(mgpu.warp_idx(sync=True)) % 4 + first
            operands = shared_address(tiles) + box * size, Word(tensor), shared_address(barrier), box
            asm(ptx, *(x.value for x in (*operands, *outer, column + box * boxes.box[-1])))


def _counter(counters: ir.Value, which: int) -> ir.Value:
    return global_address(counters, Word(mgpu.c(which, word_type())), LINE).value


def count_up(counters: Ref, which: int) -> None:
    """Adds 1, once all that this warpgroup has stored can be seen by the other blocks."""

    @inline((counters, PLAIN))
    def _(_ctx: Any, counters: Any) -> None:
        mgpu.warpgroup_barrier()
        ptx = "setp.eq.u32 p, $0, 0; @p red.release.gpu.global.add.u32 [$1], 1;"
        asm(ptx, thread().value, _counter(counters, which))


def await_count(counters: Ref, which: int, count: int) -> None:
    """If the other blocks never run, the kernel fails in the end, so that it does not hang the card."""
    ptx = (
        ".reg .b32 seen, polls; mov.b32 polls, 0; setp.ne.u32 p, $0, 0; @p bra DONE;"
        f"AGAIN: add.u32 polls, polls, 1; setp.eq.u32 p, polls, {_PATIENCE}; @p trap;"
        f"ld.acquire.gpu.global.u32 seen, [$1]; setp.lt.u32 p, seen, {count}; @p bra AGAIN; DONE:"
    )

    @inline((counters, PLAIN))
    def _(_ctx: Any, counters: Any) -> None:
        asm(ptx, thread().value, _counter(counters, which))
        mgpu.warpgroup_barrier()
        asm("fence.proxy.async.global;")


def widen_levels(tile: Ref, first: int, groups: Ref, dtype: Any, later: Ref = None) -> Float[Array, "64 64"]:
    """64 inputs from `first` on, of a tile of int8, or of int4 with each row's scale and zero point in `groups`.

    Where groups are of 32 inputs, those of the last 32 are in `later`.
    A register holds two adjacent inputs. Their bits go into the mantissas of a constant, which is then taken away.
    """
    result, bf16 = plgpu.ShapeDtypeStruct((64, 64), jnp.dtype(dtype), MATRIX), dtype == jnp.bfloat16
    kind, constant = ("bf16x2", 0x43004300) if bf16 else ("f16x2", 0x64006400)  # 128 or 1,024, whose last bit is 1
    masked = f"lop3.b32 {{}}, $0, {{}}, {constant}, 0xea;".format  # (a & b) | c
    # The sign bit is worth -128.
    int8 = ".reg .b32 sign; ld.shared.u16 $0, [$1]; prmt.b32 $0, $0, 0, 0x4140;"
    int8 += f"{masked('sign', 0x00800080)} {masked('$0', 0x007F007F)} sub.{kind} $0, $0, sign;"
    int4 = f"shr.u32 $0, $1, SHIFT; {masked('$0', 0x000F000F)} sub.{kind} $0, $0, $2; mul.{kind} $0, $0, $3;"
    zero_and_scale = (
        f"ld.shared.b32 $1, [$2]; prmt.b32 $0, $1, {constant}, 0x5050; and.b32 $1, $1, 0xffffff00;"
        f"cvt.rn.{kind}.f32 $1, $1, $1;"
    )
    source = tile, plgpu.RefType(swizzled(tile.dtype))

    def from_int8(_ctx: Any, tile: Any) -> Any:
        line = thread() % 32 // 4
        start = shared_address(tile) + ((thread() // 32 * 16 + line) * LINE + line * 16 + thread() % 4 * 2)
        places = [
            (start ^ at // 16 * 16) + (at % 16 + low) for at in range(first, first + 64, 8) for low in (0, 8 * LINE)
        ]
        return array_of([asm(int8, place.value, results=1) for place in places], result)

    def from_int4(_ctx: Any, tile: Any, *groups: Any) -> Any:
        lane, top = thread() % 32, thread() // 32 * 16
        at = (shared_address(tile) + (top + lane % 16) * LINE + (lane // 16 * 16 ^ lane % 8 * 16)) ^ first // 2
        words = asm("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", at.value, results=4)
        rows = [shared_address(group) + (top + lane // 4) * 4 for group in groups]
        factors = [asm(zero_and_scale, (row + 32 * low).value, results=2) for row in rows for low in (0, 1)]
        places = itertools.product((0, 2), range(0, 16, 4), (0, 1))
        pairs = [
            asm(int4.replace("SHIFT", str(bit)), words[run + low], *factors[(run + low) % len(factors)], results=1)
            for run, bit, low in places
        ]
        return array_of(pairs, result)

    if groups is None:
        return inline(source, result=result)(from_int8)
    return inline(source, *((ref, PLAIN) for ref in (groups, later) if ref is not None), result=result)(from_int4)


multiply = plgpu.wgmma


def swiglu(x: Float32[Array, "64 n"]) -> Float32[Array, "64 n"]:
    """Each 16 rows are 8 of the gate and 8 of the other half, and become their result twice. One thread holds both."""
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, MATRIX)
    ptx = (
        f".reg .f32 s; mul.f32 s, $1, {-math.log2(math.e)}; ex2.approx.ftz.f32 s, s; add.f32 s, s, 1.0;"
        "rcp.approx.ftz.f32 s, s; mul.f32 s, s, $1; mul.f32 $0, s, $2;"
    )

    @inline((x, MATRIX), result=result)
    def gated(_ctx: Any, x: Any) -> Any:
        registers = [[asm(ptx, *pair, results=1)[0] for pair in pairs] for pairs in _eights(x)]
        return array_of([register for register in registers for _ in range(2)], result)

    return gated


def _eights(x: mgpu.FragmentedArray) -> list[list[tuple[ir.Value, ir.Value]]]:
    """For each 8 columns, this thread's two: their elements in its row, and in the one 8 below."""
    return [list(zip(words_of(top), words_of(low), strict=True)) for top, low in x.registers.reshape(-1, 2)]


def store_transposed(
    ref: Ref, width: int, row: ArrayLike, column: ArrayLike, x: Float32[Array, "64 n"], *, gated: bool
) -> None:
    """Stores `x.T` from there on, in 16-bit rows of an even `width`, which cuts it. Of `swiglu`'s rows it stores half.

    Each warp transposes first, so that a store fills whole sectors of the cache.
    """
    lanes = 4 if gated else 8  # that store one row's columns
    ptx = (
        f".reg .b32 pair; cvt.rn.{HALVES[ref.dtype.name]}x2.f32 pair, $3, $2; setp.lt.u32 p, $0, {width};"
        "movmatrix.sync.aligned.m8n8.trans.b16 pair, pair; @p st.global.b32 [$1], pair;"
    )

    @inline((ref, PLAIN), (jnp.int32(row), SCALAR), (jnp.int32(column), SCALAR), (x, MATRIX))
    def _(_ctx: Any, ref: Any, row: Any, column: Any, x: Any) -> None:
        at = next(each(column)) + (thread() // 32 * lanes + thread() % lanes) * 2
        start = global_address(ref, next(each(row)) + thread() % 32 // lanes * (lanes // 4), 2 * width, at * 2)
        for eight, (even, odd) in enumerate(_eights(x)):
            for later, pair in enumerate([(even[0], odd[0])] if gated else [even, odd]):
                asm(ptx, at.value, (start + (8 * eight + later) * 2 * width).value, *pair)
