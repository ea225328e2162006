"""Pages go to the host and come back, and no result shows it."""

import jax
import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.errors import InvalidInputError
from jaxserve.request import Request, Retention
from tests.engine import heads
from tests.engine.conftest import SMALL, preempting
from tests.engine.test_speculation import assert_same, greedy, speculating
from tests.models.dense import Dense

TIERED = SMALL | {"kv_cache_tokens": 96, "block_size": 4, "max_num_batched_tokens": 8, "max_model_len": 64}
TIERED |= {"kv_cache_host_memory_bytes": 2**21}
PROMPTS = np.random.default_rng(0).integers(5, 300, (6, 49)).tolist()


@pytest.fixture(scope="module")
def tiered(tiny_folder):
    with LLM(tiny_folder, **TIERED) as llm:
        yield llm


def there_and_back(llm, params, prompt=PROMPTS[0]):
    """The prompt's results from the device's cache, and from the host's."""
    llm.generate([prompt], params)
    [before] = llm.generate([prompt], params)
    for other in PROMPTS[1:4]:
        llm.generate([other], greedy(1))
    loaded = llm._engine.stats().loaded_pages
    [after] = llm.generate([prompt], params)
    assert llm._engine.stats().loaded_pages > loaded and after.num_cached_tokens == before.num_cached_tokens == 48
    return before, after


def test_an_evicted_prefix_comes_back(tiered, tiny_folder):
    before, after = there_and_back(tiered, greedy(8, logprobs=2, ignore_eos=True))
    assert after.outputs == before.outputs
    assert after.outputs[0].token_ids == heads.greedy(Dense(tiny_folder), PROMPTS[0], 8)[49:]


def test_a_scatter_needs_nothing_more_from_the_host(tiered, monkeypatch):
    """Its list of pages would queue on the link behind every block that is still to come."""
    paging, lists = tiered._engine.runner.paging, []
    scatter = paging._scatter
    monkeypatch.setattr(paging, "_scatter", lambda *given: lists.append(given[-1]) or scatter(*given))
    there_and_back(tiered, greedy(1), [*PROMPTS[0][1:], 7])
    assert len(lists) > 1 and all(isinstance(pages, jax.Array) for pages in lists)


def test_preempted_requests_come_back(tiered, tiny_llm):
    prompts, params = [prompt[:20] for prompt in PROMPTS[4:]] + [[9] * 20], greedy(40, logprobs=0, ignore_eos=True)
    loaded = tiered._engine.stats().loaded_pages
    with preempting(tiered):
        assert_same(tiered.generate(prompts, params), tiny_llm.generate(prompts, params))
    assert tiered._engine.stats().loaded_pages > loaded


def test_a_nan_on_the_host_fails_no_request_and_is_forgotten(tiered):
    prompt, params, mover = PROMPTS[0][::-1], greedy(4, ignore_eos=True), tiered._engine.mover
    [expected] = tiered.generate([prompt], params)
    tiered.generate(PROMPTS[1:4], greedy(1))
    kept, stats = dict(mover._host), tiered._engine.stats()
    spoilt = tiered._engine._runner.paging.block([np.full_like(array, np.nan) for array in kept[0].numpy()])
    mover._host.update(dict.fromkeys(kept, spoilt))
    [result] = tiered.generate([prompt], params)
    mover._host.update({index: kept[index] for index, block in mover._host.items() if block is spoilt})
    assert result.outputs == expected.outputs and tiered._engine.stats().loaded_pages > stats.loaded_pages
    assert tiered._engine.stats().cached_host_pages < stats.cached_host_pages + (
        tiered._engine.stats().stored_pages - stats.stored_pages
    )


def test_a_retention_priority_keeps_a_prefix_on_the_device_for_its_time(tiered, monkeypatch):
    engine, now = tiered._engine, [1000.0]
    monkeypatch.setattr("jaxserve.engine.core.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    prompt, kept = [7] * 33, (Retention(0, None, 90, 60),)
    engine.submit([Request(request_id="kept", prompt_token_ids=prompt, params=greedy(1), retention=kept)])
    while engine.busy:
        engine.step()
    for seconds, loads in ((59, 0), (2, 8)):
        now[0] += seconds
        for other in PROMPTS[1:4]:
            tiered.generate([other], greedy(1))
        before = engine.stats().loaded_pages
        assert tiered.generate([prompt], greedy(1))[0].num_cached_tokens == 32
        assert engine.stats().loaded_pages - before == loads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"kv_cache_host_memory_bytes": 10}, "one page of the cache takes"),
        ({"kv_cache_host_memory_bytes": 2**60}, "the host has only"),
        ({"kv_cache_host_memory_bytes": -1}, "must be an integer"),
    ],
)
def test_what_cannot_work_is_refused(tiny_folder, options, message):
    with pytest.raises(InvalidInputError, match=f"kv_cache_host_memory_bytes .*{message}"):
        LLM(tiny_folder, **TIERED | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "params"),
    [
        ({"kv_cache_dtype": "fp8"}, {}),
        ({"dtype": "bfloat16"}, {"n": 2, "temperature": 1, "seed": 1}),
        ({"max_attention_window_size": 12, "sink_token_length": 3, "kv_cache_tokens": 40}, {"repetition_penalty": 1.5}),
        ({"batch_scheduler_policy": "guaranteed_no_evict"}, {"no_repeat_ngram_size": 1}),
    ],
    ids=str,
)
def test_with_other_features(tiny_folder, options, params):
    with LLM(tiny_folder, **TIERED | options) as llm:
        params = SamplingParams(**{"temperature": 0, "max_tokens": 3, "logprobs": 2, "ignore_eos": True} | params)
        before, after = there_and_back(llm, params)
    assert after.outputs == before.outputs


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_what_a_proposer_reads_travels_too(tiny_folder, method):
    config, prompt = {"model": str(tiny_folder)} if method == "draft_model" else {}, [300, 301, 302] * 16 + [300]
    params = greedy(10, ignore_eos=True, logit_bias=None if config else dict.fromkeys(prompt, 14.0), logprobs=1)
    with speculating(tiny_folder, TIERED, method=method, num_speculative_tokens=2, **config) as llm:
        before, after = there_and_back(llm, params, prompt)
    assert after.outputs == before.outputs and after.outputs[0].num_accepted_tokens > 0


@pytest.mark.slow
def test_nothing_compiles_after_a_warm_start(tiny_folder):
    jax.clear_caches()
    with LLM(tiny_folder, **TIERED) as llm:
        llm._engine.warm_up()
        there_and_back(llm, greedy(2))
        assert llm._engine.stats().compiles_since_ready == 0
