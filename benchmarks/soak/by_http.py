"""A request by OpenAI's, TGI's or Triton's HTTP routes."""

import asyncio
import socket
import struct
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import aiohttp
import msgspec
import yarl

from benchmarks.soak.asks import Ask, BreachError, Piece, RefusedError

type Json = dict[str, Any]

_SLOW_BUFFER_BYTES = 4096  # with less, Linux can stall a sender for 200 ms a segment
_RESET = struct.pack("ii", 1, 0)  # for SO_LINGER


class Http:
    def __init__(self, url: str) -> None:
        self._url = yarl.URL(url)
        self._usual, self._slow = (
            aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(), **options)
            for connector, options in [
                (aiohttp.TCPConnector(limit=0), {}),
                (aiohttp.TCPConnector(limit=0, socket_factory=_narrow_socket), {"read_bufsize": _SLOW_BUFFER_BYTES}),
            ]
        )

    async def close(self) -> None:
        await self._usual.close()
        await self._slow.close()

    async def call(self, ask: Ask) -> AsyncGenerator[Piece]:
        """Leaving it closes the connection, which is how HTTP cancels."""
        path, body = _request(ask)
        dialect, session = _DIALECTS[ask.protocol], self._slow if ask.manner == "slow" else self._usual
        async with session.post(path, data=body, headers={"Content-Type": "application/json"}) as response:
            if response.status != 200:
                raise _refusal(await response.json(), response.status)
            if not ask.stream:
                for piece in dialect(ask, await response.json()):
                    yield piece
                return
            error, done = None, False
            async for data in _events(response):
                if done or (error and data != b"[DONE]"):
                    raise BreachError("a stream went on after its end")
                if data == b"[DONE]":
                    done = True
                elif "error" in (event := msgspec.json.decode(data)):
                    error = _refusal(event, None)
                else:
                    for piece in dialect(ask, event):
                        yield piece
            if done != (dialect is _openai):
                raise BreachError("only OpenAI's streams, and all of them, end with [DONE]")
            if error:
                raise error
            if dialect is _triton:
                for piece in triton_ends(ask):
                    yield piece

    async def drop(self, ask: Ask) -> None:
        """Sends a request, or only part of it, and resets the connection without reading."""
        path, body = _request(ask)
        head = f"POST {path} HTTP/1.1\r\nHost: {self._url.host}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        _, writer = await asyncio.open_connection(self._url.host, self._url.port)
        try:
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            writer.write(head + (body[:-9] if ask.max_tokens % 4 == 0 else body))
            await asyncio.sleep(ask.wait)
        finally:
            writer.transport.abort()


def _narrow_socket(address: Any) -> socket.socket:
    narrow = socket.socket(*address[:3])
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SLOW_BUFFER_BYTES)
    return narrow


async def _events(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes]:
    rest = b""
    async for received in response.content.iter_any():
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line[5:].strip()
    if rest:
        raise BreachError("a stream ended inside an event")


def _request(ask: Ask) -> tuple[str, bytes]:
    sampled = ask.seed is not None
    if ask.protocol == "tgi":
        path = "/generate_stream" if ask.stream else "/generate"
        parameters = {
            "max_new_tokens": ask.max_tokens,
            "do_sample": sampled,
            "temperature": ask.temperature or None,
            "seed": ask.seed,
            "stop": ask.stop,
            "details": True,
            "top_n_tokens": 5 if ask.logprobs else None,
            "adapter_id": ask.name if ask.flaw == "name" else None,
        }
        body: Json = {"inputs": ask.prompt, "parameters": parameters}
    elif ask.protocol == "triton_http":
        path = f"/v2/models/{triton_model(ask)}/{'generate_stream' if ask.stream else 'generate'}"
        body = {"id": ask.name, **triton_inputs(ask)}
    else:
        path = "/v1/chat/completions" if ask.protocol == "chat" else "/v1/completions"
        body = {
            "model": ask.model,
            "max_tokens": ask.max_tokens,
            "temperature": ask.temperature,
            "seed": ask.seed,
            "n": ask.n,
            "stop": ask.stop,
            "ignore_eos": True,
            "cache_salt": ask.salt,
            "stream": ask.stream,
            "stream_options": {"include_usage": True} if ask.stream else None,
        }
        if ask.protocol == "chat":
            body["messages"] = [{"role": "user", "content": ask.prompt}]
            body |= {"logprobs": True, "top_logprobs": 5} if ask.logprobs else {}
        else:
            body |= {"prompt": ask.prompt, "logprobs": 5 if ask.logprobs else None}
    raw = msgspec.json.encode(body)
    return path, raw[: len(raw) // 2] if ask.flaw == "garbage" else raw


def triton_model(ask: Ask) -> str:
    return ask.name if ask.flaw == "name" else "ensemble"


def triton_inputs(ask: Ask) -> Json:
    inputs = {
        "text_input": ask.prompt,
        "max_tokens": ask.max_tokens,
        "temperature": ask.temperature,
        "num_return_sequences": ask.n,
        "end_id": -1,
        "stream": ask.stream,
        "exclude_input_in_output": True,
        "return_log_probs": ask.logprobs,
        "return_num_output_tokens": True,
    }
    inputs |= {"stop_words": list(ask.stop)} if ask.stop else {}
    return inputs | ({} if ask.seed is None else {"seed": ask.seed, "top_k": 40})


def triton_ends(ask: Ask) -> list[Piece]:
    """Triton marks the end of a call, and not of each choice."""
    return [Piece(choice, finish="stop" if ask.stop else "length") for choice in range(ask.n)]


def _refusal(body: Json, status: int | None) -> RefusedError:
    """In a stream there is no status, and Triton then has nothing but the message."""
    message, kind = body["error"], body.get("error_type")
    if isinstance(message, dict):
        message, status = message["message"], message["code"]
    status = status or {"overloaded": 429, "validation": 422}.get(kind)
    return RefusedError(message, overloaded=status in (429, 503, None), invalid=status in (400, 404, 422))


def _openai(ask: Ask, reply: Json) -> Iterator[Piece]:
    """A stream's usage comes after its choices have ended, so it is a piece of no choice."""
    for choice in reply["choices"]:
        yield Piece(choice["index"], choice.get("text", ""), 0, choice["finish_reason"])
    if usage := reply.get("usage"):
        yield Piece(None, tokens=usage["completion_tokens"])


def _tgi(ask: Ask, reply: Json) -> Iterator[Piece]:
    details = reply["details"] or {}
    yield Piece(0, "", 1 if ask.stream else len(details["tokens"]), details.get("finish_reason"))


def _triton(ask: Ask, reply: Json) -> Iterator[Piece]:
    counts = reply["num_output_tokens"]
    yield Piece(None, tokens=sum(counts) if isinstance(counts, list) else counts)
    if not ask.stream:
        yield from triton_ends(ask)


_DIALECTS = {"completions": _openai, "chat": _openai, "tgi": _tgi, "triton_http": _triton}
