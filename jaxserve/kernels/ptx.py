"""The operations that Pallas lacks, in inline PTX. `emulated` has the same functions for the interpreter.

Most move rows between a tile and an array in global memory, whose leading axes count as one. An index outside the
array reads zeros and writes nothing, so ragged edges and unused slots need no other care. Addresses are 64 bits.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxlib.mlir import ir
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jaxserve.kernels.inline import (
    INPUT,
    PLAIN,
    SCALAR,
    SWIZZLED,
    Word,
    array_of,
    asm,
    each,
    emit,
    global_address,
    inline,
    shared_address,
    thread,
    word_type,
    words_of,
)
from jaxserve.kernels.layouts import MATRIX, PIECE, ROW_INDEX, ROWS, Ref


def tile_address(tile: ir.Value, columns: int) -> Word:
    """This thread's first 16 bytes of a swizzled tile. The next are 1,024 further for each 64 columns.

    The swizzle comes last so that ptxas cannot move the tile's base into a uniform register: version 13.0 then
    encodes a `cp.async` with a cache hint as an illegal instruction.
    """
    row, chunk = thread() // 8, thread() % 8
    return (shared_address(tile) + row // 8 * (16 * columns) + row % 8 * 128 + chunk * 16) ^ row % 8 * 16


def raw_address(raw: ir.Value, pitch: int, size: int, first: int) -> Word:
    """This thread's `size` bytes from byte `first` on. Odd rows swap each 128 bytes' halves, against bank conflicts."""
    row = thread() // 8
    return (shared_address(raw) + row * pitch + thread() % 8 * size + first) ^ row % 2 * 64


HALVES = {"bfloat16": "bf16", "float16": "f16"}


def load_entries(ref: Ref, index: Int[Array, " *n"], layout: Any) -> Shaped[Array, " *n"]:
    """Reads entries of the flattened array. They have 32 bits, or are 16-bit floats, which come as float32."""
    half, size = HALVES.get(ref.dtype.name), ref.dtype.itemsize
    result = plgpu.ShapeDtypeStruct(index.shape, jnp.dtype("float32") if half else ref.dtype, layout)
    load = f".reg .b16 h; @p ld.global.b16 h, [$2]; @p cvt.f32.{half} $0, h;" if half else "@p ld.global.b32 $0, [$2];"
    ptx = f"setp.lt.u32 p, $1, {math.prod(ref.shape)}; mov.b32 $0, 0; {load}"

    @inline((ref, INPUT), (index, layout), result=result)
    def entries(_ctx: Any, ref: Any, index: Any) -> Any:
        def entry(i: ir.Value) -> ir.Value:
            return asm(ptx, i, global_address(ref, Word(i), size).value, results=1)[0]

        return array_of([[entry(i) for i in words_of(register)] for register in index.registers.flat], result)

    return entries


def store_entries(ref: Ref, index: Int[Array, " n"], values: Shaped[Array, " n"], layout: Any) -> None:
    """Writes entries of the flattened array, which have 32 bits."""
    ptx = f"setp.lt.u32 p, $0, {math.prod(ref.shape)}; @p st.global.b32 [$1], $2;"

    @inline((ref, PLAIN), (index, layout), (values, layout))
    def _(_ctx: Any, ref: Any, index: Any, values: Any) -> None:
        for i, value in zip(each(index), each(values), strict=True):
            asm(ptx, i.value, global_address(ref, i, 4).value, value.value)


def _chunks(like: Ref, ref: ir.Value, index: Any, column: Any, columns: int) -> Iterator[tuple[Any, Any, Any]]:
    """The row, column and address of each 8 elements that this thread holds."""
    size, dim = like.dtype.itemsize, like.shape[-1]
    for row in each(index):
        for tile in range(0, columns, 64):
            at = next(each(column)) + thread() % 8 * 8 + tile
            yield row.value, at.value, global_address(ref, row, dim * size, at * size).value


def _inside(ref: Ref, row: int) -> str:
    """Sets p if operands `row` and `row + 1` are a row and a column of the array."""
    return f"setp.lt.u32 p, ${row}, {math.prod(ref.shape[:-1])}; setp.lt.and.u32 p, ${row + 1}, {ref.shape[-1]}, p;"


def load_rows(ref: Ref, index: Int[Array, " n"], column: ArrayLike, columns: int) -> Shaped[Array, "n columns"]:
    result, n = plgpu.ShapeDtypeStruct((len(index), columns), ref.dtype, ROWS), 2 * ref.dtype.itemsize
    ptx, most = _inside(ref, n) + "".join(f"mov.b32 ${i}, 0; " for i in range(n)), min(n, 4)
    for first in range(0, n, most):
        words = ", ".join(f"${first + i}" for i in range(most))
        ptx += f"@p ld.global.v{most}.b32 {{{words}}}, [${n + 2}+{4 * first}];"

    @inline((ref, INPUT), (index, ROW_INDEX), (jnp.int32(column), SCALAR), result=result)
    def rows(_ctx: Any, *args: Any) -> Any:
        return array_of([asm(ptx, *chunk, results=n) for chunk in _chunks(ref, *args, columns)], result)  # type: ignore[call-arg]

    return rows


def store_rows(ref: Ref, index: Int[Array, " n"], column: ArrayLike, values: Shaped[Array, "n columns"]) -> None:
    n, columns = 2 * ref.dtype.itemsize, values.shape[1]
    ptx = f"{_inside(ref, 0)} @p st.global.v{n}.b32 [$2], {{{', '.join(f'${i + 3}' for i in range(n))}}};"

    @inline((ref, PLAIN), (index, ROW_INDEX), (jnp.int32(column), SCALAR), (values, ROWS))
    def _(_ctx: Any, array: Any, index: Any, column: Any, values: Any) -> None:
        for chunk, register in zip(_chunks(ref, array, index, column, columns), values.registers.flat, strict=True):
            asm(ptx, *chunk, *words_of(register))


def copy_rows(ref: Ref, index: Int[Array, " n"], tile: Ref, *, once: bool = False) -> None:
    """Starts `cp.async` copies into a swizzled 16-bit tile or a raw FP8 one. Spare columns get zeros.

    Rows that are read only `once` are the first to leave the L2 cache.
    """
    raw, rows = ref.dtype.itemsize == 1, math.prod(ref.shape[:-1])
    row_bytes, pitch = ref.shape[-1] * ref.dtype.itemsize, tile.shape[1] * ref.dtype.itemsize
    size = 8 if row_bytes % 16 else 16
    copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B [$0], [$1], {size}, n;"
    if once:
        hinted = copy.replace(".L2::", ".L2::cache_hint.L2::").replace(" n;", " n, policy;")
        copy = f".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; {hinted}"

    @inline((ref, INPUT), (index, ROW_INDEX), (tile, PLAIN if raw else SWIZZLED))
    def _(_ctx: Any, ref: Any, index: Any, tile: Any) -> None:
        for piece, row in enumerate(each(index)):
            for first in range(0, pitch, 8 * size):
                byte = thread() % 8 * size + first
                to = raw_address(tile, pitch, size, first) if raw else tile_address(tile, pitch // 2) + first * 8
                edge = f"setp.lt.and.u32 p, $3, {row_bytes}, p;" if first + 8 * size > row_bytes else ""
                operands = to + piece * PIECE * pitch, global_address(ref, row, row_bytes, byte), row, byte
                ptx = f".reg .b32 n; setp.lt.u32 p, $2, {rows}; {edge} selp.b32 n, {size}, 0, p; {copy}"
                asm(ptx, *(operand.value for operand in operands))


def commit_copies() -> None:
    emit("cp.async.commit_group;")


def wait_copies(pending: int) -> None:
    """Waits for this warp's copies, but for the last `pending` commits."""
    emit(f"cp.async.wait_group {pending}; bar.warp.sync -1;")


