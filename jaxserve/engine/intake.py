"""Turns a caller's prompt into a `Request`, checking everything that the device would get wrong in silence."""

import dataclasses
import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxserve import checks
from jaxserve.config import EngineInfo, EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.params import MAX_OFFERS, SamplingParams, group_size, guide_field
from jaxserve.request import MAX_LOGITS_BYTES, Request, end_ids
from jaxserve.scheduler.groups import length_limit
from jaxserve.scheduler.state import limits_of
from jaxserve.text import grammar
from jaxserve.text.grammar_text import text_matcher
from jaxserve.text.tokenizer import Tokenizer, load_tokenizer

type Prompt = str | Sequence[int] | np.ndarray | Mapping[str, Any]

MAX_NAME_LENGTH = 1024  # of a request id or a salt


def tokenizer_for(options: EngineOptions) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    if options.tokenizer is not None:  # `revision` names a commit of the model's repository, not of this one
        return load_tokenizer(options.tokenizer, download_dir=options.download_dir)
    return load_tokenizer(options.model, revision=options.revision, download_dir=options.download_dir)


def require(tokenizer: Tokenizer | None, field: str) -> Tokenizer:
    if tokenizer is None:
        raise InvalidInputError(f"{field} needs a tokenizer, but skip_tokenizer_init is set; use token ids")
    return tokenizer


def make_request(
    info: EngineInfo,
    tokenizer: Tokenizer | None,
    prompt: Prompt,
    params: SamplingParams,
    *,
    request_id: str,
    priority: int = 0,
    adapter: str | None = None,
) -> Request:
    """A request that the engine can run to its end, or an `InvalidInputError`."""
    field, value, salt = _unpack(prompt)
    if not isinstance(params, SamplingParams):
        checks.refuse("sampling_params", "a SamplingParams", params)
    if field == "prompt":
        if not isinstance(value, str) or not value:
            checks.refuse("prompt", "a string that is not empty", value)
        value = require(tokenizer, "a text prompt").encode(value, max_model_len=text_limit(info, params))
    tokens = _checked_tokens(field, value, info, params)
    params = _checked_params(params, len(tokens), info, tokenizer)
    request = Request(
        request_id=checks.text("request_id", request_id, MAX_NAME_LENGTH),
        prompt_token_ids=tokens,
        params=params,
        priority=checks.integer("priority", priority, -checks.INT32_MAX - 1),
        cache_salt=None if salt is None else checks.text("cache_salt", salt, MAX_NAME_LENGTH),
        grammar=_grammar(params, info, tokenizer),
        adapter=None if adapter is None else checks.text("adapter", adapter, MAX_NAME_LENGTH),
    )
    if params.prompt_logits or params.output_logits or group_size(params) > 1:
        _check_size(request, info)
    return request


def chat_prompt(
    info: EngineInfo, tokenizer: Tokenizer | None, messages: Sequence[Mapping[str, Any]], params: object
) -> dict[str, Any]:
    """The prompt for the assistant's next turn."""
    limit = text_limit(info, params)
    ids = require(tokenizer, "messages").encode_chat(messages, max_model_len=limit)
    if limit and len(ids) >= limit:  # `make_request` would blame a field that the caller never gave
        raise InvalidInputError(
            f"messages have {len(ids)} tokens, but at most {limit - 1} fit: "
            f"max_model_len is {limit}, the output included"
        )
    return {"prompt_token_ids": ids}


def text_limit(info: EngineInfo, params: object) -> int | None:
    """The length at which a text need not be tokenised further, since it will be refused."""
    return None if getattr(params, "truncate_prompt_tokens", None) else info.max_model_len


def prompt_text(prompt: Prompt) -> str | None:
    field, value, _ = _unpack(prompt)
    return value if field == "prompt" else None


def _unpack(prompt: Prompt) -> tuple[str, Any, Any]:
    """The name of the field that holds the prompt, its value, and the salt."""
    if not isinstance(prompt, Mapping):
        return "prompt" if isinstance(prompt, str) else "prompt_token_ids", prompt, None
    keys = [key for key in prompt if key != "cache_salt"]
    if keys not in (["prompt"], ["prompt_token_ids"]):
        checks.refuse("a prompt's keys", "either prompt or prompt_token_ids, and optionally cache_salt", list(prompt))
    return keys[0], prompt[keys[0]], prompt.get("cache_salt")


