"""Sharded engines against transformers' and PEFT's recorded answers, and against one device."""

import dataclasses
import logging

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, SamplingParams
from jaxserve.convert import write_converted
from jaxserve.runner.programs import Program, compiles_so_far
from tests.checkpoints import of_family, write_json, write_tiny_llama
from tests.conftest import SMOLLM
from tests.engine import heads
from tests.engine.conftest import preempting
from tests.models.dense import Dense
from tests.parallel.conftest import GREEDY, PROMPTS, ROOMY, SMALL, assert_recorded, assert_same, logprobs_of
from tests.references import FOLDER, adapters, load_reference, vision
from tests.runner import test_store
from tests.vision_checkpoints import write_tiny_vision

pytestmark = pytest.mark.usefixtures("devices")
slow = pytest.mark.slow
without_jaxs_own_cache = pytest.fixture(test_store.without_jaxs_own_cache.__wrapped__)
LONGER = dataclasses.replace(GREEDY, max_tokens=32)


def generated(folder, shards, prompts=PROMPTS, params=GREEDY, adapter=None, **options):
    with LLM(folder, **SMALL | options, tensor_parallel_size=shards) as llm:
        return llm.generate(prompts, params, adapter=adapter)


def write_adapter(folder, model):
    """For every projection."""
    random, tensors = np.random.default_rng(0), {}
    for name, weight in load_file(model / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            module, (outputs, inputs) = "base_model.model." + name.removesuffix("weight"), weight.shape
            tensors[module + "lora_A.weight"] = random.standard_normal((4, inputs), np.float32) / inputs**0.5
            tensors[module + "lora_B.weight"] = random.standard_normal((outputs, 4), np.float32) / 8
    save_file(tensors, folder / "adapter_model.safetensors")
    write_json(
        folder / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": "all-linear"}
    )
    return folder


@pytest.mark.parametrize("shards", [pytest.param(2, marks=slow), 4])
def test_greedy_output_equals_transformers(folder, shards):
    """Four shards have each KV head twice."""
    cases = load_reference("tiny")["cases"][:3]
    assert_recorded(generated(folder, shards, [case["prompt_token_ids"] for case in cases], LONGER), cases)


@slow
@pytest.mark.hub
def test_smollm2_on_three_shards_equals_transformers():
    cases = load_reference("smollm2")["cases"]
    options = {"kv_cache_tokens": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 8}
    assert_recorded(generated(SMOLLM, 3, [case["prompt_token_ids"] for case in cases], LONGER, **options), cases)


def test_adapters_equal_pefts(tmp_path):
    reference, names = load_reference("adapters"), ["all", "none", "patterns"]
    options = {"lora_modules": {name: adapters.SAVED / name for name in names[::2]}, "max_loras": 1, "max_lora_rank": 8}
    chosen = [None if name == "none" else name for name in names]
    results = generated(adapters.MODELS["llama"](tmp_path), 2, adapters.PROMPTS, adapter=chosen, **options)
    assert_recorded(results, [reference[name][index] for index, name in enumerate(names)])


@slow
@pytest.mark.parametrize("shards", [2, 4])
def test_an_adapter_beside_quantised_weights_and_biases(tmp_path, shards):
    model = write_tiny_llama(tmp_path / "model", attention_bias=True, mlp_bias=True)
    options = {"lora_modules": {"a": write_adapter(tmp_path, model)}, "quantization": "int8"}
    options |= {"prompts": [PROMPTS[1]] * 2, "adapter": ["a", None]}
    expected = generated(model, 1, **options)
    assert expected[0].outputs[0].token_ids != expected[1].outputs[0].token_ids
    assert_same(generated(model, shards, **options), expected)


@slow
@pytest.mark.parametrize(
    "options",
    [{"quantization": "int4"}, {"kv_cache_dtype": "fp8"}, {"load_format": "dummy"}],
    ids=str,
)
def test_rounding_is_that_of_one_device(tmp_path, options):
    model = write_tiny_llama(tmp_path, intermediate_size=512)
    expected = generated(model, 1, **options)
    for shards in (2, 4):
        assert_same(generated(model, shards, **options), expected)


@slow
@pytest.mark.parametrize("shards", [2, 4])
def test_fp8_rounds_a_token_by_the_largest_of_all_its_inputs(folder, shards):
    """Now and then a sum's last bit tips an activation to the next FP8 value. Other scales would change all of them."""
    options = {"prompts": [[token] for token in range(300, 308)], "quantization": "fp8"}
    options["params"] = dataclasses.replace(GREEDY, max_tokens=2)
    ours, expected = ([one.outputs[0] for one in generated(folder, size, **options)] for size in (shards, 1))
    assert [output.token_ids for output in ours] == [output.token_ids for output in expected]
    assert np.median(np.abs(np.subtract(list(map(logprobs_of, ours)), list(map(logprobs_of, expected))))) < 1e-5


@slow
@pytest.mark.parametrize(
    "case",
    [
        *("awq_g32_qwen2", "gptq_ordered", "gptq_v2_phi3", "gptq_int8", "autogptq_own_orders", "autogptq_int8_rows"),
        *("w4a16_ordered", "w8a8_qwen2", "fp8_static", "fp8_dynamic", "fp8_blocks"),
    ],
)
def test_quantised_checkpoints_give_their_librarys_logits(case):
    recorded = np.load(FOLDER / "quantized" / case / "answers.npz")
    params = SamplingParams(max_tokens=1, prompt_logits=True)
    (result,) = generated(
        FOLDER / "quantized" / case, 2, [recorded["tokens"].tolist()], params, skip_tokenizer_init=True
    )
    expected = recorded["with_rounded_activations" if case in ("fp8_static", "fp8_dynamic") else "logits"]
    np.testing.assert_allclose(result.prompt_logits, expected, atol=1e-4)


@slow
@pytest.mark.parametrize(
    "config",
    [
        of_family("phi3", num_attention_heads=4, num_key_value_heads=2),
        of_family("qwen3", tie_word_embeddings=True),
        of_family("mistral", sliding_window=8, vocab_size=513),
    ],
    ids=["joined projections", "QK norm and a tied head", "a window and an odd vocabulary"],
)
def test_other_families(tmp_path, config):
    model = write_tiny_llama(tmp_path, **config)
    assert_same(generated(model, 2), generated(model, 1))


@slow
def test_a_converted_folder(folder, tmp_path):
    write_converted(folder, tmp_path / "converted", quantization="int4")
    assert_same(generated(tmp_path / "converted", 2), generated(folder, 1, quantization="int4"))


@slow
@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.parametrize("method", ["ngram", "lookahead", "draft_model", "medusa", "eagle3"])
def test_drafts_are_accepted_and_change_nothing(folder, tmp_path, method, shards):
    dense, prompt, config = Dense(folder), PROMPTS[1], {"method": method, "num_speculative_tokens": 2}
    text = heads.greedy(dense, prompt, 32)
    if method in ("medusa", "eagle3"):
        write = heads.write_medusa if method == "medusa" else heads.write_eagle
        config["model"] = write(tmp_path, dense, text, len(prompt), 2)
    elif method == "draft_model":
        config["model"] = folder
    with LLM(
        folder, **ROOMY | {"max_num_batched_tokens": 32}, tensor_parallel_size=shards, speculative_config=config
    ) as llm:
        llm._engine._runner.speculator.pace._costs[:] = 0  # these drafts cost as much as the model
        # The second repeats itself, so that drafts can be found in its text.
        repeating = dataclasses.replace(LONGER, allowed_token_ids=[300, 301])
        first, second = llm.generate([prompt, prompt], [LONGER, repeating])
    assert first.outputs[0].token_ids == text[len(prompt) :]
    logits = dense.logits(prompt + second.outputs[0].token_ids)[len(prompt) - 1 : -1, 300:302]
    assert second.outputs[0].token_ids == (300 + logits.argmax(axis=1)).tolist()
    assert (first if "model" in config else second).outputs[0].num_accepted_tokens > 0


@slow
def test_images_equal_transformers(tmp_path):
    options = ROOMY | {"max_num_images": 3}
    results = generated(write_tiny_vision(tmp_path), 2, list(map(vision.prompt_of, vision.CASES)), **options)
    assert_recorded(results, load_reference("vision")["smolvlm"]["cases"])


@slow
def test_forks_samplers_and_preemption_and_nothing_compiles_once_warm(folder):
    params = [
        SamplingParams(n=2, seed=1, max_tokens=16, repetition_penalty=1.3, logprobs=0),
        SamplingParams(n=2, best_of=2, max_tokens=8, use_beam_search=True),
        SamplingParams(seed=2, max_tokens=24, mirostat_mode=2, bad_words_ids=[[300, 301]]),
    ]
    options = ROOMY | {"kv_cache_tokens": 80, "block_size": 4, "max_num_batched_tokens": 4}
    with LLM(folder, **options, tensor_parallel_size=2) as llm, preempting(llm):
        llm._engine.warm_up()
        before = compiles_so_far()
        results = llm.generate(PROMPTS, params)
        assert compiles_so_far() == before
    assert_same(results, generated(folder, 1, params=params, **options))


@slow
@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "num_speculative_tokens": 1}], ids=["plain", "ngram"])
def test_evicted_pages_of_every_shard_come_back_from_the_host(folder, drafts):
    case = max(load_reference("tiny")["cases"], key=lambda case: len(case["prompt_token_ids"]))
    prompt, tokens = case["prompt_token_ids"], len(case["prompt_token_ids"]) + 48
    options = {"kv_cache_tokens": tokens, "kv_cache_host_memory_bytes": 2 << 20, "speculative_config": drafts}
    with LLM(folder, **SMALL | options, tensor_parallel_size=4) as llm:
        llm.generate([prompt], GREEDY)
        llm.generate([[7] * (tokens - 16)], GREEDY)
        (again,) = llm.generate([prompt], LONGER)
        stats = llm._engine.stats()
    assert_recorded([again], [case])
    assert again.num_cached_tokens > 0 and stats.loaded_pages > 0
    assert stats.total_host_pages * 16 * 4096 <= 2 << 20  # a token has 1 KiB on each shard


@slow
@pytest.mark.parametrize("ids", [[5], [2, 7]])
def test_gpu_device_ids_choose_the_devices(folder, ids, caplog):
    case, before = load_reference("tiny")["cases"][0], jax.live_arrays()
    with caplog.at_level(logging.INFO), LLM(folder, **SMALL, tensor_parallel_size=len(ids), gpu_device_ids=ids) as llm:
        assert_recorded(llm.generate([case["prompt_token_ids"]], LONGER), [case])
        made = [array for array in jax.live_arrays() if not any(array is old for old in before)]
        assert {device.id for array in made for device in array.devices()} == set(ids)
    assert f"on a mesh of {len(ids)} x cpu" in caplog.text


@slow
@pytest.mark.usefixtures("without_jaxs_own_cache")
def test_stored_programs_serve_the_same_mesh_alone(folder, tmp_path):
    def run(**options):
        before = Program.built
        results = generated(folder, 2, PROMPTS[1:2], compile_cache_dir=tmp_path / "programs", **options)
        return results, Program.built - before

    (first, built), (second, again), (third, elsewhere) = run(), run(), run(gpu_device_ids=[2, 3])
    assert built > 0
    assert (again, elsewhere) == (0, built)
    assert_same(second + third, first * 2)
