"""EAGLE-3: one Llama layer that reads a token's embedding beside the model's features of the token before it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxserve import checks
from jaxserve.models import llama
from jaxserve.models.batch import Batch
from jaxserve.models.cache import Cache, attend, write
from jaxserve.models.config import ModelConfig, parse_config
from jaxserve.models.layers import Linear, RMSNorm, project
from jaxserve.models.rope import rotate, rotation_at
from jaxserve.models.weights import Layout

OFFSETS = "d2t"  # the model's id of each token of the draft vocabulary, less its own
UNUSED = ("t2d",)

_TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class EagleConfig:
    layer: ModelConfig
    draft_vocab_size: int
    taps: tuple[int, ...]  # the model's layers whose inputs make the features
    norm_before_residual: bool


def read_config(raw: dict[str, Any], target: ModelConfig) -> EagleConfig:
    """Knows the configurations that EAGLE's own training, SpecForge and speculators write."""
    layer = parse_config(raw.get("transformer_layer_config") or raw, {}, None)
    checks.one_of("num_hidden_layers", layer.num_layers, (1,))
    checks.one_of("hidden_size", layer.hidden_size, (target.hidden_size,))
    checks.one_of("vocab_size", layer.vocab_size, (target.vocab_size,))
    nested = raw.get("eagle_config") or {}
    checks.one_of("use_aux_hidden_state", nested.get("use_aux_hidden_state", True), (True,))
    # SpecForge numbers the layers whose outputs it reads.
    given, shift = (raw[_TAPS], 0) if raw.get(_TAPS) else (nested.get(_TAPS), 1)
    if not given:
        given, shift = [2, target.num_layers // 2, target.num_layers - 3], 0
    last = target.num_layers - 1 - shift
    return EagleConfig(
        layer=layer,
        draft_vocab_size=checks.integer("draft_vocab_size", raw.get("draft_vocab_size") or layer.vocab_size, 1),
        taps=tuple(checks.integer(f"each of {_TAPS}", tap, 0, last) + shift for tap in checks.items(_TAPS, given, 16)),
        norm_before_residual=checks.boolean("norm_before_residual", raw.get("norm_before_residual", False)),
    )


def layout(config: EagleConfig, stored: Mapping[str, Any] | None) -> Layout:
    width, at = (
        config.layer.hidden_size,
        "layers.0." if "layers.0.hidden_norm.weight" in (stored or ()) else "midlayer.",
    )
    weights = {
        weight: {name.replace("model.layers.0.", at).removeprefix("model."): shape for name, shape in parts.items()}
        for weight, parts in llama.layout(config.layer, own_head=False).items()
    }
    if "embed_tokens.weight" not in (stored or ()):
        del weights["embedding"]
    return weights | {
        "0.qkv": {name: (outputs, 2 * width) for name, (outputs, _) in weights["0.qkv"].items()},
        "feature_norm": {f"{at}hidden_norm.weight": (width,)},
        "fuse": {"fc.weight": (width, len(config.taps) * width)},
        "head": {llama.HEAD: (config.draft_vocab_size, width)},
    }


class Eagle(nnx.Module):
    def __init__(self, config: EagleConfig, weights: Mapping[str, Any]) -> None:
        self.config, self.taps, self.norm_before_residual = config.layer, config.taps, config.norm_before_residual
        self.dtype = weights["fuse"].dtype
        self.embedding = nnx.Param(weights["embedding"]) if "embedding" in weights else None
        self.fuse = Linear(weights["fuse"])
        self.feature_norm = RMSNorm(weights["feature_norm"], config.layer.rms_norm_eps)
        self.layer = llama.Layer(config.layer, weights, 0)
        self.norm = RMSNorm(weights["norm"], config.layer.rms_norm_eps)
        self.head = nnx.Param(weights["head"])
        self.offsets = nnx.Variable(weights[OFFSETS]) if OFFSETS in weights else None

    def features(self, tapped: list[Float[Array, "tokens hidden"]]) -> Float[Array, "tokens hidden"]:
        return self.fuse(jnp.concatenate(tapped, axis=1))

    def __call__(
        self, batch: Batch, cache: Cache, features: Float[Array, "tokens hidden"], target: llama.Llama
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        """Its output stands in for the features of a token that the model has not seen."""
        layer, config, embedding = (
            self.layer,
            self.config,
            target.embedding if self.embedding is None else self.embedding,
        )
        normed = self.feature_norm(features)
        both = jnp.concatenate([layer.attention_norm(embedding[...][batch.tokens]), normed], axis=1)
        qkv = layer.qkv(both).reshape(len(both), -1, config.head_dim)
        q, k, v = jnp.split(qkv, [config.num_heads, config.num_heads + config.num_kv_heads], axis=1)
        rotation = rotation_at(batch.positions, config.rope)
        kv = write(rotate(k, rotation), v, batch, cache.layers[0], None, cache.implementation)
        mixed = attend(rotate(q, rotation), batch, kv, None, layer.window, cache.implementation)
        x = (normed if self.norm_before_residual else features) + layer.out(mixed.reshape(len(both), -1))
        gate, up = jnp.split(layer.gate_up(layer.mlp_norm(x)), 2, axis=1)
        return x + layer.down(jax.nn.silu(gate) * up), replace(cache, layers=(kv,))

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows draft_vocab"]:
        return project(self.norm(hidden), self.head[...], jnp.float32)

    def token_ids(self, drafted: Int32[Array, "..."]) -> Int32[Array, "..."]:
        """From the draft vocabulary to the model's."""
        return drafted if self.offsets is None else drafted + self.offsets[...][drafted]
