"""Each weight type against a reference that is quantised the same way, and the checkpoints that carry FP8."""

import types

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.config import QUANTIZATIONS
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.models import load_model, quant
from tests.checkpoints import CONFIG, write_json, write_tiny_llama
from tests.models import rounding
from tests.models.dense import dense_logits
from tests.models.stepping import logits_of, relative_error

project = jax.jit(lambda weight, x: weight.project(x))
QKV = [f"model.layers.0.self_attn.{name}_proj." for name in "qkv"]
FP8 = {"type": "float", "num_bits": 8}
AUTO_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}


def compressed(weights="channel", **inputs):
    group = {"weights": FP8 | {"strategy": weights}, "input_activations": FP8 | inputs if inputs else None}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "kv_cache_scheme": None}


def needs_exact_sums(quantization):
    if quantization.startswith("fp8") and jax.default_backend() != "cpu":
        pytest.skip("a card adds FP8 products in fewer bits: see test_quant_gpu.py")


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.005), (jnp.float16, 0.001)])
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_a_matmul(quantization, dtype, tolerance):
    needs_exact_sums(quantization)
    rows, inputs = 1 if dtype == jnp.float16 else 19, 384 if quantization == "int4_g128" else 576
    weight, x, matrix, exact_x = rounding.matmul_case(quantization, rows, 192, inputs, dtype)
    y = project(weight, x)
    assert y.dtype == dtype
    assert relative_error(np.asarray(y), rounding.multiply(exact_x, matrix, quantization)) < tolerance


@pytest.mark.parametrize("quantization", ["fp8", "int8", "int4"])
def test_rows_of_zeros_stay_zero_and_a_bad_token_spoils_only_itself(quantization):
    _, x, matrix, _ = rounding.matmul_case(quantization, 19, 192, 576, np.float32)
    matrix[0], x[0], x[1, 5] = 0, 0, np.nan
    y = np.asarray(project(quant.make_weight(quantization, quant.quantize(quantization, matrix)), x))
    assert not y[0].any() and not y[2:, 0].any()
    assert np.isnan(y[1]).all() and np.isfinite(y[2:]).all()


@pytest.mark.parametrize("quantization", ["fp8", "fp8_static", "int8", "int4"])
def test_a_model(tmp_path, quantization):
    needs_exact_sums(quantization)
    folder = write_tiny_llama(tmp_path)
    if quantization == "fp8_static":
        rounding.add_input_scales(folder)
    sequences = np.random.default_rng(0).integers(0, 512, (5, 6)).tolist()
    logits = logits_of(load_model(folder, dtype="float32", quantization=quantization), sequences)
    exact = np.concatenate([dense_logits(folder, tokens, rounding.multiplier(quantization)) for tokens in sequences])
    errors = np.abs(logits - exact).max(axis=1)
    # An activation on the edge between two FP8 values goes either way, and that moves the rest of its sequence.
    assert (np.median(errors) if quantization.startswith("fp8") else errors.max()) < 0.001


def test_a_card_without_fp8_arithmetic_keeps_its_activations_and_is_told(tmp_path, monkeypatch, caplog):
    folder = write_tiny_llama(tmp_path, num_hidden_layers=1)
    x = np.random.default_rng(0).standard_normal((3, 256)).astype(np.float32)
    matrix = load_file(folder / "model.safetensors")["model.layers.0.self_attn.o_proj.weight"]
    monkeypatch.setattr("jaxserve.models.loading.logger.propagate", True)
    # The real one asks for a device, and these are made up.
    monkeypatch.setattr("jaxserve.models.streamed.placer", lambda *_: lambda _, weight: jax.device_put(weight))
    for capability, told in (("8.9", False), ("10.0", False), ("8.6", True)):
        card = types.SimpleNamespace(compute_capability=capability, device_kind="A card")
        with monkeypatch.context() as patch:
            patch.setattr(jax, "local_devices", lambda card=card: [card])
            model = load_model(folder, dtype="float32", quantization="fp8")
        assert ("A card has no FP8 arithmetic" in caplog.text) == told
    assert relative_error(np.asarray(model.layers[0].out(x)), x @ rounding.rounded_weight(matrix, "fp8").T) < 1e-5


@pytest.mark.parametrize("quantization", ["fp8_static", "int4"])
def test_dummy_weights_are_the_same_weights_quantised(tmp_path, quantization):
    write_json(tmp_path / "config.json", CONFIG | {"num_hidden_layers": 1, "intermediate_size": 256})
    plain, model = (load_model(tmp_path, load_format="dummy", quantization=kind) for kind in (None, quantization))
    x = np.random.default_rng(0).standard_normal((3, 256)).astype(model.dtype)
    y, exact = (np.asarray(jax.jit(lambda linear: linear(x))(each.layers[0].down)) for each in (model, plain))
    assert model.quantization == quantization
    assert 0.02 < relative_error(y, exact) < 0.1


@pytest.mark.parametrize(
    ("change", "quantization", "message"),
    [
        ({}, "hqq", "quantization must be one of None, 'fp8'"),
        ({}, "awq", "stored as bfloat16. That value names the format .* round the weights with one of fp8"),
        ({"hidden_size": 576}, "int4_g128", "groups of 128 .* width of 576. Choose 'int4'"),
        ({"intermediate_size": 96}, "int4", "groups of 64 .* width of 96. Choose 'int8'"),
        ({"quantization_config": AUTO_FP8}, "int8", "stored as 'fp8_static'. Leave the option out"),
    ],
)
def test_an_option_that_cannot_apply_is_refused_before_the_weights_are_needed(tmp_path, change, quantization, message):
    write_json(tmp_path / "config.json", CONFIG | change)
    with pytest.raises(InvalidInputError, match=message):
        load_model(tmp_path, quantization=quantization)


