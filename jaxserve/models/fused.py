"""A Llama's layers on Hopper, where fused kernels do all from one attention to the next.

It computes what `llama.Layer` does, from the same weights.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxserve.kernels.low_rank import LowRank
from jaxserve.kernels.matrix import Matrix
from jaxserve.models.batch import Batch
from jaxserve.models.cache import Cache, LayerCache, attend, used_scales
from jaxserve.models.layers import Linear, Quantized
from jaxserve.models.quant import FP8_KINDS
from jaxserve.models.rope import Rotation
from jaxserve.models.streamed import Stream

if TYPE_CHECKING:
    from jaxserve.models.llama import Layer, Llama

CHAINED_TOKENS = 128  # the most that one launch takes, but in deterministic mode
# cuBLAS takes no integer weights. Up to this many launches cost less than widening them in memory.
_MOST_PIECES = 4


def serves(model: "Llama", implementation: str, tokens: int, *, deterministic: bool = False) -> bool:
    config = model.config
    if implementation != "hopper" or config.head_dim % 16 or any(width % 64 for width in config.widths):
        return False
    return not _lacks(model) and (deterministic or _has_floats(model) or tokens <= _MOST_PIECES * CHAINED_TOKENS)


def _lacks(model: "Llama") -> str | None:
    """What the model has, and the kernel does not."""
    if (encoder := getattr(model, "encoder_info", None)) and encoder.cross:
        return "cross-attention"
    if model.sharded:
        return "all-reduce between shards"
    if model.config.rope.dim < model.config.head_dim:
        return "partial rotation"
    linears = [linear for layer in model.layers for linear in (layer.qkv, layer.out, layer.gate_up, layer.down)]
    quantized = [weight for linear in linears if isinstance(weight := linear.weight.get_value(), Quantized)]
    if 0 < len(quantized) < len(linears):
        return "mix of quantised and plain projections"
    return next((weight.unfused for weight in quantized if weight.unfused), None)


def _has_floats(model: "Llama") -> bool:
    return model.quantization in (None, *FP8_KINDS)


def describe(model: "Llama", implementation: str) -> str:
    """For the log at the start."""
    if implementation == "hopper" and (lacking := _lacks(model)):
        return f"layers in XLA, since the fused ones have no {lacking}"
    if not serves(model, implementation, 1):
        return "layers in XLA"
    if _has_floats(model):
        return f"fused layers, with cuBLAS past {CHAINED_TOKENS} tokens a step"
    return f"fused layers, and XLA past {_MOST_PIECES * CHAINED_TOKENS} tokens a step"


def run_layers(
    model: "Llama",
    x: Float[Array, "tokens hidden"],
    batch: Batch,
    cache: Cache,
    rotation: Rotation,
    adapters: Sequence[Mapping[str, LowRank]],
) -> tuple[list[Float[Array, "tokens hidden"]], list[LayerCache]]:
    """Gives each layer's input and then the last one's output, and each layer's cache."""
    from jaxserve.kernels.fused import chain  # Mosaic is slow to import, and a CPU seldom needs it
    from jaxserve.kernels.fused import layer as kernel
    from jaxserve.kernels.tiling import find_target

    target = find_target("hopper", False, deterministic=batch.deterministic)
    tokens, options = len(x), {"eps": model.config.rms_norm_eps, "target": target}
    count = 1 if batch.deterministic or _has_floats(model) else -(-tokens // CHAINED_TOKENS)
    chained = batch.deterministic or tokens <= count * CHAINED_TOKENS

    def pieces(array: Array, padding: int = 0) -> list[Array]:
        widths = [(0, -tokens % (8 * count if chained else 16))] + [(0, 0)] * (array.ndim - 1)
        return jnp.split(jnp.pad(array, widths, constant_values=padding), count)

    xs, slots, rotations = pieces(x), pieces(batch.slots, -1), list(zip(*map(pieces, rotation), strict=True))
    adapter_slots = pieces(adapters[0]["out"].slots, -1) if adapters[0] else []

    def matrix(layer: "Layer", name: str, low_ranks: Mapping[str, LowRank], piece: int) -> Matrix:
        plain = _matrix(getattr(layer, name))
        return plain._replace(low_rank=low_ranks[name]._replace(slots=adapter_slots[piece])) if low_ranks else plain

    closings: list[Any] = [None] * count
    layers = Stream(model.layers, model.hosted)
    counters, states, written = chain.zeroed_counters() if chained else None, [], []
    with jax.enable_x64(False):  # the kernel's indices are 32 bits
        for index, (kv, low_ranks) in enumerate(zip(cache.layers, adapters, strict=True)):
            layer, xs = layers.take(index, xs)
            used, queries = used_scales(kv, layer.scales), []
            scales: Any = tuple(used[name].reshape(1) if used else None for name in ("k_scale", "v_scale"))
            gain, head_gains = layer.attention_norm.weight[...], _head_gains(layer)
            for i in range(count):
                qkv = matrix(layer, "qkv", low_ranks, i)
                opening = kernel.Opening(gain, qkv, rotations[i], slots[i], scales, kv, head_gains)
                xs[i], q, kv, counters = kernel.between_attentions(xs[i], closings[i], opening, counters, **options)
                queries.append(q)
            states.append(jnp.concatenate(xs)[:tokens])
            written.append(kv)
            q = jnp.concatenate(queries)[:tokens]
            mixed = _attend(q, batch, kv, layer.scales, layer.window, cache.implementation, model.config.sinks)
            for i, piece in enumerate(pieces(mixed)):
                out, gate_up, down = (matrix(layer, name, low_ranks, i) for name in ("out", "gate_up", "down"))
                closings[i] = kernel.Closing(piece, out, layer.mlp_norm.weight[...], gate_up, down)
        for i in range(count):
            xs[i], _, _, counters = kernel.between_attentions(xs[i], closings[i], None, counters, **options)
    return [*states, jnp.concatenate(xs)[:tokens]], written


_attend = jax.jit(attend, static_argnames=("window", "implementation", "sinks"))  # traced once for all layers


def _head_gains(layer: "Layer") -> tuple[Array, Array] | None:
    q, k = layer.q_norm, layer.k_norm
    return None if q is None or k is None else (q.weight[...], k.weight[...])


def _matrix(linear: Linear) -> Matrix:
    weight, bias = linear.weight.get_value(), None if linear.bias is None else linear.bias[...]
    return (weight.matrix() if isinstance(weight, Quantized) else Matrix(weight))._replace(bias=bias)
