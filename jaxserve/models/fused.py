"""A Llama's layers on Hopper, where fused kernels do all from one attention to the next.

It computes what `llama.Layer` does, from the same weights.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxserve.kernels.matrix import Matrix
from jaxserve.models.batch import Batch
from jaxserve.models.cache import Cache, LayerCache, attend, used_scales
from jaxserve.models.layers import Linear, Quantized
from jaxserve.models.quant import FP8_KINDS
from jaxserve.models.rope import Rotation

if TYPE_CHECKING:
    from jaxserve.models.llama import Llama

CHAINED_TOKENS = 128  # up to here, that is one launch


def serves(model: "Llama", implementation: str, tokens: int) -> bool:
    config = model.config
    widths = config.hidden_size, config.intermediate_size, config.num_heads * config.head_dim
    if implementation != "hopper" or config.head_dim % 16 or any(width % 64 for width in widths):
        return False
    linears = [linear for layer in model.layers for linear in (layer.qkv, layer.out, layer.gate_up, layer.down)]
    if len({isinstance(linear.weight.get_value(), Quantized) for linear in linears}) > 1:
        return False
    return tokens <= CHAINED_TOKENS or model.quantization in (None, *FP8_KINDS)


def describe(model: "Llama", implementation: str) -> str:
    """For the log at the start."""
    if not serves(model, implementation, 1):
        return "layers in XLA"
    longer = "cuBLAS and fused kernels" if serves(model, implementation, CHAINED_TOKENS + 1) else "XLA"
    return f"layers in one fused kernel up to {CHAINED_TOKENS} tokens a step, then in {longer}"


def run_layers(
    model: "Llama", x: Float[Array, "tokens hidden"], batch: Batch, cache: Cache, rotation: Rotation
) -> tuple[list[Float[Array, "tokens hidden"]], list[LayerCache]]:
    """Gives each layer's input and then the last one's output, and each layer's cache."""
    from jaxserve.kernels import chain  # Mosaic is slow to import, and a CPU seldom needs it
    from jaxserve.kernels import layer as kernel
    from jaxserve.kernels.tiling import find_target

    def padded(array: Array, value: int = 0) -> Array:
        return jnp.pad(
            array, [(0, -tokens % (8 if chained else 16))] + [(0, 0)] * (array.ndim - 1), constant_values=value
        )

    tokens, options = len(x), {"eps": model.config.rms_norm_eps, "target": find_target("hopper", False)}
    chained = tokens <= CHAINED_TOKENS
    x, slots, rotation = padded(x), padded(batch.slots, -1), (padded(rotation[0]), padded(rotation[1]))
    closing, counters, states, written = None, chain.zeroed_counters() if chained else None, [], []
    with jax.enable_x64(False):  # the kernel's indices are 32 bits
        for layer, kv in zip(model.layers, cache.layers, strict=True):
            used = used_scales(kv, layer.scales)
            scales: Any = tuple(used[name].reshape(1) if used else None for name in ("k_scale", "v_scale"))
            opening = kernel.Opening(layer.attention_norm.weight[...], _matrix(layer.qkv), rotation, slots, scales, kv)
            x, q, kv, counters = kernel.between_attentions(x, closing, opening, counters, **options)
            states.append(x[:tokens])
            written.append(kv)
            mixed = _attend(q, batch, kv, layer.scales, cache.implementation)
            gain = layer.mlp_norm.weight[...]
            closing = kernel.Closing(mixed, _matrix(layer.out), gain, _matrix(layer.gate_up), _matrix(layer.down))
        states.append(kernel.between_attentions(x, closing, None, counters, **options).residual[:tokens])
    return states, written


_attend = jax.jit(attend, static_argnames="implementation")  # so that it is traced once for all layers


def _matrix(linear: Linear) -> Matrix:
    weight, bias = linear.weight.get_value(), None if linear.bias is None else linear.bias[...]
    return (weight.matrix() if isinstance(weight, Quantized) else Matrix(weight))._replace(bias=bias)
