"""TGI's form of an error."""

from aiohttp import web

from jaxserve.errors import EngineStoppedError, GenerationError, InvalidInputError, OverloadedError
from jaxserve.frontends.bodies import json_response
from jaxserve.frontends.errors import TooLargeError, UnauthorizedError, by_kind


class TemplateError(InvalidInputError):
    """A conversation cannot be rendered."""


# The status, the `error_type` and how the message starts.
_FORMS: dict[type[Exception], tuple[int, str, str]] = {
    InvalidInputError: (422, "validation", "Input validation error"),
    TooLargeError: (413, "validation", "Input validation error"),
    TemplateError: (422, "template_error", "Template error"),
    GenerationError: (424, "generation", "Request failed during generation"),
    OverloadedError: (429, "overloaded", "Model is overloaded"),
    EngineStoppedError: (503, "overloaded", "Model is unavailable"),
}


def error_body(error: Exception) -> dict[str, str]:
    _, kind, start = by_kind(_FORMS, error)
    return {"error": f"{start}: {error}", "error_type": kind}


def error_reply(error: Exception) -> web.Response:
    if isinstance(error, UnauthorizedError):
        return web.Response(status=401)
    return json_response(error_body(error), status=by_kind(_FORMS, error)[0])
