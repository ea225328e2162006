"""`jaxserve bench parallel`: holds a sharded engine's results to one device's, and times both."""

import contextlib
import dataclasses
import gc
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxserve.config import EngineInfo, EngineOptions
from jaxserve.engine.llm import LLM
from jaxserve.errors import GenerationError, InvalidInputError
from jaxserve.parallel import mesh as meshes
from jaxserve.params import SamplingParams
from jaxserve.request import RequestOutput

_PROMPTS, _OUTPUTS, _MANY_ROWS, _ROUNDS = 8, 32, 32, 3
_CACHE_TOKENS = 8192
# The most that logprobs may differ on average. Sums in another order round otherwise; a wrong shard is off by over 1.
_FLOAT32_LIMIT, _16_BIT_LIMIT, _FP8_LIMIT = 0.001, 0.1, 0.25


def benchmark(options: EngineOptions) -> None:
    """The mesh writes greedy texts, and one device scores them. So a near tie does not spoil the tokens after it."""
    tokens = options.kv_cache_tokens or max(_CACHE_TOKENS, options.max_model_len or 0)
    options = dataclasses.replace(options, kv_cache_tokens=tokens, enable_prefix_caching=False)
    sharded = dataclasses.replace(options, gpu_weights_percent=1.0)
    with meshes.using(meshes.choose(sharded, always=True)), _engine(sharded) as (llm, info):
        rows = min(_PROMPTS, info.max_num_seqs)
        length = min(max(info.max_num_batched_tokens // rows, 4), info.max_model_len - 1)
        if (outputs := min(_OUTPUTS, length // 2)) < 2:
            raise InvalidInputError("this needs a max_model_len of at least 5")
        written = _generate(llm, _prompts(info, rows, length - outputs), outputs, logprobs=0)
        on_mesh = _times(llm, info)
    # On the default device: the first of gpu_device_ids, since JAX has started with those cards alone.
    with _engine(dataclasses.replace(options, tensor_parallel_size=1, gpu_device_ids=None)) as (llm, info):
        scored = _generate(
            llm, [one.prompt_token_ids + one.outputs[0].token_ids for one in written], 1, prompt_logprobs=0
        )
        on_one = _times(llm, info)

    print(
        f"{'ms on ' + info.device:<40}{'one device':>12}{f'mesh of {options.tensor_parallel_size}':>12}{'speed-up':>10}"
    )
    for name, seconds in on_mesh.items():
        print(f"{name:<40}{on_one[name] * 1e3:>12.2f}{seconds * 1e3:>12.2f}{on_one[name] / seconds:>10.2f}")
    _judge(written, scored, _limit(options, info))


@contextlib.contextmanager
def _engine(options: EngineOptions) -> Iterator[tuple[LLM, EngineInfo]]:
    with LLM(**vars(options)) as llm:
        yield llm, llm._engine.info
    gc.collect()  # the next one needs the memory


def _prompts(info: EngineInfo, rows: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(info.vocab_size, size=(rows, length)).tolist()


def _generate(llm: LLM, prompts: list[list[int]], outputs: int, **settings: Any) -> list[RequestOutput]:
    params = SamplingParams(temperature=0, max_tokens=outputs, ignore_eos=True, **settings)
    results = llm.generate(prompts, params, use_tqdm=False)
    if any(result.outputs[0].finish_reason == "error" for result in results):
        raise GenerationError("a request has failed: its cause is in the log")
    return results


def _times(llm: LLM, info: EngineInfo) -> dict[str, float]:
    """In seconds, each the best of a few rounds. The first round compiles."""

    def best(rows: int, length: int, outputs: int) -> float:
        prompts, times = _prompts(info, rows, length), []
        for _ in range(1 + _ROUNDS):
            began = time.perf_counter()
            _generate(llm, prompts, outputs)
            times.append(time.perf_counter() - began)
        return min(times) / outputs

    length, outputs = (min(count, info.max_model_len - 1) for count in (info.max_num_batched_tokens, _OUTPUTS))
    rows = min(_MANY_ROWS, info.max_num_seqs, info.max_num_batched_tokens)
    return {
        f"a prompt of {length} tokens": best(1, length, 1),
        "a token for 1 request": best(1, 1, outputs),
        f"a token for each of {rows}": best(rows, 1, outputs),
    }


def _limit(options: EngineOptions, info: EngineInfo) -> float:
    if options.kv_cache_dtype != "auto" or info.quantization in ("fp8", "fp8_static"):
        return _FP8_LIMIT
    return _FLOAT32_LIMIT if info.dtype == "float32" else _16_BIT_LIMIT


def _judge(written: list[RequestOutput], scored: list[RequestOutput], limit: float) -> None:
    differences, agreed = [], 0
    for ours, theirs in zip(written, scored, strict=True):
        output, expected = ours.outputs[0], (theirs.prompt_logprobs or [])[len(ours.prompt_token_ids) :]
        for token, got, wanted in zip(output.token_ids, output.logprobs or (), expected, strict=True):
            assert wanted is not None
            differences.append(abs(got[token].logprob - wanted[token].logprob))
            agreed += wanted[token].rank == 1
    mean = float(np.mean(differences))
    print(
        f"{agreed} of {len(differences)} greedy tokens are one device's choice too. Their logprobs differ by "
        f"{mean:.2g} on average (the limit is {limit:g}), and by {max(differences):.2g} at most"
    )
    if not mean <= limit:
        raise GenerationError("the sharded results differ from one device's by more than rounding explains")
    print("The sharded results match")
