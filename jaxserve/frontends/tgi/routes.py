"""The handlers of TGI's routes."""

import contextlib
import functools
import re
import sys
import time
from typing import Any

from aiohttp import web
from msgspec import Raw, structs

from jaxserve import __version__
from jaxserve.engine import intake
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.bodies import EventStream, decode, encode, json_response, read_body, read_json
from jaxserve.frontends.openai import conversation
from jaxserve.frontends.openai.bodies import Conversation, converted, read
from jaxserve.frontends.openai.service import Service
from jaxserve.frontends.serving import Serving, together
from jaxserve.frontends.tgi import validation
from jaxserve.frontends.tgi.bodies import Generate, Parameters, Vertex, VertexChat
from jaxserve.frontends.tgi.errors import TemplateError, error_body
from jaxserve.frontends.tgi.generation import Generation
from jaxserve.frontends.tgi.options import MOST_REQUESTS
from jaxserve.text.tokenizer import Tokenizer

_LONG = range(sys.maxsize)  # stands for the source of work that must leave the event loop
_SAMPLE = Parameters(do_sample=True)  # what TGI does with a request that has no parameters at all
_HEARTBEAT_SECONDS = 15
_TOKENS_AT_ONCE = 4096  # that /tokenize writes without letting another thread run


class Routes:
    def __init__(self, serving: Serving) -> None:
        self._serving = serving
        self._chats = Service(serving)  # so that a conversation is rendered as /v1/chat/completions does it
        self._max_client_batch_size = serving.options.max_client_batch_size or MOST_REQUESTS

    async def generate(self, request: web.Request) -> web.Response:
        reply, headers = await self._generate(*await _read(request))
        return json_response(reply, headers=headers)

    async def generate_stream(self, request: web.Request) -> web.StreamResponse:
        return await self._stream(request, *await _read(request))

    async def either(self, request: web.Request) -> web.StreamResponse:
        """The route of Hugging Face's hosted API, where a text-generation model repeats its prompt by default."""
        body, parameters = await _read(request)
        if parameters.return_full_text is None:
            parameters = structs.replace(parameters, return_full_text=True)
        if body.stream:
            return await self._stream(request, body, parameters)
        reply, headers = await self._generate(body, parameters)
        return json_response([reply], headers=headers)

    async def vertex(self, request: web.Request) -> web.Response:
        instances, most = (await read_json(request, Vertex)).instances, self._max_client_batch_size
        if not 0 < len(instances) <= most:
            raise InvalidInputError(f"`instances` must have 1 to {most} entries. Given: {len(instances)}")
        return json_response({"predictions": await together(map(self._predict, instances))})

    async def tokenize(self, request: web.Request) -> web.Response:
        text = (await read_json(request, Generate)).inputs
        return json_response(await self._serving.client.prepare(lambda: self._spans(text, special=True), text))

    async def chat_tokenize(self, request: web.Request) -> web.Response:
        def work() -> dict[str, Any]:
            text = self._render(read(decode(raw, dict[str, Any]), Conversation))
            return {"tokenize_response": self._spans(text, special=False), "templated_text": text}

        raw = await read_body(request)
        return json_response(await self._serving.client.prepare(work, raw))

    async def info(self, request: web.Request) -> web.Response:
        serving, limits = self._serving, self._limits
        options, revision = serving.options, serving.engine_options.revision
        room = serving.client.info.max_num_seqs + serving.client.max_queued_requests
        return json_response(
            {
                "model_id": serving.model_names[0],
                "model_sha": revision if re.fullmatch("[0-9a-f]{40}", revision or "") else None,
                "model_pipeline_tag": "text-generation",
                "max_concurrent_requests": min(options.max_concurrent_requests or room, room),
                "max_best_of": options.max_best_of,
                "max_stop_sequences": options.max_stop_sequences,
                "max_input_tokens": limits.max_input_tokens,
                "max_total_tokens": limits.max_total_tokens,
                "validation_workers": options.front_ends,
                "max_client_batch_size": self._max_client_batch_size,
                "router": "jaxserve",
                "version": __version__,
                "sha": None,
                "docker_label": None,
            }
        )

    @functools.cached_property
    def _limits(self) -> validation.Limits:
        options, total = self._serving.options, self._serving.client.info.max_model_len
        return validation.Limits(options=options, max_total_tokens=total, max_logprobs=options.max_logprobs)

    @property
    def _tokenizer(self) -> Tokenizer:
        return intake.require(self._serving.tokenizer, "`inputs`")

    async def _job(self, inputs: str, parameters: Parameters, *, stream: bool, special: bool = True) -> validation.Job:
        validation.check_parameters(parameters, self._limits, stream=stream)
        given = self._tokenizer, inputs, parameters, self._limits
        work = functools.partial(validation.make_job, *given, add_special_tokens=special, arrived=time.monotonic())
        return await self._serving.client.prepare(work, _LONG if parameters.grammar else inputs)

    async def _generate(
        self, body: Generate, parameters: Parameters, *, special: bool = True
    ) -> tuple[dict[str, Any], dict[str, str]]:
        job = await self._job(body.inputs, parameters, stream=False, special=special)
        detailed, count = bool(parameters.details or parameters.decoder_input_details), parameters.best_of or 1
        others = [Generation(self._serving, self._tokenizer, job, scored=detailed or count > 1) for _ in range(count)]
        await together(one.run() for one in others)
        others.remove(best := max(others, key=Generation.mean_logprob))

        prefix = body.inputs if parameters.return_full_text else ""
        reply: dict[str, Any] = {"generated_text": prefix + best.output.text()}
        if detailed:
            rest = [structs.replace(one.details(), generated_text=prefix + one.output.text()) for one in others]
            reply["details"] = structs.replace(best.details(), best_of_sequences=rest or None)
        return reply, self._headers(body) | _timings(best)

    async def _stream(self, request: web.Request, body: Generate, parameters: Parameters) -> web.StreamResponse:
        """The status goes out first, so even a request that is not valid gets an event."""
        async with EventStream(request, error_body, headers=self._headers(body), heartbeat=_HEARTBEAT_SECONDS) as out:
            job = await self._job(body.inputs, parameters, stream=True)
            generation = Generation(self._serving, self._tokenizer, job, scored=True)
            prefix = body.inputs if parameters.return_full_text else ""
            async with contextlib.aclosing(generation.events(prefix)) as ready:
                async for events in ready:
                    await out.send(*events)
        return out.response

    async def _predict(self, instance: dict[str, Any]) -> str:
        if plain := "messages" not in instance:
            body = converted("instances[]", instance, Generate)
            parameters = body.parameters or _SAMPLE
        else:
            chat = converted("instances[]", instance, VertexChat)
            text = await self._serving.client.prepare(lambda: self._render(Conversation(messages=chat.messages)), _LONG)
            body, parameters = Generate(text), _chat_parameters(chat)
        reply, _ = await self._generate(body, parameters, special=plain)
        return reply["generated_text"]

    def _render(self, chat: Conversation) -> str:
        try:
            return conversation.render(self._chats, chat)
        except InvalidInputError as error:
            raise TemplateError(str(error)) from None

    def _spans(self, text: str, *, special: bool) -> Raw:
        """Each token with its place in the text, in characters."""
        (encoding,) = self._tokenizer.vocabulary.backend.encode_batch([text], add_special_tokens=special)
        ids, parts = encoding.ids, []
        for first in range(0, len(ids), _TOKENS_AT_ONCE):
            spans = []
            for place in range(first, min(first + _TOKENS_AT_ONCE, len(ids))):
                start, stop = encoding.token_to_chars(place) or (0, 0)
                spans.append({"id": ids[place], "text": text[start:stop], "start": start, "stop": stop})
            parts.append(encode(spans)[1:-1])
        return Raw(b"[%b]" % b",".join(parts))

    def _headers(self, body: Generate) -> dict[str, str]:
        device = "-".join(self._serving.client.info.device.lower().split())
        return {"x-compute-type": f"1-{device}", "x-compute-characters": str(len(body.inputs))}


async def _read(request: web.Request) -> tuple[Generate, Parameters]:
    body = await read_json(request, Generate)
    return body, body.parameters or _SAMPLE


def _chat_parameters(instance: VertexChat) -> Parameters:
    greedy = instance.temperature == 0
    return Parameters(
        do_sample=not greedy,
        temperature=None if greedy else instance.temperature,
        top_p=None if greedy else instance.top_p,
        frequency_penalty=instance.frequency_penalty,
        max_new_tokens=instance.max_tokens,
        seed=instance.seed,
        stop=instance.stop,
    )


def _timings(generation: Generation) -> dict[str, str]:
    progress, tokens, now = generation.progress, generation.output.generated_tokens, time.monotonic()
    began, inference = progress.arrived, progress.last_token - progress.scheduled
    seconds = {
        "x-total-time": now - began,
        "x-validation-time": progress.queued - began,
        "x-queue-time": progress.scheduled - progress.queued,
        "x-inference-time": inference,
        "x-time-per-token": inference / tokens,
    }
    return {name: str(int(1000 * value)) for name, value in seconds.items()} | {
        "x-compute-time": f"{now - began:.6f}",
        "x-prompt-tokens": str(progress.prompt_tokens),
        "x-generated-tokens": str(tokens),
    }
