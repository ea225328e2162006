"""The vision transformer of CLIP and SigLIP, and the projector that makes its states a Llama's embeddings."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int, UInt8

from jaxserve.config import EncoderInfo
from jaxserve.media.tiles import Processor
from jaxserve.models.layers import project
from jaxserve.models.llama import Llama
from jaxserve.models.unmasked import self_attend
from jaxserve.models.vision.config import TowerConfig
from jaxserve.models.weights import Layout

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def layout(config: TowerConfig, tower: str, projector: str) -> Layout:
    """Each weight's tensors, whose names start with these prefixes. Layers past the last tap are left out."""
    hidden, inner, output = config.hidden_size, config.intermediate_size, config.output_size
    weights: Layout = {}

    def add(name: str, shape: tuple[int, ...], *modules: str, bias: bool = True) -> None:
        weights[name] = {f"{module}.weight": shape for module in modules}
        if bias:
            weights[f"{name}.bias"] = {f"{module}.bias": shape[:1] for module in modules}

    patch = (hidden, 3, config.patch_size, config.patch_size)
    add("patches", patch, f"{tower}embeddings.patch_embedding", bias=not config.clip)
    add("positions", (config.grid**2 + config.clip, hidden), f"{tower}embeddings.position_embedding", bias=False)
    if config.clip:
        weights["class"] = {f"{tower}embeddings.class_embedding": (hidden,)}
        add("first_norm", (hidden,), f"{tower}pre_layrnorm")  # so spelt in every checkpoint
    for i in range(max(config.taps)):
        at = f"{tower}encoder.layers.{i}"
        add(f"{i}.attention_norm", (hidden,), f"{at}.layer_norm1")
        add(f"{i}.qkv", (hidden, hidden), *(f"{at}.self_attn.{part}_proj" for part in "qkv"))
        add(f"{i}.out", (hidden, hidden), f"{at}.self_attn.out_proj")
        add(f"{i}.mlp_norm", (hidden,), f"{at}.layer_norm2")
        add(f"{i}.up", (inner, hidden), f"{at}.mlp.fc1")
        add(f"{i}.down", (hidden, inner), f"{at}.mlp.fc2")
    if config.shuffle:
        add("last_norm", (hidden,), f"{tower}post_layernorm")
        add("widen", (output, hidden * config.shuffle**2), f"{projector}modality_projection.proj", bias=False)
    else:
        add("widen", (output, hidden * len(config.taps)), f"{projector}linear_1", bias=config.projector_bias)
        add("mix", (output, output), f"{projector}linear_2", bias=config.projector_bias)
    return weights


class _Affine(nnx.Module):
    """Stays in float32 until its caller has used the result."""

    def __init__(self, weights: Mapping[str, Any], name: str) -> None:
        self.weight = nnx.Param(weights[name])
        self.bias = nnx.Param(weights[f"{name}.bias"]) if f"{name}.bias" in weights else None

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        weight = self.weight[...]
        flat = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
        y = project(flat, weight.reshape(len(weight), -1), jnp.float32).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias[...]


class _LayerNorm(nnx.Module):
    def __init__(self, weights: Mapping[str, Any], name: str, eps: float) -> None:
        self.weight, self.bias, self.eps = nnx.Param(weights[name]), nnx.Param(weights[f"{name}.bias"]), eps

    def __call__(self, x: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens hidden"]:
        centred = x - x.mean(axis=-1, keepdims=True)
        scale = lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + self.eps)
        return centred * scale * self.weight[...] + self.bias[...]


class _Layer(nnx.Module):
    def __init__(self, config: TowerConfig, weights: Mapping[str, Any], index: int) -> None:
        self.config = config
        self.attention_norm = _LayerNorm(weights, f"{index}.attention_norm", config.eps)
        self.mlp_norm = _LayerNorm(weights, f"{index}.mlp_norm", config.eps)
        self.qkv, self.out, self.up, self.down = (
            _Affine(weights, f"{index}.{name}") for name in ("qkv", "out", "up", "down")
        )

    # All layers have one structure, so this is traced and lowered once.
    @functools.partial(jax.jit, static_argnames="implementation")
    def __call__(
        self, x: Float[Array, "tiles tokens hidden"], lengths: Int[Array, " tiles"], implementation: str
    ) -> Float[Array, "tiles tokens hidden"]:
        qkv = self.qkv(self.attention_norm(x)).astype(self.qkv.weight.dtype)
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * self.config.num_heads, -1), 3, axis=2)
        x += self.out(self_attend(q, k, v, lengths, implementation=implementation).reshape(x.shape))
        return x + self.down(_ACTIVATIONS[self.config.activation](self.up(self.mlp_norm(x))))


