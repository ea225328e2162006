"""A request by jaxserve's own gRPC service, or by Triton's."""

import asyncio
import contextlib
import itertools
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

import grpc
import numpy as np

from benchmarks.served_decode import CHANNEL_OPTIONS
from benchmarks.soak.asks import Ask, BreachError, Piece, RefusedError
from benchmarks.soak.by_http import triton_ends, triton_inputs, triton_model
from jaxserve.frontends.triton.messages import SERVICE, message
from jaxserve.v1 import inference_pb2 as pb

_OURS = "/" + pb.DESCRIPTOR.services_by_name["Inference"].full_name
_TRITONS = "/" + SERVICE.full_name
_CHANNELS = 8  # the server spreads connections, not calls, over its front ends
# With so small a window, the server's writes wait for a slow reader.
_NARROW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 256)]
_GARBAGE = b"\x0a\xff\xff"
_TYPES = {bool: ("BOOL", "?"), int: ("INT32", "<i4"), float: ("FP32", "<f4")}
_Request, _Response, _StreamResponse = map(
    message, ("ModelInferRequest", "ModelInferResponse", "ModelStreamInferResponse")
)


class Grpc:
    def __init__(self, address: str) -> None:
        self._address = address
        self._channels = [self._connect() for _ in range(_CHANNELS)]
        self._narrow = self._connect(*_NARROW)
        self._conversations = [_Conversation(channel) for channel in self._channels]
        self._turns = itertools.cycle(range(_CHANNELS))

    async def close(self) -> None:
        """Raises if one of Triton's streams has breached its protocol."""
        try:
            await asyncio.gather(*(conversation.close() for conversation in self._conversations))
        finally:
            for channel in (*self._channels, self._narrow):
                await channel.close()

    def call(self, ask: Ask) -> AsyncGenerator[Piece]:
        """Leaving it cancels. Most of Triton's streamed calls share a few streams, which last the whole run."""
        turn = next(self._turns)
        if ask.protocol == "triton_grpc" and ask.stream and ask.manner != "slow" and ask.flaw != "garbage":
            return self._conversations[turn].call(ask)
        return _call(self._narrow if ask.manner == "slow" else self._channels[turn], ask)

    async def drop(self, ask: Ask) -> None:
        """Makes a call on a connection of its own, and closes that."""
        async with self._connect() as channel:
            call = _begin(channel, ask)
            await asyncio.sleep(ask.wait)
        del call

    def _connect(self, *options: tuple[str, int]) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self._address, [*CHANNEL_OPTIONS, *options])


