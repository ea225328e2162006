import jax
import numpy as np
import pytest

from jaxserve import SamplingParams
from tests.checkpoints import write_tiny_llama

GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
PROMPTS = [[0, *range(300, 339)], [0, 310, 420, 333], [0, *[350, 360, 370, 380] * 5]]
SMALL = {"dtype": "float32", "kv_cache_tokens": 256, "max_num_seqs": 2, "max_num_batched_tokens": 2}  # one bucket
ROOMY = SMALL | {"max_num_seqs": 4, "max_num_batched_tokens": 16}


@pytest.fixture
def devices():
    """tests/conftest.py asks JAX for eight CPU devices."""
    if jax.default_backend() != "cpu":
        pytest.skip("needs JAX_PLATFORMS=cpu")
    assert jax.device_count() == 8


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """It has four heads, and two KV heads."""
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


def logprobs_of(output):
    return [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]


def assert_recorded(results, cases):
    for result, case in zip(results, cases, strict=True):
        assert result.outputs[0].token_ids == case["token_ids"]
        np.testing.assert_allclose(logprobs_of(result.outputs[0]), case["logprobs"], atol=1e-3, rtol=0)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert [one.token_ids for one in result.outputs] == [one.token_ids for one in wanted.outputs]
        for output, other in zip(result.outputs, wanted.outputs, strict=True):
            if other.logprobs:
                np.testing.assert_allclose(logprobs_of(output), logprobs_of(other), atol=1e-3, rtol=0)
