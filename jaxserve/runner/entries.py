"""The settings of the rows that need the pipeline, as the arrays that its programs read.

An entry is one token to choose: a row's settings, and its place among the step's samples.
"""

import enum
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

from jaxserve.models.sampling import GREEDY_BELOW
from jaxserve.params import DEFAULTS, FILTERS, MAX_BAD_WORD_TOKENS, MAX_PROCESSORS, SamplingParams
from jaxserve.scheduler.plan import IN_FLIGHT, Admission


class Stage(enum.IntFlag):
    """The programs that a slice runs only if one of its entries needs them."""

    NARROW = enum.auto()
    TAIL_FREE = enum.auto()
    RESHAPE = enum.auto()
    OFFER = enum.auto()


_SWITCHES = {
    Stage.NARROW: ("nsigma", "top_k", "top_p", "top_p_decay", "top_a", "min_p"),
    Stage.TAIL_FREE: ("tfs",),
    Stage.RESHAPE: (
        *("eta_cutoff", "epsilon_cutoff", "typical_p", "smoothing_factor", "xtc_probability", "temperature_last"),
        *("skew", "mirostat_mode"),
    ),
    Stage.OFFER: ("use_beam_search",),
}
# Any of these takes a row to the pipeline, as a bad word of several tokens does.
_RARE = (
    *(name for names in _SWITCHES.values() for name in names if name not in ("top_k", "top_p", "min_p")),
    *("no_repeat_ngram_size", "penalty_mode", "watermark", "dry_multiplier", "logits_processors", "dynatemp_max"),
    *("min_p_last", "logprobs_mode", "output_logits", "draft_logits"),
)
_rare_values, _RARE_DEFAULTS = operator.attrgetter(*_RARE), operator.itemgetter(*_RARE)(DEFAULTS)

# The columns: those of a step, the row's own, each parameter that is a number or a switch, and the processors'.
_STEP = ("sample", "previous")
_OWN = ("prompt_length", "uploaded", "seed_high", "seed_low", "greedy", "counts_prompt", "relative", "processed")
_INTEGERS = (*_STEP, *_OWN, "top_p_reset_id", *(name for name, value in DEFAULTS.items() if isinstance(value, int)))
_FLOATS = ("first_mu", *(name for name, value in DEFAULTS.items() if isinstance(value, float)))
_PLACES = {name: place for place, name in enumerate((*_INTEGERS, *_FLOATS))}
WIDTH = len(_PLACES) + MAX_PROCESSORS
SAMPLE, PREVIOUS = range(len(_STEP))

_CARRIES = 1 << 32  # beside the bits of mirostat's mu, which may all be 0


def needs_pipeline(params: SamplingParams) -> bool:
    return _rare_values(params) != _RARE_DEFAULTS or any(len(word) > 1 for word in params.bad_words_ids or ())


def row_entry(admission: Admission, seed: int, processors: Sequence[str]) -> tuple[Int32[np.ndarray, " WIDTH"], Stage]:
    params = admission.request.params
    values = {name: getattr(params, name) for name in DEFAULTS}
    if greedy := np.float32(params.temperature) < GREEDY_BELOW:
        values |= {name: DEFAULTS[name] for name in (*FILTERS, "temperature", "dynatemp_max", "mirostat_mode")}
    values |= {
        "sample": 0,
        "previous": IN_FLIGHT,
        "prompt_length": len(admission.request.prompt_token_ids),
        "uploaded": len(admission.tokens),
        "seed_high": seed >> 32,
        "seed_low": seed % 2**32,
        "greedy": greedy,
        "counts_prompt": params.penalty_mode != "output",
        "relative": params.penalty_mode == "relative",
        "processed": params.logprobs_mode == "processed_logprobs",
        "top_p_reset_id": -1 if params.top_p_reset_id is None else params.top_p_reset_id,
        "top_k": max(values["top_k"], 0),
        "first_mu": 2 * params.mirostat_tau,
        "max_tokens": 0,  # these two are not the sampler's, and need not be integers
        "early_stopping": 0,
    }
    if admission.carried:
        values["first_mu"] = np.uint32(admission.carried - _CARRIES).view(np.float32)
    arguments = [dict(params.logits_processors or {}).get(name, np.nan) for name in processors]  # type: ignore[arg-type]
    floats = [*(values[name] for name in _FLOATS), *arguments, *[np.nan] * (MAX_PROCESSORS - len(arguments))]
    integers = np.array([values[name] for name in _INTEGERS], np.int64).astype(np.int32)
    stages = sum(stage for stage, names in _SWITCHES.items() if any(values[name] != DEFAULTS[name] for name in names))
    return np.concatenate([integers, np.array(floats, np.float32).view(np.int32)]), Stage(stages)


def carried(mu: float) -> int:
    """What an admission brings back."""
    return _CARRIES + int(np.float32(mu).view(np.uint32))


def row_words(params: SamplingParams) -> Int32[np.ndarray, "2 MAX_BAD_WORD_TOKENS"]:
    """The bad words end to end, and how far each token is from its word's last. Padding is -1."""
    words = np.full((2, MAX_BAD_WORD_TOKENS), -1, np.int32)
    pairs = [(token, len(word) - 1 - at) for word in params.bad_words_ids or () for at, token in enumerate(word)]
    if pairs:
        words[:, : len(pairs)] = np.transpose(pairs)
    return words


class Entries:
    """A slice's entries on the device. Each column is an attribute of shape [entries, 1], to broadcast over tokens."""

    def __init__(self, packed: Int32[Array, "entries WIDTH"]) -> None:
        self._packed, self._floats = packed, lax.bitcast_convert_type(packed, jnp.float32)

    def __getattr__(self, name: str) -> Any:
        place = _PLACES[name]
        return lax.slice_in_dim(self._packed if place < len(_INTEGERS) else self._floats, place, place + 1, axis=1)

    def argument(self, processor: int) -> Array:
        """NaN where the processor is off."""
        return self._floats[:, len(_PLACES) + processor]
