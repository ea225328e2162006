"""Adds TGI's routes to a server. Its probes, metrics and `/v1` routes are shared with the other protocols."""

from jaxserve.errors import InvalidInputError
from jaxserve.frontends.http import HttpServer
from jaxserve.frontends.rpc import RpcServer
from jaxserve.frontends.serving import Serving
from jaxserve.frontends.tgi.errors import error_reply
from jaxserve.frontends.tgi.routes import Routes


def mount(serving: Serving, http: HttpServer, rpc: RpcServer) -> None:
    inputs, total = serving.options.max_input_tokens, serving.engine_options.max_model_len
    if inputs and total and inputs >= total:
        raise InvalidInputError(f"--max-input-tokens ({inputs}) must be less than --max-total-tokens ({total})")
    routes = Routes(serving)
    http.add("GET", "/info", routes.info, error_reply)
    for path, handler in {
        "/": routes.either,
        "/generate": routes.generate,
        "/generate_stream": routes.generate_stream,
        "/chat_tokenize": routes.chat_tokenize,
        "/vertex": routes.vertex,
    }.items():
        http.add("POST", path, handler, error_reply)
    for path, handler in {"/tokenize": routes.tokenize, "/invocations": routes.either}.items():
        http.add("POST", path, handler, error_reply, claims=lambda keys: "inputs" in keys)
