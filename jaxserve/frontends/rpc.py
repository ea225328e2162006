"""The gRPC server that the protocols add their services to, with the standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from jaxserve import checks
from jaxserve.errors import EngineStoppedError, GenerationError, InvalidInputError, OverloadedError, UnknownAdapterError
from jaxserve.frontends.errors import (
    MalformedError,
    NotFoundError,
    TooLargeError,
    UnauthorizedError,
    UnsupportedError,
    by_kind,
)
from jaxserve.frontends.serving import Serving

type Context = grpc.aio.ServicerContext

# gRPC's own refusal is RESOURCE_EXHAUSTED, which invites a retry, so it is kept for what is too large to read at all.
_MAX_TRANSPORT_BYTES = 64 << 20
_MAX_PENDING_CALLS = 1 << 16  # accepted but not yet handed to Python; at the default of 1,000 a burst is cancelled
_MAX_DETAIL_LENGTH = 512  # escaped, it stays under the 8 KiB of metadata that clients accept
_FAREWELL_SECONDS = 1.0  # for the last statuses to reach their callers

_CODES: dict[type[Exception], grpc.StatusCode] = {
    InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    UnknownAdapterError: grpc.StatusCode.NOT_FOUND,
    UnsupportedError: grpc.StatusCode.UNIMPLEMENTED,
    UnauthorizedError: grpc.StatusCode.UNAUTHENTICATED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    EngineStoppedError: grpc.StatusCode.UNAVAILABLE,
    GenerationError: grpc.StatusCode.INTERNAL,
}


@dataclass(frozen=True)
class Method:
    """`handler(request, context)` returns its response, or writes each one's bytes with `context.write`.

    For "stream_stream", `request` is an async iterator of messages. A cancel or a passed deadline cancels the handler.
    A probe needs no key, and is also called while the model loads.
    """

    handler: Callable[[Any, Context], Awaitable[Message | None]]
    request: type[Message]
    shape: Literal["unary_unary", "unary_stream", "stream_stream"] = "unary_unary"
    probe: bool = False
    media: bool = False  # there is room for those too, and the handler calls `Serving.check_size`


class RpcServer:
    """Make it in the running event loop. Other processes of the same user may share its port."""

    def __init__(self, serving: Serving) -> None:
        self._serving = serving
        self._services = [""]
        self._reflected = [health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._refusing: asyncio.Task[None] | None = None  # gRPC's own drain, which `stop` cuts short
        self._health = health.aio.HealthServicer()
        most = serving.options.max_request_bytes + serving.options.max_media_bytes
        self._server = grpc.aio.server(
            options=[
                ("grpc.so_reuseport", 1),
                ("grpc.max_receive_message_length", min(max(_MAX_TRANSPORT_BYTES, most), checks.INT32_MAX)),
                ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
                ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
            ]
        )

    def add(self, service: str, methods: Mapping[str, Method], *, reflected: bool = False) -> None:
        """`reflected` lists the service for reflection, which knows the messages of protobuf's default pool alone."""
        handlers = {
            name: getattr(grpc, f"{method.shape}_rpc_method_handler")(self._handler(method))
            for name, method in methods.items()
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        self._services.append(service)
        if reflected:
            self._reflected.append(service)

    async def start(self, address: str, tls: grpc.ServerCredentials | None) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(
            _GuardedReflection(self._reflected, self._serving), self._server
        )
        if tls is None:
            self._server.add_insecure_port(address)
        else:
            self._server.add_secure_port(address, tls)
        await self.show_health()
        await self._server.start()

    async def show_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in self._services:
            await self._health.set(service, statuses.SERVING if self._serving.ready else statuses.NOT_SERVING)

    async def refuse_calls(self) -> None:
        """Tells health watchers and clients to go elsewhere. Open calls go on."""
        await self._health.enter_graceful_shutdown()
        self._refusing = asyncio.create_task(self._server.stop(grace=checks.INT32_MAX))

    async def stop(self) -> None:
        """Closes every connection. Close the engine's client first, so that open calls end with its reason."""
        await self._server.stop(grace=_FAREWELL_SECONDS)

    def _handler(self, method: Method) -> Callable[[Any, Context], Awaitable[bytes | None]]:
        """Wraps a method from bytes to bytes: gRPC would report a fault in its own parsing as the server's."""
        serving, most = self._serving, self._serving.options.max_request_bytes

        def read(raw: bytes) -> Message:
            return parse(method.request, raw, most, serving.media_bytes if method.media else 0)

        async def parsed(messages: AsyncIterator[bytes]) -> AsyncIterator[Message]:
            async for raw in messages:
                yield read(raw)

        async def handle(raw: Any, context: Context) -> bytes | None:
            try:
                if not method.probe:
                    serving.admit(_authorization(context))
                request = parsed(raw) if method.shape == "stream_stream" else read(raw)
                response = await method.handler(request, context)
                return None if response is None else response.SerializeToString()
            except grpc.aio.AbortError:
                raise
            except grpc.aio.BaseError:  # a write to a caller that has gone
                return None
            except Exception as raised:
                error = serving.failed(raised)
            await abort(context, error)
            return None

        return handle


class _GuardedReflection(reflection.aio.ReflectionServicer):
    def __init__(self, services: list[str], serving: Serving) -> None:
        super().__init__(services)
        self._serving = serving

    async def ServerReflectionInfo(self, requests: Any, context: Context) -> AsyncIterator[Message]:
        try:
            self._serving.check_key(_authorization(context))
        except UnauthorizedError as error:
            await abort(context, error)
        async for response in super().ServerReflectionInfo(requests, context):
            yield response


async def abort(context: Context, error: Exception) -> None:
    """Ends a call with the status of an error that `errors.presentable` gave."""
    await context.abort(by_kind(_CODES, error), str(error)[:_MAX_DETAIL_LENGTH])


def parse(kind: type[Message], raw: bytes, max_request_bytes: int, media_bytes: int = 0) -> Message:
    if len(raw) > max_request_bytes + media_bytes:
        unbounded = [
            field.name for field in kind.DESCRIPTOR.fields if not field.has_presence and field.default_value != 0
        ]
        raise TooLargeError(
            f"the request has {len(raw)} bytes, but max_request_bytes is {max_request_bytes}"
            + (f", and max_media_bytes is {media_bytes}" if media_bytes else "")
            + (f": shorten {' or '.join(unbounded)}" if unbounded else "")
        )
    try:
        return kind.FromString(raw)
    except DecodeError:
        raise MalformedError(f"the request is not a {kind.DESCRIPTOR.full_name}, or its text is not UTF-8") from None


def _authorization(context: Context) -> str:
    return next((str(value) for key, value in context.invocation_metadata() or () if key == "authorization"), "")
