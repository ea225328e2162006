"""Attention in plain XLA, for any device, type and page size.

Queries are cut into tiles, and each tile folds its keys into a running softmax a block at a time. Both loops have
traced bounds, so time follows the pages in use and memory does not grow with the batch or the table.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxserve.kernels.problem import TREE_SPAN, Problem

MASKED = -1e30
_DETERMINISTIC_TILE = 8


@jax.jit
def attend(problem: Problem) -> Float[Array, "tokens heads dim"]:
    tokens, seqs = len(problem.q), len(problem.kv_lengths)
    # A GPU pays for each turn of a loop, a CPU for each element of padding.
    lanes, tile, block = (1, 64, 128) if jax.default_backend() == "cpu" else (32, 256, 512)
    starts = jnp.arange(seqs + 1, dtype=jnp.int32) if problem.query_starts is None else problem.query_starts
    new = jnp.where(problem.kv_lengths > 0, jnp.diff(starts), 0)
    out = jnp.zeros_like(problem.q)
    if problem.deterministic:  # one loop of one shape, for decode rows and chunks alike
        return _sweep(problem, out, starts, new, lanes=lanes, tile=_DETERMINISTIC_TILE, block=block)
    out = _sweep(problem, out, starts, jnp.where(new == 1, 1, 0), lanes=min(lanes, seqs), tile=1, block=block)
    if problem.query_starts is not None and tokens > 1:
        out = _sweep(problem, out, starts, jnp.where(new > 1, new, 0), lanes=1, tile=min(tile, tokens), block=block)
    return out


def _sweep(
    problem: Problem,
    out: Float[Array, "tokens heads dim"],
    starts: Int[Array, " seqs+1"],
    new: Int[Array, " seqs"],
    *,
    lanes: int,
    tile: int,
    block: int,
) -> Float[Array, "tokens heads dim"]:
    """Fills in the `new` tokens of each sequence, `lanes` tiles of `tile` tokens at a time."""
    tiles = (new + tile - 1) // tile
    ends = jnp.cumsum(tiles)

    def turn(i: Array, out: Array) -> Array:
        index = i * lanes + jnp.arange(lanes)
        seq = jnp.minimum((index[:, None] >= ends).sum(axis=1), len(new) - 1)
        offset = ((index - (ends - tiles)[seq]) * tile)[:, None] + jnp.arange(tile)  # [lanes, tile]
        live = offset < new[seq, None]
        token = jnp.where(live, starts[seq, None] + offset, len(out))
        position = jnp.where(live, (problem.kv_lengths - new)[seq, None] + offset if problem.causal else offset, -1)
        q = problem.q.at[token].get(mode="fill", fill_value=0)
        hidden = None if problem.hidden is None else problem.hidden.at[token].get(mode="clip")
        return out.at[token].set(_attend_tiles(problem, q, seq, position, hidden, block), mode="drop")

    return lax.fori_loop(0, (ends[-1] + lanes - 1) // lanes, turn, out)


def _attend_tiles(
    problem: Problem,
    q: Float[Array, "lanes tile heads dim"],
    seq: Int[Array, " lanes"],
    position: Int[Array, "lanes tile"],  # -1 for padding
    hidden: Int[Array, "lanes tile"] | None,
    block: int,
) -> Float[Array, "lanes tile heads dim"]:
    lanes, tile, heads, dim = q.shape
    _, page_size, kv_heads, _ = problem.k_cache.shape
    width = problem.page_table.shape[1]
    pages_per_block = max(block // page_size, 1) if problem.deterministic else min(max(block // page_size, 1), width)
    block = pages_per_block * page_size
    oldest = jnp.zeros_like(position)
    if problem.window is not None:
        oldest = jnp.where(problem.window > 0, jnp.maximum(position - problem.window + 1, 0), 0)
    start, stop = oldest[:, 0], position.max(axis=1) + 1
    if not problem.causal:
        stop = jnp.where(stop > 0, problem.kv_lengths[seq], 0)
    first_page, sink_pages = start // page_size, -(-problem.sinks // page_size)
    if problem.deterministic:  # a key has the same place in its block for every query
        first_page, sink_pages = first_page - first_page % pages_per_block, sink_pages + -sink_pages % pages_per_block
    if problem.sinks:  # their pages are read in place of the last ones behind the window
        first_page = jnp.maximum(first_page - sink_pages, 0)

    def located(index: Int[Array, "lanes n"], per_page: int) -> Int[Array, "lanes n"]:
        if not problem.sinks:
            return index
        count = index - first_page[:, None] * per_page
        return jnp.where(count < sink_pages * per_page, count, index)

    def kept(key: Array, oldest: Array) -> Array:
        return (key >= oldest) | (key < problem.sinks) if problem.sinks else key >= oldest

    scale = problem.scale * (1.0 if problem.k_scale is None else problem.k_scale)
    # A CPU has no fast 16-bit matmul.
    operand = jnp.float32 if jax.default_backend() == "cpu" else q.dtype
    precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
    grouped = q.reshape(lanes, tile, kv_heads, heads // kv_heads, dim).astype(operand)

    def fold(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        acc, top, total = state  # [lanes, kv_heads, tile, group, dim or 1]
        page = first_page + i * pages_per_block
        pages = problem.page_table[
            seq[:, None], jnp.minimum(located(page[:, None] + jnp.arange(pages_per_block), 1), width - 1)
        ]
        key = located((page * page_size)[:, None] + jnp.arange(block), page_size)  # [lanes, block]
        k, v = (
            cache.at[pages].get(mode="clip").reshape(lanes, block, kv_heads, dim).astype(operand)
            for cache in (problem.k_cache, problem.v_cache)
        )
        # A weight of zero does not silence a NaN.
        v = jnp.where((kept(key, start[:, None]) & (key < stop[:, None]))[..., None, None], v, 0)
        scores = scale * jnp.einsum(
            "ltkgd,lskd->lktgs", grouped, k, precision=precision, preferred_element_type=jnp.float32
        )
        key, query = key[:, None, None, None, :], position[:, None, :, None, None]
        if problem.alibi_slopes is not None:
            scores += problem.alibi_slopes.reshape(kv_heads, 1, -1, 1) * (key - query)
        if problem.bias is not None:
            reach = problem.bias.shape[1] // 2
            head = jnp.arange(heads).reshape(kv_heads, 1, -1, 1)
            scores += problem.bias[head, jnp.clip(key - query, -reach, reach) + reach]
        if problem.causal:
            seen = (key <= query) & kept(key, oldest[:, None, :, None, None])
        else:
            seen = key < stop[:, None, None, None, None]
        if hidden is not None:
            seen &= (query - key >= TREE_SPAN) | (hidden[:, None, :, None, None] >> (query - key) & 1 == 0)
        scores = jnp.where(seen, scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        decay, weights = jnp.exp(top - new_top), jnp.exp(scores - new_top)
        update = jnp.einsum(
            "lktgs,lskd->lktgd", weights.astype(operand), v, precision=precision, preferred_element_type=jnp.float32
        )
        return acc * decay + update, new_top, total * decay + weights.sum(axis=-1, keepdims=True)

    rows = (lanes, kv_heads, tile, heads // kv_heads)
    empty = tuple(jnp.full((*rows, n), value, jnp.float32) for n, value in ((dim, 0), (1, MASKED), (1, 0)))
    steps = (jnp.max(stop - first_page * page_size) + block - 1) // block
    acc, _, total = lax.fori_loop(0, steps, fold, empty)
    out = acc / jnp.maximum(total, 1e-30) * (1.0 if problem.v_scale is None else problem.v_scale)
    return out.transpose(0, 2, 1, 3, 4).reshape(q.shape).astype(q.dtype)
