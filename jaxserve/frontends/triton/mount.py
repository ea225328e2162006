"""Adds Triton's routes and its gRPC service to a server."""

from jaxserve.frontends.http import HttpServer
from jaxserve.frontends.rpc import RpcServer
from jaxserve.frontends.serving import Serving
from jaxserve.frontends.triton import messages, rpcs
from jaxserve.frontends.triton.models import standard_catalogue
from jaxserve.frontends.triton.repository import read_repository
from jaxserve.frontends.triton.routes import Routes, error_reply
from jaxserve.frontends.triton.service import Service


def mount(serving: Serving, http: HttpServer, rpc: RpcServer) -> None:
    path, role = serving.options.model_repository, serving.options.kv_role
    service = Service(serving, standard_catalogue() if path is None else read_repository(path, role).catalogue)
    serving.when_loaded.append(service.fit)
    rpc.add(messages.SERVICE.full_name, rpcs.methods(service))
    routes = Routes(service)
    http.add("GET", "/v2", routes.server, error_reply)
    http.add("GET", "/v2/models/stats", routes.statistics, error_reply)
    http.add("POST", "/v2/repository/index", routes.index, error_reply)
    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        http.add("GET", model, routes.metadata, error_reply)
        http.add("GET", f"{model}/ready", routes.ready, error_reply, probe=True)
        http.add("GET", f"{model}/config", routes.config, error_reply)
        http.add("GET", f"{model}/stats", routes.statistics, error_reply)
        http.add("POST", f"{model}/infer", routes.infer, error_reply)
        http.add("POST", f"{model}/generate", routes.generate, error_reply)
        http.add("POST", f"{model}/generate_stream", routes.generate_stream, error_reply)
    lacking = "/v2/{part:(?:repository/models|systemsharedmemory|cudasharedmemory|(?:models/[^/]+/)?trace)/.+|logging}"
    http.add("GET", lacking, routes.unsupported, error_reply)
    http.add("POST", lacking, routes.unsupported, error_reply)
