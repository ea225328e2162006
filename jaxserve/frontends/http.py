"""The HTTP server that the protocols add their routes to. It checks the key, and turns errors into replies."""

import contextlib
import logging
import socket
import ssl
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Literal

import msgspec
from aiohttp import web

from jaxserve.frontends import bodies
from jaxserve.frontends.cors import Cors
from jaxserve.frontends.errors import MalformedError, UnauthorizedError
from jaxserve.frontends.serving import Serving

type Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
type ErrorReply = Callable[[Exception], web.Response]
type Claim = Callable[[Collection[str]], bool]

_BACKLOG = 1 << 14  # the kernel lowers it to its own limit
_UNSENT_BYTES = 1 << 17
_KEEP_ALIVE_SECONDS = 620  # longer than load balancers keep an idle connection, so that they are the ones to close it
_FAREWELL_SECONDS = 1.0  # for the last replies to reach their callers

# aiohttp's parser would log what it cannot read, which may be a prompt.
_unheard = logging.Logger("aiohttp.server", logging.CRITICAL)


@dataclass(frozen=True)
class _Route:
    handler: Handler
    on_error: ErrorReply
    claims: Claim | None
    probe: bool


class HttpServer:
    """A handler is cancelled when its client hangs up, so leaving a stream's `with` block frees its pages."""

    def __init__(self, serving: Serving) -> None:
        self._serving = serving
        self._routes: defaultdict[tuple[str, str], list[_Route]] = defaultdict(list)
        self._runner: web.AppRunner | None = None

    def add(
        self,
        method: Literal["GET", "POST"],
        path: str,
        handler: Handler,
        on_error: ErrorReply,
        *,
        claims: Claim | None = None,
        probe: bool = False,
    ) -> None:
        """Adds a route. `path` may have aiohttp's `{variables}`.

        `on_error` makes the protocol's reply to an error of a kind that `errors.presentable` gives. Of the routes
        that share a path, one whose `claims` is true of the body's top-level keys is taken, or else the one without.
        A probe needs no key, and is also called while the model loads and while the server drains.
        """
        routes = self._routes[method, path]
        if claims is None and any(route.claims is None for route in routes):
            raise ValueError(f"two routes for {method} {path} need `claims` to tell them apart")
        routes.insert(len(routes) if claims is None else 0, _Route(handler, on_error, claims, probe))

    async def start(self, address: tuple[str, int], tls: ssl.SSLContext | None) -> None:
        """Listens on a port that other processes of the same user may share."""
        options = self._serving.options
        cors = Cors(options)
        app = web.Application(client_max_size=options.max_request_bytes, middlewares=[cors.preflight, self._no_route])
        app[bodies.SERVING] = self._serving
        app.on_response_prepare.append(cors.add_headers)
        for prefix in dict.fromkeys(["", options.root_path.rstrip("/")]):
            for (method, path), routes in self._routes.items():
                add = app.router.add_get if method == "GET" else app.router.add_post
                add(prefix + path, partial(self._handle, routes))
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=_unheard,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            shutdown_timeout=_FAREWELL_SECONDS,
        )
        await self._runner.setup()
        await web.SockSite(self._runner, _listener(address), ssl_context=tls, backlog=_BACKLOG).start()

    async def stop(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()

    async def _handle(self, routes: list[_Route], request: web.Request) -> web.StreamResponse:
        route = routes[-1]
        try:
            if not route.probe:
                self._serving.admit(request.headers.get("Authorization", ""))
            if len(routes) > 1:
                route = await _claimant(routes, request)
            return await route.handler(request)
        except (ConnectionError, TimeoutError):  # a write to a client that has gone, or reads no more
            return web.Response(status=499)
        except Exception as raised:
            error = self._serving.failed(raised)
            response = route.on_error(error)
            if isinstance(error, UnauthorizedError):
                response.headers["WWW-Authenticate"] = "Bearer"
            if not self._serving.ready:
                response.force_close()  # the next try may then reach another server
            return response

    @web.middleware
    async def _no_route(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """The protocol is not known here, and all their clients show an `error` that is a string."""
        if (refusal := request.match_info.http_exception) is None:
            return await handler(request)
        allowed = {"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else None
        return bodies.json_response({"error": refusal.reason}, status=refusal.status, headers=allowed)


async def _claimant(routes: list[_Route], request: web.Request) -> _Route:
    raw = await bodies.read_media_json(request)
    try:
        keys = bodies.decode(raw, dict[str, msgspec.Raw]).keys()
    except MalformedError:  # the last route says so in its own way
        return routes[-1]
    return next((route for route in routes if route.claims and route.claims(keys)), routes[-1])


def _listener(address: tuple[str, int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    listener = socket.create_server(address, family=family, reuse_port=True, dualstack_ipv6=address[0] == "::")
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it: Linux drops one whose peer takes no more data
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, bodies.PATIENCE_SECONDS * 1000)
    # Or the kernel would take megabytes for a client that does not read, and its request would run on.
    with contextlib.suppress(OSError):  # some sandboxes lack it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener
