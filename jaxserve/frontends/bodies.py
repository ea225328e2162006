"""JSON in and out of HTTP: bounded reading, replies, and server-sent events."""

import asyncio
import codecs
import contextlib
import string
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import msgspec
import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError

from jaxserve.frontends.errors import MalformedError, TooLargeError
from jaxserve.frontends.serving import Serving

MAX_NESTING = 128  # of arrays and objects
PATIENCE_SECONDS = 60  # with a client that sends no more of its body, or takes no more of its reply

SERVING = web.AppKey("serving", Serving)
_BODY = web.RequestKey("body", bytes)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_BASE64 = (string.ascii_letters + string.digits + "+/-_").encode()
_LEVEL_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_PIECE = 1 << 16
# Clients that use `str.splitlines` would cut an event at these.
_LINE_ENDS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise NotImplementedError(f"{type(value).__name__} has no JSON form")


encode = msgspec.json.Encoder(enc_hook=_plain).encode  # NaN and the infinities become null


async def read_body(request: web.Request, *, media: bool = False) -> bytes:
    """The body, decompressed. It may be asked for again.

    With `media` there is room for those too, in base64. The caller holds each part to its limit with `check_size`.
    """
    most, body = request.client_max_size, bytearray()
    message = f"the request's body is too large: max_request_bytes is {most}"
    if media and (more := request.app[SERVING].media_bytes):
        most, message = most + more * 4 // 3, f"{message}, and max_media_bytes is {more}"
    refusal = TooLargeError(message)
    if _BODY not in request:
        if (request.content_length or 0) > most:
            raise refusal
        try:
            while not request.content.at_eof():
                async with asyncio.timeout(PATIENCE_SECONDS):
                    body += await request.content.readany()
                if len(body) > most:
                    raise refusal
        except TimeoutError:
            raise MalformedError(f"no more of the request's body came for {PATIENCE_SECONDS} s") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise MalformedError("the request's body is cut short, or is not encoded as its headers say") from None
        request[_BODY] = bytes(body)
    if len(request[_BODY]) > most:
        raise refusal
    return request[_BODY]


def forget_body(request: web.Request) -> None:
    """Or it would be kept until the reply has ended."""
    del request[_BODY]


async def read_media_json(request: web.Request) -> bytes:
    """Like `read_body` with `media`, for JSON that has them in base64. It is no more work to parse than any other."""
    if len(raw := await read_body(request, media=True)) > request.client_max_size:
        request.app[SERVING].check_size(len(raw.translate(None, _BASE64)))
    return raw


def decode(raw: bytes, kind: Any = Any) -> Any:
    """JSON as a msgspec type. What comes out has no lone surrogate, NaN or infinity."""
    if raw.count(b"[") + raw.count(b"{") > MAX_NESTING and _is_too_deep(raw):
        raise MalformedError(f"the JSON is nested more than {MAX_NESTING} deep")
    try:
        # With no room for a surrogate's other half, msgspec would call the body truncated.
        return msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8) + b" " * 6, type=kind)
    except msgspec.ValidationError as error:
        raise MalformedError(str(error)[:512]) from None
    except msgspec.DecodeError as error:
        raise MalformedError(f"the body is not valid JSON: {error}") from None
    except UnicodeDecodeError:
        raise MalformedError("the body is not valid JSON: its text is not UTF-8, or has a lone surrogate") from None


async def read_json(request: web.Request, kind: Any = Any) -> Any:
    return decode(await read_body(request), kind)


def _is_too_deep(raw: bytes) -> bool:
    marks = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    level = quotes = 0
    for start in range(0, len(marks), _PIECE):
        piece = marks[start : start + _PIECE]
        in_string = (quotes + np.cumsum(piece == ord('"'))) & 1
        levels = level + np.cumsum(_LEVEL_CHANGE[piece] * (1 - in_string))
        if levels.max() > MAX_NESTING:
            return True
        level, quotes = levels.item(-1), in_string.item(-1)
    return False


def json_response(value: object, *, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(value), status=status, headers=headers, content_type="application/json")


class EventStream:
    """A reply of server-sent events, for `async with`. The handler then returns its `response`.

    The status is sent on entry. After that an error in the block is sent as the event that `failure` makes of it.
    `last` follows in either case. After each `heartbeat` seconds of silence a comment is sent, so that a proxy does not
    drop a request that is queued.
    """

    def __init__(
        self,
        request: web.Request,
        failure: Callable[[Exception], object],
        *,
        last: bytes = b"",
        headers: Mapping[str, str] | None = None,
        heartbeat: float | None = None,
    ) -> None:
        self._request, self._failure, self._last, self._heartbeat = request, failure, last, heartbeat
        self._sent_at = time.monotonic()
        self.response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream; charset=utf-8",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",  # or nginx holds events back
                **(headers or {}),
            }
        )

    async def __aenter__(self) -> Self:
        await self.response.prepare(self._request)
        self._beating = asyncio.create_task(self._beat(self._heartbeat)) if self._heartbeat else None
        return self

    async def send(self, *values: object) -> None:
        """An event for each value, in one write."""
        data = b"".join([b"data: %b\n\n" % encode(value) for value in values])
        if not data.isascii():
            for raw, escaped in _LINE_ENDS:
                data = data.replace(raw, escaped)
        self._sent_at = time.monotonic()
        await self.response.write(data)

    async def _beat(self, seconds: float) -> None:
        with contextlib.suppress(ConnectionError):
            while transport := self._request.transport:
                if time.monotonic() - self._sent_at >= seconds:
                    self._sent_at = time.monotonic()
                    if not transport.get_write_buffer_size():  # so this never waits for the client
                        await self.response.write(b":\n\n")
                await asyncio.sleep(self._sent_at + seconds - time.monotonic())

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._beating:
            self._beating.cancel()
        if error is not None and (
            isinstance(error, ConnectionError | TimeoutError) or not isinstance(error, Exception)
        ):
            return False  # the client has gone
        with contextlib.suppress(ConnectionError):
            if error is not None:
                await self.send(self._failure(self._request.app[SERVING].failed(error)))
            await self.response.write_eof(self._last)
        return True
