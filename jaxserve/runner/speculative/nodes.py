"""A step with drafts samples at each row's last token, its root, and at each draft. These nodes lie end to end."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from jaxserve.params import SamplingParams
from jaxserve.runner.batch import Layout
from jaxserve.runner.sharing import Sharing
from jaxserve.runner.speculative.tree import Tree, chain
from jaxserve.scheduler.plan import IN_FLIGHT, Plan
from jaxserve.speculation import MAX_DRAFTS

type Packed = Int32[Any, "columns max_rows"]

NO_DRAFT = -1
_GIVEN = chain(MAX_DRAFTS)


class Nodes(NamedTuple):
    """A value for each node: NumPy's on the host, JAX's on the device. A node's index is its place."""

    rows: Any  # max_rows for padding
    numbers: Any  # in its tree, so its root is this many places before it
    parents: Any  # a place; a root is its own
    depths: Any
    ranks: Any
    masks: Any
    given: Any  # the token, if the draft came with the request
    starts: Any  # its root's position, but for the drafts that the step before accepts
    in_flight: Any  # 1 if there is such a step
    slots: Any  # its row's index in `roots`, or -1
    roots: Any  # not by node: the places of the roots that get drafts from the proposer, padded with max_rows
    claims: Any  # its row, as the samplers are to see it
    serial: Any  # 1 if its row's sampler has state, and so must see the nodes one after another

    @classmethod
    def idle(cls, max_rows: int) -> Packed:
        packed = np.zeros((len(cls._fields), max_rows), np.int32)
        nodes = cls(*packed)
        nodes.rows[:] = nodes.roots[:] = nodes.claims[:] = max_rows
        nodes.masks[:] = nodes.given[:] = nodes.slots[:] = -1
        nodes.parents[:] = np.arange(max_rows)
        return packed

    def root_positions(self, ahead: Int32[Array, " max_rows"]) -> Int32[Array, " max_rows"]:
        return self.starts + self.in_flight * ahead[self.rows]

    def drafts(self, proposed: Int32[Array, " max_rows"]) -> Int32[Array, " max_rows"]:
        return jnp.where(self.depths == 0, NO_DRAFT, jnp.where(self.slots < 0, self.given, proposed))


class Forest:
    """The nodes of one plan, on the host."""

    def __init__(self, plan: Plan, tree: Tree | None, given: Mapping[int, SamplingParams], max_rows: int) -> None:
        """`given` has the requests that bring drafts, by row. Any other drafts are `tree`'s."""
        assert plan.lookahead is not None
        self._plan, self._max_rows, self._drafts = plan, max_rows, plan.lookahead.drafts
        self.packed, sampled = Nodes.idle(max_rows), plan.samples
        rows, self.sizes = plan.rows[sampled], self._drafts[sampled] + 1
        self.firsts = np.cumsum(self.sizes) - self.sizes  # each sample's root
        self.owners = np.repeat(np.arange(len(rows)), self.sizes)  # each node's sample
        self.count = len(self.owners)
        nodes = self.nodes = Nodes(*self.packed[:, : self.count])
        places, ends = np.arange(self.count), np.cumsum(plan.counts)[sampled]
        nodes.rows[:], nodes.numbers[:] = rows[self.owners], places - self.firsts[self.owners]
        nodes.starts[:] = (plan.starts + plan.counts - 1)[sampled][self.owners]
        nodes.in_flight[:] = (plan.tokens[ends - 1] == IN_FLIGHT)[self.owners]
        proposed = self.sizes > 1
        for sample in np.isin(rows, list(given)).nonzero()[0].tolist() if given else ():
            first, size, proposed[sample] = self.firsts[sample], self.sizes[sample], False
            nodes.given[first + 1 : first + size] = (given[rows[sample]].draft_token_ids or ())[: size - 1]
        for shape, where in ((_GIVEN, ~proposed[self.owners]), (tree, proposed[self.owners])):
            if shape is not None and len(numbers := nodes.numbers[where]):
                nodes.parents[where] = places[where] - numbers + shape.parents[numbers]
                nodes.depths[where], nodes.ranks[where] = shape.depths[numbers], shape.ranks[numbers]
                nodes.masks[where] = shape.masks[numbers]
        nodes.slots[:] = np.where(proposed, np.cumsum(proposed) - 1, -1)[self.owners]
        # Of the rows that get drafts from the proposer:
        self.roots, self.proposed_sizes = self.firsts[proposed], self.sizes[proposed]
        self.slack = plan.lookahead.slack[sampled][proposed]
        nodes.roots[: len(self.roots)] = self.roots

    @property
    def num_tokens(self) -> int:
        return self._plan.num_tokens + self.count - len(self.sizes)

    def pack_step(self, layout: Layout, sharing: Sharing) -> Int32[np.ndarray, " packed"]:
        """The token -1 - max_rows - p stands for the proposer's draft at place p."""
        plan, nodes, drafts = self._plan, self.nodes, self._drafts
        ends, tokens = np.cumsum(plan.counts), plan.tokens.copy()
        in_flight = tokens[ends - 1] == IN_FLIGHT
        tokens[ends[in_flight] - 1] = -1 - plan.rows[in_flight]
        codes = np.where(nodes.slots < 0, nodes.given, -1 - self._max_rows - np.arange(self.count))
        tokens = np.insert(tokens, np.repeat(ends, drafts), codes[nodes.numbers > 0])
        packed = layout.pack(replace(plan, counts=plan.counts + drafts, tokens=tokens), sharing)
        fields = layout.unpack(packed)
        fields.sample_indices[: self.count] = (fields.sample_indices[: len(self.sizes)] - self.sizes + 1)[self.owners]
        fields.sample_indices[: self.count] += nodes.numbers
        fields.sample_rows[: self.count] = nodes.rows
        fields.sample_positions[: self.count] = nodes.starts + nodes.depths + 1
        return packed

    def order(self, sample_rows: Int32[np.ndarray, " nodes"], serial: Bool[np.ndarray, " nodes"]) -> None:
        """Takes the nodes that must wait for their parents' results out of the step's first round of sampling."""
        self.nodes.claims[:], self.nodes.serial[:] = sample_rows, serial
        sample_rows[serial & (self.nodes.depths > 0)] = self._max_rows

    def rounds(self) -> Iterator[Bool[np.ndarray, " nodes"]]:
        """The nodes that each round of sampling may reach."""
        numbers = self.nodes.depths * self.nodes.serial
        return (numbers == number for number in range(numbers.max() + 1))
