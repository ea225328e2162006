"""Splits the prompt of an encoder-decoder model into the encoder's input and the decoder's first tokens."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxserve import checks
from jaxserve.config import EncoderInfo, EngineInfo
from jaxserve.errors import InvalidInputError
from jaxserve.media.whisper import Whisper
from jaxserve.params import SamplingParams, guide_field
from jaxserve.request import Media, Request, RequestOutput
from jaxserve.text.tokenizer import Tokenizer


class Split(NamedTuple):
    tokens: list[int]  # the decoder's
    params: SamplingParams
    media: Media
    banned_first: tuple[int, ...] = ()


class _Side(NamedTuple):
    """What was given for the encoder, or for the decoder."""

    field: str
    text: Any = None  # or token ids
    audio: Any = None

    @property
    def has_text(self) -> bool:
        return self.text is not None and not (isinstance(self.text, str | list | tuple) and not self.text)


def split(info: EngineInfo, tokenizer: Tokenizer | None, prompt: Any, params: SamplingParams) -> Split:
    """A lone text is T5's encoder's, and Whisper's decoder's."""
    assert info.encoder is not None
    hears = info.encoder.kind == "whisper"
    if isinstance(prompt, Mapping):
        prompt = {key: value for key, value in prompt.items() if key != "cache_salt"}
    if isinstance(prompt, Mapping) and prompt.keys() & {"encoder_prompt", "decoder_prompt"}:
        if prompt.keys() - {"decoder_prompt"} != {"encoder_prompt"}:
            checks.refuse("a prompt's keys", "encoder_prompt, with decoder_prompt or cache_salt", list(prompt))
        encoder, decoder = (_side(field, prompt.get(field)) for field in ("encoder_prompt", "decoder_prompt"))
        if decoder.audio is not None or (hears and encoder.has_text):
            raise InvalidInputError("audio belongs in encoder_prompt, and the text that goes with it in decoder_prompt")
    else:
        encoder = _side("prompt", prompt)
        decoder = encoder if hears else _Side("decoder_prompt")
    return (_split_speech if hears else _split_text)(info, info.encoder, tokenizer, encoder, decoder, params)


def language_probe(request: Request, info: EngineInfo) -> Request | None:
    """The request that must run first, if this one's language is to be detected."""
    if info.encoder is None or info.encoder.kind != "whisper":
        return None
    whisper = Whisper.of(info.encoder)
    if not whisper.languages or list(request.prompt_token_ids[:2]) != [whisper.start] * 2:
        return None
    return replace(request, prompt_token_ids=[whisper.start], params=whisper.detection(), grammar=None, banned_first=())


def with_language(request: Request, probed: RequestOutput) -> Request:
    """A probe fails only on logits that are not finite, and then the request will too."""
    start, _, *rest = request.prompt_token_ids
    return replace(request, prompt_token_ids=[start, *(probed.outputs[0].token_ids or [start]), *rest])


def encoder_tokens(request: Request) -> list[int] | None:
    """The prompt of an encoder for text."""
    media = request.media
    return media[0].array().tolist() if media and media[0].start is None and len(media[0].shape) == 1 else None


def _side(field: str, given: Any) -> _Side:
    if not isinstance(given, Mapping):
        return _Side(field, given)
    if [key for key in given if key != "multi_modal_data"] not in ([], ["prompt"], ["prompt_token_ids"]):
        wanted = "prompt or prompt_token_ids, with multi_modal_data; or encoder_prompt and decoder_prompt"
        checks.refuse(f"the keys of {field}", wanted, list(given))
    text, ids, data = (given.get(key) for key in ("prompt", "prompt_token_ids", "multi_modal_data"))
    if not isinstance(text, str | None):
        checks.refuse(field, "a string", text)
    if isinstance(ids, str):
        checks.refuse("prompt_token_ids", "a list of token ids", ids)
    if data is not None and (not isinstance(data, Mapping) or data.keys() - {"audio"}):
        got = list(data) if isinstance(data, Mapping) else data
        checks.refuse("multi_modal_data", "a dict whose one key is audio: this model takes nothing else", got)
    audio = data.get("audio") if data else None
    if isinstance(audio, list):
        if len(audio) != 1:
            raise InvalidInputError(f"a prompt has one audio, such as (samples, rate), got a list of {len(audio)}")
        (audio,) = audio
    return _Side(field, text if ids is None else ids, audio)


