"""The verifier. The samplers choose a token at each node; a draft stands if it is the token chosen at its parent.

Each token is thus the model's own choice after the tokens before it, whatever the drafts were. Where the
distribution that a draft was drawn from is known, `sampling.draw_after` makes that choice agree with it more often.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Int32

from jaxserve.kernels.problem import TREE_SPAN
from jaxserve.runner.forward import Samples
from jaxserve.runner.speculative.nodes import Forest, Nodes, Packed
from jaxserve.scheduler.plan import Verified

UNUSED = -2  # in place of a token: the node was not sampled, or is not on its row's accepted path


class Verdict(NamedTuple):
    """After a round of sampling."""

    chosen: Int32[Array, " max_rows"]  # by place
    outcome: Int32[Array, "2 max_rows"]  # by place: the tokens that stand, and the drafts
    ahead: Int32[Array, " max_rows"]  # by row: how many drafts stand
    samples: Samples  # the next round's


def verify(
    _: None, packed: Packed, proposed: Array, picked: Array, chosen: Array, samples: Samples, last: Array
) -> tuple[Verdict, Array]:
    """`picked` is the plain sampler's in this round. A serial row has one node in it, whose token is in `last`."""
    nodes, size = Nodes(*packed), len(last)
    places, steps, drafts = jnp.arange(size), jnp.arange(TREE_SPAN), nodes.drafts(proposed)
    chosen = jnp.where(samples.rows == size, chosen, jnp.where(nodes.serial > 0, last[nodes.rows], picked))
    matches = (nodes.depths == 0) | ((drafts >= 0) & (drafts == chosen[nodes.parents]))
    ancestors = (nodes.masks[:, None] >> steps & 1 > 0) & (steps <= nodes.numbers[:, None])
    reached = (matches[places[:, None] - steps] | ~ancestors).all(axis=1)

    roots = places - nodes.numbers
    family = jnp.minimum(roots[:, None] + steps, size - 1)
    tips = roots + jnp.where(reached[family] & (roots[family] == roots[:, None]), nodes.depths[family], -1).argmax(1)
    on_path = (places <= tips) & (nodes.masks[tips] >> (tips - places) & 1 > 0)
    tip_rows = jnp.where((places == tips) & (chosen != UNUSED), nodes.rows, size)
    following = Samples(jnp.where((places == tips) & (chosen == UNUSED), nodes.claims, size), samples.positions)
    ahead = jnp.zeros_like(last).at[tip_rows].set(nodes.depths, mode="drop")
    outcome = jnp.stack([jnp.where(on_path, chosen, UNUSED), drafts])
    return Verdict(chosen, outcome, ahead, following), last.at[tip_rows].set(chosen, mode="drop")


def read(forest: Forest, outcome: Int32[np.ndarray, "2 max_rows"]) -> tuple[Int[np.ndarray, " tokens"], Verified]:
    """The places of the tokens that stand, in the order of their rows and depths."""
    tokens, drafts = outcome[:, : forest.count]
    drafted, standing = (
        np.add.reduceat(flags, forest.firsts, dtype=np.int64) for flags in (drafts >= 0, tokens != UNUSED)
    )
    return (tokens != UNUSED).nonzero()[0], Verified(drafted, standing - 1)
