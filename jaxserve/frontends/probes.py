"""The routes for orchestrators and monitoring. They need no key."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from jaxserve.frontends.bodies import json_response
from jaxserve.frontends.http import Handler, HttpServer
from jaxserve.frontends.serving import Serving
from jaxserve.metrics import gpu, names


def mount(serving: Serving, http: HttpServer, other_metrics: Handler | None = None) -> None:
    """`other_metrics` is for a server that has no engine of its own."""
    reader = ThreadPoolExecutor(1)  # its own, so that a scrape never queues behind long prompts
    if other_metrics is None:
        # Loads NVIDIA's library now. Left to a scrape, it would add to each front end's memory at some later time.
        reader.submit(gpu.read_cards)

    async def live(request: web.Request) -> web.Response:
        return web.Response(status=200 if serving.live else 503)

    async def ready(request: web.Request) -> web.Response:
        if serving.ready:
            return web.Response()
        return json_response({"error": "unhealthy", "error_type": "healthcheck"}, status=503)  # as TGI words it

    async def metrics(request: web.Request) -> web.Response:
        cards, client = await asyncio.wrap_future(reader.submit(gpu.read_cards)), serving.client
        load = names.Load(serving.model_names[0], serving.engine_options, client.info, await client.stats(), cards)
        page = names.render(serving.metrics, load).encode(errors="replace")
        return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    http.add("GET", "/metrics", other_metrics or metrics, _failure, probe=True)
    http.add("GET", "/v2/health/live", live, _failure, probe=True)
    for path in ("/", "/health", "/ping", "/v2/health/ready"):
        http.add("GET", path, ready, _failure, probe=True)
    http.add("POST", "/ping", ready, _failure, probe=True)


def _failure(error: Exception) -> web.Response:
    return json_response({"error": str(error)}, status=503)
