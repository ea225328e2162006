"""Attention in which a query sees all of its sequence's keys: within an encoder, and from a decoder to an encoder."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.errors import InvalidInputError
from jaxserve.kernels import prefix_attention
from jaxserve.models.batch import Batch

_PAGE = 16


def self_attend(
    q: Float[Array, "items length heads dim"],
    k: Float[Array, "items length kv_heads dim"],
    v: Float[Array, "items length kv_heads dim"],
    lengths: Int[Array, " items"],
    *,
    scale: float | None = None,
    bias: Float[Array, "heads distances"] | None = None,
    implementation: str = "auto",
) -> Float[Array, "items length heads dim"]:
    """Every query, padding too, sees its item's first `lengths` keys. An item of length 0 gives zeros."""
    items, length, _, dim = q.shape
    pages, wide = -(-length // _PAGE), max(dim + -dim % 8, 24)  # the nearest head size that the kernels take

    def laid_out(x: Array, rows: int, *leading: int) -> Array:
        return jnp.pad(x, ((0, 0), (0, rows - length), (0, 0), (0, wide - dim))).reshape(*leading, x.shape[2], wide)

    # Empty items at the end count as padding, which the kernels clear faster than they do a sequence with no keys.
    used = jnp.where(lengths > 0, jnp.arange(1, items + 1), 0).max()
    out = prefix_attention(
        laid_out(q, length, -1),
        laid_out(k, pages * _PAGE, -1, _PAGE),
        laid_out(v, pages * _PAGE, -1, _PAGE),
        jnp.arange(items * pages).reshape(items, pages),
        lengths,
        jnp.minimum(jnp.arange(items + 1), used) * length,
        causal=False,
        scale=dim**-0.5 if scale is None else scale,
        bias=bias,
        implementation=implementation,
    )
    return out[..., :dim].reshape(q.shape)


def cross_attend(
    q: Float[Array, "tokens heads dim"], batch: Batch, layer: int, implementation: str, *, scale: float | None = None
) -> Float[Array, "tokens heads dim"]:
    """Each token sees all that the encoder made for its sequence and this layer."""
    if batch.cross is None:
        raise InvalidInputError("this model attends to an encoder's output, and the batch has none")
    layers, page_table, lengths = batch.cross
    return prefix_attention(
        q,
        *layers[layer],
        page_table,
        lengths,
        batch.query_starts,
        causal=False,
        scale=scale,
        deterministic=batch.deterministic,
        implementation=implementation,
    )