def _checked_tokens(field: str, tokens: Any, info: EngineInfo, params: SamplingParams) -> list[int]:
    if hasattr(tokens, "tolist"):  # an array from any library
        tokens = tokens.tolist()
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Sequence):
        checks.refuse(field, "a list of token ids", tokens)
    if not tokens:
        raise InvalidInputError(f"{field} must have at least one token")
    if kept := params.truncate_prompt_tokens:
        if kept == -1:
            room = info.max_model_len - (params.max_tokens or 1)
            kept = room if room > 0 else info.max_model_len - 1
        tokens = list(tokens)[-kept:] if params.truncation_side == "left" else list(tokens)[:kept]
    if len(tokens) >= info.max_model_len:
        raise InvalidInputError(
            f"{field} has {len(tokens)} tokens, but at most {info.max_model_len - 1} fit: "
            f"max_model_len is {info.max_model_len}, the output included"
        )
    if not all(issubclass(kind, numbers.Integral) and kind is not bool for kind in set(map(type, tokens))):
        checks.refuse(field, "a list of integers", tokens)
    checks.token_ids(f"each token id of {field}", tokens, info.vocab_size)
    return list(map(int, tokens))


def _checked_params(
    params: SamplingParams, prompt_length: int, info: EngineInfo, tokenizer: Tokenizer | None
) -> SamplingParams:
    if params.bad_words or params.dry_sequence_breakers:
        params = _with_words_as_ids(params, tokenizer)
    elif params.logit_bias is not None or params.logits_processors is not None:  # dicts, which the caller may change
        params = dataclasses.replace(params)
    for name in ("stop_token_ids", "logit_bias", "allowed_token_ids", "dry_sequence_breaker_ids", "draft_token_ids"):
        checks.token_ids(f"each token id of {name}", getattr(params, name), info.vocab_size)
    for word in params.bad_words_ids or ():
        checks.token_ids("each token id of bad_words_ids", word, info.vocab_size)
    if params.top_p_reset_id is not None:
        checks.token_ids("top_p_reset_id", [params.top_p_reset_id], info.vocab_size)
    for name in params.logits_processors or ():
        if name not in info.logits_processors:
            checks.refuse(
                "each of logits_processors", f"one that the engine has ({list(info.logits_processors)})", name
            )
    if params.use_beam_search and (ends := len(end_ids(params, info.eos_token_ids))) + group_size(params) > MAX_OFFERS:
        raise InvalidInputError(
            f"with use_beam_search, best_of and the {ends} end tokens and stop_token_ids may add up to {MAX_OFFERS}"
        )
    if params.draft_token_ids:
        _check_drafts(params.draft_token_ids, params.draft_logits, info)
    if params.stop:
        require(tokenizer, "stop")
    if params.min_tokens > (room := info.max_model_len - prompt_length):
        raise InvalidInputError(
            f"min_tokens is {params.min_tokens}, but max_model_len ({info.max_model_len}) leaves room for {room}"
        )
    return params


def _grammar(params: SamplingParams, info: EngineInfo, tokenizer: Tokenizer | None) -> str | None:
    if (field := guide_field(params)) is None:
        return None
    require(tokenizer, field)
    if not info.eos_token_ids:
        raise InvalidInputError(f"{field} needs a model with an end token, and {info.model} names none")
    translation = grammar.translated(field, getattr(params, field))
    if params.stop:
        text_matcher(translation)
    return translation


def _check_drafts(ids: Sequence[int], logits: bytes | None, info: EngineInfo) -> None:
    if len(ids) > info.max_draft_tokens:
        raise InvalidInputError(
            f"draft_token_ids has {len(ids)} tokens, but this engine has room for {info.max_draft_tokens}: raise "
            "max_num_seqs and max_num_batched_tokens"
        )
    if logits is not None and (width := len(logits) // (4 * len(ids))) != info.vocab_size:
        raise InvalidInputError(f"each row of draft_logits must have {info.vocab_size} entries, got {width}")


def _with_words_as_ids(params: SamplingParams, tokenizer: Tokenizer | None) -> SamplingParams:
    """A bad word is banned with and without a space before it. A breaker is its last token as it follows a letter."""
    tokenizer = require(tokenizer, "bad_words" if params.bad_words else "dry_sequence_breakers")
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    stripped = [word.lstrip(" ") or word for word in params.bad_words or ()]
    words = dict.fromkeys(tuple(encode(space + word)) for word in stripped for space in ("", " "))
    breakers = [encode("a" + breaker)[-1] for breaker in params.dry_sequence_breakers or ()]
    return dataclasses.replace(
        params,
        bad_words=None,
        bad_words_ids=[*(params.bad_words_ids or ()), *filter(None, words)],
        dry_sequence_breakers=None,
        dry_sequence_breaker_ids=[*(params.dry_sequence_breaker_ids or ()), *breakers],
    )


def _check_size(request: Request, info: EngineInfo) -> None:
    params, length = request.params, len(request.prompt_token_ids)
    outputs = (length_limit(request, limits_of(info)) - length) * group_size(params) * (params.max_tokens != 0)
    positions = length * params.prompt_logits + outputs * params.output_logits
    if positions > (most := MAX_LOGITS_BYTES // (4 * info.vocab_size)):
        raise InvalidInputError(
            f"prompt_logits and output_logits may cover {most} positions ({MAX_LOGITS_BYTES >> 20} MiB), but this "
            f"request may have {positions}: shorten the prompt or max_tokens"
        )
