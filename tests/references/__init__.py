"""transformers' float32 answers, as `record.py` wrote them."""

import json
from pathlib import Path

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


def load_reference(name):
    """`tiny` and `smollm2` have `cases`, a `chat` and 16-bit `errors`; `variants` has a case for each of `VARIANTS`.

    `decoding` has `drawn`, `greedy` and `beams`: our parameters, and what they give for the first prompt of `tiny`.
    """
    return json.loads((FOLDER / f"{name}.json").read_bytes())
