"""Rotary position embeddings: their configuration, their angles and the rotation.

In transformers, the frequencies of `longrope` and `dynamic` follow the longest sequence in the batch. Here they are set
once, for the longest that is allowed, so a cached key is right for every request that may read it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxserve import checks
from jaxserve.models.families import Family

type Rotation = tuple[Float[Array, "tokens 1 dim"], Float[Array, "tokens 1 dim"]]  # cosines, signed sines

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "dynamic")
_BY_LENGTH = ("longrope", "dynamic")


@dataclass(frozen=True, kw_only=True)
class Rope:
    kind: str
    theta: float
    dim: int  # how many of a head's values turn
    factor: float = 1.0
    gain: float = 1.0  # multiplies the values that turn
    original_positions: int = 0
    # llama3 and yarn slow the pairs that turn under `few_turns` times in the original context, and keep those that turn
    # over `many_turns` times.
    few_turns: float = 0.0
    many_turns: float = 0.0
    whole_pairs: bool = True  # whether yarn rounds those bounds outwards
    short_factors: tuple[float, ...] = ()  # longrope's, for each pair
    long_factors: tuple[float, ...] = ()
    length: int = 0  # what longrope or dynamic is set for, if that is past the original context

    def longest(self, max_positions: int) -> int:
        """Checkpoints switch yarn and dynamic on with no change to `max_position_embeddings`."""
        stretched = int(self.original_positions * self.factor) if self.kind in ("yarn", "dynamic") else 0
        return min(max(max_positions, stretched), checks.INT32_MAX)

    def default_length(self, max_positions: int) -> int:
        """The longest at which a short text still gets transformers' frequencies."""
        return min(self.original_positions, max_positions) if self.kind in _BY_LENGTH else self.longest(max_positions)

    def set_for(self, length: int) -> "Rope":
        return replace(self, length=length if self.kind in _BY_LENGTH and length > self.original_positions else 0)


