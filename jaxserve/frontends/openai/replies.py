"""Runs a request's prompts and answers with their choices, whole or as a stream. Also the form of errors."""

import abc
import asyncio
import contextlib
import re
import time
import uuid
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

from aiohttp import web

from jaxserve import __version__, checks
from jaxserve.engine.stream import Stream
from jaxserve.engine.threads import off_loop_if_long
from jaxserve.errors import EngineStoppedError, GenerationError, InvalidInputError, OverloadedError, UnknownAdapterError
from jaxserve.frontends import errors
from jaxserve.frontends.bodies import EventStream, json_response
from jaxserve.frontends.openai.bodies import FIELDS, Generation, Json, StreamOptions, converted
from jaxserve.frontends.openai.logprobs import Names
from jaxserve.frontends.openai.service import Service
from jaxserve.frontends.serving import together
from jaxserve.params import SamplingParams
from jaxserve.request import CompletionOutput, RequestOutput

_KINDS: dict[type[Exception], tuple[int, str]] = {
    InvalidInputError: (400, "BadRequestError"),
    errors.MalformedError: (400, "Bad Request"),
    errors.UnsupportedError: (400, "BadRequestError"),  # OpenAI's client would try a 501 twice more
    errors.NotFoundError: (404, "NotFoundError"),
    UnknownAdapterError: (404, "NotFoundError"),
    errors.TooLargeError: (413, "RequestTooLargeError"),
    OverloadedError: (429, "RateLimitError"),
    GenerationError: (500, "InternalServerError"),
    EngineStoppedError: (503, "ServiceUnavailableError"),
}
_MAX_ID_LENGTH = 1024


def error_reply(error: Exception) -> web.Response:
    if isinstance(error, errors.UnauthorizedError):
        return json_response({"error": "Unauthorized"}, status=401)
    body = error_body(error)
    return json_response(body, status=body["error"]["code"])


def error_body(error: Exception) -> Json:
    code, kind = errors.by_kind(_KINDS, error)
    first_word = re.match(r"\w*", str(error))
    param = first_word[0] if first_word and first_word[0] in FIELDS else None  # messages start with their field
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def prompt_ids(result: RequestOutput) -> list[int]:
    """Those of the caller's text, which an encoder-decoder gives to its encoder."""
    return result.encoder_prompt_token_ids or result.prompt_token_ids


