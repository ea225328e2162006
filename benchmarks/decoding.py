"""What grammars and drafts cost a step. `docs/grammars.md` and `docs/speculation.md` give the method.

    python benchmarks/decoding.py [--model FOLDER] [--method draft_model --draft-model FOLDER]

It needs no network: the weights are random, and it builds a tokenizer as large as the model's vocabulary.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from made_up_tokenizer import write_tokenizer

from jaxserve import SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine import intake
from jaxserve.engine.core import Engine
from jaxserve.runner import batch

SHAPES = Path(__file__).parent / "shapes"
DRAFTS = 4
RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "active": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 120},
}
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": RECORD, "required": list(RECORD), "additionalProperties": False},
    "minItems": 100,  # so that no stream ends early
}


def submit(engine: Engine, tokenizer: Any, prompts: list[list[int]], params: SamplingParams) -> list[str]:
    names = [str(index) for index in range(len(prompts))]
    engine.submit(
        intake.make_request(engine.info, tokenizer, prompts[int(name)], params, request_id=name) for name in names
    )
    return names


def decode(
    engine: Engine, tokenizer: Any, prompts: list[list[int]], steps: int, lead_in: int = 16, **fields: Any
) -> dict[str, float]:
    """Times `steps` steps in which every stream decodes, after `lead_in` more."""
    submit(engine, tokenizer, prompts, SamplingParams(max_tokens=1))  # so that the streams start together
    while engine.busy:
        engine.step()
    names = submit(engine, tokenizer, prompts, SamplingParams(max_tokens=None, **fields))
    seen: set[str] = set()
    while len(seen) < len(names):
        seen.update(event.request_id for event in engine.step())
    for _ in range(lead_in):
        engine.step()
    times, totals = [time.perf_counter()], Counter[str]()
    for _ in range(steps):
        events = engine.step()
        times.append(time.perf_counter())
        totals.update(tokens=len(events), accepted=sum(event.drafts[1] for event in events if event.drafts))
    if engine.stats().running_requests != len(names):
        raise SystemExit(f"a stream of {fields} ended early")
    engine.abort(names)
    while engine.busy:
        engine.step()
    gaps = np.diff(times) * 1000
    return {
        "ms": gaps.mean(),
        "median ms": statistics.median(gaps),
        "tokens/s": totals["tokens"] / gaps.sum() * 1000,
        "accepted": totals["accepted"],
    }


def report(name: str, figures: dict[str, float], base: dict[str, float] | None = None, bar: str = "") -> None:
    ratio = f"{figures['ms'] / base['ms']:.3f} plain steps ({bar})" if base else ""
    print(f"{name:38}", *(f"{key} {value:<9.2f}" for key, value in figures.items()), ratio, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, default=SHAPES / "8b", help="a folder with a config.json")
    parser.add_argument("--method", default="ngram")
    parser.add_argument("--draft-model", help="a folder with a config.json, for a method that takes one")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--context", type=int, default=768, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--only", choices=["grammars", "drafts"])
    parser.add_argument("--compile-cache-dir")
    arguments = parser.parse_args()
    config, streams, steps = (
        json.loads((arguments.model / "config.json").read_text()),
        arguments.streams,
        arguments.steps,
    )
    # With a token past a whole page, a second run takes all the rest of a prompt from the prefix cache.
    shape = streams, arguments.context // 16 * 16 + 1
    prompts = np.random.default_rng(0).integers(config["vocab_size"], size=shape).tolist()
    batch._GPU_TOKENS = batch._GPU_SAMPLES = (8, 64)  # the sizes that are timed, so that the engines start quickly

    def engine_with(rows: int, tokenizer: Any, **options: Any) -> Engine:
        options |= {"load_format": "dummy", "compile_cache_dir": arguments.compile_cache_dir, "max_num_seqs": rows}
        options["kv_cache_tokens"] = max(
            rows * (arguments.context + 2 * steps + 128), config["max_position_embeddings"]
        )
        gc.disable()
        engine = Engine(
            EngineOptions(model=arguments.model, max_num_batched_tokens=max(rows, 8), **options), tokenizer, warm=True
        )
        gc.freeze()
        gc.enable()
        return engine

    tokenizer = None
    if arguments.only != "drafts":
        with tempfile.TemporaryDirectory() as folder:
            write_tokenizer(folder, arguments.model)
            tokenizer = intake.tokenizer_for(EngineOptions(model=folder))
    engine = engine_with(streams if tokenizer else 8, tokenizer)
    greedy, drawn = ({"ignore_eos": True, "temperature": temperature, "seed": 0} for temperature in (0, 1))
    if tokenizer:
        report(f"{streams} streams", plain := decode(engine, tokenizer, prompts, steps, ignore_eos=True))
        guided = decode(engine, tokenizer, prompts, steps, json_schema=SCHEMA)
        report(f"{streams} streams with a JSON schema", guided, plain, "a 10% drop in throughput is 1.111")
    if arguments.only == "grammars":
        return
    # Random weights soon repeat themselves if greedy, and two sets of them have much in common if drawn from.
    fields = drawn if arguments.method in ("ngram", "lookahead") else greedy
    report("1 stream", plain := decode(engine, tokenizer, prompts[:1], steps, **fields))
    engine.close()

    drafts = {"method": arguments.method, "model": arguments.draft_model, "num_speculative_tokens": DRAFTS}
    engine = engine_with(
        8 if arguments.method in ("ngram", "draft_model") else 32, tokenizer, speculative_config=drafts
    )
    speculator = engine._live_runner().speculator
    adapted = decode(engine, tokenizer, prompts[:1], steps, lead_in=48, **fields)
    report("1 stream, drafts never accepted", adapted, plain, "bar 1.03")
    count = len(speculator.proposer.tree) - 1
    speculator.pace.counts = lambda rows, tokens: np.full(len(rows), count)
    report(
        f"1 stream, {count} drafts made and verified",
        decode(engine, tokenizer, prompts[:1], steps, **fields),
        plain,
        "bar 1.1",
    )


if __name__ == "__main__":
    main()
