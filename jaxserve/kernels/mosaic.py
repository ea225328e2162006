"""Attention in Mosaic GPU, in two launches.

The first runs the decode body on the sequences with few new tokens, their keys split evenly over the card, and
leaves partial results where a sequence was split. The second runs the sequences with many, if the shapes allow any,
and merges those results.

Deterministic attention is one launch, in which the decode body takes every tile of queries with all its keys.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxserve.kernels import decode, merge, plan, prefill
from jaxserve.kernels.layouts import Ref
from jaxserve.kernels.problem import Problem
from jaxserve.kernels.tile import Operands, Tile, snake
from jaxserve.kernels.tiling import Target, Tiling, aligned, decode_tiling, prefill_tiling


@functools.partial(jax.jit, static_argnames="target")
def attend(problem: Problem, target: Target) -> Float[Array, "tokens heads dim"]:
    (tokens, heads, dim), fp8 = problem.q.shape, problem.k_cache.dtype != problem.q.dtype
    # A cache is too large to copy, and one layer's slice of a stack of them is aligned if its size is.
    whole = {"k_cache", "v_cache"} if problem.k_cache.size * problem.k_cache.dtype.itemsize % 256 == 0 else set()
    passed = set(Operands._fields) - {"items"} - whole
    problem = dataclasses.replace(problem, **{name: aligned(getattr(problem, name)) for name in sorted(passed)})
    narrow = decode_tiling(target, dim, fp8)
    if problem.deterministic:
        return _unsplit(problem, target, narrow)
    items, parts = plan.decode_plan(problem, narrow)
    whole_rows, *partial = _decode(problem, target, narrow, items)
    out, partials = jax.new_ref(whole_rows), (parts, *partial)
    join = functools.partial(merge.body, target.ops, tile=narrow.rows // problem.group)
    if problem.query_starts is not None and tokens > narrow.rows // problem.group:
        wide = prefill_tiling(target, dim, fp8)
        _prefill(problem, target, wide, plan.prefill_plan(problem, wide, narrow), partials, join, out)
        return jax.freeze(out)
    blocks = min(len(parts) * merge.tasks(heads, dim), 4 * target.sms)

    def body(parts: Ref, partial: Ref, lse: Ref) -> None:
        join(parts, partial, lse, out, worker=lax.axis_index("block"), workers=blocks)

    target.kernel(body, "attention_merge", blocks)(*partials)
    return jax.freeze(out)


def _operands(problem: Problem, items: Array) -> Operands:
    k, v = (cache.reshape(-1, *cache.shape[2:]) for cache in (problem.k_cache, problem.v_cache))
    k_scale, v_scale = (None if scale is None else scale.reshape(1) for scale in (problem.k_scale, problem.v_scale))
    return Operands(
        problem.q, k, v, problem.page_table, items, problem.alibi_slopes, k_scale, v_scale, problem.hidden, problem.bias
    )


def _tile(problem: Problem, target: Target, refs: Operands, rows: int, keys: int) -> Tile:
    return Tile(
        ops=target.ops,
        refs=refs,
        page_size=problem.k_cache.shape[1],
        scale=problem.scale,
        windowed=problem.window is not None,
        causal=problem.causal,
        sinks=problem.sinks,
        gap_start=plan.gap_start(problem, keys),
        deterministic=problem.deterministic,
        rows=rows,
        keys=keys,
    )


def _decode(problem: Problem, target: Target, tiling: Tiling, items: Array) -> tuple[Array, Array, Array]:
    (_, heads, dim), kv_heads, rows = problem.q.shape, problem.k_cache.shape[2], plan.part_rows(problem, tiling)
    types = problem.q.dtype, problem.k_cache.dtype

    def body(refs: Operands, out: Ref, partial: Ref, lse: Ref, smem: list[Ref]) -> None:
        tile = _tile(problem, target, refs, tiling.rows, tiling.keys)
        decode.body(target, tile, lambda _, item, head: item.following * kv_heads + head, out, (partial, lse), smem)

    return target.kernel(
        body,
        "attention_decode",
        plan.decode_workers(problem, tiling) * kv_heads,
        out_type=(
            jax.ShapeDtypeStruct(problem.q.shape, problem.q.dtype),
            jax.ShapeDtypeStruct((rows, heads, dim), problem.q.dtype),
            jax.ShapeDtypeStruct((rows, heads), jnp.float32),
        ),
        scratch_types=[
            decode.scratch(tiling, dim, *types, deals=target.hopper and types[0] != types[1] and dim <= 128)
        ],
    )(_operands(problem, items))


def _unsplit(problem: Problem, target: Target, tiling: Tiling) -> Array:
    out = jax.new_ref(jnp.zeros_like(problem.q))

    def body(refs: Operands, smem: list[Ref]) -> None:
        tile = _tile(problem, target, refs, tiling.rows, tiling.keys)
        decode.body(target, tile, lambda cursor, *_: snake(cursor, tiling.blocks), out, None, smem)

    smem = decode.scratch(tiling, problem.q.shape[2], problem.q.dtype, problem.k_cache.dtype)
    kernel = target.kernel(body, "attention_unsplit", tiling.blocks, scratch_types=[smem])
    kernel(_operands(problem, plan.prefill_plan(problem, tiling, tiling)))
    return jax.freeze(out)


def _prefill(
    problem: Problem, target: Target, tiling: Tiling, items: Array, partials: tuple, join: Any, out: Ref
) -> None:
    types = problem.q.shape[2], problem.q.dtype, problem.k_cache.dtype
    workers = tiling.rows // 64

    def on_hopper(refs: Operands, partials: tuple, smem: prefill.Scratch) -> None:
        block = lax.axis_index("block")

        def then(warpgroup: Array) -> None:
            join(*partials, out, worker=warpgroup * tiling.blocks + block, workers=workers * tiling.blocks)

        prefill.body(target, _tile(problem, target, refs, 64, tiling.keys), tiling, out, smem, then)

    def on_ampere(refs: Operands, partials: tuple, smem: list[Ref]) -> None:
        tile = _tile(problem, target, refs, tiling.rows, tiling.keys)
        decode.body(target, tile, lambda cursor, *_: snake(cursor, tiling.blocks), out, None, smem)
        join(*partials, out, worker=lax.axis_index("block"), workers=tiling.blocks)

    launch = functools.partial(target.kernel, name="attention_prefill", blocks=tiling.blocks)
    if target.hopper:
        smem = prefill.scratch(target, tiling, *types)
        kernel = launch(
            on_hopper, scratch_types=[smem], num_threads=prefill.warpgroups(target, tiling), thread_name="warpgroup"
        )
    else:
        kernel = launch(on_ampere, scratch_types=[decode.scratch(tiling, *types)])
    kernel(_operands(problem, items), partials)
