"""The pass without a cache, against transformers' recorded answers, the engine, NumPy and finite differences."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxserve import InvalidInputError, SamplingParams
from jaxserve.models import differentiable, hidden_states, load_model, token_logprobs
from jaxserve.models.loading import open_model
from tests.checkpoints import write_tiny_llama
from tests.models.dense import Dense
from tests.models.stepping import relative_error
from tests.models.test_llama import sequences_of
from tests.references import FAMILIES, SAMPLED, VARIANTS, load_reference
from tests.test_docs import ROOT
from tests.training.conftest import PROMPT, greedy, logprobs_of

QUICK = ("qwen2", "qwen3", "longrope_long")  # windows, biases, QK norm, partial rotation and a tied head
TEXTS = np.random.default_rng(0).integers(3, 500, (3, 23))
MASK = np.array([np.arange(23) < 15, np.arange(23) >= 4, np.arange(23) % 5 != 2])


def slow_unless(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture
def small_slices(monkeypatch):
    """Of 5 positions of `TEXTS` for attention, and one for the logits."""
    monkeypatch.setattr(differentiable, "_SLICE_VALUES", 5 * 3 * 4 * 23)


@pytest.mark.parametrize("name", slow_unless(QUICK, [*FAMILIES, *VARIANTS]))
def test_each_family_equals_transformers(tmp_path, name):
    overrides, length = FAMILIES.get(name) or (VARIANTS[name], None)
    case = (load_reference("families")["cases"] if name in FAMILIES else load_reference("variants"))[name]
    model = load_model(write_tiny_llama(tmp_path, **overrides), dtype="float32", max_model_len=length)
    logprobs = np.asarray(token_logprobs(model, sequences_of([case])))
    np.testing.assert_allclose(logprobs[0, -len(case["token_ids"]) :], case["logprobs"], atol=1e-3, rtol=0)


def test_it_equals_the_engine(llm, models):
    [result] = llm.generate([PROMPT], greedy(prompt_logprobs=0))
    scored = [entry[token].logprob for token, entry in zip(PROMPT[1:], result.prompt_logprobs[1:], strict=True)]
    [logprobs] = np.asarray(token_logprobs(models[0], [PROMPT + result.outputs[0].token_ids]))
    np.testing.assert_allclose(logprobs, [0, *scored, *logprobs_of(result.outputs[0])], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_with_a_temperature_it_equals_the_engines_processed_logprobs(llm, models):
    params = SamplingParams(temperature=0.6, seed=0, ignore_eos=True, logprobs=0, logprobs_mode="processed_logprobs")
    [output] = llm.generate([PROMPT], params)[0].outputs
    [logprobs] = np.asarray(token_logprobs(models[0], [PROMPT + output.token_ids], temperature=0.6))
    np.testing.assert_allclose(logprobs[len(PROMPT) :], logprobs_of(output), atol=1e-3, rtol=0)


def dense_logprobs(dense, temperature=1):
    """Of each of `TEXTS` alone, without its padding."""
    expected = np.zeros(TEXTS.shape)
    for row, text, real in zip(expected, TEXTS, MASK, strict=True):
        logprobs = log_softmax(dense.logits(text[real]) / temperature, axis=1)
        row[real.nonzero()[0][1:]] = logprobs[np.arange(real.sum() - 1), text[real][1:]]
    return expected


def test_padding_may_be_anywhere_and_hold_any_id(models, references, small_slices):
    logprobs = token_logprobs(models[0], np.where(MASK, TEXTS, -100), mask=MASK.astype(int), temperature=0.7)
    np.testing.assert_allclose(logprobs, dense_logprobs(references[0], 0.7), atol=1e-3, rtol=0)


def test_gradients_equal_finite_differences_in_float64(folders, models, small_slices):
    """Along a random direction for each of the checkpoint's tensors, so that none can hide behind the others."""
    random, dense = np.random.default_rng(1), Dense(folders[0])
    weights = random.standard_normal(TEXTS.shape)
    loss = jax.jit(jax.grad(lambda model: (token_logprobs(model, TEXTS, mask=MASK) * weights).sum()))
    gradients = loss(models[0])
    layer, at = gradients.layers[0], "model.layers.0."
    found = {"model.embed_tokens": gradients.embedding, "lm_head": gradients.head, "model.norm": gradients.norm.weight}
    found |= {at + "input_layernorm": layer.attention_norm.weight, at + "self_attn.o_proj": layer.out.weight}
    found |= {at + "post_attention_layernorm": layer.mlp_norm.weight, at + "mlp.down_proj": layer.down.weight}
    found = {name: np.asarray(gradient[...]) for name, gradient in found.items()}
    qkv, gate_up = np.split(np.asarray(layer.qkv.weight[...]), [64, 96]), np.split(layer.gate_up.weight[...], 2)
    found |= {f"{at}self_attn.{name}_proj": part for name, part in zip("qkv", qkv, strict=True)}
    found |= {f"{at}mlp.{name}_proj": part for name, part in zip(("gate", "up"), gate_up, strict=True)}
    for name, own in list(dense.weights.items()):
        direction, ends = random.standard_normal(own.shape), []
        for step in (1e-6, -1e-6):
            dense.weights[name] = own + step * direction
            ends.append((dense_logprobs(dense) * weights).sum())
        dense.weights[name], gradient = own, np.asarray(found[name.removesuffix(".weight")])
        error = (gradient * direction).sum() - (ends[0] - ends[1]) / 2e-6
        assert abs(error) < 1e-4 * np.linalg.norm(gradient), name


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_each_family_has_the_gradient_of_its_own_pass(tmp_path, name):
    overrides, length = FAMILIES[name]
    model = load_model(write_tiny_llama(tmp_path, **overrides), dtype="float32", max_model_len=length)
    loss = jax.jit(lambda model: token_logprobs(model, TEXTS, mask=MASK).mean())
    leaves, tree = jax.tree.flatten(model)
    for at, gradient in enumerate(jax.tree.leaves(jax.jit(jax.grad(loss))(model))):
        size = np.linalg.norm(gradient)
        step = 2e-3 * np.asarray(gradient) / size
        ends = [loss(tree.unflatten([*leaves[:at], leaves[at] + side, *leaves[at + 1 :]])) for side in (step, -step)]
        assert (ends[0] - ends[1]) / 4e-3 == pytest.approx(size, rel=0.02, abs=1e-3)


