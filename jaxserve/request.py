"""What goes into the engine and what comes out of it, as plain values."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from jaxtyping import Float32

from jaxserve.params import SamplingParams

MAX_LOGITS_BYTES = 256 << 20  # that one request may ask for
DEFAULT_RETENTION = 35  # of 0 to 100, as in TensorRT-LLM

type FinishReason = Literal["stop", "length", "abort", "error"]
type Scored = list[tuple[int, float, int]]  # (token id, logprob, rank) of one token, then of the likeliest ones


def end_ids(params: SamplingParams, eos_token_ids: Iterable[int]) -> frozenset[int]:
    """The tokens that end a request."""
    return frozenset(params.stop_token_ids or ()).union(() if params.ignore_eos else eos_token_ids)


class Media(msgspec.Struct, frozen=True, array_like=True):
    """One input of a model's encoder: a tile of an image, a soft prompt, a clip of speech or an encoder's prompt."""

    digest: bytes  # 16 bytes, of all that decides the encoder's output
    data: bytes  # an array, in C order
    dtype: str
    shape: tuple[int, ...]
    length: int  # of the encoder's output, in tokens
    start: int | None = None  # where that output stands in the prompt; None if the decoder attends across to it
    encoded: bool = False  # `data` is that output already, as a soft prompt is

    @classmethod
    def of(cls, array: np.ndarray, *, length: int, start: int | None = None, encoded: bool = False) -> "Media":
        data = array.tobytes()
        digest = hashlib.blake2b(repr((array.dtype.name, array.shape, length, encoded)).encode(), digest_size=16)
        digest.update(data)
        return cls(digest.digest(), data, array.dtype.name, array.shape, length, start, encoded)

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Retention(NamedTuple):
    """How much it is worth to keep a range of the prompt in the prefix cache."""

    start: int | None  # None for the output
    end: int | None  # None for the prompt's end
    priority: int
    seconds: float | None = None  # from the request's end until the default applies again


class Handover(NamedTuple):
    """Ties a request that only computes a prompt to the later one, perhaps on another server, that continues it."""

    ticket: bytes
    keep: bool  # whether this is the first of the two


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One prompt to continue. Every protocol becomes this."""

    request_id: str
    prompt_token_ids: Sequence[int]
    params: SamplingParams = field(default_factory=SamplingParams)
    priority: int = 0  # lower runs first
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes
    grammar: str | None = None  # what guides it, in llguidance's form
    adapter: str | None = None  # its name on the way to the engine; from there on, the digest of its content
    media: tuple[Media, ...] = ()  # in the prompt's order
    banned_first: tuple[int, ...] = ()  # ids that the first output token may not be
    retention: tuple[Retention, ...] = ()
    handover: Handover | None = None
    label: str | None = None  # the id that its client knows, if that is not `request_id`


class Detail(msgspec.Struct, array_like=True, gc=False):
    """What few events carry. One that is about the prompt, or has `offers`, has no token."""

    logits: bytes | None = None  # float32, for the event's token or for a run of the prompt
    prompt_start: int = 0  # the first position of that run
    prompt_count: int = 0
    prompt_logprobs: list[Scored] | None = None  # of the token after each position of the run
    offers: list[tuple[int, float, float, int]] | None = None  # a beam's best (token id, score, logprob, rank)


class Event(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step did for one choice of a request. A choice's last event has a `finish_reason`."""

    request_id: str
    token_id: int | None
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0
    logprobs: Scored | None = None
    error: str | None = None  # the cause, when `finish_reason` is "error"
    index: int = 0  # of the choice
    more: bool = False  # with a `finish_reason`: other choices go on
    detail: Detail | None = None
    drafts: tuple[int, int] | None = None  # on a step's first event: how many were verified, and how many accepted
    weight_version: int = 0  # of the weights that made it


@dataclass(frozen=True, slots=True, kw_only=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None


@dataclass(slots=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None  # the stop string or stop token that ended it
    logits: Float32[np.ndarray, "tokens vocab"] | None = None
    num_draft_tokens: int = 0  # these two are of the whole output so far
    num_accepted_tokens: int = 0


@dataclass(slots=True, kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    prompt_logits: Float32[np.ndarray, "prompt vocab"] | None = None
    encoder_prompt_token_ids: list[int] | None = None  # if the model has an encoder for text
    weight_version: int = 0  # of the weights that made the latest token
    first_weight_version: int = 0  # lower than that if the request spans an update
