"""The prefill body, for Hopper: one warpgroup loads keys and values, and one or two compute 64 rows each.

A block stays on its SM and works through its items, so the next item's loads overlap this one's end. One worker's
softmax overlaps the other's matmuls. Making them take turns, or holding the softmax ahead of a wait, gained nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxserve.kernels import matmul
from jaxserve.kernels.layouts import MATRIX, PIECE, Ref, full
from jaxserve.kernels.plan import Item
from jaxserve.kernels.tile import Decay, K, Softmax, Tile, V, divide, snake
from jaxserve.kernels.tiling import Target, Tiling, tiles


class Scratch(NamedTuple):
    queries: Ref  # [workers, 2, 64, dim]: this item's and the next's
    ring: Ref  # [slots, keys, dim]: the stages of keys, then those of values
    raw: Ref  # [2, keys, dim] of FP8, or None
    filled: Ref  # a barrier for each slot of the ring
    freed: Ref


def scratch(target: Target, tiling: Tiling, dim: int, dtype: Any, cache_dtype: Any) -> Scratch:
    # Values are freed a step later than keys, so they get one more slot where no FP8 tile needs the room.
    slots = 2 * tiling.stages + (cache_dtype == dtype)
    return Scratch(
        queries=tiles(tiling.rows // 64, 2, 64, dim, dtype=dtype),
        ring=tiles(slots, tiling.keys, dim, dtype=dtype),
        raw=None if cache_dtype == dtype else tiles(2, tiling.keys, dim, dtype=cache_dtype),
        filled=target.ops.barriers(slots),
        freed=target.ops.barriers(slots),
    )


@dataclasses.dataclass(frozen=True)
class _Ring:
    """Passes tiles from the loader to the workers. `count` numbers a block's steps through all its items."""

    ops: Any
    smem: Scratch
    key_stages: int

    def stages(self, which: int) -> int:
        return self.key_stages if which == K else self.smem.ring.shape[0] - self.key_stages

    def place(self, count: Array, which: int) -> tuple[Array, Array]:
        """The slot, and how often it was used before."""
        lap = divide(count, self.stages(which))
        return which * self.key_stages + count - lap * self.stages(which), lap

    def tile(self, count: Array, which: int) -> Ref:
        return self.smem.ring.at[self.place(count, which)[0]]

    def filled(self, count: Array, which: int) -> tuple[Ref, Array]:
        """The barrier and its phase."""
        slot, lap = self.place(count, which)
        return self.smem.filled.at[slot], lap

    def claim(self, count: Array, which: int) -> Ref:
        slot, lap = self.place(count, which)
        pl.when(lap > 0)(lambda: self.ops.wait(self.smem.freed.at[slot], lap - 1))
        return self.smem.ring.at[slot]

    def free(self, count: Array, which: int) -> None:
        self.ops.arrive(self.smem.freed.at[self.place(count, which)[0]])

    def drain(self, count: Array) -> None:
        """Awaits every arrival, so that none is pending when the block ends."""
        for which in (K, V):
            for ahead in range(self.stages(which)):
                self.claim(count + ahead, which)


def warpgroups(target: Target, tiling: Tiling) -> int:
    """The interpreter gets one, which plays every part in turn: its threads can deadlock on a small host or a GPU."""
    return 1 if target.interpret else tiling.rows // 64 + 1


def body(target: Target, tile: Tile, tiling: Tiling, out: Ref, smem: Scratch, then: Callable[[Array], None]) -> None:
    """Each worker calls `then` with its number when it has no more items."""
    workers, warpgroup = tiling.rows // 64, lax.axis_index("warpgroup")
    ring = _Ring(target.ops, smem, tiling.stages)

    def work(worker: Array, done: Array) -> Array:
        done = _compute(target, dataclasses.replace(tile, first_row=worker * 64), tiling, ring, out, worker, done)
        then(worker)
        return done

    if target.interpret:
        ring.drain(lax.fori_loop(0, workers, work, jnp.int32(0)))
        return
    target.ops.init_barriers((smem.filled, 1), (smem.freed, workers))

    @pl.when(warpgroup == workers)
    def _() -> None:
        if workers == 2:
            plgpu.set_max_registers(56, action="decrease")
        ring.drain(_load_all(target, tile, tiling, ring))

    @pl.when(warpgroup < workers)
    def _() -> None:
        if workers == 2:
            plgpu.set_max_registers(224, action="increase")
        work(warpgroup, jnp.int32(0))


