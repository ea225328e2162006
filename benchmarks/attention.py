"""Times jaxserve's attention against FlashInfer's, interleaved, on one GPU. Needs PyTorch and flashinfer-python.

    python benchmarks/attention.py [--implementation hopper ampere] [--case NAME ...]

docs/kernels.md gives the method.
"""

import argparse
import dataclasses
import functools
import gc
import math
import os
import statistics
from collections.abc import Callable
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxserve.kernels import paged_attention, prefix_attention

HEADS, KV_HEADS, DIM, PAGE, LAYERS = 32, 8, 128, 16, 32  # Llama-3.1-8B
CALLS, ROUNDS = 4, 7

type Timer = Callable[[], float]  # takes one sample, in seconds a layer


@dataclasses.dataclass(frozen=True)
class Case:
    sequences: list[tuple[int, int]]  # cached and new tokens
    cache_dtype: str = "bfloat16"
    shared: int = 0  # leading tokens that all sequences have in the same pages

    @property
    def decodes(self) -> bool:
        return all(new == 1 for _, new in self.sequences)

    @property
    def cache_bytes(self) -> int:
        tokens = self.shared + sum(cached + new - self.shared for cached, new in self.sequences)
        return tokens * 2 * KV_HEADS * DIM * jnp.dtype(self.cache_dtype).itemsize

    def rate(self, seconds: float) -> str:
        if self.decodes:
            return f"{self.cache_bytes / seconds / 1e12:.2f} TB/s"
        flops = sum(4 * HEADS * DIM * new * (cached + new / 2) for cached, new in self.sequences)
        return f"{flops / seconds / 1e12:.0f} TFLOP/s"


CASES = {
    "decode-128x1024": Case([(1023, 1)] * 128),
    "decode-32x4096": Case([(4095, 1)] * 32),
    "decode-1x1024": Case([(1023, 1)]),
    "decode-1x32768": Case([(32767, 1)]),
    "prefill-1x8192": Case([(0, 8192)]),
    "prefill-8x1024": Case([(0, 1024)] * 8),
    "prefill-8x512-after-4096": Case([(4096, 512)] * 8),
    "mixed": Case([(1023, 1)] * 128 + [(0, 2048)]),
    "skewed": Case([(32767, 1)] + [(511, 1)] * 63),
    "fp8-decode-128x1024": Case([(1023, 1)] * 128, "float8_e4m3fn"),
    "shared-prefix": Case([(8192 + 127, 1)] * 128, shared=8192),
}


@dataclasses.dataclass(frozen=True)
class Inputs:
    q: jax.Array
    caches: list[tuple[jax.Array, jax.Array]]  # layers take turns, so that none finds its keys in L2
    table: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray


