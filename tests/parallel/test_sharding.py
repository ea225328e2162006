"""What each device holds, reads and sends, and what is refused."""

import contextlib
import re
from collections import Counter

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks import sharded_step
from jaxserve import LLM, CheckpointError, InvalidInputError
from jaxserve.bench import parallel as check
from jaxserve.config import EngineOptions
from jaxserve.errors import GenerationError
from jaxserve.models import fused, kinds, load_config, weights
from jaxserve.parallel import layers, rules
from jaxserve.parallel import mesh as meshes
from jaxserve.parallel.weights import Split
from jaxserve.runner.batch import Layout
from jaxserve.runner.memory import size_of
from tests.checkpoints import CONFIG, write_json, write_tiny_llama
from tests.parallel.conftest import SMALL
from tests.references import FOLDER
from tests.seq2seq.checkpoints import write_t5

pytestmark = pytest.mark.usefixtures("devices")
SHAPES = FOLDER.parents[1] / "benchmarks/shapes"


def mesh_of(size):
    return meshes.choose(EngineOptions(model="-", tensor_parallel_size=size), always=True)


def collectives(call):
    """In the program that XLA has compiled, with the shapes of their results."""
    text = call.program.compile(call.variant, *call.args).as_text()
    names = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-[a-z]+"
    return Counter((name, shape) for shape, name in re.findall(rf"= \(?(\w+\[[\d,]*\]).*? ({names})[-a-z]*\(", text))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"enable_lora": True, "quantization": "int8"}, marks=pytest.mark.slow),
        pytest.param({"speculative_config": {"method": "ngram", "num_speculative_tokens": 1}}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_step_has_two_all_reduces_a_layer_and_gathers_only_logits(folder, options):
    with LLM(folder, **SMALL, **options, tensor_parallel_size=4) as llm:
        runner = llm._engine._runner
        forward, sampler = runner.forward, runner._sampler
        step, *rest = forward.calls([Layout(2, len(sampler.last))], sampler.last)
        assert collectives(step) == {("all-reduce", "f32[2,256]"): 2 * CONFIG["num_hidden_layers"]}
        assert not any(map(collectives, rest))  # they copy pages, among other things
        (((name, shape), count),) = collectives(next(sampler.calls([2], forward.hidden, None))).items()
        assert (name, count) == ("all-gather", 1)
        assert shape in ("f32[2,512]", "f32[512,2]")
        plan = step.program.compile(step.variant, *step.args).memory_analysis()
        assert size_of(forward.cache) == 256 * 2 * 2 * 64 * 4  # tokens, layers, K and V, one head, float32
        assert plan.alias_size_in_bytes >= size_of(forward.cache)


def test_each_device_reads_and_holds_its_own_heads(folder, monkeypatch):
    unread, stored = kinds.open_model(folder, dtype="float32"), load_file(folder / "model.safetensors")
    monkeypatch.delattr(weights.Tensor, "read")  # which takes a whole tensor, as `read_into` does
    monkeypatch.setattr(weights._SafeTensor, "read_into", None)
    model = Split(unread, mesh_of(4)).load()
    q, k, v, out = (stored[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkvo")
    for shard in range(4):
        own, shared = slice(64 * shard, 64 * shard + 64), slice(shard // 2 * 64, shard // 2 * 64 + 64)
        for array, expected in (
            (model.layers[1].qkv.weight, np.concatenate([q[own], k[shared], v[shared]])),
            (model.layers[1].out.weight, out[:, own]),
            (model.head, stored["lm_head.weight"][128 * shard : 128 * shard + 128]),
        ):
            np.testing.assert_array_equal(array.get_value().addressable_data(shard), expected.astype(np.float32))
    assert fused.describe(model, "hopper") == "layers in XLA, since the fused ones have no all-reduce between shards"
    assert not fused.serves(model, "hopper", 8)


def test_a_file_that_is_cut_off_after_its_check_is_named(tmp_path):
    unread = kinds.open_model(write_tiny_llama(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(b"short")
    with pytest.raises(CheckpointError, match=r"model\.safetensors was cut off"):
        Split(unread, mesh_of(2)).load()


@pytest.mark.slow
def test_a_70b_shape_lowers_for_eight_cards():
    lowered = sharded_step.lower(str(SHAPES / "70b"), 8, 256)
    hidden, inner, vocab = 8192, 28672, 128256
    layer = hidden * (2 * hidden + 2 * 1024 + 3 * inner) // 8 + 2 * hidden
    assert lowered.weight_bytes == 2 * (80 * layer + vocab * hidden + vocab * hidden // 8 + hidden)
    assert lowered.token_bytes == 80 * 2 * 128 * 2
    assert lowered.operations.keys() == {"all_reduce", "mosaic_gpu"}
    assert lowered.operations["all_reduce"] == 160
    assert lowered.operations["mosaic_gpu"] >= 160  # each layer writes to the cache, and attends


@pytest.mark.parametrize(
    ("sizes", "quantization", "shards", "message"),
    [
        ((9, 3, 1536), None, 2, "9 attention heads and 3 KV heads. Choose 1 or 3$"),
        ((9, 3, 1536), None, 9, "intermediate_size of 1536. Choose 1 or 3$"),
        ((28, 4, 18944), None, 7, "28 attention heads and 4 KV heads. Choose 1, 2 or 4$"),
        ((32, 32, 11008), "int4_g128", 4, "width of 11008 into int4_g128's groups of 128. Choose 1 or 2$"),
        ((3, 3, 128), None, 3, "Choose 1$"),
    ],
)
def test_a_bad_size_is_refused_with_the_good_ones(tmp_path, sizes, quantization, shards, message):
    names = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
    write_json(tmp_path / "config.json", CONFIG | {"head_dim": 128} | dict(zip(names, sizes, strict=True)))
    with pytest.raises(InvalidInputError, match=message):
        rules.shard_config(load_config(tmp_path), quantization, shards)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3}, "4 attention heads and 2 KV heads. Choose 1, 2 or 4"),
        ({"tensor_parallel_size": 16}, "JAX sees 8 CPU devices"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size"),
        ({"gpu_device_ids": "0,1"}, "names 2 devices, but a tensor_parallel_size of 1 needs 1"),
        ({"gpu_device_ids": [8]}, "gpu_device_ids has 8, but JAX sees only"),
        ({"gpu_device_ids": "1, 1"}, "different ids"),
        ({"gpu_device_ids": "0,x"}, "each of gpu_device_ids"),
        ({"gpu_device_ids": ""}, "one or more"),
        ({"tensor_parallel_size": 2, "gpu_weights_percent": 0.5}, "gpu_weights_percent cannot be used with a tensor_"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_weight_is_opened(tmp_path, options, message):
    write_json(tmp_path / "config.json", CONFIG)
    with pytest.raises(InvalidInputError, match=message):
        LLM(tmp_path, skip_tokenizer_init=True, **options)


def test_an_encoder_decoder_is_refused(tmp_path):
    with pytest.raises(InvalidInputError, match=r"encoder-decoder model.* cannot be used with a tensor_parallel_size"):
        LLM(write_t5(tmp_path), skip_tokenizer_init=True, tensor_parallel_size=2)


def test_one_device_has_no_mesh():
    assert meshes.choose(EngineOptions(model="-")) is None
    assert meshes.choose(EngineOptions(model="-", gpu_device_ids=[0])) is None


def test_the_cache_is_sized_for_the_fullest_device():
    class Card:
        def __init__(self, limit, used):
            self.memory_stats = lambda: {"bytes_limit": limit, "bytes_in_use": used}

    class Mesh:
        local_devices, is_multi_process = (Card(80 << 30, 9 << 30), Card(70 << 30, 1 << 30)), False

    assert meshes.tightest_stats(Mesh) == {"bytes_limit": 70 << 30, "bytes_in_use": 9 << 30}


@pytest.mark.slow
@pytest.mark.parametrize("broken", [False, True])
def test_the_check_passes_unless_a_sum_is_left_out(folder, broken, capsys, monkeypatch):
    if broken:
        monkeypatch.setattr(layers.lax, "psum", lambda x, _: x)
    options = SMALL | {"max_num_batched_tokens": 16, "tensor_parallel_size": 2}
    jax.clear_caches()  # a layer's trace is kept
    with pytest.raises(GenerationError, match="differ from one device's") if broken else contextlib.nullcontext():
        check.benchmark(EngineOptions(model=str(folder), **options))
    jax.clear_caches()
    printed = capsys.readouterr().out
    assert re.search(r"a token for 1 request +[\d.]+ +[\d.]+", printed)
    assert ("8 of 8 greedy tokens" in printed) == ("The sharded results match" in printed) == (not broken)
