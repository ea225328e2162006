"""The JSON of TGI's routes. As in TGI, keys that are not known are ignored, and null is an absent value."""

from typing import Any, Literal

from msgspec import Struct, field

from jaxserve.frontends.tgi.output import FinishReason, Token


class Grammar(Struct):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: Any


class Parameters(Struct, frozen=True, kw_only=True):
    best_of: int | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    do_sample: bool | None = None
    max_new_tokens: int | None = None
    return_full_text: bool | None = None
    stop: list[str] | None = None
    truncate: int | None = None
    watermark: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    seed: int | None = None
    top_n_tokens: int | None = None
    grammar: Grammar | None = None
    adapter_id: str | None = None


class Generate(Struct):
    inputs: str
    parameters: Parameters | None = None
    stream: bool | None = None


class VertexChat(Struct, kw_only=True, forbid_unknown_fields=True):
    """The part of a chat request that /vertex takes. The rest, such as tools, is refused by name."""

    messages: list[dict[str, Any]]
    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: list[str] | None = None


class Vertex(Struct):
    instances: list[dict[str, Any]]  # each a `Generate` or a `VertexChat`


class PrefillToken(Struct, gc=False):
    id: int
    text: str
    logprob: float | None


class Details(Struct, kw_only=True, omit_defaults=True):
    generated_text: str | None = None  # in `best_of_sequences`
    finish_reason: FinishReason | None
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    best_of_sequences: "list[Details] | None" = None
    top_tokens: list[list[Token]] = field(default_factory=list)


class StreamDetails(Struct):
    finish_reason: FinishReason | None
    generated_tokens: int
    seed: int | None
    input_length: int


class StreamEvent(Struct, kw_only=True, omit_defaults=True, gc=False):
    index: int
    token: Token
    top_tokens: list[Token] = field(default_factory=list)
    generated_text: str | None
    details: StreamDetails | None
