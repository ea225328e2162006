"""Lookahead decoding (Fu et al., 2024): the model makes its own drafts, by Jacobi iteration over a window of guesses.

The window has `depth` levels, one from each of the last steps. Its columns are n-grams, which go into the row's pool;
those that start with the row's last token are its candidates. Window and candidates are branches of one tree. Both
window and pool start from the end of the row's own text.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from jaxserve.runner.programs import Call, Program
from jaxserve.runner.speculative.forward import Drafts, Trail
from jaxserve.runner.speculative.nodes import NO_DRAFT, Forest, Nodes
from jaxserve.runner.speculative.proposer import Proposal, Proposer, Setup
from jaxserve.runner.speculative.tree import Tree
from jaxserve.scheduler.plan import Plan
from jaxserve.speculation import MAX_TREE_NODES

_WIDEST = 5  # columns of the window, and as many candidates
_POOL = 256  # n-grams


class Memory(NamedTuple):
    window: Int32[Array, "max_rows depth width"]  # the oldest level first
    pool: Int32[Array, "max_rows pool depth+1"]  # the newest first


def lookahead_tree(depth: int) -> Tree:
    """The window, level by level, and then each candidate."""
    width = min(_WIDEST, MAX_TREE_NODES // (2 * depth))
    window = [(0,) * (column + 1) + (1,) * level for level in range(depth) for column in range(width)]
    return Tree.of(window + [(1 + rank,) + (0,) * more for rank in range(width) for more in range(depth)])


class Lookahead(Proposer):
    whole = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        depth, rows = setup.config.num_speculative_tokens, setup.max_rows
        self.tree, self._vocab_size = lookahead_tree(depth), setup.target.outline.config.vocab_size
        shapes = (rows, depth, (len(self.tree) - 1) // (2 * depth)), (rows, _POOL, depth + 1)
        self._memory = Memory(*(jax.device_put(np.zeros(shape, np.int32)) for shape in shapes))
        self._new = np.zeros(rows, bool)  # its memory is still another request's
        self._recall = Program(_recall, setup.store, donate=("memory",))
        self._learn = Program(_learn, setup.store, donate=("memory",))

    def follow(self, plan: Plan) -> None:
        for admission in plan.admitted:
            self._new[admission.row] = True

    def propose(self, forest: Forest, drafts: Drafts) -> Proposal:
        rows, new = forest.nodes.rows[forest.roots], np.zeros_like(self._new)
        new[: len(rows)], self._new[rows] = self._new[rows], False
        trail = self.forward.trail(self._setup.sampler.last)
        tokens, self._memory = self._recall(None, self._memory, trail, drafts, new)
        return Proposal(tokens)

    def observe(self, drafts: Drafts, logits: Float32[Array, "size vocab"]) -> None:
        self._memory = self._learn(len(logits), self._memory, drafts, logits)

    def calls(self, drafts: Drafts) -> Iterator[Call]:
        yield Call(self._recall, None, (self._memory, self.forward.trail(self._setup.sampler.last), drafts, self._new))
        for size in self._setup.sample_buckets.sizes:
            yield Call(
                self._learn, size, (self._memory, drafts, jax.ShapeDtypeStruct((size, self._vocab_size), jnp.float32))
            )

    def rehearse(self, drafts: Drafts) -> None:
        self._memory = self._recall(
            None, self._memory, self.forward.trail(self._setup.sampler.last), drafts, self._new
        )[1]
        for size in self._setup.sample_buckets.sizes:
            self.observe(drafts, self._setup.sampler.head(size, self.forward.hidden))


def _proposing(nodes: Nodes, count: int) -> tuple[Array, Array]:
    """The places and rows of the first roots."""
    places = nodes.roots[:count]
    return places, nodes.rows.at[places].get(mode="fill", fill_value=len(nodes.rows))


def _recall(_: None, memory: Memory, trail: Trail, drafts: Drafts, new: Bool[Array, " slots"]) -> tuple[Array, Memory]:
    nodes, (size, depth, width) = Nodes(*drafts.nodes), memory.window.shape
    places, rows = _proposing(nodes, size // 2)
    roots, new = nodes.root_positions(drafts.ahead)[places, None], new[: len(rows), None, None]
    text = trail.tokens(rows[:, None], roots - jnp.arange(depth * width)[::-1], roots)
    window = jnp.where(new, text.reshape(-1, depth, width), memory.window[rows])
    positions = roots[:, :, None] - jnp.arange(_POOL)[:, None] - jnp.arange(depth + 1)[::-1]
    grams = jnp.where(positions < 0, NO_DRAFT, trail.tokens(rows[:, None, None], positions, roots[:, :, None]))
    pool = jnp.where(new, grams, memory.pool[rows])
    fits = pool[:, :, 0] == trail.last[rows, None]
    taken = fits[:, None] & (jnp.cumsum(fits, axis=1)[:, None] == jnp.arange(1, width + 1)[:, None])
    candidates = jnp.take_along_axis(pool[:, :, 1:], taken.argmax(axis=2)[:, :, None], axis=1)
    candidates = jnp.where(taken.any(axis=2)[:, :, None], candidates, NO_DRAFT)
    tokens = jnp.concatenate([window.reshape(len(rows), -1), candidates.reshape(len(rows), -1)], axis=1)
    memory = Memory(memory.window.at[rows].set(window, mode="drop"), memory.pool.at[rows].set(pool, mode="drop"))
    return tokens[nodes.slots, nodes.numbers - 1], memory


def _learn(size: int, memory: Memory, drafts: Drafts, logits: Float32[Array, "size vocab"]) -> Memory:
    nodes, (max_rows, depth, width) = Nodes(*drafts.nodes), memory.window.shape
    places, rows = _proposing(nodes, size // 2)
    newest = places[:, None] + 1 + (depth - 1) * width + jnp.arange(width)
    rows = jnp.where(nodes.numbers[newest[:, -1]] == depth * width, rows, max_rows)  # its window had room
    levels = jnp.concatenate([memory.window[rows], logits.argmax(axis=1).astype(jnp.int32)[newest][:, None]], axis=1)
    grams = jnp.concatenate([levels.swapaxes(1, 2), memory.pool[rows]], axis=1)
    same = (grams[:, :, None] == grams[:, None, :width]).all(axis=3)
    repeated = (same & (jnp.arange(width) < jnp.arange(grams.shape[1])[:, None])).any(axis=2)
    pool = jnp.take_along_axis(grams, repeated.argsort(axis=1, stable=True)[:, :_POOL, None], axis=1)
    return Memory(memory.window.at[rows].set(levels[:, 1:], mode="drop"), memory.pool.at[rows].set(pool, mode="drop"))
