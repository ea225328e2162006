"""`jaxserve serve --num-replicas N`."""

import os

import uvloop

from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.options import ServerOptions
from jaxserve.net import ports, tls
from jaxserve.replicas import gateway
from jaxserve.replicas.options import ReplicaOptions

# Ray reads these as it is imported.
VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run` it would upload the working directory
    "RAY_DEDUP_LOGS": "0",
    "RAY_worker_niceness": "0",  # or the step loops would give way to every other process
}
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on Linux too. Who reaches Ray's ports can run any code.


def serve(options: EngineOptions, server: ServerOptions, replicas: ReplicaOptions) -> None:
    """Returns after a signal and the drain, once the replicas are gone."""
    os.environ.update(VARIABLES | (ON_LOOPBACK if replicas.ray_address is None else {}))
    try:
        from jaxserve.replicas import cluster
    except ModuleNotFoundError as error:
        raise InvalidInputError(
            f"--num-replicas needs Ray Serve ({error}): install jaxserve with its `ray` extra, as jaxserve[ray]"
        ) from None
    tls.load(server)  # a bad certificate need not wait for Ray
    with (
        ports.reserve_all(server) as addresses,
        cluster.connected(replicas.ray_address),
        cluster.Application(options, server, replicas, addresses.http.port) as application,
    ):
        uvloop.run(gateway.serve(application, options, server, addresses))
