"""One step's tokens, from any number of sequences, laid end to end."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.kernels.checks import integers


class Embedded(NamedTuple):
    """States that take the place of some tokens' embeddings."""

    pool: Float[Array, "pages page_size hidden"]
    slots: Int[Array, " tokens"]  # -1 for a token that keeps its own


class Cross(NamedTuple):
    """The keys and values that an encoder made for each sequence."""

    layers: tuple[tuple[Array, Array], ...]  # as a cache's
    page_table: Int[Array, "seqs width"]
    lengths: Int[Array, " seqs"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Batch:
    tokens: Int[Array, " tokens"]  # 0 for padding
    positions: Int[Array, " tokens"]  # 0 for padding
    slots: Int[Array, " tokens"]  # -1 for padding
    page_table: Int[Array, "seqs width"]
    kv_lengths: Int[Array, " seqs"]
    query_starts: Int[Array, " seqs+1"]
    shared_prefix: Int[Array, " seqs"] | None
    tree_mask: Int[Array, " tokens"] | None = None
    adapters: Any = None  # `lora.Adapters`
    embedded: Embedded | None = None
    cross: Cross | None = None
    page_size: int = field(metadata={"static": True})
    deterministic: bool = field(default=False, metadata={"static": True})  # see `runner.pieces`


def make_batch(
    tokens: Int[ArrayLike, " tokens"],
    page_table: Int[ArrayLike, "seqs width"],
    kv_lengths: Int[ArrayLike, " seqs"],
    query_starts: Int[ArrayLike, " seqs+1"],
    *,
    page_size: int,
    shared_prefix: Int[ArrayLike, " seqs"] | None = None,
    tree_mask: Int[ArrayLike, " tokens"] | None = None,
) -> Batch:
    """Works out each new token's position and slot. Every array may be traced.

    Args:
        tokens: The new tokens of all sequences, end to end. Those from `query_starts[-1]` on are padding.
        page_table: Each sequence's pages, in order.
        kv_lengths: Each sequence's tokens, counting the new ones.
        query_starts: Sequence i owns `tokens[query_starts[i]:query_starts[i + 1]]`, which may be empty.
        page_size: The cache's.
        shared_prefix: The hint that `prefix_attention` takes.
        tree_mask: As in `prefix_attention`. A token's position is then the count of the tokens before it that it sees.
    """
    page_size = checks.integer("page_size", page_size, 1)
    tokens, page_table = jnp.asarray(tokens), jnp.asarray(page_table)
    if tokens.ndim != 1 or not tokens.size:
        raise InvalidInputError(f"tokens must be one flat array that is not empty, got the shape {tokens.shape}")
    if page_table.ndim != 2 or not page_table.size:
        raise InvalidInputError(f"page_table must be [sequences, pages] and not empty, got {page_table.shape}")
    seqs = len(page_table)
    tokens = integers("tokens", tokens, tokens.shape)
    page_table = integers("page_table", page_table, page_table.shape)
    kv_lengths = integers("kv_lengths", kv_lengths, (seqs,))
    query_starts = integers("query_starts", query_starts, (seqs + 1,))

    index, ends = jnp.arange(len(tokens), dtype=jnp.int32), query_starts[1:]
    real = index < ends[-1]
    # The default method is a loop, which would split the step's CUDA graph.
    rows = jnp.minimum(jnp.searchsorted(ends, index, side="right", method="compare_all"), seqs - 1)
    positions = jnp.where(real, index + (kv_lengths - ends)[rows], 0)
    # A position past the table's width gets a negative slot, so it overwrites nothing.
    pages = page_table.at[rows, positions // page_size].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    slots = jnp.where(real, pages * page_size + positions % page_size, -1)
    if tree_mask is not None:
        tree_mask = jnp.where(real, integers("tree_mask", tree_mask, tokens.shape), -1)
        positions -= jax.lax.population_count(~tree_mask)
    return Batch(
        tokens=jnp.where(real, tokens, 0),
        positions=positions,
        slots=slots,
        page_table=page_table,
        kv_lengths=kv_lengths,
        query_starts=query_starts,
        shared_prefix=None if shared_prefix is None else integers("shared_prefix", shared_prefix, (seqs,)),
        tree_mask=tree_mask,
        page_size=page_size,
    )
