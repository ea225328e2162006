"""The model's part of a step, with the cache and the page table that live on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int32

from jaxserve.models import fused, make_batch
from jaxserve.runner.batch import Fields, Layout
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.riders import Rider
from jaxserve.runner.store import ProgramStore

_FEW, _MANY = _PAGE_CHANGES = 512, 32768  # in a call of the program that writes the page table
_COPIES = 32  # pages in a call of the program that copies them


class Samples(NamedTuple):
    """The sequences of a step that get a token, padded to the most rows."""

    rows: Int32[Array, " max_rows"]
    positions: Int32[Array, " max_rows"]


class Weights:
    """A model, split once, so that each call passes flat arrays."""

    def __init__(self, model: nnx.Module) -> None:
        self.outline: Any = model
        graph, state = nnx.split(model)
        self.arrays, tree = jax.tree.flatten(state)
        self.structure = str(graph), str(tree)  # all that the model's code sees of it, but for the arrays
        self.merge = lambda arrays: nnx.merge(graph, jax.tree.unflatten(tree, arrays))

    def fill(self, model: nnx.Module) -> None:
        """Puts a model's arrays in place of the outline's shapes, in the very list that the programs' owners hold."""
        loaded = Weights(model)
        assert loaded.structure == self.structure
        self.arrays[:] = jax.block_until_ready(loaded.arrays)


class Forward:
    pools: Any = None  # a proposer's arrays, which have pages as the cache has
    notes: np.ndarray | None = None  # what it knows of each page, on the host
    riders: Sequence[Rider] = ()
    keeps_every_text = False  # and not only those of the pipeline's rows

    def __init__(
        self,
        weights: Weights,
        cache: Any,
        store: ProgramStore | None,
        hidden: Array,
        *,
        max_rows: int,
        max_pages: int,
        slides: bool,
    ) -> None:
        """With `slides`, rows give up the pages that are behind their window."""
        self.cache = cache
        # The last step's states: those that are sampled from, padded to max_rows, then every token's. It has one shape,
        # so that what reads it needs no program for each bucket.
        self.hidden = hidden
        # Each slot's token, kept for the pipeline's rows alone unless there is a proposer.
        # As it is paged, it forks when they do. Where a text outlives its pages, each row has fixed ones instead.
        fixed = np.arange(max_rows * max_pages, dtype=np.int32).reshape(max_rows, -1) if slides else None
        self.history = jax.device_put(
            np.zeros((cache.num_pages if fixed is None else fixed.size, cache.page_size), np.int32)
        )
        self.fixed_table = jax.device_put(fixed)
        self._arrays, self._outline = weights.arrays, weights.outline
        self.table = jax.device_put(np.zeros((max_rows, max_pages), np.int32))
        self._step = Program(_step, store, donate=("cache", "hidden"), merge=weights.merge)
        self._set_pages = Program(_set_pages, store, donate=("table",))
        self._copy = Program(_copy_pages, store, donate=("pools",))
        self._copy_texts = Program(_copy_texts, store, donate=("history",))

    @property
    def text_table(self) -> Int32[Array, "max_rows pages"]:
        """Each row's pages in `history`."""
        return self.table if self.fixed_table is None else self.fixed_table

    @property
    def travelling(self) -> tuple[Any, ...]:
        """What leaves the device with a page. The pipeline's rows get their texts anew when they are admitted."""
        cache, history, pools = self._paged()
        return cache, history if self.keeps_every_text else None, pools

    @travelling.setter
    def travelling(self, arrays: tuple[Any, ...]) -> None:
        self.cache, history, self.pools = arrays
        self.history = self.history if history is None else history

    def describe(self) -> str:
        """For the log at the start."""
        return fused.describe(self._outline, self.cache.implementation)

    def set_pages(self, changes: Int32[np.ndarray, "changes 3"]) -> None:
        size = _FEW if len(changes) <= 4 * _FEW else _MANY
        for start in range(0, len(changes), size):
            padded, part = self._no_changes(size), changes[start : start + size]
            padded[: len(part)] = part
            self.table = self._set_pages(size, self.table, padded)

    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        for padded in _in_calls(pairs, self.cache.num_pages):
            self.travelling = self._copy(None, self._paged(), padded)

    def copy_texts(self, pairs: Sequence[tuple[int, int]]) -> None:
        """From row to row, unless the texts go with the pages."""
        for padded in () if self.fixed_table is None else _in_calls(pairs, len(self.table)):
            self.history = self._copy_texts(None, self.history, self.table, padded)

    def rehearse_pages(self) -> None:
        self.copy_pages([(0, self.cache.num_pages)])
        self.copy_texts([(0, len(self.table))])
        for size in _PAGE_CHANGES:
            self.set_pages(self._no_changes(size))

    def run(self, layout: Layout, packed: Int32[np.ndarray, " packed"], last: Int32[Array, " max_rows"]) -> Samples:
        self.cache, self.hidden, samples = self._step(layout, *self._arguments(layout, last, packed))
        return samples

    def calls(self, layouts: list[Layout], last: Int32[Array, " max_rows"]) -> Iterator[Call]:
        yield from self._step_calls(layouts, last)
        for size in _PAGE_CHANGES:
            yield Call(self._set_pages, size, (self.table, self._no_changes(size)))
        pairs = np.zeros((_COPIES, 2), np.int32)
        yield Call(self._copy, None, (self._paged(), pairs))
        if self.fixed_table is not None:
            yield Call(self._copy_texts, None, (self.history, self.table, pairs))

    def _step_calls(self, layouts: list[Layout], last: Int32[Array, " max_rows"]) -> Iterator[Call]:
        for layout in layouts:
            yield Call(self._step, layout, self._arguments(layout, last, layout.idle()))

    def _arguments(self, layout: Layout, last: Array, packed: np.ndarray) -> tuple[Any, ...]:
        return self._arrays, self.cache, self.hidden, self.table, last, packed, self._riding(layout, packed)

    def _riding(self, layout: Layout, packed: np.ndarray) -> dict[str, Any]:
        return {name: value for rider in self.riders for name, value in rider.inputs(layout.unpack(packed)).items()}

    def _paged(self) -> tuple[Any, ...]:
        return self.cache, self.history if self.fixed_table is None else None, self.pools

    def _no_changes(self, size: int) -> Int32[np.ndarray, "changes 3"]:
        return np.full((size, 3), len(self.table), np.int32)


