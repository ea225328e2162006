"""Makes a Llama of one shard's weights talk to the other shards. These are a step's only collectives."""

import functools
from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxserve.kernels import low_rank
from jaxserve.models import quant
from jaxserve.models.config import ModelConfig
from jaxserve.models.layers import Linear, Quantized, project
from jaxserve.models.llama import Llama
from jaxserve.models.vision.tower import SeeingLlama
from jaxserve.parallel.mesh import AXIS


class Summed(Linear):
    """Has a shard's inputs, and the whole bias. An adapter is linear too, so its share goes into the same sum."""

    def __call__(
        self, x: Float[Array, "tokens inputs"], adapters: low_rank.LowRank | None = None
    ) -> Float[Array, "tokens outputs"]:
        weight = self.weight.get_value()
        y = _project_quantized(x, weight) if isinstance(weight, Quantized) else project(x, weight, x.dtype)
        if adapters is not None:
            y = self._adapted(x, y, adapters)
        if self.fixed_order:  # a ring adds each part of the array in another order
            y = functools.reduce(jnp.add, lax.all_gather(y, AXIS).astype(jnp.float32)).astype(x.dtype)
        else:
            y = lax.psum(y, AXIS)
        return y if self.bias is None else y + self.bias[...]


def _project_quantized(x: Float[Array, "tokens inputs"], weight: Quantized) -> Float[Array, "tokens outputs"]:
    if getattr(weight, "order", None) is not None:  # a shard has whole groups, whose inputs may be any shard's
        x = lax.all_gather(x, AXIS, axis=1, tiled=True)
    elif isinstance(weight, quant.Fp8Weight) and not weight.weights_only and weight.input_scale is None:
        # A token is rounded by the largest of all its inputs, as on one device.
        scales = quant.quantize("fp8", x.astype(jnp.float32))["weight_scale"]
        weight = replace(weight, input_scale=lax.pmax(scales, AXIS))
    return weight.project(x)


class _Gathering(Llama):
    """Has a shard's rows of the head, unless that is the embedding or cannot be divided."""

    sharded = True

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        own = super().logits(hidden)
        return own if own.shape[1] == self.config.vocab_size else lax.all_gather(own, AXIS, axis=1, tiled=True)


class _SeeingGathering(_Gathering, SeeingLlama):
    pass


def as_shard(model: Llama, config: ModelConfig) -> Llama:
    """Changes a model that has just been built from split weights. It can then be called under `shard_map` alone."""
    kinds: dict[type, type[Llama]] = {Llama: _Gathering, SeeingLlama: _SeeingGathering}
    model.__class__ = kinds[type(model)]
    model.config = config
    for layer in model.layers:
        layer.config = config
        layer.out.__class__ = layer.down.__class__ = Summed
    return model
