"""The adapters on the device: their arrays, and how one gets into a slot."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxserve.adapters import Base
from jaxserve.kernels.low_rank import LowRank, Run
from jaxserve.models.config import ModelConfig

type Pairs = dict[str, tuple[Array, Array]]  # a layer's `a` and `b`, by projection
type Factors = Mapping[tuple[int, str], tuple[np.ndarray, np.ndarray, float]]  # as `Adapter.factors`

# The parts of each projection. Each has `rank` columns of a slot's run in `b`, which are zero beside the others' rows.
PARTS = {"qkv": ("q", "k", "v"), "out": ("o",), "gate_up": ("gate", "up"), "down": ("down",)}


class Adapters(NamedTuple):
    """A batch's."""

    layers: tuple[Pairs, ...]
    slots: Int32[Array, " tokens"]  # -1 for a token with none
    rank: Run

    def by_layer(self) -> list[dict[str, LowRank]]:
        used = self.slots.max(keepdims=True) + 1
        return [
            {name: LowRank(*pair, self.slots, used, Run(self.rank * len(PARTS[name]))) for name, pair in pairs.items()}
            for pairs in self.layers
        ]


@dataclass(frozen=True)
class Slots:
    """The shapes of a model's slots. An adapter travels to them as one flat array for each layer."""

    config: ModelConfig
    dtype: jnp.dtype
    count: int
    rank: int

    def shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each part."""
        return {part: (outputs, inputs) for part, (inputs, outputs) in Base.of(self.config, self.rank).sizes.items()}

    def empty_layer(self) -> Pairs:
        shapes, pairs = self.shapes(), {}
        for name, parts in PARTS.items():
            width = -(-self.count * self.rank * len(parts) // 64) * 64
            outputs, inputs = sum(shapes[part][0] for part in parts), shapes[parts[0]][1]
            pairs[name] = jnp.zeros((width, inputs), self.dtype), jnp.zeros((outputs, width), self.dtype)
        return pairs

    def pack(self, factors: Factors, layer: int) -> Float[np.ndarray, " size"]:
        """With zeros for a lower rank, and for a part that the adapter leaves alone."""
        packed = np.zeros(self.rank * sum(map(sum, self.shapes().values())), self.dtype)
        for part, (a, b) in self._unpack(packed).items():
            if (layer, part) in factors:
                its_a, its_b, scale = factors[layer, part]
                with np.errstate(over="ignore"):  # the caller refuses what is not finite
                    a[: len(its_a)], b[:, : len(its_a)] = its_a, its_b.astype(np.float32) * scale
        return packed

    def fill(self, pairs: Pairs, packed: Float[Array, " size"], slot: Int32[Array, ""]) -> Pairs:
        factors, filled = self._unpack(packed), {}
        for name, parts in PARTS.items():
            (a, b), row = pairs[name], 0
            for i, (its_a, its_b) in enumerate(factors[part] for part in parts):
                first = (slot * len(parts) + i) * self.rank
                a = lax.dynamic_update_slice_in_dim(a, its_a, first, 0)
                b = lax.dynamic_update_slice(b, its_b, (jnp.int32(row), first))
                row += len(its_b)
            filled[name] = a, b
        return filled

    def _unpack[T: (np.ndarray, jax.Array)](self, packed: T) -> dict[str, tuple[T, T]]:
        factors, start = {}, 0
        for part, (outputs, inputs) in self.shapes().items():
            middle, end = start + self.rank * inputs, start + self.rank * (inputs + outputs)
            factors[part] = packed[start:middle].reshape(-1, inputs), packed[middle:end].reshape(outputs, -1)
            start = end
        return factors
