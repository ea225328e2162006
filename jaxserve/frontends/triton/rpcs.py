"""`inference.GRPCInferenceService`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import grpc

from jaxserve.engine.intake import MAX_NAME_LENGTH
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.rpc import Context, Method, abort
from jaxserve.frontends.triton import lookups, tensors
from jaxserve.frontends.triton.calls import Call, Outputs, read_call, refuse_extensions
from jaxserve.frontends.triton.messages import message
from jaxserve.frontends.triton.models import Model
from jaxserve.frontends.triton.service import Order, Send, Service
from jaxserve.frontends.triton.tensors import DATATYPES, Tensor

_MAX_OPEN_CALLS = 8192  # of one stream; no more of it is read until one ends

_Request, _Response, _StreamResponse = map(
    message, ("ModelInferRequest", "ModelInferResponse", "ModelStreamInferResponse")
)
_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def methods(service: Service) -> dict[str, Method]:
    def lookup(name: str, answer: Callable[[Any], dict[str, Any]]) -> Method:
        async def handle(request: Any, context: Context) -> Any:
            return message(f"{name}Response")(**answer(request))

        return Method(handle, message(f"{name}Request"), probe=name.endswith(("Live", "Ready")))

    async def infer(request: Any, context: Context) -> Any:
        model, reply = service.find_unary(request.model_name, request.model_version), _Response()

        async def send(responses: list[Outputs], last: bool) -> None:
            _fill(reply, model, request.id, responses[0])

        await service.run(_order(model, request, send, many=False))
        return reply

    async def stream_infer(requests: AsyncIterator[Any], context: Context) -> None:
        await _Conversation(service, context).serve(requests)

    answers: dict[str, Callable[[Any], dict[str, Any]]] = {
        "ServerLive": lambda _: {"live": service.serving.live},
        "ServerReady": lambda _: {"ready": service.serving.ready},
        "ModelReady": lambda asked: {"ready": service.is_ready(asked.name, asked.version)},
        "ServerMetadata": lambda _: lookups.server_metadata(),
        "ModelMetadata": lambda asked: lookups.model_metadata(service.find(asked.name, asked.version)),
        "ModelConfig": lambda asked: {"config": service.find(asked.name, asked.version).config},
        "ModelStatistics": lambda asked: lookups.statistics(service, asked.name, asked.version),
        "RepositoryIndex": lambda asked: {"models": lookups.index(service, asked.repository_name, asked.ready)},
    }
    return {
        **{name: lookup(name, answer) for name, answer in answers.items()},
        "ModelInfer": Method(infer, _Request, media=True),
        "ModelStreamInfer": Method(stream_infer, _Request, "stream_stream", media=True),
    }


class _Conversation:
    """One ModelStreamInfer. Its calls run at once, and one that fails leaves the others running."""

    def __init__(self, service: Service, context: Context) -> None:
        self._service, self._context = service, context
        self._writing = asyncio.Lock()  # gRPC takes one write at a time, and the lock keeps their order
        self._calls: set[asyncio.Task[None]] = set()
        self._errors_end_it = ("triton_grpc_error", "true") in map(tuple, context.invocation_metadata() or ())

    async def serve(self, requests: AsyncIterator[Any]) -> None:
        """The caller's last message, one that cannot be read, or a drain ends the stream, after its open calls."""
        serving = self._service.serving
        reading, stopping = asyncio.create_task(self._read(requests)), asyncio.create_task(serving.stopping.wait())
        reading.add_done_callback(lambda task: task.cancelled() or task.exception())  # or asyncio may log it
        try:
            await asyncio.wait([reading, stopping], return_when=asyncio.FIRST_COMPLETED)
            while self._calls:
                await asyncio.wait(self._calls)
            if not reading.done():
                serving.check_ready()
            reading.result()
        finally:
            for task in (reading, stopping, *self._calls):
                task.cancel()

    async def _read(self, requests: AsyncIterator[Any]) -> None:
        room = asyncio.Semaphore(_MAX_OPEN_CALLS)
        async for request in requests:
            await room.acquire()
            self._calls.add(task := asyncio.create_task(self._answer(request)))
            task.add_done_callback(self._calls.discard)
            task.add_done_callback(lambda _: room.release())

    async def _answer(self, request: Any) -> None:
        async def send(responses: list[Outputs], last: bool) -> None:
            async with self._writing:
                for number, outputs in enumerate(responses, 1):
                    reply = _StreamResponse()
                    _fill(reply.infer_response, model, call_id, outputs)
                    await self._write(reply, last and number == len(responses))

        call_id = request.id
        with contextlib.suppress(ConnectionError, grpc.aio.BaseError):
            try:
                model = self._service.find(request.model_name, request.model_version)
                await self._service.run(_order(model, request, send, many=True))
            except ConnectionError:
                raise
            except Exception as raised:
                await self._fail(call_id, self._service.serving.failed(raised))

    async def _fail(self, call_id: str, error: Exception) -> None:
        async with self._writing:
            if self._errors_end_it:
                try:
                    await abort(self._context, error)
                finally:  # gRPC does not cancel a handler that has aborted
                    for task in self._calls:
                        task.cancel()
            reply = _StreamResponse(error_message=str(error), infer_response={"id": call_id[:MAX_NAME_LENGTH]})
            await self._write(reply, True)

    async def _write(self, reply: Any, final: bool) -> None:
        reply.infer_response.parameters["triton_final_response"].bool_param = final
        try:
            await self._context.write(reply.SerializeToString())
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise ConnectionResetError("the caller has gone") from None


def _order(model: Model, request: Any, send: Send, *, many: bool) -> Order:
    def read() -> Call:
        for output in request.outputs:
            refuse_extensions(output.name, output.parameters)
        parameters = {key: value for key, given in request.parameters.items() for _, value in given.ListFields()}
        return read_call(model, _inputs(request), [output.name for output in request.outputs], parameters)

    return Order(model=model, id=request.id, size=request.ByteSize(), read=read, send=send, many=many)


def _inputs(request: Any) -> Iterator[Tensor]:
    raw = request.raw_input_contents
    for number, given in enumerate(request.inputs):
        refuse_extensions(given.name, given.parameters)
        if not raw:
            data = list(getattr(given.contents, _CONTENTS[given.datatype])) if given.datatype in _CONTENTS else []
        elif len(raw) != len(request.inputs) or given.contents.ListFields():
            raise InvalidInputError("raw_input_contents must have one entry for each input, in place of its contents")
        yield Tensor(given.name, given.datatype, list(given.shape), raw[number] if raw else data)


def _fill(reply: Any, model: Model, call_id: str, outputs: Outputs) -> None:
    reply.model_name, reply.model_version, reply.id = model.name, model.version, call_id
    for name, array in outputs.items():
        reply.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        reply.raw_output_contents.append(tensors.to_bytes(array))
