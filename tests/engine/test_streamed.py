"""`gpu_weights_percent` moves layers to the host, and changes no result."""

from types import SimpleNamespace

import jax
import pytest

from jaxserve import LLM, InvalidInputError, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine.outline import Outline
from jaxserve.models import streamed
from jaxserve.runner import memory
from tests.checkpoints import CONFIG, write_json, write_tiny_llama
from tests.runner.test_memory import SMALL, Card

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


def test_host_memory_that_cannot_be_pinned_is_refused_before_the_weights_load(tmp_path, monkeypatch):
    def outline(**options):
        return Outline(EngineOptions(model=tmp_path, load_format="dummy", kv_cache_tokens=16, **options), None)

    write_json(tmp_path / "config.json", CONFIG | {"hidden_size": 8192, "intermediate_size": 2**20})  # 48.4 GiB a layer
    monkeypatch.delenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", raising=False)
    monkeypatch.setattr(memory, "on_gpu", lambda: True)
    monkeypatch.setattr(memory, "device_stats", lambda: {"bytes_limit": 2**50, "bytes_in_use": 0})
    monkeypatch.setattr(memory, "host_bytes", lambda: 90 * memory.GIB)
    half = {"dtype": "bfloat16", "gpu_weights_percent": 0.5}
    outline(**half)
    with pytest.raises(InvalidInputError, match=r"gpu_weights_percent needs 96.8 GiB .* the host has only 90.0 GiB"):
        outline(**half | {"gpu_weights_percent": 0})
    with pytest.raises(InvalidInputError, match=r"48.4 GiB and kv_cache_host_memory_bytes needs 20.0 .*_LIMIT_GB=76 "):
        outline(**half, kv_cache_host_memory_bytes=20 * memory.GIB)
    with pytest.raises(InvalidInputError, match="and max_cpu_loras needs"):
        outline(**half, enable_lora=True, max_loras=1, max_lora_rank=1, max_cpu_loras=4096)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "76")
    outline(**half, kv_cache_host_memory_bytes=20 * memory.GIB)


def test_the_card_keeps_room_for_an_adapter_on_its_way_to_a_slot(tmp_path, monkeypatch):
    Card(monkeypatch, guess=0)
    folder = write_tiny_llama(tmp_path)
    plain, adapted = (
        Outline(EngineOptions(model=folder, **SMALL | options), None).runner
        for options in ({}, {"enable_lora": True, "max_loras": 1, "max_lora_rank": 64})
    )
    staged = adapted.adapters.stage(SimpleNamespace(factors={})).nbytes
    assert memory.size_of(plain.forward.cache) - memory.size_of(adapted.forward.cache) == pytest.approx(staged, 0.05)
