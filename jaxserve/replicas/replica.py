"""One replica, as Ray Serve runs it: an actor that keeps a whole server in a child process."""

import asyncio
import dataclasses
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator

import aiohttp
import ray
from ray import serve
from ray.serve._private import replica as ray_replica

from jaxserve.config import EngineOptions
from jaxserve.errors import EngineStoppedError
from jaxserve.frontends.options import ServerOptions
from jaxserve.net.ports import Address, Addresses

FAILED = "a replica could not start: "


class Replica:
    def __init__(self, options: EngineOptions, server: ServerOptions) -> None:
        self._name = serve.get_replica_context().replica_id.unique_id
        host = ray.util.get_node_ip_address()
        _confine_rays_port(host)
        self._link, theirs = socket.socketpair()
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "jaxserve.replicas.server_process", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._link.sendall(pickle.dumps((options, dataclasses.replace(server, host=host))))
        try:
            report: Addresses | str = pickle.load(self._link.makefile("rb"))
        except (EOFError, ConnectionError):
            report = f"its server exited with {child.wait()}"
        if isinstance(report, str):
            raise EngineStoppedError(FAILED + " ".join(report.splitlines()))
        self._addresses = report
        # Ray routes around a dead actor at once, and around a sick one only after three failed checks.
        threading.Thread(target=lambda: os._exit(child.wait() or 1), daemon=True).start()

    async def seat(self, call: object) -> AsyncIterator[tuple[str, Addresses]]:
        """It lasts until the gateway cancels it."""
        yield self._name, self._addresses
        await asyncio.Future()

    async def metrics(self, seconds: float | None = None) -> tuple[str, str]:
        url = f"http://{self._addresses.metrics}/metrics"
        async with asyncio.timeout(seconds), aiohttp.request("GET", url, raise_for_status=True) as reply:
            return self._name, await reply.text()

    async def check_health(self) -> None:
        await self.metrics()  # the step loop answers a part of it, so a stuck engine fails too


def _confine_rays_port(host: str) -> None:
    """After the constructor, Serve opens a port in each actor: on every address, though all else is on loopback."""
    add = ray_replica.add_port_to_grpc_server
    ray_replica.add_port_to_grpc_server = lambda server, address: add(server, str(Address(host, 0)))
