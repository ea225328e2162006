"""Writes a PEFT folder with random weights for all seven projections of a Llama's shape."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def write_adapter(folder: Path, model: Path, rank: int, seed: int) -> Path:
    config = json.loads((model / "config.json").read_text())
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    dim = config.get("head_dim") or hidden // heads
    q, kv = heads * dim, config["num_key_value_heads"] * dim
    shapes = {
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    random, tensors = np.random.default_rng(seed), {}
    for name, (outputs, inputs) in shapes.items():
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            values = (random.standard_normal(shape) * 0.5 / shape[1] ** 0.5).astype(np.float16)
            for layer in range(config["num_hidden_layers"]):
                tensors[f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.partition(".")[2] for name in shapes]
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder
