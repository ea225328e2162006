"""Loads a model onto a mesh. No device is ever given more than its own shard of a weight."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.models.config import ModelConfig
from jaxserve.models.families import FAMILIES
from jaxserve.models.layers import Quantized
from jaxserve.models.llama import Llama
from jaxserve.models.loading import Unread
from jaxserve.models.quant import SplitWeight
from jaxserve.parallel import layers, rules
from jaxserve.parallel.mesh import joined, joined_shape
from jaxserve.parallel.rules import Section


def check_applicable(options: EngineOptions, config: ModelConfig, mesh: Mesh) -> None:
    """Needs no weights, so a mistake costs no download."""
    cause = "a tensor_parallel_size above 1"
    if options.tensor_parallel_size == 1:
        cause = "gpu_device_ids that leave out the default device of a JAX that has started (set CUDA_VISIBLE_DEVICES)"
    if config.model_type not in FAMILIES:
        raise InvalidInputError(f"an encoder-decoder model, as {options.model} is, cannot be used with {cause}")
    if options.gpu_weights_percent < 1:
        raise InvalidInputError(f"gpu_weights_percent cannot be used with {cause}")
    rules.shard_config(config, config.quantization or options.quantization, mesh.size)


class Split:
    """Acts as the `Unread` that it is given. Its model has a shard's configuration, and the arrays of all shards."""

    def __init__(self, unread: Unread, mesh: Mesh) -> None:
        self._mesh, self._whole = mesh, dataclasses.replace(unread, spread=self._place)
        self._config = rules.shard_config(unread.config, unread.quantization, mesh.size)

    def outline(self) -> Llama:
        return layers.as_shard(self._whole.outline(), self._config)

    def load(self) -> Llama:
        return layers.as_shard(_on_each_device(self._whole.load(), self._mesh), self._config)

    def _place(self, name: str, weight: Any) -> Any:
        """A weight of `llama.layout`: an array, its shape, a quantised type of either, or a list of parts to stack."""
        kind, whole, shards = name.partition(".")[2], self._whole.config, self._mesh.size
        if (projection := kind.removesuffix(".bias")) in rules.BY_OUTPUTS:
            return self._by_outputs(weight, rules.sections(projection, whole, self._config))
        if kind in rules.BY_INPUTS:
            return self._by_inputs(weight)
        if name == "head" and whole.vocab_size % shards == 0:
            return self._cut(weight, 0, [Section(whole.vocab_size, whole.vocab_size // shards)])
        return self._cut(weight, None, [])

    def _by_outputs(self, weight: Any, stack: list[Section]) -> Any:
        if isinstance(weight, SplitWeight):
            parts = zip(weight.parts, stack, strict=True)
            return SplitWeight(tuple(self._by_outputs(part, [section]) for part, section in parts))
        if not isinstance(weight, Quantized):
            return self._cut(weight, 0, stack)
        return jax.tree.map_with_path(lambda path, x: self._cut(x, rules.FIELD_AXES[path[0].name][0], stack), weight)

    def _by_inputs(self, weight: Any) -> Any:
        def cut(array: Any, axis: int | None) -> Any:
            size = 1 if axis is None else (array[0] if isinstance(array, list) else array).shape[axis]
            # One scale for a whole row is every shard's.
            return self._cut(array, None if size == 1 else axis, [Section(size, size // self._mesh.size)])

        if not isinstance(weight, Quantized):
            return cut(weight, 1)
        return jax.tree.map_with_path(lambda path, x: cut(x, rules.FIELD_AXES[path[0].name][1]), weight)

    def _cut(self, array: Any, axis: int | None, stack: Sequence[Section]) -> Any:
        mesh = self._mesh
        if isinstance(array, jax.ShapeDtypeStruct):
            own = sum(section.own for section in stack)
            shape = [own if at == axis else size for at, size in enumerate(array.shape)]
            return joined_shape(mesh, array.update(shape=tuple(shape)), axis)
        parts, dtype = (array, self._whole.dtype) if isinstance(array, list) else ([array], array.dtype)

        def shard(number: int) -> Any:
            on_device = isinstance(array, jax.Array)  # as random weights are
            if axis is None:
                return array if on_device else np.array(parts[0], dtype)
            pieces = [_take(parts, axis, span) for span in rules.spans(stack, number, mesh.size)]
            if on_device:
                return jnp.concatenate(pieces, axis)
            return np.concatenate(pieces, axis, dtype=dtype, casting="unsafe")

        return jax.block_until_ready(joined(mesh, axis, shard))


class Copied:
    """Acts as the unread draft that it is given. Each device runs all of it, so a draft costs no all-reduce."""

    def __init__(self, unread: Any, mesh: Mesh) -> None:
        self.outline, self._unread, self._mesh = unread.outline, unread, mesh

    def load(self) -> Any:
        return _on_each_device(self._unread.load(), self._mesh)


def _take(parts: Sequence[np.ndarray], axis: int, span: slice) -> np.ndarray:
    """A view of parts that lie end to end. No span crosses from one to the next."""
    start = span.start
    for part in parts:
        if start < part.shape[axis]:
            break
        start -= part.shape[axis]
    return part[(slice(None),) * axis + (slice(start, start + span.stop - span.start),)]


def _on_each_device[M: nnx.Module](model: M, mesh: Mesh) -> M:
    """Copies what is not on the mesh yet, as a vision tower."""

    def copy(array: jax.Array) -> jax.Array:
        return array if isinstance(array.sharding, NamedSharding) else joined(mesh, None, lambda _: array)

    nnx.update(model, jax.tree.map(copy, nnx.state(model)))
    return model
