"""T5: the tensors that make its weights, and its relative positions."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Int

from jaxserve.models.batch import Batch
from jaxserve.models.seq2seq.blocks import Bias, Seq2Seq, Weights
from jaxserve.models.seq2seq.config import Seq2SeqConfig
from jaxserve.models.weights import Layout


def buckets(count: int, farthest: int, *, both_ways: bool) -> Int[np.ndarray, " distances"]:
    """Of a key that is -`farthest` to `farthest` places after its query. Near ones have their own; the rest, by log."""
    after = np.arange(-farthest, farthest + 1)
    count //= 1 + both_ways
    distance, exact = np.abs(after) if both_ways else np.maximum(-after, 0), count // 2
    # In float32 and in this order, since some distances fall right on a boundary.
    share = np.log(np.maximum(distance, 1).astype(np.float32) / exact, dtype=np.float64).astype(np.float32)
    far = exact + (share / math.log(farthest / exact) * (count - exact)).astype(int)
    return np.where(distance < exact, distance, np.minimum(far, count - 1)) + count * (both_ways & (after > 0))


class T5(Seq2Seq):
    HEAD = "lm_head.weight"
    SPARE = (
        *("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),  # copies of the shared one
        "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",  # old checkpoints have it, unused
    )

    def __init__(self, config: Seq2SeqConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.encoder_bias, self.bias = nnx.Param(weights["encoder.bias"]), nnx.Param(weights["decoder.bias"])

    def encoder_input(self, data: Int[Array, "items length"]) -> tuple[Array, Bias]:
        return self.embed(data), self._by_distance(self.encoder_bias[...], both_ways=True)

    def decoder_input(self, batch: Batch) -> tuple[Array, Bias]:
        return self.embed(batch.tokens), self._by_distance(self.bias[...], both_ways=False)

    def _by_distance(self, table: Array, *, both_ways: bool) -> Bias:
        return table[buckets(self.config.buckets, self.config.max_distance, both_ways=both_ways)].T.astype(jnp.float32)

    @staticmethod
    def layout(config: Seq2SeqConfig) -> Layout:
        hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_heads * config.head_dim
        weights: Layout = {"embedding": {"shared.weight": (config.vocab_size, hidden)}}

        def add(name: str, at: str, parts: str, *shape: int) -> None:
            weights[name] = {f"{at}.{part}.weight": shape for part in parts.split()}

        for side, layers in (("encoder", config.encoder_layers), ("decoder", config.num_layers)):
            add(f"{side}.norm", side, "final_layer_norm", hidden)
            first = f"{side}.block.0.layer.0.SelfAttention"
            add(f"{side}.bias", first, "relative_attention_bias", config.buckets, config.num_heads)
            for i in range(layers):
                ours, at = f"{side}.{i}", f"{side}.block.{i}.layer"
                add(f"{ours}.attention_norm", f"{at}.0", "layer_norm", hidden)
                add(f"{ours}.kqv", f"{at}.0.SelfAttention", "k q v", heads, hidden)
                add(f"{ours}.out", f"{at}.0.SelfAttention", "o", hidden, heads)
                if side == "decoder":
                    add(f"{ours}.cross_norm", f"{at}.1", "layer_norm", hidden)
                    add(f"{ours}.cross_q", f"{at}.1.EncDecAttention", "q", heads, hidden)
                    add(f"{ours}.cross_kv", f"{at}.1.EncDecAttention", "k v", heads, hidden)
                    add(f"{ours}.cross_out", f"{at}.1.EncDecAttention", "o", hidden, heads)
                last = f"{at}.{2 if side == 'decoder' else 1}"
                add(f"{ours}.mlp_norm", last, "layer_norm", hidden)
                add(f"{ours}.up", f"{last}.DenseReluDense", "wi_0 wi_1" if config.gated else "wi", inner, hidden)
                add(f"{ours}.down", f"{last}.DenseReluDense", "wo", hidden, inner)
        return weights
