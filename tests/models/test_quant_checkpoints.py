"""Checkpoints that each format's own library wrote, against that library's unpacking of them."""

import json
import logging
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from scipy import special

from jaxserve import LLM, SamplingParams
from jaxserve.convert import write_converted
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.models import fused, load_config, load_model, make_batch, make_cache
from jaxserve.models.loading import open_model
from tests.checkpoints import CONFIG, write_json
from tests.models.stepping import relative_error
from tests.models.test_convert import assert_same
from tests.models.test_quant import needs_exact_sums
from tests.references import FOLDER

RECORDED = FOLDER / "quantized"
# Each case's weight type, and what the fused layers lack for it.
CASES = {
    "awq_g128": ("int4_g128", None),
    "awq_g32_qwen2": ("int4_g32", None),
    "gptq_ordered": ("int4_g32", None),
    "gptq_asymmetric_qwen3": ("int4", None),
    "gptq_v2_phi3": ("int4_g32", None),
    "gptq_rows_mistral": ("int4", None),
    "gptq_int8": ("int8_g32", "8-bit weights in groups"),
    "autogptq_ragged": ("int4", None),
    "autogptq_asymmetric": ("int4_g32", None),
    "autogptq_own_orders": ("int4_g32", "activation orders that differ"),
    "autogptq_int8_rows": ("int8", None),
    "w4a16_ignoring": ("int4", "mix of quantised and plain"),
    "w4a16_asymmetric_phi3": ("int4_g32", None),
    "w4a16_ordered": ("int4_g32", None),
    "w8a16": ("int8_g32", "8-bit weights in groups"),
    "w8a8_qwen2": ("int8", None),
    "fp8_static": ("fp8_static", None),
    "fp8_dynamic": ("fp8", None),
    "fp8_blocks": ("fp8_g32", "8-bit weights in groups or blocks"),
}
# Each case compiles a model, so these run only with `-m slow`.
SLOW = """awq_g128 gptq_ordered gptq_rows_mistral autogptq_ragged autogptq_int8_rows w4a16_ignoring w4a16_ordered w8a16
fp8_static fp8_dynamic"""
Q, OUT = "model.layers.0.self_attn.q_proj.", "model.layers.0.self_attn.o_proj."


def logits_of(model, tokens, **cache):
    """In one program."""

    def run(graph, weights):
        model = nnx.merge(graph, weights)
        batch = make_batch(tokens, [range(4)], [len(tokens)], [0, len(tokens)], page_size=16)
        return model.logits(model(batch, make_cache(model, num_pages=4, **cache))[0])

    return np.asarray(jax.jit(run, static_argnums=0)(*nnx.split(model)))


def answers(folder):
    """The tokens, and the logits of the arithmetic that we choose: of activations, only FP8 ones are rounded."""
    recorded = np.load(folder / "answers.npz")
    return recorded["tokens"], recorded[
        "with_rounded_activations" if folder.name in ("fp8_static", "fp8_dynamic") else "logits"
    ]


def shapes(model):
    return jax.tree.map(lambda x: (x.shape, x.dtype), nnx.state(model))


def changed(folder, case, settings=None, tensors=None):
    """A copy of a case. `settings` and `tensors` map its own to the changes, in which None drops an entry."""
    shutil.copytree(RECORDED / case, folder, dirs_exist_ok=True)
    if settings:
        config = json.loads((folder / "config.json").read_bytes())
        write_json(folder / "config.json", config | settings(config["quantization_config"]))
    if tensors:
        [file] = folder.glob("*.safetensors")
        stored = load_file(file)
        save_file({name: x for name, x in (stored | tensors(stored)).items() if x is not None}, file)
    return folder


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW.split())) for case in CASES]
)
def test_it_gives_the_logits_of_the_librarys_weights(case):
    (quantization, lacking), unread = CASES[case], open_model(RECORDED / case, dtype="float32")
    model, outline = unread.load(), unread.outline()
    assert model.quantization == quantization
    assert shapes(model) == shapes(outline)
    assert (f"have no {lacking}" if lacking else "fused layers") in fused.describe(outline, "hopper")
    if quantization in ("fp8", "fp8_static"):
        needs_exact_sums(quantization)
    tokens, expected = answers(RECORDED / case)
    np.testing.assert_allclose(logits_of(model, tokens), expected, atol=1e-4)


def test_the_engine_takes_vllms_name_and_says_what_runs(caplog, monkeypatch):
    monkeypatch.setattr("jaxserve.models.loading.logger.propagate", True)
    caplog.set_level(logging.INFO, "jaxserve")
    tokens, expected = answers(RECORDED / "gptq_ordered")
    options = {"dtype": "float32", "kv_cache_tokens": 32, "max_num_batched_tokens": 4, "max_num_seqs": 1}
    with LLM(RECORDED / "gptq_ordered", quantization="gptq_marlin", skip_tokenizer_init=True, **options) as llm:
        prompts = [tokens[:length].tolist() for length in range(1, 13)]
        results = llm.generate(prompts, SamplingParams(max_tokens=1, temperature=0))
    assert [result.outputs[0].token_ids[0] for result in results] == expected.argmax(1).tolist()
    assert "GPTQ (int4, groups of 32, activation order). Its weights are held as int4_g32" in caplog.text
    open_model(RECORDED / "w8a8_qwen2", dtype="bfloat16")
    assert (
        "made for int8 activations). Its weights are held as int8, and multiply activations in bfloat16" in caplog.text
    )