def _in_calls(pairs: Sequence[tuple[int, int]], nowhere: int) -> Iterator[Int32[np.ndarray, "copies 2"]]:
    for start in range(0, len(pairs), _COPIES):
        padded, part = np.full((_COPIES, 2), nowhere, np.int32), pairs[start : start + _COPIES]
        padded[: len(part)] = part
        yield padded


def model_batch(
    fields: Fields,
    table: Int32[Array, "max_rows pages"],
    last: Int32[Array, " max_rows"],
    page: int,
    masks: Array | None = None,
) -> Any:
    # A row that failed has a last token of -1, and one more step in flight, whose result is dropped.
    tokens = jnp.where(fields.tokens < 0, jnp.maximum(last[jnp.maximum(-1 - fields.tokens, 0)], 0), fields.tokens)
    lengths, starts = fields.kv_lengths, fields.query_starts
    return make_batch(
        tokens, table[fields.rows], lengths, starts, page_size=page, shared_prefix=fields.shared_prefix, tree_mask=masks
    )


def kept_states(hidden: Array, states: Array, fields: Fields) -> Array:
    return lax.dynamic_update_slice(hidden, jnp.concatenate([states[fields.sample_indices], states]), (0, 0))


def _step(
    layout: Layout,
    arrays: list[Array],
    cache: Any,
    hidden: Array,
    table: Array,
    last: Array,
    packed: Array,
    riding: dict[str, Any],
    *,
    merge: Any,
) -> tuple[Any, Array, Samples]:
    fields = layout.unpack(packed)
    states, cache = merge(arrays)(replace(model_batch(fields, table, last, cache.page_size), **riding), cache)
    return cache, kept_states(hidden, states, fields), Samples(fields.sample_rows, fields.sample_positions)


def _copy_pages(_: None, pools: Any, pairs: Array) -> Any:
    copy = jax.jit(lambda pool, pairs: pool.at[pairs[:, 1]].set(pool[pairs[:, 0]], mode="drop"))  # traced once for all
    return jax.tree.map(lambda pool: copy(pool, pairs), pools)


def _copy_texts(_: None, history: Array, table: Array, pairs: Array) -> Array:
    return _copy_pages(None, history.reshape(len(table), -1), pairs).reshape(history.shape)


def _set_pages(size: int, table: Array, changes: Array) -> Array:
    rows, places, pages = changes.T
    return table.at[rows, places].set(pages, mode="drop")