class Reply(abc.ABC):
    """The answer to one request. Choice `i` of prompt `p` has the index `p * n + i`."""

    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # whole, and of a chunk

    def __init__(
        self, service: Service, asked: Generation, prompts: Sequence[Sequence[int]], params: SamplingParams
    ) -> None:
        if asked.stream_options not in (None, StreamOptions()) and not asked.stream:
            raise InvalidInputError("stream_options needs stream to be true")
        self._service, self._asked, self._prompts, self._params = service, asked, prompts, params
        as_ids = asked.return_tokens_as_token_ids
        self._names = Names(
            service.tokenizer, as_ids=service.options.return_tokens_as_token_ids if as_ids is None else as_ids
        )
        options = asked.stream_options or StreamOptions()
        self._last_usage = bool(options.include_usage)
        self._running_usage = bool(options.include_usage and options.continuous_usage_stats)
        self._head: Json = {}
        self._generated: dict[int, int] = {}  # by choice
        self._read: dict[int, tuple[int, int]] = {}  # by prompt: its tokens, and those that were cached

    @abc.abstractmethod
    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, first: bool) -> Json | None:
        """What is new of a choice, or None if a stream has nothing to say yet."""

    def _opening(self, index: int) -> Json | None:
        """What a stream says of a choice before its first token."""
        return None

    def _of_prompt(self, result: RequestOutput) -> Json:
        """What a whole reply, or a stream's first chunk, says beside its choices."""
        return {}

    def _of_output(self, indices: Iterable[int]) -> Json:
        """What a usage says of these choices, beside their length."""
        return {}

    async def send(
        self, request: web.Request, arrived: float, adapter: str | None, media: dict[str, Any]
    ) -> web.StreamResponse:
        """`media` are further keys of each prompt. It is emptied once the engine has them, since they are large."""
        asked, client = self._asked, self._service.serving.client
        priority = converted("X-Vllm-Priority", _header(request, "X-Vllm-Priority") or asked.priority, int)
        name = _header(request, "X-Request-Id") or asked.request_id
        self._head = {
            "id": self.prefix + checks.text("request_id", name or uuid.uuid4().hex, _MAX_ID_LENGTH),
            "object": self.objects[asked.stream],
            "created": int(time.time()),
            "model": adapter or self._service.serving.model_names[0],
            "system_fingerprint": f"jaxserve-{__version__}",
        }
        with contextlib.ExitStack() as opened:
            streams: list[Stream] = []
            for ids in self._prompts:
                if streams:
                    await asyncio.sleep(0)  # many short prompts would add up to a stall
                prompt = {"prompt_token_ids": ids, "cache_salt": asked.cache_salt}
                stream = await client.open(
                    prompt | media,
                    self._params,
                    request_id=self._head["id"],
                    priority=priority,
                    arrived=arrived,
                    adapter=adapter,
                )
                streams.append(opened.enter_context(stream))
            media.clear()
            if asked.stream:
                async with EventStream(request, error_body, last=b"data: [DONE]\n\n") as events:
                    await together(self._stream(*numbered, events) for numbered in enumerate(streams))
                    if self._last_usage:
                        await events.send({**self._head, "choices": [], "usage": self._total_usage()})
                return events.response
            results = await together(stream.whole() for stream in streams)
        return await off_loop_if_long(partial(self._whole, results), range(sum(map(self._work, results))))

    def _whole(self, results: Sequence[RequestOutput]) -> web.Response:
        choices = []
        for number, result in enumerate(results):
            self._read[number] = len(prompt_ids(result)), result.num_cached_tokens
            for output in result.outputs:
                index = number * self._params.n + output.index
                self._generated[index] = len(output.token_ids)
                choices.append(self._choice(index, result, output, True))
        rest = {"choices": choices, "usage": self._total_usage()}
        return json_response(self._head | rest | self._of_prompt(results[0]))

    async def _stream(self, number: int, stream: Stream, events: EventStream) -> None:
        scored = self._params.logprobs is not None or self._asked.echo
        async for result in stream:
            if scored:
                chunks = await off_loop_if_long(partial(self._chunks, number, result), range(self._work(result)))
            else:
                chunks = self._chunks(number, result)
            if chunks:
                await events.send(*chunks)

    def _chunks(self, number: int, result: RequestOutput) -> list[Json]:
        chunks: list[Json] = []
        for output in result.outputs:
            index = number * self._params.n + output.index
            first = index not in self._generated
            if first and (opening := self._opening(index)):
                chunks.append(self._chunk(opening, result, 0))
            generated = self._generated[index] = self._generated.get(index, 0) + len(output.token_ids)
            if choice := self._choice(index, result, output, first):
                chunks.append(self._chunk(choice, result, generated))
        if number not in self._read and chunks:
            self._read[number] = len(prompt_ids(result)), result.num_cached_tokens
            chunks[0] |= self._of_prompt(result)
        return chunks

    def _chunk(self, choice: Json, result: RequestOutput, generated: int) -> Json:
        usage = None
        if self._running_usage:
            usage = self._usage(len(prompt_ids(result)), result.num_cached_tokens, generated)
            usage |= self._of_output([choice["index"]])
        return {**self._head, "choices": (choice,), "usage": usage}

    def _total_usage(self) -> Json:
        prompt, cached = map(sum, zip(*self._read.values(), strict=True))
        return self._usage(prompt, cached, sum(self._generated.values())) | self._of_output(self._generated)

    def _usage(self, prompt: int, cached: int, generated: int) -> Json:
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        if self._service.options.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage

    def _work(self, result: RequestOutput) -> int:
        """How long a result takes to write out, in characters of text that take as long."""
        work = 0
        for output in result.outputs:
            positions = len(result.prompt_logprobs or ()) + len(output.logprobs or ())
            work += len(output.text) + 32 * positions
            if self._asked.echo and len(self._generated) < len(self._prompts) * self._params.n:
                work += 8 * len(result.prompt_token_ids)
        return work


def _header(request: web.Request, name: str) -> str:
    return request.headers.get(name, "").encode(errors="replace").decode()  # its bytes need not be UTF-8
