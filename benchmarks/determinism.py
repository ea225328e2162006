"""Runs one prompt many times under a random load, with and without `deterministic`, and counts its outputs.

The load swings between one request and all the rows. Half of the runs may hit the prefix cache. Then `--streams` rows
decode together, for the cost. Exits with 1 if deterministic mode gives more than one output, or scores it otherwise.

    python benchmarks/determinism.py benchmarks/shapes/8b --options '{"load_format": "dummy"}'
"""

import argparse
import gc
import itertools
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxserve import SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine.core import Engine
from jaxserve.request import Event, Request

type Output = tuple[tuple[int | None, float], ...]  # each token with its logprob

_names = map(str, itertools.count())


def request(prompt: list[int], salt: str | None = None, **params: Any) -> Request:
    settings = SamplingParams(ignore_eos=True, **params)
    return Request(request_id=next(_names), prompt_token_ids=prompt, params=settings, cache_salt=salt)


def until_idle(engine: Engine) -> Iterator[Event]:
    while engine.busy:
        yield from engine.step()


def under_load(engine: Engine, prompt: list[int], args: argparse.Namespace) -> list[Output]:
    random, events, runs, level = np.random.default_rng(1), defaultdict[str, list[Event]](list), [], 1
    for step in itertools.count():
        if step % args.output == 0:
            level = int(random.integers(1, args.streams + 1))
        while len(runs) < args.runs and engine.num_waiting + engine.state.num_running < level:
            if random.random() < 0.4:
                salt = next(_names) if random.random() < 0.5 else None
                runs.append(request(prompt, salt, temperature=0, max_tokens=args.output, logprobs=0))
                engine.submit(runs[-1:])
            else:
                other = random.integers(engine.info.vocab_size, size=random.integers(1, 2 * len(prompt))).tolist()
                settings = {"max_tokens": int(random.integers(1, args.output)), "top_p": random.choice([0.9, 1])}
                engine.submit([request(other, **settings)])
        if not engine.busy:
            break
        for event in engine.step():
            events[event.request_id].append(event)
    return [tuple(event.logprobs[0][:2] for event in events[run.request_id] if event.logprobs) for run in runs]


def scored(engine: Engine, prompt: list[int], output: Output) -> Output:
    engine.submit([request(prompt + [token for token, _ in output], max_tokens=0, prompt_logprobs=0)])
    parts = [event.detail.prompt_logprobs for event in until_idle(engine) if event.detail]
    return tuple(entry[0][:2] for part in parts for entry in part or ())[-len(output) :]


def speeds(engine: Engine, args: argparse.Namespace) -> tuple[float, float]:
    """Tokens a second while all the streams decode, and with the time for their prompts."""
    random, length = np.random.default_rng(2), args.context - args.output
    prompts = random.integers(engine.info.vocab_size, size=(args.streams, length)).tolist()
    began, times, total = time.perf_counter(), [], 0
    engine.submit([request(prompt, temperature=0, max_tokens=2 * args.output) for prompt in prompts])
    while engine.busy:
        total += (count := len(engine.step()))
        if count == args.streams:
            times.append(time.perf_counter())
    return args.streams / np.median(np.diff(times)), total / (time.perf_counter() - began)


def measure(args: argparse.Namespace, deterministic: bool) -> tuple[bool, float, float]:
    length = max(args.context, 2 * args.prompt) + args.output
    options = {"dtype": "bfloat16", "skip_tokenizer_init": True, "max_num_seqs": args.streams, "max_model_len": length}
    options |= {"kv_cache_tokens": (length + 16) * args.streams, "deterministic": deterministic} | args.options
    engine = Engine(EngineOptions(model=args.model, **options), None, warm=True)
    prompt = np.random.default_rng(0).integers(engine.info.vocab_size, size=args.prompt).tolist()
    outputs = under_load(engine, prompt, args)
    texts = {tuple(token for token, _ in output) for output in outputs}
    exact = scored(engine, prompt, outputs[0]) == outputs[0]
    decoding, whole = speeds(engine, args)
    print(
        f"{engine.info.device}, JAX {jax.__version__}, deterministic={deterministic}: {len(outputs)} runs gave "
        f"{len(texts)} texts, and {len(set(outputs))} outputs counting logprobs. Scoring gave "
        f"{'the same' if exact else 'other'} logprobs. {args.streams} streams: {decoding:,.0f} tokens/s while all "
        f"decode, {whole:,.0f} with their prompts",
        flush=True,
    )
    engine.close()
    return exact and len(set(outputs)) == 1, decoding, whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--prompt", type=int, default=300, help="tokens")
    parser.add_argument("--output", type=int, default=128, help="tokens")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--context", type=int, default=1024, help="the streams' mean, in tokens")
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    args = parser.parse_args()
    held, *exact = measure(args, True)
    gc.collect()
    _, *default = measure(args, False)
    print(
        "Deterministic mode keeps {:.0%} of the speed while all decode, and {:.0%} with the prompts".format(
            *np.divide(exact, default)
        )
    )
    sys.exit(not held)


if __name__ == "__main__":
    main()