@pytest.mark.parametrize(
    ("case", "fitting", "other"),
    [
        ("awq_g128", ["awq", "awq_marlin"], ["gptq", "int8"]),
        ("gptq_int8", ["gptq", "gptq_marlin"], ["awq", "int8"]),
        ("w8a8_qwen2", ["compressed-tensors", "int8"], ["awq_marlin", "fp8"]),
        ("fp8_blocks", ["compressed-tensors", "fp8"], ["modelopt", "fp8_static"]),
    ],
)
def test_the_option_must_fit_the_checkpoint(case, fitting, other):
    assert {open_model(RECORDED / case, quantization=name).quantization for name in fitting} == {CASES[case][0]}
    for name in other:
        with pytest.raises(InvalidInputError, match=f"quantization is '{name}', but .* Leave the option out"):
            open_model(RECORDED / case, quantization=name)


def with_settings(**changes):
    return lambda settings: {"quantization_config": settings | changes}


def in_old_words(stored):
    """Zero points a byte each, and group numbers that were never filled in."""
    scales = {name.removesuffix("scale"): x for name, x in stored.items() if name.endswith("weight_scale")}
    zeros = {name + "zero_point": np.zeros(x.shape, np.int8) for name, x in scales.items()}
    return zeros | {name + "g_idx": np.full(x.shape[1] * 64, -1, np.int32) for name, x in scales.items()}


def static_inputs(settings):
    settings["config_groups"]["group_0"]["input_activations"] |= {"dynamic": False, "strategy": "tensor"}
    return {"quantization_config": settings}


@pytest.mark.parametrize(
    ("case", "settings", "tensors"),
    [
        ("w8a8_qwen2", static_inputs, lambda _: {Q + "input_scale": np.ones(1), Q + "input_zero_point": np.int8([3])}),
        ("awq_g128", with_settings(version="GEMM", modules_to_not_convert=["visual"]), None),
        ("gptq_ordered", with_settings(desc_act=False, dynamic={"-:.*visual.*": {}}), None),
        ("gptq_rows_mistral", None, lambda stored: {name: None for name in stored if name.endswith("g_idx")}),
        ("w4a16_ignoring", lambda own: {"quantization_config": None, "compression_config": own}, in_old_words),
    ],
)
def test_other_spellings_give_the_same_weights(tmp_path, case, settings, tensors):
    assert_same(load_model(changed(tmp_path, case, settings, tensors)), load_model(RECORDED / case))


def test_awq_settings_in_a_file_of_their_own(tmp_path):
    changed(tmp_path, "awq_g32_qwen2", lambda _: {"quantization_config": None})
    with pytest.raises(CheckpointError, match="AWQ or GPTQ with no quantization_config"):
        load_model(tmp_path)
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(settings, indent=1), "utf-8-sig", newline="\r\n")
    assert_same(load_model(tmp_path), load_model(RECORDED / "awq_g32_qwen2"))


def test_plain_fp8_in_blocks(tmp_path):
    """The tensors of `fp8_blocks`, under the names that transformers gives them."""
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [32, 32]}
    changed(tmp_path, "fp8_blocks", lambda _: {"quantization_config": settings})
    data = (tmp_path / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b"weight_scale", b"weight_scale_inv")
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    assert_same(load_model(tmp_path), load_model(RECORDED / "fp8_blocks"))


@pytest.mark.parametrize(
    "case",
    [
        "gptq_int8",
        pytest.param("gptq_ordered", marks=pytest.mark.slow),
        pytest.param("fp8_blocks", marks=pytest.mark.slow),
    ],
)
def test_dummy_weights_have_the_checkpoints_shapes(case):
    dummy = open_model(RECORDED / case, load_format="dummy")
    assert (
        shapes(jax.eval_shape(dummy.load)) == shapes(dummy.outline()) == shapes(open_model(RECORDED / case).outline())
    )


def test_convert_keeps_what_its_format_holds_and_refuses_the_rest(tmp_path):
    for case in ("awq_g128", "gptq_int8", "fp8_blocks"):
        with pytest.raises(InvalidInputError, match="which a converted folder cannot hold"):
            write_converted(RECORDED / case, tmp_path / "out", with_tokenizer=False)
    write_converted(RECORDED / "autogptq_int8_rows", tmp_path / "out", with_tokenizer=False)
    assert_same(load_model(tmp_path / "out"), load_model(RECORDED / "autogptq_int8_rows"))


