"""Attention over a paged cache: the contract, its checks, and the choice of implementation."""

import dataclasses
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxserve.errors import InvalidInputError
from jaxserve.kernels import checks, xla
from jaxserve.kernels.dispatch import check_device, choose_implementation
from jaxserve.kernels.problem import Problem

_EXCLUDED = {
    "tree_mask": ("window", "alibi_slopes", "bias"),  # they count places in the cache, and not depth in the tree
    "deterministic": ("tree_mask",),  # a node's keys are not where they will be once it is accepted
    "causal=False": ("window", "alibi_slopes", "tree_mask"),  # they look back from a query's own key
    "sinks": ("alibi_slopes", "bias"),  # the kernels close the gap, which changes distances
}


def paged_attention(
    q: Float[Array, "seqs heads dim"],
    k_cache: Float[Array, "pages page_size kv_heads dim"],
    v_cache: Float[Array, "pages page_size kv_heads dim"],
    page_table: Int[Array, "seqs width"],
    kv_lengths: Int[Array, " seqs"],
    *,
    scale: float | None = None,
    window: Int[ArrayLike, ""] | None = None,
    alibi_slopes: Float[ArrayLike, " heads"] | None = None,
    k_scale: Float[ArrayLike, ""] | None = None,
    v_scale: Float[ArrayLike, ""] | None = None,
    shared_prefix: Int[Array, " seqs"] | None = None,
    causal: bool = True,
    bias: Float[ArrayLike, "heads distances"] | None = None,
    sinks: int = 0,
    deterministic: bool = False,
    implementation: str = "auto",
    interpret: bool = False,
) -> Float[Array, "seqs heads dim"]:
    """Attends each sequence's last token to its cached tokens, itself included.

    A sequence of length 0 gives zeros. The options are those of `prefix_attention`, but for `tree_mask`.
    """
    problem = _problem(
        q, k_cache, v_cache, page_table, kv_lengths, None, scale, window, alibi_slopes, k_scale, v_scale, shared_prefix
    )
    return _attend(_masked(problem, causal, bias, sinks, None, deterministic), implementation, interpret)


def prefix_attention(
    q: Float[Array, "tokens heads dim"],
    k_cache: Float[Array, "pages page_size kv_heads dim"],
    v_cache: Float[Array, "pages page_size kv_heads dim"],
    page_table: Int[Array, "seqs width"],
    kv_lengths: Int[Array, " seqs"],
    query_starts: Int[Array, " seqs+1"],
    *,
    scale: float | None = None,
    window: Int[ArrayLike, ""] | None = None,
    alibi_slopes: Float[ArrayLike, " heads"] | None = None,
    k_scale: Float[ArrayLike, ""] | None = None,
    v_scale: Float[ArrayLike, ""] | None = None,
    shared_prefix: Int[Array, " seqs"] | None = None,
    tree_mask: Int[ArrayLike, " tokens"] | None = None,
    causal: bool = True,
    bias: Float[ArrayLike, "heads distances"] | None = None,
    sinks: int = 0,
    deterministic: bool = False,
    implementation: str = "auto",
    interpret: bool = False,
) -> Float[Array, "tokens heads dim"]:
    """Attends each sequence's new tokens to its cached tokens, the new ones included.

    Args:
        q: The new tokens of all sequences, end to end. Tokens from `query_starts[-1]` on are padding and give zeros.
        k_cache, v_cache: In the type of `q`, or FP8. Slots that no sequence uses may hold anything, NaN included.
        page_table: Each sequence's pages, in order. Entries past its last page may hold anything.
        kv_lengths: Each sequence's tokens, counting the new ones, which are already in the cache.
        query_starts: Sequence i owns `q[query_starts[i]:query_starts[i + 1]]`, which may be empty. Starts at 0.
        scale: Multiplies the scores. The default is `dim ** -0.5`.
        window: How many keys a token sees, itself included. None or 0 is off. May be traced.
        alibi_slopes: Adds `slope * (key position - query position)` to each head's scores.
        k_scale, v_scale: The cache holds the real value divided by these. May be traced.
        shared_prefix: Entry i counts the leading tokens, in whole pages, that sequence i has in the same pages as
            sequence i - 1. A hint that lets neighbours read those pages once.
        tree_mask: Bit d of a token's entry says whether it sees the key d places before its own, so -1 is plain
            causal attention. Keys 32 or more places back are always seen. Not with `window`, `alibi_slopes` or `bias`.
        causal: If false, every query sees all `kv_lengths` keys, and the queries need not be among them. A query's
            position is then its index in its sequence. Not with `window`, `alibi_slopes` or `tree_mask`.
        bias: With `2 * D + 1` columns, adds `bias[head, D + clip(key position - query position, -D, D)]` to the
            scaled scores.
        sinks: How many leading keys stay visible behind the `window`. Not with `alibi_slopes` or `bias`.
        deterministic: A token's result has the same bits whatever shares its batch, and however its sequence is cut
            into chunks. It is slower for few long sequences, and takes no hint. Not with `tree_mask`.
        implementation: `auto`, `hopper`, `ampere` or `xla`.
        interpret: Runs the `hopper` or `ampere` kernel in Mosaic's CPU interpreter.
    """
    starts = checks.integers("query_starts", query_starts, (jnp.size(kv_lengths) + 1,))
    problem = _problem(
        q, k_cache, v_cache, page_table, kv_lengths, starts,
        scale, window, alibi_slopes, k_scale, v_scale, shared_prefix,
    )  # fmt: skip
    return _attend(_masked(problem, causal, bias, sinks, tree_mask, deterministic), implementation, interpret)


