"""Reads the configuration of Whisper or T5, and refuses whatever the model would get wrong."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from jaxserve import checks
from jaxserve.checkpoint import Checkpoint
from jaxserve.config import EncoderInfo
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.media.whisper import Whisper
from jaxserve.models.config import DTYPES, MOST_LAYERS, ModelConfig, end_ids
from jaxserve.models.rope import Rope

FILES = ("config.json", "generation_config.json", "preprocessor_config.json")

_ARCHITECTURES = {"whisper": "WhisperForConditionalGeneration", "t5": "T5ForConditionalGeneration"}
_ACTIVATIONS = ("gelu", "gelu_new", "relu", "silu")
_LONGEST_T5 = 1 << 14  # its positions are relative, so this bounds only the encoder's work

type _Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(ModelConfig):
    """The inherited sizes are the decoder's."""

    encoder_layers: int
    encoder_heads: int
    encoder_intermediate_size: int
    encoder_shape: tuple[int, ...]  # of its longest input
    activation: str
    gated: bool = False
    score_scale: float | None = None  # None is the usual
    output_scale: float = 1.0
    buckets: int = 0  # these two are of T5's relative positions
    max_distance: int = 0
    settings: str  # `EncoderInfo.settings` as JSON, since a configuration must hash

    @property
    def encoder_info(self) -> EncoderInfo:
        text, shape = self.model_type == "t5", self.encoder_shape
        return EncoderInfo(
            kind=self.model_type,
            cross=True,
            dtype="int32" if text else "float32",
            shape=shape,
            length=shape[0] if text else shape[1] // 2,
            ragged=text,
            settings=json.loads(self.settings),
        )

    def length(self, max_model_len: int | None) -> int:
        if self.model_type == "t5" and max_model_len is not None:
            return checks.integer("max_model_len", max_model_len, 2, max(self.longest, _LONGEST_T5))
        return super().length(max_model_len)

    def limited(self, max_model_len: int | None, max_window: int | None = None, sinks: int = 0) -> "Seq2SeqConfig":
        """T5's encoder takes as many tokens as its decoder."""
        if max_window is not None or sinks:
            name = "sink_token_length" if max_window is None else "max_attention_window_size"
            raise InvalidInputError(f"{name} is not supported with an encoder-decoder model")
        length = self.length(max_model_len)
        return replace(self, encoder_shape=(length,)) if self.model_type == "t5" else self


def read_config(checkpoint: Checkpoint) -> Seq2SeqConfig:
    raw, generation, features = (
        {key: value for key, value in (checkpoint.read_json(file) or {}).items() if value is not None} for file in FILES
    )
    wanted = _ARCHITECTURES[raw["model_type"]]
    if raw.get("architectures", [wanted]) not in ([wanted], ["T5WithLMHeadModel"]):  # T5's older name
        raise CheckpointError(
            f"{checkpoint.name} has the architectures {raw['architectures']}, which is not supported. Choose a "
            f"checkpoint of {wanted}."
        )
    if raw.get("quantization_config"):
        raise CheckpointError(
            f"{checkpoint.name} has quantised weights (quantization_config in config.json), which are not supported "
            "with an encoder-decoder model. Choose the checkpoint that it was made from."
        )
    try:
        return _whisper(raw, generation or raw, features) if raw["model_type"] == "whisper" else _t5(raw, generation)
    except InvalidInputError as error:
        raise CheckpointError(
            f"The configuration of {checkpoint.name} cannot be used: {error}. See its {', '.join(FILES)}."
        ) from error


def _sizes(raw: _Json) -> Callable[..., int]:
    def size(name: str, default: int | None = None) -> int:
        most = MOST_LAYERS if name.endswith("_layers") else checks.INT32_MAX
        return checks.integer(name, raw.get(name, default), 1, most)

    return size


def _shared(raw: _Json, generation: _Json, *, layers: int, heads: int, head_dim: int) -> _Json:
    vocab_size = _sizes(raw)("vocab_size")
    return {
        "model_type": raw["model_type"],
        "vocab_size": vocab_size,
        "hidden_size": _sizes(raw)("d_model"),
        "num_layers": layers,
        "num_heads": heads,
        "num_kv_heads": heads,
        "head_dim": head_dim,
        "dtype": checks.one_of("dtype", raw.get("dtype", raw.get("torch_dtype", "float32")), DTYPES),
        "eos_token_ids": end_ids(raw, generation, vocab_size),
        "rope": Rope(kind="default", theta=1.0, dim=0),  # nothing turns
        "tie_word_embeddings": checks.boolean("tie_word_embeddings", raw.get("tie_word_embeddings", True)),
        "biased": (),
        "windows": (None,) * layers,
        "quantization": None,
    }


def _start(raw: _Json, generation: _Json) -> int:
    start = generation.get("decoder_start_token_id", raw.get("decoder_start_token_id", raw.get("pad_token_id")))
    return checks.integer("decoder_start_token_id", start, 0, raw["vocab_size"] - 1)


