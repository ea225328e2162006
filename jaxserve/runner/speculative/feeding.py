"""Runs a draft model over the rows' text and then over their drafts, a depth at a time, in the rows' own pages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int32

from jaxserve.models import make_batch
from jaxserve.runner.batch import Buckets
from jaxserve.runner.speculative.forward import Drafts, Trail
from jaxserve.runner.speculative.nodes import Nodes


class Runs(NamedTuple):
    """Tokens for the draft model: a run for each row, of its text or of one depth of its drafts."""

    rows: Any
    counts: Any
    ends: Any  # the row's entries in the draft model's cache after the run
    roots: Any  # the position of its last token, as far as the host knows
    in_flight: Any  # 1 if the step before may add to that
    moves: Any  # 1 if it adds to `ends` too
    root_places: Any  # where the state at that token goes; max_rows for nowhere
    # For each token:
    places: Any  # of its node; -1 for a token of the text
    masks: Any


_BY_RUN = Runs._fields.index("places")


def packed_calls(runs: Runs, buckets: Buckets) -> Iterator[Int32[np.ndarray, "fields size"]]:
    """Parts the runs among as few calls as hold them. None is longer than the largest bucket."""
    ends, first = np.cumsum(runs.counts), 0
    while first < len(ends):
        start = ends[first] - runs.counts[first]
        stop = int(np.searchsorted(ends, start + buckets.sizes[-1], side="right"))
        packed = np.zeros((len(Runs._fields), buckets.fit(count := int(ends[stop - 1] - start))), np.int32)
        packed[:_BY_RUN, : stop - first] = [np.broadcast_to(field, len(ends))[first:stop] for field in runs[:_BY_RUN]]
        packed[_BY_RUN:, :count] = [np.broadcast_to(field, ends[-1])[start : start + count] for field in runs[_BY_RUN:]]
        yield packed
        first = stop


def feed(
    size: int,
    arrays: Any,
    cache: Any,
    states: Float[Array, "max_rows hidden"],
    trail: Trail,
    drafts: Drafts,
    packed: Int[Array, "fields size"],
    *,
    merges: Any,
    branches: bool,
) -> tuple[Any, Array]:
    """Keeps the state of each node. With features, the entry at position i has those of token i and token i + 1."""
    model, draft = (merge(its) for merge, its in zip(merges, arrays, strict=True))
    nodes, max_rows, shift = Nodes(*drafts.nodes), len(states), int(trail.features is not None)
    runs = Runs(*packed[:_BY_RUN, :max_rows], *packed[_BY_RUN:])
    ahead, starts = runs.in_flight * drafts.ahead[runs.rows], jnp.pad(jnp.cumsum(runs.counts), (1, 0))
    index = jnp.arange(size)
    run = jnp.minimum((starts[1:] <= index[:, None]).sum(axis=1), len(runs.rows) - 1)
    rows, roots, lengths = runs.rows[run], (runs.roots + ahead)[run], runs.ends + runs.moves * ahead
    # A run of text is as long as it might have to be. What lies past the root is overwritten later.
    positions = index + (lengths - starts[1:])[run] + shift
    drafted = runs.places >= 0
    tokens = jnp.where(drafted, jnp.maximum(drafts.proposed[runs.places], 0), trail.tokens(rows, positions, roots))
    masks = runs.masks if branches else None
    batch = make_batch(tokens, trail.table[runs.rows], lengths, starts, page_size=cache.page_size, tree_mask=masks)
    if shift:
        seen = trail.at(trail.features, rows, jnp.minimum(positions, roots) - 1)
        features = jnp.where(drafted[:, None], states[nodes.parents[runs.places]], seen)
        hidden, cache = draft(batch, cache, features, model)
    else:
        hidden, cache = draft(batch, cache)
    places = jnp.where(drafted, runs.places, jnp.where(positions == roots, runs.root_places[run], max_rows))
    return cache, states.at[jnp.where(index < starts[-1], places, max_rows)].set(hidden, mode="drop")
