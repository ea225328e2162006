"""All of a decoder's work from one attention to the next, on Hopper.

The work is listed once, in `_work`. For few tokens, a `Chain` makes one launch of it. For many, `Launches` gives the
matmuls to cuBLAS, with one kernel between each two.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxserve.kernels.fused import chain, rowwise
from jaxserve.kernels.fused.launches import Launches
from jaxserve.kernels.fused.rowwise import CUT
from jaxserve.kernels.matrix import Matrix
from jaxserve.kernels.tiling import Target, aligned


class Closing(NamedTuple):
    """A layer's work after attention."""

    mixed: Float[Array, "tokens heads dim"]
    out: Matrix
    gain: Float[Array, " hidden"]
    gate_up: Matrix
    down: Matrix


class Opening(NamedTuple):
    """A layer's work before attention."""

    gain: Float[Array, " hidden"]
    qkv: Matrix
    rotation: tuple[Array, Array]  # float32[tokens, 1, dim] of cosines, and of sines whose first half is negated
    slots: Int32[Array, " tokens"]
    scales: tuple[Any, Any]  # float32[1], of the keys and of the values; or None twice
    caches: tuple[Array, Array]
    head_gains: tuple[Array, Array] | None = None  # [dim] each, if each head of the queries and of the keys is normed


class Result(NamedTuple):
    residual: Float[Array, "tokens hidden"]
    q: Float[Array, "tokens heads dim"] | None  # None with no opening, as the caches are
    caches: tuple[Array, Array] | None
    counters: Int32[Array, "count line"] | None  # for the next launch


@functools.partial(jax.jit, static_argnames=("eps", "target"))
def between_attentions(
    residual: Float[Array, "tokens hidden"],
    closing: Closing | None,
    opening: Opening | None,
    counters: Int32[Array, "count line"] | None,
    *,
    eps: float,
    target: Target,
) -> Result:
    """Closes one layer and opens the next. The matrices must have one type.

    With `counters`, which start as `chain.zeroed_counters()`, it is one launch, for a multiple of 8 tokens. Without,
    the weights must be floats, and FP8 needs a multiple of 16 tokens.
    """
    tokens, dtype, caches = len(residual), residual.dtype, None
    if opening:
        shape = opening.caches[0].shape
        caches = tuple(jax.new_ref(cache.reshape(-1, shape[3] // 2)) for cache in opening.caches)
    run = Launches(target, tokens, dtype) if counters is None else chain.Chain(target, tokens, dtype, counters)
    total, q = _work(run, residual.reshape(-1, CUT), closing, opening, caches, eps)
    total, q, counters = run.finish(total, q)
    if caches is None:
        return Result(total.reshape(residual.shape), None, None, counters)
    k_cache, v_cache = (jax.freeze(cache).reshape(shape) for cache in caches)
    return Result(total.reshape(residual.shape), q.reshape(tokens, -1, shape[3]), (k_cache, v_cache), counters)


def _work(
    run: chain.Chain | Launches, x: Any, closing: Closing | None, opening: Opening | None, caches: Any, eps: float
) -> tuple[Any, Any]:
    """Gives the residual and the queries."""
    hidden, sums = x.size // run.tokens, None

    def normed(matrix: Matrix, gain: Array) -> tuple[Any, rowwise.Input]:
        total, to = None if sums is None else run.buffer(hidden), run.input_of(matrix)
        norm = functools.partial(rowwise.add_and_norm, eps=eps)
        run.each_token(norm, residual=x, sums=sums, total=total, gain=gain.reshape(-1, CUT), to=to)
        return x if total is None else total, to

    if closing:
        sums = run.project(closing.out, run.rounded_for(closing.out, closing.mixed.reshape(-1, CUT)))
        x, to = normed(closing.gate_up, closing.gain)
        sums = run.project(closing.down, run.gated(closing.gate_up, to, closing.down))
    if not opening:
        total = run.buffer(hidden)
        run.each_token(rowwise.add, residual=x, sums=sums, total=total)
        return total, None
    x, to = normed(opening.qkv, opening.gain)
    _, _, kv_heads, dim = opening.caches[0].shape
    # Attention widens FP8 to float16 faster than to bfloat16. Its result is then rounded to FP8 in any case.
    dtype = jnp.float16 if opening.qkv.fp8 and opening.caches[0].dtype.itemsize == 1 else None
    q = run.buffer(opening.qkv.outputs - 2 * kv_heads * dim, dim // 2, dtype)
    run.each_token(
        functools.partial(rowwise.rotate_and_write, eps=eps),
        sums=run.project(opening.qkv, to, dim // 2),
        rotation=tuple(table.reshape(-1, dim // 2) for table in opening.rotation),
        slots=aligned(opening.slots),
        q=q,
        caches=caches,
        scales=opening.scales,
        gains=opening.head_gains and tuple(gain.reshape(2, -1) for gain in opening.head_gains),
    )
    return x, q
