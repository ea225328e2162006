"""The fused layers give what a dense float64 model does, in each way that they are launched."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxserve.kernels import tiling
from jaxserve.models import fused, load_model, make_batch, make_cache
from tests.checkpoints import write_tiny_llama
from tests.models import rounding
from tests.models.dense import dense_logits
from tests.models.stepping import logits_of, relative_error

TOKENS = np.random.default_rng(0).integers(3, 500, 200)


def test_interpreted(tmp_path, monkeypatch):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder, tokens = write_tiny_llama(tmp_path, **shape), TOKENS[:5]
    model, target, attend = load_model(folder, dtype="float16"), tiling.find_target("hopper", True), fused._attend
    monkeypatch.setattr(tiling, "find_target", lambda *_, **__: target)
    monkeypatch.setattr(fused, "_attend", lambda *args: attend(*args[:5], "xla"))
    batch, cache = make_batch(tokens, [[1]], [5], [0, 5], page_size=16), make_cache(model, num_pages=2)
    hidden, taps, _ = model.tapped(batch, dataclasses.replace(cache, implementation="hopper"), (0, 1))
    plain, plain_taps, _ = model.tapped(batch, cache, (0, 1))
    errors = [relative_error(np.asarray(model.logits(x)), dense_logits(folder, tokens)) for x in (hidden, plain)]
    assert 0 < errors[0] < 1.5 * errors[1] and errors[0] != errors[1]
    assert relative_error(np.array(taps), np.array(plain_taps)) < 0.002


@pytest.mark.parametrize(
    ("shape", "quantization", "implementation", "described"),
    [
        ({}, None, "hopper", "with cuBLAS past 128 tokens a step"),
        ({}, "int4", "hopper", "and XLA past 512 tokens a step"),
        ({}, None, "ampere", "layers in XLA"),
        ({"intermediate_size": 200}, None, "hopper", "layers in XLA"),
        ({"head_dim": 40, "num_attention_heads": 8}, None, "hopper", "layers in XLA"),
    ],
)
def test_the_path_is_named(tmp_path, shape, quantization, implementation, described):
    folder = write_tiny_llama(tmp_path, num_hidden_layers=1, **shape)
    model = jax.eval_shape(lambda: load_model(folder, load_format="dummy", quantization=quantization))
    assert fused.describe(model, implementation).endswith(described)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("quantization", "cache"), [(None, "auto"), ("int8", "fp8"), ("int4", "auto"), ("fp8", "auto"), ("fp8", "fp8")]
)
def test_as_near_as_the_plain_layers(tmp_path, quantization, cache):
    folder = write_tiny_llama(tmp_path, num_hidden_layers=3)
    model = load_model(folder, dtype="bfloat16", quantization=quantization)
    exact = dense_logits(folder, TOKENS, *[rounding.multiplier(quantization)] if quantization else [])
    fused_error, plain_error = (
        relative_error(logits_of(model, [TOKENS], decoded=40, dtype=cache, implementation=kernels), exact)
        for kernels in ("hopper", "xla")
    )
    assert fused_error < 1.2 * plain_error
