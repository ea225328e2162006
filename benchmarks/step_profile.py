"""Where a decode step's time goes: on the host, and in each of the device's kernels.

It steps the engine in this process, with random weights, while all rows decode. Each number of rows is timed greedy,
then with top-k and top-p, and is then profiled.

    python benchmarks/step_profile.py benchmarks/shapes/8b --rows 1 32 256
    python benchmarks/step_profile.py benchmarks/shapes/8b --rows 1 --options '{"quantization": "int4"}'
"""

import argparse
import collections
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jaxserve.config import EngineOptions
from jaxserve.engine.core import Engine
from jaxserve.request import Request, SamplingParams
from jaxserve.runner.step import Launched

DRAWN = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
PROFILED_STEPS = 12


def start_rows(engine: Engine, rows: int, context: int, **sampling: float) -> list[str]:
    """Returns once they all decode. The same prompts come each time, so all but the first find them cached."""
    prompts = np.random.default_rng(rows).integers(engine.info.vocab_size, size=(rows, context)).tolist()
    params = SamplingParams(max_tokens=None, ignore_eos=True, **sampling)
    engine.submit(Request(request_id=str(i), prompt_token_ids=ids, params=params) for i, ids in enumerate(prompts))
    while len(engine.step()) < rows:
        pass
    return [str(i) for i in range(rows)]


def time_steps(engine: Engine, steps: int) -> tuple[float, float]:
    """The ms of a step, and those of them in which the host does not wait for the device's result."""
    wait, waited = Launched.wait, []

    def timed_wait(launched: Launched) -> object:
        began = time.perf_counter()
        jax.block_until_ready(launched.tokens)
        waited.append(time.perf_counter() - began)
        return wait(launched)

    with mock.patch.object(Launched, "wait", timed_wait):
        for _ in range(3):
            engine.step()
        began, waited = time.perf_counter(), []
        for _ in range(steps):
            engine.step()
        total = time.perf_counter() - began
    return total / steps * 1e3, (total - sum(waited)) / steps * 1e3


def print_profile(engine: Engine) -> None:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(PROFILED_STEPS + 4):
                engine.step()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    streams = [line for plane in data.planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    kernels = sorted((e.start_ns, e.duration_ns, e.name) for s in streams for e in s.events if "Memcpy" not in e.name)
    if not kernels:
        return
    # Whole steps from the middle of the recording, cut at a kernel that each has once: the first of a step.
    counts = collections.Counter(name for *_, name in kernels)
    marker = next(name for *_, name in kernels if PROFILED_STEPS + 2 < counts[name] <= PROFILED_STEPS + 5)
    cuts = [i for i, (*_, name) in enumerate(kernels) if name == marker][-PROFILED_STEPS - 2 : -1]
    span, kernels = kernels[cuts[-1]][0] - kernels[cuts[0]][0], kernels[cuts[0] : cuts[-1]]
    spent = collections.defaultdict(list)
    for _, duration, name in kernels:
        spent[name.removesuffix("_mosaic_gpu_kernel")[:48]].append(duration / 1e3)
    busy, steps = sum(duration for _, duration, _ in kernels), PROFILED_STEPS
    print(f"  profiled: {span / steps / 1e6:.3f} ms a step, {len(kernels) // steps} kernels, busy {busy / span:.1%}")
    for name, times in sorted(spent.items(), key=lambda item: -sum(item[1]))[:10]:
        print(f"  {sum(times) / steps:8.1f} us = {len(times) // steps:3} x {np.mean(times):6.1f}  {name}")


def measure(engine: Engine, rows: int, context: int, steps: int) -> None:
    for name, sampling in ("top-k and top-p", DRAWN), ("greedy", {"temperature": 0}):
        # A first pass fills the prefix cache, so that all rows start together in those that are timed.
        if sampling is DRAWN:
            engine.abort(start_rows(engine, rows, context - steps // 2, **sampling))
            while engine.busy:
                engine.step()
        ids = start_rows(engine, rows, context - steps // 2, **sampling)
        print(
            "{} rows, {}: {:.3f} ms a step, host {:.3f} ms".format(rows, name, *time_steps(engine, steps)), flush=True
        )
        if sampling is not DRAWN:
            print_profile(engine)
        engine.abort(ids)
        while engine.busy:
            engine.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--context", type=int, default=1024, help="mean tokens of a row while timed")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    args = parser.parse_args()
    options = EngineOptions(model=args.model, load_format="dummy", skip_tokenizer_init=True, **args.options)
    engine = Engine(options, None, warm=True)
    if max(args.rows) > engine.info.max_num_seqs:
        parser.error(f"--rows needs a max_num_seqs of {max(args.rows)} among --options")
    for rows in args.rows:
        measure(engine, rows, args.context, args.steps)


if __name__ == "__main__":
    main()
