"""transformers' float32 answers, as `record.py` wrote them."""

import json
from pathlib import Path

from tests.checkpoints import of_family

FOLDER = Path(__file__).parent

SAMPLED = slice(None, None, 3)  # the cases that `errors` covers

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}

# Overrides for `write_tiny_llama`.
VARIANTS = {
    "theta": {"rope_theta": 500000.0},
    "theta_new_spelling": {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "linear_new_spelling": {
        "rope_theta": None,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0},
    },
    "llama3": {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
    "llama3_new_spelling": {
        "rope_theta": None,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **_LLAMA3},
    },
    "tied": {"tie_word_embeddings": True},
    "head_dim": {"head_dim": 128, "num_key_value_heads": 1},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "llama2_defaults": {
        "num_key_value_heads": None,
        "rope_theta": None,
        "rms_norm_eps": None,
        "tie_word_embeddings": None,
        "dtype": None,
        "torch_dtype": "float16",
    },
}

_FACTORS = {"short_factor": [1 + i / 20 for i in range(12)], "long_factor": [1 + i / 2 for i in range(12)]}
_PHI4 = {"partial_rotary_factor": 0.75, "tie_word_embeddings": True, "rms_norm_eps": None, "num_hidden_layers": 1}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_WINDOW = {"use_sliding_window": True, "sliding_window": 20}
_DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 3.0}, "num_hidden_layers": 1}

FAMILY_LENGTH = 112  # of each case of `FAMILIES`, with its output
# Overrides for `write_tiny_llama`, and a max_model_len. With one, the prompt alone is past the original context.
FAMILIES = {
    "mistral": (of_family("mistral", sliding_window=20), None),
    "mistral_layer_types": (
        of_family("mistral", sliding_window=9, head_dim=32, layer_types=["sliding_attention", "full_attention"]),
        None,
    ),
    "qwen2": (of_family("qwen2", **_WINDOW, max_window_layers=1), None),
    "qwen2_yarn": (of_family("qwen2", sliding_window=20, max_position_embeddings=64, rope_scaling=_YARN), None),
    "qwen3": (of_family("qwen3", rope_theta=1e6, head_dim=32, attention_bias=True, rms_norm_eps=None), None),
    "phi3": (of_family("phi3", sliding_window=33), None),
    "longrope_short": (
        of_family("phi3", **_PHI4, original_max_position_embeddings=128, rope_scaling={"type": "longrope", **_FACTORS}),
        None,
    ),
    "longrope_long": (
        of_family("phi3", **_PHI4, original_max_position_embeddings=64, rope_scaling={"type": "longrope", **_FACTORS}),
        300,
    ),
    "dynamic_short": (of_family("llama", **_DYNAMIC, max_position_embeddings=128), None),
    "dynamic_long": (of_family("llama", **_DYNAMIC, max_position_embeddings=64), FAMILY_LENGTH),
}

# Changes to a config.json that has the sizes alone. transformers' reading of each is recorded, with no weights.
_PHI_FACTORS = {"short_factor": [1 + i / 20 for i in range(16)], "long_factor": [1 + i / 2 for i in range(16)]}
SIZES = {
    "vocab_size": 8,
    "hidden_size": 2048,
    "intermediate_size": 8,
    "num_hidden_layers": 30,
    "num_attention_heads": 64,
}
SETTINGS = [
    *({"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3", "phi3")),
    {"model_type": "mistral", "sliding_window": None},
    {"model_type": "mistral", "use_sliding_window": False, "max_window_layers": 5, "attention_bias": True},
    {"model_type": "qwen2", "use_sliding_window": True, "num_key_value_heads": None, "attention_bias": False},
    {"model_type": "qwen3", **_WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 15},
    {"model_type": "qwen2", "rope_scaling": _YARN | {"original_max_position_embeddings": 32768}, "rope_theta": 1e6},
    {"model_type": "qwen3", "rope_parameters": _YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}},
    {"model_type": "llama", "rope_scaling": _YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}},
    {"model_type": "llama", "rope_scaling": _YARN | {"factor": None, "attention_factor": 1.1}},
    {"model_type": "llama", "rope_scaling": _YARN, "original_max_position_embeddings": 512},
    {"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": {"type": "yarn", **_PHI_FACTORS}},
    {"model_type": "phi3", "rope_scaling": {"type": "longrope", "factor": 8.0, **_PHI_FACTORS}},
]

# A model_type, the class that its tokenizer_config.json declares, and whether it is SentencePiece's kind.
TOKENIZERS = [
    ("mistral", "LlamaTokenizer", True),
    ("mistral", "PreTrainedTokenizerFast", False),
    ("qwen2", "Qwen2Tokenizer", False),
    ("qwen3", "Qwen2Tokenizer", False),
    ("phi3", "LlamaTokenizer", True),
    ("phi3", "GPT2Tokenizer", False),
]


def load_reference(name):
    """`tiny` and `smollm2` have `cases`, a `chat` and 16-bit `errors`; `variants` has a case for each of `VARIANTS`.

    `families` has `cases`, `settings` and `tokenizers`, for `FAMILIES`, `SETTINGS` and `TOKENIZERS`.
    `decoding` has `drawn`, `greedy` and `beams`: our parameters, and what they give for the first prompt of `tiny`.
    """
    return json.loads((FOLDER / f"{name}.json").read_bytes())
