"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import contextlib
import math
import reprlib
import time
import zlib
from collections.abc import AsyncGenerator
from typing import Any, Literal

import msgspec
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from jaxserve.engine import transcription
from jaxserve.engine.transcription import Job, Segment, Transcription
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.bodies import PATIENCE_SECONDS, EventStream, json_response
from jaxserve.frontends.errors import MalformedError, TooLargeError, UnsupportedError, in_callers_terms
from jaxserve.frontends.openai.replies import error_body
from jaxserve.frontends.openai.service import Service
from jaxserve.frontends.serving import Serving
from jaxserve.media.whisper import language_codes
from jaxserve.params import SamplingParams

_MOST_PARTS = 64
_PIECE = 1 << 16
_TIMED = ("verbose_json", "srt", "vtt")
_GRANULARITIES = "timestamp_granularities[]"


class _Form(msgspec.Struct, kw_only=True):
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"
    temperature: float = 0.0
    # The rest are vLLM's.
    max_completion_tokens: int | None = None
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0

    def params(self) -> SamplingParams:
        names = self.__struct_fields__
        fields = {name: getattr(self, name) for name in names[names.index("temperature") :]}
        return SamplingParams(max_tokens=fields.pop("max_completion_tokens"), **fields)


async def transcribe(service: Service, request: web.Request) -> web.StreamResponse:
    return await _answer(service, request, "transcribe")


async def translate(service: Service, request: web.Request) -> web.StreamResponse:
    return await _answer(service, request, "translate")


async def _answer(service: Service, request: web.Request, task: str) -> web.StreamResponse:
    recording, form = _checked(await _parts(service.serving, request))
    service.check_model(form.model)
    client, arrived = service.serving.client, time.monotonic()
    with in_callers_terms(lambda word: "max_completion_tokens" if word == "max_tokens" else word):
        options = {"language": form.language, "prompt": form.prompt, "timestamps": form.response_format in _TIMED}
        job = await transcription.prepare(client, recording, form.params(), task=task, **options)
        if form.stream:
            async with contextlib.aclosing(job.follow(client, arrived=arrived)) as texts:
                return await _stream(request, job, texts)
        result = await job.finish(client, arrived=arrived)
    return await asyncio.to_thread(_whole, result, form, task)


async def _parts(serving: Serving, request: web.Request) -> list[tuple[str, bytes]]:
    if request.content_type != "multipart/form-data":
        raise MalformedError("the body must be multipart/form-data, with the audio in its part `file`")
    serving.check_size(0, (request.content_length or 0) - serving.options.max_request_bytes)
    sizes = [0, 0]  # of the text, and of the audio
    parts: list[tuple[str, bytes]] = []
    try:
        reader = await request.multipart()
        while part := await asyncio.wait_for(reader.next(), PATIENCE_SECONDS):
            if not isinstance(part, BodyPartReader) or len(parts) == _MOST_PARTS:
                break
            data = bytearray()
            while not part.at_eof():
                data += (piece := await asyncio.wait_for(part.read_chunk(_PIECE), PATIENCE_SECONDS))
                sizes[part.name == "file"] += len(piece)
                serving.check_size(*sizes)
            parts.append((part.name or "", bytes(data)))
    except TooLargeError:
        raise
    except TimeoutError:
        raise MalformedError(f"no more of the request's body came for {PATIENCE_SECONDS} s") from None
    except (ValueError, RuntimeError, AssertionError, web.RequestPayloadError, HttpProcessingError):  # as aiohttp's are
        raise MalformedError("the request's body is cut short, or is not multipart as its headers say") from None
    if part:
        raise MalformedError(f"the body may have at most {_MOST_PARTS} parts, and none of them multipart itself")
    return parts


def _checked(parts: list[tuple[str, bytes]]) -> tuple[bytes, _Form]:
    files = [data for name, data in parts if name == "file"]
    if len(files) != 1:
        raise MalformedError(f"file must be given once, got {len(files)} parts of that name")
    fields: dict[str, str] = {}
    for name, data in parts:
        if name == "file" or not data:  # a form sends its empty fields too
            continue
        if name == _GRANULARITIES and data != b"segment":
            raise UnsupportedError("timestamp_granularities may hold only segment: words are not timed")
        if name not in (*_Form.__struct_fields__, _GRANULARITIES):
            raise UnsupportedError(f"{reprlib.repr(name)} is not supported in a request with audio")
        try:
            fields[name] = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise MalformedError(f"{name} must be UTF-8") from None
    try:
        form = msgspec.convert(fields, _Form, strict=False)
    except msgspec.ValidationError as error:
        raise MalformedError(f"a field is wrong: {str(error)[-256:]}") from None
    if form.response_format not in _TIMED and _GRANULARITIES in fields:
        raise InvalidInputError("timestamp_granularities needs the response_format verbose_json")
    if form.response_format in _TIMED and form.stream:
        raise InvalidInputError(f"stream needs the response_format json or text, got {form.response_format}")
    return files[0], form


async def _stream(request: web.Request, job: Job, texts: AsyncGenerator[str]) -> web.StreamResponse:
    """The deltas add up to the whole text, so white space at either end is held back."""
    held, started = await anext(texts), False  # a bad file is refused before the status is sent
    async with EventStream(request, error_body, last=b"data: [DONE]\n\n") as events:
        text: str | None = ""
        while text is not None:
            held = held + text if started else (held + text).lstrip()
            if delta := held.rstrip():
                await events.send({"type": "transcript.text.delta", "delta": delta})
                held, started = held[len(delta) :], True
            text = await anext(texts, None)
        result = job.result()
        await events.send({"type": "transcript.text.done", "text": result.text, "finish_reason": result.finish_reason})
    return events.response


def _whole(result: Transcription, form: _Form, task: str) -> web.Response:
    if form.response_format == "text":
        return web.Response(text=result.text + "\n")
    if form.response_format in ("srt", "vtt"):
        return web.Response(text=_subtitles(result.segments, form.response_format))
    usage = {"type": "duration", "seconds": math.ceil(result.duration)}
    body: dict[str, Any] = {"text": result.text, "finish_reason": result.finish_reason, "usage": usage}
    if form.response_format == "verbose_json":
        names = [name for name, code in language_codes().items() if code == (result.language or "en")]
        body |= {
            "task": task,
            "language": names[0] if names else result.language,
            "duration": result.duration,
            "segments": [_segment(*numbered, form.temperature) for numbered in enumerate(result.segments)],
        }
    return json_response(body)


def _segment(number: int, segment: Segment, temperature: float) -> dict[str, Any]:
    text = segment.text.encode()
    return {
        "id": number,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": temperature,
        "compression_ratio": len(text) / len(zlib.compress(text)),
    }


def _subtitles(segments: list[Segment], kind: str) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        text = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return text.replace(".", ",") if kind == "srt" else text

    cues = ["WEBVTT\n\n"] if kind == "vtt" else []
    for number, segment in enumerate((one for one in segments if one.text.strip()), 1):
        text = " ".join(segment.text.split()).replace("-->", "->")  # a blank line or an arrow would end the cue
        if kind == "vtt":
            text = text.replace("&", "&amp;").replace("<", "&lt;")
        cues.append(f"{number}\n" * (kind == "srt") + f"{clock(segment.start)} --> {clock(segment.end)}\n{text}\n\n")
    return "".join(cues)
