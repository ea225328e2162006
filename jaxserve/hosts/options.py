"""The options of `jaxserve serve` that put one replica on several hosts. They have vLLM's names."""

from dataclasses import dataclass

from jaxserve import checks
from jaxserve.config import MOST_SHARDS, EngineOptions, flag, option
from jaxserve.errors import InvalidInputError


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    nnodes: int = option(1, "Hosts that share --tensor-parallel-size. Each runs this command.")
    node_rank: int = option(0, "This host's number. 0 schedules and serves; the others follow it, and open no API.")
    master_addr: str = option("127.0.0.1", "The address of host 0, on a network that only the hosts can reach.")
    master_port: int = option(29501, "Its port for the other hosts.")

    def __post_init__(self) -> None:
        checks.integer("nnodes", self.nnodes, 1, MOST_SHARDS)
        checks.integer("node_rank", self.node_rank, 0, self.nnodes - 1)
        checks.text("master_addr", self.master_addr, 255)
        checks.integer("master_port", self.master_port, 1, 65535)
        for name in ("master_addr", "master_port"):
            if self.nnodes == 1 and getattr(self, name) != getattr(HostOptions, name):
                raise InvalidInputError(f"{flag(name)} needs --nnodes above 1")

    def check_shares(self, options: EngineOptions) -> None:
        """Before any host waits for the others."""
        if (size := options.tensor_parallel_size) % self.nnodes:
            raise InvalidInputError(f"--tensor-parallel-size is {size}, which {self.nnodes} hosts cannot share equally")
        for name in ("compile_cache_dir", "kv_cache_host_memory_bytes"):
            if self.nnodes > 1 and getattr(options, name):
                raise InvalidInputError(f"{flag(name)} cannot be used with --nnodes")
