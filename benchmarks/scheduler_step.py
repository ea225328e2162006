"""Times `schedule` plus `commit` with every row in use and a step in flight. Needs no GPU."""

import argparse
import itertools
import platform
import time

import numpy as np

from jaxserve import SamplingParams, scheduler
from jaxserve.scheduler import transfers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--pages", type=int, default=30_000, help="about what an H100 holds for an 8B model")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--host-blocks", type=int, default=0, help="of 16 pages each, in the host's tier")
    args = parser.parse_args()

    rng, names = np.random.default_rng(0), itertools.count()
    system_prompt = rng.integers(0, 100_000, 256).tolist()

    def request() -> scheduler.Request:
        """About 1,000 tokens in, a quarter of them shared, and 256 out: one row ends and one starts each step."""
        prompt = system_prompt + rng.integers(0, 100_000, rng.integers(256, 1280)).tolist()
        params = SamplingParams(max_tokens=int(rng.integers(128, 384)))
        return scheduler.Request(request_id=str(next(names)), prompt_token_ids=prompt, params=params)

    sizes = {"num_pages": args.pages, "max_num_seqs": args.rows, "num_host_blocks": args.host_blocks}
    limits = scheduler.Limits(**sizes, max_model_len=8192, host_block_pages=16, eos_token_ids=[0])
    state, pending = scheduler.schedule(scheduler.initial_state(limits))
    seconds, rows = [], []
    for _ in range(1000 + args.steps):
        state = scheduler.submit(state, [request() for _ in range(16 - state.num_waiting)])
        tokens = rng.integers(1, 100_000, pending.num_samples)
        start = time.perf_counter()
        state, plan = scheduler.schedule(state)
        if args.host_blocks:  # before and after the launch
            state, _, loads = transfers.moves(state, 0)
            state, *_ = transfers.moves(state, 16)
            for load in loads:
                state, _ = transfers.arrive(state, load.keys)
        state, _ = scheduler.commit(state, pending, tokens)
        seconds.append(time.perf_counter() - start)
        rows.append(plan.num_seqs)
        pending = plan
    ms = np.array(seconds[-args.steps :]) * 1e3
    print(
        f"{np.mean(rows[-args.steps :]):.0f} rows a step, {args.pages} pages, Python {platform.python_version()}: "
        f"median {np.median(ms):.3f} ms, mean {ms.mean():.3f} ms, 99th percentile {np.percentile(ms, 99):.3f} ms"
    )


if __name__ == "__main__":
    main()
