"""A model with a sliding window, through the whole engine."""

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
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
    with LLM(folder, **OPTIONS, kv_cache_tokens=120) as llm:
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


def test_a_tree_of_drafts_is_refused(folder):
    with pytest.raises(InvalidInputError, match=r"a tree, which cannot go with a sliding window \(20 tokens\)"):
        LLM(folder, speculative_config={"method": "lookahead", "num_speculative_tokens": 2})
