"""Which sizes can share a model, and which part of each weight a shard has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxserve.errors import InvalidInputError
from jaxserve.models.config import ModelConfig
from jaxserve.models.quant import GROUP_SIZES

BY_OUTPUTS, BY_INPUTS = ("qkv", "gate_up"), ("out", "down")  # the sums of the second kind are added across shards

# For each field of a quantised weight: the axes that follow the outputs and the inputs.
FIELD_AXES: dict[str, tuple[int | None, int | None]] = {
    "weight": (0, 1),
    "weight_scale": (0, 1),
    "weight_zero_point": (0, 1),
    "groups": (1, 0),
    "order": (None, 0),
    "input_scale": (None, None),
}
_INT4_RUN = 32  # inputs that are packed together


class Section(NamedTuple):
    """A run of a weight's outputs or inputs, such as the keys among `qkv`."""

    whole: int
    own: int  # each shard's. If the shards' add up to more, as with few KV heads, neighbours have the same

    def span(self, shard: int, shards: int) -> slice:
        start = shard * self.whole // (shards * self.own) * self.own
        return slice(start, start + self.own)


def shard_config(config: ModelConfig, quantization: str | None, shards: int) -> ModelConfig:
    """A shard is itself a Llama, with fewer heads and a narrower MLP."""
    if obstacle := _obstacle(config, quantization, shards):
        *others, last = map(str, sizes(config, quantization, config.num_heads))
        raise InvalidInputError(
            f"tensor_parallel_size is {shards}, which cannot divide the model's {obstacle}. "
            f"Choose {', '.join(others)}{' or ' * bool(others)}{last}"
        )
    return replace(
        config,
        num_heads=config.num_heads // shards,
        num_kv_heads=max(config.num_kv_heads // shards, 1),
        intermediate_size=config.intermediate_size // shards,
    )


def sizes(config: ModelConfig, quantization: str | None, most: int) -> list[int]:
    """The numbers of shards that can share the model."""
    return [size for size in range(1, most + 1) if not _obstacle(config, quantization, size)]


def _obstacle(config: ModelConfig, quantization: str | None, shards: int) -> str | None:
    heads, kv_heads = config.num_heads, config.num_kv_heads
    if heads % shards or (kv_heads % shards and shards % kv_heads):
        return f"{heads} attention heads and {kv_heads} KV heads"
    if config.intermediate_size % shards:
        return f"intermediate_size of {config.intermediate_size}"
    group = max(GROUP_SIZES.get(quantization or "", 1), _INT4_RUN if str(quantization).startswith("int4") else 1)
    for width in (heads * config.head_dim, config.intermediate_size):
        if shards > 1 and width // shards % group:
            return f"width of {width} into {quantization}'s groups of {group}"
    return None


def sections(projection: str, whole: ModelConfig, shard: ModelConfig) -> list[Section]:
    """Of a projection's outputs. A shard stacks its own part of each, so the layer splits them as it always does."""
    if projection == "gate_up":
        return [Section(whole.intermediate_size, shard.intermediate_size)] * 2
    keys = Section(whole.num_kv_heads * whole.head_dim, shard.num_kv_heads * whole.head_dim)
    return [Section(whole.num_heads * whole.head_dim, shard.num_heads * whole.head_dim), keys, keys]


def spans(stack: Sequence[Section], shard: int, shards: int) -> list[slice]:
    """A shard's part of sections that lie end to end."""
    found, offset = [], 0
    for section in stack:
        span = section.span(shard, shards)
        found.append(slice(offset + span.start, offset + span.stop))
        offset += section.whole
    return found
