"""The whole engine against transformers' recorded answers."""

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from tests.conftest import SMOLLM
from tests.references import load_reference

GREEDY = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True, logprobs=0)


def assert_equals_transformers(llm, cases):
    results = llm.generate([case["prompt"] for case in cases], GREEDY)
    for case, result in zip(cases, results, strict=True):
        output = result.outputs[0]
        assert result.prompt_token_ids == case["prompt_token_ids"]
        assert output.token_ids == case["token_ids"]
        assert output.text == case["text"]
        logprobs = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
        np.testing.assert_allclose(logprobs, case["logprobs"], atol=1e-3, rtol=0)
        assert output.cumulative_logprob == pytest.approx(sum(logprobs))
    return results


@pytest.fixture(params=["tiny", pytest.param("smollm2", marks=[pytest.mark.hub, pytest.mark.slow])])
def model(request, tiny_folder):
    return {"tiny": tiny_folder, "smollm2": SMOLLM}[request.param], load_reference(request.param)


def test_greedy_output_equals_transformers(tiny_llm):
    assert_equals_transformers(tiny_llm, load_reference("tiny")["cases"])


def test_preemption_small_chunks_and_prefix_hits_change_nothing(model):
    name, reference = model
    longest = max(len(case["prompt_token_ids"]) for case in reference["cases"])
    with LLM(name, dtype="float32", kv_cache_tokens=longest + 40, block_size=8, max_num_batched_tokens=8) as llm:
        results = assert_equals_transformers(llm, reference["cases"])
        chat = reference["chat"]
        (reply,) = llm.chat(chat["messages"], GREEDY)
        stats = llm._engine.stats()
    assert reply.prompt_token_ids == chat["prompt_token_ids"]
    assert (reply.outputs[0].token_ids, reply.outputs[0].text) == (chat["token_ids"], chat["text"])
    assert stats.preemptions > 0
    assert max(result.num_cached_tokens for result in results) >= 48
    assert stats.free_pages == stats.total_pages


@pytest.mark.parametrize(
    "options",
    [
        {"batch_scheduler_policy": "guaranteed_no_evict", "block_size": 5},
        {"enable_prefix_caching": False, "block_size": 1, "max_num_seqs": 2},
    ],
)
@pytest.mark.slow
def test_other_policies_and_page_sizes_change_nothing(tiny_folder, options):
    cases = load_reference("tiny")["cases"]
    longest = max(len(case["prompt_token_ids"]) for case in cases)
    with LLM(
        tiny_folder, dtype="float32", kv_cache_tokens=2 * longest + 80, max_num_batched_tokens=32, **options
    ) as llm:
        results = assert_equals_transformers(llm, cases)
        assert llm._engine.stats().preemptions == 0
    assert any(result.num_cached_tokens for result in results) == options.get("enable_prefix_caching", True)


@pytest.mark.hopper
@pytest.mark.parametrize("block_size", [16, 32])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_hopper_kernels_stay_close_to_float32_under_preemption(tiny_folder, tiny_llm, dtype, block_size):
    """Each 16-bit token is scored by the float32 engine, so that a near tie cannot send the two apart."""
    prompts = [case["prompt_token_ids"] for case in load_reference("tiny")["cases"]]
    tokens = max(map(len, prompts)) + 64
    with LLM(tiny_folder, dtype=dtype, kv_cache_tokens=tokens, block_size=block_size, max_num_batched_tokens=32) as llm:
        assert llm._engine.info.attention == "hopper"
        results = llm.generate(prompts, GREEDY)
    steps = [(result, step) for result in results for step in range(32)]
    contexts = [result.prompt_token_ids + result.outputs[0].token_ids[:step] for result, step in steps]
    errors = []
    for (result, step), exact in zip(
        steps, tiny_llm.generate(contexts, SamplingParams(max_tokens=1, logprobs=20)), strict=True
    ):
        ((token, ours),) = result.outputs[0].logprobs[step].items()
        errors.append(ours.logprob - exact.outputs[0].logprobs[0][token].logprob)
    # Logits are about 8 and pass through some twenty roundings. A wrong page moves them by more than 1.
    assert np.abs(errors).max() < {"bfloat16": 0.25, "float16": 0.04}[dtype]
