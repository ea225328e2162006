"""`jaxserve.v1.Inference` over gRPC, with the standard health and reflection services."""

import asyncio
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxserve import __version__, checks
from jaxserve.engine import intake
from jaxserve.engine.client import MAX_BUFFERED_TOKENS, EngineClient, Stream, off_loop_if_long
from jaxserve.engine.loop import describe
from jaxserve.errors import EngineStoppedError, GenerationError, InvalidInputError, OverloadedError
from jaxserve.params import MAX_BAD_WORD_TOKENS, SamplingParams
from jaxserve.request import Logprob, RequestOutput
from jaxserve.v1 import inference_pb2 as pb

logger = logging.getLogger("jaxserve")

MAX_REQUEST_BYTES = 4 << 20
MAX_MESSAGES = 8192
MAX_DETOKENIZE_IDS = 1 << 18

# gRPC's own refusal is RESOURCE_EXHAUSTED, which invites a retry, so it is kept for what is too large to read at all.
_MAX_TRANSPORT_BYTES = 64 << 20
_MAX_PENDING_CALLS = 1 << 16  # accepted but not yet handed to Python; at the default of 1,000 a burst is cancelled
_MAX_DETAIL_LENGTH = 512  # escaped, it stays under the 8 KiB of metadata that clients accept
_FAREWELL_SECONDS = 1.0  # for the last statuses to reach their callers

_SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_CODES = {
    InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    EngineStoppedError: grpc.StatusCode.UNAVAILABLE,
    GenerationError: grpc.StatusCode.INTERNAL,
}
_EARLY_STOPPING: dict[int, object] = {pb.EARLY_STOPPING_TRUE: True, pb.EARLY_STOPPING_NEVER: "never"}

type Context = grpc.aio.ServicerContext


class GrpcFrontEnd:
    """A gRPC server in the running event loop. Other processes of the same user may share its port."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._calls: set[asyncio.Task[Any]] = set()
        self._refusing: asyncio.Task[None] | None = None  # gRPC's own drain, which `stop` cuts short
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(
            options=[
                ("grpc.so_reuseport", 1),
                ("grpc.max_receive_message_length", _MAX_TRANSPORT_BYTES),
                ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
                ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
            ]
        )
        unary, streaming = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods = {
            "Generate": unary(self._handler(self._generate, pb.GenerateRequest)),
            "GenerateStream": streaming(self._handler(self._generate_stream, pb.GenerateRequest)),
            "Tokenize": unary(self._handler(self._tokenize, pb.TokenizeRequest)),
            "Detokenize": unary(self._handler(self._detokenize, pb.DetokenizeRequest)),
            "Info": unary(self._handler(self._info, pb.InfoRequest)),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, methods)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    async def start(self, address: str) -> int:
        """Listens on `host:port`, and returns the port."""
        port = self._server.add_insecure_port(address)
        await self._health.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        return port

    async def drain(self) -> None:
        """Takes no new call, and returns when the open ones have ended. Health watchers are not waited for."""
        await self._health.enter_graceful_shutdown()
        self._refusing = asyncio.create_task(self._server.stop(grace=checks.INT32_MAX))
        while self._calls:
            await asyncio.wait(self._calls)

    async def stop(self) -> None:
        """Closes every connection. Close the client first, so that open calls end with its reason."""
        await self._server.stop(grace=_FAREWELL_SECONDS)

    def _handler(
        self, method: Callable[[Any, Context], Awaitable[Message | None]], kind: type[Message]
    ) -> Callable[[bytes, Context], Awaitable[bytes | None]]:
        """Wraps a method from bytes to bytes: gRPC would report a fault in its own parsing as the server's."""

        async def handle(raw: bytes, context: Context) -> bytes | None:
            if task := asyncio.current_task():
                self._calls.add(task)
                task.add_done_callback(self._calls.discard)
            try:
                response = await method(_parse(kind, raw), context)
                return None if response is None else response.SerializeToString()
            except tuple(_CODES) as error:
                code = next(code for known, code in _CODES.items() if isinstance(error, known))
                detail = str(error)
            except grpc.aio.BaseError:  # a write to a caller that has gone
                return None
            except Exception as error:
                logger.exception("A gRPC call failed")
                code, detail = grpc.StatusCode.INTERNAL, describe(error)
            await context.abort(code, detail[:_MAX_DETAIL_LENGTH])
            return None

        return handle

    # A cancel or a passed deadline cancels the handler's task, and leaving the stream's block aborts the request.

    async def _generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        with await self._open(request) as stream:
            result = await stream.whole()
        return await off_loop_if_long(partial(_response, result), _scores(result))

    async def _generate_stream(self, request: pb.GenerateRequest, context: Context) -> None:
        with await self._open(request) as stream:
            async for result in stream:
                if result.prompt_logprobs or len(result.outputs) > 1:
                    response = await off_loop_if_long(partial(_response, result), _scores(result))
                else:
                    response = _response(result)
                await context.write(response.SerializeToString())

    async def _open(self, request: pb.GenerateRequest) -> Stream:
        given = [name for name in ("prompt", "prompt_token_ids", "messages") if getattr(request, name)]
        if len(given) != 1:
            raise InvalidInputError(
                "exactly one of prompt, prompt_token_ids and messages must be given and not empty, got "
                + (" and ".join(given) or "none")
            )
        params = _sampling_params(request.sampling_params)
        salt = request.cache_salt if request.HasField("cache_salt") else None
        if request.messages:
            return await self._client.open_chat(_messages(request), params, priority=request.priority, cache_salt=salt)
        prompt = {given[0]: getattr(request, given[0]), "cache_salt": salt}
        return await self._client.open(prompt, params, priority=request.priority)

    async def _tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        tokenizer = intake.require(self._client.tokenizer, "Tokenize")
        if request.messages:
            if request.prompt or request.HasField("add_special_tokens"):
                raise InvalidInputError("messages cannot be given with prompt or add_special_tokens")
            messages, options = _messages(request), _given(request, "add_generation_prompt")
            ids = await self._client.prepare(lambda: tokenizer.encode_chat(messages, **options), messages)
        else:
            if request.HasField("add_generation_prompt"):
                raise InvalidInputError("add_generation_prompt needs messages")
            text, options = request.prompt, _given(request, "add_special_tokens")
            ids = await self._client.prepare(lambda: tokenizer.encode(text, **options), text)
        return pb.TokenizeResponse(token_ids=ids)

    async def _detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        tokenizer = intake.require(self._client.tokenizer, "Detokenize")

        def decode() -> str:
            ids = checks.items("token_ids", request.token_ids, MAX_DETOKENIZE_IDS)
            checks.token_ids("each of token_ids", ids, self._client.info.vocab_size)
            return tokenizer.decode(ids, **_given(request, "skip_special_tokens"))

        return pb.DetokenizeResponse(text=await self._client.prepare(decode, request.token_ids))

    async def _info(self, request: pb.InfoRequest, context: Context) -> pb.InfoResponse:
        return pb.InfoResponse(
            version=__version__,
            max_queued_requests=self._client.max_queued_requests,
            max_buffered_tokens=MAX_BUFFERED_TOKENS,
            max_request_bytes=MAX_REQUEST_BYTES,
            stats=pb.EngineStats(**_published(await self._client.stats(), pb.EngineStats)),
            **_published(self._client.info, pb.InfoResponse),
        )


