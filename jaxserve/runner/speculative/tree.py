"""The shape of a row's drafts. Node 0 is the row's last token, and the first n nodes are a tree too, for any n."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int32

from jaxserve.speculation import Path

_DEFAULT_NODES = 15  # beside the root; with four query heads to a KV head, they fill one tile of the decode kernel
_USUAL_RATE = 0.6  # of a first guess


@dataclass(frozen=True, eq=False)
class Tree:
    paths: tuple[Path, ...]
    parents: Int32[np.ndarray, " nodes"]  # the root is its own
    depths: Int32[np.ndarray, " nodes"]
    ranks: Int32[np.ndarray, " nodes"]  # among its parent's guesses
    masks: Int32[np.ndarray, " nodes"]  # `tree_mask`, with the nodes in this order
    shares: Float[np.ndarray, " nodes"]  # its chance, over that of the first guesses at its depth

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "Tree":
        """Parents must come before their children."""
        paths = ((), *paths)
        return cls(
            paths,
            np.array([paths.index(path[:-1]) for path in paths], np.int32),
            np.array([len(path) for path in paths], np.int32),
            np.array([path[-1] if path else 0 for path in paths], np.int32),
            masks_of(paths),
            np.array([_share(path) for path in paths]),
        )

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def depth(self) -> int:
        return int(self.depths.max())

    @property
    def branches(self) -> bool:
        return self.depth < len(self) - 1


def chain(depth: int) -> Tree:
    return Tree.of((0,) * length for length in range(1, depth + 1))


def likeliest_first(paths: Iterable[Path] | None, depth: int) -> Tree:
    """With no paths given: the first guesses down to `depth`, and the likeliest other nodes."""
    if paths is None:
        paths = {(0,) * length for length in range(1, depth + 1)}
        for _ in range(min(_DEFAULT_NODES, 4 * depth) - depth):
            children = {(*path, rank) for path in paths | {()} if len(path) < depth for rank in range(8)}
            paths.add(min(children - paths, key=_order))
    return Tree.of(sorted(paths, key=_order))


def masks_of(paths: Sequence[Path]) -> Int32[np.ndarray, " nodes"]:
    """Hides from each node the earlier ones that are not its ancestors."""
    hidden = [
        sum(1 << (place - earlier) for earlier, other in enumerate(paths[:place]) if path[: len(other)] != other)
        for place, path in enumerate(paths)
    ]
    return ~np.array(hidden, np.uint32).view(np.int32)


def _share(path: Path) -> float:
    return math.prod(1 / (1 + 3 * rank) for rank in path)


def _order(path: Path) -> tuple[float, Path]:
    return -_share(path) * _USUAL_RATE ** len(path), path
