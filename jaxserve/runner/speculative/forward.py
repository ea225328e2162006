"""The model's step in an engine with a proposer: it takes drafts from the device, and keeps what proposers read."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxserve.runner.batch import Layout
from jaxserve.runner.forward import Forward, Samples, Weights, kept_states, model_batch
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.speculative.nodes import Nodes, Packed
from jaxserve.runner.speculative.verify import UNUSED
from jaxserve.runner.store import ProgramStore

# From the model, its draft model, a batch and a cache: the hidden states, the features to keep, and the new cache.
type Run = Callable[[Any, Any, Any, Any], tuple[Array, Array | None, Any]]


class Pools(NamedTuple):
    """What a proposer keeps for each slot of the cache. As it is paged, prefix hits and forks carry it along."""

    features: Float[Array, "pages page_size hidden"] | None = None
    cache: Any = None  # the draft model's


class Drafts(NamedTuple):
    """What a step needs beside its plan."""

    nodes: Packed
    proposed: Int32[Array, " max_rows"]  # by place
    ahead: Int32[Array, " max_rows"]  # by row: the drafts that the step before accepted


class Trail(NamedTuple):
    """All that a proposer may read of the rows."""

    table: Int32[Array, "max_rows pages"]
    history: Int32[Array, "pages page_size"]  # each token that the model has seen
    features: Float[Array, "pages page_size hidden"] | None
    last: Int32[Array, " max_rows"]  # the token after those
    fixed_table: Int32[Array, "max_rows pages"] | None = None  # for `history`, if that is not in the cache's pages

    @property
    def texts(self) -> "Trail":
        """For reading `history`."""
        return self if self.fixed_table is None else self._replace(table=self.fixed_table)

    def at(self, pool: Any, rows: Array, positions: Array) -> Array:
        places, offsets = jnp.divmod(jnp.maximum(positions, 0), pool.shape[1])
        return pool[self.table[rows, places], offsets]

    def tokens(self, rows: Array, positions: Array, roots: Array) -> Array:
        """A row's last token, at position `roots`, also stands for any after it."""
        return jnp.where(
            positions < roots, self.texts.at(self.history, rows, positions), jnp.maximum(self.last[rows], 0)
        )


class DraftingForward(Forward):
    drafts: Drafts  # the next step's
    keeps_every_text = True

    def __init__(
        self,
        weights: Weights,
        cache: Any,
        store: ProgramStore | None,
        hidden: Array,
        *,
        draft: Weights | None,
        run: Run,
        branches: bool,
        **sizes: Any,
    ) -> None:
        super().__init__(weights, cache, store, hidden, **sizes)
        self._draft_arrays, self._branches = draft.arrays if draft else [], branches
        fixed: dict[str, Any] = {"merge": weights.merge, "merge_draft": draft.merge if draft else list, "run": run}
        donated = ("cache", "hidden", "history", "features")
        self._step = Program(_drafting_step, store, donate=donated, **fixed, branches=branches)
        self._compact = Program(_compact, store, donate=("pools", "history"))

    def trail(self, last: Array) -> Trail:
        return Trail(self.table, self.history, self.pools.features, last, self.fixed_table)

    def run(self, layout: Layout, packed: Int32[np.ndarray, " packed"], last: Int32[Array, " max_rows"]) -> Samples:
        arguments = self._arguments(layout, last, packed)
        self.cache, self.hidden, self.history, features, samples = self._step(layout, *arguments)
        self.pools = self.pools._replace(features=features)
        return samples

    def compact(self, outcome: Array) -> None:
        """Moves what was kept for a tree's accepted nodes to the slots right after their root's."""
        if self._branches:
            (self.cache, features), self.history = self._compact(None, *self._compact_arguments(outcome))
            self.pools = self.pools._replace(features=features)

    def calls(self, layouts: list[Layout], last: Int32[Array, " max_rows"]) -> Iterator[Call]:
        yield from super().calls(layouts, last)
        if self._branches:
            yield Call(self._compact, None, self._compact_arguments(jax.ShapeDtypeStruct((2, len(last)), jnp.int32)))

    def _arguments(self, layout: Layout, last: Array, packed: np.ndarray) -> tuple[Any, ...]:
        state = self.cache, self.hidden, self.history, self.pools.features, self.table, self.fixed_table
        return self._arrays, self._draft_arrays, *state, last, packed, self.drafts, self._riding(layout, packed)

    def _compact_arguments(self, outcome: Any) -> tuple[Any, ...]:
        return (self.cache, self.pools.features), self.history, self.table, self.drafts, outcome


def _drafting_step(
    layout: Layout,
    arrays: list[Array],
    draft_arrays: list[Array],
    cache: Any,
    hidden: Array,
    history: Array,
    features: Array | None,
    table: Array,
    fixed_table: Array | None,
    last: Array,
    packed: Array,
    drafts: Drafts,
    riding: dict[str, Any],
    *,
    merge: Any,
    merge_draft: Any,
    run: Run,
    branches: bool,
) -> tuple[Any, ...]:
    fields, nodes, masks = layout.unpack(packed), Nodes(*drafts.nodes), None
    in_flight = (fields.tokens[fields.query_starts[:-1]] < 0) & (fields.kv_lengths > 0)
    fields = fields._replace(kv_lengths=fields.kv_lengths + in_flight * drafts.ahead[fields.rows])
    if branches:
        indices = jnp.where(nodes.depths > 0, fields.sample_indices, layout.tokens)
        masks = jnp.full(layout.tokens, -1, jnp.int32).at[indices].set(nodes.masks, mode="drop")
    lasts, page_size = jnp.concatenate([last, drafts.proposed]), cache.page_size
    batch = replace(model_batch(fields, table, lasts, page_size, masks), **riding)
    states, kept, cache = run(merge(arrays), merge_draft(draft_arrays), batch, cache)

    def split(slots: Array, num_pages: int) -> tuple[Array, Array]:
        return jnp.divmod(jnp.where(slots < 0, num_pages * page_size, slots), page_size)

    slots = split(batch.slots, cache.num_pages)
    if features is not None:
        features = features.at[slots].set(kept, mode="drop")
    if fixed_table is not None:
        slots = split(model_batch(fields, fixed_table, lasts, page_size).slots, len(history))
    samples = Samples(fields.sample_rows, batch.positions[fields.sample_indices] + 1)
    return (
        cache,
        kept_states(hidden, states, fields),
        history.at[slots].set(batch.tokens, mode="drop"),
        features,
        samples,
    )


def _compact(_: None, pools: Any, history: Array, table: Array, drafts: Drafts, outcome: Array) -> tuple[Any, Array]:
    nodes, (tokens, drafted), (num_pages, page_size) = Nodes(*drafts.nodes), outcome, history.shape
    moved, roots = (tokens != UNUSED) & (nodes.numbers != nodes.depths), nodes.root_positions(drafts.ahead)

    def slots(positions: Array) -> tuple[Array, Array]:
        return jnp.where(moved, table[nodes.rows, positions // page_size], num_pages), positions % page_size

    @jax.jit  # traced once for all layers
    def move(pool: Array, source: Any, target: Any) -> Array:
        return pool.at[target].set(lax.optimization_barrier(pool[source]), mode="drop")

    source, target = slots(roots + nodes.numbers), slots(roots + nodes.depths)
    # The history is not moved, since the pipeline may have written to it in the meantime.
    return jax.tree.map(lambda pool: move(pool, source, target), pools), history.at[target].set(drafted, mode="drop")
