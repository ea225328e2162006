"""All that the benchmark knows of OpenAI's API: how to ask a server for its model, and how to stream one request."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Any, Self

import aiohttp
import msgspec

from jaxserve import checks
from jaxserve.bench.options import CHAT_ENDPOINT
from jaxserve.bench.target import ANSWER_SECONDS, RETRY_SECONDS, Message, ServerState, Target
from jaxserve.bench.workload import Limits, Sample
from jaxserve.errors import GenerationError, InvalidInputError

_MOST_REASON = 300  # bytes


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: dict[str, Any] | None = None

    @property
    def has_text(self) -> bool:
        return bool(self.text) or any(value for key, value in (self.delta or {}).items() if key != "role")


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Connection:
    """Each open request has a socket of its own. A call that fails raises `GenerationError`, with the reason."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=ANSWER_SECONDS),
            headers={"content-type": "application/json", "accept-encoding": "identity", **target.headers},
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def state(self, wait: float = 0) -> ServerState:
        """Tries for `wait` seconds to reach a server that is not ready yet."""
        deadline, target = time.monotonic() + wait, self._target
        while not isinstance(models := await self._models(), list):
            if time.monotonic() >= deadline:
                raise GenerationError(models)
            await asyncio.sleep(RETRY_SECONDS)
        named = (model for model in models if target.model in (None, model.id))
        if (model := next(named, None)) is None and target.model is None:
            raise InvalidInputError(f"{target.address} lists no model: name one with --model")
        model = model or _Model(target.model or "")  # a server may take names that it does not list
        unknown = checks.INT32_MAX
        limits = Limits(target.vocab_size, model.max_model_len or unknown, unknown, unknown, 1)
        return ServerState({"model": model.id, "max_model_len": model.max_model_len, "url": target.address}, limits)

    async def _models(self) -> list[_Model] | str:
        """Or why there is no answer yet."""
        try:
            url, timeout = f"{self._target.address}/v1/models", aiohttp.ClientTimeout(ANSWER_SECONDS)
            async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
                if response.status == 200:
                    return msgspec.json.decode(await response.read(), type=_Models).data
                if response.status >= 500:
                    return await _refusal(response)
                if response.status == 404 and self._target.model is not None:
                    return []
                raise GenerationError(f"/v1/models gave {await _refusal(response)}")
        except (aiohttp.ClientError, TimeoutError) as error:
            return _describe(error)
        except ValueError as error:
            raise GenerationError(f"/v1/models gave no list of models: {error}") from None

    async def stream(self, sample: Sample, salt: str) -> AsyncGenerator[Message]:
        """A chunk with text and no usage counts as one token, until a usage says how many there were."""
        url, counted, events = f"{self._target.address}{self._target.endpoint}", 0, EventReader()
        try:
            async with self._session.post(url, data=self._body(sample, salt), allow_redirects=False) as response:
                if response.status != 200:
                    raise GenerationError(await _refusal(response))
                async for received in response.content.iter_any():
                    for data in events.feed(received):
                        message = _message(data, counted)
                        counted += message.tokens
                        yield message
        except (aiohttp.ClientError, TimeoutError) as error:
            raise GenerationError(_describe(error)) from None

    def _body(self, sample: Sample, salt: str) -> bytes:
        target = self._target
        chat = target.endpoint == CHAT_ENDPOINT
        body = {
            "model": target.model,
            **({"messages": [{"role": "user", "content": sample.prompt}]} if chat else {"prompt": sample.prompt}),
            "max_tokens": sample.output_len,
            "temperature": 0,
            "repetition_penalty": 1,  # or a model's generation_config.json would decide
            "ignore_eos": True,
            "cache_salt": salt,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **target.extra_body,
        }
        return msgspec.json.encode({name: value for name, value in body.items() if value is not None})


class EventReader:
    def __init__(self) -> None:
        self._begun: list[bytes] = []  # the pieces of a line that has not ended

    def feed(self, received: bytes) -> list[bytes]:
        """The data of the events that this completes."""
        self._begun.append(received)
        if b"\n" not in received:
            return []
        *lines, rest = b"".join(self._begun).split(b"\n")
        self._begun = [rest]
        return [data for line in lines if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]"]


def _message(data: bytes, counted: int) -> Message:
    try:
        chunk = _decode_chunk(data)
    except (ValueError, RecursionError) as error:
        raise GenerationError(f"an event is not a chunk of a completion: {error}") from None
    if chunk.error is not None:
        reason = chunk.error.get("message", chunk.error) if isinstance(chunk.error, dict) else chunk.error
        raise GenerationError(str(reason)[:_MOST_REASON])
    if (usage := chunk.usage) is None:
        return Message(int(any(choice.has_text for choice in chunk.choices or ())), 0, 0)
    cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
    tokens = usage.completion_tokens - counted
    return Message(tokens, usage.prompt_tokens, cached or 0, late=tokens < 0 or not chunk.choices)


async def _refusal(response: aiohttp.ClientResponse) -> str:
    return f"HTTP {response.status}: {(await response.content.read(_MOST_REASON)).decode(errors='replace')}"


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
