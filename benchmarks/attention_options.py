"""Times attention with `causal=False`, `bias` and `sinks` on one GPU. Needs PyTorch.

    python benchmarks/attention_options.py [--implementation hopper ampere]

The method is that of attention.py, but all layers read one cache. In the decode cases it is larger than L2.
"""

import argparse
import dataclasses
from typing import Any

import attention as plain  # first: it keeps JAX from claiming the card
import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.kernels import prefix_attention


@dataclasses.dataclass(frozen=True)
class Case:
    seqs: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    options: dict[str, Any]


UNMASKED, T5 = {"causal": False}, {"bias": np.ones((16, 257), np.float32)}
CASES = {
    "Whisper encoder, 4 x 1,500": Case(4, 1500, 1500, 20, 20, 64, UNMASKED),
    "Whisper cross-attention, 64 x 1,500": Case(64, 1, 1500, 20, 20, 64, UNMASKED),
    "SigLIP, 8 x 1,024, head size 72": Case(8, 1024, 1024, 16, 16, 72, UNMASKED),
    "the same with head size 128": Case(8, 1024, 1024, 16, 16, 128, UNMASKED),
    "T5 encoder, 16 x 512": Case(16, 512, 512, 16, 16, 64, UNMASKED | T5),
    "the same with no bias": Case(16, 512, 512, 16, 16, 64, UNMASKED),
    "decode 8 x 32,768, window 4,096": Case(8, 1, 32768, 32, 8, 128, {"window": 4096}),
    "the same with 4 sinks": Case(8, 1, 32768, 32, 8, 128, {"window": 4096, "sinks": 4}),
}


def timer(case: Case, implementation: str) -> plain.Timer:
    width = -(-case.keys // plain.PAGE)
    pages = np.random.default_rng(0).permutation(case.seqs * width).reshape(case.seqs, width)
    lengths, starts = np.full(case.seqs, case.keys), np.arange(case.seqs + 1) * case.queries

    def draw(start: int, *shape: int) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(plain.noise().ravel(), start, int(np.prod(shape))).reshape(shape)

    @jax.jit
    def run(q: jax.Array, *operands: jax.Array) -> jax.Array:
        for _ in range(plain.LAYERS):
            q = prefix_attention(q, *operands, implementation=implementation, **case.options)
        return q

    k, v = (draw(start, pages.size, plain.PAGE, case.kv_heads, case.dim) for start in (1, 2))
    args = draw(0, starts[-1], case.heads, case.dim), k, v, *map(jnp.asarray, (pages, lengths, starts))
    run(*args).block_until_ready()
    return lambda: plain.device_seconds(lambda: run(*args), plain.CALLS) / plain.LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--implementation", nargs="+", choices=["hopper", "ampere"], default=["hopper"])
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n\n| Case | Kernel | us | Rate |\n|---|---|---|---|")
    for name, case in CASES.items():
        keys = case.seqs * min(case.keys, case.options.get("window", case.keys) + case.options.get("sinks", 0))
        work, unit = (case.kv_heads, "TB/s") if case.queries == 1 else (case.heads * case.queries, "TFLOP/s")
        for kernel in args.implementation:
            sample = timer(case, kernel)
            seconds = plain.median([sample() for _ in range(plain.ROUNDS)])
            rate = 4 * keys * case.dim * work / seconds / 1e12
            print(f"| {name} | {kernel} | {seconds * 1e6:.1f} | {rate:.3g} {unit} |", flush=True)


if __name__ == "__main__":
    main()
