"""Drafts from a row's own text: what followed the longest earlier match of its last tokens, the latest of equals."""

from collections.abc import Iterator

import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.runner.programs import Call, Program
from jaxserve.runner.speculative.forward import Drafts, Trail
from jaxserve.runner.speculative.nodes import NO_DRAFT, Forest, Nodes
from jaxserve.runner.speculative.proposer import Proposal, Proposer, Setup
from jaxserve.runner.speculative.tree import chain


class Ngram(Proposer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        config = setup.config
        self.tree = chain(config.num_speculative_tokens)
        self._look_up = Program(_look_up, setup.store, least=config.prompt_lookup_min, most=config.prompt_lookup_max)

    def propose(self, forest: Forest, drafts: Drafts) -> Proposal:
        size = self._setup.row_buckets.fit(len(forest.roots))
        return Proposal(self._look_up(size, self.forward.trail(self._setup.sampler.last), drafts))

    def calls(self, drafts: Drafts) -> Iterator[Call]:
        for size in self._setup.row_buckets.sizes:
            yield Call(self._look_up, size, (self.forward.trail(self._setup.sampler.last), drafts))


def _look_up(size: int, trail: Trail, drafts: Drafts, *, least: int, most: int) -> Array:
    nodes = Nodes(*drafts.nodes)
    roots, places = nodes.root_positions(drafts.ahead), nodes.roots[:size]
    rows, ends = nodes.rows[places], roots[places, None]
    text = trail.history[trail.texts.table[rows]].reshape(size, -1)
    index = jnp.arange(width := text.shape[1])
    suffix = trail.tokens(rows[:, None], ends - jnp.arange(most), ends)
    padded, matching, lengths = (
        jnp.pad(text, ((0, 0), (most, 0)), constant_values=-1),
        index < ends,
        jnp.zeros_like(text),
    )
    for back in range(most):
        matching &= padded[:, most - back : most - back + width] == suffix[:, back, None]
        lengths += matching.astype(jnp.int32)
    length, end = jnp.divmod((lengths * width + index).max(axis=1)[nodes.slots], width)
    # A match near the end runs into the drafts themselves, which then repeat.
    sources = end + 1 + (nodes.depths - 1) % jnp.maximum(roots - end, 1)
    return jnp.where(length >= least, trail.tokens(nodes.rows, sources, roots), NO_DRAFT)
