"""Adds OpenAI's routes, and vLLM's and Aphrodite's own, to a server. Its probes and metrics are shared."""

from functools import partial

from jaxserve.frontends.http import HttpServer
from jaxserve.frontends.openai import adapters, lookups, transcriptions
from jaxserve.frontends.openai.chat import chat
from jaxserve.frontends.openai.completions import complete
from jaxserve.frontends.openai.replies import error_reply
from jaxserve.frontends.openai.service import Service
from jaxserve.frontends.rpc import RpcServer
from jaxserve.frontends.serving import Serving


def mount(serving: Serving, http: HttpServer, rpc: RpcServer) -> None:
    service = Service(serving)
    for path, handler in {
        "/v1/completions": complete,
        "/v1/chat/completions": chat,
        "/invocations": complete,
        "/v1/audio/transcriptions": transcriptions.transcribe,
        "/v1/audio/translations": transcriptions.translate,
        "/v1/load_lora_adapter": adapters.load,
        "/v1/unload_lora_adapter": adapters.unload,
        "/tokenize": lookups.tokenize,
        "/v1/tokenize": lookups.tokenize,
        "/detokenize": lookups.detokenize,
        "/v1/detokenize": lookups.detokenize,
    }.items():
        http.add("POST", path, partial(handler, service), error_reply)
    http.add("POST", "/invocations", partial(chat, service), error_reply, claims=lambda keys: "messages" in keys)
    for path, handler in {
        "/v1/models": lookups.models,
        "/v1/models/{name:.+}": lookups.model,
        "/version": lookups.version,
        "/load": lookups.load,
    }.items():
        http.add("GET", path, partial(handler, service), error_reply)