def test_convert_joins_the_projections_of_a_phi3_that_were_saved_apart(tmp_path):
    phi3 = shutil.copytree(RECORDED / "autogptq_int8_rows", tmp_path / "phi3")
    names = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}
    write_json(phi3 / "config.json", json.loads((phi3 / "config.json").read_bytes()) | names)
    write_converted(phi3, tmp_path / "out", with_tokenizer=False)
    assert_same(load_model(tmp_path / "out"), load_model(phi3))


def compressed(layout="pack-quantized", inputs=None, **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128} | weights
    groups = {"group_0": {"weights": weights, "input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


AWQ, GPTQ = ({"quant_method": method, "bits": 4, "group_size": 128} for method in ("awq", "gptq"))
MIXED = compressed()["config_groups"] | {"group_1": compressed(num_bits=8)["config_groups"]["group_0"]}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *(({"quant_method": name}, name) for name in ("bitsandbytes", "exl2", "hqq", "gguf", "aqlm", "mxfp4")),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ("awq", "not an object"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (AWQ | {"version": "gemv"}, "AWQ with version 'gemv'"),
        (AWQ | {"version": "marlin"}, "marlin"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "AWQ with bits 8"),
        (GPTQ | {"bits": 3}, "GPTQ with bits 3"),
        (GPTQ | {"bits": 2}, "GPTQ with bits 2"),
        (GPTQ | {"group_size": 0}, "group_size 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"lm_head": True}, "lm_head"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "differ by module"),
        (compressed("nvfp4-pack-quantized", type="float"), "nvfp4"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed(num_bits=3), "int3"),
        (compressed(inputs={"type": "int", "num_bits": 8}), "int4 weights and 'int8' activations"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"R4": {"type": "hadamard"}}}}, "transform_config"),
        (compressed() | {"config_groups": MIXED}, "mixed precision"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"blocks of \[128\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_by_name_before_any_download(tmp_path, settings, named):
    write_json(tmp_path / "config.json", CONFIG | {"quantization_config": settings})
    with pytest.raises(CheckpointError, match=f"not supported: .*{named}.* Choose the bfloat16"):
        load_config(tmp_path)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-q4_k_m.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "model-q4_k_m.gguf"):
        with pytest.raises(CheckpointError, match="GGUF is not supported"):
            load_model(path)


@pytest.mark.parametrize(
    ("case", "settings", "tensors", "message"),
    [
        ("awq_g128", with_settings(group_size=64), None, r"q_proj\.scales .* has the shape \[1, 128\]"),
        ("awq_g128", with_settings(quant_method="gptq", version=None), None, r"q_proj\.qweight .* has the shape"),
        ("awq_g128", None, lambda _: {Q + "qzeros": None}, r"lacks the tensor .*q_proj\.qzeros"),
        ("awq_g128", None, lambda own: {Q + "scales": own[Q + "scales"] * np.inf}, "not finite"),
        ("awq_g128", None, lambda own: {Q + "qweight": own[Q + "qweight"].view(np.float32)}, "has the type F32"),
        ("awq_g128", None, lambda own: {"lm_head.scales": own[Q + "scales"]}, "a quantised lm_head"),
        ("gptq_ordered", None, lambda _: {Q + "g_idx": None}, r"lacks the tensor .*q_proj\.g_idx"),
        ("gptq_ordered", None, lambda own: {Q + "g_idx": own[Q + "g_idx"] + 1}, "does not give each group 32 inputs"),
        (
            "autogptq_own_orders",
            None,
            lambda own: {OUT + "bias": own[OUT + "bias"] + 1},
            r"o_proj\.bias that its model",
        ),
        ("autogptq_int8_rows", None, lambda own: {Q + "qzeros": own[Q + "qzeros"] - 1}, "not that of symmetric"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_would_run_wrongly_are_refused(tmp_path, case, settings, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        load_model(changed(tmp_path, case, settings, tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in CASES if case not in ("fp8_static", "fp8_dynamic")])
def test_on_a_card(case):
    """On Hopper this runs the fused layers, for the cases that they take."""
    model, (tokens, expected) = load_model(RECORDED / case, dtype="float16"), answers(RECORDED / case)
    assert relative_error(logits_of(model, tokens), expected) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("case", ["awq", "gptq", "w4a16", "w8a8"])
def test_a_real_model(case):
    if "JAXSERVE_QUANTIZED" not in os.environ:
        pytest.skip("JAXSERVE_QUANTIZED names no folder: see tests/references/record_quantized.py")
    folder = Path(os.environ["JAXSERVE_QUANTIZED"]) / case
    tokens, expected = answers(folder)
    logits = logits_of(load_model(folder, dtype="float32"), tokens)
    np.testing.assert_array_equal(logits.argmax(1), expected.argmax(1))
    np.testing.assert_allclose(*(special.log_softmax(x, axis=1) for x in (logits, expected)), atol=0.001)
