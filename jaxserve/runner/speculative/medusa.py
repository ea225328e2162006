"""Drafts from Medusa's heads: the nodes of each depth take one head's best guesses."""

from collections.abc import Iterator
from typing import Any

from jaxtyping import Array

from jaxserve.runner.memory import size_of
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.speculative.forward import Drafts, Pools, Trail
from jaxserve.runner.speculative.nodes import Forest, Nodes
from jaxserve.runner.speculative.proposer import Proposal, Proposer, Setup, best_guesses, with_children
from jaxserve.runner.speculative.tree import Tree, likeliest_first


class MedusaHeads(Proposer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert setup.draft is not None
        self.tree = likeliest_first(setup.config.speculative_token_tree, setup.config.num_speculative_tokens)
        model, self._arrays = setup.target.outline, (setup.target.arrays, setup.draft.arrays)
        self.level_cost = size_of(model.embedding) / size_of(setup.target.arrays)  # as large as a head's projection
        self._guess = Program(_ask_head, setup.store, merges=(setup.target.merge, setup.draft.merge), tree=self.tree)

    def make_pools(self, num_pages: int) -> Pools:
        return Pools(self._features(num_pages))

    @staticmethod
    def run_model(model: Any, draft: Any, batch: Any, cache: Any) -> tuple[Array, Array | None, Any]:
        states, cache = model(batch, cache)
        return states, states, cache

    def propose(self, forest: Forest, drafts: Drafts) -> Proposal:
        size, trail = self._setup.row_buckets.fit(len(forest.roots)), self.forward.trail(self._setup.sampler.last)
        for head in range(int(self.tree.depths[: forest.proposed_sizes.max()].max())):
            drafts = drafts._replace(proposed=self._guess((size, head), self._arrays, trail, drafts))
        return Proposal(drafts.proposed)

    def calls(self, drafts: Drafts) -> Iterator[Call]:
        arguments = self._arrays, self.forward.trail(self._setup.sampler.last), drafts
        for size in self._setup.row_buckets.sizes:
            yield from (Call(self._guess, (size, head), arguments) for head in range(self.tree.depth))


def _ask_head(variant: tuple[int, int], arrays: Any, trail: Trail, drafts: Drafts, *, merges: Any, tree: Tree) -> Array:
    (size, head), nodes = variant, Nodes(*drafts.nodes)
    model, medusa = (merge(its) for merge, its in zip(merges, arrays, strict=True))
    places = nodes.roots[:size]
    hidden = trail.at(trail.features, nodes.rows[places], nodes.root_positions(drafts.ahead)[places] - 1)
    guesses = best_guesses(medusa.heads[head].logits(hidden, model), tree)
    return with_children(drafts.proposed, nodes, guesses, nodes.slots, nodes.depths == head + 1)
