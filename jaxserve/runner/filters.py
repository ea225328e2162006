"""The rarer ways to reshape a distribution. Each leaves as they are the logits of an entry that has it off."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Key

from jaxserve.models import sampling
from jaxserve.runner.entries import Entries

type Logits = Float32[Array, "entries vocab"]
type Column = Float32[Array, "entries 1"]


def temperature(logits: Logits, entry: Entries, *, last: bool) -> Logits:
    """Applies to the entries that want it at this end of the filters."""
    live = (logits > -jnp.inf).sum(axis=1, keepdims=True)
    evenness = jnp.clip(_entropy(logits) / jnp.log(jnp.maximum(live, 2)), 0, 1)
    dynamic = entry.dynatemp_min + (entry.dynatemp_max - entry.dynatemp_min) * evenness**entry.dynatemp_exponent
    divisor = jnp.maximum(jnp.where(entry.dynatemp_max > 0, dynamic, entry.temperature), sampling.GREEDY_BELOW)
    due = ((entry.temperature_last > 0) == last) & (entry.use_beam_search == 0) & (divisor != 1) & (live > 0)
    return jnp.where(due, (logits - _best(logits)) / divisor, logits)


def narrow(logits: Logits, entry: Entries, top_p: Column) -> Logits:
    """`nsigma`, `min_p`, `top_k`, `top_p`, `top_a`, and `min_p` if it is last."""
    live = logits > -jnp.inf
    count = live.sum(axis=1, keepdims=True)
    mean = jnp.where(live, logits, 0).sum(axis=1, keepdims=True) / count
    variance = jnp.where(live, (logits - mean) ** 2, 0).sum(axis=1, keepdims=True) / jnp.maximum(count - 1, 1)
    logits = _drop(logits, (entry.nsigma > 0) & (logits < _best(logits) - entry.nsigma * jnp.sqrt(variance)))
    min_p = jnp.where(entry.min_p_last > 0, 0, entry.min_p)
    logits = sampling.truncate(logits, jnp.ones(len(logits)), entry.top_k[:, 0], top_p[:, 0], min_p[:, 0])
    best = _best(jax.nn.softmax(logits))
    return _at_least(logits, jnp.maximum(entry.top_a * best, entry.min_p) * best)


def tail_free(logits: Logits, entry: Entries) -> Logits:
    """The one filter that sorts the vocabulary."""
    ordered = jnp.sort(logits, axis=1, stable=False)[:, ::-1]
    curvature = jnp.cumsum(jnp.abs(jnp.diff(jax.nn.softmax(ordered), 2)), axis=1)
    last_kept = (curvature <= entry.tfs * curvature[:, -1:]).sum(axis=1, keepdims=True)
    return _drop(logits, (entry.tfs < 1) & (logits < jnp.take_along_axis(ordered, last_kept, axis=1)))


def reshape(logits: Logits, entry: Entries, keys: Key[Array, " entries"]) -> Logits:
    """The cutoffs, `typical_p`, smoothing, XTC, the temperature if it is last, and `skew`."""
    eta = jnp.minimum(entry.eta_cutoff, jnp.sqrt(entry.eta_cutoff) * jnp.exp(-_entropy(logits)))
    logits = _typical(_at_least(_at_least(logits, eta), entry.epsilon_cutoff), entry.typical_p)
    logits = _smooth(logits, entry.smoothing_factor, entry.smoothing_curve)
    coins = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, 0), (1,)))(keys)
    likely = (jax.nn.softmax(logits) >= entry.xtc_threshold) & (logits > -jnp.inf)
    least = jnp.where(likely, logits, jnp.inf).min(axis=1, keepdims=True)
    logits = _drop(logits, (coins < entry.xtc_probability) & (logits > least))
    return _skew(temperature(logits, entry, last=True), entry.skew)


def mirostat(logits: Logits, entry: Entries, mu: Column) -> Logits:
    """Drops the tokens whose surprise is more than `mu` bits."""
    return _at_least(logits, jnp.where(entry.mirostat_mode > 0, jnp.exp2(-mu), 0))


def next_mu(entry: Entries, mu: Column, logprob: Column) -> Column:
    """`logprob` is the chosen token's, from before `mirostat` dropped any."""
    return mu - entry.mirostat_eta * (-logprob / math.log(2) - entry.mirostat_tau)


def _typical(logits: Logits, mass: Column) -> Logits:
    logprobs = jax.nn.log_softmax(logits)
    kept = sampling.heaviest(-jnp.abs(logprobs + _entropy(logits)), jnp.exp(logprobs), jnp.maximum(mass[:, 0], 1e-30))
    return _drop(logits, (mass < 1) & ~kept)


def _smooth(logits: Logits, factor: Column, curve: Column) -> Logits:
    best = _best(logits)
    below = logits - best
    smoothed = best + factor / 2 * below**2 * ((curve - 1) * below - (3 - curve))
    return jnp.where((factor > 0) & (logits > -jnp.inf), smoothed, logits)


def _skew(logits: Logits, skew: Column) -> Logits:
    """In the order of the ids. A token's new share is c^k - (c - p)^k, in a form that does not cancel."""
    shares, power = jax.nn.softmax(logits), jnp.exp(skew)
    # A parallel sum may round a token's running total to below its own share.
    totals = jnp.maximum(jnp.cumsum(shares, axis=1), shares)
    skewed = power * jnp.log(totals) + jnp.log(-jnp.expm1(power * jnp.log1p(-shares / totals)))
    return jnp.where(skew == 0, logits, jnp.where(shares > 0, skewed, -jnp.inf))


def _at_least(logits: Logits, share: Column) -> Logits:
    """Drops the tokens that are less likely than this, but never the likeliest."""
    return _drop(logits, (jax.nn.softmax(logits) < share) & (logits < _best(logits)))


def _entropy(logits: Logits) -> Column:
    logprobs = jax.nn.log_softmax(logits)
    return -jnp.where(logprobs > -jnp.inf, jnp.exp(logprobs) * logprobs, 0).sum(axis=1, keepdims=True)


def _best(logits: Logits) -> Column:
    return logits.max(axis=1, keepdims=True)


def _drop(logits: Logits, unwanted: Array) -> Logits:
    return jnp.where(unwanted, -jnp.inf, logits)
