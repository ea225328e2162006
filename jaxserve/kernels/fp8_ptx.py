"""Reads tiles of an FP8 cache as `ptx.copy_rows` leaves them. `emulated` has the same functions for the interpreter.

A warp only ever reads the rows that it copied, so none waits for another. Those are 4 of each 16.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from jaxserve.kernels.inline import PLAIN, SWIZZLED, Word, array_of, asm, inline, shared_address, thread, words_of
from jaxserve.kernels.layouts import MATRIX, PIECE, Ref
from jaxserve.kernels.ptx import HALVES, raw_address, tile_address


def _widener(stored: Any, dtype: Any, hopper: bool) -> Callable[[Any], list[Any]]:
    """Turns a word of four values into two of two, exactly.

    Where no instruction does it, moving their bits into place leaves only the exponent's bias to correct.
    """
    if dtype == jnp.float16 and stored == jnp.float8_e5m2:  # it is the high byte of a float16
        halves = [f"prmt.b32 $0, $1, 0, {pair};" for pair in ("0x1404", "0x3424")]
    elif dtype == jnp.float16 and hopper:
        halves = [f".reg .b16 a, b; mov.b32 {{a, b}}, $1; cvt.rn.f16x2.e4m3x2 $0, {half};" for half in "ab"]
    else:
        narrow, wide, both = jnp.finfo(stored), jnp.finfo(dtype), 0x10001
        shift, factor = wide.nmant - narrow.nmant, np.array(2.0 ** (narrow.minexp - wide.minexp), dtype).view(np.uint16)
        halves = [
            f".reg .b32 f, z; mov.b32 f, {int(factor) * both}; mov.b32 z, {0x8000 * both}; prmt.b32 $0, $1, 0, {pair};"
            f"shl.b32 $0, $0, {shift}; and.b32 $0, $0, {(0x8000 | 0x7F << shift) * both};"
            f"fma.rn.{HALVES[dtype.name]}x2 $0, $0, f, z;"
            for pair in ("0x9180", "0xb3a2")  # each takes two bytes and extends their signs
        ]
    return lambda word: [asm(half, word, results=1)[0] for half in halves]


def _load(address: Word, count: int) -> list[Any]:
    words = ", ".join(f"${i}" for i in range(count))
    return asm(f"ld.shared.v{count}.b32 {{{words}}}, [${count}];", address.value, results=count)


def _store(address: Word, words: Sequence[Any]) -> None:
    asm("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", address.value, *words)


def widen(raw: Ref, tile: Ref, *, hopper: bool) -> None:
    """Converts a raw tile into a 16-bit one."""
    (rows, columns), pitch, convert = tile.shape, raw.shape[1], _widener(raw.dtype, tile.dtype, hopper)

    @inline((raw, PLAIN), (tile, SWIZZLED))
    def _(_ctx: Any, raw: Any, tile: Any) -> None:
        places = itertools.product(range(0, rows, PIECE), range(0, columns, 64))
        for batch in itertools.batched(places, 8):  # loads first, to overlap their latency
            loaded = [_load(raw_address(raw, pitch, 8, column) + row * pitch, 2) for row, column in batch]
            for (row, column), words in zip(batch, loaded, strict=True):
                to = tile_address(tile, columns) + (row * columns * 2 + column * 16)
                _store(to, [pair for word in words for pair in convert(word)])


def _mma(dtype: Any, acc: Sequence[Any], a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    kind, operands = HALVES[dtype.name], "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    return asm(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};", *a, *b, *acc, results=4)


def _own_row(raw: Any, pitch: int, key: Word, byte: Word) -> Word:
    """Where a byte is, of one of the first 8 of this warp's keys. The other 8 are 32 rows further."""
    return (shared_address(raw) + (key // 4 * PIECE + thread() // 32 * 4 + key % 4) * pitch + byte) ^ key % 2 * 64


def _row_chunk(tile: Any, columns: int, eights: Word, half: int) -> Word:
    """In a swizzled tile: one half of the 32 bytes that this thread has of a row's first 64 columns."""
    line = thread() % 32 // 4
    return shared_address(tile) + eights * (16 * columns) + line * 128 + ((thread() % 4 * 2 + half) ^ line) * 16


def dealt_scores(q: Ref, raw: Ref) -> Float32[Array, "64 16"]:
    """Each warp takes the first 16 rows of `q` against its own 16 keys.

    A thread has 16 adjacent columns of both, since any order of them gives the same sums.
    """
    result, dtype, columns, pitch = (
        plgpu.ShapeDtypeStruct((64, 16), jnp.dtype("float32"), MATRIX),
        q.dtype,
        q.shape[1],
        raw.shape[1],
    )
    convert = _widener(raw.dtype, dtype, hopper=True)

    @inline((q, SWIZZLED), (raw, PLAIN), result=result)
    def scores(_ctx: Any, q: Any, raw: Any) -> Any:
        zero = thread() * 0
        sums = [[zero.value] * 4] * 2
        chunks = [_row_chunk(q, columns, zero, half) for half in (0, 1)]
        for column in range(0, columns, 64):
            keys = _own_row(raw, pitch, thread() % 32 // 4, thread() % 4 * 16 + column)
            loaded = [_load(keys + row * pitch, 4) for row in (0, 32)]
            top, bottom = (
                [word for at in chunks for word in _load(at + 16 * (column + below), 4)] for below in (0, columns)
            )
            for i, eighth in itertools.product(range(4), range(2)):
                left = top[2 * i], bottom[2 * i], top[2 * i + 1], bottom[2 * i + 1]
                sums[eighth] = _mma(dtype, sums[eighth], left, convert(loaded[eighth][i]))
        return array_of([pair for words in sums for pair in itertools.batched(words, 2)], result)

    return scores


def dealt_accumulate(
    acc: Float32[Array, "64 dim"], weights: Float[Array, "64 16"], raw: Ref
) -> Float32[Array, "64 dim"]:
    """Each warp adds its weights times its own values. Of each 64 columns, 8i + j of `acc` stands for 8j + i."""
    result, dtype, pitch = plgpu.ShapeDtypeStruct(acc.shape, acc.dtype, MATRIX), weights.dtype, raw.shape[1]
    convert = _widener(raw.dtype, dtype, hopper=True)

    @inline((acc, MATRIX), (weights, MATRIX), (raw, PLAIN), result=result)
    def total(_ctx: Any, acc: Any, weights: Any, raw: Any) -> Any:
        def zipped(even: Sequence[Any], odd: Sequence[Any]) -> list[Any]:
            """For each of 8 columns, two keys' values."""
            places = itertools.product(zip(even, odd, strict=True), ("0x5140", "0x7362"))
            words = [asm(f"prmt.b32 $0, $1, $2, {bytes_};", *keys, results=1)[0] for keys, bytes_ in places]
            return [pair for word in words for pair in convert(word)]

        sums = iter(itertools.batched((word for register in acc.registers.flat for word in words_of(register)), 4))
        left, out = [words_of(register)[0] for register in weights.registers.flat], []
        for column in range(0, result.shape[1], 64):
            keys = [_own_row(raw, pitch, thread() % 4 * 2 + odd, thread() % 32 // 4 * 8 + column) for odd in (0, 1)]
            loaded = [[_load(key + row * pitch, 2) for key in keys] for row in (0, 32)]
            for right in zip(*(zipped(*pair) for pair in loaded), strict=True):
                out += _mma(dtype, next(sums), left, right)
        return array_of(list(itertools.batched(out, 2)), result)

    return total


def store_dealt(acc: Float32[Array, "64 dim"], tile: Ref) -> None:
    """Rounds the result of `dealt_accumulate`, and stores it with its columns in order."""
    columns, ptx = tile.shape[1], f"cvt.rn.{HALVES[tile.dtype.name]}x2.f32 $0, $2, $1;"

    @inline((acc, MATRIX), (tile, SWIZZLED))
    def _(_ctx: Any, acc: Any, tile: Any) -> None:
        for (part, bottom), half in itertools.product(np.ndindex(columns // 64, 2), (0, 1)):
            values = [words_of(register)[half] for register in acc.registers.reshape(-1, 8, 2)[part, :, bottom]]
            to = _row_chunk(tile, columns, thread() // 32 * 2 + bottom, half) + part * 1024
            _store(to, [asm(ptx, *pair, results=1)[0] for pair in itertools.batched(values, 2)])
