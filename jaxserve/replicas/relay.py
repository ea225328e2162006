"""Relays HTTP and gRPC calls to replicas. A caller that leaves cancels its handler, which hangs up on the replica."""

from collections.abc import Callable, Mapping
from functools import partial

import aiohttp
import grpc
from aiohttp import web
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from jaxserve.engine.threads import off_loop_if_long
from jaxserve.errors import EngineStoppedError
from jaxserve.frontends import bodies
from jaxserve.frontends.errors import UnsupportedError
from jaxserve.frontends.http import HttpServer
from jaxserve.frontends.openai import replies as openai
from jaxserve.frontends.rpc import Context, Method, RpcServer, abort
from jaxserve.frontends.tgi import errors as tgi
from jaxserve.replicas import prompts
from jaxserve.replicas.seats import LOST, Seat, Seats
from jaxserve.v1 import inference_pb2 as pb

# Those of one connection, and those that the gateway has dealt with.
_NOT_RELAYED = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host", "expect", "date", "server"}
    | {"content-length", "content-encoding", "accept-encoding", "authorization", "proxy-authorization", "origin"}
)
_CHANNEL = [
    ("grpc.use_local_subchannel_pool", 1),  # a connection for each call spreads them over the replica's front ends
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # or a call that connects just as a drain begins spins, and takes memory without end
    ("grpc.max_receive_message_length", -1),
]


class Relay:
    """Make it in the running event loop. `key` is the one that the replicas ask for."""

    def __init__(self, seats: Seats, key: str) -> None:
        self._seats, self._credentials = seats, {"authorization": f"Bearer {key}"}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(), headers=self._credentials
        )

    def mount(self, http: HttpServer, rpc: RpcServer) -> None:
        for path in ("/", "/generate", "/generate_stream"):
            http.add("POST", path, partial(self._http, tgi.error_body), tgi.error_reply)
        for verb in ("GET", "POST"):
            http.add(verb, "/v2{rest:(/.*)?}", _refuse_triton, tgi.error_reply)
            http.add(verb, "/{rest:.+}", partial(self._http, openai.error_body), openai.error_reply)
        service = pb.DESCRIPTOR.services_by_name["Inference"]
        methods = {
            method.name: Method(
                partial(self._rpc, method),
                GetMessageClass(method.input_type),
                "unary_stream" if method.server_streaming else "unary_unary",
                media=True,
            )
            for method in service.methods
        }
        rpc.add(service.full_name, methods, reflected=True)

    async def close(self) -> None:
        await self._session.close()

    async def _http(self, failure: Callable[[Exception], object], request: web.Request) -> web.StreamResponse:
        body = await bodies.read_body(request, media=True)

        async def relay(seat: Seat) -> web.StreamResponse:
            url = f"http://{seat.addresses.http}{request.rel_url.raw_path_qs}"
            async with seat.watched():
                reply = await self._session.request(
                    request.method, url, data=body or None, headers=_relayed(request.headers), allow_redirects=False
                )
            async with reply:
                headers = _relayed(reply.headers)
                if reply.status == 503:
                    raise EngineStoppedError(LOST)
                if reply.content_type != "text/event-stream":
                    async with seat.watched():
                        return web.Response(body=await reply.read(), status=reply.status, headers=headers)
                async with bodies.EventStream(request, failure, headers=headers) as out, seat.watched():
                    begun = bytearray()  # only whole events are passed on, so that an error's event can follow them
                    async for piece in reply.content.iter_any():
                        begun += piece
                        if (end := begun.rfind(b"\n\n", -len(piece) - 1)) >= 0:
                            await out.response.write(bytes(begun[: end + 2]))
                            del begun[: end + 2]
                return out.response

        return await self._seats.run(await off_loop_if_long(partial(prompts.of_json, body), body), relay)

    async def _rpc(self, method: MethodDescriptor, request: Message, context: Context) -> Message | None:
        path, raw = f"/{method.containing_service.full_name}/{method.name}", request.SerializeToString()
        metadata = tuple(self._credentials.items())

        async def relay(seat: Seat) -> Message | None:
            begun = False
            try:
                async with grpc.aio.insecure_channel(str(seat.addresses.grpc), _CHANNEL) as channel, seat.watched():
                    if not method.server_streaming:
                        reply = await channel.unary_unary(path)(raw, metadata=metadata)
                        return GetMessageClass(method.output_type).FromString(reply)
                    async for reply in channel.unary_stream(path)(raw, metadata=metadata):
                        begun = True
                        await context.write(reply)
                    return None
            except grpc.aio.AioRpcError as status:
                if status.code() != grpc.StatusCode.UNAVAILABLE:
                    await context.abort(status.code(), status.details() or "")
            except EngineStoppedError:
                pass
            if begun:
                await abort(context, EngineStoppedError(LOST))
            raise EngineStoppedError(LOST)

        return await self._seats.run(await off_loop_if_long(partial(prompts.of_message, request), raw), relay)


def _relayed(headers: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value.encode(errors="replace").decode()  # its bytes need not be UTF-8
        for name, value in headers.items()
        if name.lower() not in _NOT_RELAYED
    }


async def _refuse_triton(request: web.Request) -> web.StreamResponse:
    raise UnsupportedError("Triton's API is not served with --num-replicas: it keeps state in one server")
