"""The routes that generate nothing: models, tokens, version and load."""

from aiohttp import web

from jaxserve import __version__, checks
from jaxserve.adapters import tensorrt
from jaxserve.engine import intake
from jaxserve.engine.threads import off_loop_if_long
from jaxserve.frontends.bodies import json_response
from jaxserve.frontends.limits import MAX_DETOKENIZE_IDS
from jaxserve.frontends.openai import conversation
from jaxserve.frontends.openai.bodies import Conversation, Detokenize, Json, Tokenize, converted, read
from jaxserve.frontends.openai.service import Service


async def models(service: Service, request: web.Request) -> web.StreamResponse:
    return json_response({"object": "list", "data": list((await _cards(service)).values())})


async def model(service: Service, request: web.Request) -> web.StreamResponse:
    if (name := request.match_info["name"]) in (cards := await _cards(service)):
        return json_response(cards[name])
    service.check_model(name)
    return json_response(_card(service, name))


async def _cards(service: Service) -> dict[str, Json]:
    """The model under each of its names, then its adapters. Triton's tasks are not for these routes."""
    names, adapters = service.serving.model_names, await service.serving.client.adapters()
    return {name: _card(service, name) for name in names} | {
        name: _card(service, name) | {"root": path, "parent": names[0]}
        for name, path in adapters.items()
        if not tensorrt.is_task(name)
    }


def _card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "jaxserve",
        "root": service.serving.client.info.model,
        "parent": None,
        "max_model_len": service.serving.client.info.max_model_len,
        "permission": [],
    }


async def version(service: Service, request: web.Request) -> web.StreamResponse:
    return json_response({"version": __version__})


async def load(service: Service, request: web.Request) -> web.StreamResponse:
    stats = await service.serving.client.stats()
    return json_response({"server_load": stats.running_requests + stats.waiting_requests})


async def tokenize(service: Service, request: web.Request) -> web.StreamResponse:
    """A text may be longer than the model's context: clients count tokens to find that out."""
    body, raw, _ = await service.read(request, images=True)
    client, tokenizer = service.serving.client, intake.require(service.tokenizer, "tokenize")
    named = converted("return_token_strs", body.get("return_token_strs"), bool | None)

    def encode() -> tuple[list[int], dict[str, str]]:
        if body.get("messages") is not None and body.get("prompt") is None:
            talk = read(body, Conversation)
            urls = conversation.image_urls(service, talk, len(raw))
            return service.tokenize(conversation.render(service, talk), talk.add_special_tokens), urls
        service.serving.check_size(len(raw))
        asked = read(body, Tokenize)
        return service.tokenize(asked.prompt, asked.add_special_tokens), {}

    ids, _ = await conversation.with_images(service, *await client.prepare(encode, raw))

    def answer() -> web.Response:
        names = list(map(tokenizer.vocabulary.backend.id_to_token, ids)) if named else None
        return json_response(
            {"count": len(ids), "max_model_len": client.info.max_model_len, "tokens": ids, "token_strs": names}
        )

    return await off_loop_if_long(answer, ids)


async def detokenize(service: Service, request: web.Request) -> web.StreamResponse:
    body, raw, _ = await service.read(request)
    client, tokenizer = service.serving.client, intake.require(service.tokenizer, "detokenize")

    def answer() -> web.Response:
        ids = checks.items("tokens", read(body, Detokenize).tokens, MAX_DETOKENIZE_IDS)
        checks.token_ids("each of tokens", ids, client.info.vocab_size)
        return json_response({"prompt": tokenizer.decode(ids, skip_special_tokens=False)})

    return await client.prepare(answer, raw)
