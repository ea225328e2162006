"""Layers that live in pinned host memory, and are copied to the device a layer ahead of their use."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import make_single_device_sharding

from jaxserve.errors import InvalidInputError

HOST = "pinned_host"


def hosted_layers(num_layers: int, fraction: float) -> frozenset[int]:
    """Those that leave the device, so that at most `fraction` stays. The others lie between them, to run meanwhile."""
    count = num_layers - math.floor(fraction * num_layers + 1e-9)
    return frozenset((i + 1) * num_layers // count - 1 for i in range(count))


def placer(num_layers: int, fraction: float) -> Callable[[str, Any], Any]:
    """Puts a weight of `llama.layout`, or its shapes, where it is to live. Of a hosted layer, the matrices go."""
    hosted = {str(layer) for layer in hosted_layers(num_layers, fraction)}
    host = make_single_device_sharding(jax.local_devices()[0], memory_kind=HOST)

    def place(name: str, weight: Any) -> Any:
        def put(leaf: Any) -> Any:
            sharding = host if name.partition(".")[0] in hosted and leaf.ndim > 1 else None
            if isinstance(leaf, jax.ShapeDtypeStruct):
                return leaf.update(sharding=sharding)
            return jax.block_until_ready(jax.device_put(leaf, sharding))

        return jax.tree.map(put, weight)

    return place


def offloaded[T](unread: T, fraction: float) -> T:
    """A model that is not read yet, with only that fraction of its layers on the device."""
    if fraction == 1:
        return unread
    if not hasattr(unread, "on_device"):
        raise InvalidInputError("gpu_weights_percent below 1 is not supported for an encoder-decoder model")
    return dataclasses.replace(unread, on_device=fraction)  # type: ignore[type-var]


def is_hosted(leaf: Any) -> bool:
    """For an array or its shape. A traced one does not know."""
    return (
        not isinstance(leaf, jax.core.Tracer) and getattr(getattr(leaf, "sharding", None), "memory_kind", None) == HOST
    )


class Stream[T]:
    """Hands out a model's layers in turn, while a step is traced."""

    def __init__(self, layers: Sequence[T], hosted: Sequence[int]) -> None:
        self._layers, self._waiting = list(layers), list(hosted)
        self._latest = -1  # the last one whose copy has begun

    def take[X](self, index: int, x: X) -> tuple[T, X]:
        """The layer on the device, and `x`, which the layers before it have made."""
        while self._waiting and self._latest <= index:
            self._latest = self._waiting.pop(0)
            self._layers[self._latest], x = _fetch(self._layers[self._latest], x)
        return self._layers[index], x


def _fetch[T, X](layer: T, x: X) -> tuple[T, X]:
    """The barrier keeps XLA from beginning the copies before `x` is there, which would fill the device."""
    leaves, tree = jax.tree.flatten(layer)
    matrices, x = lax.optimization_barrier(([leaf for leaf in leaves if leaf.ndim > 1], x))
    copies = iter(jax.device_put(matrices, jax.memory.Space.Device))
    return jax.tree.unflatten(tree, [next(copies) if leaf.ndim > 1 else leaf for leaf in leaves]), x
