"""Tells browsers which other sites' pages may call the server."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from jaxserve.frontends.options import ServerOptions


class Cors:
    def __init__(self, options: ServerOptions) -> None:
        self._origins = options.allowed_origins or ["*"]
        self._methods = [method.upper() for method in options.allowed_methods or ["*"]]
        self._headers = [header.lower() for header in options.allowed_headers or ["*"]]
        self._credentials = options.allow_credentials

    @web.middleware
    async def preflight(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Browsers send no key with this question."""
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return await handler(request)
        method = request.headers["Access-Control-Request-Method"]
        headers = request.headers.get("Access-Control-Request-Headers", "").lower().replace(",", " ").split()
        if not (
            _allows(self._origins, request.headers.get("Origin", ""))
            and _allows(self._methods, method)
            and all(header == "content-type" or _allows(self._headers, header) for header in headers)
        ):
            return web.Response(status=400, text="This origin, method or header is not allowed")
        return web.Response(
            headers={
                "Access-Control-Allow-Methods": method,
                "Access-Control-Allow-Headers": ", ".join(headers),
                "Access-Control-Max-Age": "600",
            }
        )

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if (origin := request.headers.get("Origin")) is None:
            return
        response.headers.add("Vary", "Origin")
        if _allows(self._origins, origin):
            anyone = "*" in self._origins and not self._credentials  # browsers refuse "*" with credentials
            response.headers["Access-Control-Allow-Origin"] = "*" if anyone else origin
            if self._credentials:
                response.headers["Access-Control-Allow-Credentials"] = "true"


def _allows(allowed: list[str], value: str) -> bool:
    return value.isascii() and ("*" in allowed or value in allowed)
