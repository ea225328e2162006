"""Work lists for the kernels, computed in XLA.

They depend only on lengths and options, so a model's layers share one copy, and they use no loop or branch, which
would break a CUDA graph.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxserve.kernels.layouts import PIECE, padded
from jaxserve.kernels.problem import Problem
from jaxserve.kernels.tiling import Tiling

LEAST_SHARED = 256  # tokens: a shorter prefix saves less than its extra part costs


class Item(NamedTuple):
    """Adjacent query tokens against a range of one sequence's keys. A list ends at the first with no token.

    With sinks, the keys between them and the window are left out of every count, as if the sequence never had them.
    """

    token: Array
    tokens: Array
    position: Array  # of the first token
    seq: Array
    start: Array
    stop: Array
    length: Array  # slots from here on may hold anything
    window: Array
    to: Array  # the first token's row among the partial results; -1 if the item has all its keys, and needs no merge
    following: Array  # the block's next item, in a decode list
    skipped: Array | None = None  # how many keys were left out. Only a list with sinks has this column


class Parts(NamedTuple):
    """Where a sequence's partial results are. Part j of a range is j tiles of tokens after the first."""

    token: Array
    tokens: Array
    own: Array
    own_count: Array
    shared: Array
    shared_count: Array
    padding: Array  # the batch's first padding token
    listed: Array  # how many sequences need a merge. They come first


class _Batch(NamedTuple):
    starts: Int[Array, " seqs+1"]
    new: Int[Array, " seqs"]
    lengths: Int[Array, " seqs"]
    window: Int[Array, ""]
    short: Bool[Array, " seqs"]  # has at most one decode tile of new tokens, or no key


def _most_short(problem: Problem, decode: Tiling) -> int:
    """How a short sequence's keys are split depends on the others."""
    return 0 if problem.deterministic else decode.rows // problem.group


def _batch(problem: Problem, decode: Tiling) -> _Batch:
    seqs, width = problem.page_table.shape
    starts = jnp.arange(seqs + 1, dtype=jnp.int32) if problem.query_starts is None else problem.query_starts
    starts = jnp.clip(starts, 0, len(problem.q))
    lengths = jnp.clip(problem.kv_lengths, 0, width * problem.k_cache.shape[1])
    window = jnp.int32(0) if problem.window is None else problem.window
    new = jnp.diff(starts)
    short = (new <= _most_short(problem, decode)) | (lengths == 0)
    return _Batch(starts, new, lengths, jnp.where(window > 0, jnp.minimum(window, 2**30), 2**30), short)


def _table(*columns: ArrayLike | None) -> Int[Array, "rows columns"]:
    return jnp.stack(jnp.broadcast_arrays(*(x for x in columns if x is not None)), axis=1).astype(jnp.int32)


def _running_sum(x: Int[Array, " n"]) -> Int[Array, " n"]:
    """One fused kernel, where `cumsum` is several."""
    index = jnp.arange(len(x))
    return jnp.where(index <= index[:, None], x, 0).sum(axis=1, dtype=jnp.int32)


def _owner(ends: Int[Array, " n"], at: Int[Array, " m"]) -> Int[Array, " m"]:
    return jnp.minimum((ends <= at[:, None]).sum(axis=1, dtype=jnp.int32), len(ends) - 1)


def grain(problem: Problem, keys: int) -> int:
    """Tiles start at a multiple of this many keys.

    TMA needs whole pieces, where pages are. With whole steps, a key has the same place in its step for every query.
    """
    return keys if problem.deterministic else 1 if problem.k_cache.shape[1] % PIECE else PIECE


def gap_start(problem: Problem, keys: int) -> int:
    """The first key that may be left out."""
    return padded(problem.sinks, grain(problem, keys))


def _skipped(problem: Problem, tiling: Tiling, oldest: Int[Array, " n"]) -> Int[Array, " n"]:
    return jnp.maximum(oldest - gap_start(problem, tiling.keys), 0)


def uses_hint(problem: Problem) -> bool:
    """A tile of shared keys has no positions, which ALiBi and a bias need."""
    return problem.shared_prefix is not None and problem.alibi_slopes is None and problem.bias is None


