"""The handlers of TGI's routes."""

import asyncio
import contextlib
import functools
import re
import time
from collections.abc import Sequence
from typing import Any

from aiohttp import web
from msgspec import Raw, structs

from jaxserve import __version__, checks
from jaxserve.engine import intake
from jaxserve.engine.threads import FILES
from jaxserve.errors import InvalidInputError, UnknownAdapterError
from jaxserve.frontends.bodies import EventStream, decode, encode, json_response, read_body, read_media_json
from jaxserve.frontends.limits import LONG
from jaxserve.frontends.openai import conversation
from jaxserve.frontends.openai.bodies import Conversation, converted, read
from jaxserve.frontends.openai.service import Service
from jaxserve.frontends.serving import Serving, together
from jaxserve.frontends.tgi import prompts, validation
from jaxserve.frontends.tgi.bodies import Generate, Parameters, Vertex, VertexChat
from jaxserve.frontends.tgi.errors import TemplateError, error_body
from jaxserve.frontends.tgi.generation import Generation
from jaxserve.frontends.tgi.options import MOST_REQUESTS
from jaxserve.media import images
from jaxserve.text.chat import images_of
from jaxserve.text.tokenizer import Tokenizer

_SAMPLE = Parameters(do_sample=True)  # what TGI does with a request that has no parameters at all
_HEARTBEAT_SECONDS = 15
_SEEN_AT_ONCE = 8  # instances of /vertex: the tiles of the smallest image may take megabytes
_TOKENS_AT_ONCE = 4096  # that /tokenize writes without letting another thread run


