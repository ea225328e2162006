"""What the OpenAI routes share: the defaults, the model's names, and the making of prompts and parameters."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from jaxserve import checks
from jaxserve.engine import intake
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.bodies import decode, read_body
from jaxserve.frontends.errors import NotFoundError
from jaxserve.frontends.openai.bodies import Body, converted, refuse_unsupported
from jaxserve.frontends.openai.guides import Guide, guide_fields
from jaxserve.frontends.openai.sampling import load_defaults, sampling_fields
from jaxserve.frontends.serving import Serving
from jaxserve.params import SamplingParams
from jaxserve.text.reasoning import Thinking
from jaxserve.text.tool_calls import parser_for

_ANY_MODEL = (None, "", "tgi", "dummy")  # the last two are what TGI's clients send for the one that is served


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

    async def read(self, request: web.Request) -> tuple[Body, bytes]:
        """The body, and its bytes: their number tells whether work on it is long."""
        body = decode(raw := await read_body(request), dict[str, Any])
        self.check_model(converted("model", body.get("model"), str | None))
        refuse_unsupported(body)
        return body, raw

    def check_model(self, name: str | None) -> None:
        if name not in _ANY_MODEL and name not in self.serving.model_names:
            raise NotFoundError(f"model {name[:256]!r} does not exist; this server has {self.serving.model_names}")

    def fields(self, body: Body) -> dict[str, Any]:
        return {"logprobs_mode": self.options.logprobs_mode} | sampling_fields(body, self.defaults)

    def encode(self, field: str, text: str, fields: dict[str, Any], *, add_special_tokens: bool) -> list[int]:
        tokenizer = intake.require(self.tokenizer, f"{field} as text")
        limit = None if fields.get("truncate_prompt_tokens") else self.serving.client.info.max_model_len
        try:
            return tokenizer.encode(text, add_special_tokens=add_special_tokens, max_model_len=limit)
        except InvalidInputError as error:
            raise self._too_long(str(error)) from None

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

        return await self.serving.client.prepare(make, fields if guide is None else range(sys.maxsize))

    def _check_room(self, length: int, fields: dict[str, Any], output: int) -> None:
        if kept := fields.get("truncate_prompt_tokens"):
            length = min(length, max(checks.integer("truncate_prompt_tokens", kept, -1), 1))
        if length >= (limit := self.serving.client.info.max_model_len):
            raise self._too_long(f"the request has {length} tokens of prompt, which leave no room for an output")
        if output > limit:
            raise self._too_long(f"max_tokens is {output}")

    def _too_long(self, detail: str) -> InvalidInputError:
        """Clients recognise this error by its first words."""
        limit = self.serving.client.info.max_model_len
        return InvalidInputError(f"This model's maximum context length is {limit} tokens, and {detail}")
