"""Copies pages between the device and pinned host memory, a block at a time, beside the running steps.

One program gathers a block into one array, in launch order, so later steps may overwrite its pages. That array crosses
the link on a stream of its own. Coming back, it is scattered only once it is there, so no step waits for the link.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Int32, Shaped

from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.models.streamed import HOST
from jaxserve.parallel import mesh as meshes
from jaxserve.runner.forward import Forward
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.store import ProgramStore

_BLOCK_TOKENS = 256  # 32 MiB with an 8B model
_MOST_STAGED_TOKENS = 4096  # in each direction
WRITTEN_AT_ONCE = 4  # blocks: a launch with every layer's arrays takes the host longer than a block takes the link
_LEAST_HOST_BLOCKS = 8


class Block(NamedTuple):
    """Some pages, with all that is kept for them in one array for each type."""

    arrays: tuple[Shaped[Any, "block_pages width"], ...]  # a proposer's notes, if it has any, are last, in NumPy

    def is_ready(self) -> bool:
        return all(isinstance(array, np.ndarray) or array.is_ready() for array in self.arrays)

    def numpy(self) -> list[np.ndarray]:
        return [np.asarray(array) for array in self.arrays]


class Staged(NamedTuple):
    """Up to `WRITTEN_AT_ONCE` blocks on their way to the device, with lists of the pages that they are meant for."""

    blocks: list[Block]
    lists: dict[bytes, Int32[Array, " pages"]]  # by their contents

    def is_ready(self) -> bool:
        return all(block.is_ready() for block in self.blocks)


class Paging:
    """It needs `size`, and then a `forward`."""

    forward: Forward

    def __init__(self, store: ProgramStore | None, options: EngineOptions, max_tokens: int) -> None:
        self._options, self._max_tokens = options, max_tokens
        self._gather = Program(_gather, store, own_results=True)
        self._scatter = Program(_scatter, store, donate=("pools",))
        self._leaving: deque[Block] = deque()
        mesh = self._mesh = meshes.current()  # on a mesh, a block is the shards' own blocks, end to end
        placement = jax.NamedSharding(mesh, meshes.split_on(0)) if mesh else jax.device_put(np.zeros(0)).sharding
        self._device, self._host = placement, placement.with_memory_kind(HOST)
        self._everywhere = jax.NamedSharding(mesh, meshes.split_on(None)) if mesh else placement

    def size(self, page_bytes: int, max_model_len: int) -> int:
        """Chooses the size of a block, and gives the bytes that blocks in transit may take on the device."""
        size, room = self._options.block_size, self._options.kv_cache_host_memory_bytes
        self.block_pages = max(min(_BLOCK_TOKENS, max_model_len // 4) // size, 1)
        whole = page_bytes * (self._mesh.size if self._mesh else 1)
        if room:
            if room < whole:
                raise InvalidInputError(
                    f"kv_cache_host_memory_bytes is {room}, but one page of the cache takes {whole}"
                )
            self.block_pages = max(min(self.block_pages, room // whole // _LEAST_HOST_BLOCKS), 1)
        self.host_blocks = room // (self.block_pages * whole)
        self.most_staged = max(min(2 * self._max_tokens, _MOST_STAGED_TOKENS) // (self.block_pages * size), 2)
        return 2 * self.most_staged * self.block_pages * page_bytes

    @property
    def form(self) -> tuple[tuple[str, int], ...]:
        """The type and width of each of a block's arrays."""
        notes = () if self.forward.notes is None else ((self.forward.notes.dtype.name, 1),)
        return (*_widths(self.forward.travelling).items(), *notes)

    @property
    def room(self) -> int:
        """How many blocks `read` takes before it waits."""
        while self._leaving and self._leaving[0].is_ready():
            self._leaving.popleft()
        return self.most_staged - len(self._leaving)

    def read(self, pages: Int[np.ndarray, " pages"]) -> Block:
        """The pages as they are after the steps that have been launched, on their way to the host."""
        if not self.room:
            jax.block_until_ready(self._leaving.popleft())
        padded, notes = _padded(pages, self.block_pages, 0), self.forward.notes
        arrays = jax.device_put(self._gather(None, self.forward.travelling, padded), self._host)
        self._leaving.append(Block(arrays if notes is None else (*arrays, notes[padded, None])))
        return self._leaving[-1]

    def block(self, arrays: Sequence[np.ndarray]) -> Block:
        """A copy of another engine's `Block.numpy`. Any thread may call it."""
        whole = [np.resize(x, (self.block_pages, x.shape[1])) if len(x) < self.block_pages else x for x in arrays]
        pools, notes = self._parts(Block(tuple(whole)))
        return Block((*jax.block_until_ready([self._pinned(array) for array in pools]), *map(np.copy, notes)))

    def stage(self, blocks: Sequence[Block], expected: Sequence[Int[np.ndarray, " pages"]] = ()) -> Staged:
        """The `expected` pages of `write` go first. Sent with it, they would wait behind all blocks on the link."""
        lists = [_padded(pages, WRITTEN_AT_ONCE * self.block_pages, -1) for pages in expected]
        sent = dict(zip(map(np.ndarray.tobytes, lists), jax.device_put(lists, self._everywhere), strict=True))
        arrays, notes = zip(*map(self._parts, blocks), strict=True)
        pairs = zip(jax.device_put(arrays, self._device), notes, strict=True)
        return Staged([Block((*pools, *its_notes)) for pools, its_notes in pairs], sent)

    def write(self, staged: Staged, pages: Int[np.ndarray, " pages"]) -> None:
        """Its blocks, end to end, into these pages, but for those that are -1."""
        forward, blocks, padded = self.forward, staged.blocks, _padded(pages, WRITTEN_AT_ONCE * self.block_pages, -1)
        arrays, notes = zip(*(self._parts(blocks[at % len(blocks)]) for at in range(WRITTEN_AT_ONCE)), strict=True)
        forward.travelling = self._scatter(None, forward.travelling, arrays, staged.lists.get(padded.tobytes(), padded))
        if forward.notes is not None:
            forward.notes[padded[padded >= 0]] = np.ravel(notes)[padded >= 0]

    def calls(self) -> Iterator[Call]:
        pools, pages = self.forward.travelling, np.zeros(self.block_pages, np.int32)
        arrays = tuple(jax.ShapeDtypeStruct((len(pages), width), name) for name, width in _widths(pools).items())
        if self._mesh:
            arrays = tuple(meshes.joined_shape(self._mesh, array, 0) for array in arrays)
        yield Call(self._gather, None, (pools, pages))
        yield Call(self._scatter, None, (pools, (arrays,) * WRITTEN_AT_ONCE, np.tile(pages, WRITTEN_AT_ONCE)))

    def rehearse(self) -> None:
        none = np.zeros(0, int)
        self.write(self.stage([self.read(none)], [none]), none)

    def _parts(self, block: Block) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        count = len(block.arrays) - (self.forward.notes is not None)
        return block.arrays[:count], block.arrays[count:]

    def _pinned(self, array: np.ndarray) -> Array:
        pinned = jax.device_put(array, self._host)
        # On a CPU, JAX takes an aligned array as it lies, even with may_alias=False.
        aliased = jax.default_backend() == "cpu" and np.may_share_memory(np.asarray(pinned), array)
        return jax.device_put(array.copy(), self._host) if aliased else pinned


