"""KServe's HTTP routes, with Triton's extensions. `/v2/health` is among the shared probes."""

import asyncio
import contextlib
from functools import partial

import msgspec
from aiohttp import web

from jaxserve.engine.threads import off_loop_if_long
from jaxserve.errors import EngineStoppedError, GenerationError, InvalidInputError, OverloadedError, UnknownAdapterError
from jaxserve.frontends import bodies
from jaxserve.frontends.errors import NotFoundError, TooLargeError, UnauthorizedError, UnsupportedError, by_kind
from jaxserve.frontends.triton import lookups
from jaxserve.frontends.triton.bodies import JSON_LENGTH, GenerateBody, InferBody
from jaxserve.frontends.triton.calls import Outputs
from jaxserve.frontends.triton.models import Model
from jaxserve.frontends.triton.service import Order, Service

_STATUSES: dict[type[Exception], int] = {
    InvalidInputError: 400,
    UnauthorizedError: 401,
    NotFoundError: 404,
    UnknownAdapterError: 404,
    TooLargeError: 413,
    GenerationError: 500,
    UnsupportedError: 501,
    OverloadedError: 503,
    EngineStoppedError: 503,
}


class _Index(msgspec.Struct):
    ready: bool = False


def error_body(error: Exception) -> dict[str, str]:
    return {"error": str(error)}


def error_reply(error: Exception) -> web.Response:
    return bodies.json_response(error_body(error), status=by_kind(_STATUSES, error))


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def server(self, request: web.Request) -> web.Response:
        return bodies.json_response(lookups.server_metadata())

    async def ready(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if self._service.is_ready(*_named(request)) else 400)

    async def metadata(self, request: web.Request) -> web.Response:
        return bodies.json_response(lookups.model_metadata(self._service.find(*_named(request))))

    async def config(self, request: web.Request) -> web.Response:
        return bodies.json_response(lookups.as_json(self._service.find(*_named(request)).config))

    async def statistics(self, request: web.Request) -> web.Response:
        return bodies.json_response(lookups.statistics(self._service, *_named(request)))

    async def index(self, request: web.Request) -> web.Response:
        asked = bodies.decode(await bodies.read_body(request) or b"{}", _Index)
        return bodies.json_response(lookups.index(self._service, "", asked.ready))

    async def unsupported(self, request: web.Request) -> web.Response:
        raise UnsupportedError("jaxserve has no model control, shared memory, tracing or log settings")

    async def infer(self, request: web.Request) -> web.Response:
        model, json_length = self._service.find_unary(*_named(request)), request.headers.get(JSON_LENGTH)
        raw = await (bodies.read_body(request, media=True) if json_length else bodies.read_media_json(request))
        body = InferBody(model, raw, json_length, self._service.serving.check_size)
        outputs = await self._one_response(model, body, len(raw))
        heading, tensors = await off_loop_if_long(partial(body.reply, outputs), _elements(outputs))
        if not tensors:
            return web.Response(body=heading, content_type="application/json")
        return web.Response(body=b"".join([heading, *tensors]), headers={JSON_LENGTH: str(len(heading))})

    async def generate(self, request: web.Request) -> web.Response:
        model, raw = self._service.find(*_named(request)), await bodies.read_media_json(request)
        body = GenerateBody(model, raw)
        outputs = await self._one_response(model, body, len(raw))
        return bodies.json_response(await off_loop_if_long(partial(body.reply, outputs), _elements(outputs)))

    async def generate_stream(self, request: web.Request) -> web.StreamResponse:
        """The status waits for the first response, so that an error before it has a status of its own."""
        model, raw = self._service.find(*_named(request)), await bodies.read_media_json(request)
        body, events, writing = GenerateBody(model, raw), bodies.EventStream(request, error_body), asyncio.Lock()

        async def send(responses: list[Outputs], last: bool) -> None:
            values = [body.reply(outputs) for outputs in responses]
            async with writing:
                if not events.response.prepared:
                    await stack.enter_async_context(events)
                await events.send(*values)

        async with contextlib.AsyncExitStack() as stack:
            await self._service.run(Order(model=model, id=body.id, size=len(raw), read=body.read, send=send, many=True))
        return events.response

    async def _one_response(self, model: Model, body: InferBody | GenerateBody, size: int) -> Outputs:
        sent: list[Outputs] = []

        async def send(responses: list[Outputs], last: bool) -> None:
            sent.extend(responses)

        await self._service.run(Order(model=model, id=body.id, size=size, read=body.read, send=send, many=False))
        return sent[0]


def _named(request: web.Request) -> tuple[str, str]:
    return request.match_info.get("model", ""), request.match_info.get("version", "")


def _elements(outputs: Outputs) -> range:
    return range(sum(array.size for array in outputs.values()))
