"""Llama, and each of its `families`: the tensors that make its weights, and its forward pass."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxserve.errors import InvalidInputError
from jaxserve.kernels.low_rank import LowRank
from jaxserve.models import fused, streamed
from jaxserve.models.batch import Batch
from jaxserve.models.cache import Cache, LayerCache, Scales, attend, write
from jaxserve.models.config import ModelConfig
from jaxserve.models.layers import Linear, RMSNorm, project
from jaxserve.models.rope import Rotation, rotate, rotation_at
from jaxserve.models.weights import Layout

HEAD = "lm_head.weight"

_QK_NORMS = ("q_norm", "k_norm")


def layout(config: ModelConfig, *, own_head: bool) -> Layout:
    """Each weight's tensors in the checkpoint. Projections of the same input are stacked into one matmul."""
    hidden, inner = config.hidden_size, config.intermediate_size
    q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    linears = {  # name: (inputs, the outputs of each part)
        "qkv": (hidden, {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}),
        "out": (q, {"self_attn.o_proj": hidden}),
        "gate_up": (hidden, {"mlp.gate_proj": inner, "mlp.up_proj": inner}),
        "down": (inner, {"mlp.down_proj": hidden}),
    }
    for name, whole in config.family.joined.items():
        inputs, parts = linears[name]
        linears[name] = inputs, {whole: sum(parts.values())}
    weights: Layout = {"embedding": {"model.embed_tokens.weight": (config.vocab_size, hidden)}}
    if own_head:
        weights["head"] = {HEAD: (config.vocab_size, hidden)}
    weights["norm"] = {"model.norm.weight": (hidden,)}
    for i in range(config.num_layers):
        at = f"model.layers.{i}"
        weights[f"{i}.attention_norm"] = {f"{at}.input_layernorm.weight": (hidden,)}
        weights[f"{i}.mlp_norm"] = {f"{at}.post_attention_layernorm.weight": (hidden,)}
        for name in _QK_NORMS if config.family.qk_norm else ():
            weights[f"{i}.{name}"] = {f"{at}.self_attn.{name}.weight": (config.head_dim,)}
        for name, (inputs, parts) in linears.items():
            weights[f"{i}.{name}"] = {f"{at}.{part}.weight": (size, inputs) for part, size in parts.items()}
            if name in config.biased:
                weights[f"{i}.{name}.bias"] = {f"{at}.{part}.bias": (size,) for part, size in parts.items()}
    return weights


def projections(weights: Layout) -> list[str]:
    """The matrices inside the layers."""
    return [name for name in weights if name.endswith((".qkv", ".out", ".gate_up", ".down"))]


