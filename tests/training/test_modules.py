"""An `LLM` that is made from a module."""

import dataclasses
import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxserve import LLM, InvalidInputError
from jaxserve.config import EngineOptions
from jaxserve.engine.outline import Outline
from jaxserve.models import load_model, token_logprobs
from jaxserve.runner.batch import Layout
from jaxserve.runner.memory import bytes_in_use
from tests.checkpoints import write_tiny_llama
from tests.references import FAMILIES, load_reference
from tests.references.adapters import MODELS, NEW_TOKENS, PROMPTS, SAVED
from tests.training.conftest import PROMPT, SHAPE, SMALL, assert_made_by, greedy, logprobs_of, on_the_device
from tests.vision_checkpoints import picture, write_tiny_vision


def test_with_no_tokenizer_it_takes_ids_alone(llm, references):
    [result] = llm.generate([PROMPT], greedy())
    assert_made_by(references[0], result)
    assert result.outputs[0].text == ""
    with pytest.raises(InvalidInputError, match="needs a tokenizer"):
        llm.generate("the water")


def test_float32_masters_are_served_in_bfloat16_with_the_callers_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    deep = SHAPE | {"num_hidden_layers": 11}  # as text, layer 10 sorts before layer 2
    folders = [write_tiny_llama(tmp_path / str(seed), seed=seed, **deep) for seed in (0, 1)]
    wide = load_model(folders[1], dtype="float32")
    tokenizer, masters = AutoTokenizer.from_pretrained(folders[0]), load_model(folders[0], dtype="float32")
    tokenizer("the water was", truncation=True, max_length=2)  # which it remembers
    narrow, watched = load_model(folders[1], dtype="bfloat16"), weakref.ref(masters.embedding.get_value())
    with LLM(masters, tokenizer=tokenizer, dtype="bfloat16", **SMALL) as llm:
        del masters
        gc.collect()
        assert watched() is None
        for given in (wide, narrow):
            with on_the_device():
                llm.update_weights(given)
            served = llm._engine.runner.weights[0].arrays
            assert {array.dtype.name for array in served} == {"bfloat16"}
            jax.tree.map(np.testing.assert_array_equal, served, jax.tree.leaves(nnx.state(narrow)))
        assert tokenizer.backend_tokenizer.truncation["max_length"] == 2
        assert llm._tokenizer.encode("the water was") == tokenizer.encode("the water was")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revision": "main"}, "revision cannot be used with a module"),
        ({"load_format": "dummy"}, "load_format cannot be used with a module"),
        ({"quantization": "fp8"}, "quantization cannot be used with a module"),
        ({"gpu_weights_percent": 0.5}, "gpu_weights_percent cannot be used with a module"),
        ({"max_attention_window_size": 8}, "max_attention_window_size cannot be used with a module"),
        ({"sink_token_length": 2}, "sink_token_length cannot be used with a module"),
        ({"tokenizer": 5}, "tokenizer must be a hub name, a folder, or a fast tokenizer"),
        ({"tokenizer": "x", "skip_tokenizer_init": True}, "tokenizer cannot be given with skip_tokenizer_init"),
        ({"tensor_parallel_size": 3}, "tensor_parallel_size is 3"),
        ({"dtype": "int8"}, "dtype must be"),
    ],
)
def test_options_that_do_not_apply_are_refused(models, options, message):
    with pytest.raises(InvalidInputError, match=message):
        LLM(models[0], **options)


def test_what_the_engine_would_not_run_is_refused(models):
    with pytest.raises(InvalidInputError, match="model must be a hub name, a folder, or a module"):
        LLM(nnx.state(models[0]))
    extended = nnx.clone(models[0])
    extended.value_head = nnx.Param(extended.norm.weight[...])
    with pytest.raises(InvalidInputError, match="an unknown 'value_head'"):
        LLM(extended, **SMALL)


