"""The ports of a server with replicas: the key, TLS, probes and metrics, and the drain. It never imports Ray."""

import asyncio
import contextlib
import logging
import resource
import signal
import time
from collections.abc import Iterable
from typing import Any, Protocol

from aiohttp import web

from jaxserve.config import EngineOptions
from jaxserve.frontends import probes
from jaxserve.frontends.errors import presentable
from jaxserve.frontends.http import HttpServer
from jaxserve.frontends.options import ServerOptions
from jaxserve.frontends.rpc import RpcServer
from jaxserve.frontends.serving import Serving
from jaxserve.net import tls
from jaxserve.net.ports import Addresses
from jaxserve.replicas.relay import Relay
from jaxserve.replicas.seats import Call, Seats

logger = logging.getLogger("jaxserve")

_POLL_SECONDS = 1.0


class Fleet(Protocol):
    """The replicas, as Ray Serve keeps them."""

    key: str
    wanted: int

    def seat(self, call: Call) -> Any: ...
    def running(self) -> int: ...
    async def metrics(self) -> list[tuple[str, str]]: ...


class _Door(Serving):
    """It has no engine, and counts nothing. The replicas hold each part of a request to its own limit."""

    def __init__(self, server: ServerOptions, options: EngineOptions) -> None:
        super().__init__(server, options, None, None)  # type: ignore[arg-type]

    @property
    def media_bytes(self) -> int:
        return self.options.max_media_bytes

    def failed(self, raised: Exception) -> Exception:
        return presentable(raised)

    def show(self, running: int) -> None:
        self._refusal = None if running else "no replica is ready"


async def serve(fleet: Fleet, options: EngineOptions, server: ServerOptions, addresses: Addresses) -> None:
    """Returns after a signal and the drain."""
    with contextlib.suppress(ValueError):  # a call takes two files
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    async def metrics(request: web.Request) -> web.Response:
        page = merged(await fleet.metrics() if door.ready else []).encode()
        return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    door, relay, (http_tls, grpc_tls) = _Door(server, options), Relay(Seats(fleet.seat), fleet.key), tls.load(server)
    http, monitoring, rpc = HttpServer(door), HttpServer(door), RpcServer(door)
    for one in (http, monitoring):
        probes.mount(door, one, metrics)
    relay.mount(http, rpc)
    try:
        await http.start(addresses.http, http_tls)
        await monitoring.start(addresses.metrics, None)
        await rpc.start(str(addresses.grpc), grpc_tls)
        places = f"HTTP on {'https' if http_tls else 'http'}://{addresses.http}, metrics on http://{addresses.metrics}"
        logger.info("Live, and starting %d replicas: %s, gRPC at %s", fleet.wanted, places, addresses.grpc)
        await _first(_watch(fleet, door, rpc, f"{places}, gRPC on {addresses.grpc}"), signals.get())
        logger.info("Stopping: open calls have %g s to finish", server.drain_timeout)
        door.refuse_calls()
        await rpc.refuse_calls()
        await _first(door.calls_ended(), asyncio.sleep(server.drain_timeout), _interrupted(signals))
    finally:
        await asyncio.gather(rpc.stop(), http.stop(), monitoring.stop())
        await relay.close()


async def _watch(fleet: Fleet, door: _Door, rpc: RpcServer, places: str) -> None:
    started, before, announced = time.monotonic(), 0, False
    while True:
        if (running := await asyncio.to_thread(fleet.running)) != before:
            door.show(before := running)
            await rpc.show_health()
            logger.info("Replicas running: %d", running)
        if running >= fleet.wanted and not announced:
            announced = True
            logger.info("Ready after %.1f s: %s", time.monotonic() - started, places)
        await asyncio.sleep(_POLL_SECONDS)


async def _interrupted(signals: asyncio.Queue[int]) -> None:
    """SIGTERM often comes twice, and does not cut the drain short."""
    while await signals.get() != signal.SIGINT:
        pass


async def _first(*waits: Any) -> None:
    done, others = await asyncio.wait(map(asyncio.create_task, waits), return_when=asyncio.FIRST_COMPLETED)
    for task in others:
        task.cancel()
    done.pop().result()


def merged(pages: Iterable[tuple[str, str]]) -> str:
    """Each replica's page of metrics as one, with the label `replica`. A family's samples must stay together."""
    families: dict[str, list[str]] = {}
    for name, page in pages:
        for family in f"\n{page}".split("\n# HELP ")[1:]:
            meaning, kind, *samples = family.rstrip("\n").split("\n")
            lines = families.setdefault(kind, [f"# HELP {meaning}", kind])
            for sample in samples:
                place, _, value = sample.rpartition(" ")
                start = f"{place[:-1]}," if place.endswith("}") else f"{place}{{"
                lines.append(f'{start}replica="{name}"}} {value}')
    return "".join(f"{line}\n" for lines in families.values() for line in lines)
