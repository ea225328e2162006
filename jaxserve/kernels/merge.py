"""Joins the decode body's partial results into the output, and zeroes the padding tokens."""

from typing import Any

import jax.experimental.pallas as pl
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxserve.kernels.layouts import PIECE, ROW_INDEX, ROWS, Ref, arange, full, padded, per_row
from jaxserve.kernels.plan import Parts
from jaxserve.kernels.tile import LOWEST, divide

BATCH = 8  # parts loaded at once: the work is all latency


def tasks(heads: int, dim: int) -> int:
    """For one sequence. A task is `PIECE` heads by 64 columns."""
    return padded(heads, PIECE) // PIECE * (padded(dim) // 64)


def body(ops: Any, parts: Ref, partial: Ref, lse: Ref, out: Ref, *, tile: int, worker: Array, workers: int) -> None:
    """Does one warpgroup's share, out of `workers`. `tile` is the tokens in a decode tile."""
    tokens, heads, dim = out.shape
    each, chunks = tasks(heads, dim), padded(dim) // 64
    padding, seqs = (parts[0, Parts._fields.index(name)] for name in ("padding", "listed"))

    def strided(count: Any) -> Any:
        return pl.loop(0, divide(jnp.maximum(count - worker + (workers - 1), 0), workers))

    @strided(seqs * each)
    def _(turn: Array) -> None:
        task = worker + turn * workers
        seq, column = divide(task, each), lax.rem(task, chunks) * 64
        head = arange(PIECE, ROW_INDEX) + divide(task - seq * each, chunks) * PIECE
        where = Parts(*(parts[seq, i] for i in range(len(Parts._fields))))
        count = where.own_count + where.shared_count

        @pl.loop(0, where.tokens)
        def _(token: Array) -> None:
            def rows(part: Array) -> Array:
                shared = where.shared + (part - where.own_count) * tile
                row = jnp.where(part < where.own_count, where.own + part * tile, shared) + token
                return jnp.where(head < jnp.where(part < count, heads, 0), head + row * heads, -1)

            def fold(batch: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                acc, before, total = state
                indices = [rows(batch * BATCH + i) for i in range(BATCH)]
                logs = [ops.load_entries(lse, index, ROW_INDEX) for index in indices]
                values = [ops.load_rows(partial, index, column, 64) for index in indices]
                logs = [jnp.where(index >= 0, log, -jnp.inf) for index, log in zip(indices, logs, strict=True)]
                top = before
                for log in logs:
                    top = jnp.maximum(top, log)
                decay = jnp.exp2(before - top)
                acc, total = acc * per_row(decay, 64, ROWS), total * decay
                for log, value in zip(logs, values, strict=True):
                    weight = jnp.exp2(log - top)
                    acc, total = acc + value.astype(jnp.float32) * per_row(weight, 64, ROWS), total + weight
                return acc, top, total

            empty = full((PIECE, 64), 0, ROWS), full((PIECE,), LOWEST, ROW_INDEX), full((PIECE,), 0, ROW_INDEX)
            acc, _, total = lax.fori_loop(0, divide(count + (BATCH - 1), BATCH), fold, empty)
            result = (acc * per_row(1 / jnp.maximum(total, 1e-30), 64, ROWS)).astype(out.dtype)
            ops.store_rows(out, jnp.where(head < heads, head + (where.token + token) * heads, -1), column, result)

    @strided(divide((tokens - padding) * heads + (PIECE - 1), PIECE))
    def _(turn: Array) -> None:
        rows = arange(PIECE, ROW_INDEX) + (padding * heads + (worker + turn * workers) * PIECE)
        ops.store_rows(out, rows, 0, full((PIECE, padded(dim)), 0, ROWS, out.dtype))
