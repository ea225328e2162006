"""Each sampling parameter, through the whole engine."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy import stats

from jaxserve import LLM, SamplingParams
from tests.checkpoints import END_OF_TURN, EOS, TOKENIZER_SIZE
from tests.engine.conftest import SMALL
from tests.models.dense import dense_logits
from tests.references import load_reference

CASES = load_reference("tiny")["cases"]
PROMPT, GREEDY_TOKENS, GREEDY_TEXT = (CASES[0][key] for key in ("prompt_token_ids", "token_ids", "text"))


def run(llm, prompt=PROMPT, **params):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0, "max_tokens": 32} | params))[0].outputs[0]


def by_the_book(logits, prompt, output, params):
    logits, counts = logits.copy(), Counter(output)
    logits[TOKENIZER_SIZE:] = -np.inf
    if len(output) < params.min_tokens:
        logits[[EOS, END_OF_TURN, *params.stop_token_ids]] = -np.inf
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *output}:
        logits[token] *= 1 / params.repetition_penalty if logits[token] > 0 else params.repetition_penalty
    for token, count in counts.items():
        logits[token] -= count * params.frequency_penalty + params.presence_penalty
    return int(logits.argmax())


ADJUSTED = [
    {"repetition_penalty": 3.0},
    {"repetition_penalty": 0.6},
    {"frequency_penalty": -0.7},
    {},
    {"presence_penalty": 2.0},
    {"logit_bias": {300: 7.0, GREEDY_TOKENS[0]: -100}, "frequency_penalty": 1.0, "repetition_penalty": 1.2},
    {"min_tokens": 9, "logit_bias": {EOS: 100}},
    {"min_tokens": 5, "stop_token_ids": GREEDY_TOKENS[:2]},
    {},
]


@pytest.mark.parametrize("cache", [pytest.param(2048, marks=pytest.mark.slow), 64])
def test_penalties_bias_and_min_tokens_in_one_batch(tiny_folder, cache):
    """With the small cache, rows are preempted, and change hands between requests."""
    params = [SamplingParams(temperature=0, max_tokens=40, **fields) for fields in ADJUSTED]
    with LLM(tiny_folder, **SMALL | {"kv_cache_tokens": cache, "block_size": 4}) as llm:
        outputs = [result.outputs[0].token_ids for result in llm.generate([PROMPT] * len(params), params)]
        assert (llm._engine.stats().preemptions > 0) == (cache == 64)
    for fields, one, output in zip(ADJUSTED, params, outputs, strict=True):
        logits = dense_logits(tiny_folder, PROMPT + output)[len(PROMPT) - 1 :]
        assert output == [by_the_book(logits[step], PROMPT, output[:step], one) for step in range(len(output))]
        assert (output[:32] == GREEDY_TOKENS) == (not fields)
    assert len(outputs[6]) == 10 and outputs[6][-1] == EOS


def test_draws_follow_the_filtered_distribution(tiny_llm, tiny_folder):
    draws, logits = 1500, dense_logits(tiny_folder, PROMPT)[-1]
    params = [SamplingParams(max_tokens=1, temperature=1.5, top_k=6, seed=seed) for seed in range(draws)]
    counts = Counter(result.outputs[0].token_ids[0] for result in tiny_llm.generate([PROMPT] * draws, params))
    best = np.argsort(-logits)[:6]
    weights = np.exp(logits[best] / 1.5)
    assert set(counts) == set(best)
    assert stats.chisquare([counts[token] for token in best], draws * weights / weights.sum()).pvalue > 1e-3


@pytest.mark.parametrize("params", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-30}])
def test_the_narrowest_settings_are_greedy(tiny_llm, params):
    assert run(tiny_llm, **{"temperature": 2.0} | params).token_ids == GREEDY_TOKENS


def test_a_seed_gives_the_same_tokens_in_any_batch(tiny_llm, tiny_folder):
    seeded = SamplingParams(max_tokens=30, ignore_eos=True, seed=2**64 - 2, top_k=20)
    alone = tiny_llm.generate(PROMPT, seeded)[0].outputs[0].token_ids
    others = [
        replace(seeded, **fields)
        for fields in ({"seed": 2**32 - 2}, {"seed": None}, {"seed": None}, {"top_k": 0, "top_p": 0.3})
    ]
    with LLM(tiny_folder, **SMALL | {"kv_cache_tokens": 64, "block_size": 4}) as crowded:
        outputs = [tuple(result.outputs[0].token_ids) for result in crowded.generate([PROMPT] * 5, [*others, seeded])]
        assert crowded._engine.stats().preemptions > 0
    assert list(outputs[-1]) == alone
    assert len(set(outputs)) == 5


def test_ids_that_the_tokenizer_lacks_are_never_sampled(tiny_llm, tiny_folder):
    assert run(tiny_llm, logit_bias={TOKENIZER_SIZE: 100}).token_ids == GREEDY_TOKENS
    assert max(run(tiny_llm, temperature=1e6, max_tokens=400, ignore_eos=True, seed=0).token_ids) < TOKENIZER_SIZE
    with LLM(tiny_folder, skip_tokenizer_init=True, **SMALL) as ids_alone:
        output = run(ids_alone, logit_bias={TOKENIZER_SIZE: 100}, max_tokens=2)
        assert (output.token_ids, output.text) == ([TOKENIZER_SIZE] * 2, "")
        with pytest.raises(ValueError, match="skip_tokenizer_init"):
            ids_alone.generate("text")


def test_logprobs_are_the_models_own(tiny_llm, tiny_folder):
    output = run(tiny_llm, temperature=3.0, seed=1, repetition_penalty=2.0, logprobs=3, max_tokens=8, ignore_eos=True)
    logits = dense_logits(tiny_folder, PROMPT + output.token_ids)[len(PROMPT) - 1 : -1]
    for token, entries, row in zip(output.token_ids, output.logprobs, logits, strict=True):
        order, row = np.argsort(-row).tolist(), row - np.log(np.exp(row).sum())
        assert set(entries) == {token, *order[:3]}
        for candidate, entry in entries.items():
            assert (entry.logprob, entry.rank) == (pytest.approx(row[candidate], abs=1e-3), order.index(candidate) + 1)
    assert any(len(entries) == 4 for entries in output.logprobs)
    assert run(tiny_llm).logprobs is None


def test_each_way_to_end(tiny_llm):
    def ending(**params):
        output = run(tiny_llm, **params)
        return output.token_ids, output.finish_reason, output.stop_reason

    assert ending(max_tokens=3) == (GREEDY_TOKENS[:3], "length", None)
    assert ending(stop_token_ids=[GREEDY_TOKENS[2]]) == (GREEDY_TOKENS[:3], "stop", GREEDY_TOKENS[2])
    assert ending(logit_bias={EOS: 100}) == ([EOS], "stop", None)
    assert ending(logit_bias={END_OF_TURN: 100}, max_tokens=1) == ([END_OF_TURN], "stop", None)
    assert ending(logit_bias={EOS: 100}, ignore_eos=True, max_tokens=3) == ([EOS] * 3, "length", None)


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_may_start_and_end_anywhere(tiny_llm, include):
    stops = [GREEDY_TEXT[start : start + 4] for start in range(0, 24)]
    params = [
        SamplingParams(temperature=0, max_tokens=32, stop=stop, include_stop_str_in_output=include) for stop in stops
    ]
    for stop, result in zip(stops, tiny_llm.generate([PROMPT] * len(stops), params), strict=True):
        output = result.outputs[0]
        assert output.text == GREEDY_TEXT[: GREEDY_TEXT.index(stop) + 4 * include]
        assert (output.finish_reason, output.stop_reason) == ("stop", stop)
    assert tiny_llm._engine.stats().running_requests == 0


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.hopper)])
def test_nan_logits_fail_that_request_alone(tiny_folder, tmp_path, dtype):
    poison, folder = 7, shutil.copytree(tiny_folder, tmp_path / "model")
    tensors = {name: tensor.copy() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][poison] = np.nan
    save_file(tensors, folder / "model.safetensors")
    bad = [*PROMPT, *PROMPT, *PROMPT, poison]
    with LLM(folder, **SMALL | {"dtype": dtype, "kv_cache_tokens": 160}) as llm:
        params = [SamplingParams(temperature=temperature, max_tokens=4, logprobs=1) for temperature in (0, 0, 1, 0)]
        expected = [result.outputs[0].token_ids for result in llm.generate([PROMPT, bad[:-1]], params[0])]
        for _ in range(3):  # later rounds get the pages that the NaN was written to
            first, *failed, last = (result.outputs[0] for result in llm.generate([PROMPT, bad, bad, bad[:-1]], params))
            assert [first.token_ids, last.token_ids] == expected
            assert [(output.finish_reason, output.token_ids) for output in failed] == [("error", [])] * 2

        # Here the NaN reaches the cache, in a page of innocent tokens, before its own request fails.
        good = list(range(100, 120))
        results = llm.generate([[*good, poison, *range(200, 300)], good, good], params[0])
        alone = llm.generate({"prompt_token_ids": good, "cache_salt": "alone"}, params[0])[0].outputs[0].token_ids
        assert [result.outputs[0].token_ids for result in results] == [[], alone, alone]
