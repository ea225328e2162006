"""The flags of `jaxserve serve` that run replicas on Ray Serve."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve import checks
from jaxserve.config import flag, option
from jaxserve.errors import InvalidInputError

_MOST_REPLICAS = 1024
MOST_OPEN_CALLS = 1 << 15  # on a replica, as Ray counts: so many that the replica's own limits are the ones that act

_OF_THE_AUTOSCALER = ("target_ongoing_requests", "upscale_delay_s", "downscale_delay_s")
_OF_ONE_SERVER = {
    "gpu_device_ids": "Ray chooses each replica's cards; CUDA_VISIBLE_DEVICES limits its choice",
    "allowed_lora_path": "a call would load the adapter on one replica only; give --lora-modules",
    "model_repository": "Triton's API is not relayed",
    "shard_uds_path": "a shard serves one router of TGI's",
    "kv_role": "a replica has no fixed address for its peers",
    "json_output": "Ray forwards the replicas' logs as text",
}


@dataclass(frozen=True, kw_only=True)
class ReplicaOptions:
    num_replicas: int | None = option(None, "Run this many replicas on Ray Serve, behind these ports.")
    max_replicas: int | None = option(None, "Let Ray's autoscaler add replicas, up to this many.")
    target_ongoing_requests: int = option(64, "The open calls for each replica that the autoscaler aims at.")
    upscale_delay_s: float = option(30.0, "Seconds of too much load before a replica is added.")
    downscale_delay_s: float = option(600.0, "Seconds of too little load before one is removed.")
    routing_policy: str = option("prefix", "How a replica is chosen: prefix (and load), or round_robin.")
    ray_address: str | None = option(None, "HOST:PORT of a Ray cluster's head, or auto. Default: a Ray of its own.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            needed = "max_replicas" if field.name in _OF_THE_AUTOSCALER else "num_replicas"
            if getattr(self, field.name) != field.default and getattr(self, needed) is None:
                raise InvalidInputError(f"{flag(field.name)} needs {flag(needed)}")
        if self.num_replicas is None:
            return
        checks.integer("--num-replicas", self.num_replicas, 1, _MOST_REPLICAS)
        if self.max_replicas is not None:
            checks.integer("--max-replicas", self.max_replicas, self.num_replicas, _MOST_REPLICAS)
        checks.integer("--target-ongoing-requests", self.target_ongoing_requests, 1, MOST_OPEN_CALLS)
        checks.number("--upscale-delay-s", self.upscale_delay_s, 0, 86400)
        checks.number("--downscale-delay-s", self.downscale_delay_s, 0, 86400)
        checks.one_of("--routing-policy", self.routing_policy, ("prefix", "round_robin"))
        if self.ray_address not in (None, "auto"):
            host, _, port = checks.text("--ray-address", self.ray_address, 300).rpartition(":")
            if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
                checks.refuse("--ray-address", "auto, or HOST:PORT as for `ray start --address`", self.ray_address)

    def check_beside(self, flags: Mapping[str, Any]) -> None:
        """Refuses the command's other flags that replicas cannot honour."""
        if self.num_replicas is None:
            return
        for name, reason in _OF_ONE_SERVER.items():
            if flags.get(name):
                raise InvalidInputError(f"{flag(name)} cannot be given with --num-replicas: {reason}")
        if flags.get("nnodes", 1) > 1:
            raise InvalidInputError("--nnodes cannot be given with --num-replicas: a replica's cards are on one host")

    def cards_for_each(self, shards: int, cards: int, *, on_cpu: bool) -> int:
        """`cards` are those that Ray has now. A cluster may yet grow, and our own Ray cannot."""
        if on_cpu or (self.ray_address is None and not cards):
            return 0
        most = self.max_replicas or self.num_replicas or 1
        if self.ray_address is None and most * shards > cards:
            raise InvalidInputError(
                f"{most} replicas with --tensor-parallel-size {shards} need {most * shards} cards, and this machine "
                f"has {cards}"
            )
        return shards
