"""One tile of queries against its keys: the parts that the decode and prefill bodies share."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxserve.kernels.layouts import MATRIX, MATRIX_ROW, ROW_INDEX, ROWS, Ref, arange, full, per_row
from jaxserve.kernels.plan import Item
from jaxserve.kernels.problem import TREE_SPAN

K, V = 0, 1
LOG2_E = math.log2(math.e)
LOWEST = -1e30  # a finite maximum for rows that have seen no key
SLACK = 6.0  # weights may reach 2**SLACK before the running maximum is raised


class Operands(NamedTuple):
    """A kernel's inputs, as arrays outside it and references inside. An option that is off is None."""

    q: Ref  # [tokens, heads, dim]
    k_cache: Ref  # [slots, kv_heads, dim]
    v_cache: Ref
    page_table: Ref
    items: Ref
    alibi_slopes: Ref
    k_scale: Ref  # [1]
    v_scale: Ref
    hidden: Ref  # [tokens]
    bias: Ref  # [heads, distances]


class Softmax(NamedTuple):
    top: Float[Array, " rows"]  # at most `SLACK` below the largest score so far, in powers of two
    sums: Float[Array, "rows 8"]  # of the weights; each thread adds up its own columns

    @property
    def total(self) -> Float[Array, " rows"]:
        return jnp.maximum(self.sums.sum(axis=1), 1e-30)

    @property
    def log(self) -> Float[Array, " rows"]:
        """Of the sum of the weights, to base 2."""
        return self.top + jnp.log2(self.total)


class Decay(NamedTuple):
    """What a step does to everything summed before it. Most steps do nothing."""

    needed: Bool[Array, ""]
    factor: Float[Array, " rows"]

    def apply(self, acc: Float[Array, "rows n"]) -> Float[Array, "rows n"]:
        return lax.cond(self.needed, lambda: acc * per_row(self.factor, acc.shape[1]), lambda: acc)


def _by_thread(op: Callable[[Array, Array], Array], x: Float[Array, "rows n"]) -> Float[Array, "rows 8"]:
    """Reduces each row as far as is possible with no exchange between threads."""
    return functools.reduce(op, (x[:, i : i + 8] for i in range(0, x.shape[1], 8)))