class Layer(nnx.Module):
    def __init__(self, config: ModelConfig, weights: Mapping[str, Any], index: int) -> None:
        def linear(name: str) -> Linear:
            return Linear(weights[f"{index}.{name}"], weights.get(f"{index}.{name}.bias"))

        self.config, self.window = config, config.windows[index]
        self.attention_norm = RMSNorm(weights[f"{index}.attention_norm"], config.rms_norm_eps)
        self.qkv, self.out = linear("qkv"), linear("out")
        self.q_norm, self.k_norm = (
            RMSNorm(weights[f"{index}.{name}"], config.rms_norm_eps) if config.family.qk_norm else None
            for name in _QK_NORMS
        )
        self.mlp_norm = RMSNorm(weights[f"{index}.mlp_norm"], config.rms_norm_eps)
        self.gate_up, self.down = linear("gate_up"), linear("down")
        self.k_scale, self.v_scale = (
            nnx.Variable(weights[name]) if name in weights else None
            for name in (f"{index}.k_scale", f"{index}.v_scale")
        )

    @property
    def scales(self) -> Scales:
        return None if self.k_scale is None or self.v_scale is None else (self.k_scale[...], self.v_scale[...])

    # All layers have one structure, so this is traced and lowered once for each size of window.
    @functools.partial(jax.jit, static_argnames="implementation")
    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        kv: LayerCache,
        batch: Batch,
        rotation: Rotation,
        implementation: str,
        adapters: Mapping[str, LowRank] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], LayerCache]:
        heads, kv_heads, adapted = self.config.num_heads, self.config.num_kv_heads, (adapters or {}).get
        qkv = self.qkv(self.attention_norm(x), adapted("qkv")).reshape(len(x), -1, self.config.head_dim)
        q, k, v = jnp.split(qkv, [heads, heads + kv_heads], axis=1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        kv = write(rotate(k, rotation), v, batch, kv, self.scales, implementation)
        mixed = attend(rotate(q, rotation), batch, kv, self.scales, self.window, implementation, self.config.sinks)
        x += self.out(mixed.reshape(len(x), -1), adapted("out"))
        gate, up = jnp.split(self.gate_up(self.mlp_norm(x), adapted("gate_up")), 2, axis=1)
        gated = jax.nn.silu(gate.astype(jnp.float32)) * up
        return x + self.down(gated.astype(x.dtype), adapted("down")), kv


class Llama(nnx.Module):
    """Maps a batch and a cache to hidden states and the new cache. Calling it changes nothing in the module."""

    sharded = False  # see `parallel.layers`

    def __init__(self, config: ModelConfig, weights: Mapping[str, Any], quantization: str | None = None) -> None:
        self.config = config
        self.quantization = quantization
        self.dtype = weights["embedding"].dtype
        self.has_kv_scales = "0.k_scale" in weights
        self.embedding = nnx.Param(weights["embedding"])
        self.layers = nnx.List([Layer(config, weights, index) for index in range(config.num_layers)])
        self.hosted = tuple(
            i for i in range(config.num_layers) if any(map(streamed.is_hosted, jax.tree.leaves(weights[f"{i}.qkv"])))
        )
        self.norm = RMSNorm(weights["norm"], config.rms_norm_eps)
        self.head = nnx.Param(weights["head"]) if "head" in weights else None

    def __call__(self, batch: Batch, cache: Cache) -> tuple[Float[Array, "tokens hidden"], Cache]:
        hidden, _, cache = self.tapped(batch, cache, ())
        return hidden, cache

    def tapped(
        self, batch: Batch, cache: Cache, taps: tuple[int, ...]
    ) -> tuple[Float[Array, "tokens hidden"], list[Float[Array, "tokens hidden"]], Cache]:
        """Also gives the inputs of the layers that `taps` numbers, which a draft head may read."""
        if batch.page_size != cache.page_size:
            raise InvalidInputError(f"the batch's page_size is {batch.page_size}, the cache's {cache.page_size}")
        if len(cache.layers) != len(self.layers):
            raise InvalidInputError(f"the cache has {len(cache.layers)} layers, the model {len(self.layers)}")
        # An id outside the vocabulary gives NaN, not another token's embedding.
        x = self.embedding[...].at[batch.tokens].get(mode="fill", wrap_negative_indices=False)
        if batch.embedded is not None:
            pool, slots = batch.embedded
            x = jnp.where(slots[:, None] < 0, x, pool.reshape(-1, x.shape[1])[jnp.maximum(slots, 0)])
        rotation = rotation_at(batch.positions, self.config.rope)
        adapters = [{}] * len(self.layers) if batch.adapters is None else batch.adapters.by_layer()
        batch = replace(batch, adapters=None, embedded=None)  # or each layer would be traced with them all
        if fused.serves(self, cache.implementation, len(x), deterministic=batch.deterministic):
            states, written = fused.run_layers(self, x, batch, cache, rotation, adapters)
        else:
            states, written, layers = [x], [], streamed.Stream(self.layers, self.hosted)
            for index, kv in enumerate(cache.layers):
                layer, x = layers.take(index, x)
                x, kv = layer(x, kv, batch, rotation, cache.implementation, adapters[index])
                states.append(x)
                written.append(kv)
        return self.norm(states[-1]), [states[i] for i in taps], replace(cache, layers=tuple(written))

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        """Float32 logits. Pass only the rows that you will sample from: the head is the largest matmul."""
        if hidden.ndim != 2 or hidden.shape[1] != self.config.hidden_size:
            raise InvalidInputError(f"hidden must be [rows, {self.config.hidden_size}], got {hidden.shape}")
        head = self.embedding if self.head is None else self.head
        return project(hidden.astype(self.dtype), head[...], jnp.float32)
