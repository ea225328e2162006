"""`jaxserve.v1.Inference`, the native gRPC service."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from jaxserve import __version__, checks
from jaxserve.config import EngineInfo
from jaxserve.engine import intake
from jaxserve.engine.client import EngineClient
from jaxserve.engine.stream import MAX_BUFFERED_TOKENS, Stream
from jaxserve.engine.threads import FILES, off_loop_if_long
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.http import HttpServer
from jaxserve.frontends.limits import MAX_DETOKENIZE_IDS, MAX_MESSAGES
from jaxserve.frontends.rpc import Context, Method, RpcServer
from jaxserve.frontends.serving import Serving
from jaxserve.media import images
from jaxserve.params import MAX_BAD_WORD_TOKENS, SamplingParams
from jaxserve.request import Logprob, RequestOutput
from jaxserve.text.chat import images_of
from jaxserve.v1 import inference_pb2 as pb

_EARLY_STOPPING: dict[int, object] = {pb.EARLY_STOPPING_TRUE: True, pb.EARLY_STOPPING_NEVER: "never"}
_OF_A_PROMPT = ("images", "audio", "decoder_prompt", "decoder_prompt_token_ids", "prompt_embedding_table")


def mount(serving: Serving, http: HttpServer, rpc: RpcServer) -> None:
    rpc.add(pb.DESCRIPTOR.services_by_name["Inference"].full_name, _Service(serving).methods(), reflected=True)


class _Service:
    def __init__(self, serving: Serving) -> None:
        self._serving = serving

    @property
    def _client(self) -> EngineClient:
        return self._serving.client

    def methods(self) -> dict[str, Method]:
        return {
            "Generate": Method(self._generate, pb.GenerateRequest, media=True),
            "GenerateStream": Method(self._generate_stream, pb.GenerateRequest, "unary_stream", media=True),
            "Tokenize": Method(self._tokenize, pb.TokenizeRequest, media=True),
            "Detokenize": Method(self._detokenize, pb.DetokenizeRequest),
            "Info": Method(self._info, pb.InfoRequest),
        }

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
        _refuse_unknown_fields(request)
        given = [name for name in ("prompt", "prompt_token_ids", "messages") if getattr(request, name)]
        if len(given) != 1 and (given or not request.HasField("audio")):
            raise InvalidInputError(
                "exactly one of prompt, prompt_token_ids and messages must be given and not empty, got "
                + (" and ".join(given) or "none")
            )
        params = _sampling_params(request.sampling_params)
        salt = request.cache_salt if request.HasField("cache_salt") else None
        options = {"priority": request.priority, **_given(request, "adapter")}
        self._check_size(request)
        if request.messages:
            if others := [field.name for field, _ in request.ListFields() if field.name in _OF_A_PROMPT]:
                raise InvalidInputError(f"{others[0]} cannot be given with messages")
            return await self._client.open_chat(_messages(request), params, cache_salt=salt, **options)
        prompt = _prompt(request, {name: getattr(request, name) for name in given}, self._client.info)
        return await self._client.open(prompt | {"cache_salt": salt}, params, **options)

    def _check_size(self, request: pb.GenerateRequest | pb.TokenizeRequest) -> None:
        """The transport had room for media, which text may not use."""
        holders: list[Any] = [request, *checks.items("messages", request.messages, MAX_MESSAGES)]
        images.check_count(self._client.info, sum(len(holder.images) for holder in holders))
        if self._serving.media_bytes:
            media = sum(len(file) for holder in holders for file in holder.images)
            if isinstance(request, pb.GenerateRequest):
                media += len(request.audio) + len(request.prompt_embedding_table)
            self._serving.check_size(request.ByteSize() - media, media)

    async def _tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        _refuse_unknown_fields(request)
        tokenizer = intake.require(self._client.tokenizer, "Tokenize")
        self._check_size(request)
        if request.messages:
            if request.prompt or request.images or request.HasField("add_special_tokens"):
                raise InvalidInputError("messages cannot be given with prompt or add_special_tokens or images")
            messages, options = _messages(request), _given(request, "add_generation_prompt")
            ids = await self._client.prepare(lambda: tokenizer.encode_chat(messages, **options), messages)
            files = [file for _, file in images_of(messages)]
        else:
            if request.HasField("add_generation_prompt"):
                raise InvalidInputError("add_generation_prompt needs messages")
            text, options = request.prompt, _given(request, "add_special_tokens")
            ids = await self._client.prepare(lambda: tokenizer.encode(text, **options), text)
            files = list(request.images)
        if files:
            prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": files}}
            expand = partial(intake.expanded, self._client.info, tokenizer, prompt)
            ids = (await self._client.prepare(expand, FILES))["prompt_token_ids"]
        return pb.TokenizeResponse(token_ids=ids)

    async def _detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        _refuse_unknown_fields(request)
        tokenizer = intake.require(self._client.tokenizer, "Detokenize")

        def decode() -> str:
            ids = checks.items("token_ids", request.token_ids, MAX_DETOKENIZE_IDS)
            checks.token_ids("each of token_ids", ids, self._client.info.vocab_size)
            return tokenizer.decode(ids, **_given(request, "skip_special_tokens"))

        return pb.DetokenizeResponse(text=await self._client.prepare(decode, request.token_ids))

    async def _info(self, request: pb.InfoRequest, context: Context) -> pb.InfoResponse:
        _refuse_unknown_fields(request)
        info = self._client.info
        now: dict[str, Any] = {
            "adapters": list(await self._client.adapters()),
            "encoder": info.encoder and info.encoder.kind,
        }
        return pb.InfoResponse(
            version=__version__,
            max_queued_requests=self._client.max_queued_requests,
            max_buffered_tokens=MAX_BUFFERED_TOKENS,
            max_request_bytes=self._serving.options.max_request_bytes,
            max_media_bytes=self._serving.media_bytes,
            stats=pb.EngineStats(**_published(await self._client.stats(), pb.EngineStats)),
            **_published(info, pb.InfoResponse) | now,
        )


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


def _prompt(request: pb.GenerateRequest, text: dict[str, Any], info: EngineInfo) -> dict[str, Any]:
    """In the library's form, which refuses what the model does not take."""
    media = _given(request, "audio") | ({"image": list(request.images)} if request.images else {})
    prompt = text | ({"multi_modal_data": media} if media else {})
    if not text and (info.encoder is None or not info.encoder.cross):
        raise InvalidInputError(f"audio needs a Whisper model, which {info.model} is not")
    if request.HasField("prompt_embedding_table"):
        table, width = request.prompt_embedding_table, max(info.hidden_size, 1)
        if len(table) % (4 * width):
            raise InvalidInputError(f"prompt_embedding_table must be rows of {width} float32, got {len(table)} bytes")
        prompt["prompt_embedding_table"] = np.frombuffer(table, "<f4").reshape(-1, width)
    if request.HasField("decoder_prompt"):
        if request.decoder_prompt_token_ids:
            raise InvalidInputError("decoder_prompt cannot be given with decoder_prompt_token_ids")
        return {"encoder_prompt": prompt, "decoder_prompt": request.decoder_prompt}
    if request.decoder_prompt_token_ids:
        return {"encoder_prompt": prompt, "decoder_prompt": request.decoder_prompt_token_ids}
    return prompt


def _messages(request: pb.GenerateRequest | pb.TokenizeRequest) -> list[dict[str, Any]]:
    turns = checks.items("messages", request.messages, MAX_MESSAGES)
    for turn in turns:
        _refuse_unknown_fields(turn)
    return [{"role": turn.role, "content": _parts(turn) if turn.images else turn.content} for turn in turns]


def _parts(turn: pb.ChatMessage) -> list[dict[str, Any]]:
    text = [{"type": "text", "text": turn.content}] if turn.content else []
    return [*({"type": "image", "image": file} for file in turn.images), *text]


def _response(result: RequestOutput) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        num_prompt_tokens=len(result.prompt_token_ids),
        num_cached_tokens=result.num_cached_tokens,
        num_encoder_prompt_tokens=len(result.encoder_prompt_token_ids or ()),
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
