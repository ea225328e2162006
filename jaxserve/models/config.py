"""Reads a checkpoint's configuration, and refuses whatever the model would get wrong."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

from jaxserve import checks
from jaxserve.checkpoint import MANIFEST, Checkpoint, PathLike, open_checkpoint
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.models import converted
from jaxserve.models.families import FAMILIES, SUPPORTED, WITH_ENCODER, Family
from jaxserve.models.rope import Rope, read_rope
from jaxserve.models.schemes import SETTINGS_FILES, Scheme, read_scheme, unsupported

_EMBEDDING_MODULES = "modules.json"  # of sentence-transformers

CONFIG_FILES = ("config.json", "generation_config.json", MANIFEST, _EMBEDDING_MODULES, *SETTINGS_FILES)
DTYPES = ("bfloat16", "float16", "float32")
MOST_LAYERS = 4096  # each costs memory before any weight is there to contradict the count

_LAYER_TYPES = ("full_attention", "sliding_attention")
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

    model_type: str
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
    biased: tuple[str, ...]  # the projections that have a bias
    windows: tuple[int | None, ...]  # how many keys a token sees in each layer; None for all
    quantization: str | None  # the weight type that holds them as they are stored
    sinks: int = 0  # leading keys that stay in sight beside a window
    scheme: Scheme | None = None  # of a quantised checkpoint that another tool wrote
    # The length that `windows` and `rope` have been set for. It changes no program, so it is not compared.
    limit: int | None = field(default=None, compare=False, repr=False)

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the projections' inputs."""
        return self.hidden_size, self.intermediate_size, self.num_heads * self.head_dim

    @property
    def longest(self) -> int:
        """The most that max_model_len can be."""
        return self.rope.longest(self.max_position_embeddings)

    @property
    def widest_window(self) -> int | None:
        """None unless every layer has a window."""
        return max(filter(None, self.windows)) if all(self.windows) else None

    def length(self, max_model_len: int | None) -> int:
        """What that option means for this model."""
        if max_model_len is None:
            return self.limit or self.rope.default_length(self.max_position_embeddings)
        if checks.integer("max_model_len", max_model_len, 2) > self.longest:
            raise InvalidInputError(f"max_model_len is {max_model_len}, but the model has {self.longest} positions")
        if self.limit and max_model_len > self.limit:
            raise InvalidInputError(
                f"max_model_len is {max_model_len}, but the module is set for {self.limit}: give load_model the same"
            )
        return max_model_len

    def limited(self, max_model_len: int | None, max_window: int | None = None, sinks: int = 0) -> "ModelConfig":
        """For texts of at most that length. A window that holds them whole is no window."""
        length = self.length(max_model_len)
        sizes = (min(window or length, max_window or length) for window in self.windows)
        windows = tuple(size if size < length else None for size in sizes)
        return replace(self, rope=self.rope.set_for(length), windows=windows, sinks=sinks, limit=length)


def load_config(name: PathLike, *, revision: str | None = None, download_dir: PathLike | None = None) -> ModelConfig:
    """The configuration of a hub name or folder. No weights are downloaded."""
    return read_config(open_checkpoint(name, CONFIG_FILES, revision=revision, download_dir=download_dir))


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    # First, since a newer format may be the reason for whatever else seems wrong.
    manifest = converted.read_manifest(checkpoint) if converted.is_converted(checkpoint) else None
    raw = checkpoint.read_json("config.json")
    if raw is None:
        raise checkpoint.missing("config.json", "Give a model in the format of transformers' save_pretrained.")
    model_type = _read_model_type(checkpoint, raw)
    try:
        config = parse_config(raw, checkpoint.read_json("generation_config.json") or {}, None, model_type)
    except InvalidInputError as error:
        raise CheckpointError(
            f"The configuration of {checkpoint.name} cannot be used: {error}. See its config.json."
        ) from error
    return replace(config, quantization=manifest.quantization) if manifest else as_stored(config, checkpoint)


