"""A body's sampling fields, which have the names of `SamplingParams`', and the defaults for those that it omits."""

import dataclasses
from typing import Any, NamedTuple

import msgspec

from jaxserve import checks
from jaxserve.checkpoint import open_checkpoint
from jaxserve.config import EngineOptions
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.frontends.openai.bodies import Body, converted, without_nulls
from jaxserve.frontends.openai.options import OpenAIOptions
from jaxserve.params import DEFAULTS, FILTERS, GUIDES, MAX_LOGIT_BIASES, SamplingParams

_FILE = "generation_config.json"
_FROM_FILE = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("skip_special_tokens", "max_new_tokens"),
)
_LEAST_TEMPERATURE = 0.01
_MOST_BIAS = 100.0
_SCALARS = {
    field.name: field.type
    for field in dataclasses.fields(SamplingParams)
    if field.type in (int, float, bool, int | None)
}
_PASSED = DEFAULTS.keys() - {"logprobs", *GUIDES}
# A request that uses one of these was written for Aphrodite, which applies min_p after top_p.
_APHRODITES = (
    *("top_a", "tfs", "eta_cutoff", "epsilon_cutoff", "typical_p", "smoothing_factor", "xtc_probability", "skew"),
    *("nsigma", "dynatemp_max", "temperature_last", "dry_multiplier", "no_repeat_ngram_size"),
)


class Defaults(NamedTuple):
    fields: dict[str, Any]
    max_tokens: int | None  # for a request that sets none
    most_tokens: int | None  # for any request: the operator's limit, which the model's own file does not set


def load_defaults(engine: EngineOptions, options: OpenAIOptions) -> Defaults:
    found: Body = {}
    if options.generation_config != "vllm":
        own = options.generation_config == "auto"
        name, revision = (engine.model, engine.revision) if own else (options.generation_config, None)
        checkpoint = open_checkpoint(name, [_FILE], revision=revision, download_dir=engine.download_dir)
        if (settings := checkpoint.read_json(_FILE)) is None and not own:
            raise checkpoint.missing(_FILE, "Give --generation-config a folder that has one.")
        found = {key: value for key, value in (settings or {}).items() if key in _FROM_FILE}
    overrides = options.json("override_generation_config")
    for key in overrides:
        checks.one_of("each key of --override-generation-config", key, _FROM_FILE)
    fields = without_nulls(found | overrides)
    try:
        if (length := fields.pop("max_new_tokens", None)) is not None:
            length = checks.integer("max_new_tokens", converted("max_new_tokens", length, int), 1)
        SamplingParams(**(fields := _typed(fields)))
    except InvalidInputError as error:
        raise CheckpointError(
            f"A sampling default is wrong: {error}. Correct {_FILE} or --override-generation-config, or ignore the "
            "file with --generation-config vllm."
        ) from None
    is_limit = options.generation_config != "auto" or "max_new_tokens" in overrides
    return Defaults(fields, length, length if is_limit else None)


def sampling_fields(body: Body, defaults: Defaults) -> dict[str, Any]:
    """Keywords of `SamplingParams`, but for `logprobs` and the grammar."""
    fields = _typed({name: value for name, value in body.items() if name in _PASSED and value is not None})
    if fields.get("use_beam_search"):  # it draws nothing, so the model's advice on drawing does not apply
        return _translated(fields)
    fields = defaults.fields | fields
    if fields.get("mirostat_mode") == 2:  # Aphrodite's clients send every field, and mirostat replaces these
        fields = {name: value for name, value in fields.items() if name not in (*FILTERS, "temperature_last")}
    elif fields.get("min_p") and any(fields.get(name, DEFAULTS[name]) != DEFAULTS[name] for name in _APHRODITES):
        fields.setdefault("min_p_last", True)
    if fields.get("temperature") == 0 and not fields.get("dynatemp_max") and fields.get("n", 1) > 1:
        raise InvalidInputError(f"n must be 1 when temperature is 0, got {fields['n']}: the choices would be the same")
    return _translated(fields)


def _typed(fields: Body) -> Body:
    return {
        name: converted(name, value, _SCALARS[name]) if name in _SCALARS else value for name, value in fields.items()
    }


def _translated(fields: Body) -> Body:
    """Where the wire's form of a field is not the library's."""
    if 0 < fields.get("temperature", 0) < _LEAST_TEMPERATURE:
        fields["temperature"] = _LEAST_TEMPERATURE
    if isinstance(biases := fields.get("logit_bias"), dict):
        checks.items("logit_bias", biases, MAX_LOGIT_BIASES)
        biases = converted("logit_bias", biases, dict[int, float])
        fields["logit_bias"] = {token: min(max(bias, -_MOST_BIAS), _MOST_BIAS) for token, bias in biases.items()}
    if isinstance(breakers := fields.get("dry_sequence_breakers"), str):  # some clients send the list as JSON text
        try:
            fields["dry_sequence_breakers"] = msgspec.json.decode(breakers, type=list[str])
        except ValueError:
            checks.refuse("dry_sequence_breakers", "a list of strings", breakers)
    for name in ("stop", "stop_token_ids", "bad_words", "dry_sequence_breakers", "allowed_token_ids"):
        if isinstance(fields.get(name), dict):  # which would pass for a collection of its keys
            checks.refuse(name, "a list", fields[name])
    return fields
