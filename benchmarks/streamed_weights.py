"""How much of the host link's rate `gpu_weights_percent` reaches, and whether it changes a token.

The link's rate is the best of several rounds of eight copies of 1 GiB from pinned host memory. The weights are random.

    python benchmarks/streamed_weights.py benchmarks/shapes/8b --fractions 0.5 0
"""

import argparse
import gc
import json
import time

import jax
import numpy as np

from jaxserve import SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine.core import Engine
from jaxserve.models import streamed
from jaxserve.request import Request
from jaxserve.runner import batch, memory

ROWS, PROMPT = 8, 2048


def link_rate() -> float:
    """In bytes a second."""
    device, times = jax.local_devices()[0], []
    host, card = (jax.sharding.make_single_device_sharding(device, memory_kind=k) for k in (streamed.HOST, "device"))
    block = jax.block_until_ready(jax.device_put(np.ones(2**30, np.uint8), host))
    for _ in range(4):
        began = time.perf_counter()
        jax.block_until_ready([jax.device_put(block, card) for _ in range(8)])
        times.append(time.perf_counter() - began)
    return 8 * block.nbytes / min(times)


def run(engine: Engine, length: int, outputs: int) -> tuple[float, list[tuple[str, int | None]]]:
    """The median seconds of a step, and the tokens."""
    prompts = np.random.default_rng(0).integers(engine.info.vocab_size, size=(ROWS, length)).tolist()
    params = SamplingParams(max_tokens=outputs, temperature=0, ignore_eos=True)
    engine.submit(Request(request_id=str(i), prompt_token_ids=ids, params=params) for i, ids in enumerate(prompts))
    times, tokens = [time.perf_counter()], []
    while engine.busy:
        tokens += [(event.request_id, event.token_id) for event in engine.step()]
        times.append(time.perf_counter())
    return float(np.median(np.diff(times))), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.5])
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    args = parser.parse_args()
    batch._GPU_TOKENS, batch._GPU_SAMPLES = (ROWS, PROMPT), (ROWS,)  # the sizes that are timed
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": ROWS, "max_model_len": 2 * PROMPT}
    options |= {"kv_cache_tokens": 2 * ROWS * PROMPT, "max_num_batched_tokens": PROMPT} | args.options
    rate, expected = link_rate(), {}
    print(f"{jax.local_devices()[0].device_kind}: the link moves {rate / 1e9:.1f} GB/s")
    for fraction in (1, *args.fractions):
        engine = Engine(EngineOptions(model=args.model, gpu_weights_percent=fraction, **options), None)
        moved = memory.size_of(list(filter(streamed.is_hosted, engine._live_runner().weights[0].arrays)))
        for name, sizes in {"decode": (1, 24), "prompt": (PROMPT, 1)}.items():
            seconds, tokens = run(engine, *sizes)
            same = "the same" if expected.setdefault(name, tokens) == tokens else "OTHER"
            print(
                f"{fraction:g} on the device, {name}: {seconds * 1e3:.1f} ms a step, {moved / seconds / 1e9:.1f} GB/s, "
                f"{moved / seconds / rate:.0%} of the link, {same} tokens, {memory.bytes_in_use() / 1e9:.1f} GB in use",
                flush=True,
            )
        engine.close()
        gc.collect()


if __name__ == "__main__":
    main()
