"""The time to the first token of a prompt that is computed, found on the device, or found in the host's tier.

Each round takes a new prompt, and pushes it off the device with others. The weights are random. Exits with 1 if a
prompt that came from the host gives other tokens or logprobs than it did from the device. A second table says where
the stepping thread's time went until the first token; a part's time leaves out the parts within it.

    python benchmarks/host_tier.py benchmarks/shapes/8b
"""

import argparse
import gc
import itertools
import json
import sys
import time
from collections import defaultdict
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
from jaxserve.runner.launched import Launched

OUTPUT, ROWS = 8, 8
_names = map(str, itertools.count())


class Run(NamedTuple):
    first_ms: float
    cached: int
    tokens: list[int | None]
    logprobs: list[Any]
    longest_step_ms: float  # before the first token
    parts: dict[str, np.ndarray]  # wall and CPU ms
    began: dict[str, float]  # when each part first did, in ms


class Clocks:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.parts, self.began = defaultdict[str, np.ndarray](lambda: np.zeros(2)), dict[str, float]()
        self._open, self._last = ["the rest"], self._now()
        self._zero = self._last[0]

    def enter(self, name: str) -> None:
        self.count()
        self._open.append(name)
        self.began.setdefault(name, self._last[0] - self._zero)

    def leave(self) -> None:
        self.count()
        self._open.pop()

    def count(self) -> None:
        last, self._last = self._last, self._now()
        self.parts[self._open[-1]] += self._last - last

    def watch(self, owner: Any, method: str, name: str | None = None) -> None:
        """With no `name`, a call is named after its first argument."""
        call = getattr(owner, method)

        def timed(*args: Any, **options: Any) -> Any:
            self.enter(name or f"scheduler: {args[0].__name__}")
            try:
                return call(*args, **options)
            finally:
                self.leave()

        setattr(owner, method, timed)

    def _now(self) -> np.ndarray:
        return 1e3 * np.array([time.perf_counter(), time.thread_time()])


class Bench:
    def __init__(self, engine: Engine, length: int) -> None:
        self.engine, self.length, self.random, self.clocks = engine, length, np.random.default_rng(0), Clocks()
        self.paging: Any = engine.runner.paging
        self.clocks.watch(engine.ledger, "apply")
        self.clocks.watch(self.paging, "stage", "launching copies in")
        self.clocks.watch(self.paging, "write", "launching scatters")
        self.clocks.watch(self.paging, "read", "launching copies out")
        self.clocks.watch(jax, "block_until_ready", "waiting for copies")
        self.clocks.watch(engine.runner, "launch", "launching steps")
        self.clocks.watch(Launched, "wait", "waiting for steps")

    def prompt(self) -> list[int]:
        return self.random.integers(self.engine.info.vocab_size, size=self.length).tolist()

    def submit(self, prompt: list[int], outputs: int) -> str:
        params, name = SamplingParams(max_tokens=outputs, temperature=0, ignore_eos=True, logprobs=0), next(_names)
        self.engine.submit([Request(request_id=name, prompt_token_ids=prompt, params=params)])
        return name

    def run(self, prompt: list[int]) -> Run:
        self.clocks.reset()
        times, events = [time.perf_counter()], []
        name = self.submit(prompt, OUTPUT)
        while not events:
            events += [event for event in self.engine.step() if event.request_id == name]
            times.append(time.perf_counter())
        self.clocks.count()
        spent = self.clocks.parts, self.clocks.began
        self.clocks.reset()
        while not events[-1].finish_reason:
            events += [event for event in self.engine.step() if event.request_id == name]
        output = [event.token_id for event in events], [event.logprobs for event in events]
        steps = np.diff(times) * 1e3
        return Run(steps.sum(), events[0].num_cached_tokens, *output, steps.max(), *spent)

    def step_ms(self) -> float:
        """From the launch of a cached prompt's step to its result, with nothing launched behind it."""
        self.run(prompt := self.prompt())
        runner, times = self.engine.runner, []

        def waited(plan: Any, launch: Any = runner.launch) -> Launched:
            began = time.perf_counter()
            (launched := launch(plan)).wait()
            times.append((time.perf_counter() - began) * 1e3)
            return launched

        with mock.patch.object(runner, "launch", waited):
            self.run(prompt)
        return times[0]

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
            "copy in": lambda block: paging.stage([block], [pages]),
            "scatter, one at a time": lambda staged: paging.write(staged, pages),  # what is there already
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
        block = jax.block_until_ready(paging.read(pages))
        for name, expected in (("went ahead", [pages]), ("go with it", [])):
            first = jax.block_until_ready(paging.stage([block], expected))
            behind = [paging.stage([block]) for _ in range(paging.most_staged - 1)]
            began = time.perf_counter()
            paging.write(first, pages)
            jax.block_until_ready(paging.forward.travelling)
            took = (time.perf_counter() - began) * 1e3
            print(
                f"A scatter beside {len(jax.block_until_ready(behind))} copies in, if its pages {name}: {took:.2f} ms"
            )


def report(title: str, rounds: list[dict[str, Run]]) -> None:
    print(f"\n{title}\n| Prompt | First token, ms | Range | Cached | Longest step, ms |")
    print("|" + "---|" * 5)
    firsts = {name: [runs[name].first_ms for runs in rounds] for name in rounds[0]}
    for name, times in firsts.items():
        run = rounds[np.argsort(times)[len(times) // 2]][name]
        cells = f"{run.first_ms:.1f}", f"{min(times):.1f} to {max(times):.1f}", run.cached, f"{run.longest_step_ms:.1f}"
        print("|", " | ".join(map(str, (name, *cells))), "|")
    breakdown(rounds)
    print(f"From the host it is {np.median(firsts['computed']) / np.median(firsts['on the host']):.1f} times sooner")
    for name in ("on the device", "computed"):
        pairs = [(runs["on the host"], runs[name]) for runs in rounds]
        tokens, scores = (sum(ours[at] == theirs[at] for ours, theirs in pairs) for at in (2, 3))
        print(f"Of {len(rounds)} from the host, {tokens} had the tokens and {scores} the very logprobs of '{name}'")


def breakdown(rounds: list[dict[str, Run]]) -> None:
    print("\n| Medians in ms: wall / CPU (first at) |", " | ".join(rounds[0]), "|")
    print("|" + "---|" * (1 + len(rounds[0])))
    for part in dict.fromkeys(part for runs in rounds for run in reversed(runs.values()) for part in run.parts):
        cells = []
        for name in rounds[0]:
            found = [(*runs[name].parts[part], runs[name].began.get(part, 0)) for runs in rounds]
            wall, cpu, first = np.median(found, axis=0)
            cells.append(f"{wall:.2f} / {cpu:.2f} ({first:.1f})" if wall else "")
        print("|", " | ".join([part, *cells]), "|")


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
    began = time.perf_counter()
    gc.collect()
    gc.freeze()
    print(f"A full garbage collection took {(time.perf_counter() - began) * 1e3:.0f} ms. As in a server, no other will")
    alone = [bench.round() for _ in range(args.rounds)]
    report("Alone", alone)
    sooner = plain / np.median([runs["on the host"].first_ms for runs in alone])
    print(f"Computed with no copies at all it takes {plain:.1f} ms, and from the host it is {sooner:.1f} times sooner")
    print(f"The step that ends a cached prompt takes {bench.step_ms():.1f} ms by itself, its launch included")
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