def decode_workers(problem: Problem, tiling: Tiling) -> int:
    """A worker is one block for each KV head. They read the same pages at the same time, which DRAM favours."""
    return max(tiling.blocks // problem.k_cache.shape[2], 1)


def part_rows(problem: Problem, tiling: Tiling) -> int:
    """Worker w writes token t to row `t + w * tile`. Later workers have later tiles, so no two rows meet."""
    tokens = len(problem.q) * (2 if uses_hint(problem) else 1)
    return tokens + decode_workers(problem, tiling) * (tiling.rows // problem.group)


def _sharing(hint: Array, batch: _Batch, tile: int, keys: int) -> tuple[Array, Array, Array]:
    """Cuts runs of decode rows with a common prefix into tiles: each row's leader, tile size and shared keys."""
    index = jnp.arange(len(hint))
    # Every member must see every shared key, so its own last key is left out, and so is a row cut by its window.
    offered = jnp.where((batch.new == 1) & (batch.lengths <= batch.window), batch.lengths - 1, 0)
    common = jnp.where(index > 0, jnp.minimum(hint, jnp.minimum(offered, jnp.roll(offered, 1))), 0)
    run = jnp.where((index <= index[:, None]) & (common < LEAST_SHARED), index, 0).max(axis=1)
    leader = index - (index - run) % tile
    followers = (leader == leader[:, None]) & (leader != index)
    shared = jnp.where(followers, common, 2**30).min(axis=1) // keys * keys
    return leader, followers.sum(axis=1) + 1, jnp.where(followers.any(axis=1), shared, 0)


def decode_plan(problem: Problem, tiling: Tiling) -> tuple[Int[Array, "items fields"], Int[Array, "seqs fields"]]:
    """Lays the steps of all short sequences end to end and gives each worker an equal share. Returns items, parts.

    Worker w starts at item w. A unit is a sequence's own keys, or those that a tile of sequences shares.
    """
    batch, workers, tile = _batch(problem, tiling), decode_workers(problem, tiling), tiling.rows // problem.group
    seqs = len(batch.new)
    seq, token, new = jnp.arange(seqs), batch.starts[:-1], jnp.where(batch.short, batch.new, 0)
    position = batch.lengths - new if problem.causal else jnp.zeros_like(new)
    start, stop, skipped = jnp.maximum(position - batch.window + 1, 0), batch.lengths, None
    if problem.sinks:
        skipped = _skipped(problem, tiling, start)
        position, start, stop = position - skipped, jnp.zeros_like(start), stop - skipped
    units = [token, new, position, seq, start, stop, token]
    if problem.shared_prefix is not None and uses_hint(problem):
        leader, members, shared = _sharing(problem.shared_prefix, batch, tile, tiling.keys)
        units[4] = jnp.maximum(units[4], shared)
        led = jnp.where(leader == seq, members, 0)
        common = [
            token,
            led,
            jnp.zeros_like(seq) + shared - 1,
            seq,
            jnp.zeros_like(seq),
            shared,
            token + len(problem.q),
        ]
        units = [jnp.concatenate(pair) for pair in zip(units, common, strict=True)]
    _, count, _, _, start, stop, to = units
    steps = jnp.where(count > 0, (jnp.maximum(stop - start, 0) + tiling.keys - 1) // tiling.keys, 0)
    ends = _running_sum(steps)
    begins, total = ends - steps, ends[-1]
    share = jnp.maximum((total + workers - 1) // workers, 1)

    first = to + begins // share * tile
    parts = jnp.where(steps > 0, (ends - 1) // share - begins // share + 1, 0)
    extra = (first[seqs + leader] + seq - leader, parts[seqs + leader]) if uses_hint(problem) else (0, 0)
    whole = (parts[:seqs] == 1) & (extra[1] == 0)
    listed = _running_sum(((new > 0) & ~whole).astype(jnp.int32))
    merges = _table(token, new, first[:seqs], parts[:seqs], *extra, batch.starts[-1], listed[-1])[_owner(listed, seq)]

    # An item begins wherever a worker or a unit does. The last begins at `total`, so it is empty.
    at = jnp.concatenate([jnp.arange(workers) * share, ends])
    unit, worker = _owner(ends, at), at // share
    limit, origin = (worker + 1) * share, start[unit] - begins[unit] * tiling.keys
    items = Item(
        token=units[0][unit],
        tokens=jnp.where(at < total, count[unit], 0),
        position=units[2][unit],
        seq=units[3][unit],
        start=origin + at * tiling.keys,
        stop=jnp.minimum(stop[unit], origin + limit * tiling.keys),
        length=stop[unit],
        window=jnp.where(unit < seqs, batch.window, 2**30),
        to=jnp.where(whole.at[unit].get(mode="fill", fill_value=False), -1, to[unit] + worker * tile),
        following=jnp.where(ends[unit] < limit, workers + unit, len(at) - 1),
        skipped=None if skipped is None else skipped.at[unit].get(mode="fill", fill_value=0),
    )
    return _table(*items), merges


def prefill_plan(problem: Problem, tiling: Tiling, decode: Tiling) -> Int[Array, "items fields"]:
    """Cuts the new tokens of the sequences that are not short into tiles, longest first."""
    batch, tile, tokens = _batch(problem, decode), tiling.rows // problem.group, len(problem.q)
    counts = jnp.where(batch.short, 0, (batch.new + tile - 1) // tile)
    ends = _running_sum(counts)
    at = jnp.arange(tokens // tile + min(len(counts), tokens // (_most_short(problem, decode) + 1)) + 1)
    seq = _owner(ends, at)
    offset = (ends[seq] - 1 - at) * tile
    count = jnp.where(at < ends[-1], jnp.minimum(batch.new[seq] - offset, tile), 0)
    token = batch.starts[seq] + offset
    position = (batch.lengths - batch.new)[seq] + offset if problem.causal else offset
    start = jnp.maximum(position - batch.window + 1, 0)
    if (unit := grain(problem, tiling.keys)) > 1:
        start = start // unit * unit
    skipped = None
    if problem.sinks:
        skipped = _skipped(problem, tiling, start)
        position, start = position - skipped, jnp.zeros_like(start)
    stop = jnp.maximum(position + count if problem.causal else batch.lengths[seq], start + 1)
    # Lengths within a fifth of each other count as equal, which keeps a sequence's tiles together for the L2 cache.
    rank = jnp.where(count > 0, jnp.floor(4 * jnp.log2(stop - start)), -1)
    length = batch.lengths[seq] if skipped is None else batch.lengths[seq] - skipped
    items = _table(token, count, position, seq, start, stop, length, batch.window, -1, 0, skipped)
    return items[jnp.argsort(-rank, stable=True)]
