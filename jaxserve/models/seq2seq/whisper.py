"""Whisper: the tensors that make its weights, its convolutions and its learned positions."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from jaxserve.media import whisper
from jaxserve.models.batch import Batch
from jaxserve.models.seq2seq.blocks import ACTIVATIONS, Seq2Seq, Weights
from jaxserve.models.seq2seq.config import Seq2SeqConfig
from jaxserve.models.weights import Layout


class Convolution(nnx.Module):
    def __init__(self, weights: Weights, name: str, stride: int) -> None:
        self.weight, self.bias, self.stride = nnx.Param(weights[name]), nnx.Param(weights[f"{name}.bias"]), stride

    def __call__(self, x: Float[Array, "items frames inputs"]) -> Float32[Array, "items fewer outputs"]:
        """As a matmul over each three neighbours, which needs no cuDNN and none of its tuning."""
        weight, frames = self.weight[...], x.shape[1]
        padded = jnp.pad(x.astype(weight.dtype), ((0, 0), (1, 1), (0, 0)))
        taps = jnp.stack([lax.slice_in_dim(padded, tap, tap + frames, self.stride, axis=1) for tap in range(3)], axis=2)
        precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
        y = jnp.einsum("bfti,oit->bfo", taps, weight, precision=precision, preferred_element_type=jnp.float32)
        return ACTIVATIONS["gelu"](y + self.bias[...])


def timed(
    zero: int,
    latest: int,
    end: int,
    logits: Array,
    tokens: Int32[Array, " width"],
    length: Array,
    first: Array,
    _: Array,
) -> Float32[Array, " vocab"]:
    """A logits processor. The timestamps start at `zero`: one opens each phrase, and a later one closes it."""
    ids, stamps = jnp.arange(len(logits)), jnp.where(jnp.arange(len(tokens)) >= first, tokens, -1)
    is_stamp, after_stamp = ids >= zero, stamps[length - 1] >= zero
    opened = after_stamp & ((length - first < 2) | (stamps[length - 2] >= zero))
    closed = after_stamp & ~opened  # the next phrase may open at that very time
    banned = (ids == zero - 1) | (opened & is_stamp) | (closed & (ids < end))
    banned |= is_stamp & (ids <= stamps.max() - closed)
    banned |= (length == first) & (~is_stamp | (ids - zero > latest))
    logits = jnp.where(banned, -jnp.inf, logits)
    # Neighbouring times share the chance of one event, so their sum competes with the likeliest word.
    return jnp.where((jax.nn.logsumexp(logits[zero:]) > logits[:zero].max()) & ~is_stamp, -jnp.inf, logits)


class Whisper(Seq2Seq):
    HEAD = "proj_out.weight"
    SPARE = ()

    def __init__(self, config: Seq2SeqConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.conv1, self.conv2 = Convolution(weights, "conv1", 1), Convolution(weights, "conv2", 2)
        self.encoder_positions = nnx.Param(weights["encoder.positions"])
        self.positions = nnx.Param(weights["decoder.positions"])

    @property
    def logits_processors(self) -> dict[str, Any]:
        settings, ends = whisper.Whisper.of(self.encoder_info), self.config.eos_token_ids
        if settings.no_timestamps is None or settings.no_timestamps + 1 == self.config.vocab_size or not ends:
            return {}
        return {whisper.TIMESTAMPS: partial(timed, settings.no_timestamps + 1, settings.latest_start, ends[0])}

    def encoder_input(self, data: Float32[Array, "items bins frames"]) -> tuple[Array, None]:
        return self.conv2(self.conv1(data.swapaxes(1, 2))) + self.encoder_positions[...], None

    def decoder_input(self, batch: Batch) -> tuple[Array, None]:
        return self.embed(batch.tokens) + self.positions[batch.positions], None

    @staticmethod
    def layout(config: Seq2SeqConfig) -> Layout:
        hidden, (bins, frames) = config.hidden_size, config.encoder_shape
        weights: Layout = {"embedding": {"model.decoder.embed_tokens.weight": (config.vocab_size, hidden)}}

        def add(name: str, at: str, parts: str, *shape: int) -> None:
            weights[name] = {f"{at}{part}.weight": shape for part in parts.split()}
            weights[f"{name}.bias"] = {f"{at}{part}.bias": shape[:1] for part in parts.split() if part != "k_proj"}

        add("conv1", "model.encoder.", "conv1", hidden, bins, 3)
        add("conv2", "model.encoder.", "conv2", hidden, hidden, 3)
        for side, layers, inner, positions in (
            ("encoder", config.encoder_layers, config.encoder_intermediate_size, frames // 2),
            ("decoder", config.num_layers, config.intermediate_size, config.max_position_embeddings),
        ):
            weights[f"{side}.positions"] = {f"model.{side}.embed_positions.weight": (positions, hidden)}
            add(f"{side}.norm", f"model.{side}.", "layer_norm", hidden)
            for i in range(layers):
                ours, at = f"{side}.{i}", f"model.{side}.layers.{i}."
                add(f"{ours}.attention_norm", at, "self_attn_layer_norm", hidden)
                add(f"{ours}.kqv", f"{at}self_attn.", "k_proj q_proj v_proj", hidden, hidden)
                add(f"{ours}.out", f"{at}self_attn.", "out_proj", hidden, hidden)
                add(f"{ours}.mlp_norm", at, "final_layer_norm", hidden)
                add(f"{ours}.up", at, "fc1", inner, hidden)
                add(f"{ours}.down", at, "fc2", hidden, inner)
                if side == "decoder":
                    add(f"{ours}.cross_norm", at, "encoder_attn_layer_norm", hidden)
                    for name, parts in {"q": "q_proj", "kv": "k_proj v_proj", "out": "out_proj"}.items():
                        add(f"{ours}.cross_{name}", f"{at}encoder_attn.", parts, hidden, hidden)
        return weights