def as_stored(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """With the quantisation that the checkpoint states."""
    if (scheme := read_scheme(checkpoint)) is None:
        return config
    if (scheme.packing or scheme.group or not scheme.symmetric) and any(width % 32 for width in config.widths):
        raise unsupported(checkpoint.name, f"{scheme} in a model whose widths {config.widths} are not multiples of 32")
    return replace(config, quantization=scheme.quantization(config.widths), scheme=scheme)


def _read_model_type(checkpoint: Checkpoint, raw: dict[str, Any]) -> str:
    name, architectures, model_type = checkpoint.name, raw.get("architectures"), raw.get("model_type")
    advice = f"Choose a checkpoint of one of these: {SUPPORTED}."
    if str(model_type) in WITH_ENCODER:
        raise CheckpointError(
            f"{name} is a {WITH_ENCODER[str(model_type)][1]}. A model with an encoder can be served, but cannot be "
            "converted or be a draft."
        )
    family = FAMILIES.get(str(model_type))
    if family is None or (architectures and architectures != [family.architecture]):
        raise CheckpointError(
            f"{name} has the architectures {architectures} and the model_type {model_type!r}, which is not supported. "
            + advice
        )
    # Some embedding models keep the architecture of the model that they were trained from.
    if (checkpoint.folder / _EMBEDDING_MODULES).exists() or raw.get("is_causal") is False:
        raise CheckpointError(
            f"{name} is an embedding model (it has a {_EMBEDDING_MODULES}, or is_causal is false), which is not "
            f"supported. {advice}"
        )
    if raw.get("auto_map"):
        warnings.warn(
            f"{name} brings code of its own (auto_map). It is not run: this is a plain {family.architecture}.",
            stacklevel=1,
        )
    return str(model_type)


def parse_config(
    raw: dict[str, Any], generation: dict[str, Any], quantization: str | None, model_type: str = "llama"
) -> ModelConfig:
    """Has the defaults of transformers' classes, which take seconds to import and let unsupported values by."""
    family = FAMILIES[model_type]
    raw = {key: value for key, value in {**family.defaults, **raw, **family.fixed}.items() if value is not None}
    sizes: dict[str, Any] = {ours: checks.integer(theirs, raw.get(theirs), 1) for ours, theirs in _SIZES.items()}
    checks.integer("num_hidden_layers", sizes["num_layers"], 1, MOST_LAYERS)
    heads = sizes["num_heads"]
    kv_heads = checks.integer("num_key_value_heads", raw.get("num_key_value_heads", heads), 1)
    if heads % kv_heads:
        checks.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({heads})", kv_heads)
    head_dim = checks.integer("head_dim", raw.get("head_dim", sizes["hidden_size"] // heads), 2)
    if head_dim % 2:
        checks.refuse("head_dim", "even", head_dim)
    checks.one_of("hidden_act", raw.get("hidden_act", "silu"), ("silu", "swish"))
    positions = checks.integer("max_position_embeddings", raw.get("max_position_embeddings", 2048), 2)
    rope = read_rope(raw, family, positions, head_dim)
    biases = {"attention_bias": family.attention_biases, "mlp_bias": ("gate_up", "down")}
    return ModelConfig(
        model_type=model_type,
        **sizes,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=positions,
        dtype=checks.one_of("dtype", raw.get("dtype", raw.get("torch_dtype", "float32")), DTYPES),
        eos_token_ids=end_ids(raw, generation, sizes["vocab_size"]),
        rms_norm_eps=checks.number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0, above_low=True),
        rope=rope,
        tie_word_embeddings=checks.boolean("tie_word_embeddings", raw.get("tie_word_embeddings", False)),
        biased=tuple(name for key in biases if checks.boolean(key, raw.get(key, False)) for name in biases[key]),
        windows=_windows(raw, family, sizes["num_layers"], rope.longest(positions)),
        quantization=quantization,
    )


def _windows(raw: dict[str, Any], family: Family, layers: int, longest: int) -> tuple[int | None, ...]:
    types = raw.get("layer_types")
    if types is not None and not (
        isinstance(types, list) and len(types) == layers and all(kind in _LAYER_TYPES for kind in types)
    ):
        checks.refuse("layer_types", f"a list of {layers} entries, each {' or '.join(_LAYER_TYPES)}", types)
    if "sliding_window" not in raw or not checks.boolean("use_sliding_window", raw.get("use_sliding_window", True)):
        if "sliding_attention" in (types or ()):
            checks.refuse("layer_types", "full_attention alone, since no sliding_window is in use", types)
        return (None,) * layers
    if (window := checks.integer("sliding_window", raw["sliding_window"], 1)) >= longest:
        return (None,) * layers
    if not family.slides:
        checks.refuse("sliding_window", f"null, since a {family.architecture} attends to its whole context", window)
    if types is not None:
        return tuple(window if kind == "sliding_attention" else None for kind in types)
    first = checks.integer("max_window_layers", raw.get("max_window_layers", 0), 0)
    return tuple(window if layer >= first else None for layer in range(layers))


def end_ids(raw: dict[str, Any], generation: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    """Those of generation_config.json, or else of config.json. One outside the vocabulary can end nothing."""
    field, value = "the eos_token_id of generation_config.json", generation.get("eos_token_id")
    if value is None:
        field, value = "eos_token_id", raw.get("eos_token_id", [])
    ids = [checks.integer(field, token, -1) for token in (value if isinstance(value, list) else [value])]
    return tuple(token for token in dict.fromkeys(ids) if 0 <= token < vocab_size)
