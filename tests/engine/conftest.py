import contextlib

import jax.numpy as jnp
import pytest

from jaxserve import LLM
from jaxserve.runner import guides
from tests.checkpoints import write_tiny_llama

SMALL = {"dtype": "float32", "kv_cache_tokens": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 32}


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_llm(tiny_folder):
    with LLM(tiny_folder, **SMALL) as llm:
        yield llm


def favour_successor(logits, token_ids, length, prompt_length, argument):
    """Raises the token after the last one, by more as the output grows."""
    return logits.at[token_ids[length - 1] + 1].add(argument * (length - prompt_length))


def flatten(logits, token_ids, length, prompt_length, argument):
    return jnp.clip(logits, -argument, argument) + logits / 4


@pytest.fixture(scope="session")
def crowded_llm(tiny_folder):
    """Cuts prompts into chunks, and preempts as soon as a few requests run together."""
    options = {"kv_cache_tokens": 96, "block_size": 4, "max_num_batched_tokens": 8}
    with LLM(tiny_folder, **SMALL | options, logits_processors=[favour_successor, flatten]) as llm:
        yield llm


@pytest.fixture
def pooled(monkeypatch):
    """The places of the masks in each call of the threads, which few rows are made to use."""
    calls = []

    def noting(threads, work, masks, fill=guides.fill_next_token_bitmask_par):
        calls.append([place for _, place in work])
        fill(threads, work, masks)

    monkeypatch.setattr(guides, "fill_next_token_bitmask_par", noting)
    monkeypatch.setattr(guides, "_FEW_MASKS", 4)
    return calls


@contextlib.contextmanager
def preempting(llm):
    """Checks that the block was preempted, and that it left nothing behind."""
    before = llm._engine.stats().preemptions
    yield
    stats = llm._engine.stats()
    assert stats.preemptions > before
    assert (stats.free_pages, stats.running_requests, stats.waiting_requests) == (stats.total_pages, 0, 0)
