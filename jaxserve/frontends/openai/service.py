"""What the OpenAI routes share: the defaults, the model's names, and the making of prompts and parameters."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiohttp import web

from jaxserve import checks
from jaxserve.adapters import tensorrt
from jaxserve.config import adapter_name
from jaxserve.engine import intake
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.bodies import decode, forget_body, read_body, read_media_json
from jaxserve.frontends.errors import NotFoundError, UnsupportedError
from jaxserve.frontends.limits import LONG
from jaxserve.frontends.openai.bodies import Body, converted, refuse_unsupported
from jaxserve.frontends.openai.guides import Guide, guide_fields
from jaxserve.frontends.openai.sampling import load_defaults, sampling_fields
from jaxserve.frontends.serving import Serving
from jaxserve.params import SamplingParams
from jaxserve.text.reasoning import Thinking
from jaxserve.text.tool_calls import parser_for

_ANY_MODEL = (None, "", "tgi", "dummy")  # the last two are what TGI's clients send for the one that is served


class Call(NamedTuple):
    body: Body
    raw: bytes  # its length tells whether work on the body is long
    adapter: str | None


class Service:
    def __init__(self, serving: Serving) -> None:
        self.serving, self.options, self.tokenizer = serving, serving.options, serving.tokenizer
        self.started = int(time.time())
        self.defaults = load_defaults(serving.engine_options, self.options)
        self.template_variables = self.options.json("default_chat_template_kwargs")
        template = self.tokenizer and self.tokenizer.chat_template
        self.template: str = "".join(template.values()) if isinstance(template, dict) else template or ""
        self.tool_parser = self.options.tool_call_parser or parser_for(self.template)
        if self.options.enable_auto_tool_choice and self.tool_parser is None:
            raise InvalidInputError("--enable-auto-tool-choice needs --tool-call-parser: the chat template shows none")
        if self.options.allowed_lora_path is not None and not serving.engine_options.enable_lora:
            raise InvalidInputError("--allowed-lora-path needs --enable-lora")
        for name in serving.engine_options.lora_modules or ():
            if not tensorrt.is_task(name):
                self.check_adapter_name("each name in --lora-modules", name)

    @property
    def takes_images(self) -> bool:
        return bool(self.serving.client.info.max_num_images)

    @property
    def encodes_prompts(self) -> bool:
        """Whether a prompt goes to an encoder, and so is no part of the output's sequence."""
        encoder = self.serving.client.info.encoder
        return encoder is not None and encoder.cross

    async def read(self, request: web.Request, *, images: bool = False) -> Call:
        """With `images`, the caller holds the rest of the body to its limit."""
        raw = await (read_media_json if images and self.takes_images else read_body)(request)
        forget_body(request)
        body = decode(raw, dict[str, Any])
        adapter = await self.adapter(converted("model", body.get("model"), str | None))
        refuse_unsupported(body)
        return Call(body, raw, adapter)

    async def adapter(self, model: str | None) -> str | None:
        """The adapter that a request's `model` chooses, or None for the model itself."""
        client = self.serving.client
        if model is None or model in (*_ANY_MODEL, *self.serving.model_names):
            return None
        if not tensorrt.is_task(model):
            with contextlib.suppress(InvalidInputError):
                await client.check_adapter(model)
                return model
        raise self._unknown(model, " and the adapters that /v1/models lists" * bool(client.info.max_loras))

    def check_adapter_name(self, field: str, name: str) -> str:
        if name in (*_ANY_MODEL, *self.serving.model_names) or tensorrt.is_task(name):
            checks.refuse(field, "a name that stands for neither the model itself nor one of Triton's tasks", name)
        return adapter_name(field, name)

    def check_writes(self, body: Body) -> None:
        """Refuses what an encoder-decoder cannot do with a text."""
        info = self.serving.client.info
        if info.encoder is not None and info.encoder.kind == "whisper":
            raise UnsupportedError("this model takes speech, and no text: send a recording to /v1/audio/transcriptions")
        for name in ("echo", "continue_final_message", "prompt_logprobs") if self.encodes_prompts else ():
            if body.get(name) is not None and body[name] is not False:
                raise UnsupportedError(f"{name} is not supported: the prompt goes to this model's encoder")

    def check_model(self, name: str | None) -> None:
        if name not in _ANY_MODEL and name not in self.serving.model_names:
            raise self._unknown(name)

    def fields(self, body: Body) -> dict[str, Any]:
        return {"logprobs_mode": self.options.logprobs_mode} | sampling_fields(body, self.defaults)

    def encode(self, field: str, text: str, fields: dict[str, Any], *, add_special_tokens: bool | None) -> list[int]:
        """`add_special_tokens` is None for a chat that does not say."""
        intake.require(self.tokenizer, f"{field} as text")
        limit = None if fields.get("truncate_prompt_tokens") else self.serving.client.info.max_model_len
        try:
            return self.tokenize(text, add_special_tokens, limit)
        except InvalidInputError as error:
            raise self._too_long(str(error)) from None

    def tokenize(self, text: str, add_special_tokens: bool | None, limit: int | None = None) -> list[int]:
        tokenizer = intake.require(self.tokenizer, "tokenize")
        switched_off = self.serving.engine_options.max_num_images == 0 and "<image>" in self.template
        if add_special_tokens is None and (self.takes_images or switched_off):
            return tokenizer.encode_rendered(text, max_model_len=limit)  # LLaVA's template leaves the BOS to this
        return tokenizer.encode(text, add_special_tokens=bool(add_special_tokens), max_model_len=limit)

    async def params(
        self, fields: dict[str, Any], prompts: Sequence[Sequence[int]], guide: Guide | None, thinking: Thinking
    ) -> SamplingParams:
        """Without `max_tokens` in `fields`, the default holds. Either holds as far as the prompt leaves room."""
        asked = fields.get("max_tokens")
        lengths = (asked if asked is not None else self.defaults.max_tokens, self.defaults.most_tokens)
        fields = fields | {"max_tokens": min((length for length in lengths if length is not None), default=None)}
        self._check_room(max(map(len, prompts)), fields, asked or 0)

        def make() -> SamplingParams:
            return SamplingParams(**fields | guide_fields(guide, thinking, self.tokenizer))

        return await self.serving.client.prepare(make, fields if guide is None else LONG)

    def _check_room(self, length: int, fields: dict[str, Any], output: int) -> None:
        if kept := fields.get("truncate_prompt_tokens"):
            length = min(length, max(checks.integer("truncate_prompt_tokens", kept, -1), 1))
        limit = self.serving.client.info.max_model_len
        if self.encodes_prompts:
            if length > limit:
                raise self._too_long(f"the request has {length} tokens of prompt")
        elif length >= limit:
            raise self._too_long(f"the request has {length} tokens of prompt, which leave no room for an output")
        if output > limit:
            raise self._too_long(f"max_tokens is {output}")

    def _unknown(self, name: str, more: str = "") -> NotFoundError:
        return NotFoundError(f"model {name[:256]!r} does not exist; this server has {self.serving.model_names}{more}")

    def _too_long(self, detail: str) -> InvalidInputError:
        """Clients recognise this error by its first words."""
        limit = self.serving.client.info.max_model_len
        return InvalidInputError(f"This model's maximum context length is {limit} tokens, and {detail}")