def read_rope(config: dict[str, Any], family: Family, max_positions: int, head_dim: int) -> Rope:
    """Reads `rope_parameters`, or the older `rope_scaling` and `rope_theta`, with transformers' order of precedence."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key, {})
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        checks.refuse(key, "one flat object for all layers", given)
    values = config | {name: value for name, value in given.items() if value is not None}

    def positive(name: str, default: float | None = None, *, above: float = 0) -> float:
        return checks.number(name, values.get(name, default), above, above_low=True)

    checks.one_of("rope_interleaved", values.get("rope_interleaved", False), (False,))
    kind: Any = given.get("rope_type", given.get("type", None if "factor" in given else "default"))
    kind = checks.one_of(f"the rope_type of {key}", family.rope_aliases.get(str(kind), kind), _KINDS)
    rope = Rope(kind=kind, theta=positive("rope_theta", 10000.0, above=1), dim=_turning(values, family, head_dim))
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, factor=positive("factor"))
    if kind == "dynamic":
        checks.integer("the head_dim of a model with dynamic RoPE", rope.dim, 4)
        return replace(rope, factor=checks.number("factor", values.get("factor"), 1), original_positions=max_positions)
    name = "original_max_position_embeddings"
    original = int(checks.number(name, config.get(name, values.get(name, max_positions)), 2))
    factor = positive("factor", None if kind == "llama3" else max_positions / original)
    rope = replace(rope, factor=factor, original_positions=original)
    if kind == "llama3":
        few = positive("low_freq_factor")
        return replace(rope, few_turns=few, many_turns=positive("high_freq_factor", above=few))
    growth = math.log(max(factor, 1))
    if kind == "longrope":
        short, long = (_factors(name, values.get(name), rope.dim // 2) for name in ("short_factor", "long_factor"))
        gain = positive("attention_factor", math.sqrt(1 + growth / math.log(original)))
        return replace(rope, gain=gain, short_factors=short, long_factors=long)
    return replace(
        rope,
        gain=positive("attention_factor", _yarn_gain(values, positive, growth)),
        few_turns=positive("beta_slow", 1),
        many_turns=positive("beta_fast", 32),
        whole_pairs=checks.boolean("truncate", values.get("truncate", True)),
    )


def _turning(values: dict[str, Any], family: Family, head_dim: int) -> int:
    name = "partial_rotary_factor"
    share = checks.number(name, values.get(name, 1), 0, 1, above_low=True)
    if share < 1 and not family.partial_rotation:
        checks.refuse(name, f"1 in a {family.architecture}", share)
    if (dim := int(head_dim * share)) % 2 or not dim:
        checks.refuse(name, f"a share of head_dim ({head_dim}) that is a whole number of pairs", share)
    return dim


def _factors(name: str, given: object, pairs: int) -> tuple[float, ...]:
    if not isinstance(given, list) or len(given) != pairs:
        checks.refuse(name, f"a list of {pairs} numbers", given)
    return tuple(checks.number(f"each of {name}", factor, 0, above_low=True) for factor in given)


def _yarn_gain(values: dict[str, Any], positive: Callable[[str], float], growth: float) -> float:
    names = "mscale", "mscale_all_dim"
    over, under = map(positive, names) if all(map(values.get, names)) else (1.0, 0.0)
    return (1 + 0.1 * over * growth) / (1 + 0.1 * under * growth)


def frequencies(rope: Rope) -> Float[np.ndarray, " half"]:
    """Radians a position. Rounded in float32 at each step, as in training: late positions magnify the last bit."""
    theta, exponents = rope.theta, np.arange(0, rope.dim, 2, dtype=np.float32) / rope.dim
    if rope.kind == "dynamic" and rope.length:
        theta *= (1 + rope.factor * (rope.length / rope.original_positions - 1)) ** (rope.dim / (rope.dim - 2))
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    plain = 1 / periods
    match rope.kind:
        case "linear":
            return plain / rope.factor
        case "llama3":
            turns = rope.original_positions / (2 * np.pi / plain)
            kept = np.clip((turns - rope.few_turns) / (rope.many_turns - rope.few_turns), 0, 1)
            return (1 - kept) * plain / rope.factor + kept * plain
        case "yarn":
            kept = _kept_by_yarn(rope)
            return 1 / (rope.factor * periods) * (1 - kept) + plain * kept
        case "longrope":
            return 1 / (np.array(rope.long_factors if rope.length else rope.short_factors, np.float32) * periods)
    return plain


def _kept_by_yarn(rope: Rope) -> Float[np.ndarray, " half"]:
    """Falls from 1 to 0 in a straight line, from the pair that makes `many_turns` to the one that makes `few_turns`."""
    first, last = (
        rope.dim / 2 * math.log(rope.original_positions / (2 * math.pi * turns), rope.theta)
        for turns in (rope.many_turns, rope.few_turns)
    )
    if rope.whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    return 1 - np.clip((np.arange(rope.dim // 2, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)


def rotation_at(positions: Int[Array, " tokens"], rope: Rope) -> Rotation:
    angles = positions[:, None, None].astype(jnp.float32) * np.tile(frequencies(rope), 2)
    signs = np.repeat(np.array([-rope.gain, rope.gain], np.float32), rope.dim // 2)
    cos = jnp.cos(angles) if rope.gain == 1 else jnp.cos(angles) * rope.gain
    # The barrier stops XLA from computing them again inside every layer's fusions.
    return lax.optimization_barrier((cos, jnp.sin(angles) * signs))


def rotate(x: Float[Array, "tokens heads head_dim"], rotation: Rotation) -> Float[Array, "tokens heads head_dim"]:
    """Turns each pair (i, i + dim / 2). Swapping halves by a flip keeps it elementwise, so it fuses with its user."""
    cos, sin = rotation
    if (dim := cos.shape[2]) < x.shape[2]:
        return jnp.concatenate([rotate(x[..., :dim], rotation), x[..., dim:]], axis=2)
    swapped = jnp.flip(x.reshape(*x.shape[:2], 2, -1), axis=2).reshape(x.shape)
    return (x * cos + swapped * sin).astype(x.dtype)
