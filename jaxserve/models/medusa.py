"""Medusa's heads: head i reads the model's last hidden state, and guesses the token i + 2 places after it."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.models.config import ModelConfig
from jaxserve.models.layers import Linear, project
from jaxserve.models.weights import Layout

FILE = "medusa_lm_head.safetensors"

# A head's block and its projection, as Medusa's own training and as vLLM's checkpoints name them.
_NAMES = [
    (prefix + block, prefix + projection)
    for block, projection, prefixes in (
        ("{head}.{layer}.linear", "{head}.{layer}", ("", "medusa_head.")),
        ("blocks.{head}.layers.{layer}", "lm_heads.{head}", ("", "medusa_heads.")),
    )
    for prefix in prefixes
]


def layout(raw: dict[str, Any], target: ModelConfig, stored: Mapping[str, Any] | None) -> Layout:
    """The counts come from the tensors, if there are any: published configurations often misstate them."""
    width, (block, projection) = target.hidden_size, _NAMES[0]
    if stored is None:
        heads = checks.integer("medusa_num_heads", raw.get("medusa_num_heads", raw.get("num_heads")), 1, 64)
        layers = checks.integer("medusa_num_layers", raw.get("medusa_num_layers", 1), 1, 64)
    else:
        found = [names for names in _NAMES if names[0].format(head=0, layer=0) + ".weight" in stored]
        if not found:
            raise InvalidInputError("it has no tensor of a Medusa head, such as 0.0.linear.weight")
        block, projection = found[0]
        heads = _count(lambda head: block.format(head=head, layer=0) + ".weight" in stored)
        layers = _count(lambda layer: block.format(head=0, layer=layer) + ".weight" in stored)
    weights: Layout = {}
    for head in range(heads):
        for layer in range(layers):
            name = block.format(head=head, layer=layer)
            weights[f"{head}.{layer}"] = {f"{name}.weight": (width, width)}
            if stored and block.format(head=0, layer=0) + ".bias" in stored:
                weights[f"{head}.{layer}.bias"] = {f"{name}.bias": (width,)}
        if stored is None or projection.format(head=0, layer=layers) + ".weight" in stored:
            name = projection.format(head=head, layer=layers)
            weights[f"{head}.projection"] = {f"{name}.weight": (target.vocab_size, width)}
    return weights


def _count(exists: Callable[[int], bool]) -> int:
    return next(index for index in itertools.count() if not exists(index))


class Head(nnx.Module):
    def __init__(self, weights: Mapping[str, Any], index: int) -> None:
        names = [f"{index}.{layer}" for layer in range(_count(lambda layer: f"{index}.{layer}" in weights))]
        self.blocks = nnx.List([Linear(weights[name], weights.get(f"{name}.bias")) for name in names])
        self.projection = nnx.Param(weights[name]) if (name := f"{index}.projection") in weights else None

    def logits(self, hidden: Float[Array, "rows hidden"], target: Any) -> Float[Array, "rows vocab"]:
        """A head with no projection of its own uses the model's."""
        for block in self.blocks:
            hidden += jax.nn.silu(block(hidden))
        return target.logits(hidden) if self.projection is None else project(hidden, self.projection[...], jnp.float32)


class Medusa(nnx.Module):
    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.heads = nnx.List([Head(weights, index) for index in range(_count(lambda head: f"{head}.0" in weights))])
