"""Reads a checkpoint's configuration, and refuses whatever the model would get wrong."""

import warnings
from dataclasses import dataclass
from typing import Any

from jaxserve import checks
from jaxserve.checkpoint import MANIFEST, Checkpoint, PathLike, open_checkpoint
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.models import converted
from jaxserve.models.rope import Rope, read_rope

CONFIG_FILES = ("config.json", "generation_config.json", MANIFEST)
DTYPES = ("bfloat16", "float16", "float32")

_ARCHITECTURE = "LlamaForCausalLM"
# Our names for the sizes that config.json must state.
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's shape, as its checkpoint states it."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int
    dtype: str  # the checkpoint's
    eos_token_ids: tuple[int, ...]
    rms_norm_eps: float
    rope: Rope
    tie_word_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    quantization: str | None  # how the weights are stored


def load_config(name: PathLike, *, revision: str | None = None, download_dir: PathLike | None = None) -> ModelConfig:
    """The configuration of a hub name or folder. No weights are downloaded."""
    return read_config(open_checkpoint(name, CONFIG_FILES, revision=revision, download_dir=download_dir))


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    # First, since a newer format may be the reason for whatever else seems wrong.
    manifest = converted.read_manifest(checkpoint) if converted.is_converted(checkpoint) else None
    raw = checkpoint.read_json("config.json")
    if raw is None:
        raise checkpoint.missing("config.json", "Give a model in the format of transformers' save_pretrained.")
    _check_supported(checkpoint.name, raw)
    quantization = manifest.quantization if manifest else _read_quantization(checkpoint.name, raw)
    try:
        return parse_config(raw, checkpoint.read_json("generation_config.json") or {}, quantization)
    except InvalidInputError as error:
        raise CheckpointError(
            f"The configuration of {checkpoint.name} cannot be used: {error}. See its config.json."
        ) from error


def _check_supported(name: str, raw: dict[str, Any]) -> None:
    architectures, model_type = raw.get("architectures") or [_ARCHITECTURE], raw.get("model_type")
    if architectures != [_ARCHITECTURE] or model_type != "llama":
        raise CheckpointError(
            f"{name} has the architectures {raw.get('architectures')} and the model_type {model_type!r}, which is not "
            f"supported. Choose a Llama 2 or 3 checkpoint ({_ARCHITECTURE}, model_type 'llama')."
        )
    if raw.get("auto_map"):
        warnings.warn(f"{name} brings code of its own (auto_map). It is not run: this is a plain Llama.", stacklevel=1)


def _read_quantization(name: str, raw: dict[str, Any]) -> str | None:
    """Knows the FP8 that AutoFP8, ModelOpt and llm-compressor write. The tensors' shapes are checked as they load."""
    settings = raw.get("quantization_config")
    if not settings:
        return None
    match settings:
        case {"quant_method": "fp8", "activation_scheme": "static" | "dynamic" as scheme}:
            if not settings.get("weight_block_size"):
                return "fp8_static" if scheme == "static" else "fp8"
        case {"quant_method": "modelopt", "quant_algo": "FP8"}:
            return "fp8_static"
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)} if groups:
            kinds = set(map(_read_group, groups.values()))
            if len(kinds) == 1 and None not in kinds:
                return kinds.pop()
        case {"kv_cache_scheme": _} if not settings.get("config_groups"):
            return None
    raise CheckpointError(
        f"{name} has quantised weights (quantization_config in config.json) of a kind that is not supported. Choose "
        "the bfloat16 or float16 checkpoint and set quantization, or one with FP8 weights and activations that is "
        "scaled by tensor or by channel."
    )


def _read_group(group: object) -> str | None:
    match group:
        case {
            "weights": {"type": "float", "num_bits": 8, "strategy": "tensor" | "channel"},
            "input_activations": {"type": "float", "num_bits": 8, "strategy": strategy, "dynamic": bool(dynamic)},
        }:
            return {("token", True): "fp8", ("tensor", False): "fp8_static"}.get((str(strategy), dynamic))
    return None


def parse_config(raw: dict[str, Any], generation: dict[str, Any], quantization: str | None) -> ModelConfig:
    """Has the defaults of transformers' LlamaConfig, which takes seconds to import and lets unsupported values by."""
    raw = {key: value for key, value in raw.items() if value is not None}
    sizes = {ours: checks.integer(theirs, raw.get(theirs), 1) for ours, theirs in _SIZES.items()}
    heads = sizes["num_heads"]
    kv_heads = checks.integer("num_key_value_heads", raw.get("num_key_value_heads", heads), 1)
    if heads % kv_heads:
        checks.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({heads})", kv_heads)
    head_dim = checks.integer("head_dim", raw.get("head_dim", sizes["hidden_size"] // heads), 2)
    if head_dim % 2:
        checks.refuse("head_dim", "even", head_dim)
    checks.one_of("hidden_act", raw.get("hidden_act", "silu"), ("silu", "swish"))
    positions = checks.integer("max_position_embeddings", raw.get("max_position_embeddings", 2048), 2)
    window = checks.integer("sliding_window", raw.get("sliding_window", positions), 1)
    if window < positions and raw.get("use_sliding_window", True):
        checks.refuse("sliding_window", "null, since a Llama attends to its whole context", window)
    return ModelConfig(
        **sizes,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=positions,
        dtype=checks.one_of("dtype", raw.get("dtype", raw.get("torch_dtype", "float32")), DTYPES),
        eos_token_ids=_end_ids(raw, generation, sizes["vocab_size"]),
        rms_norm_eps=checks.number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0, above_low=True),
        rope=read_rope(raw, positions),
        tie_word_embeddings=checks.boolean("tie_word_embeddings", raw.get("tie_word_embeddings", False)),
        attention_bias=checks.boolean("attention_bias", raw.get("attention_bias", False)),
        mlp_bias=checks.boolean("mlp_bias", raw.get("mlp_bias", False)),
        quantization=quantization,
    )


def _end_ids(raw: dict[str, Any], generation: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    """Those of generation_config.json, or else of config.json. One outside the vocabulary can end nothing."""
    field, value = "the eos_token_id of generation_config.json", generation.get("eos_token_id")
    if value is None:
        field, value = "eos_token_id", raw.get("eos_token_id", [])
    ids = [checks.integer(field, token, -1) for token in (value if isinstance(value, list) else [value])]
    return tuple(token for token in dict.fromkeys(ids) if 0 <= token < vocab_size)
