"""Adapters' slots on a mesh. A shard has the part of each factor that meets its own part of the projection."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxserve.models import lora
from jaxserve.parallel import mesh as meshes
from jaxserve.parallel.rules import BY_INPUTS, Section
from jaxserve.runner.adapters import AdapterSlots, Staged
from jaxserve.runner.programs import Call

_BY_INPUTS = [part for name in BY_INPUTS for part in lora.PARTS[name]]


class SplitSlots(AdapterSlots):
    """Each of its arrays is the shards' own, end to end on the first axis. Staged ones are NumPy's."""

    def __init__(self, *args: Any, **sizes: Any) -> None:
        mesh = meshes.current()
        assert mesh is not None
        self._mesh = mesh
        super().__init__(*args, **sizes)

    def calls(self) -> Iterator[Call]:
        packed = meshes.joined_shape(self._mesh, self._slots.pack({}, 0), 0)
        yield Call(self._fill, None, (self._layers[0], packed, np.int32(0)))

    def _empty_layer(self) -> lora.Pairs:
        shapes = jax.eval_shape(self._slots.empty_layer)
        return meshes.zeros(jax.tree.map(lambda shape: meshes.joined_shape(self._mesh, shape, 0), shapes))

    def _pack(self, factors: lora.Factors, layer: int) -> np.ndarray:
        shards, shapes, packed = self._mesh.size, self._slots.shapes(), []
        for shard in range(shards):
            own = {}
            for part, (outputs, inputs) in shapes.items():
                if (layer, part) in factors:
                    a, b, scale = factors[layer, part]
                    if part in _BY_INPUTS:
                        own[layer, part] = a[:, Section(a.shape[1], inputs).span(shard, shards)], b, scale
                    else:
                        own[layer, part] = a, b[Section(len(b), outputs).span(shard, shards)], scale
            packed.append(self._slots.pack(own, layer))
        return np.concatenate(packed)

    def _pinned(self, layers: list[np.ndarray]) -> Staged:
        return Staged(layers)

    def _on_device(self, staged: Staged) -> list[jax.Array]:
        shards = self._mesh.size
        return [meshes.joined(self._mesh, 0, layer.reshape(shards, -1).__getitem__) for layer in staged.layers]