def divide(x: Array, by: int) -> Array:
    """Floor division of values that are not negative. Unsigned, it needs no correction."""
    return lax.div(x.astype(jnp.uint32), jnp.uint32(by)).astype(jnp.int32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tile:
    """One warpgroup's rows of an item."""

    ops: Any
    refs: Operands
    page_size: int
    scale: float
    windowed: bool
    causal: bool
    sinks: int
    gap_start: int
    deterministic: bool
    rows: int
    keys: int
    first_row: ArrayLike = 0

    @property
    def kv_heads(self) -> int:
        return self.refs.k_cache.shape[1]

    @property
    def group(self) -> int:
        return self.refs.q.shape[1] // self.kv_heads

    def read(self, cursor: Array) -> tuple[Item, Array]:
        """A cursor is `item * kv_heads + head`. Returns both."""
        row = divide(cursor, self.kv_heads)
        last = self.refs.items.shape[0] - 1
        item = Item(*(self.refs.items[jnp.minimum(row, last), i] for i in range(self.refs.items.shape[1])))
        return item, cursor - row * self.kv_heads

    def steps(self, item: Item) -> Array:
        return divide(item.stop - item.start + (self.keys - 1), self.keys)

    def query_rows(self, first_token: Array, item: Item, head: Array, layout: Any = ROW_INDEX) -> Int[Array, " rows"]:
        """Each row's index among `[tokens, heads]`, or -1."""
        token, member = self._split(layout)
        index = (first_token + token) * self.refs.q.shape[1] + member + head * self.group
        return jnp.where(token < item.tokens, index, -1)

    def pages(self, item: Item, step: ArrayLike, stop: Array) -> Int[Array, " keys"]:
        """The page of each of a step's keys before `stop`."""
        key, table = self._keys(item, step), self.refs.page_table
        entry = divide(self._stored(item, key), self.page_size) + item.seq * table.shape[1]
        return self.ops.load_entries(table, jnp.where(self._is_read(item, key, stop), entry, -1), ROW_INDEX)

    def key_rows(self, item: Item, head: Array, step: ArrayLike, stop: Array, pages: Array) -> Int[Array, " keys"]:
        """Each key's index among `[slots, kv_heads]`, or -1 from `stop` on."""
        key = self._keys(item, step)
        stored = self._stored(item, key)
        slot = (pages - divide(stored, self.page_size)) * self.page_size + stored
        return jnp.where(self._is_read(item, key, stop), slot * self.kv_heads + head, -1)

    def _is_read(self, item: Item, key: Int[Array, " keys"], stop: Array) -> Bool[Array, " keys"]:
        if not (self.deterministic and self.windowed):
            return key < stop
        # A whole step may reach back into pages that the sequence has given up.
        return (key < stop) & ((key > item.position - item.window) | (key < self.sinks))

    def _keys(self, item: Item, step: ArrayLike) -> Int[Array, " keys"]:
        return arange(self.keys, ROW_INDEX) + (item.start + step * self.keys)

    def _stored(self, item: Item, key: Int[Array, " keys"]) -> Int[Array, " keys"]:
        """Where in its sequence each of an item's keys is."""
        if item.skipped is None:
            return key
        return jnp.where(key < self.gap_start, key, key + item.skipped)

    def _row(self, layout: Any) -> Int[Array, " rows"]:
        return arange(self.rows, layout) + self.first_row

    def _key_of(self, shape: tuple[int, ...]) -> Int[Array, "rows columns"]:
        """Which of a step's keys each score is of."""
        return plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=MATRIX)

    def _split(self, layout: Any) -> tuple[Array, Array]:
        row = self._row(layout)
        token = divide(row, self.group)
        return token, row - token * self.group

    def _hidden(self, item: Item) -> Int[Array, " rows"]:
        """An item of shared keys, whose tokens lie past its length, hides none."""
        first = jnp.where(item.position + item.tokens <= item.length, item.token, -(2**30))
        return self.ops.load_entries(self.refs.hidden, self._split(MATRIX_ROW)[0] + first, MATRIX_ROW)

    def empty(self) -> Softmax:
        return Softmax(full((self.rows,), LOWEST, MATRIX_ROW), full((self.rows, 8), 0, MATRIX))

    def factors(self, head: Array) -> tuple[float | Array, Array | None, Array | None]:
        """The scores' scale and ALiBi's slopes, in powers of two, and where the middle of each row's bias is."""
        scale = self.scale * LOG2_E * (1.0 if self.refs.k_scale is None else self.refs.k_scale[0])
        slopes, bias = self.refs.alibi_slopes, self.refs.bias
        if slopes is None and bias is None:
            return scale, None, None
        index = self._split(MATRIX_ROW)[1] + head * self.group
        return (
            scale,
            None if slopes is None else self.ops.load_entries(slopes, index, MATRIX_ROW) * LOG2_E,
            None if bias is None else index * bias.shape[1] + bias.shape[1] // 2,
        )

    def weigh(
        self, scores: Float[Array, "rows keys"], softmax: Softmax, item: Item, step: ArrayLike, factors: tuple
    ) -> tuple[Float[Array, "rows keys"], Decay, Softmax]:
        """Returns a step's weights, the decay of what was summed before it, and the new state."""
        (scale, slopes, middle), first, width = factors, item.start + step * self.keys, scores.shape[1]

        def columns() -> Array:
            return self._key_of(scores.shape)

        def own_column() -> Array:
            return self._split(MATRIX_ROW)[0] + (item.position - first)

        def mask(scores: Array) -> Array:
            if self.causal:
                seen = columns() <= per_row(jnp.minimum(own_column(), item.stop - 1 - first), width)
            else:
                seen = columns() < item.stop - first
            if self.windowed:
                near = columns() > per_row(own_column() - item.window, width)
                seen &= near | (columns() < self.sinks - first) if self.sinks else near
            if self.refs.hidden is not None:
                back = per_row(own_column(), width) - columns()
                bits = lax.shift_right_logical(per_row(self._hidden(item), width), back & (TREE_SPAN - 1))
                seen &= (back >= TREE_SPAN) | (bits & 1 == 0)
            return jnp.where(seen, scores, -jnp.inf)

        if slopes is not None:
            distance = (columns() - per_row(own_column(), width)).astype(jnp.float32)
            scores, scale = scores * scale + distance * per_row(slopes, width), 1.0
        if middle is not None:
            reach = self.refs.bias.shape[1] // 2
            offset = jnp.minimum(jnp.maximum(columns() - per_row(own_column(), width), -reach), reach)
            bias = self.ops.load_entries(self.refs.bias, offset + per_row(middle, width), MATRIX)
            scores, scale = scores * scale + bias * LOG2_E, 1.0
        edge = first + self.keys > (jnp.minimum(item.position + 1, item.stop) if self.causal else item.stop)
        if self.windowed:
            edge |= first < item.position + item.tokens - item.window
        if self.refs.hidden is not None:
            edge |= first + self.keys > item.position - (TREE_SPAN - 1)
        scores = lax.cond(edge, mask, lambda scores: scores, scores)
        peaks = _by_thread(jnp.maximum, scores) * scale
        needed = self.ops.any_positive(peaks - per_row(softmax.top + SLACK, 8))

        def lift() -> tuple[Array, Array, Array]:
            peak = peaks.max(axis=1)
            if self.deterministic:  # a row is not raised for its neighbour's sake
                top = jnp.where(peak > softmax.top + SLACK, peak, softmax.top)
            else:
                top = jnp.maximum(softmax.top, peak)
            factor = jnp.exp2(softmax.top - top)
            return top, factor, softmax.sums * per_row(factor, 8)

        top, factor, sums = lax.cond(
            needed, lift, lambda: (softmax.top, full((self.rows,), 1, MATRIX_ROW), softmax.sums)
        )
        weights = jnp.exp2(scores * scale - per_row(top, width))
        return weights, Decay(needed, factor), Softmax(top, sums + _by_thread(jnp.add, weights))

    def divided(self, acc: Float[Array, "rows dim"], softmax: Softmax) -> Float[Array, "rows dim"]:
        v_scale = 1.0 if self.refs.v_scale is None else self.refs.v_scale[0]
        return acc * per_row(v_scale / softmax.total, acc.shape[1])

    def normalised(self, acc: Float[Array, "rows dim"], softmax: Softmax, via: Ref) -> Float[Array, "rows dim"]:
        """Passes the rows through shared memory, so that they can be stored with wide instructions."""
        result = self.divided(acc, softmax)
        self.ops.sync_warpgroup()
        via[...] = result.astype(via.dtype)
        self.ops.sync_warpgroup()
        return plgpu.load(via, layout=ROWS)


def snake(cursor: Array, blocks: int) -> Array:
    """A block's next cursor in a list sorted by length: every other round deals backwards, which evens the sums."""
    return 2 * blocks * (divide(cursor, blocks) + 1) - 1 - cursor
