"""Each row's sampling parameters, as the arrays that the sampler's programs read."""

import hashlib
import secrets
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32, Key

from jaxserve.checks import INT32_MAX
from jaxserve.models.sampling import GREEDY_BELOW, SHORTLIST
from jaxserve.params import SamplingParams, is_ranked
from jaxserve.scheduler.plan import Admission

# Ways to choose a token. Each also serves the rows of those before it, at a higher cost.
GREEDY, DRAWN, SHORTLISTED, SEARCHED = METHODS = range(4)


class Settings(NamedTuple):
    """One row's values on the host; a column each on the device."""

    temperature: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    frequency_penalty: Any
    presence_penalty: Any
    # The rest are integers.
    top_k: Any
    seed_high: Any
    seed_low: Any
    first: Any  # the position of the first output
    may_end_from: Any  # the first position at which `min_tokens` allows an end token
    adjust_until: Any  # the first position whose logits need no penalty, bias or ban
    marked_until: Any  # the first position whose token was not yet in the marks when the row was admitted
    method: Any
    logprobs: Any  # how many of the likeliest tokens to report; -1 for no logprobs at all


_FLOATS = Settings._fields.index("top_k")


def row_settings(admission: Admission, seed: int) -> Int32[np.ndarray, " settings"]:
    params, first = admission.request.params, len(admission.request.prompt_token_ids)
    may_end_from = min(first + params.min_tokens, INT32_MAX)
    penalised = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) != (1, 0, 0)
    biased = params.logit_bias or params.allowed_token_ids or params.bad_words_ids or admission.request.banned_first
    settings = Settings(
        temperature=params.temperature,
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        top_k=max(params.top_k, 0),
        seed_high=seed >> 32,
        seed_low=seed % 2**32,
        first=first,
        may_end_from=may_end_from,
        adjust_until=INT32_MAX if penalised or biased else may_end_from,
        marked_until=len(admission.tokens),
        method=_method(params),
        logprobs=logprobs_wanted(params),
    )
    floats = np.array(settings[:_FLOATS], np.float32).view(np.int32)
    return np.concatenate([floats, np.array(settings[_FLOATS:], np.int64).astype(np.int32)])


def seed_of(admission: Admission) -> int:
    """A group's first choice is what the request would give alone. The others' seeds are unrelated to any near it."""
    if (seed := admission.request.params.seed) is None or seed == -1:
        return secrets.randbits(64)
    if not admission.choice:
        return seed % 2**64
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed % 2**64, admission.choice), digest_size=8).digest())


def noise_keys(seed_high: Array, seed_low: Array, positions: Int32[Array, " rows"]) -> Key[Array, " rows"]:
    """The noise depends on the seed and the position alone, so neither the batch nor a preemption changes it."""
    seeds = jnp.stack([seed_high, seed_low], axis=1).astype(jnp.uint32)
    return jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(seeds, impl="threefry2x32"), positions)


def logprobs_wanted(params: SamplingParams) -> int:
    """Choices that are ranked need their tokens' logprobs, asked for or not."""
    return params.logprobs if params.logprobs is not None else 0 if is_ranked(params) else -1


def _method(params: SamplingParams) -> int:
    if np.float32(params.temperature) < GREEDY_BELOW:
        return GREEDY
    if params.top_k > SHORTLIST or (params.top_k <= 0 and params.top_p < 1):
        return SEARCHED
    return SHORTLISTED if params.top_k > 0 or params.min_p > 0 else DRAWN


def columns(table: Int32[Array, "max_rows settings"], rows: Int32[Array, " rows"]) -> Settings:
    """The settings of these rows. A padding row gets zeros."""
    values = table.at[rows].get(mode="fill", fill_value=0).T
    return Settings(*lax.bitcast_convert_type(values[:_FLOATS], jnp.float32), *values[_FLOATS:])
