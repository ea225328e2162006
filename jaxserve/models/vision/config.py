"""Reads the configuration of a model that takes images, with transformers' defaults for what it leaves out."""

from dataclasses import dataclass
from typing import Any

from jaxserve import checks
from jaxserve.models.config import MOST_LAYERS, ModelConfig, parse_config
from jaxserve.models.families import FAMILIES

type Json = dict[str, Any]

ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu", "relu", "silu")

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "eos_token_id")
# transformers saves a text_config without the keys that have their class's value, even these.
_TEXT_DEFAULTS = {
    "llama": (32000, 4096, 11008, 32, 32, 2),
    "mistral": (32000, 4096, 14336, 32, 32, 2),
    "qwen2": (151936, 4096, 22016, 32, 32, None),
    "qwen3": (151936, 4096, 22016, 32, 32, None),
    "phi3": (32064, 3072, 8192, 32, 32, 32000),
}
_SIGLIP: Json = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_LLAVA_TOWERS: dict[str, Json] = {
    "clip_vision_model": _SIGLIP | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "siglip_vision_model": _SIGLIP,
}
_SMOLVLM_TOWER: Json = _SIGLIP | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    """The shape of a vision transformer and of the projector after it."""

    model_type: str  # the whole checkpoint's
    image_token_id: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    image_size: int
    patch_size: int
    activation: str
    eps: float
    output_size: int
    taps: tuple[int, ...]  # the projector reads the states after that many layers, side by side
    clip: bool = False  # a class token comes first, and a norm follows the embeddings, which have no bias
    drops_first: bool = False
    shuffle: int | None = None  # SmolVLM norms the states, and joins a square of this many a side into one token
    projector_activation: str | None = None  # LLaVA's, between two matrices
    projector_bias: bool = False

    @property
    def grid(self) -> int:
        """Patches on a side. Pixels that fill no whole one are not read."""
        return self.image_size // self.patch_size

    @property
    def length(self) -> int:
        """Tokens of the prompt for one tile."""
        return (self.grid**2 + self.clip - self.drops_first) // (self.shuffle or 1) ** 2


def text_config(raw: Json, generation: Json) -> ModelConfig:
    text = section(raw, "text_config")
    model_type = checks.one_of("the model_type of text_config", text.get("model_type", "llama"), FAMILIES)
    outer = {key: raw[key] for key in ("eos_token_id",) if raw.get(key) is not None}
    if dtype := raw.get("dtype") or raw.get("torch_dtype"):
        outer["dtype"] = dtype
    if raw.get("tie_word_embeddings"):
        outer["tie_word_embeddings"] = raw["tie_word_embeddings"]
    defaults = dict(zip(_SIZES, _TEXT_DEFAULTS[model_type], strict=True))
    return parse_config(defaults | text | outer, generation, None, model_type)


def tower_config(raw: Json, text: ModelConfig) -> TowerConfig:
    given, is_llava = section(raw, "vision_config"), raw["model_type"] == "llava"
    kind = given.get("model_type", "clip_vision_model")
    if is_llava:
        checks.one_of("the model_type of vision_config", kind, _LLAVA_TOWERS)
    vision = (_LLAVA_TOWERS[kind] if is_llava else _SMOLVLM_TOWER) | given

    def size(key: str, most: int = checks.INT32_MAX) -> int:
        return checks.integer(f"the {key} of vision_config", vision[key], 1, most)

    hidden, heads, side = map(size, ("hidden_size", "num_attention_heads", "image_size"))
    layers, patch = size("num_hidden_layers", MOST_LAYERS), size("patch_size", side)
    if hidden % heads:
        checks.refuse("the num_attention_heads of vision_config", f"a divisor of its hidden_size ({hidden})", heads)
    checks.one_of("the num_channels of vision_config", vision.get("num_channels", 3), (3,))
    token = raw.get("image_token_id", raw.get("image_token_index", 32000 if is_llava else 128257))
    projector = _llava(raw, layers, kind) if is_llava else _smolvlm(raw, layers, side // patch)
    return TowerConfig(
        model_type=raw["model_type"],
        image_token_id=checks.integer("image_token_id", token, 0, text.vocab_size - 1),
        hidden_size=hidden,
        intermediate_size=size("intermediate_size"),
        num_heads=heads,
        image_size=side,
        patch_size=patch,
        activation=checks.one_of("the hidden_act of vision_config", vision["hidden_act"], ACTIVATIONS),
        eps=checks.number("the layer_norm_eps of vision_config", vision["layer_norm_eps"], 0, above_low=True),
        output_size=text.hidden_size,
        **projector,
    )


def _llava(raw: Json, layers: int, kind: str) -> Json:
    chosen, strategy = raw.get("vision_feature_layer", -2), raw.get("vision_feature_select_strategy", "default")
    listed = chosen if isinstance(chosen, list) and chosen else [chosen]
    activation = raw.get("projector_hidden_act", "gelu")
    return {
        "taps": tuple(checks.integer("vision_feature_layer", at, -layers - 1, layers) % (layers + 1) for at in listed),
        "clip": kind == "clip_vision_model",
        "drops_first": checks.one_of("vision_feature_select_strategy", strategy, ("default", "full")) == "default",
        "projector_activation": checks.one_of("projector_hidden_act", activation, ACTIVATIONS),
        "projector_bias": checks.boolean("multimodal_projector_bias", raw.get("multimodal_projector_bias", True)),
    }


def _smolvlm(raw: Json, layers: int, grid: int) -> Json:
    if grid % (shuffle := checks.integer("scale_factor", raw.get("scale_factor", 2), 1)):
        checks.refuse("scale_factor", f"a divisor of the {grid} patches on an image's side", shuffle)
    return {"taps": (layers,), "shuffle": shuffle}


def section(raw: Json, key: str) -> Json:
    if not isinstance(value := raw.get(key), dict):
        checks.refuse(key, "an object", value)
    return value
