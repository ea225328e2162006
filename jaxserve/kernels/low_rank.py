"""Many adapters of a projection as one pair of matrices, and their product in plain XLA.

Each slot has a run of the rows of `a`, and the same run of the columns of `b`. A token is multiplied by all of `a`,
keeps its own slot's run, and is multiplied by all of `b`. So tokens need no sorting, and no weight is read twice.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32


@jax.tree_util.register_static
class Run(int):
    """How many rows of `a` each slot has."""


class LowRank(NamedTuple):
    """Arrays outside a kernel, and references inside."""

    a: Any  # [width, inputs]; the width is a multiple of 64
    b: Any  # [outputs, width], times the adapters' scales. It must be finite
    slots: Any  # int32[tokens]; -1 for a token with no adapter
    used: Any  # int32[1]: no token has this slot or a later one, so a kernel need not read them
    run: Run


def multiply(x: Float[Array, "tokens inputs"], low_rank: LowRank) -> Float32[Array, "tokens outputs"]:
    """What each token's adapter adds to the projection."""
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    narrow = jnp.matmul(x, low_rank.a.T, precision=precision)
    own = jnp.arange(len(low_rank.a)) // int(low_rank.run) == low_rank.slots[:, None]
    return jnp.matmul(jnp.where(own, narrow, 0), low_rank.b.T, precision=precision, preferred_element_type=jnp.float32)


def multiply_apart(x: Float[Array, "tokens inputs"], low_rank: LowRank) -> Float32[Array, "tokens outputs"]:
    """The same with a product for each slot, so that no sum's order depends on which slot an adapter has."""
    precision, run = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None, int(low_rank.run)
    count = len(low_rank.a) // run
    a = low_rank.a[: count * run].reshape(count, run, -1)
    b = low_rank.b[:, : count * run].reshape(-1, count, run).swapaxes(0, 1)

    def add(total: Array, its: tuple[Array, Array, Array]) -> tuple[Array, None]:
        slot, a, b = its
        narrow = jnp.matmul(x, a.T, precision=precision)
        wide = jnp.matmul(narrow, b.T, precision=precision, preferred_element_type=jnp.float32)
        return jnp.where(low_rank.slots[:, None] == slot, wide, total), None

    return lax.scan(add, jnp.zeros((len(x), len(low_rank.b)), jnp.float32), (jnp.arange(count), a, b))[0]
