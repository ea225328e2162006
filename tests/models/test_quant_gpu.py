"""The weight types on a card, compiled as the engine compiles them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.models import load_model, make_batch, make_cache, quant
from tests.checkpoints import write_tiny_llama
from tests.models import rounding
from tests.models.dense import dense_logits
from tests.models.stepping import relative_error

pytestmark = pytest.mark.gpu

FP8_MATMUL = 'custom_call_target="__cublas$lt$matmul$f8"'
OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


def run(function, *args):
    """The result, and the number of FP8 matmuls that gave it."""
    compiled = jax.jit(function).lower(*args).compile(OPTIONS)
    return np.asarray(compiled(*args)), compiled.as_text().count(FP8_MATMUL)


# A card adds FP8 products in about 14 bits. Activations that were not rounded would be off by 0.026.
@pytest.mark.parametrize(
    ("quantization", "rows", "inputs", "dtype"),
    [("fp8", 1, 4096, jnp.bfloat16), ("fp8", 200, 960, jnp.float16), ("fp8_static", 32, 576, jnp.bfloat16)],
)
def test_fp8_is_one_cublaslt_matmul(quantization, rows, inputs, dtype):
    if not quant.has_fp8_arithmetic():
        pytest.skip("this card has no FP8 arithmetic")
    weight, x, matrix, exact_x = rounding.matmul_case(quantization, rows, 320, inputs, dtype)
    y, fp8_matmuls = run(quant.Fp8Weight.project, weight, x)
    assert relative_error(y, rounding.multiply(exact_x, matrix, quantization)) < 0.01
    assert fp8_matmuls == 1


@pytest.mark.parametrize(("quantization", "rows"), [("fp8", 8), ("int8", 1), ("int4", 1), ("int4_g128", 40)])
def test_weights_alone(quantization, rows):
    weight, x, matrix, exact_x = rounding.matmul_case(quantization, rows, 320, 1024, jnp.bfloat16)
    if quantization == "fp8":
        weight = dataclasses.replace(weight, weights_only=True)
    y, fp8_matmuls = run(type(weight).project, weight, x)
    assert relative_error(y, exact_x @ rounding.rounded_weight(matrix, quantization).T) < 0.005
    assert fp8_matmuls == 0


def logits_of(model, cache, *batch):
    return model.logits(model(make_batch(*batch, page_size=16), cache)[0])


@pytest.mark.hopper
def test_an_fp8_model(tmp_path):
    folder, tokens = write_tiny_llama(tmp_path, num_hidden_layers=1), np.arange(100, 260)
    model = load_model(folder, dtype="bfloat16", quantization="fp8")
    batch = (np.array(values, np.int32) for values in (tokens, [range(10)], [160], [0, 160]))
    logits, fp8_matmuls = run(logits_of, model, make_cache(model, num_pages=10), *batch)
    exact = dense_logits(folder, tokens, rounding.multiplier("fp8"))
    # bfloat16 moves many activations to the next FP8 value, so the bound is what quantising itself changes.
    assert relative_error(logits, exact) < relative_error(dense_logits(folder, tokens), exact)
    assert fp8_matmuls == 4
