"""TGI's rules for a request. Clients match on parts of its messages, so each names its field as TGI does."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.bodies import decode
from jaxserve.frontends.errors import MalformedError
from jaxserve.frontends.tgi.bodies import Grammar, Parameters
from jaxserve.frontends.tgi.options import TgiOptions
from jaxserve.frontends.tgi.prompts import Prompt, make_prompt
from jaxserve.frontends.tgi.sampling import Chooser
from jaxserve.frontends.tgi.schemas import closed
from jaxserve.params import MAX_STOP_LENGTH
from jaxserve.text import grammar as grammars
from jaxserve.text.tokenizer import Tokenizer

_ASSURED_TOKENS = 1024  # of `max_new_tokens`, so many must fit; an output that goes on past them ends where room does

_COUNT = "strictly positive and < 2^32", lambda value: 0 < value < 2**32
_FRACTION = "> 0.0 and < 1.0", lambda value: 0 < value < 1
_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("strictly positive and below 1e38", lambda value: 0 < value < 1e38),
    "repetition_penalty": ("strictly positive, from 1e-6 to 1e6", lambda value: 1e-6 <= value <= 1e6),
    "frequency_penalty": (">= -2.0 and <= 2.0", lambda value: -2 <= value <= 2),
    "top_k": _COUNT,
    "top_p": _FRACTION,
    "typical_p": _FRACTION,
    "max_new_tokens": _COUNT,
    "seed": (">= 0 and < 2^64", lambda value: 0 <= value < 2**64),
}


@dataclass(frozen=True, kw_only=True)
class Limits:
    options: TgiOptions
    info: EngineInfo
    max_logprobs: int

    @property
    def max_total_tokens(self) -> int:
        return self.info.max_model_len

    @property
    def max_input_tokens(self) -> int:
        return min(self.options.max_input_tokens or self.max_total_tokens, self.max_total_tokens - 1)

    @property
    def max_top_n_tokens(self) -> int:
        return min(self.options.max_top_n_tokens, self.max_logprobs)


@dataclass(frozen=True, kw_only=True)
class Job:
    """A request that has passed."""

    parameters: Parameters
    prompt: Prompt
    max_new_tokens: int
    guide: dict[str, Any]
    arrived: float  # by `time.monotonic`


def check_parameters(parameters: Parameters, limits: Limits, *, stream: bool) -> None:
    """What needs no tokenising."""
    for name, (wanted, holds) in _RULES.items():
        if (value := getattr(parameters, name)) is not None and not holds(value):
            raise InvalidInputError(f"`{name}` must be {wanted}")
    for name, low, high in (
        ("best_of", 1, limits.options.max_best_of),
        ("top_n_tokens", 0, limits.max_top_n_tokens),
        ("truncate", 1, limits.max_input_tokens),
    ):
        if (value := getattr(parameters, name)) is not None and not low <= value <= high:
            raise InvalidInputError(f"`{name}` must be >= {low} and <= {high}. Given: {value}")
    stops, most = parameters.stop or (), limits.options.max_stop_sequences
    if len(stops) > most:
        raise InvalidInputError(f"`stop` supports up to {most} stop sequences. Given: {len(stops)}")
    for stop in stops:
        checks.text("each of `stop`", stop, MAX_STOP_LENGTH)
    if (parameters.best_of or 1) > 1:
        if stream:
            raise InvalidInputError("`best_of` != 1 is not supported when streaming tokens")
        if not (parameters.temperature or chooser(parameters).samples):
            raise InvalidInputError("you must use sampling when `best_of` is > 1")
        if parameters.seed is not None:
            raise InvalidInputError("`seed` must not be set when `best_of` > 1")
    if stream and parameters.decoder_input_details:
        raise InvalidInputError("`decoder_input_details` == true is not supported when streaming tokens")
    if parameters.grammar and limits.options.disable_grammar_support:
        raise InvalidInputError("`grammar` is not supported: the server has --disable-grammar-support")


def chooser(parameters: Parameters) -> Chooser:
    """With a new seed each time, unless the request has its own."""
    return Chooser(
        temperature=parameters.temperature or 1.0,
        top_k=min(parameters.top_k or 0, checks.INT32_MAX),
        top_p=parameters.top_p or 1.0,
        typical_p=parameters.typical_p or 1.0,
        do_sample=bool(parameters.do_sample),
        seed=secrets.randbits(64) if parameters.seed is None else parameters.seed,
        repetition_penalty=parameters.repetition_penalty or 1.0,
        frequency_penalty=parameters.frequency_penalty or 0.0,
        watermark=bool(parameters.watermark),
    )


def make_job(
    tokenizer: Tokenizer,
    inputs: str,
    files: Sequence[bytes],
    parameters: Parameters,
    limits: Limits,
    *,
    rendered: bool,
    arrived: float,
) -> Job:
    """Tokenises, decodes images and compiles, so it may take long. `inputs` has a placeholder for each file."""
    if not inputs:
        raise InvalidInputError("`inputs` cannot be empty")
    most, total, kept = limits.max_input_tokens, limits.max_total_tokens, parameters.truncate
    try:
        if rendered and limits.info.encoder:  # LLaVA's template leaves the BOS to its tokenizer
            ids = tokenizer.encode_rendered(inputs, max_model_len=total)
        else:
            ids = tokenizer.encode(inputs, add_special_tokens=not rendered, max_model_len=None if kept else total)
    except InvalidInputError:  # it has read enough to know
        raise InvalidInputError(f"`inputs` must have less than {most} tokens. Given: more than {total}") from None
    if not ids:
        raise InvalidInputError("`inputs` cannot be empty: its text has no tokens")
    prompt, asked = make_prompt(limits.info, tokenizer, ids, files, kept), parameters.max_new_tokens
    taken = len(prompt.lead) or 1  # a decoder starts from one token, however long its encoder's prompt is
    if asked and taken + min(asked, _ASSURED_TOKENS) > total:
        raise InvalidInputError(
            f"`inputs` tokens + `max_new_tokens` must be <= {total}. "
            f"Given: {taken} `inputs` tokens and {asked} `max_new_tokens`"
        )
    if prompt.length > most:  # TGI says "less than" and allows as many; clients truncate to the number
        raise InvalidInputError(f"`inputs` must have less than {most} tokens. Given: {prompt.length}")
    guide = _guide(parameters.grammar) if parameters.grammar else {}
    new = min(asked or total, total - taken)
    return Job(parameters=parameters, prompt=prompt, max_new_tokens=new, guide=guide, arrived=arrived)


def _guide(grammar: Grammar) -> dict[str, Any]:
    try:
        if grammar.type == "regex":
            field, text = "regex", grammars.checked_text("regex", grammar.value)
        else:
            field, text = "json_schema", grammars.checked_schema("the schema", closed(_schema(grammar)))
        grammars.translated(field, text)
    except InvalidInputError as error:
        raise InvalidInputError(f"`grammar` is not valid: {error}") from None
    return {field: text}


def _schema(grammar: Grammar) -> dict[str, Any]:
    schema = grammar.value
    if grammar.type == "json_schema":
        schema = schema.get("schema") if isinstance(schema, dict) else None
    if isinstance(schema, str):
        try:
            schema = decode(schema.encode())
        except MalformedError:
            checks.refuse("the schema", "JSON", schema)
    if not isinstance(schema, dict) or "properties" not in schema:
        checks.refuse("the schema", "an object with `properties`", schema)
    return schema
