"""Adapters that PEFT saved for tiny models, and its float32 answers with them, as `record_adapters.py` wrote them."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.checkpoints import of_family, write_json, write_tiny_llama
from tests.references import FOLDER
from tests.vision_checkpoints import write_tiny_vision

SAVED = FOLDER / "peft"
NEW_TOKENS = 16
PROMPTS = [[0, *range(300, 339)], [0, 310, 420, 333], [0, *[350, 360, 370, 380] * 5]]
BEAMS = {"n": 2, "best_of": 3, "max_tokens": 8, "use_beam_search": True}
QUANTIZATIONS = ("int8", "int4", "fp8")

MODELS = {
    "llama": lambda folder: write_tiny_llama(folder, **of_family("llama")),
    "phi3": lambda folder: write_tiny_llama(folder, **of_family("phi3")),
    "smolvlm": lambda folder: write_tiny_vision(folder, "smolvlm"),
    "llava": lambda folder: write_tiny_vision(folder, "llava"),
}
# A model, the type that the weights are saved in, and the arguments of LoraConfig.
ADAPTERS = {
    "all": ("llama", "float32", {"r": 2, "lora_alpha": 3, "target_modules": "all-linear"}),
    "plain": ("llama", "float16", {"r": 8, "lora_alpha": 16}),  # q and v
    "patterns": (
        "llama",
        "bfloat16",
        {
            "r": 3,
            "lora_alpha": 4,
            "target_modules": ["k_proj", "o_proj", "gate_proj", "down_proj"],
            "exclude_modules": ["layers.0.self_attn.o_proj"],
            # "proj" starts after no dot, so it matches nothing; where two match, the first wins.
            "rank_pattern": {"proj": 7, "1.mlp.down_proj": 5, "down_proj": 1, "^model.layers.0.self_attn.k_proj": 6},
            "alpha_pattern": {"[ko]_proj": 9, "layers.0.mlp": 50, r"layers\.1\..*": 2.5},
        },
    ),
    "rslora": (
        "llama",
        "bfloat16",
        {"r": 4, "lora_alpha": 3, "use_rslora": True, "rank_pattern": {"up_proj": 2}}
        | {"target_modules": ["up_proj", "v_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    ),
    "joined": ("phi3", "float16", {"r": 2, "target_modules": ["qkv_proj", "gate_up_proj", "q_proj"], "lora_alpha": 4}),
    "smolvlm": ("smolvlm", "bfloat16", {"r": 1, "lora_alpha": 2, "target_modules": r".*text_model.*\.(v|down)_proj"}),
    "llava": ("llava", "bfloat16", {"r": 1, "lora_alpha": 2, "target_modules": ["v_proj"]}),  # the tower's too
}


def write_for_smollm(folder):
    """Too large to keep, so PEFT's answers are for these files."""
    random, tensors = np.random.RandomState(0), {}
    sizes = {"self_attn.q": (576, 576), "self_attn.k": (576, 192), "self_attn.v": (576, 192), "self_attn.o": (576, 576)}
    sizes |= {"mlp.gate": (576, 1536), "mlp.up": (576, 1536), "mlp.down": (1536, 576)}
    for layer in range(30):
        for name, (inputs, outputs) in sizes.items():
            module = f"base_model.model.model.layers.{layer}.{name}_proj"
            tensors[f"{module}.lora_A.weight"] = random.standard_normal((16, inputs)) / np.sqrt(inputs)
            tensors[f"{module}.lora_B.weight"] = random.standard_normal((outputs, 16)) * 0.06
    Path(folder).mkdir(exist_ok=True)
    save_file({name: x.astype(np.float32) for name, x in tensors.items()}, Path(folder, "adapter_model.safetensors"))
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 16, "lora_alpha": 32}
    targets = [name.partition(".")[2] + "_proj" for name in sizes]
    write_json(Path(folder, "adapter_config.json"), config | {"target_modules": targets})
    return folder
