"""Turns a caller's prompt into a `Request`, checking everything that the device would get wrong in silence."""

import dataclasses
import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from jaxserve import checks
from jaxserve.config import EngineInfo, EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.media import placeholders, seq2seq
from jaxserve.media.tiles import Tiled
from jaxserve.params import MAX_OFFERS, SamplingParams, group_size, guide_field
from jaxserve.request import MAX_LOGITS_BYTES, Media, Request, end_ids
from jaxserve.scheduler.groups import length_limit
from jaxserve.scheduler.media import check as check_media
from jaxserve.scheduler.state import limits_of
from jaxserve.text import chat, grammar
from jaxserve.text.grammar_text import text_matcher
from jaxserve.text.tokenizer import Tokenizer, load_tokenizer

type Prompt = str | Sequence[int] | np.ndarray | Mapping[str, Any]

MAX_NAME_LENGTH = 1024  # of a request id or a salt

_TEXT_KEYS = ("prompt", "prompt_token_ids", "prompt_embeds")
_MEDIA_KEYS = ("multi_modal_data", "prompt_embedding_table", "prompt_embeds")


def tokenizer_for(options: EngineOptions) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    if options.tokenizer is not None:  # `revision` names a commit of the model's repository, not of this one
        return load_tokenizer(options.tokenizer, download_dir=options.download_dir)
    return load_tokenizer(options.model, revision=options.revision, download_dir=options.download_dir)


def require(tokenizer: Tokenizer | None, field: str) -> Tokenizer:
    if tokenizer is None:
        raise InvalidInputError(
            f"{field} needs a tokenizer, but skip_tokenizer_init is set or a module was given none; use token ids"
        )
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
    if not isinstance(params, SamplingParams):
        checks.refuse("sampling_params", "a SamplingParams", params)
    if adapter is not None and not info.max_loras:
        raise InvalidInputError("adapter needs an engine with enable_lora or lora_modules")
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    media: tuple[Media, ...]
    banned_first: tuple[int, ...] = ()
    if info.encoder and info.encoder.cross:
        split = seq2seq.split(info, tokenizer, prompt, params)
        params, media, banned_first = split.params, (split.media,), split.banned_first
        tokens = _fitted("decoder_prompt", _integers("decoder_prompt", split.tokens), info, params)
        checks.token_ids("each token id of decoder_prompt", tokens, info.vocab_size)
    else:
        tokens, media = _tokens_and_media(info, tokenizer, prompt, params)
    params = _checked_params(params, len(tokens), info, tokenizer)
    request = Request(
        request_id=checks.text("request_id", request_id, MAX_NAME_LENGTH),
        prompt_token_ids=tokens,
        params=params,
        priority=checks.integer("priority", priority, -checks.INT32_MAX - 1),
        cache_salt=None if salt is None else checks.text("cache_salt", salt, MAX_NAME_LENGTH),
        grammar=_grammar(params, info, tokenizer),
        adapter=None if adapter is None else checks.text("adapter", adapter, MAX_NAME_LENGTH),
        media=media,
        banned_first=banned_first,
    )
    if media:
        check_media(request, limits_of(info))
    if params.prompt_logits or params.output_logits or group_size(params) > 1:
        _check_size(request, info)
    return request


def chat_prompt(
    info: EngineInfo, tokenizer: Tokenizer | None, messages: Sequence[Mapping[str, Any]], params: object
) -> dict[str, Any]:
    """The prompt for the assistant's next turn."""
    if info.encoder and info.encoder.cross:
        raise InvalidInputError(f"{info.model} is an encoder-decoder, which takes a prompt and no messages")
    limit = text_limit(info, params)
    ids = require(tokenizer, "messages").encode_chat(messages, max_model_len=limit)
    if limit and len(ids) >= limit:  # `make_request` would blame a field that the caller never gave
        raise InvalidInputError(
            f"messages have {len(ids)} tokens, but at most {limit - 1} fit: "
            f"max_model_len is {limit}, the output included"
        )
    sources = [source for _, source in chat.images_of(messages)]
    return {"prompt_token_ids": ids} | ({"multi_modal_data": {"image": sources}} if sources else {})


def expanded(info: EngineInfo, tokenizer: Tokenizer | None, prompt: Prompt, params: object = None) -> dict[str, Any]:
    """The same prompt as ids, with all the tokens of its images. `make_request` will not decode those again."""
    _, tokens, found, table = _read(info, tokenizer, prompt, None if params is None else text_limit(info, params))
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    media = {"multi_modal_data": {"image": found}, "prompt_embedding_table": table}
    return {"prompt_token_ids": tokens, "cache_salt": salt} | media


def has_media(source: object) -> bool:
    """Whether a prompt or a conversation has anything but text, which takes long to check however short it is."""
    if isinstance(source, Mapping):
        return any(prompt.get(key) is not None for prompt in _sides(source) for key in _MEDIA_KEYS)
    is_chat = isinstance(source, Sequence) and len(source) > 0 and isinstance(source[0], Mapping)
    return is_chat and any(chat.image_parts(cast(Sequence[Any], source)))


