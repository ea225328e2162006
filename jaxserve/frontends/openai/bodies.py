"""The bodies of requests, but for the sampling fields. Null is the same as absent, and unknown fields are ignored."""

from typing import Any, Literal

import msgspec

from jaxserve.frontends.errors import MalformedError, UnsupportedError
from jaxserve.params import DEFAULTS

type Body = dict[str, Any]
type Json = dict[str, Any]  # of a reply

# Fields of vLLM, Aphrodite and OpenAI that would change the answer, with what to do without them.
_UNSUPPORTED = {
    "suffix": "no supported model fills in the middle",
    "prompt_embeds": "it is a pickle, which can run code. gRPC takes a prompt_embedding_table",
    "sampler_priority": "temperature_last and min_p_last are the steps that can move",
    "repetition_detection": "use dry_multiplier or no_repeat_ngram_size",
    "custom_token_bans": "use bad_words_ids or logit_bias",
    "watermarking": "watermark is TGI's green list, which has its own detector",
    "return_token_offsets": "/v1/completions gives text_offset, with echo and logprobs",
    "logprob_token_ids": "use logprobs",
    "thinking_token_budget": "use max_tokens",
    "kv_transfer_params": "a generation server gets its pages by itself, from its --context-peers",
    "vllm_xargs": "logits_processors takes an argument for each processor",
    "aphrodite_xargs": "logits_processors takes an argument for each processor",
    "mm_processor_kwargs": "images are prepared as the checkpoint's processor says",
    "media_io_kwargs": "images are read as a viewer shows them, on white",
    "audio": "replies are text",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "prompt_logits": "gRPC returns logits",
    "output_logits": "gRPC returns logits",
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(msgspec.Struct, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    priority: int = 0
    request_id: str | None = None
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None


class Completion(Generation, kw_only=True):
    prompt: str | list[Any]
    add_special_tokens: bool = True
    logprobs: int | None = None


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    arguments: dict[str, Any] | None = None  # TGI's name for the parameters


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class Conversation(msgspec.Struct, kw_only=True):
    """What a chat's prompt is made from."""

    messages: list[dict[str, Any]]
    tools: list[Tool] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None


class Chat(Generation, kw_only=True):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    return_prompt_text: bool = False


class Tokenize(msgspec.Struct, kw_only=True):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(msgspec.Struct, kw_only=True):
    tokens: list[int]


class UnloadAdapter(msgspec.Struct, kw_only=True):
    lora_name: str


class LoadAdapter(UnloadAdapter, kw_only=True):
    lora_path: str
    load_inplace: bool = False


FIELDS = {
    *(name for kind in (Completion, Conversation, Chat, Detokenize, LoadAdapter) for name in kind.__struct_fields__),
    *("model", "response_format", "structured_outputs", *DEFAULTS, *_UNSUPPORTED),
}


def read[T](body: Body, kind: type[T]) -> T:
    return converted(None, without_nulls(body), kind)


def without_nulls(fields: Body) -> Body:
    return {name: value for name, value in fields.items() if value is not None}


def converted(field: str | None, value: object, kind: Any) -> Any:
    """As leniently as vLLM: "0.5" is a number, and 8.0 an integer."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        fault, _, path = str(error).partition(" - at `$")
        where = f"{field or ''}{path.removesuffix('`')}".removeprefix(".")
        raise MalformedError(f"{where or 'the body'} is wrong: {fault[:256]}") from None


def refuse_unsupported(body: Body) -> None:
    for name, advice in _UNSUPPORTED.items():
        if body.get(name):
            raise UnsupportedError(f"{name} is not supported: {advice}")
