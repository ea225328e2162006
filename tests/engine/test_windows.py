"""A model with a sliding window, through the whole engine."""

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine.outline import Outline
from jaxserve.errors import InvalidInputError
from tests.checkpoints import write_tiny_llama
from tests.engine.conftest import preempting
from tests.references import FAMILIES, load_reference

CASE = load_reference("families")["cases"]["mistral"]
PROMPT, TEXT = CASE["prompt_token_ids"], CASE["prompt_token_ids"] + CASE["token_ids"]
OPTIONS = {"dtype": "float32", "block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("mistral"), **FAMILIES["mistral"][0])


@pytest.fixture(scope="module")
def llm(folder):
    """Its cache is shorter than the prompt. It has a proposer, so that one engine's compiles serve every test."""
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    with LLM(folder, **OPTIONS, kv_cache_tokens=48, max_model_len=120, speculative_config=drafts) as llm:
        yield llm


def greedy(max_tokens, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, **fields)


def assert_ends_the_case(output):
    count = len(output.token_ids)
    assert output.token_ids == TEXT[-count:]
    logprobs = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    np.testing.assert_allclose(logprobs, CASE["logprobs"][-count:], atol=1e-3, rtol=0)


def test_chunks_preemption_and_prefix_hits_equal_transformers(llm):
    counts = [32, 27, 30, 32]
    with preempting(llm):
        results = llm.generate([TEXT[:-count] for count in counts], [greedy(count) for count in counts])
    assert any(result.num_cached_tokens for result in results)
    for result, count in zip(results, counts, strict=True):
        assert len(result.outputs[0].token_ids) == count
        assert_ends_the_case(result.outputs[0])


def test_bans_and_beams_read_the_text_behind_the_window(llm):
    """No token may come twice, and the prompt's first ten are the only others that are allowed."""
    prompt, new = list(range(300, 360)), [400, 401, 402, 403, 404, 405]
    fields = {"no_repeat_ngram_size": 1, "allowed_token_ids": prompt[:10] + new, "max_tokens": 6}
    for more in ({"temperature": 0}, {"n": 2, "seed": 0}, {"n": 2, "use_beam_search": True}):
        (result,) = llm.generate([prompt], SamplingParams(**fields | more))
        assert [sorted(output.token_ids) for output in result.outputs] == [new] * more.get("n", 1)


def test_drafts_come_from_behind_the_window_after_a_prefix_hit_too(llm):
    """The bias makes the model say 7 for ever. Only the prompt's start shows what follows 9 and 7."""
    prompt = [9, 7, 7, 7, *range(300, 361), 9]
    for cached in (0, 64):
        llm.generate([[5] * 4], greedy(1))  # overwrites that start in the row
        (result,) = llm.generate([prompt], greedy(4, logit_bias={7: 100}))
        assert (result.num_cached_tokens, result.outputs[0].num_accepted_tokens) == (cached, 2)


def test_the_option_gives_any_model_a_window(tmp_path):
    def windows(name, size, **options):
        folder = write_tiny_llama(tmp_path, **FAMILIES[name][0])
        outline = Outline(EngineOptions(model=folder, max_attention_window_size=size, **OPTIONS | options), None)
        return outline.unread[0].config.windows, outline.info().window, outline.info().max_model_len

    assert windows("qwen3", 30, kv_cache_tokens=36) == ((30, 30), 30, 512)
    assert windows("qwen3", 30, kv_cache_tokens=32) == ((30, 30), 30, 32)
    assert windows("qwen2", 30, kv_cache_tokens=36) == ((30, 20), 30, 512)
    assert windows("qwen2", 512, kv_cache_tokens=36) == ((None, 20), None, 36)
    drafts = {"model": tmp_path, "num_speculative_tokens": 1}
    assert windows("mistral", None, kv_cache_tokens=36, speculative_config=drafts) == ((20, 20), None, 36)
    with pytest.raises(InvalidInputError, match="raise kv_cache_tokens until it holds the window's 24"):
        windows("mistral", None, kv_cache_tokens=20, max_model_len=100)
    with pytest.raises(InvalidInputError, match="max_attention_window_size must be an integer from 1"):
        windows("mistral", 0)


def test_a_tree_of_drafts_is_refused(folder):
    with pytest.raises(InvalidInputError, match=r"a tree, which cannot go with a sliding window \(20 tokens\)"):
        LLM(folder, speculative_config={"method": "lookahead", "num_speculative_tokens": 2})
