"""The encoder and decoder that Whisper and T5 share. The residual stream is float32: T5's outgrows float16."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from jaxserve.config import EncoderInfo
from jaxserve.errors import InvalidInputError
from jaxserve.models.batch import Batch
from jaxserve.models.cache import Cache, LayerCache, attend, write
from jaxserve.models.layers import project
from jaxserve.models.seq2seq.config import Seq2SeqConfig
from jaxserve.models.unmasked import cross_attend, self_attend

type Weights = Mapping[str, Any]
type Bias = Float32[Array, "heads distances"] | None
type Keys = Float[Array, "items length heads dim"]

ACTIVATIONS: dict[str, Any] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
_FLOAT16_ROOM = 2.0**15


def _optional(weights: Weights, name: str) -> nnx.Param[Array] | None:
    return nnx.Param(weights[name]) if name in weights else None


class Norm(nnx.Module):
    """With a bias it is LayerNorm, else RMSNorm. It gives the weights' type."""

    def __init__(self, weights: Weights, name: str, eps: float) -> None:
        self.weight, self.bias, self.eps = nnx.Param(weights[name]), _optional(weights, f"{name}.bias"), eps

    def __call__(self, x: Float32[Array, "*tokens hidden"]) -> Float[Array, "*tokens hidden"]:
        if self.bias is not None:
            x -= x.mean(axis=-1, keepdims=True)
        x *= lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * self.weight[...]
        return (x if self.bias is None else x + self.bias[...]).astype(self.weight.dtype)


class Dense(nnx.Module):
    """Gives float32. A bias that is too short is that of the last outputs: Whisper's keys have none."""

    def __init__(self, weights: Weights, name: str) -> None:
        self.weight, self.bias = nnx.Param(weights[name]), _optional(weights, f"{name}.bias")

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float32[Array, "*tokens outputs"]:
        y = project(x.reshape(-1, x.shape[-1]), self.weight[...], jnp.float32).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + jnp.pad(self.bias[...], (y.shape[-1] - len(self.bias), 0))

    def heads(self, x: Float[Array, "*tokens inputs"], parts: int, heads: int) -> list[Array]:
        """Each stacked part as [*tokens, heads, dim], in the input's type."""
        return [part.reshape(*x.shape[:-1], heads, -1) for part in jnp.split(self(x).astype(x.dtype), parts, axis=-1)]


class _Layer(nnx.Module):
    def __init__(self, config: Seq2SeqConfig, weights: Weights, at: str) -> None:
        self.config = config
        self.attention_norm = Norm(weights, f"{at}.attention_norm", config.rms_norm_eps)
        self.kqv, self.out = Dense(weights, f"{at}.kqv"), Dense(weights, f"{at}.out")
        self.mlp_norm = Norm(weights, f"{at}.mlp_norm", config.rms_norm_eps)
        self.up, self.down = Dense(weights, f"{at}.up"), Dense(weights, f"{at}.down")

    def mlp(self, x: Float32[Array, "*tokens hidden"]) -> Float32[Array, "*tokens hidden"]:
        normed, activate = self.mlp_norm(x), ACTIVATIONS[self.config.activation]
        if self.config.gated:
            gate, up = jnp.split(self.up(normed), 2, axis=-1)
            inner = activate(gate) * up
        else:
            inner = activate(self.up(normed))
        if normed.dtype != jnp.float16 or self.down.bias is not None:
            return self.down(inner.astype(normed.dtype))
        # T5 was trained in bfloat16, and these values can outgrow float16.
        excess = jnp.maximum(jnp.abs(inner).max(axis=-1, keepdims=True) / _FLOAT16_ROOM, 1)
        return self.down((inner / excess).astype(normed.dtype)) * excess


class EncoderLayer(_Layer):
    # All layers have one structure, so this is traced and lowered once.
    @functools.partial(jax.jit, static_argnames="implementation")
    def __call__(
        self, x: Float32[Array, "items length hidden"], lengths: Int[Array, " items"], bias: Bias, implementation: str
    ) -> Float32[Array, "items length hidden"]:
        k, q, v = self.kqv.heads(self.attention_norm(x), 3, self.config.encoder_heads)
        mixed = self_attend(q, k, v, lengths, scale=self.config.score_scale, bias=bias, implementation=implementation)
        x += self.out(mixed.reshape(*x.shape[:2], -1))
        return x + self.mlp(x)


