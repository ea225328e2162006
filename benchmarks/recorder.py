"""What the recorder costs: the host's CPU time in a step with no model, or an engine's throughput with it on and off.

python benchmarks/recorder.py --rows 1 32 256
python benchmarks/recorder.py --rows 1 64 256 --model benchmarks/shapes/8b
"""

import argparse
import gc
import itertools
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxserve import SamplingParams, scheduler
from jaxserve.config import EngineOptions
from jaxserve.engine.ledger import Ledger
from jaxserve.replay import container, player
from jaxserve.replay.recorder import Recorder
from jaxserve.scheduler.step import commit_scored, submit_any

_BLOCK = 16  # steps that one side runs before the other has its turn


def requests(vocabulary: int, prompt: int, output: int) -> Iterator[scheduler.Request]:
    """Of about those lengths. A quarter of each prompt is shared."""
    random = np.random.default_rng(0)
    shared = random.integers(vocabulary, size=prompt // 4).tolist()
    for name in itertools.count():
        own = random.integers(vocabulary, size=random.integers(prompt // 4, prompt * 5 // 4)).tolist()
        params = SamplingParams(max_tokens=int(random.integers(output // 2, output * 3 // 2)), ignore_eos=True)
        yield scheduler.Request(request_id=str(name), prompt_token_ids=shared + own, params=params)


def steps(ledger: Ledger, args: argparse.Namespace) -> Iterator[float]:
    """The CPU time of each step's transitions."""
    arrivals, random = requests(100_000, args.prompt, args.output), np.random.default_rng(1)
    pending = ledger.apply(scheduler.schedule)
    while True:
        new = list(itertools.islice(arrivals, max(args.queued - ledger.state.num_waiting, 0)))
        tokens, began = random.integers(1, 100_000, pending.num_samples), time.thread_time()
        if new:
            ledger.apply(submit_any, new)
        plan = ledger.apply(scheduler.schedule)
        ledger.apply(commit_scored, pending, tokens, {}, (), None)
        yield time.thread_time() - began
        pending = plan


def without_a_model(rows: int, folder: str, args: argparse.Namespace) -> None:
    limits = scheduler.Limits(num_pages=args.pages, max_num_seqs=rows, max_model_len=8192, eos_token_ids=[0])
    options = [EngineOptions(model="none", replay_dir=each) for each in (None, folder)]
    off, on = (Ledger(scheduler.initial_state(limits), each) for each in options)
    runs, times, collecting = [steps(off, args), steps(on, args)], [list[float](), list[float]()], [0.0]

    def clock(phase: str, _: dict[str, Any]) -> None:
        collecting[0] += time.thread_time() * (1 if phase == "stop" else -1)

    for run in runs:  # until the history is full, and old stretches are freed
        sum(itertools.islice(run, EngineOptions.replay_steps))
    gc.callbacks.append(clock)
    for turn in range(args.steps // _BLOCK):
        for side in (turn % 2, 1 - turn % 2):
            times[side] += itertools.islice(runs[side], _BLOCK)
    gc.callbacks.remove(clock)
    plain, recorded = np.array(times) * 1e6
    assert on.recorder is not None
    print(
        f"{rows} rows: {plain.mean():.0f} us a step off, {(recorded - plain).mean():+.0f} us on; the longest step "
        f"{plain.max() / 1e3:.1f} and {recorded.max() / 1e3:.1f} ms; {collecting[0] * 1e6 / len(plain):.0f} us a step "
        f"of all collections; a history of {on.recorder.history.nbytes / 2**20:.0f} MiB"
    )
    write_and_replay(on.recorder)


def write_and_replay(recorder: Recorder) -> None:
    began, path = time.process_time(), recorder.dump("signal")
    assert path is not None
    written, recording = time.process_time(), container.read(path)
    assert player.play(recording) is None
    size = path.stat().st_size / 2**20
    print(
        f"  {len(recording.steps)} transitions: {written - began:.1f} s to write {size:.1f} MiB, "
        f"{time.process_time() - written:.1f} s to replay",
        flush=True,
    )


def with_a_model(folder: str, args: argparse.Namespace) -> None:
    from jaxserve.engine.core import Engine  # imports JAX

    sizes: dict[str, Any] = {"max_num_seqs": max(args.rows), "max_model_len": (args.prompt + args.output) * 3 // 2}
    options = EngineOptions(model=args.model, load_format="dummy", skip_tokenizer_init=True, replay_dir=folder, **sizes)
    engine = Engine(options, None, warm=True)
    arrivals = requests(engine.info.vocab_size, args.prompt, args.output)
    gc.collect()
    gc.freeze()  # as a server does

    def rate(rows: int, wave: list[scheduler.Request], salt: str) -> float:
        """Output tokens a second, with that many requests live."""
        left, live, tokens, began = [replace(each, cache_salt=salt) for each in wave], 0, 0, time.perf_counter()
        while left or engine.busy:
            new, left = left[: rows - live], left[rows - live :]
            engine.submit(new)
            events = engine.step()
            live, tokens = live + len(new) - sum(bool(event.finish_reason) for event in events), tokens + len(events)
        return tokens / (time.perf_counter() - began)

    for rows in args.rows:
        wave, rates = list(itertools.islice(arrivals, 2 * rows)), {False: list[float](), True: list[float]()}
        rate(rows, wave, "warm")
        for turn, on in enumerate([False, True, True, False] * args.rounds):
            if on:
                recorder = Recorder(engine.state, options)
            engine.ledger.recorder = recorder if on else None
            rates[on].append(rate(rows, wave, f"{rows} {turn}"))
        plain, recorded = np.mean(rates[False]), np.mean(rates[True])
        print(
            f"{rows} rows on {engine.info.device}: {plain:.1f} tokens/s off, {recorded:.1f} on, a cost of "
            f"{1 - recorded / plain:.2%}; runs differ by {np.ptp(rates[False]) / plain:.2%} with it off, and by "
            f"{np.ptp(rates[True]) / recorded:.2%} with it on; {engine.stats().compiles_since_ready} compiles",
            flush=True,
        )
        write_and_replay(recorder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--prompt", type=int, default=1024, help="mean tokens, as the next is")
    parser.add_argument("--output", type=int, default=256)
    parser.add_argument("--model", help="a folder with a config.json; its weights are random")
    parser.add_argument("--rounds", type=int, default=1, help="with a model: of off, on, on, off")
    parser.add_argument("--pages", type=int, default=30_000, help="with no model, as the next two are")
    parser.add_argument("--queued", type=int, default=16)
    parser.add_argument("--steps", type=int, default=4096)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.model:
            return with_a_model(folder, args)
        gc.freeze()
        for rows in args.rows:
            without_a_model(rows, folder, args)


if __name__ == "__main__":
    main()