class Routes:
    def __init__(self, serving: Serving) -> None:
        self._serving = serving
        self._chats = Service(serving)  # so that a conversation is rendered as /v1/chat/completions does it
        self._max_client_batch_size = serving.options.max_client_batch_size or MOST_REQUESTS

    async def generate(self, request: web.Request) -> web.Response:
        reply, headers = await self._generate(*await self._read(request))
        return json_response(reply, headers=headers)

    async def generate_stream(self, request: web.Request) -> web.StreamResponse:
        return await self._stream(request, *await self._read(request))

    async def either(self, request: web.Request) -> web.StreamResponse:
        """The route of Hugging Face's hosted API, where a text-generation model repeats its prompt by default."""
        body, parameters = await self._read(request)
        if parameters.return_full_text is None and self._serving.client.info.encoder is None:
            parameters = structs.replace(parameters, return_full_text=True)
        if body.stream:
            return await self._stream(request, body, parameters)
        reply, headers = await self._generate(body, parameters)
        return json_response([reply], headers=headers)

    async def vertex(self, request: web.Request) -> web.Response:
        instances, most = (await self._json(request, Vertex)).instances, self._max_client_batch_size
        if not 0 < len(instances) <= most:
            raise InvalidInputError(f"`instances` must have 1 to {most} entries. Given: {len(instances)}")
        turns = asyncio.Semaphore(_SEEN_AT_ONCE if prompts.takes_images(self._serving.client.info) else most)

        async def predict(instance: dict[str, Any]) -> str:
            async with turns:
                return await self._predict(instance)

        return json_response({"predictions": await together(map(predict, instances))})

    async def tokenize(self, request: web.Request) -> web.Response:
        text, files = await self._with_images((await self._json(request, Generate)).inputs)
        work = functools.partial(self._spans, text, files, special=True)
        return json_response(await self._serving.client.prepare(work, FILES if files else text))

    async def chat_tokenize(self, request: web.Request) -> web.Response:
        body, prepare = await self._json(request, dict[str, Any]), self._serving.client.prepare
        text, files = await self._rendered(await prepare(lambda: read(body, Conversation), body))
        spans = await prepare(lambda: self._spans(text, files, special=False), FILES if files else text)
        return json_response({"tokenize_response": spans, "templated_text": text})

    async def info(self, request: web.Request) -> web.Response:
        serving, limits = self._serving, self._limits
        options, revision = serving.options, serving.engine_options.revision
        room = serving.client.info.max_num_seqs + serving.client.max_queued_requests
        return json_response(
            {
                "model_id": serving.model_names[0],
                "model_sha": revision if re.fullmatch("[0-9a-f]{40}", revision or "") else None,
                "model_pipeline_tag": prompts.pipeline_tag(serving.client.info),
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
        options = self._serving.options
        return validation.Limits(options=options, info=self._serving.client.info, max_logprobs=options.max_logprobs)

    @property
    def _tokenizer(self) -> Tokenizer:
        return intake.require(self._serving.tokenizer, "`inputs`")

    async def _json[T](self, request: web.Request, kind: type[T]) -> T:
        read = read_media_json if prompts.takes_images(self._serving.client.info) else read_body
        return decode(await read(request), kind)

    async def _read(self, request: web.Request) -> tuple[Generate, Parameters]:
        body = await self._json(request, Generate)
        return body, body.parameters or _SAMPLE

    async def _with_images(self, inputs: str) -> tuple[str, list[bytes]]:
        """The text with a placeholder for each image, and their files."""
        serving, info = self._serving, self._serving.client.info
        if not prompts.takes_images(info):
            return inputs, []
        work = functools.partial(prompts.split_links, info, self._tokenizer, inputs)
        text, urls = await serving.client.prepare(work, inputs)
        return text, await self._fetch(text, {f"image {number} of `inputs`": url for number, url in enumerate(urls, 1)})

    async def _rendered(self, chat: Conversation) -> tuple[str, list[bytes]]:
        """The same for a conversation."""
        text = await self._serving.client.prepare(lambda: self._render(chat), LONG)
        urls = {field: checks.text(field, url, checks.INT32_MAX) for field, url in images_of(chat.messages)}
        return text, await self._fetch(text, urls)

    async def _fetch(self, text: str, urls: dict[str, str]) -> list[bytes]:
        serving, info = self._serving, self._serving.client.info
        if prompts.takes_images(info):
            serving.check_size(len(text))
        images.check_count(info, len(urls))
        return await serving.fetcher.fetch(urls, info.max_num_images)

    async def _job(self, inputs: str | Conversation, parameters: Parameters, *, stream: bool) -> validation.Job:
        validation.check_parameters(parameters, self._limits, stream=stream)
        client, arrived = self._serving.client, time.monotonic()
        try:
            await client.check_adapter(parameters.adapter_id or None)
        except UnknownAdapterError as error:
            raise InvalidInputError(f"`adapter_id` is not valid: {error}") from None
        text, files = await (self._with_images(inputs) if isinstance(inputs, str) else self._rendered(inputs))
        given = self._tokenizer, text, files, parameters, self._limits
        work = functools.partial(validation.make_job, *given, rendered=not isinstance(inputs, str), arrived=arrived)
        return await client.prepare(work, FILES if files else LONG if parameters.grammar else text)

    async def _generate(
        self, body: Generate, parameters: Parameters, chat: Conversation | None = None
    ) -> tuple[dict[str, Any], dict[str, str]]:
        job = await self._job(chat or body.inputs, parameters, stream=False)
        detailed, count = bool(parameters.details or parameters.decoder_input_details), parameters.best_of or 1
        others = [Generation(self._serving, self._tokenizer, job, scored=detailed or count > 1) for _ in range(count)]
        await together(one.run() for one in others)
        others.remove(best := max(others, key=Generation.mean_logprob))

        prefix = body.inputs if parameters.return_full_text else ""
        reply: dict[str, Any] = {"generated_text": prefix + best.output.text()}
        if detailed:
            rest = [structs.replace(one.details(), generated_text=prefix + one.output.text()) for one in others]
            reply["details"] = structs.replace(best.details(), best_of_sequences=rest or None)
        return reply, self._headers(body) | _timings(best, job.prompt.length)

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
        if "messages" in instance:
            chat = converted("instances[]", instance, VertexChat)
            reply, _ = await self._generate(Generate(""), _chat_parameters(chat), Conversation(messages=chat.messages))
        else:
            body = converted("instances[]", instance, Generate)
            reply, _ = await self._generate(body, body.parameters or _SAMPLE)
        return reply["generated_text"]

    def _render(self, chat: Conversation) -> str:
        try:
            return conversation.render(self._chats, chat)
        except InvalidInputError as error:
            raise TemplateError(str(error)) from None

    def _spans(self, text: str, files: Sequence[bytes] = (), *, special: bool) -> Raw:
        """Each token with its place in the text, in characters. As in TGI, that text has its images' tokens."""
        if files:
            tokenizer = self._tokenizer
            ids = tokenizer.encode(text, add_special_tokens=False)
            whole = prompts.make_prompt(self._serving.client.info, tokenizer, ids, files, None)
            text = tokenizer.decode(whole.lead, skip_special_tokens=False)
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


def _timings(generation: Generation, prompt_tokens: int) -> dict[str, str]:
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
        "x-prompt-tokens": str(prompt_tokens),
        "x-generated-tokens": str(tokens),
    }
