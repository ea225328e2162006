"""Chooses tokens from logits. Every setting is an array with a value a row, so none causes a compile."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray, UInt32

# Below this, a temperature is greedy: dividing by it could overflow.
GREEDY_BELOW = 1e-5
SHORTLIST = 64

_BITS_A_PASS = 2
_BLOCK = 128


def sample(
    logits: Float[Array, "rows vocab"],
    key: PRNGKeyArray,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
) -> Int[Array, " rows"]:
    """Draws a token for each row. A setting is a scalar or has a value a row, and may be traced.

    Temperature applies first (0 is greedy), then `min_p`, `top_k` (0 is off) and `top_p`.
    """
    rows = len(logits)
    temperature, top_k, top_p, min_p = (jnp.broadcast_to(x, rows) for x in (temperature, top_k, top_p, min_p))
    logits = truncate(logits.astype(jnp.float32), temperature, top_k, top_p, min_p)
    return draw(logits, jax.random.split(key, rows), temperature)


def draw(
    logits: Float[Array, "rows vocab"], keys: Key[Array, " rows"], temperature: Float[Array, " rows"]
) -> Int[Array, " rows"]:
    """Chooses a block of tokens by its total weight, then a token in it, so few tokens need noise.

    Both choices are Gumbel-max, so that a rounding difference in the logits changes a draw only at a near tie.
    """
    blocks, greedy = _blocks(logits), temperature[:, None] < GREEDY_BELOW
    maxima, count = blocks.max(axis=2), blocks.shape[1]
    top, divisor = maxima.max(axis=1, keepdims=True), jnp.where(greedy, 1, temperature[:, None])
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (count + _BLOCK,), jnp.float32))(keys)
    weights = jnp.exp((blocks - top[:, :, None]) / divisor[:, :, None]).sum(axis=2)
    block = jnp.argmax(jnp.where(greedy, maxima, jnp.log(weights) + noise[:, :count]), axis=1)
    inside = jnp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0]
    offset = jnp.argmax(jnp.where(greedy, inside, (inside - top) / divisor + noise[:, count:]), axis=1)
    return (block * _BLOCK + offset).astype(jnp.int32)


def draw_after(
    logits: Float[Array, "rows vocab"],
    draft_logits: Float[Array, "rows vocab"],
    drafts: Int[Array, " rows"],
    keys: Key[Array, " rows"],
) -> Int[Array, " rows"]:
    """Rejection sampling: a draw from `logits` that is, as often as can be, the draft drawn from `draft_logits`."""
    p, q = jax.nn.softmax(logits), jax.nn.softmax(draft_logits)
    coins, others = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, 2**31)))(keys).T
    p_draft, q_draft = (jnp.take_along_axis(x, drafts[:, None], axis=1, mode="clip")[:, 0] for x in (p, q))
    rest = jnp.maximum(p - q, 0)
    rest = jnp.where(rest.sum(axis=1, keepdims=True) > 0, rest, p)  # they may differ by rounding alone
    kept = jax.vmap(jax.random.uniform)(coins) * q_draft < p_draft
    return jnp.where(kept, drafts, draw(jnp.log(rest), others, jnp.ones(len(p))))


def truncate(
    logits: Float[Array, "rows vocab"],
    temperature: Float[Array, " rows"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
    min_p: Float[Array, " rows"],
) -> Float[Array, "rows vocab"]:
    """Sets the logits of the tokens that the filters drop to -inf. Tokens that tie are kept or dropped together."""
    order = _sortable(logits)
    weights = jnp.exp(_scaled(logits, temperature))  # 1 for the likeliest token
    kth = _highest_cut(order, jnp.ones_like(weights), top_k.astype(jnp.float32))
    kept = ((order >= kth[:, None]) | (top_k[:, None] <= 0)) & (weights >= min_p[:, None])
    weights = jnp.where(kept, weights, 0)
    nucleus = _highest_cut(order, weights, jnp.maximum(top_p * weights.sum(axis=1), 1))
    kept &= (order >= nucleus[:, None]) | (top_p[:, None] >= 1)
    return jnp.where(kept, logits, -jnp.inf)


def truncate_short(
    logits: Float[Array, "rows vocab"],
    temperature: Float[Array, " rows"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
    min_p: Float[Array, " rows"],
) -> Float[Array, "rows vocab"]:
    """`truncate` with no search, if each row has a `top_k` from 1 to `SHORTLIST`, or neither that nor a `top_p`."""
    best, _ = likeliest(logits, min(SHORTLIST, logits.shape[1]))
    weights, best_weights = jnp.exp(_scaled(logits, temperature)), jnp.exp(_scaled(best, temperature))
    kth = jnp.take_along_axis(best, jnp.clip(top_k[:, None], 1, best.shape[1]) - 1, axis=1)
    kept = ((logits >= kth) | (top_k[:, None] <= 0)) & (weights >= min_p[:, None])
    total = jnp.where(kept, weights, 0).sum(axis=1)  # ties with the kth token may lie outside the shortlist
    above = jnp.where(best[:, None, :] > best[:, :, None], best_weights[:, None, :], 0).sum(axis=2)
    nucleus = jnp.where(above < jnp.maximum(top_p * total, 1)[:, None], best, jnp.inf).min(axis=1, keepdims=True)
    return jnp.where(kept & ((logits >= nucleus) | (top_p[:, None] >= 1)), logits, -jnp.inf)


def heaviest(
    merits: Float[Array, "rows vocab"], weights: Float[Array, "rows vocab"], target: Float[Array, " rows"]
) -> Bool[Array, "rows vocab"]:
    """The fewest tokens, best merit first, whose weights reach `target`; all, if they do not."""
    order = _sortable(merits)
    return order >= _highest_cut(order, weights, target)[:, None]


def likeliest(
    logits: Float[Array, "rows vocab"], count: int
) -> tuple[Float[Array, "rows count"], Int[Array, "rows count"]]:
    """`lax.top_k` without sorting the vocabulary: the best tokens lie in the blocks with the best maxima."""
    rows, blocks = len(logits), _blocks(logits)
    _, best = lax.top_k(blocks.max(axis=2), min(count, blocks.shape[1]))
    values, at = lax.top_k(jnp.take_along_axis(blocks, best[:, :, None], axis=1).reshape(rows, -1), count)
    return values, jnp.take_along_axis(best, at // _BLOCK, axis=1) * _BLOCK + at % _BLOCK


def _blocks(logits: Float[Array, "rows vocab"]) -> Float[Array, "rows blocks block"]:
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _BLOCK)), constant_values=-jnp.inf)
    return padded.reshape(len(logits), -1, _BLOCK)


def _scaled(logits: Float[Array, "rows vocab"], temperature: Float[Array, " rows"]) -> Float[Array, "rows vocab"]:
    divisor = jnp.where(temperature < GREEDY_BELOW, 1, temperature)
    return (logits - logits.max(axis=1, keepdims=True)) / divisor[:, None]


def _sortable(x: Float[Array, "rows vocab"]) -> UInt32[Array, "rows vocab"]:
    """Integers in the same order as the floats."""
    bits, sign = lax.bitcast_convert_type(x, jnp.uint32), jnp.uint32(1 << 31)
    return jnp.where(x < 0, ~bits, bits | sign)


def _highest_cut(
    order: UInt32[Array, "rows vocab"], weights: Float[Array, "rows vocab"], target: Float[Array, " rows"]
) -> UInt32[Array, " rows"]:
    """The highest cut that leaves at least `target` of weight at or above it, found a few bits a pass; 0 if none."""

    def refine(index: Array, cut: Array) -> Array:
        step = jnp.uint32(1 << (32 - _BITS_A_PASS)) >> (index * _BITS_A_PASS).astype(jnp.uint32)
        candidates = [cut + step * digit for digit in range(1, 1 << _BITS_A_PASS)]
        for candidate in candidates:
            enough = jnp.where(order >= candidate[:, None], weights, 0).sum(axis=1) >= target
            cut = jnp.where(enough, candidate, cut)
        return cut

    return lax.fori_loop(0, 32 // _BITS_A_PASS, refine, jnp.zeros(len(order), jnp.uint32))
