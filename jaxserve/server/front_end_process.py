"""A process that speaks the protocols, tokenises and detokenises. It never imports JAX."""

import asyncio
import contextlib
import ctypes
import gc
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop

from jaxserve.engine import intake
from jaxserve.engine.client import EngineClient
from jaxserve.frontends import grpc, probes
from jaxserve.frontends.http import HttpServer
from jaxserve.frontends.openai import mount as openai
from jaxserve.frontends.rpc import RpcServer
from jaxserve.frontends.serving import Serving
from jaxserve.frontends.tgi import mount as tgi
from jaxserve.frontends.triton import mount as triton
from jaxserve.metrics.recorder import Recorder
from jaxserve.metrics.table import Table
from jaxserve.net import tls
from jaxserve.server import chat_template
from jaxserve.server.control import Drain, Halt, Hung, Listening, Loaded, Order, Ready, Start, Supervisor, run_process
from jaxserve.server.load_log import log_load

_TEXT_THREADS = 4  # for long prompts; the largest takes about 400 MB while it is tokenised


def main(supervisor: Supervisor, start: Start, engine: list[socket.socket]) -> None:
    with contextlib.suppress(ValueError):  # macOS reports a hard limit that it does not grant
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # often 1,024, and a caller takes one
    uvloop.new_event_loop().run_until_complete(_serve(supervisor, start, engine[0]))


async def _serve(supervisor: Supervisor, start: Start, engine: socket.socket) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_TEXT_THREADS))
    listener = ThreadPoolExecutor(1)  # its own thread, so that an order never queues behind long prompts

    def next_order() -> asyncio.Future[Order]:
        return asyncio.wrap_future(listener.submit(supervisor.next_order))

    http_tls, grpc_tls = tls.load(start.server)
    metrics = Recorder(Table(start.metrics, start.number))
    serving = Serving(start.server, start.options, intake.tokenizer_for(start.options), metrics)
    if start.server.chat_template is not None:
        chat_template.install(start.server.chat_template, intake.require(serving.tokenizer, "chat_template"))
    http, monitoring, rpc = HttpServer(serving), HttpServer(serving), RpcServer(serving)
    probes.mount(serving, http)
    probes.mount(serving, monitoring)
    for protocol in (grpc, openai, tgi, triton):
        protocol.mount(serving, http, rpc)
    await http.start(start.addresses.http, http_tls)
    await monitoring.start(start.addresses.metrics, None)
    await rpc.start(str(start.addresses.grpc), grpc_tls)
    gc.freeze()
    _return_free_memory()
    supervisor.report(Listening())

    if not isinstance(order := await next_order(), Loaded):
        return
    client = EngineClient(
        engine,
        order.info,
        serving.tokenizer,
        max_queued_requests=start.options.max_queued_requests,
        max_logprobs=start.server.max_logprobs,
        name=str(os.getpid()),
        metrics=metrics,
        house_rules=start.server.check_request,
    )
    serving.begin(client)
    await rpc.show_health()
    supervisor.report(Ready())
    if start.number == 1 and not start.server.disable_log_stats:
        _logging = asyncio.create_task(log_load(metrics, client, start.server.log_stats_interval))  # noqa: RUF006

    order = await next_order()
    serving.refuse_calls()
    if isinstance(order, Drain):
        await rpc.refuse_calls()
        halted = next_order()
        endings: list[asyncio.Future[Any]] = [halted, asyncio.create_task(serving.calls_ended())]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        order = halted.result() if halted.done() else order
    client.close(order.reason if isinstance(order, Halt | Hung) else "the server is shutting down")
    await rpc.show_health()
    if isinstance(order, Hung):
        serving.fail(order.reason)
        await next_order()
    await asyncio.gather(rpc.stop(), http.stop(), monitoring.stop())


def _return_free_memory() -> None:
    """Loading a tokenizer of 128,000 tokens leaves 80 MB of holes in the heap, which glibc keeps until it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


if __name__ == "__main__":
    run_process(main)
