"""The peer of served_decode.py: a Llama's decode step as PyTorch engines build it.

cuBLAS matmuls, Inductor-fused glue and FlashInfer attention, replayed as one CUDA graph with no host work, so it
bounds from above what such an engine serves. Needs PyTorch and FlashInfer 0.6.12, which compiles for about a minute
on first use. Prints a line of JSON for each batch size.

    python benchmarks/peer_step.py benchmarks/shapes/8b 1 32
"""

import argparse
import json
from pathlib import Path

import flashinfer
import torch
from torch import Tensor
from torch.nn.functional import linear, silu

PAGE = 16
REPLAYS = 40


def normal(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16) * shape[-1] ** -0.5


def norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).bfloat16() * gain


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()


@torch.compile(dynamic=False)
def project(
    normed: Tensor, qkv: Tensor, k_cache: Tensor, v_cache: Tensor, cos: Tensor, sin: Tensor, slots: Tensor
) -> Tensor:
    _, kv_heads, dim = k_cache.shape
    q, k, v = (
        linear(normed, qkv).view(len(normed), -1, dim).split([len(qkv) // dim - 2 * kv_heads, kv_heads, kv_heads], 1)
    )
    k_cache[slots], v_cache[slots] = rotate(k, cos, sin), v
    return rotate(q, cos, sin)


@torch.compile(dynamic=False)
def finish(x: Tensor, mixed: Tensor, gain: Tensor, out: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    x = x + linear(mixed.flatten(1), out)
    gate, value = linear(norm(x, gain), up).chunk(2, -1)
    x = x + linear(silu(gate) * value, down)
    return x, norm(x, gain)


class Peer:
    """Random weights, and a cache of `pages` pages."""

    def __init__(self, config: dict, pages: int) -> None:
        width, inner, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        dim = config.get("head_dim", width // heads)
        shapes = ((heads + 2 * kv_heads) * dim, width), (width, heads * dim), (2 * inner, width), (width, inner)
        self.pages, self.heads = pages, (heads, kv_heads, dim)
        self.layers = [[normal(*shape) for shape in shapes] for _ in range(layers)]
        self.embed, self.head = (normal(config["vocab_size"], width) for _ in range(2))
        self.gain = torch.ones(width, dtype=torch.bfloat16)
        self.cache = [[normal(pages * PAGE, kv_heads, dim) for _ in "kv"] for _ in range(layers)]
        self.workspace = torch.zeros(512 << 20, dtype=torch.uint8)

    def step(
        self,
        tokens: Tensor,
        attend: flashinfer.BatchPrefillWithPagedKVCacheWrapper,
        cos: Tensor,
        sin: Tensor,
        slots: Tensor,
    ) -> Tensor:
        x = self.embed[tokens]
        normed = norm(x, self.gain)
        for (qkv, *rest), kv in zip(self.layers, self.cache, strict=True):
            q = project(normed, qkv, *kv, cos, sin, slots)
            mixed = attend.run(q, tuple(half.unflatten(0, (-1, PAGE)) for half in kv))
            x, normed = finish(x, mixed, self.gain, *rest)
        return linear(normed, self.head).argmax(-1)

    def step_ms(self, batch: int, context: int) -> float:
        each = context // PAGE
        pages = torch.randperm(self.pages)[: batch * each].int()
        rows = torch.arange(batch + 1, dtype=torch.int32)
        last_lengths = torch.full((batch,), PAGE, dtype=torch.int32)
        # fa2's prefill kernel uses the tensor cores, and is FlashInfer's fastest for decode with grouped heads.
        attend = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self.workspace, "NHD", backend="fa2")
        attend.plan(rows, rows * each, pages, last_lengths, *self.heads, PAGE, q_data_type=torch.bfloat16)
        half = self.heads[2] // 2
        angle = (context - 1) * 500000.0 ** (-torch.arange(half) / half).expand(batch, 1, half)
        args = torch.arange(batch), attend, angle.cos(), angle.sin(), pages[each - 1 :: each].long() * PAGE + PAGE - 1
        self.step(*args)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step(*args)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replays are queued
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / REPLAYS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder whose config.json gives the shape")
    parser.add_argument("batches", type=int, nargs="+")
    parser.add_argument("--context", type=int, default=1024, help="tokens in each sequence")
    args = parser.parse_args()
    if args.context <= 0 or args.context % PAGE:
        parser.error(f"--context must be a multiple of {PAGE}")
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    # The pages are scattered over a cache of a server's size, whatever the batch.
    config = json.loads((args.model / "config.json").read_bytes())
    peer = Peer(config, max(257 * 1024, max(args.batches) * args.context) // PAGE)
    for batch in args.batches:
        print(json.dumps({"batch": batch, "step_ms": peer.step_ms(batch, args.context)}), flush=True)


if __name__ == "__main__":
    main()
