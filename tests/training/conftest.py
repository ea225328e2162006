import contextlib

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxserve import LLM, SamplingParams
from jaxserve.models import load_model
from jaxserve.runner.programs import compiles_so_far
from tests.checkpoints import of_family, write_tiny_llama
from tests.models.dense import Dense

SHAPE = of_family("llama", num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=1)
SMALL = {"kv_cache_tokens": 96, "block_size": 4, "max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 2}
PROMPT = [0, *range(300, 316)]


def greedy(count=6, **settings):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, **settings)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Two models of one shape."""
    return [write_tiny_llama(tmp_path_factory.mktemp("policy"), seed=seed, **SHAPE) for seed in (0, 1)]


@pytest.fixture(scope="session")
def models(folders):
    return [load_model(folder, dtype="float32") for folder in folders]


@pytest.fixture(scope="session")
def references(folders):
    return [Dense(folder) for folder in folders]


@pytest.fixture(scope="session")
def _llm(models):
    with LLM(models[0], **SMALL, kv_cache_host_memory_bytes=2**18) as llm:
        yield llm


@pytest.fixture
def llm(_llm, models):
    """It serves the first model, has a host tier, and has no tokenizer."""
    _llm.update_weights(models[0])
    _llm.wake_up()
    return _llm


@contextlib.contextmanager
def on_the_device():
    """Fails a block that compiles, or that moves an array to or from the host."""
    before = compiles_so_far()
    with jax.transfer_guard_host_to_device("disallow_explicit"), jax.transfer_guard_device_to_host("disallow_explicit"):
        yield
    assert compiles_so_far() == before


def logprobs_of(output):
    return np.array([entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)])


def errors_of(reference, prompt, tokens, logprobs):
    """How far each logprob is from that of a NumPy model which reads the whole text."""
    expected = log_softmax(reference.logits([*prompt, *tokens]), axis=1)[len(prompt) - 1 : -1]
    return np.abs(logprobs - expected[np.arange(len(tokens)), tokens])


def assert_made_by(reference, result, tolerance=1e-3):
    for output in result.outputs:
        assert errors_of(reference, result.prompt_token_ids, output.token_ids, logprobs_of(output)).max() < tolerance


def assert_changes_once(references, prompt, tokens, logprobs):
    """The first model made the first tokens, and the second made the rest from all of the text. Gives the place."""
    old, new = (errors_of(reference, prompt, tokens, logprobs) < 1e-3 for reference in references)
    place = int(old.argmin())
    assert place > 0 and new[place:].all()
    return place