class Tower(nnx.Module):
    """Keeps its states in float32: a few of a trained tower's are hundreds of times the size of the rest."""

    def __init__(self, config: TowerConfig, processor: Processor, weights: Mapping[str, Any]) -> None:
        self.config, self.processor = config, processor
        self.patches, self.positions = _Affine(weights, "patches"), nnx.Param(weights["positions"])
        self.class_token = nnx.Param(weights["class"]) if config.clip else None
        self.first_norm, self.last_norm = (
            _LayerNorm(weights, name, config.eps) if name in weights else None for name in ("first_norm", "last_norm")
        )
        self.layers = nnx.List([_Layer(config, weights, index) for index in range(max(config.taps))])
        self.widen = _Affine(weights, "widen")
        self.mix = _Affine(weights, "mix") if "mix" in weights else None

    def __call__(
        self, pixels: UInt8[Array, "tiles side side 3"], real: Array, implementation: str
    ) -> Float[Array, "tiles length output"]:
        config, states = self.config, [self._embed(pixels)]
        lengths = jnp.where(real, states[0].shape[1], 0).astype(jnp.int32)
        for layer in self.layers:
            states.append(layer(states[-1], lengths, implementation))
        x = jnp.concatenate([states[tap][:, int(config.drops_first) :] for tap in config.taps], axis=2)
        if self.last_norm is not None and (shuffle := config.shuffle):
            across = config.grid // shuffle
            squares = self.last_norm(x).reshape(len(x), across, shuffle, across, -1)
            x = squares.swapaxes(2, 3).reshape(len(x), config.length, -1)
        x = self.widen(x)
        if self.mix is not None and config.projector_activation:
            x = self.mix(_ACTIVATIONS[config.projector_activation](x))
        return x

    def _embed(self, pixels: UInt8[Array, "tiles side side 3"]) -> Float[Array, "tiles tokens hidden"]:
        """A tile is always whole, so SmolVLM masks no patch, and each patch's position bucket is its own index."""
        count, grid, patch, processor = len(pixels), self.config.grid, self.config.patch_size, self.processor
        x = pixels[:, : grid * patch, : grid * patch].astype(jnp.float32) * processor.rescale_factor
        x = (x - jnp.float32(processor.image_mean)) / jnp.float32(processor.image_std)
        x = x.reshape(count, grid, patch, grid, patch, 3).transpose(0, 1, 3, 5, 2, 4)
        x = self.patches(x.reshape(count, grid * grid, -1))
        if self.class_token is not None:
            x = jnp.concatenate([jnp.broadcast_to(self.class_token[...], x[:, :1].shape).astype(x.dtype), x], axis=1)
        x += self.positions[...]
        return x if self.first_norm is None else self.first_norm(x)


class SeeingLlama(Llama):
    """Takes over the parts of `language`, so all that serves a Llama serves this."""

    def __init__(self, language: Llama, tower: Tower) -> None:
        for name, part in vars(language).items():
            if not name.startswith("_pytree__"):
                setattr(self, name, part)
        self.tower = tower

    @property
    def encoder_info(self) -> EncoderInfo:
        config, processor = self.tower.config, self.tower.processor
        return EncoderInfo(
            kind=config.model_type,
            cross=False,
            dtype="uint8",
            shape=(config.image_size, config.image_size, 3),
            length=config.length,
            settings=dataclasses.asdict(processor) | {"max_items_per_image": processor.most_tiles},
        )

    def encode(
        self, data: UInt8[Array, "tiles side side 3"], lengths: Int[Array, " tiles"], implementation: str = "auto"
    ) -> Float[Array, "tiles length hidden"]:
        return self.tower(data, lengths > 0, implementation).astype(self.dtype)