@functools.cache
def noise() -> jax.Array:
    return jax.random.normal(jax.random.key(0, impl="rbg"), (2**19, KV_HEADS, DIM), jnp.bfloat16)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def cut(noise: jax.Array, start: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(noise, start, math.prod(shape) // (KV_HEADS * DIM)).reshape(shape).astype(dtype)


def make_inputs(case: Case) -> Inputs:
    lengths = np.array([cached + new for cached, new in case.sequences], np.int32)
    starts = np.cumsum([0] + [new for _, new in case.sequences], dtype=np.int32)
    common, own = case.shared // PAGE, (lengths - case.shared) // PAGE
    pages = np.random.default_rng(0).permutation(common + own.sum())
    table = np.zeros((len(lengths), lengths.max() // PAGE), np.int32)
    for row, mine in zip(table, np.split(pages[common:], np.cumsum(own)[:-1]), strict=True):
        row[: common + len(mine)] = np.concatenate([pages[:common], mine])
    shape, copies = (len(pages), PAGE, KV_HEADS, DIM), min(LAYERS, -(-(1 << 30) // case.cache_bytes))
    k, v = ([cut(noise(), at + i, shape, case.cache_dtype) for i in range(copies)] for at in (0, 2**18))
    q = cut(noise(), 2**19 - 2**15, (int(starts[-1]), HEADS, DIM), "bfloat16")
    return Inputs(q, list(zip(k, v, strict=True)), table, lengths, starts)


_read = jax.jit(lambda x: x.reshape(-1, 4096).sum(axis=1))


def device_seconds(call: Callable[[], jax.Array | None], calls: int) -> float:
    """Times calls between two CUDA events. They queue behind other work, so the host's time is not counted."""

    def mark(after: jax.Array | None) -> torch.cuda.Event:
        if after is not None:
            torch.from_dlpack(after)  # makes PyTorch's stream wait for the array
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    start = mark([_read(noise()) for _ in range(24)][-1])
    end = mark([call() for _ in range(calls)][-1])
    queued = not start.query()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls if queued else math.nan


def read_rate() -> float:
    big = jnp.concatenate([noise()] * 4)
    _read(big), _read(noise())
    return big.nbytes / median([device_seconds(lambda: _read(big), 8) for _ in range(ROUNDS)])


def median(samples: list[float]) -> float:
    """Leaves out the samples in which the host fell behind."""
    return statistics.median([sample for sample in samples if not math.isnan(sample)] or [math.nan])


def layers(
    case: Case, implementation: str, q: jax.Array, caches: list, table: jax.Array, lengths: jax.Array, starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each layer's result is the next one's queries. Returns the first and the last."""
    options = {"implementation": implementation}
    if case.shared:
        options["shared_prefix"] = jnp.minimum(lengths, case.shared)
    outs = [q]
    for layer in range(LAYERS):
        args = outs[-1], *caches[layer % len(caches)], table, lengths
        outs.append(paged_attention(*args, **options) if case.decodes else prefix_attention(*args, starts, **options))
    return outs[1], outs[-1]


def ours(case: Case, inputs: Inputs, implementation: str) -> tuple[np.ndarray, Timer]:
    """The first layer's result, and a timer."""
    run = jax.jit(functools.partial(layers, case, implementation))
    args = jax.device_put((inputs.q, inputs.caches, inputs.table, inputs.lengths, inputs.starts))
    return np.asarray(run(*args)[0], np.float32), lambda: device_seconds(lambda: run(*args)[1], CALLS) / LAYERS


def flashinfer(case: Case, inputs: Inputs, backend: str) -> tuple[np.ndarray, Timer]:
    """The same arrays and layers as one CUDA graph. Its plan is made beforehand, on the host, and is not timed."""
    import flashinfer

    def tensor(x: jax.Array) -> torch.Tensor:
        return torch.from_dlpack(x.block_until_ready())

    def ints(x: Any) -> torch.Tensor:
        return torch.tensor(np.asarray(x), dtype=torch.int32, device="cuda")

    q, caches, counts = tensor(inputs.q), [tuple(map(tensor, kv)) for kv in inputs.caches], inputs.lengths // PAGE
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
    pages = np.concatenate([row[:count] for row, count in zip(inputs.table, counts, strict=True)])
    wrapper.plan(
        ints(inputs.starts), ints(np.cumsum([0, *counts])), ints(pages), ints([PAGE] * len(counts)),
        HEADS, KV_HEADS, DIM, PAGE, causal=not case.decodes, q_data_type=q.dtype, kv_data_type=caches[0][0].dtype,
    )  # fmt: skip
    first = wrapper.run(q, caches[0]).float().cpu().numpy()
    graph = torch.cuda.CUDAGraph()
    gc.collect()  # freeing an earlier case's programs would break the capture, as could a call by one of JAX's threads
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        for layer in range(LAYERS):
            q = wrapper.run(q, caches[layer % len(caches)])

    def sample(keep: Any = wrapper) -> float:  # the graph uses the wrapper's buffers
        return device_seconds(graph.replay, CALLS) / LAYERS

    return first, sample


def compare(case: Case, implementations: list[str]) -> dict[str, float]:
    inputs = make_inputs(case)
    backends = ["fa2", "fa3"] if "hopper" in implementations and case.cache_dtype == "bfloat16" else ["fa2"]
    entrants = {name: ours(case, inputs, name) for name in implementations}
    entrants |= {name: flashinfer(case, inputs, name) for name in backends}
    expected = entrants["fa2"][0]
    for name, (result, _) in entrants.items():
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        if not error < 0.01:
            raise SystemExit(f"{name} and fa2 disagree: relative error {error}")
    rounds = [{name: sample() for name, (_, sample) in entrants.items()} for _ in range(ROUNDS)]
    return {name: median([times[name] for times in rounds]) for name in entrants}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--implementation", nargs="+", choices=["hopper", "ampere"], default=["hopper"])
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, read rate {read_rate() / 1e12:.2f} TB/s\n")
    print("| Case | Kernel | Ours, us | Rate | fa2, us | fa3, us | Speed-up |\n|---|---|---|---|---|---|---|")
    prefill = []
    for name in args.case:
        times = compare(CASES[name], args.implementation)
        peers = " | ".join(f"{times[peer] * 1e6:.1f}" if peer in times else "" for peer in ("fa2", "fa3"))
        for kernel in args.implementation:
            peer = min(times["fa2"], times.get("fa3", math.inf)) if kernel == "hopper" else times["fa2"]
            seconds, speedup = times[kernel], peer / times[kernel]
            rate = CASES[name].rate(seconds)
            print(f"| {name} | {kernel} | {seconds * 1e6:.1f} | {rate} | {peers} | {speedup:.2f}x |", flush=True)
            if kernel == "hopper" and name.startswith("prefill"):
                prefill.append(speedup)
    if prefill:
        print(f"\nPrefill speed-up, geometric mean: {statistics.geometric_mean(prefill):.2f}x")


if __name__ == "__main__":
    main()
