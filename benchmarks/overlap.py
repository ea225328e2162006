"""What it gives to run half a batch's attention beside the other half's matmuls, for a layer of Llama-3.1-8B's shape.

Attention waits on memory, and a large batch's matmuls on arithmetic. But two halves read the weights twice, and an SM
has too little shared memory to hold blocks of both kernels. Needs a Hopper card.

    python benchmarks/overlap.py 256 512
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxserve.kernels import paged_attention, tiling

HIDDEN, INNER, CONTEXT, LAYERS = 4096, 14336, 1024, 8
OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


def matmuls(x: Array, weights: list[Array]) -> Array:
    out, gate_up, down, qkv = weights
    gate, up = jnp.split(x @ out.T @ gate_up.T, 2, axis=1)
    return ((jax.nn.silu(gate) * up) @ down.T @ qkv.T)[:, :HIDDEN]


def attend(x: Array, cache: list[Array], table: Array) -> Array:
    lengths = jnp.full(len(x), CONTEXT)
    return paged_attention(x.reshape(len(x), 32, 128), *cache, table, lengths, implementation="hopper").reshape(x.shape)


def whole(x: Array, weights: list[Array], cache: list[Array], table: Array) -> Array:
    for _ in range(LAYERS):
        x = matmuls(attend(x, cache, table), weights)
    return x


def halves(x: Array, weights: list[Array], cache: list[Array], table: Array) -> Array:
    (first, second), tables = jnp.split(x, 2), jnp.split(table, 2)
    for turn in range(2 * LAYERS):
        first, second = matmuls(second, weights), attend(first, cache, tables[turn % 2])
    return jnp.concatenate([first, second])


def build(rows: int, step: Callable[..., Array], mode: str, share: float) -> Callable[[], float]:
    """Compiles a step whose attention has `share` of its usual blocks. Gives a function for its us a layer."""
    shapes = (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER), (HIDDEN + 2048, HIDDEN)
    pages = rows * CONTEXT // 16
    types = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.bfloat16),
        [(rows, HIDDEN), list(shapes), [(pages, 16, 8, 128)] * 2],
        is_leaf=lambda node: isinstance(node, tuple),
    )
    table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(rows, -1)
    target = tiling.find_target("hopper", False)
    with mock.patch.object(tiling, "find_target", lambda *_: dataclasses.replace(target, sms=int(target.sms * share))):
        lowered = jax.jit(functools.partial(step)).lower(*types, table)
    compiled = lowered.compile(OPTIONS | {"xla_gpu_command_buffer_scheduling_mode": mode})

    def normal(like: Any) -> Array:
        return jax.random.normal(jax.random.key(0, impl="rbg"), like.shape, like.dtype) * like.shape[-1] ** -0.5

    def measure() -> float:
        operands = *jax.tree.map(normal, types), jnp.asarray(table)
        compiled(*operands).block_until_ready()
        began = time.perf_counter()
        jax.block_until_ready([compiled(*operands) for _ in range(20)])
        return (time.perf_counter() - began) / 20 / LAYERS * 1e6

    return measure


WAYS = {
    "whole batch": (whole, "SERIALIZE", 1),
    "halves, in turn": (halves, "SERIALIZE", 1),
    "halves, side by side": (halves, "CONCURRENT", 1),
    "the same, with a third of attention's blocks": (halves, "CONCURRENT", 1 / 3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=int, nargs="+")
    for rows in parser.parse_args().rows:
        for name, way in WAYS.items():
            print(f"{rows} rows, {name}: {build(rows, *way)():.0f} us a layer", flush=True)


if __name__ == "__main__":
    main()