@pytest.mark.parametrize("dtype", slow_unless(["bfloat16"], ["bfloat16", "float16"]))
def test_16_bits_lose_no_more_than_transformers_does(tmp_path, dtype):
    reference, folder = load_reference("tiny"), write_tiny_llama(tmp_path)
    texts, masters = sequences_of(reference["cases"][SAMPLED]), load_model(folder, dtype="float32")
    mask = np.arange(max(map(len, texts))) < np.array([len(text) for text in texts])[:, None]
    tokens = np.zeros(mask.shape, int)
    tokens[mask] = np.concatenate(texts)
    states, dense = np.asarray(hidden_states(masters, tokens, mask=mask, dtype=dtype)), Dense(folder)
    assert states.dtype == jnp.dtype(dtype) and not states[~mask].any()
    logits = states[mask].astype(np.float64) @ dense.weights["lm_head.weight"].T
    error = relative_error(logits, np.concatenate([dense.logits(text) for text in texts]))
    assert 0 < error <= 1.5 * reference["errors"][dtype]


def test_an_id_outside_the_vocabulary_spoils_its_own_text_alone(models, small_slices):
    for bad in (512, -1):
        tokens = TEXTS.copy()
        tokens[1, -1] = bad
        logprobs = np.asarray(token_logprobs(models[0], tokens))
        assert np.isnan(logprobs[1, -1]) and np.isfinite(logprobs[[0, 2]]).all()


@pytest.mark.slow
def test_at_8b_widths_the_backward_pass_keeps_no_logits_no_scores_and_little_for_each_layer():
    """By XLA's plan for 32,768 tokens, whose logits would take 15.7 GiB, and one layer's scores 16 GiB."""
    unread, planned = open_model(ROOT / "benchmarks/shapes/8b", dtype="float32", load_format="dummy"), []
    gradient = jax.jit(jax.grad(lambda model, tokens: token_logprobs(model, tokens, dtype="bfloat16").sum()))
    for layers in (2, 4):
        model = replace(unread, config=replace(unread.config, num_layers=layers)).outline()
        lowered = gradient.lower(model, jax.ShapeDtypeStruct((8, 4096), np.int32))
        assert "custom_call" not in lowered.as_text()
        planned.append(lowered.compile().memory_analysis().temp_size_in_bytes / 2**30)
    assert planned[0] < 15 and (planned[1] - planned[0]) / 2 < 0.875  # one of the MLP's activations, in 16 bits


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": [1, 2]}, r"tokens must be integers of shape \[texts, length\]"),
        ({"tokens": [[1.0]]}, "tokens must be integers"),
        ({"mask": [[1]]}, "mask must have the shape of tokens"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"temperature": 0}, "temperature must be"),
        ({"model": "a name"}, "model must be a module"),
    ],
)
def test_bad_arguments_are_refused(models, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        token_logprobs(**{"model": models[0], "tokens": [[1, 2]]} | arguments)


def test_a_quantised_model_is_refused(folders):
    with pytest.raises(InvalidInputError, match="int8 weights has no gradient"):
        token_logprobs(open_model(folders[0], quantization="int8").outline(), [[1, 2]])
