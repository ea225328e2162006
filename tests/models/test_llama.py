"""The model against transformers' recorded answers. On a GPU, the 16-bit tests run the default kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

from jaxserve.errors import InvalidInputError
from jaxserve.models import load_model, make_batch, make_cache
from tests.checkpoints import write_tiny_llama
from tests.conftest import SMOLLM
from tests.models.stepping import hidden_states, logits_of, relative_error
from tests.references import SAMPLED, VARIANTS, load_reference


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder, dtype="float32")


def sequences_of(cases):
    return [case["prompt_token_ids"] + case["token_ids"] for case in cases]


def assert_answers(logits, cases):
    """`logits` has a row for each position of the cases' sequences."""
    ends = np.cumsum([len(sequence) for sequence in sequences_of(cases)])
    for case, end in zip(cases, ends, strict=True):
        logprobs = log_softmax(logits[end - len(case["token_ids"]) - 1 : end - 1], axis=1)
        assert logprobs.argmax(axis=1).tolist() == case["token_ids"]
        np.testing.assert_allclose(logprobs.max(axis=1), case["logprobs"], atol=0.001, rtol=0)


@pytest.mark.parametrize(
    "steps", [{}, {"chunk": 23, "decoded": 32, "page_size": 5}], ids=["one step", "chunks, then decode"]
)
def test_float32_equals_transformers(model, steps):
    cases = load_reference("tiny")["cases"]
    assert_answers(logits_of(model, sequences_of(cases), **steps), cases)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_configuration_equals_transformers(tmp_path, variant):
    cases = [load_reference("variants")[variant]]
    model = load_model(write_tiny_llama(tmp_path, **VARIANTS[variant]), dtype="float32")
    assert_answers(logits_of(model, sequences_of(cases)), cases)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_lose_no_more_than_transformers_does(folder, model, dtype):
    reference = load_reference("tiny")
    sequences = sequences_of(reference["cases"][SAMPLED])
    narrow = logits_of(load_model(folder, dtype=dtype), sequences, chunk=64)
    assert narrow.dtype == np.float32
    assert 0 < relative_error(narrow, logits_of(model, sequences)) <= 1.5 * reference["errors"][dtype]


@functools.cache
def smollm_logits(dtype):
    return logits_of(load_model(SMOLLM, dtype=dtype), sequences_of(load_reference("smollm2")["cases"][SAMPLED]))


@pytest.mark.hub
def test_smollm2_in_float32_equals_transformers():
    assert_answers(smollm_logits("float32"), load_reference("smollm2")["cases"][SAMPLED])


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_in_bfloat16_loses_no_more_than_transformers_does():
    error = relative_error(smollm_logits("bfloat16"), smollm_logits("float32"))
    assert error <= 1.5 * load_reference("smollm2")["errors"]["bfloat16"]


def one_sequence(tokens, page_size=16):
    return make_batch(tokens, [[1, 0]], [len(tokens)], [0, len(tokens)], page_size=page_size)


def lowered_step(model, cache):
    graph, weights = nnx.split(model)
    step = jax.jit(lambda weights, cache: nnx.merge(graph, weights)(one_sequence([5, 6]), cache), donate_argnums=1)
    return step.lower(weights, cache)


def test_the_layer_is_lowered_once_however_many_there_are(tmp_path, model):
    deep = load_model(write_tiny_llama(tmp_path, num_hidden_layers=5), dtype="float32")
    counts = [lowered_step(m, make_cache(m, num_pages=2)).as_text().count("dot_general") for m in (model, deep)]
    assert counts[0] == counts[1] > 0


def test_float32_matmuls_ask_for_full_precision(model):
    program = lowered_step(model, make_cache(model, num_pages=2)).as_text()
    program += jax.jit(model.logits).lower(jnp.zeros((2, 256))).as_text()
    matmuls = [line for line in program.splitlines() if "dot_general" in line]
    assert matmuls
    assert all("HIGHEST" in line for line in matmuls)


def test_a_donated_cache_is_updated_in_place(model):
    cache = make_cache(model, num_pages=2048)
    memory = lowered_step(model, cache).compile().memory_analysis()
    sizes = [array.nbytes for array in jax.tree.leaves(cache)]
    assert memory.alias_size_in_bytes == sum(sizes)
    if jax.default_backend() == "cpu":  # a GPU's scratch also holds cuBLAS's workspace
        assert memory.temp_size_in_bytes < sizes[0]


@pytest.mark.parametrize("token", [-1, 512])
def test_an_id_outside_the_vocabulary_gives_nan(model, token):
    (hidden,) = hidden_states(model, [[5, token]])
    assert np.isnan(hidden[1]).all()


def test_mismatched_arguments_are_refused(tmp_path, model):
    with pytest.raises(InvalidInputError, match="page_size is 32, the cache's 16"):
        model(one_sequence([5], page_size=32), make_cache(model, num_pages=2))
    shallow = load_model(write_tiny_llama(tmp_path, num_hidden_layers=1))
    with pytest.raises(InvalidInputError, match="the cache has 1 layers, the model 2"):
        model(one_sequence([5]), make_cache(shallow, num_pages=2))
    with pytest.raises(InvalidInputError, match=r"hidden must be \[rows, 256\]"):
        model.logits(jnp.zeros(256))


@pytest.mark.parametrize(
    ("name", "stored"), [("auto", "float32"), ("fp8", "float8_e4m3fn"), ("fp8_e5m2", "float8_e5m2")]
)
def test_a_cache_can_be_sized_without_making_it(model, name, stored):
    cache = jax.eval_shape(lambda: make_cache(model, num_pages=10**7, page_size=32, dtype=name))
    assert (cache.num_pages, cache.page_size, cache.implementation) == (10**7, 32, "xla")
    assert [(x.shape, x.dtype.name) for x in jax.tree.leaves(cache)] == [((10**7, 32, 2, 64), stored)] * 4


@pytest.mark.parametrize(
    "bad", [{"num_pages": 0}, {"num_pages": 2**27}, {"page_size": 0}, {"dtype": "int8"}, {"implementation": "triton"}]
)
def test_bad_cache_options_are_named(model, bad):
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        make_cache(model, **{"num_pages": 2} | bad)


def test_an_fp8_cache_uses_the_checkpoints_scales(tmp_path, model):
    """Keys and values are scaled out of FP8's range, in a way that leaves the exact model unchanged."""
    path = write_tiny_llama(tmp_path) / "model.safetensors"
    tensors, scales = load_file(path), {}
    for at in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
        for name, factor in {"q": 2**-10, "k": 2**10, "v": 2**-12, "o": 2**12}.items():
            weight = tensors[f"{at}.{name}_proj.weight"]
            weight *= weight.dtype.type(factor)
        scales |= {f"{at}.k_scale": np.array(2**10, np.float32), f"{at}.v_scale": np.array(2**-12, np.float32)}
    save_file(tensors | scales, path)
    scaled = load_model(tmp_path, dtype="float32")
    assert scaled.has_kv_scales
    assert not model.has_kv_scales

    sequences = sequences_of(load_reference("tiny")["cases"][:1])
    exact, quantised = logits_of(model, sequences), logits_of(model, sequences, dtype="fp8")
    assert 0.001 < relative_error(quantised, exact) < 0.2
    assert relative_error(logits_of(scaled, sequences, dtype="fp8"), quantised) < 0.001
    assert relative_error(logits_of(scaled, sequences), exact) < 0.001
