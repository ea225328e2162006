"""The options of `jaxserve simulate`: those of the benchmark's traffic, and a few of the engine's."""

from dataclasses import dataclass

from jaxserve import checks
from jaxserve.bench.options import TrafficOptions
from jaxserve.config import POLICIES, flag, option
from jaxserve.errors import InvalidInputError

ATTAINMENT = 0.99
ENGINE_FLAGS = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_tokens",
    "enable_prefix_caching",
    "batch_scheduler_policy",
)


@dataclass(frozen=True, kw_only=True)
class SimulateOptions(TrafficOptions):
    total_rate: float | None = option(
        None, "Find the fewest replicas that meet --goodput at this many requests a second."
    )
    attainment: float | None = option(
        None, f"With that, the share of requests that must meet it. Default: {ATTAINMENT}."
    )
    tokenizer: str | None = option(None, "A hub name or folder, for the texts of --dataset-path.")
    max_num_seqs: int | None = option(None, "Most requests running at once. Default, and at most: the profile's.")
    max_num_batched_tokens: int | None = option(None, "Most tokens in a step. Default, and at most: the profile's.")
    kv_cache_tokens: int | None = option(None, "Tokens that the cache holds. Default: the profile's.")
    enable_prefix_caching: bool | None = option(None, "Default: as in the profile.")
    batch_scheduler_policy: str | None = option(None, f"{' or '.join(POLICIES)}. Default: the profile's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"):
            if (value := getattr(self, name)) is not None:
                checks.integer(flag(name), value, 1)
        if self.batch_scheduler_policy is not None:
            checks.one_of("--batch-scheduler-policy", self.batch_scheduler_policy, POLICIES)
        if self.tokenizer is not None and self.dataset_path is None:
            raise InvalidInputError("--tokenizer needs --dataset-path")
        if self.attainment is not None:
            checks.number("--attainment", self.attainment, 0, 1, above_low=True)
        if self.total_rate is None:
            if self.attainment is not None:
                raise InvalidInputError("--attainment needs --total-rate")
            return
        checks.number("--total-rate", self.total_rate, 0.001, 1e6)
        if self.max_concurrency or self.request_rate:
            raise InvalidInputError("--total-rate cannot be given with --max-concurrency or --request-rate")
        if not self.goodput:
            raise InvalidInputError("--total-rate needs a target, such as --goodput ttft:500")

    @property
    def has_rate(self) -> bool:
        return self.total_rate is not None or super().has_rate