def _load_all(target: Target, tile: Tile, tiling: Tiling, ring: _Ring) -> Array:
    def turn(state: tuple[Array, Array, Item, Array]) -> tuple[Array, Array, Item, Array]:
        done, cursor, item, head = state
        cursor, steps = snake(cursor, tiling.blocks), tile.steps(item)
        following = tile.read(cursor)
        pl.loop(0, steps)(lambda step: _load(target, tile, ring, item, head, step, done + step))
        return done + steps, cursor, *following

    cursor = lax.axis_index("block")
    return lax.while_loop(lambda state: state[2].tokens > 0, turn, (jnp.int32(0), cursor, *tile.read(cursor)))[0]


def _load(target: Target, tile: Tile, ring: _Ring, item: Item, head: Array, step: Array, count: Array) -> None:
    ops, raw, caches = tile.ops, ring.smem.raw, (tile.refs.k_cache, tile.refs.v_cache)
    rows = tile.key_rows(item, head, step, item.length, tile.pages(item, step, item.length))

    def by_pieces() -> None:
        for which in (K, V):
            ops.copy_pieces(caches[which], rows, ring.claim(count, which), ring.filled(count, which)[0])

    def by_rows() -> None:
        """Serves any shape, and zeroes the slots past a sequence's end: a weight of zero does not silence a NaN."""
        for which in (K, V):
            ops.copy_rows(caches[which], rows, ring.claim(count, which) if raw is None else raw.at[which])
            ops.commit_copies()
        for which in (K, V):
            ops.wait_copies(V - which)
            if raw is not None:
                target.fp8_ops.widen(raw.at[which], ring.claim(count, which), hopper=True)
            ops.publish_tiles()
            ops.sync_warpgroup()
            ops.arrive(ring.filled(count, which)[0])

    if raw is None and caches[K].shape[-1] % 64 == 0 and tile.page_size % PIECE == 0:
        lax.cond(item.start + (step + 1) * tile.keys <= item.length, by_pieces, by_rows)
    else:
        by_rows()


def _compute(target: Target, tile: Tile, tiling: Tiling, ring: _Ring, out: Ref, worker: Array, done: Array) -> Array:
    """Takes and returns the count of steps."""
    ops, buffers = target.ops, ring.smem.queries.at[worker]

    def fetch_queries(item: Item, head: Array, side: Array) -> None:
        ops.copy_rows(tile.refs.q, tile.query_rows(item.token, item, head), buffers.at[side])
        ops.commit_copies()

    def turn(state: tuple[Array, Array, Array, Item, Array]) -> tuple[Array, Array, Array, Item, Array]:
        done, side, cursor, item, head = state
        cursor, steps, queries = snake(cursor, tiling.blocks), tile.steps(item), buffers.at[side]
        following, factors = tile.read(cursor), tile.factors(head)

        def keys(step: Array) -> Ref:
            if target.interpret:
                _load(target, tile, ring, item, head, step, done + step)
            ops.wait(*ring.filled(done + step, K))
            return ring.tile(done + step, K)

        def fold(step: Array, state: tuple[Array, Array, Softmax]) -> tuple[Array, Array, Softmax]:
            """This step's scores and the values of the step before."""
            (acc, weights, softmax), count = state, done + step
            values = ring.filled(count - 1, V)

            def use(scores: Array) -> tuple[Array, Decay, Softmax]:
                ring.free(count, K)
                return tile.weigh(scores, softmax, item, step, factors)

            acc, (weights, decay, after) = matmul.overlapped(
                target, queries, keys(step), acc, weights, ring.tile(count - 1, V), lambda: ops.wait(*values), use
            )
            ring.free(count - 1, V)
            weights = weights.astype(out.dtype)
            return decay.apply(acc), weights, after

        ops.wait_copies(0)
        ops.publish_tiles()
        ops.sync_warpgroup()
        scores = matmul.scores(target, queries, keys(jnp.int32(0)), lambda: fetch_queries(*following, 1 - side))
        ring.free(done, K)
        weights, _, softmax = tile.weigh(scores, tile.empty(), item, 0, factors)
        start = full(queries.shape, 0, MATRIX), weights.astype(out.dtype), softmax
        acc, weights, softmax = lax.fori_loop(1, steps, fold, start)
        last = done + steps - 1
        ops.wait(*ring.filled(last, V))
        acc = matmul.accumulate(target, acc, weights, ring.tile(last, V))
        ring.free(last, V)
        ops.store_rows(out, tile.query_rows(item.token, item, head), 0, tile.normalised(acc, softmax, queries))
        return done + steps, 1 - side, cursor, *following

    cursor, side = lax.axis_index("block"), jnp.int32(0)
    first = tile.read(cursor)
    pl.when(first[0].tokens > 0)(lambda: fetch_queries(*first, side))
    done = lax.while_loop(lambda state: state[3].tokens > 0, turn, (done, side, cursor, *first))[0]
    ops.wait_copies(0)
    return done