def _t5(raw: _Json, generation: _Json) -> Seq2SeqConfig:
    size, kind = _sizes(raw), str(raw.get("feed_forward_proj", "relu"))
    layers, heads = size("num_decoder_layers", raw.get("num_layers")), size("num_heads")
    activation = raw.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    # transformers 5 saves every T5 as tied, and keeps what that used to imply under this name.
    scaled = checks.boolean(
        "scale_decoder_outputs", raw.get("scale_decoder_outputs", raw.get("tie_word_embeddings", True))
    )
    buckets = checks.integer("relative_attention_num_buckets", raw.get("relative_attention_num_buckets", 32), 4)
    distance = raw.get("relative_attention_max_distance", 128)
    return Seq2SeqConfig(
        **_shared(raw, generation, layers=layers, heads=heads, head_dim=size("d_kv")),
        intermediate_size=size("d_ff"),
        max_position_embeddings=size("n_positions", 512),
        rms_norm_eps=checks.number("layer_norm_epsilon", raw.get("layer_norm_epsilon", 1e-6), 0, above_low=True),
        encoder_layers=size("num_layers"),
        encoder_heads=heads,
        encoder_intermediate_size=size("d_ff"),
        encoder_shape=(size("n_positions", 512),),
        activation=checks.one_of("the activation of feed_forward_proj", activation, _ACTIVATIONS),
        gated=kind.startswith("gated-"),
        score_scale=1.0,
        output_scale=size("d_model") ** -0.5 if scaled else 1.0,
        buckets=buckets,
        max_distance=checks.integer("relative_attention_max_distance", distance, buckets // 2 + 1, _LONGEST_T5),
        settings=json.dumps({"start": _start(raw, generation)}),
    )


def _whisper(raw: _Json, generation: _Json, features: _Json) -> Seq2SeqConfig:
    size = _sizes(raw)
    hidden, heads = size("d_model"), size("decoder_attention_heads")
    for name in ("decoder_attention_heads", "encoder_attention_heads"):
        if hidden % size(name):
            checks.refuse(name, f"a divisor of d_model ({hidden})", raw[name])
    shared = _shared(raw, generation, layers=size("decoder_layers"), heads=heads, head_dim=hidden // heads)
    settings = _whisper_settings(raw, generation, features)
    return Seq2SeqConfig(
        **shared,
        intermediate_size=size("decoder_ffn_dim"),
        max_position_embeddings=size("max_target_positions", 448),
        rms_norm_eps=1e-5,
        encoder_layers=size("encoder_layers"),
        encoder_heads=size("encoder_attention_heads"),
        encoder_intermediate_size=size("encoder_ffn_dim"),
        encoder_shape=(settings.bins, settings.frames),
        activation=checks.one_of("activation_function", raw.get("activation_function", "gelu"), _ACTIVATIONS),
        settings=json.dumps(asdict(settings)),
    )


def _whisper_settings(raw: _Json, generation: _Json, features: _Json) -> Whisper:
    vocab_size, start = raw["vocab_size"], _start(raw, generation)

    def token(name: str, value: Any) -> Any:
        return None if value is None else checks.integer(name, value, 0, vocab_size - 1)

    def named(name: str) -> dict[str, int]:
        if not isinstance(ids := generation.get(name, {}), dict):
            checks.refuse(name, "an object", ids)
        return {key.strip("<|>"): token(f"each of {name}", value) for key, value in ids.items()}

    def banned(name: str) -> list[int]:
        ids = [checks.integer(f"each of {name}", one, -1) for one in checks.items(name, generation.get(name, []), 1024)]
        return [one for one in ids if 0 <= one < vocab_size]  # the others ban nothing

    whisper = Whisper(
        start=start,
        opening=[],
        languages=named("lang_to_id"),
        language=None,
        tasks=named("task_to_id"),
        no_timestamps=token("no_timestamps_token_id", generation.get("no_timestamps_token_id")),
        latest_start=checks.integer(latest := "max_initial_timestamp_index", generation.get(latest, vocab_size), 0),
        previous=token("prev_sot_token_id", generation.get("prev_sot_token_id")),
        banned=banned("suppress_tokens"),
        banned_first=banned("begin_suppress_tokens"),
        bins=_sizes(raw)("num_mel_bins", 80),
        frames=2 * _sizes(raw)("max_source_positions", 1500),
        rate=_sizes(features)("sampling_rate", 16_000),
        fft=_sizes(features)("n_fft", 400),
        hop=_sizes(features)("hop_length", 160),
    )
    language = whisper.code_of(generation["language"]) if whisper.languages and "language" in generation else None
    if whisper.tasks and (language or "task" in generation):
        task = checks.one_of("task", generation.get("task", "transcribe"), whisper.tasks)
        forced = [whisper.languages.get(language or ""), whisper.tasks[task]]
    else:  # the older way, which every first checkpoint has
        pairs = checks.items(
            "forced_decoder_ids", generation.get("forced_decoder_ids", raw.get("forced_decoder_ids", [])), 8
        )
        if not all(isinstance(pair, list) and len(pair) == 2 and pair[0] == at for at, pair in enumerate(pairs, 1)):
            checks.refuse("forced_decoder_ids", "pairs of a position, counting from 1, and a token", pairs)
        forced = [token("each of forced_decoder_ids", one) for _, one in pairs]
    if whisper.languages and forced[:1] in ([], [None]):
        forced[:1] = [start]
    opening = [start, *(one for one in forced if one not in (None, whisper.no_timestamps))]
    return replace(whisper, opening=opening, language=language)