def has_files(source: object) -> bool:
    """Whether any of its media are still to be decoded. Decoded ones are large, and must not wait behind those."""
    if not isinstance(source, Mapping):
        return has_media(source)
    found = [data for side in _sides(source) if isinstance(data := side.get("multi_modal_data"), Mapping)]
    firsts = [one for data in found for some in data.values() for one in (some[:1] if type(some) is list else [some])]
    return not all(isinstance(one, Tiled | Media) for one in firsts)


def _sides(prompt: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [side for side in (prompt, prompt.get("encoder_prompt")) if isinstance(side, Mapping)]


def text_limit(info: EngineInfo, params: object) -> int | None:
    """The length at which a text need not be tokenised further, since it will be refused."""
    return None if getattr(params, "truncate_prompt_tokens", None) else info.max_model_len


def prompt_text(prompt: Prompt) -> str | None:
    text: object = prompt.get("encoder_prompt", prompt) if isinstance(prompt, Mapping) else prompt
    text = text.get("prompt") if isinstance(text, Mapping) else text
    return text if isinstance(text, str) else None


def _tokens_and_media(
    info: EngineInfo, tokenizer: Tokenizer | None, prompt: Prompt, params: SamplingParams
) -> tuple[list[int], tuple[Media, ...]]:
    field, whole, found, table = _read(info, tokenizer, prompt, text_limit(info, params))
    tokens = _fitted(f"{field}, with its images," if found else field, whole, info, params)
    checks.token_ids(f"each token id of {field}", tokens, info.vocab_size + (0 if table is None else len(table)))
    if not found and table is None:
        return tokens, ()
    if len(tokens) < len(whole):
        lost = whole[: -len(tokens)] if params.truncation_side == "left" else whole[len(tokens) :]
        if max(lost) >= info.vocab_size or (info.encoder and info.encoder.settings["image_token_id"] in lost):
            raise InvalidInputError(
                f"truncate_prompt_tokens would keep {len(tokens)} of {len(whole)} tokens and cut into an image or a "
                "soft prompt: raise it, change truncation_side, or leave that part out"
            )
    return placeholders.place(info, tokens, found, table)


def _read(
    info: EngineInfo, tokenizer: Tokenizer | None, prompt: Prompt, limit: int | None
) -> tuple[str, list[int], list[Tiled], np.ndarray | None]:
    """The field that holds the text, its expanded ids, the images and the table. It is not truncated yet."""
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    field = _text_key(info, prompt)
    value, table = prompt[field], prompt.get("prompt_embedding_table")
    if field == "prompt_embeds":
        if table is not None:
            raise InvalidInputError("prompt_embeds is the whole prompt, so it takes no prompt_embedding_table")
        table = placeholders.read_table(info, field, value)
        value = range(info.vocab_size, info.vocab_size + len(table))
    elif table is not None:
        table = placeholders.read_table(info, "prompt_embedding_table", table)
    if field == "prompt":
        if not isinstance(value, str) or not value:
            checks.refuse("prompt", "a string that is not empty", value)
        value = require(tokenizer, "a text prompt").encode(value, max_model_len=limit)
    tokens = _integers(field, value, limit)
    found = placeholders.read_images(info, prompt.get("multi_modal_data"))
    return field, placeholders.expand(info, tokenizer, tokens, found), found, table


def _text_key(info: EngineInfo, prompt: Mapping[str, Any]) -> str:
    if apart := [key for key in ("encoder_prompt", "decoder_prompt") if key in prompt]:
        raise InvalidInputError(f"{apart[0]} needs an encoder-decoder, which {info.model} is not")
    optional = ("multi_modal_data", "prompt_embedding_table", "cache_salt")
    keys = [key for key in prompt if key not in optional]
    if len(keys) != 1 or keys[0] not in _TEXT_KEYS:
        wanted = f"either {' or '.join(_TEXT_KEYS)}, and optionally {', '.join(optional)}"
        checks.refuse("a prompt's keys", wanted, list(prompt))
    return keys[0]


def _integers(field: str, tokens: Any, limit: int | None = None) -> list[int]:
    if hasattr(tokens, "tolist"):  # an array from any library
        tokens = tokens.tolist()
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Sequence):
        checks.refuse(field, "a list of token ids", tokens)
    if not tokens:
        raise InvalidInputError(f"{field} must have at least one token")
    if limit is not None:
        _check_length(field, len(tokens), limit)
    if (kinds := set(map(type, tokens))) == {int}:
        return list(tokens)
    if not all(issubclass(kind, numbers.Integral) and kind is not bool for kind in kinds):
        checks.refuse(field, "a list of integers", tokens)
    return list(map(int, tokens))


def _fitted(field: str, tokens: list[int], info: EngineInfo, params: SamplingParams) -> list[int]:
    if kept := params.truncate_prompt_tokens:
        if kept == -1:
            room = info.max_model_len - (params.max_tokens or 1)
            kept = room if room > 0 else info.max_model_len - 1
        tokens = tokens[-kept:] if params.truncation_side == "left" else tokens[:kept]
    _check_length(field, len(tokens), info.max_model_len)
    return tokens


def _check_length(field: str, length: int, max_model_len: int) -> None:
    if length >= max_model_len:
        raise InvalidInputError(
            f"{field} has {length} tokens, but at most {max_model_len - 1} fit: "
            f"max_model_len is {max_model_len}, the output included"
        )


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
    if info.deterministic:
        raise InvalidInputError("draft_token_ids cannot be used with a deterministic engine")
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