def test_it_is_served_no_longer_than_its_windows_and_rope_were_set_for(folders):
    short = load_model(folders[0], max_model_len=40)
    with pytest.raises(InvalidInputError, match="the module is set for 40: give load_model the same"):
        LLM(short, max_model_len=41)
    with LLM(short, kv_cache_tokens=64) as llm:
        assert llm._engine.info.max_model_len == 40


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "phi3", "longrope_long"])
def test_each_family_equals_transformers(tmp_path, name):
    (overrides, length), case = FAMILIES[name], load_reference("families")["cases"][name]
    model = load_model(write_tiny_llama(tmp_path, **overrides), max_model_len=length)
    with LLM(model, **SMALL | {"max_model_len": 113, "kv_cache_tokens": 128}) as llm:
        [output] = llm.generate([case["prompt_token_ids"]], greedy(len(case["token_ids"])))[0].outputs
    assert output.token_ids == case["token_ids"]
    np.testing.assert_allclose(logprobs_of(output), case["logprobs"], atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int4", "fp8"])
def test_a_quantised_module_serves_as_its_checkpoint_does(folders, quantization):
    first, second = (load_model(folder, quantization=quantization) for folder in folders)
    with LLM(folders[1], quantization=quantization, **SMALL) as plain, LLM(first, tokenizer=folders[1], **SMALL) as llm:
        llm.update_weights(second)
        assert llm.generate([PROMPT], greedy())[0].outputs == plain.generate([PROMPT], greedy())[0].outputs
    with pytest.raises(InvalidInputError, match="the module was quantised for float32"):
        LLM(first, dtype="bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_module_with_a_vision_tower_serves_images_after_a_sleep(tmp_path, size):
    folder, options = write_tiny_vision(tmp_path), {"kv_cache_tokens": 256, "max_num_batched_tokens": 8}
    prompt = {"prompt": "<image> the water", "multi_modal_data": {"image": picture(0)}}
    with LLM(folder, **options) as plain:
        [expected] = plain.generate(prompt, greedy())[0].outputs
    with LLM(load_model(folder), tokenizer=folder, tensor_parallel_size=size, **options) as llm:
        llm.sleep()
        llm.wake_up()
        [output] = llm.generate(prompt, greedy())[0].outputs
    np.testing.assert_allclose(logprobs_of(output), logprobs_of(expected), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_adapters_outlast_an_update_and_a_sleep(tmp_path):
    model, params = load_model(MODELS["llama"](tmp_path)), greedy(NEW_TOKENS)
    other = jax.tree.map(lambda weight: weight / 2, model)
    with LLM(other, lora_modules={"a": SAVED / "all"}, **SMALL | {"kv_cache_tokens": 256, "max_model_len": 200}) as llm:
        llm.generate([PROMPTS[0]], params, adapter="a")
        llm.sleep(level=2)
        llm.update_weights(model)
        llm.wake_up()
        [output] = llm.generate([PROMPTS[0]], params, adapter="a")[0].outputs
    case = load_reference("adapters")["all"][0]
    np.testing.assert_allclose(logprobs_of(output), case["logprobs"], atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "fp8", "int4"])
def test_on_hopper_a_module_has_the_step_of_its_checkpoint(tmp_path, quantization):
    """So the fused layers read the weights as `load_model` gives them, and an update need not rearrange any."""
    folder = write_tiny_llama(tmp_path)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "kv_cache_tokens": 512, "dtype": "bfloat16"}

    def lowered(module, **options):
        runner = Outline(EngineOptions(model=folder, **sizes, **options), None, module).runner
        if module:
            runner.reloader.begin(module)
        runner.attach(dataclasses.replace(runner.forward.cache, implementation="hopper"), None, 64)
        assert runner.forward.describe().startswith("fused layers")
        [(program, variant, arguments)] = runner.forward._step_calls([Layout(16, 4)], np.zeros(4, np.int32))
        traced = program.trace(variant, *arguments)
        assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
        return re.sub("0x[0-9a-f]+", "", str(traced.jaxpr))

    module = load_model(folder, dtype="bfloat16" if quantization else "float32", quantization=quantization)
    assert lowered(module) == lowered(None, quantization=quantization)


@pytest.mark.gpu
def test_on_a_gpu_the_memory_comes_back_and_the_kernels_read_the_new_weights(tmp_path):
    folders = [write_tiny_llama(tmp_path / str(seed), seed=seed) for seed in (0, 1)]
    (first, masters), tokens = (load_model(folder, dtype="float32") for folder in folders), 2**18
    options = {"dtype": "bfloat16", "kv_cache_tokens": tokens, "max_num_batched_tokens": 32}
    with LLM(folders[1], skip_tokenizer_init=True, **options) as plain:
        [expected] = plain.generate([PROMPT], greedy(64))[0].outputs
    with LLM(first, **options) as llm:
        llm.generate([PROMPT], greedy())
        with on_the_device():
            awake = bytes_in_use()
            llm.sleep(level=2)
            assert awake - bytes_in_use() >= tokens * 1024
        others = jax.block_until_ready(jax.tree.map(jnp.copy, first))  # so that weights and cache get other addresses
        with on_the_device():
            llm.update_weights(masters)
            llm.wake_up()
        del others
        [output] = llm.generate([PROMPT], greedy(64))[0].outputs
    assert output == expected
    text = [PROMPT + output.token_ids]
    exact, narrow = (np.asarray(token_logprobs(masters, text, dtype=d))[0, len(PROMPT) :] for d in (None, "bfloat16"))
    assert np.linalg.norm(logprobs_of(output) - exact) <= 1.5 * np.linalg.norm(narrow - exact)
    gradients = jax.grad(lambda model: token_logprobs(model, text, dtype="bfloat16").sum())(masters)
    assert all(0 < np.linalg.norm(gradient) < np.inf for gradient in jax.tree.leaves(gradients))


@pytest.mark.slow
def test_a_deterministic_engine_scores_its_rollout_exactly_after_an_update(models):
    with LLM(models[0], dtype="bfloat16", deterministic=True, **SMALL | {"max_num_batched_tokens": 8}) as llm:
        llm.sleep(level=2)
        llm.update_weights(models[1])
        llm.wake_up()
        [output] = llm.generate([PROMPT], greedy())[0].outputs
        [scored] = llm.generate([PROMPT + output.token_ids], greedy(1, prompt_logprobs=0))
    again = [entry[token].logprob for token, entry in zip(output.token_ids, scored.prompt_logprobs[-6:], strict=True)]
    assert again == logprobs_of(output).tolist()
    exact = np.asarray(token_logprobs(models[1], [PROMPT + output.token_ids]))[0, -6:]
    np.testing.assert_allclose(again, exact, atol=0.2)
