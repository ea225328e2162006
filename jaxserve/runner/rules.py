"""Penalties and bans that depend on the text so far. Each is worked out from that text, so none keeps any state."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Shaped

from jaxserve.params import MAX_MATCH
from jaxserve.runner.entries import Entries
from jaxserve.watermark import is_green

type Logits = Float32[Array, "entries vocab"]
type ByPosition = Int32[Array, "entries width"]

_MOST_DRY = 1e30  # finite, so that a penalty is never a ban


class Text(NamedTuple):
    """Each entry's prompt and output."""

    tokens: ByPosition  # -1 from `length` on
    length: Int32[Array, "entries 1"]

    @property
    def places(self) -> Int32[Array, "1 width"]:
        return jnp.arange(self.tokens.shape[1])[None]

    def from_end(self, distances: Int32[Array, "#entries count"]) -> Int32[Array, "entries count"]:
        """1 is the last token. Before the start is -2, which equals no token and no padding."""
        at = self.length - distances
        return jnp.where(at < 0, -2, jnp.take_along_axis(self.tokens, at, axis=1, mode="clip"))


def watermark(logits: Logits, entry: Entries, text: Text) -> Logits:
    previous, tokens = text.from_end(jnp.ones((1, 1), int)), jnp.arange(logits.shape[1], dtype=jnp.uint32)
    green = is_green(entry.watermark_key.astype(jnp.uint32), entry.watermark_gamma, previous.astype(jnp.uint32), tokens)
    return logits + jnp.where(green & (entry.watermark > 0), entry.watermark_delta, 0)


def repeats(logits: Logits, entry: Entries, text: Text, breakers: Bool[Array, "entries vocab"]) -> Logits:
    """DRY's penalties and the n-gram ban. Both fall on the tokens that followed earlier copies of the text's end."""
    end = text.from_end(jnp.arange(1, MAX_MATCH + 1)[None])
    matched, places = _matched(text, end), text.places
    banned = (entry.no_repeat_ngram_size > 0) & (matched >= entry.no_repeat_ngram_size - 1)

    broken = jnp.take_along_axis(breakers, end, axis=1, mode="clip")
    unbroken = jnp.where(broken, jnp.arange(MAX_MATCH), MAX_MATCH).min(axis=1, keepdims=True)
    start = jnp.where(entry.dry_range > 0, text.length - entry.dry_range, 0)
    length = jnp.minimum(jnp.minimum(matched, places - start), jnp.minimum(unbroken, entry.dry_max_ngram + 1))
    tried = (length > 0) & (places < text.length)
    tried &= lax.cumsum(tried.astype(jnp.int32), axis=1, reverse=True) <= entry.dry_max_occurrences
    # The search goes back from the end, and stops at the first repeat that is long enough.
    tried &= places >= jnp.where(tried & (length >= entry.dry_early_exit_match_len), places, 0).max(1, keepdims=True)
    excess = (length - entry.dry_allowed_length).astype(jnp.float32)
    penalty = jnp.minimum(entry.dry_multiplier * entry.dry_base**excess, _MOST_DRY)
    penalty = jnp.where(banned, jnp.inf, jnp.where(tried & (excess >= 0) & (entry.dry_multiplier > 0), penalty, 0))
    return logits - _by_token(jnp.zeros_like(logits), text.tokens, penalty > 0).max(penalty, mode="drop")


def penalties(logits: Logits, entry: Entries, text: Text) -> Logits:
    """Repetition, then frequency and presence."""
    seen = _by_token(jnp.zeros(logits.shape, jnp.int32), text.tokens, entry.repetition_penalty != 1).set(1, mode="drop")
    counted = (text.places >= entry.prompt_length) | (entry.counts_prompt > 0)
    counted &= (entry.frequency_penalty != 0) | (entry.presence_penalty != 0)
    counts = _by_token(jnp.zeros_like(logits), text.tokens, counted).add(1, mode="drop")
    penalty = jnp.where(seen > 0, entry.repetition_penalty, 1)
    logits = jnp.where(logits > 0, logits / penalty, logits * penalty)
    frequency = counts / jnp.where(entry.relative > 0, text.length, 1)
    return logits - (entry.frequency_penalty * frequency + entry.presence_penalty * (counts > 0))


def bad_words(logits: Logits, text: Text, words: Int32[Array, "entries 2 tokens"]) -> Logits:
    """Bans the last token of each word whose other tokens end the text. `words` is as `row_words` gives it."""
    tokens, distances = words[:, 0], words[:, 1]
    differs = (distances > 0) & (text.from_end(distances) != tokens)
    lasts = jnp.arange(tokens.shape[1]) + distances
    spared = _by_token(jnp.zeros(tokens.shape, jnp.int32), lasts, differs).set(1, mode="drop")
    return _by_token(logits, tokens, (distances == 0) & (spared == 0)).set(-jnp.inf, mode="drop")


def decayed_top_p(entry: Entries, text: Text) -> Float32[Array, "entries 1"]:
    resets = (text.tokens == entry.top_p_reset_id) & (text.places < text.length)
    since = jnp.maximum(jnp.where(resets, text.places + 1, 0).max(axis=1, keepdims=True), entry.prompt_length)
    decayed = entry.top_p * entry.top_p_decay ** (text.length - since).astype(jnp.float32)
    return jnp.maximum(decayed, jnp.minimum(entry.top_p_min, entry.top_p))


def _matched(text: Text, end: Int32[Array, "entries MAX_MATCH"]) -> ByPosition:
    """How many of the tokens before each position are the same as those that end the text."""
    width, padded = text.tokens.shape[1], jnp.pad(text.tokens, ((0, 0), (MAX_MATCH, 0)), constant_values=-1)
    matched = longest = jnp.full_like(text.tokens, MAX_MATCH)
    for back in reversed(range(MAX_MATCH)):  # unrolled, so that XLA makes one pass of it
        earlier = lax.slice_in_dim(padded, MAX_MATCH - 1 - back, MAX_MATCH - 1 - back + width, axis=1)
        same = lax.eq(earlier, lax.slice_in_dim(end, back, back + 1, axis=1))
        matched = lax.select(same, matched, lax.full_like(longest, back))
    return matched


def _by_token(table: Shaped[Array, "entries size"], ids: Array, wanted: Array):  # noqa: ANN202 - JAX's is private
    """Each entry's cells at the ids that are wanted and not negative. The others lie outside, to be dropped."""
    return table.at[jnp.arange(len(table))[:, None], jnp.where(wanted & (ids >= 0), ids, table.shape[1])]
