"""`gpu_weights_percent` moves layers to the host, and changes no result."""

import jax
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.models import streamed
from jaxserve.runner import memory
from tests.checkpoints import write_tiny_llama

PROMPTS = [list(range(5, 45)), [7, 8, 9]]


@pytest.mark.parametrize(("fraction", "hosted"), [(1, []), (0.7, [2, 5, 9]), (0.99, [9]), (0, list(range(10)))])
def test_at_most_the_fraction_stays_and_the_rest_is_spread(fraction, hosted):
    assert sorted(streamed.hosted_layers(10, fraction)) == hosted


def test_each_copy_begins_one_hosted_layer_ahead(monkeypatch):
    began = []
    monkeypatch.setattr(streamed, "_fetch", lambda layer, x: (began.append((layer, x)) or layer.upper(), x))
    stream = streamed.Stream("abcde", [1, 2, 4])
    assert [stream.take(index, index)[0] for index in range(5)] == list("aBCdE")
    assert began == [("b", 0), ("c", 1), ("e", 2)]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32"},
        pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.gpu),
        pytest.param({"dtype": "bfloat16", "quantization": "int4"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_the_results_are_the_same(tmp_path, options):
    folder, found = write_tiny_llama(tmp_path, num_hidden_layers=3), {}
    for fraction in (1, 0.4):
        sizes = {"kv_cache_tokens": 256, "max_num_seqs": 2, "max_num_batched_tokens": 2}
        with LLM(folder, gpu_weights_percent=fraction, **sizes, **options) as llm:
            results = llm.generate(PROMPTS, SamplingParams(max_tokens=8, temperature=0, logprobs=2))
            weights = llm._engine._runner.weights[0]
            hosted = [array for array in weights.arrays if array.sharding.memory_kind == "pinned_host"]
            found[fraction] = [result.outputs for result in results], memory.size_of(hosted)
            layer = memory.size_of([leaf for leaf in jax.tree.leaves(weights.outline.layers[0]) if leaf.ndim > 1])
    assert found[1][1] == 0 and found[0.4] == (found[1][0], 2 * layer)
