"""Makes flags from the fields of the option classes, so each is declared once, and options from the flags."""

import dataclasses
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, get_type_hints

import typer

from jaxserve import checks
from jaxserve.config import EngineOptions, flag
from jaxserve.params import SamplingParams

logger = logging.getLogger("jaxserve")

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.", metavar="MODEL")]

SERVER_ONLY = ("skip_tokenizer_init", "max_queued_requests")  # of no use to one text prompt at a time
_REPEATED_FLAGS = {
    **dict.fromkeys(
        ("stop_token_ids", "allowed_token_ids", "dry_sequence_breaker_ids", "draft_token_ids"), list[int] | None
    ),
    **dict.fromkeys(("stop", "logit_bias", "bad_words", "bad_words_ids", "dry_sequence_breakers"), list[str] | None),
    **dict.fromkeys(("logits_processors", "choice", "lora_modules"), list[str] | None),
}
# JAX refuses to start with both set.
_MEMORY_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def flags_of(options: type, *, without: tuple[str, ...] = (), **defaults: object) -> Iterator[inspect.Parameter]:
    """A flag for each field of a dataclass that has a default."""
    types = (
        get_type_hints(options)
        | _REPEATED_FLAGS
        | {"early_stopping": str, "json_schema": str | None, "speculative_config": str | None}
        | {"gpu_device_ids": str | None}
    )
    for field in dataclasses.fields(options):
        if field.default is dataclasses.MISSING or field.name in without:
            continue
        text = field.metadata["help"] + (" May be repeated." if field.name in _REPEATED_FLAGS else "")
        # A switch that is off by default needs no --no- form.
        names = [flag(field.name)] if field.default is False and types[field.name] is bool else []
        yield inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(field.name, field.default),
            annotation=Annotated[types[field.name], typer.Option(*names, help=text)],
        )


def sampling_flags(*without: str, max_tokens: int) -> Iterator[inspect.Parameter]:
    # The engine's flag for logits_processors switches them on too, and logits are too many for a command line.
    without = (*without, "logits_processors", "draft_logits")
    return flags_of(SamplingParams, without=without, max_tokens=max_tokens, early_stopping="false")


def with_flags[F: Callable[..., None]](*groups: Iterator[inspect.Parameter]) -> Callable[[F], F]:
    """For a command whose `**flags` stands for these groups of flags."""

    def declare(function: F) -> F:
        *own, _ = inspect.signature(function).parameters.values()
        parameters = [*own, *(parameter for group in groups for parameter in group)]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return function

    return declare


def fields_of(options: type, flags: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: flags[field.name] for field in dataclasses.fields(options) if field.name in flags}


def engine_options(model: str, flags: Mapping[str, Any]) -> EngineOptions:
    """Also gives JAX its share of the card, which it reads once, as it starts."""
    options = EngineOptions(model=model, **fields_of(EngineOptions, flags))
    if name := next((name for name in _MEMORY_VARIABLES if os.environ.get(name)), None):
        logger.warning("%s is set: JAX takes that share of the card, whatever --gpu-memory-utilization asks", name)
    else:
        os.environ[_MEMORY_VARIABLES[0]] = str(options.gpu_memory_utilization)
    return options


def was_given(context: typer.Context, name: str) -> bool:
    return (source := context.get_parameter_source(name)) is not None and source.name == "COMMANDLINE"


def sampling_params(flags: Mapping[str, Any], options: EngineOptions) -> SamplingParams:
    biases = {}
    for entry in flags["logit_bias"] or ():
        token, _, bias = entry.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            checks.refuse("--logit-bias", "TOKEN_ID=BIAS", entry)
    try:
        words = [[int(token) for token in word.split(",")] for word in flags["bad_words_ids"] or ()]
    except ValueError:
        checks.refuse("--bad-words-ids", "ID,ID,...", flags["bad_words_ids"])
    parsed = {
        "logit_bias": biases or None,
        "bad_words_ids": words or None,
        "early_stopping": {"true": True, "false": False}.get(flags["early_stopping"].lower(), flags["early_stopping"]),
        "logits_processors": list(options.logits_processors or ())
        or None,  # there is no other request to keep them for
    }
    return SamplingParams(**fields_of(SamplingParams, {**flags, **parsed}))