def as_left_operand(x: Shaped[Array, "m k"]) -> Shaped[Array, "m k"]:
    """Renames a matmul's result as the left operand of `plgpu.mma`. No value moves, but Mosaic cannot tell."""
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, plgpu.Layout.MMA_LHS(x.dtype))
    return inline((x, MATRIX), result=result)(lambda _ctx, x: array_of([words_of(r) for r in x.registers.flat], result))


def narrow(x: Float[Array, "m n"], dtype: Any) -> Float[Array, "m n"]:
    """Rounds float32. The card's instruction for FP8 saturates, and keeps a NaN."""
    return x.astype(dtype)


def any_positive(x: Float[Array, "m n"]) -> Bool[Array, ""]:
    """Whether any of this warp's elements is. Warps may get different answers."""

    @inline((x, MATRIX), result=plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), SCALAR))
    def found(_ctx: Any, x: Any) -> Any:
        words = [word.value for word in each(x)]
        tests = "".join(
            f"setp.gt{'.or' if i else ''}.f32 p, ${i + 1}, 0.0{', p' if i else ''};" for i in range(len(words))
        )
        [vote] = asm(f"{tests} vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p;", *words, results=1)
        return mgpu.FragmentedArray.splat(vote, (), is_signed=True)

    return found != 0