class DecoderLayer(_Layer):
    def __init__(self, config: Seq2SeqConfig, weights: Weights, at: str) -> None:
        super().__init__(config, weights, at)
        self.cross_norm = Norm(weights, f"{at}.cross_norm", config.rms_norm_eps)
        self.cross_q, self.cross_kv, self.cross_out = (
            Dense(weights, f"{at}.cross_{end}") for end in ("q", "kv", "out")
        )

    @functools.partial(jax.jit, static_argnames="implementation")
    def __call__(
        self, x: Float32[Array, "tokens hidden"], kv: LayerCache, batch: Batch, bias: Bias, implementation: str
    ) -> tuple[Float32[Array, "tokens hidden"], LayerCache]:
        """`batch.cross` has this layer's pages alone."""
        heads, scale = self.config.num_heads, self.config.score_scale
        k, q, v = self.kqv.heads(self.attention_norm(x), 3, heads)
        kv = write(k, v, batch, kv, None, implementation)
        x += self.out(attend(q, batch, kv, None, None, implementation, scale=scale, bias=bias).reshape(len(x), -1))
        (q,) = self.cross_q.heads(self.cross_norm(x), 1, heads)
        x += self.cross_out(cross_attend(q, batch, 0, implementation, scale=scale).reshape(len(x), -1))
        return x + self.mlp(x), kv


class Seq2Seq(nnx.Module):
    """Acts as `Llama`, with `encode` beside it. A subclass says how the inputs and their positions come in."""

    quantization = None

    def __init__(self, config: Seq2SeqConfig, weights: Weights) -> None:
        self.config, self.dtype = config, weights["embedding"].dtype
        self.embedding, self.head = nnx.Param(weights["embedding"]), _optional(weights, "head")
        self.encoder = nnx.List([EncoderLayer(config, weights, f"encoder.{i}") for i in range(config.encoder_layers)])
        self.layers = nnx.List([DecoderLayer(config, weights, f"decoder.{i}") for i in range(config.num_layers)])
        self.encoder_norm = Norm(weights, "encoder.norm", config.rms_norm_eps)
        self.norm = Norm(weights, "decoder.norm", config.rms_norm_eps)

    @property
    def encoder_info(self) -> EncoderInfo:
        return self.config.encoder_info

    def encoder_input(self, data: Array) -> tuple[Float32[Array, "items length hidden"], Bias]:
        raise NotImplementedError

    def decoder_input(self, batch: Batch) -> tuple[Float32[Array, "tokens hidden"], Bias]:
        raise NotImplementedError

    def embed(self, tokens: Int[Array, "*tokens"]) -> Float32[Array, "*tokens hidden"]:
        """An id outside the vocabulary gives NaN, not another token's embedding."""
        return self.embedding[...].at[tokens].get(mode="fill", wrap_negative_indices=False).astype(jnp.float32)

    def encode(
        self, data: Array, lengths: Int[Array, " items"], implementation: str = "auto"
    ) -> tuple[tuple[Keys, Keys], ...]:
        """Each decoder layer's keys and values. An item's length is that of its output."""
        x, bias = self.encoder_input(data)
        for layer in self.encoder:
            x = layer(x, lengths, bias, implementation)
        states = self.encoder_norm(x)
        return tuple((k, v) for k, v in (one.cross_kv.heads(states, 2, self.config.num_heads) for one in self.layers))

    def __call__(self, batch: Batch, cache: Cache) -> tuple[Float[Array, "tokens hidden"], Cache]:
        if (cross := batch.cross) is None:
            raise InvalidInputError("an encoder-decoder model needs its encoder's output: run it through LLM")
        (x, bias), written = self.decoder_input(batch), []
        for layer, kv, across in zip(self.layers, cache.layers, cross.layers, strict=True):
            x, kv = layer(x, kv, replace(batch, cross=cross._replace(layers=(across,))), bias, cache.implementation)
            written.append(kv)
        return self.norm(x), replace(cache, layers=tuple(written))

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float32[Array, "rows vocab"]:
        head = self.embedding if self.head is None else self.head
        return project(hidden.astype(self.dtype), head[...], jnp.float32) * self.config.output_scale
