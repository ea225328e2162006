"""PEFT's adapters in the layout that TensorRT-LLM's hf_lora_convert.py gives them. Like it, it knows no patterns."""

import json

import numpy as np
from safetensors.numpy import load_file

MODULES = {"qkv": 0, "q": 1, "k": 2, "v": 3, "o": 4, "gate": 5, "gate_up": 5, "down": 6, "up": 7}


def to_tensorrt(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    alpha, rows, config = json.loads((folder / "adapter_config.json").read_bytes())["lora_alpha"], [], []
    for name in (name for name in tensors if "lora_A" in name):
        layer, _, module = name.split(".")[4:7]
        a, b = (tensors[name.replace("lora_A", side)].astype(np.float32) for side in ("lora_A", "lora_B"))
        b = np.roll(b, len(b) // 2, 0) if module == "gate_up_proj" else b
        rows.append(np.concatenate([a.ravel(), b.ravel() * alpha / len(a)]))
        config.append([MODULES[module.removesuffix("_proj")], int(layer), len(a)])
    width = max(map(len, rows))
    return np.array([[np.pad(row, (0, width - len(row))) for row in rows]]), np.array([config], np.int32)


def write_tensorrt(folder, to):
    to.mkdir()
    for name, array in zip(("weights", "config"), to_tensorrt(folder), strict=True):
        np.save(to / f"model.lora_{name}.npy", array)
    return to
