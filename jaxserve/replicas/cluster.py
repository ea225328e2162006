"""Starts or joins Ray, and deploys the replicas on Ray Serve."""

import contextlib
import dataclasses
import os
import re
import secrets
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import DeploymentUnavailableError

from jaxserve.config import EngineOptions
from jaxserve.errors import EngineStoppedError, InvalidInputError
from jaxserve.frontends.options import ServerOptions
from jaxserve.net.options import DEFAULT_PORTS
from jaxserve.replicas.options import MOST_OPEN_CALLS, ReplicaOptions
from jaxserve.replicas.replica import FAILED, Replica
from jaxserve.replicas.seats import Call

_ROUTERS = {
    "prefix": "jaxserve.replicas.router.PrefixRouter",
    "round_robin": "ray.serve.experimental.round_robin_router.RoundRobinRouter",
}
# A cluster's machines have environments of their own, and get only what the command has set or has acted on.
_CARRIED = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "JAX_PLATFORMS")
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_SCRAPE_SECONDS = 4.0


@contextlib.contextmanager
def connected(address: str | None, **resources: Any) -> Iterator[None]:
    if address is None:
        # Even with the dashboard and usage reports off, the API server asks the clouds' metadata addresses where it
        # runs, and Ray has no switch for that. Serve does not need it. Finding a TPU would ask them too.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init("local", include_dashboard=False, resources={"TPU": 0}, logging_level="warning", **resources)
    else:
        try:
            ray.init(address, logging_level="warning")
        except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
            raise InvalidInputError(f"cannot join the Ray cluster at --ray-address {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


class Application:
    """The replicas, for the length of a `with` block. Ray's own proxies are not used.

    Those route before they have read a body, and the one for gRPC listens on every address, with no TLS.
    """

    def __init__(self, options: EngineOptions, server: ServerOptions, replicas: ReplicaOptions, port: int) -> None:
        self.key, self.wanted = secrets.token_urlsafe(), replicas.num_replicas or 1
        self._name = f"jaxserve-{socket.gethostname()}-{port}"  # so a command replaces what a killed one has left
        self._shares_ray = replicas.ray_address is not None
        behind: dict[str, Any] = dict.fromkeys(("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"))
        behind |= dict.fromkeys(("ssl_cert_reqs", *DEFAULT_PORTS), 0)
        inner = dataclasses.replace(server, api_key=[self.key], **behind)
        self._target = _deployment(options, server, replicas).bind(options, inner)

    def __enter__(self) -> "Application":
        found = serve.status()
        self._started_serve = not (found.proxies or found.applications)
        if self._started_serve:
            serve.start(proxy_location="Disabled", logging_config=_QUIET)
        target = serve.RunTarget(self._target, self._name, route_prefix=None, logging_config=_QUIET)
        (self._handle,) = serve.run_many([target], wait_for_applications_running=False)
        self._seats = self._handle.options(method_name="seat", stream=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._shares_ray:  # our own ends with everything on it
            serve.delete(self._name)
            if self._started_serve and not serve.status().applications:
                serve.shutdown()

    def seat(self, call: Call) -> Any:
        return self._seats.remote(call)

    def running(self) -> int:
        """Blocks. Raises if there will never be a replica."""
        if (status := serve.status().applications.get(self._name)) is None:
            raise EngineStoppedError(f"Ray Serve no longer has the application {self._name}")
        if status.status == "DEPLOY_FAILED":
            told = " ".join([status.message, *(deployment.message for deployment in status.deployments.values())])
            raise EngineStoppedError(ours[0] if (ours := re.search(f"{FAILED}.*", told)) else told)
        return sum(deployment.replica_states.get("RUNNING", 0) for deployment in status.deployments.values())

    async def metrics(self) -> list[tuple[str, str]]:
        """Of the replicas that answer."""
        asked = self._handle.broadcast("metrics", _SCRAPE_SECONDS)
        try:
            pages = await asked.results_async(timeout_s=2 * _SCRAPE_SECONDS, return_exceptions=True)
        except (TimeoutError, DeploymentUnavailableError):
            raise EngineStoppedError("Ray cannot reach every replica") from None
        return [page for page in pages if not isinstance(page, BaseException)]


def _deployment(options: EngineOptions, server: ServerOptions, replicas: ReplicaOptions) -> Any:
    present, on_cpu = int(ray.cluster_resources().get("GPU", 0)), os.environ.get("JAX_PLATFORMS") == "cpu"
    cards = replicas.cards_for_each(options.tensor_parallel_size, present, on_cpu=on_cpu)
    variables = {name: os.environ[name] for name in _CARRIED if name in os.environ}
    autoscaling = {
        "min_replicas": replicas.num_replicas,
        "max_replicas": replicas.max_replicas,
        "target_ongoing_requests": replicas.target_ongoing_requests,
        "upscale_delay_s": replicas.upscale_delay_s,
        "downscale_delay_s": replicas.downscale_delay_s,
    }
    return serve.deployment(
        Replica,
        **({"autoscaling_config": autoscaling} if replicas.max_replicas else {"num_replicas": replicas.num_replicas}),
        ray_actor_options={"num_gpus": cards, "num_cpus": 0, "runtime_env": {"env_vars": variables}},
        request_router_config=RequestRouterConfig(request_router_class=_ROUTERS[replicas.routing_policy]),
        max_ongoing_requests=MOST_OPEN_CALLS,
        graceful_shutdown_timeout_s=server.drain_timeout,
        health_check_period_s=5,
        max_constructor_retry_count=1,  # until one has started: a bad option fails them all alike
    )