def write_fp8(folder, settings, *, by_channel=False, static=True, changes=None):
    """As the publishers' tools write it, with the MLP left in 16 bits. Returns the matrix that q, k and v stand for."""
    write_tiny_llama(folder, num_hidden_layers=1, quantization_config=settings)
    tensors, matrices = load_file(folder / "model.safetensors"), []
    for index, module in enumerate(QKV):
        weight = tensors[module + "weight"].astype(np.float32)
        scale = np.asarray(np.abs(weight).max(1 if by_channel else None, keepdims=by_channel) / 400, ml_dtypes.bfloat16)
        tensors[module + "weight"] = (weight / scale).astype(ml_dtypes.float8_e4m3fn)
        tensors[module + "weight_scale"] = scale
        if static:
            tensors[module + "input_scale"] = np.array([rounding.INPUT_SCALE / (2, 1, 3)[index]], np.float32)
        matrices.append(tensors[module + "weight"].astype(np.float64) * scale.astype(np.float64))
    tensors |= changes or {}
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")
    return np.concatenate(matrices)


@pytest.mark.parametrize(
    ("settings", "stored", "asked", "used"),
    [
        (AUTO_FP8, {}, None, "fp8_static"),
        (AUTO_FP8, {}, "fp8", "fp8"),
        (AUTO_FP8 | {"activation_scheme": "dynamic"}, {"static": False}, None, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, {}, "fp8_static", "fp8_static"),
        (compressed("tensor", strategy="tensor", dynamic=False), {}, None, "fp8_static"),
        (compressed(strategy="token", dynamic=True), {"by_channel": True, "static": False}, None, "fp8"),
    ],
)
def test_a_published_fp8_checkpoint_is_used_as_it_is(tmp_path, settings, stored, asked, used):
    needs_exact_sums(used)
    matrix = write_fp8(tmp_path, settings, **stored)
    model = load_model(tmp_path, dtype="float32", quantization=asked)
    _, x, _, exact_x = rounding.matmul_case(used, 3, 1, 256, np.float32)
    steps = rounding.input_steps(exact_x, used)
    y = np.asarray(project(model.layers[0].qkv.weight.get_value(), x))
    assert relative_error(y, rounding.nearest_e4m3(exact_x / steps) * steps @ matrix.T) < 1e-5
    assert model.quantization == used
    assert model.layers[0].down.weight.get_value().dtype == np.float32


def test_fp8_weights_that_were_made_for_16_bit_activations_keep_them(tmp_path):
    matrix = write_fp8(tmp_path, compressed(), by_channel=True, static=False)
    model = load_model(tmp_path, dtype="float32")
    x = np.random.default_rng(0).standard_normal((3, 256)).astype(np.float32)
    assert relative_error(np.asarray(project(model.layers[0].qkv.weight.get_value(), x)), x @ matrix.T) < 1e-5
    assert model.quantization == "fp8_a16"


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        (AUTO_FP8 | {"weight_block_size": [128, 128]}, {}, r"weight_scale .* implies \[2, 2\]"),
        (compressed(strategy="tensor", dynamic=True), {}, "activations with strategy 'tensor'"),
        (compressed("group", strategy="token", dynamic=True), {}, "kind that is not supported"),
        (None, {}, "_scale .* that its model does not use"),
        (AUTO_FP8, {QKV[1] + "weight_scale": None}, "lacks the tensor .*k_proj.weight_scale"),
        (AUTO_FP8, {QKV[1] + "weight_scale": np.ones((2, 2), np.float32)}, r"weight_scale .* shape \[2, 2\]"),
        (AUTO_FP8, {QKV[1] + "weight_scale": np.array(np.inf, np.float32)}, "not finite"),
        (AUTO_FP8, {QKV[1] + "input_scale": None}, "has no .*k_proj.input_scale.* Choose 'fp8'"),
        (AUTO_FP8, {QKV[1] + "input_scale": np.zeros(1, np.float32)}, "must be one positive number"),
        (AUTO_FP8, {QKV[1] + "weight": np.ones((128, 256), np.int8)}, "has the type I8"),
        (AUTO_FP8, {QKV[1] + "weight": np.ones((128, 256), np.float16)}, "all of them or none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_fp8_checkpoint_that_would_run_wrongly_is_refused(tmp_path, settings, changes, message):
    write_fp8(tmp_path, settings, changes=changes)
    with pytest.raises(CheckpointError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize("quantization", ["fp8", "int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_not_rounded_to_a_number(tmp_path, quantization, value):
    tensors = load_file(write_tiny_llama(tmp_path, num_hidden_layers=1) / "model.safetensors")
    tensors[QKV[0] + "weight"][3, 4] = value
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"q_proj\.weight .* not finite"):
        load_model(tmp_path, quantization=quantization)


def test_an_int4_matrix_is_not_widened_before_its_input_exists():
    """tests/runner/test_memory.py shows what that would cost on an H100, but needs a CUDA extra."""
    weight = quant.make_weight("int4", quant.quantize("int4", np.ones((64, 128), np.float32)))
    program = jax.make_jaxpr(lambda x, weight: weight.project(x))(jnp.ones((2, 128)), weight).jaxpr
    waiting, early = {id(program.invars[0])}, []
    for step in program.eqns:
        if waiting & set(map(id, step.invars)):
            waiting.update(map(id, step.outvars))
        else:
            early += [result.aval.size for result in step.outvars]
    assert max(early, default=0) < 64 * 128
