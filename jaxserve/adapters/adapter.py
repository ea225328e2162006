"""An adapter's content, whatever format it came in, and the model that it must fit."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float

from jaxserve.errors import InvalidInputError

if TYPE_CHECKING:
    from jaxserve.models.config import ModelConfig

type Place = tuple[int, str]  # a layer, and one of q, k, v, o, gate, up and down
type Factors = tuple[Float[np.ndarray, "rank inputs"], Float[np.ndarray, "outputs rank"], float]  # a, b and a scale


@dataclass(frozen=True, eq=False)
class Adapter:
    """Adds `scale * (x @ a.T) @ b.T` to each projection that it has factors for."""

    digest: str  # of the factors alone: no name, path or other setting is part of it
    rank: int  # the highest
    factors: Mapping[Place, Factors]

    @classmethod
    def of(cls, factors: Mapping[Place, Factors]) -> Self:
        if not factors:
            raise InvalidInputError("it has no weights for any projection")
        digest, ordered = hashlib.sha256(), dict(sorted(factors.items()))
        for (layer, target), (a, b, scale) in ordered.items():
            digest.update(repr((layer, target, a.dtype.name, a.shape, b.dtype.name, b.shape, float(scale))).encode())
            for array in (a, b):
                if not np.isfinite(array).all():
                    raise InvalidInputError(f"its weights for {target}_proj of layer {layer} are not all finite")
                digest.update(np.ascontiguousarray(array).view(np.uint8).data)
        return cls(digest.hexdigest(), max(len(a) for a, _, _ in ordered.values()), ordered)


@dataclass(frozen=True, kw_only=True)
class Base:
    """The model that adapters are for. A projection is given as the targets that its outputs hold, in their order."""

    num_layers: int
    sizes: Mapping[str, tuple[int, int]]  # the inputs and outputs of each target
    joined: bool  # its checkpoint has q, k and v as one projection, and gate and up as another
    max_rank: int

    @classmethod
    def of(cls, config: "ModelConfig", max_rank: int) -> Self:
        hidden, wide = config.hidden_size, config.intermediate_size
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        sizes = {"q": (hidden, queries), "k": (hidden, keys), "v": (hidden, keys), "o": (queries, hidden)}
        sizes |= {"gate": (hidden, wide), "up": (hidden, wide), "down": (wide, hidden)}
        return cls(num_layers=config.num_layers, sizes=sizes, joined=bool(config.family.joined), max_rank=max_rank)

    def shapes(self, what: str, layer: int, targets: tuple[str, ...], rank: int) -> tuple[tuple[int, int], ...]:
        """Those of a and b, if the model has a place for them."""
        if not 0 <= layer < self.num_layers:
            raise InvalidInputError(
                f"it was made for another model: {what} is for layer {layer}, and this one has {self.num_layers} layers"
            )
        if rank > self.max_rank:
            raise InvalidInputError(f"{what} has rank {rank}, but max_lora_rank is {self.max_rank}")
        return (rank, self.sizes[targets[0]][0]), (sum(self.sizes[target][1] for target in targets), rank)

    def split(self, layer: int, targets: tuple[str, ...], factors: Factors) -> Iterator[tuple[Place, Factors]]:
        (a, b, scale), start = factors, 0
        for target in targets:
            end = start + self.sizes[target][1]
            yield (layer, target), (a, b[start:end], scale)
            start = end
