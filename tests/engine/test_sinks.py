"""Sink tokens and soft prompts through the whole engine, against dense attention with the same mask."""

from unittest import mock

import numpy as np
import pytest
from scipy import special

from jaxserve import LLM, InvalidInputError, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine.outline import Outline
from tests.checkpoints import CONFIG, TOKENIZER_SIZE, of_family, write_tiny_llama
from tests.engine.conftest import preempting
from tests.models.dense import Dense

WINDOW, SINKS = 11, 6  # the sinks end inside a page
OPTIONS = {"dtype": "float32", "block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 8, "max_model_len": 120}
OPTIONS |= {"max_attention_window_size": WINDOW, "sink_token_length": SINKS}
TEXT = np.random.default_rng(0).integers(3, TOKENIZER_SIZE, 70).tolist()


class Sinking(Dense):
    def layer(self, x, h, at):
        queries, keys = np.indices((len(x), len(x)))
        seen = (keys <= queries) & ((queries - keys < WINDOW) | (keys < SINKS))
        with mock.patch.object(np, "tri", lambda _: seen):  # its causal mask
            return super().layer(x, h, at)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"), **of_family("llama"))


@pytest.fixture(scope="module")
def llm(folder):
    """Its cache is shorter than the prompts."""
    with LLM(folder, **OPTIONS, kv_cache_tokens=56, max_prompt_embedding_table_size=20) as llm:
        yield llm


def assert_right(dense, prompt, output, greedy=True):
    logits = dense.logits(prompt + output.token_ids)[len(prompt) - 1 : -1]
    expected = special.log_softmax(logits, axis=1)[np.arange(len(logits)), output.token_ids]
    found = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)
    assert not greedy or output.token_ids == logits[:, :TOKENIZER_SIZE].argmax(axis=1).tolist()


def params(**fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": 30, "ignore_eos": True, "logprobs": 0} | fields)


def test_chunks_preemption_and_prefix_hits(llm, folder):
    prompts = [TEXT[:3], TEXT[1:9], TEXT[2:7], TEXT]
    with preempting(llm):
        results = llm.generate(prompts, params())
    prompts.append(TEXT + results[-1].outputs[0].token_ids)
    results += llm.generate([prompts[-1]], params(max_tokens=8))
    assert results[-1].num_cached_tokens == 96
    for prompt, result in zip(prompts, results, strict=True):
        assert_right(Sinking(folder), prompt, result.outputs[0])


@pytest.mark.parametrize("length", [2, 41])  # a short prompt's choices have sinks of their own
@pytest.mark.parametrize("fields", [{"seed": 0}, {"use_beam_search": True}])
def test_choices_and_beams(llm, folder, length, fields):
    (result,) = llm.generate([TEXT[:length]], params(n=2, temperature=1, **fields))
    assert result.outputs[0].token_ids != result.outputs[1].token_ids
    for output in result.outputs:
        assert_right(Sinking(folder), TEXT[:length], output, greedy=False)


def test_soft_prompts_among_the_sinks_and_at_the_end(llm, folder):
    rows = list(range(CONFIG["vocab_size"], CONFIG["vocab_size"] + 20))
    prompt = TEXT[:4] + rows[:19] + TEXT[4:10] + rows[19:]
    tables = np.random.default_rng(1).normal(0, 0.4, (3, 20, 64)).astype(np.float32)
    asked = [{"prompt_token_ids": prompt, "prompt_embedding_table": table} for table in tables]
    results = llm.generate(asked, [params(max_tokens=6), params(max_tokens=6), params(n=2, temperature=1, seed=0)])
    for table, result in zip(tables, results, strict=True):
        dense, name = Sinking(folder), "model.embed_tokens.weight"
        dense.weights[name] = np.concatenate([dense.weights[name], table])
        for output in result.outputs:
            assert_right(dense, prompt, output, greedy=len(result.outputs) == 1)


def test_the_cache_must_hold_the_sinks_beside_the_window(folder):
    assert Outline(EngineOptions(model=folder, **OPTIONS, kv_cache_tokens=24), None).info().max_model_len == 120
    with pytest.raises(InvalidInputError, match="until it holds the window's 24"):
        Outline(EngineOptions(model=folder, **OPTIONS, kv_cache_tokens=20), None)