def _problem(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    kv_lengths: Array,
    query_starts: Array | None,
    scale: float | None,
    window: ArrayLike | None,
    alibi_slopes: ArrayLike | None,
    k_scale: ArrayLike | None,
    v_scale: ArrayLike | None,
    shared_prefix: Array | None,
) -> Problem:
    checks.check_caches(k_cache, v_cache)
    kv_heads, dim = k_cache.shape[2:]
    if q.ndim != 3 or 0 in q.shape or q.shape[2] != dim or q.shape[1] % kv_heads:
        raise InvalidInputError(f"q must be [tokens, a multiple of {kv_heads} heads, {dim}], got {q.shape}")
    seqs = len(q) if query_starts is None else len(query_starts) - 1
    table_shape = jnp.shape(page_table)
    if len(table_shape) != 2 or table_shape[0] != seqs or 0 in table_shape:
        raise InvalidInputError(f"page_table must be [{seqs} sequences, pages] and not empty, got {table_shape}")
    if scale is not None and not (isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf):
        raise InvalidInputError(f"scale must be a positive, finite Python number, got {scale}")
    if isinstance(window, numbers.Integral):
        if not 0 <= int(window) < 2**31:
            raise InvalidInputError(f"window must be from 0 to 2**31 - 1, got {window}")
        window = int(window) or None
    return Problem(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        page_table=checks.integers("page_table", page_table, table_shape),
        kv_lengths=checks.integers("kv_lengths", kv_lengths, (seqs,)),
        query_starts=query_starts,
        window=None if window is None else checks.integers("window", window, ()),
        alibi_slopes=checks.floats("alibi_slopes", alibi_slopes, (q.shape[1],)),
        k_scale=checks.cache_scale("k_scale", k_scale),
        v_scale=checks.cache_scale("v_scale", v_scale),
        shared_prefix=None if shared_prefix is None else checks.integers("shared_prefix", shared_prefix, (seqs,)),
        hidden=None,
        scale=dim**-0.5 if scale is None else float(scale),
    )


def _masked(
    problem: Problem, causal: bool, bias: ArrayLike | None, sinks: int, tree_mask: ArrayLike | None, deterministic: bool
) -> Problem:
    """Adds the options that cannot go with every other."""
    tokens, heads, _ = problem.q.shape
    for name, switch in {"causal": causal, "deterministic": deterministic}.items():
        if not isinstance(switch, bool | np.bool_):
            raise InvalidInputError(f"{name} must be a Python bool, got {switch!r}")
    if not (isinstance(sinks, numbers.Integral) and 0 <= int(sinks) <= 2**30):
        raise InvalidInputError(f"sinks must be a Python integer from 0 to 2**30, got {sinks!r}")
    if sinks and problem.window is None:
        raise InvalidInputError(f"sinks needs a window, got sinks={sinks} and none")
    if bias is not None:
        bias = jnp.asarray(bias, jnp.float32)
        if bias.ndim != 2 or len(bias) != heads or bias.shape[1] % 2 == 0:
            raise InvalidInputError(f"bias must be [{heads} heads, an odd number of distances], got {bias.shape}")
    given = {
        "window": problem.window is not None,
        "alibi_slopes": problem.alibi_slopes is not None,
        "tree_mask": tree_mask is not None,
        "causal=False": not causal,
        "bias": bias is not None,
        "sinks": sinks > 0,
        "deterministic": deterministic,
    }
    for option, others in _EXCLUDED.items():
        for other in others:
            if given[option] and given[other]:
                raise InvalidInputError(f"{option} cannot go with {other}")
    hidden = None if tree_mask is None else ~checks.integers("tree_mask", tree_mask, (tokens,))
    return dataclasses.replace(
        problem, hidden=hidden, bias=bias, causal=bool(causal), sinks=int(sinks), deterministic=bool(deterministic)
    )


def _attend(problem: Problem, implementation: str, interpret: bool) -> Array:
    _, page_size, _, dim = problem.k_cache.shape
    chosen = choose_implementation(
        implementation,
        dtype=problem.q.dtype,
        cache_dtype=problem.k_cache.dtype,
        head_dim=dim,
        group=problem.group,
        page_size=page_size,
    )
    check_device(implementation, chosen, interpret)
    if chosen == "xla":
        return xla.attend(problem)
    from jaxserve.kernels import mosaic, tiling  # Mosaic is slow to import, and a CPU seldom needs it

    with jax.enable_x64(False):  # the kernels' indices are 32 bits
        return mosaic.attend(problem, tiling.find_target(chosen, interpret))
