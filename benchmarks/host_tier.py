"""The time to the first token of a prompt that is computed, found on the device, or found in the host's tier.

Each round takes a new prompt, and pushes it off the device with others. The weights are random. Exits with 1 if a
prompt that came from the host gives other tokens or logprobs than it did from the device.

    python benchmarks/host_tier.py benchmarks/shapes/8b
"""

import argparse
import itertools
import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from jaxserve import SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine.core import Engine
from jaxserve.request import Request
from jaxserve.runner import batch, memory

OUTPUT, ROWS = 8, 8
_names = map(str, itertools.count())


class Run(NamedTuple):
    first_ms: float
    cached: int
    tokens: list[int | None]
    logprobs: list[Any]
    longest_step_ms: float  # before the first token
    host_ms: Counter[str]


class Bench:
    def __init__(self, engine: Engine, length: int) -> None:
        self.engine, self.length, self.random, self.spent = engine, length, np.random.default_rng(0), Counter[str]()
        mover: Any = engine.mover
        mover.land = self._timed("landing in all", mover.land)
        self.paging: Any = engine._live_runner().paging
        for name in ("read", "stage", "write"):
            setattr(self.paging, name, self._timed(name, getattr(self.paging, name)))

    def prompt(self) -> list[int]:
        return self.random.integers(self.engine.info.vocab_size, size=self.length).tolist()

    def submit(self, prompt: list[int], outputs: int) -> str:
        params, name = SamplingParams(max_tokens=outputs, temperature=0, ignore_eos=True, logprobs=0), next(_names)
        self.engine.submit([Request(request_id=name, prompt_token_ids=prompt, params=params)])
        return name

    def run(self, prompt: list[int]) -> Run:
        self.spent.clear()
        times, events = [time.perf_counter()], []
        name = self.submit(prompt, OUTPUT)
        while not events:
            events += [event for event in self.engine.step() if event.request_id == name]
            times.append(time.perf_counter())
        spent = self.spent.copy()
        while not events[-1].finish_reason:
            events += [event for event in self.engine.step() if event.request_id == name]
        output = [event.token_id for event in events], [event.logprobs for event in events]
        steps = np.diff(times) * 1e3
        return Run(steps.sum(), events[0].num_cached_tokens, *output, steps.max(), spent)

    def plain_ms(self) -> float:
        """The quickest of computing prompts with no copy beside them. The cache must be empty, so none evicts."""
        with mock.patch.object(self.engine.mover, "store_ahead", lambda _: None):
            return min(self.run(self.prompt()).first_ms for _ in range(self.engine.info.kv_cache_tokens // self.length))

    def round(self) -> dict[str, Run]:
        prompt = self.prompt()
        runs = {"computed": self.run(prompt), "on the device": self.run(prompt)}
        for _ in range(self.engine.info.kv_cache_tokens // self.length + 1):
            runs["computed, evicting"] = self.run(self.prompt())
        return runs | {"on the host": self.run(prompt)}

    def rates(self) -> None:
        """Each part of a transfer alone, for as many blocks as may be in transit."""
        paging, pages = self.paging, np.arange(self.paging.block_pages)
        size, blocks = len(pages) * memory.size_of(paging.forward.travelling) / self.engine.stats().total_pages, []
        parts: dict[str, Callable[[Any], Any]] = {
            "gather and copy out": lambda _: paging.read(pages),
            "copy in": paging.stage,
            "scatter, one at a time": lambda block: paging.write([block], pages),  # what is there already
        }
        for attempt in range(2):  # the first pins memory
            blocks = [None] * paging.most_staged
            for name, part in parts.items():
                began = time.perf_counter()
                blocks = [part(block) for block in blocks]
                launched = time.perf_counter()
                jax.block_until_ready((blocks, paging.forward.travelling))
                each, host = ((end - began) * 1e3 / len(blocks) for end in (time.perf_counter(), launched))
                if attempt:
                    print(f"{name}: {each:.2f} ms a block ({size / each / 1e6:.1f} GB/s), {host:.2f} to launch")

    def _timed(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **options: Any) -> Any:
            began = time.perf_counter()
            result = call(*args, **options)
            self.spent[name] += (time.perf_counter() - began) * 1e3  # type: ignore[assignment]
            return result

        return timed


def report(title: str, rounds: list[dict[str, Run]]) -> None:
    print(f"\n{title}\n| Prompt | First token, ms | Range | Cached | Longest step, ms | Launching copies, ms |")
    print("|" + "---|" * 6)
    firsts = {name: [runs[name].first_ms for runs in rounds] for name in rounds[0]}
    for name, times in firsts.items():
        run = rounds[np.argsort(times)[len(times) // 2]][name]
        spent = ", ".join(f"{part} {ms:.1f}" for part, ms in run.host_ms.items())
        cells = f"{run.first_ms:.1f}", f"{min(times):.1f} to {max(times):.1f}", run.cached, f"{run.longest_step_ms:.1f}"
        print("|", " | ".join(map(str, (name, *cells, spent))), "|")
    print(f"From the host it is {np.median(firsts['computed']) / np.median(firsts['on the host']):.1f} times sooner")
    for name in ("on the device", "computed"):
        pairs = [(runs["on the host"], runs[name]) for runs in rounds]
        tokens, scores = (sum(ours[at] == theirs[at] for ours, theirs in pairs) for at in (2, 3))
        print(f"Of {len(rounds)} from the host, {tokens} had the tokens and {scores} the very logprobs of '{name}'")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--prompt", type=int, default=8192, help="tokens")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_num_seqs": ROWS,
        "max_model_len": 2 * args.prompt,
    }
    options |= {"kv_cache_tokens": 7 * args.prompt // 2, "kv_cache_host_memory_bytes": 7 * 2**30}
    options |= {"max_num_batched_tokens": args.prompt // 4} | args.options
    batch._GPU_TOKENS, batch._GPU_SAMPLES = (32, options["max_num_batched_tokens"]), (ROWS,)  # the sizes that are timed
    began, engine = time.perf_counter(), Engine(EngineOptions(model=args.model, **options), None)
    bench = Bench(engine, args.prompt)
    print(f"{engine.info.device}, JAX {jax.__version__}: started in {time.perf_counter() - began:.0f} s")
    plain = bench.plain_ms()
    bench.round()  # compiles the rest
    alone = [bench.round() for _ in range(args.rounds)]
    report("Alone", alone)
    sooner = plain / np.median([runs["on the host"].first_ms for runs in alone])
    print(f"Computed with no copies at all it takes {plain:.1f} ms, and from the host it is {sooner:.1f} times sooner")
    bench.rates()

    for _ in range(ROWS - 1):
        bench.submit(bench.prompt()[: args.prompt // 128 + 1], args.prompt)
    times = [(engine.step(), time.perf_counter())[1] for _ in range(20)]
    beside = [bench.round() for _ in range(args.rounds)]
    report(f"Beside {ROWS - 1} rows that decode, at {np.median(np.diff(times)) * 1e3:.1f} ms a step", beside)

    stats = engine.stats()
    print(f"\n{stats.stored_pages} pages were stored and {stats.loaded_pages} loaded")
    # Both compute the same last chunk. Computing all of the prompt rounds otherwise, and random weights have near ties.
    sys.exit(any(runs["on the host"][1:4] != runs["on the device"][1:4] for runs in alone))


if __name__ == "__main__":
    main()
