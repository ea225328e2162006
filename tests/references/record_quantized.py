"""Has each format's own library quantise a tiny model, and records the files that it writes and what they stand for.

    python -m tests.references.record_quantized awq gptqmodel autogptq llmcompressor
    python -m tests.references.record_quantized actorder   # needs compressed-tensors 0.12, which still writes g_idx

It needs PyTorch, transformers and those libraries. With `--model NAME --out FOLDER` it quantises a real model, for
tests/models/test_quant_checkpoints.py to read from JAXSERVE_QUANTIZED.

The logits are transformers' in float32, from the weights as the library unpacks them.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import shutil
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import of_family, write_json, write_tiny_llama

FOLDER = Path(__file__).parent / "quantized"
KEPT = ("config.json", "quantize_config.json", "*.safetensors")
TINY = {"vocab_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "tie_word_embeddings": True}
WIDER = {"intermediate_size": 128}

# By library: each case's family, its sizes, and the library's settings.
CASES = {
    "awq": {
        "awq_g128": ("llama", WIDER | {"hidden_size": 128}, {"q_group_size": 128}),
        "awq_g32_qwen2": ("qwen2", {}, {"q_group_size": 32}),
    },
    "gptqmodel": {
        "gptq_ordered": ("llama", WIDER, {"bits": 4, "group_size": 32, "desc_act": True}),
        "gptq_asymmetric_qwen3": ("qwen3", {"head_dim": 32}, {"bits": 4, "group_size": 64, "sym": False}),
        "gptq_v2_phi3": (
            "phi3",
            {},
            {"bits": 4, "group_size": 32, "sym": False, "format": "gptq_v2", "desc_act": True},
        ),
        "gptq_rows_mistral": ("mistral", WIDER, {"bits": 4, "group_size": -1, "act_group_aware": False}),
        "gptq_int8": ("llama", {}, {"bits": 8, "group_size": 32, "sym": False, "desc_act": True}),
    },
    "autogptq": {
        "autogptq_ragged": ("llama", {"intermediate_size": 192}, {"bits": 4, "group_size": 128, "sym": True}),
        "autogptq_asymmetric": ("llama", {}, {"bits": 4, "group_size": 32, "sym": False, "desc_act": False}),
        "autogptq_own_orders": ("llama", {}, {"bits": 4, "group_size": 32, "sym": True}),
        "autogptq_int8_rows": ("llama", {}, {"bits": 8, "group_size": -1, "sym": True}),
    },
    "llmcompressor": {
        "w4a16_ignoring": ("llama", WIDER, {"scheme": "W4A16", "group_size": 64, "ignore": ["re:.*o_proj"]}),
        "w4a16_asymmetric_phi3": ("phi3", {"dtype": "bfloat16"}, {"scheme": "W4A16_ASYM", "group_size": 32}),
        "w8a16": ("llama", {}, {"scheme": "W8A16", "group_size": 32}),
        "w8a8_qwen2": ("qwen2", {}, {"scheme": "W8A8"}),
        "fp8_static": ("llama", {}, {"scheme": "FP8"}),
        "fp8_dynamic": ("llama", {}, {"scheme": "FP8_DYNAMIC"}),
        "fp8_blocks": ("llama", {}, {"scheme": "FP8_BLOCK", "block_structure": [32, 32]}),
    },
    "actorder": {"w4a16_ordered": ("llama", {}, {"group_size": 32})},
}
REAL = {
    "awq": {"awq": {"q_group_size": 64}},
    "gptqmodel": {"gptq": {"bits": 4, "group_size": 64, "desc_act": True}},
    "llmcompressor": {"w4a16": {"scheme": "W4A16_ASYM", "group_size": 64}, "w8a8": {"scheme": "W8A8"}},
}


def load(folder, dtype="auto"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def awq(source, out, samples, settings):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    with mock.patch("awq.quantize.quantizer.get_calib_dataset", lambda **_: [torch.tensor([s]) for s in samples]):
        model.quantize(tokenizer, settings, apply_clip=False)
    model.save_quantized(str(out))
    return {
        name: dequantize_gemm(part.qweight, part.qzeros, part.scales.float(), 4, part.group_size).T
        for name, part in projections(model.model).items()
    }


def gptqmodel(source, out, samples, settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(source), QuantizeConfig(**settings, device="cpu", offload_to_disk=False))
    model.quantize([{"input_ids": s, "attention_mask": [1] * len(s)} for s in samples], backend=BACKEND.TORCH)
    model.save(str(out))
    weights, stored = {}, load_file(out / "model.safetensors")
    for name, part in projections(GPTQModel.load(str(out), device="cpu", backend=BACKEND.TORCH).model).items():
        part.scales = stored[f"{name}.scales"].float()  # on a CPU it has rounded them to bfloat16
        weights[name] = part.dequantize_weight().T
    if model.config.model_type == "phi3":  # it parts what transformers keeps joined
        for mlp in [name.removesuffix("gate_proj") for name in weights if name.endswith("gate_proj")]:
            weights[f"{mlp}gate_up_proj"] = torch.cat([weights.pop(f"{mlp}{part}_proj") for part in ("gate", "up")])
    return weights


def autogptq(source, out, samples, settings):
    """Its model classes predate transformers 5, so its quantiser and its packer are called a projection at a time.

    Each projection sees inputs of its own, so that q, k and v get different orders.
    """
    for name in ("auto_gptq", "auto_gptq.nn_modules"):  # without running their __init__
        sys.modules.setdefault(name, importlib.util.module_from_spec(importlib.util.find_spec(name)))
    from auto_gptq.nn_modules.qlinear import qlinear_cuda, qlinear_cuda_old
    from auto_gptq.quantization.gptq import GPTQ

    settings = {"desc_act": True} | settings
    kernel = qlinear_cuda if settings["desc_act"] else qlinear_cuda_old  # as it chooses
    model, weights, bits, size = load(source), {}, settings["bits"], settings["group_size"]
    for name, linear in projections(model).items():
        gptq = GPTQ(linear)
        gptq.quantizer.configure(bits, perchannel=True, sym=settings["sym"])
        gptq.add_batch(torch.randn(1, 512, linear.in_features), None)
        with mock.patch("torch.cuda.synchronize"):
            scales, zeros, g_idx = gptq.fasterquant(group_size=size, actorder=settings["desc_act"])
        packed = kernel.QuantLinear(bits, size, linear.in_features, linear.out_features, True)
        packed.pack(linear, scales, zeros, g_idx)
        model.set_submodule(name, packed)
        packed.scales = (stored := packed.scales).float()
        weights[name] = packed(torch.eye(linear.in_features)).T
        packed.scales = stored
    base = f"gptq_model-{bits}bit-{size}g"
    tensors = {name: x.contiguous() for name, x in model.state_dict().items() if name != "lm_head.weight"}
    save_file(tensors, out / f"{base}.safetensors")
    shutil.copy(source / "config.json", out)
    write_json(out / "quantize_config.json", settings | {"model_file_base_name": base})
    return weights


def llmcompressor(source, out, samples, settings):
    import datasets
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme, model = preset_name_to_scheme(settings["scheme"], ["Linear"]), load(source)
    for key in settings.keys() & {"group_size", "block_structure"}:
        setattr(scheme.weights, key, settings[key])
    if "block_structure" in settings:
        scheme.input_activations.group_size = settings["block_structure"][1]
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head", *settings.get("ignore", ())])
    data = datasets.Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * len(s) for s in samples]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    oneshot(model=model, recipe=recipe, dataset=data, processor=tokenizer, num_calibration_samples=len(samples))
    model.save_pretrained(out, save_compressed=True)
    from compressed_tensors.compressors import BaseCompressor

    compressor = BaseCompressor.get_value_from_registry(read(out)["quantization_config"]["format"])
    weights = {}
    for name, state in by_module(load_file(out / "model.safetensors")).items():
        if "weight_scale" in state:
            weights[name] = compressor.decompress(state | {"weight_scale": state["weight_scale"].float()}, scheme)[
                "weight"
            ]
    return weights


def actorder(source, out, samples, settings):
    """The library chooses the scales and packs. The order, which GPTQ would choose, is a random one for each width."""
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    args = QuantizationArgs(num_bits=4, actorder="group", **settings)
    scheme, compressor = QuantizationScheme(targets=["Linear"], weights=args), PackedQuantizationCompressor()
    state, schemes = load_file(source / "model.safetensors"), {}
    for name in [name.removesuffix(".weight") for name in state if name.endswith("_proj.weight")]:
        weight, schemes[name] = state[f"{name}.weight"], scheme
        g_idx = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)).int() // args.group_size
        groups = weight[:, g_idx.argsort()].reshape(len(weight), -1, args.group_size)
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args)
        state |= {f"{name}.weight_scale": scale, f"{name}.weight_zero_point": zero, f"{name}.weight_g_idx": g_idx}
    packed = {name: x.contiguous() for name, x in compressor.compress(state, schemes).items()}
    save_file(packed, out / "model.safetensors")
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized", ignore=["lm_head"])
    write_json(out / "config.json", read(source) | {"quantization_config": config.model_dump(mode="json")})
    states = {name: its for name, its in by_module(packed).items() if name in schemes}
    return {
        name: compressor.decompress_weight(its | {"weight_scale": its["weight_scale"].float()}, args)
        for name, its in states.items()
    }


def read(folder):
    return json.loads((folder / "config.json").read_bytes())


def by_module(tensors):
    modules = {}
    for name, x in tensors.items():
        modules.setdefault(name.rpartition(".")[0], {})[name.rpartition(".")[2]] = x
    return modules


def own_logits(out, tokens):
    """transformers' own inference from the files, in which compressed-tensors rounds the activations."""
    return load(out, torch.float32)(torch.tensor([tokens])).logits[0]


def record(library, source, out, samples, tokens, settings):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        weights = globals()[library](source, Path(scratch), samples, settings)
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        for path in (path for pattern in KEPT for path in Path(scratch).glob(pattern)):
            shutil.copyfile(path, out / path.name)
    model, [file] = load(source, torch.float32), out.glob("*.safetensors")
    state = {name: x for name, x in load_file(file).items() if name in model.state_dict()}  # AWQ rescales the norms
    state |= {f"{name}.weight": weight for name, weight in weights.items()}
    assert set(model.load_state_dict(state, strict=False).missing_keys) <= {"lm_head.weight"}
    answers = {"tokens": np.array(tokens), "logits": model(torch.tensor([tokens])).logits[0].numpy()}
    if settings.get("scheme") in ("W8A8", "FP8", "FP8_DYNAMIC"):
        answers["with_rounded_activations"] = own_logits(out, tokens).numpy()
    np.savez(out / "answers.npz", **answers)


def tiny_source(folder, family, sizes):
    """One row of each matrix has no negative weight, so its zero point is 0, which GPTQ v1 cannot store plainly."""
    write_tiny_llama(folder, **of_family(family, **TINY | {"dtype": "float16"} | sizes))
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        if name.endswith("_proj.weight"):
            tensors[name][7 if "auto" in folder.name else 2].abs_()  # AutoGPTQ spoils the places after it in a word
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", choices=CASES)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--out", type=Path, default=FOLDER)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for library in args.libraries:
        if args.model:
            ids = transformers.AutoTokenizer.from_pretrained(args.model).encode(topics["class"] + topics["for"])
            samples = [ids[start : start + 128] for start in (0, 128)]
            for name, settings in REAL[library].items():
                record(library, args.model, args.out / name, samples, ids[-48:], settings)
            continue
        *samples, tokens = np.random.RandomState(0).randint(3, TINY["vocab_size"], (9, 64)).tolist()
        for name, (family, sizes, settings) in CASES[library].items():
            with tempfile.TemporaryDirectory() as scratch:
                source = tiny_source(Path(scratch) / name, family, sizes)
                record(library, source, args.out / name, samples, tokens[:12], settings)


if __name__ == "__main__":
    main()