def sync_warpgroup() -> None:
    inline()(lambda _ctx: mgpu.warpgroup_barrier())


def publish_tiles() -> None:
    """Lets `wgmma` see what this thread wrote to shared memory."""
    emit("fence.proxy.async.shared::cta;")


def barriers(count: int) -> Any:
    """Scratch for barriers at which one thread of each warp arrives, where Pallas's take all 128."""
    return plgpu.SMEM((count, 2), jnp.int32)


def init_barriers(*groups: tuple[Ref, int]) -> None:
    """Takes (barriers, warpgroups that arrive) pairs. The whole block must call it."""
    for ref, warpgroups in groups:
        inits = "".join(f"@p mbarrier.init.shared.b64 [$0+{8 * i}], {4 * warpgroups};" for i in range(ref.shape[0]))
        ptx = f".reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; {inits}"
        inline((ref, PLAIN))(lambda _ctx, ref, ptx=ptx: asm(ptx, shared_address(ref).value) and None)
    emit("fence.mbarrier_init.release.cluster; bar.sync 0;")


def arrive(barrier: Ref) -> None:
    @inline((barrier, PLAIN))
    def _(_ctx: Any, barrier: Any) -> None:
        asm("elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [$0];", shared_address(barrier).value)


def wait(barrier: Ref, phase: ArrayLike) -> None:
    """Waits until the barrier has completed `phase + 1` times."""

    @inline((barrier, PLAIN), (jnp.int32(phase), SCALAR))
    def _(_ctx: Any, barrier: Any, phase: Any) -> None:
        ptx = "AGAIN: mbarrier.try_wait.parity.shared.b64 p, [$0], $1, $2; @!p bra AGAIN;"
        asm(ptx, shared_address(barrier).value, (next(each(phase)) % 2).value, mgpu.c(10_000_000, word_type()))


def copy_pieces(cache: Ref, index: Int[Array, " n"], tile: Ref, barrier: Ref) -> None:
    """`copy_rows`, then `arrive`, by TMA. Each `PIECE` rows must be aligned, adjacent slots of one head."""
    (kv_heads, dim), pieces = cache.shape[1:], len(index) // PIECE

    @inline((cache, INPUT), (index, ROW_INDEX), (tile, SWIZZLED), (barrier, PLAIN))
    def _(ctx: Any, cache: Any, index: Any, tile: Any, barrier: Any) -> None:
        def as_index(x: Word) -> ir.Value:
            return ir.Operation.create("arith.index_castui", [ir.IndexType.get()], [x.value]).result

        leader, warp = mgpu.single_thread_predicate(mgpu.ThreadSubset.WARP), Word(mgpu.warp_idx(sync=True)) % 4
        landed = mgpu.BarrierRef(mgpu.utils.memref_ptr(barrier), mgpu.c(0, word_type()), None, 1)  # type: ignore[arg-type]
        landed.arrive_expect_tx(pieces // 4 * PIECE * dim * 2, predicate=leader)
        rows = [row.value for row in each(index)]
        select = "mov.b32 $0, $2;" + "".join(f"setp.eq.u32 p, $1, {w}; @p mov.b32 $0, ${w + 2};" for w in (1, 2, 3))
        for first in range(0, pieces, 4):  # a piece for each warp
            row = Word(
                asm(select + "shfl.sync.idx.b32 $0, $0, 0, 31, -1;", warp.value, *rows[first : first + 4], results=1)[0]
            )
            ctx.async_copy(
                src_ref=cache,
                dst_ref=mgpu.memref_slice(tile, mgpu.ds(as_index((warp + first) * (PIECE // 8)), PIECE // 8)),
                gmem_slice=(mgpu.ds(as_index(row // (kv_heads * PIECE) * PIECE), PIECE), as_index(row % kv_heads)),
                gmem_transform=mgpu.TileTransform((8, 64)),
                swizzle=128, barrier=landed, arrive=False, predicate=leader,
            )  # fmt: skip
