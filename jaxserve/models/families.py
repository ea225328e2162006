"""The families that the one Llama serves: all that sets each apart, as transformers has it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    architecture: str
    # For the keys that config.json leaves out, where they are not a Llama's. A key that is null gets a Llama's.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # For the keys that its model does not read, whatever config.json says.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    attention_biases: tuple[str, ...] = ("qkv", "out")  # the projections that `attention_bias` is about
    slides: bool = True  # whether it can have a sliding window
    qk_norm: bool = False
    partial_rotation: bool = False
    rope_aliases: Mapping[str, str] = field(default_factory=dict)
    # The projections that it stores as one tensor, with the parts in a Llama's order.
    joined: Mapping[str, str] = field(default_factory=dict)


_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_NO_WINDOW_SWITCHES = {"use_sliding_window": True, "max_window_layers": 0}
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

FAMILIES = {  # by model_type
    "llama": Family(name="Llama 2 or 3", architecture="LlamaForCausalLM", slides=False),
    "mistral": Family(
        name="Mistral",
        architecture="MistralForCausalLM",
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        fixed=_NO_BIASES | _NO_WINDOW_SWITCHES,
    ),
    "qwen2": Family(
        name="Qwen2 or 2.5",
        architecture="Qwen2ForCausalLM",
        defaults=_QWEN,
        fixed={"attention_bias": True, "mlp_bias": False},
        attention_biases=("qkv",),
    ),
    "qwen3": Family(
        name="Qwen3",
        architecture="Qwen3ForCausalLM",
        defaults=_QWEN | {"head_dim": 128},
        fixed={"mlp_bias": False},
        qk_norm=True,
    ),
    "phi3": Family(
        name="Phi-3",
        architecture="Phi3ForCausalLM",
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        fixed=_NO_BIASES | _NO_WINDOW_SWITCHES | {"layer_types": None},
        partial_rotation=True,
        rope_aliases={"su": "longrope", "yarn": "longrope"},
        joined={"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"},
    ),
}

# By model_type, the models with an encoder: the package beside this file that loads each, and what to call it.
WITH_ENCODER = {
    "idefics3": ("vision", "SmolVLM (Idefics3ForConditionalGeneration)"),
    "smolvlm": ("vision", "SmolVLM2 (SmolVLMForConditionalGeneration)"),
    "llava": ("vision", "LLaVA (LlavaForConditionalGeneration)"),
    "whisper": ("seq2seq", "Whisper (WhisperForConditionalGeneration)"),
    "t5": ("seq2seq", "T5 (T5ForConditionalGeneration)"),
    "mt5": ("seq2seq", "mT5 (MT5ForConditionalGeneration)"),
}

SUPPORTED = ", ".join(
    [f"{family.name} ({family.architecture})" for family in FAMILIES.values()]
    + [name for _, name in WITH_ENCODER.values()]
)