def _padded(pages: Int[np.ndarray, " pages"], size: int, filler: int) -> Int32[np.ndarray, " size"]:
    padded = np.full(size, filler, np.int32)
    padded[: len(pages)] = pages
    return padded


def _widths(pools: Any) -> dict[str, int]:
    widths: dict[str, int] = {}
    for pool in jax.tree.leaves(pools):
        widths[pool.dtype.name] = widths.get(pool.dtype.name, 0) + math.prod(meshes.own_shape(pool)[1:])
    return widths


def _gather(_: None, pools: Any, pages: Array) -> tuple[Array, ...]:
    take = jax.jit(lambda pool, pages: pool[pages].reshape(len(pages), -1))  # traced once for all
    parts = [take(pool, pages) for pool in jax.tree.leaves(pools)]
    return tuple(jnp.concatenate([part for part in parts if part.dtype.name == name], 1) for name in _widths(pools))


def _scatter(_: None, pools: Any, blocks: tuple[tuple[Array, ...], ...], pages: Array) -> Any:
    @jax.jit
    def put(pool: Array, part: Array, pages: Array) -> Array:
        pages = jnp.where(pages < 0, len(pool) + jnp.arange(len(pages)), pages)
        return pool.at[pages].set(part.reshape(len(pages), *pool.shape[1:]), mode="drop", unique_indices=True)

    # Joined first, at the cost of one copy on the device, so that each layer's kernel reads one array.
    arrays = lax.optimization_barrier([jnp.concatenate(parts) for parts in zip(*blocks, strict=True)])
    by_type, ends = dict(zip(_widths(pools), arrays, strict=True)), dict.fromkeys(_widths(pools), 0)

    def fill(pool: Array) -> Array:
        name, width = pool.dtype.name, math.prod(pool.shape[1:])
        ends[name] += width
        return put(pool, by_type[name][:, ends[name] - width : ends[name]], pages)

    return jax.tree.map(fill, pools)