def _split_text(
    info: EngineInfo, takes: EncoderInfo, tokenizer: Tokenizer | None, encoder: _Side, decoder: _Side, params: Any
) -> Split:
    if encoder.audio is not None:
        raise InvalidInputError(f"audio is not supported: {info.model} reads only text")
    if guide := guide_field(params):
        raise InvalidInputError(f"{guide} is not supported with T5, whose tokens cannot spell every text")
    if not encoder.has_text:
        checks.refuse(encoder.field, "a string or a list of token ids that is not empty", encoder.text)
    most, kept = min(takes.length, info.encoder_pages * info.block_size), params.truncate_prompt_tokens
    ids = _ids(encoder, info, tokenizer, special=True, limit=None if kept else most)
    if kept:
        kept = most if kept == -1 else kept
        ids = ids[-kept:] if params.truncation_side == "left" else ids[:kept]
        params = replace(params, truncate_prompt_tokens=None)
    if not 0 < len(ids) <= most:
        reason = "max_model_len" if most == takes.length else "its share of the cache, cross_kv_cache_fraction"
        raise InvalidInputError(f"{encoder.field} has {len(ids)} tokens, but the encoder takes 1 to {most} ({reason})")
    tokens, start = _ids(decoder, info, tokenizer, special=False, limit=info.max_model_len), takes.settings["start"]
    media = Media.of(np.array(ids, takes.dtype), length=len(ids))
    return Split(tokens if tokens[:1] == [start] else [start, *tokens], params, media)


def _split_speech(
    info: EngineInfo, takes: EncoderInfo, tokenizer: Tokenizer | None, encoder: _Side, decoder: _Side, params: Any
) -> Split:
    if encoder.audio is None:
        raise InvalidInputError(
            f"{info.model} transcribes speech, so a prompt needs audio: give it in multi_modal_data, or to a server's "
            "/v1/audio/transcriptions or whisper_bls"
        )
    if params.truncate_prompt_tokens:
        raise InvalidInputError("truncate_prompt_tokens cannot be used with audio")
    whisper = Whisper.of(takes)
    tokens = _ids(decoder, info, tokenizer, special=False, limit=info.max_model_len)
    if not tokens:
        tokens = [*whisper.opening, *filter(None, [whisper.no_timestamps])]
    elif whisper.start not in tokens:
        tokens = [whisper.start, *tokens]
    # Words of one token cost the sampler nothing.
    params = replace(params, bad_words_ids=[*(params.bad_words_ids or ()), *zip(whisper.banned)])
    media = encoder.audio if isinstance(encoder.audio, Media) else whisper.only_clip(encoder.audio)
    return Split(tokens, params, media, tuple(whisper.banned_first))


def _ids(side: _Side, info: EngineInfo, tokenizer: Tokenizer | None, *, special: bool, limit: int | None) -> list[int]:
    if not side.has_text:
        return []
    ids = side.text.tolist() if hasattr(side.text, "tolist") else side.text
    if isinstance(ids, str):
        if tokenizer is None:
            raise InvalidInputError(f"{side.field} as text needs a tokenizer, but skip_tokenizer_init is set")
        ids = tokenizer.encode(ids, add_special_tokens=special, max_model_len=limit)
    listed = isinstance(ids, Sequence) and not isinstance(ids, bytes)
    if not (listed and all(issubclass(kind, numbers.Integral) and kind is not bool for kind in set(map(type, ids)))):
        checks.refuse(side.field, "a string or a list of token ids", ids)
    checks.token_ids(f"each token id of {side.field}", ids, info.vocab_size)
    return list(map(int, ids))
