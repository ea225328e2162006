"""Lowers a model's step for several Hopper cards, with no GPU, and reports what each would hold and send.

JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=8 python benchmarks/sharded_step.py benchmarks/shapes/70b --shards 8
"""

import argparse
import re
from collections import Counter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxserve.config import EngineOptions
from jaxserve.models import kinds, make_cache
from jaxserve.parallel import mesh as meshes
from jaxserve.parallel.weights import Split
from jaxserve.runner.batch import Layout
from jaxserve.runner.forward import Forward, Weights
from jaxserve.runner.memory import size_of

ROWS, PAGES, PAGE_SIZE = 256, 1024, 16
COLLECTIVES = r"stablehlo\.(all_reduce|all_gather|all_to_all|reduce_scatter|collective_\w+)"


class Lowered(NamedTuple):
    weight_bytes: int  # on each device
    token_bytes: int  # of the cache, on each device
    operations: Counter[str]  # the collectives and kernels that a step runs


def lower(model: str, shards: int, tokens: int, quantization: str | None = None) -> Lowered:
    mesh = meshes.choose(EngineOptions(model=model, tensor_parallel_size=shards), always=True)
    unread = kinds.open_model(model, dtype="bfloat16", quantization=quantization, load_format="dummy")
    with meshes.using(mesh):
        weights = Weights(shard := Split(unread, mesh).outline())
        own = jax.eval_shape(lambda: make_cache(shard, num_pages=PAGES, page_size=PAGE_SIZE, implementation="hopper"))
        cache = meshes.page_shapes(mesh, own)
        hidden: Any = jax.ShapeDtypeStruct((ROWS + tokens, shard.config.hidden_size), shard.dtype)
        forward = Forward(weights, cache, None, hidden, max_rows=ROWS, max_pages=PAGES, slides=False)
    program, variant, arguments = next(forward.calls([Layout(tokens, ROWS)], np.zeros(ROWS, np.int32)))
    text = program.trace(variant, *arguments).lower(lowering_platforms=("cuda",)).as_text()
    return Lowered(size_of(weights.arrays), size_of(cache) // (PAGES * PAGE_SIZE), operations(text))


def operations(text: str) -> Counter[str]:
    """Counts those of a function once for each call of it."""
    bodies = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)(?=func\.func|\Z)", text, re.DOTALL))

    def count(name: str) -> Counter[str]:
        own = Counter(re.findall(COLLECTIVES, bodies[name]) + re.findall(r"custom_call @(mosaic_gpu)", bodies[name]))
        return sum(map(count, re.findall(r"\bcall @([\w.]+)", bodies[name])), own)

    return count("main")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256, help="in the step")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    weight_bytes, token_bytes, counts = lower(args.model, args.shards, args.tokens, args.quantization)
    print(f"On each of {args.shards} devices: {weight_bytes:,} bytes of weights, and {token_bytes:,} a cached token")
    print("A step runs", ", ".join(f"{count} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
