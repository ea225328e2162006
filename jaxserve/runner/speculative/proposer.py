"""What the proposers have in common. Each works on the device, so the host never waits for a draft."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int, Int32

from jaxserve.config import EngineOptions
from jaxserve.models import sampling
from jaxserve.runner.batch import Buckets
from jaxserve.runner.forward import Weights
from jaxserve.runner.programs import Call
from jaxserve.runner.sampler import Guesses, Sampler
from jaxserve.runner.speculative.forward import DraftingForward, Drafts, Pools
from jaxserve.runner.speculative.nodes import NO_DRAFT, Forest, Nodes
from jaxserve.runner.speculative.tree import Tree
from jaxserve.runner.store import ProgramStore
from jaxserve.scheduler.plan import Plan
from jaxserve.speculation import SpeculativeConfig


@dataclass(frozen=True, kw_only=True)
class Setup:
    config: SpeculativeConfig
    options: EngineOptions
    target: Weights
    draft: Weights | None
    sampler: Sampler
    store: ProgramStore | None
    max_rows: int
    max_tokens: int
    sample_buckets: Buckets
    row_buckets: Buckets  # for the rows that get drafts


class Proposal(NamedTuple):
    tokens: Int32[Array, " max_rows"]  # by place; NO_DRAFT where it has no guess
    guesses: Guesses | None = None


class Proposer(abc.ABC):
    tree: Tree
    forward: DraftingForward
    level_cost = 0.0  # the share of a step that proposing one depth takes
    whole = False  # whether it needs all of its tree
    rereads = False  # whether it may go back to any page of a row, so that none can be freed behind a window

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.least_window = min(filter(None, setup.target.outline.config.windows), default=None)

    @abc.abstractmethod
    def propose(self, forest: Forest, drafts: Drafts) -> Proposal:
        """`drafts` has no tokens yet."""

    @abc.abstractmethod
    def calls(self, drafts: Drafts) -> Iterator[Call]: ...

    def rehearse(self, drafts: Drafts) -> None:
        for program, variant, arguments in self.calls(drafts):
            program(variant, *arguments)

    def attach(self, cache: Any, pools: Pools, hidden: Array, drafts: Drafts, **sizes: Any) -> DraftingForward:
        setup = self._setup
        self.forward = DraftingForward(
            setup.target,
            cache,
            setup.store,
            hidden,
            draft=setup.draft,
            run=self.run_model,
            branches=self.tree.branches,
            **sizes,
        )
        self.forward.pools, self.forward.drafts = pools, drafts
        return self.forward

    def idle_guesses(self, drafts: Drafts) -> Guesses | None:
        """Some of the shape that it proposes, if it draws its drafts."""
        return None

    def make_pools(self, num_pages: int) -> Pools:
        return Pools()

    @staticmethod
    def run_model(model: Any, draft: Any, batch: Any, cache: Any) -> tuple[Array, Array | None, Any]:
        """The model's hidden states, the features to keep of each token, and the new cache."""
        states, cache = model(batch, cache)
        return states, None, cache

    def follow(self, plan: Plan) -> None:  # noqa: B027
        """Sees each plan's admissions and new pages, maybe twice."""

    def catch_up(self, rows: Int[np.ndarray, " rows"], starts: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        """Which of these rows it can draft for in this step."""
        return np.ones(len(rows), bool)

    def observe(self, drafts: Drafts, logits: Float32[Array, "size vocab"]) -> None:  # noqa: B027
        """Sees the model's logits at the nodes, if it is `whole`."""

    def _features(self, num_pages: int) -> Array:
        model = self._setup.target.outline
        return jnp.zeros((num_pages, self._setup.options.block_size, model.config.hidden_size), model.dtype)


def best_guesses(logits: Float32[Array, "parents vocab"], tree: Tree) -> Int32[Array, "parents ranks"]:
    values, tokens = sampling.likeliest(logits, min(int(tree.ranks.max()) + 1, logits.shape[1]))
    return jnp.where(jnp.isfinite(values), tokens, NO_DRAFT)


def with_children(proposed: Array, nodes: Nodes, guesses: Array, parents: Array, children: Array) -> Array:
    """Gives each of the `children` the guess of its rank, from the row of `guesses` that `parents` names."""
    return jnp.where(children & (nodes.slots >= 0), guesses[parents, nodes.ranks], proposed)