class _Conversation:
    """A ModelStreamInfer. A call on it is cancelled by a request with `stop`, which has a last response too."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._requests: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._inboxes: dict[str, asyncio.Queue[Any]] = {}
        self._owed: dict[str, int] = {}  # last responses, by id
        self._call = channel.stream_stream(f"{_TRITONS}/ModelStreamInfer")(self._outgoing())
        self._reading = asyncio.create_task(self._read())

    async def close(self) -> None:
        self._requests.put_nowait(None)
        await self._reading
        if self._owed:
            raise BreachError("a call on a stream of Triton's never ended")

    async def call(self, ask: Ask) -> AsyncGenerator[Piece]:
        inbox = self._inboxes[ask.name] = asyncio.Queue()
        self._send(ask.name, _triton_request(triton_model(ask), ask.name, triton_inputs(ask)))
        try:
            while True:
                reply = await inbox.get()
                for piece in _triton_pieces(ask, reply):
                    yield piece
                if _is_last(reply):
                    return
        finally:
            del self._inboxes[ask.name]
            if ask.name in self._owed:
                self._send(ask.name, _triton_request("tensorrt_llm", ask.name, {"stop": True}))

    def _send(self, name: str, request: bytes) -> None:
        self._owed[name] = self._owed.get(name, 0) + 1
        self._requests.put_nowait(request)

    async def _outgoing(self) -> AsyncIterator[bytes]:
        while (request := await self._requests.get()) is not None:
            yield request

    async def _read(self) -> None:
        async for raw in self._call:
            reply = _StreamResponse.FromString(raw)
            if (name := reply.infer_response.id) not in self._owed:
                raise BreachError("a call on a stream of Triton's went on after its end")
            self._owed[name] -= _is_last(reply)
            if not self._owed[name]:
                del self._owed[name]
            if inbox := self._inboxes.get(name):
                inbox.put_nowait(reply)


def _begin(channel: grpc.aio.Channel, ask: Ask) -> Any:
    if ask.protocol == "grpc":
        raw = _GARBAGE if ask.flaw == "garbage" else _our_request(ask)
        if ask.stream:
            return channel.unary_stream(f"{_OURS}/GenerateStream")(raw)
        return channel.unary_unary(f"{_OURS}/Generate")(raw)
    raw = _GARBAGE if ask.flaw == "garbage" else _triton_request(triton_model(ask), ask.name, triton_inputs(ask))
    if ask.stream:  # a stream of one request looks the same on the wire
        return channel.unary_stream(f"{_TRITONS}/ModelStreamInfer")(raw)
    return channel.unary_unary(f"{_TRITONS}/ModelInfer")(raw)


async def _call(channel: grpc.aio.Channel, ask: Ask) -> AsyncGenerator[Piece]:
    call = _begin(channel, ask)
    with _statuses(), contextlib.ExitStack() as stack:
        stack.callback(call.cancel)
        if ask.stream:
            async for raw in call:
                for piece in _pieces(ask, raw):
                    yield piece
        else:
            for piece in _pieces(ask, await call):
                yield piece


@contextlib.contextmanager
def _statuses() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        code = error.code().name
        raise RefusedError(
            f"{code}: {error.details()}",
            overloaded=code == "RESOURCE_EXHAUSTED",
            invalid=code in ("INVALID_ARGUMENT", "NOT_FOUND"),
        ) from None


def _pieces(ask: Ask, raw: bytes) -> list[Piece]:
    if ask.protocol == "grpc":
        outputs = pb.GenerateResponse.FromString(raw).outputs
        return [Piece(one.index, one.text, len(one.token_ids), one.finish_reason) for one in outputs]
    if ask.stream:
        return _triton_pieces(ask, _StreamResponse.FromString(raw))
    return [_counted(_Response.FromString(raw)), *triton_ends(ask)]


def _our_request(ask: Ask) -> bytes:
    params = pb.SamplingParams(
        max_tokens=ask.max_tokens,
        temperature=ask.temperature,
        top_p=None if ask.seed is None else 0.9,
        seed=ask.seed,
        n=ask.n,
        stop=ask.stop,
        ignore_eos=True,
        logprobs=5 if ask.logprobs else None,
    )
    adapter = ask.name if ask.flaw == "name" else None
    request = pb.GenerateRequest(prompt=ask.prompt, sampling_params=params, cache_salt=ask.salt, adapter=adapter)
    return request.SerializeToString()


def _triton_request(model: str, name: str, inputs: dict[str, Any]) -> bytes:
    request = _Request(model_name=model, id=name)
    for key, given in inputs.items():
        values = given if isinstance(given, list) else [given]
        if isinstance(values[0], str):
            datatype, raw = "BYTES", b"".join(struct.pack("<I", len(one)) + one.encode("ascii") for one in values)
        else:
            datatype, dtype = _TYPES[type(values[0])]
            raw = np.array(values, dtype).tobytes()
        request.inputs.add(name=key, datatype=datatype, shape=[1, len(values)])
        request.raw_input_contents.append(raw)
    return request.SerializeToString()


def _is_last(reply: Any) -> bool:
    return reply.infer_response.parameters["triton_final_response"].bool_param


def _triton_pieces(ask: Ask, reply: Any) -> list[Piece]:
    """An error on a stream has no code. One of the server's own making shows in its log and its metrics."""
    if reply.error_message:
        raise RefusedError(reply.error_message, overloaded=True, invalid=True)
    return [_counted(reply.infer_response), *(triton_ends(ask) if _is_last(reply) else ())]


def _counted(response: Any) -> Piece:
    outputs = dict(zip((output.name for output in response.outputs), response.raw_output_contents, strict=True))
    return Piece(None, tokens=int(np.frombuffer(outputs["num_output_tokens"], "<i4").sum()))