def _parse(kind: type[Message], raw: bytes) -> Message:
    if len(raw) > MAX_REQUEST_BYTES:
        unbounded = [
            field.name for field in kind.DESCRIPTOR.fields if not field.has_presence and field.default_value != 0
        ]
        raise InvalidInputError(
            f"the request has {len(raw)} bytes, but max_request_bytes is {MAX_REQUEST_BYTES}"
            + (f": shorten {' or '.join(unbounded)}" if unbounded else "")
        )
    try:
        request = kind.FromString(raw)
    except DecodeError:
        raise InvalidInputError(f"the request is not a {kind.DESCRIPTOR.full_name}, or its text is not UTF-8") from None
    _refuse_unknown_fields(request)
    return request


def _refuse_unknown_fields(message: Message) -> None:
    """A newer client's option must not be dropped in silence."""
    for field in UnknownFieldSet(message):
        raise InvalidInputError(
            f"field {field.field_number} of {message.DESCRIPTOR.name} is unknown to jaxserve {__version__}"
        )


def _given(message: Message, name: str) -> dict[str, Any]:
    """An optional field as a keyword argument, so that its default is declared once, in the library."""
    return {name: getattr(message, name)} if message.HasField(name) else {}


def _published(record: Any, kind: type[Message]) -> dict[str, Any]:
    """The fields of one of the engine's records that the protocol has too."""
    return {name: value for name, value in dataclasses.asdict(record).items() if name in kind.DESCRIPTOR.fields_by_name}


def _sampling_params(message: pb.SamplingParams) -> SamplingParams:
    _refuse_unknown_fields(message)
    values = {field.name: value for field, value in message.ListFields()}
    if message.early_stopping:
        values["early_stopping"] = _EARLY_STOPPING.get(message.early_stopping, message.early_stopping)
    if words := checks.items("bad_words_ids", message.bad_words_ids, MAX_BAD_WORD_TOKENS):
        for word in words:
            _refuse_unknown_fields(word)
        values["bad_words_ids"] = [word.token_ids for word in words]
    return SamplingParams(**values)


def _messages(request: pb.GenerateRequest | pb.TokenizeRequest) -> list[dict[str, str]]:
    turns = checks.items("messages", request.messages, MAX_MESSAGES)
    for turn in turns:
        _refuse_unknown_fields(turn)
    return [{"role": turn.role, "content": turn.content} for turn in turns]


def _response(result: RequestOutput) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        num_prompt_tokens=len(result.prompt_token_ids), num_cached_tokens=result.num_cached_tokens
    )
    for position in result.prompt_logprobs or ():
        _fill(response.prompt_logprobs.add(), position or {})
    if result.prompt_logits is not None:
        response.prompt_logits = result.prompt_logits.tobytes()
    for output in result.outputs:
        message = response.outputs.add(
            index=output.index,
            text=output.text,
            token_ids=output.token_ids,
            cumulative_logprob=output.cumulative_logprob,
            finish_reason=output.finish_reason,
            num_draft_tokens=output.num_draft_tokens,
            num_accepted_tokens=output.num_accepted_tokens,
        )
        if isinstance(output.stop_reason, str):
            message.stop_string = output.stop_reason
        elif output.stop_reason is not None:
            message.stop_token_id = output.stop_reason
        for position in output.logprobs or ():
            _fill(message.logprobs.add(), position)
        if output.logits is not None:
            message.logits = output.logits.tobytes()
    return response


def _fill(message: pb.PositionLogprobs, position: Mapping[int, Logprob]) -> None:
    for token, scored in position.items():
        entry = message.by_token_id[token]
        entry.logprob, entry.rank = scored.logprob, scored.rank
        if scored.decoded_token is not None:
            entry.decoded_token = scored.decoded_token


def _scores(result: RequestOutput) -> list[dict[int, Logprob]]:
    """What makes a response slow to build."""
    lists = [result.prompt_logprobs, *(output.logprobs for output in result.outputs)]
    return [position for positions in lists for position in positions or () if position]
