"""The decode body: one warpgroup that streams keys through shared memory with `cp.async` and does its own arithmetic.

It is bound by memory, so two blocks share an SM and neither has a loader. On Ampere it also serves long chunks.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxserve.kernels import matmul
from jaxserve.kernels.dealt import Dealt
from jaxserve.kernels.layouts import MATRIX, MATRIX_ROW, PIECE, ROW_INDEX, Ref, full
from jaxserve.kernels.plan import Item
from jaxserve.kernels.tile import K, Softmax, Tile, V
from jaxserve.kernels.tiling import Target, Tiling, tiles


def scratch(tiling: Tiling, dim: int, dtype: Any, cache_dtype: Any, *, deals: bool = False) -> list[Any]:
    """Queries, the ring of keys and values, the widened step of an FP8 cache, and room to join a dealt item."""
    widened = None if cache_dtype == dtype else tiles(2, tiling.keys, dim, dtype=dtype)
    ring = tiles(tiling.stages, 2, tiling.keys, dim, dtype=cache_dtype)
    logs = plgpu.SMEM((tiling.rows,), jnp.float32) if deals else None
    return [tiles(tiling.rows, dim, dtype=dtype), ring, widened, logs]


def body(
    target: Target,
    tile: Tile,
    advance: Callable[[Array, Item, Array], Array],
    out: Ref,
    partials: tuple[Ref, Ref] | None,
    smem: list[Ref],
) -> None:
    """Works through a list from this block's cursor.

    An item with only some of its keys goes to `partials`: its rows, and the log2 of each one's sum of weights.
    """
    (queries, ring, widened, logs), ops, fp8_ops, refs = smem, target.ops, target.fp8_ops, tile.refs
    stages, dealt = ring.shape[0], Dealt(**vars(tile))

    def attend(item: Item, head: Array) -> None:
        steps = tile.steps(item)

        def locate(step: ArrayLike) -> Array:
            return tile.pages(item, step, item.stop)

        def fetch(step: ArrayLike, pages: Array) -> None:
            @pl.when(step < steps)
            def _() -> None:
                slot, rows = lax.rem(step, stages), tile.key_rows(item, head, step, item.stop, pages)
                for which, cache in ((K, refs.k_cache), (V, refs.v_cache)):
                    ops.copy_rows(cache, rows, ring.at[slot, which], once=partials is not None)

            ops.commit_copies()

        def share() -> None:
            if target.hopper:
                ops.publish_tiles()
            ops.sync_warpgroup()

        def widen(step: ArrayLike, which: int) -> None:
            """An FP8 step's values are widened under its first matmul, and the next step's keys under its second."""
            if widened is not None:
                if which == K:
                    ops.wait_copies(stages - 2)
                fp8_ops.widen(ring.at[lax.rem(step, stages), which], widened.at[which], hopper=target.hopper)

        def fold(factors: tuple, step: Array, state: tuple[Array, Softmax, Array]) -> tuple[Array, Softmax, Array]:
            acc, softmax, pages = state
            if widened is None:
                ops.wait_copies(stages - 2)
            share()  # also: every warp is done with the step before, whose slot is refilled now
            following = locate(step + stages)  # first, or it would queue behind the copies
            fetch(step + (stages - 1), pages)
            kv = ring.at[lax.rem(step, stages)] if widened is None else widened
            scores = matmul.scores(target, queries, kv.at[K], lambda: widen(step, V))
            weights, decay, softmax = tile.weigh(scores, softmax, item, step, factors)
            if widened is not None:
                share()
            acc, weights = decay.apply(acc), weights.astype(out.dtype)
            return matmul.accumulate(target, acc, weights, kv.at[V], lambda: widen(step + 1, K)), softmax, following

        def fold_dealt(
            factors: tuple, step: Array, state: tuple[Array, Softmax, Array]
        ) -> tuple[Array, Softmax, Array]:
            (acc, softmax, pages), kv = state, ring.at[lax.rem(step, stages)]
            following = locate(step + stages)
            fetch(step + (stages - 1), pages)
            ops.wait_copies(stages - 1)
            scores = fp8_ops.dealt_scores(queries, kv.at[K])
            weights, decay, softmax = dealt.weigh(scores, softmax, item, step, factors)
            return fp8_ops.dealt_accumulate(decay.apply(acc), weights.astype(out.dtype), kv.at[V]), softmax, following

        def run(fold: Callable) -> tuple[Array, Softmax]:
            return lax.fori_loop(0, steps, fold, (full(queries.shape, 0, MATRIX), tile.empty(), ahead[-1]))[:2]

        def store(rows: Array, log: Callable[[], Array], layout: Any) -> None:
            own = dataclasses.replace(tile, rows=len(rows))
            pl.when(item.to < 0)(lambda: ops.store_rows(out, own.query_rows(item.token, item, head), 0, rows))
            if partials is not None:

                @pl.when(item.to >= 0)
                def _() -> None:
                    ops.store_rows(partials[0], own.query_rows(item.to, item, head), 0, rows)
                    ops.store_entries(partials[1], own.query_rows(item.to, item, head, layout), log(), layout)

        def by_tile() -> None:
            widen(0, K)
            acc, softmax = run(functools.partial(fold, tile.factors(head)))
            store(tile.normalised(acc, softmax, queries), lambda: softmax.log, MATRIX_ROW)

        def by_warps() -> None:
            ops.wait_copies(stages - 1)
            ops.sync_warpgroup()
            rows, log = dealt.joined(fp8_ops, *run(functools.partial(fold_dealt, dealt.factors(head))), queries, logs)
            store(rows, lambda: log, ROW_INDEX)

        ahead = [locate(step) for step in range(stages)]
        ops.copy_rows(refs.q, tile.query_rows(item.token, item, head), queries)
        if logs is not None:
            ops.commit_copies()
        for step in range(stages - 1):
            fetch(step, ahead[step])
        if logs is None:
            by_tile()
        else:
            lax.cond(item.tokens * tile.group <= PIECE, by_warps, by_tile)

    def turn(state: tuple[Array, Item, Array]) -> tuple[Array, Item, Array]:
        cursor = advance(*state)
        following = tile.read(cursor)
        attend(*state[1:])
        return cursor, *following

    cursor = lax.axis_index("block")
    lax.while_loop(lambda state: state[1].tokens > 0, turn, (cursor, *tile.read(cursor)))
