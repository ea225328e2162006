"""Tiny Whispers and T5s, and sounds for them. The same arguments always give the same values."""

import io
from pathlib import Path

import numpy as np
import soundfile
from safetensors.numpy import save_file
from tokenizers import Tokenizer, processors

from tests.checkpoints import EOS, TOKENIZER_SIZE, write_json, write_tokenizer

RATE, CLIP_SECONDS, POSITIONS = 16_000, 2, 100
LANGUAGES = ("en", "de", "fr")
_NAMES = ("startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "notimestamps")
START, EN, DE, FR, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_TIMESTAMPS = range(TOKENIZER_SIZE, TOKENIZER_SIZE + len(_NAMES))
ZERO = NO_TIMESTAMPS + 1  # the first timestamp
BANNED, BANNED_FIRST = [*range(40, TOKENIZER_SIZE, 5), START], [EOS, *range(4, TOKENIZER_SIZE, 2)]
STAMP_BIAS = {ZERO + place: 9.0 - place / 15 for place in range(POSITIONS + 1)}

_HIDDEN, _INNER, _HEADS = 128, 192, 2


class _Tensors(dict):
    def __init__(self, seed):
        self.random = np.random.RandomState(seed)

    def matrix(self, name, *shape, gain=1.0, bias=False):
        self[f"{name}.weight"] = self.random.standard_normal(shape) * gain / np.sqrt(np.prod(shape[1:]))
        if bias:
            self[f"{name}.bias"] = self.random.standard_normal(shape[0]) * 0.2

    def norm(self, name, bias=False):
        self[f"{name}.weight"] = self.random.uniform(0.5, 1.5, _HIDDEN)
        if bias:
            self[f"{name}.bias"] = self.random.standard_normal(_HIDDEN) * 0.1

    def vocabulary(self, name, size, gain):
        """Greedy output is words and ASCII."""
        self.matrix(name, size, _HIDDEN, gain=gain)
        ids = np.arange(size)[:, None]
        self[f"{name}.weight"] *= np.where((ids >= 35) & (ids < 130) | (ids >= 280) & (ids < TOKENIZER_SIZE), 1, 0.3)

    def save(self, folder):
        save_file(
            {name: x.astype(np.float32) for name, x in self.items()}, folder / "model.safetensors", {"format": "pt"}
        )
        return folder


def write_whisper(folder, bins=80, english=False):
    """It hears 2 s at once. With `english` it has no tokens for a language or a task in its prompt."""
    folder, vocab = write_tokenizer(folder, chat_template=None), ZERO + POSITIONS + 1
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _NAMES])
    tokenizer.add_tokens([f"<|{place / 50:.2f}|>" for place in range(POSITIONS + 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = {"decoder_start_token_id": START, "eos_token_id": EOS, "pad_token_id": EOS, "bos_token_id": EOS}
    config = {"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper", "vocab_size": vocab}
    config |= {"d_model": _HIDDEN, "num_mel_bins": bins, "max_source_positions": POSITIONS, "max_target_positions": 48}
    config |= {"encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": _INNER}
    config |= {"decoder_layers": 2, "decoder_attention_heads": _HEADS, "decoder_ffn_dim": _INNER}
    write_json(folder / "config.json", config | ids)
    generation = {"suppress_tokens": BANNED, "begin_suppress_tokens": BANNED_FIRST, "is_multilingual": not english}
    generation |= {"no_timestamps_token_id": NO_TIMESTAMPS, "prev_sot_token_id": PREVIOUS}
    generation["max_initial_timestamp_index"] = 5
    generation["forced_decoder_ids"] = [[1, NO_TIMESTAMPS]] if english else [[1, None], [2, TRANSCRIBE]]
    if not english:
        generation["lang_to_id"] = {f"<|{code}|>": EN + at for at, code in enumerate(LANGUAGES)}
        generation["task_to_id"] = {"transcribe": TRANSCRIBE, "translate": TRANSLATE}
    write_json(folder / "generation_config.json", generation | ids)
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": bins, "chunk_length": CLIP_SECONDS}
    write_json(folder / "preprocessor_config.json", features)

    tensors = _Tensors(bins + 1)
    tensors.matrix("model.encoder.conv1", _HIDDEN, bins, 3, gain=3, bias=True)
    tensors.matrix("model.encoder.conv2", _HIDDEN, _HIDDEN, 3, gain=2, bias=True)
    tensors.vocabulary("model.decoder.embed_tokens", vocab, 3)
    for side, positions in (("encoder", POSITIONS), ("decoder", 48)):
        tensors.matrix(f"model.{side}.embed_positions", positions, _HIDDEN, gain=4 if side == "encoder" else 24)
        tensors.norm(f"model.{side}.layer_norm", bias=True)
        for layer in range(config[f"{side}_layers"]):
            at = f"model.{side}.layers.{layer}"
            for attention in ("self_attn", "encoder_attn")[: 1 + (side == "decoder")]:
                tensors.norm(f"{at}.{attention}_layer_norm", bias=True)
                for part, gain in {"q": 2, "k": 1.5, "v": 1, "out": 2}.items():
                    tensors.matrix(f"{at}.{attention}.{part}_proj", _HIDDEN, _HIDDEN, gain=gain, bias=part != "k")
            tensors.norm(f"{at}.final_layer_norm", bias=True)
            tensors.matrix(f"{at}.fc1", _INNER, _HIDDEN, bias=True)
            tensors.matrix(f"{at}.fc2", _HIDDEN, _INNER, bias=True)
    return tensors.save(folder)


def write_t5(folder, gated=True):
    """Like flan-t5, or else like the first T5, whose head is tied."""
    folder, vocab, width = write_tokenizer(Path(folder), sentencepiece=True, chat_template=None), 512, 3 * 64
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", EOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"architectures": ["T5ForConditionalGeneration"], "model_type": "t5", "vocab_size": vocab}
    config |= {"d_model": _HIDDEN, "d_kv": 64, "d_ff": _INNER, "num_heads": 3, "num_layers": 3, "num_decoder_layers": 2}
    config |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16, "n_positions": 64}
    config |= {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": EOS}
    if gated:
        config |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    write_json(folder / "config.json", config)

    tensors = _Tensors(2 + gated)
    tensors.vocabulary("shared", vocab, 24)
    if gated:
        tensors.vocabulary("lm_head", vocab, 3)
    for side, layers in (("encoder", 3), ("decoder", 2)):
        tensors.norm(f"{side}.final_layer_norm")
        tensors.matrix(f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias", 8, 3, gain=3)
        for layer in range(layers):
            modules = ["SelfAttention", *["EncDecAttention"] * (side == "decoder"), "DenseReluDense"]
            for place, module in enumerate(modules):
                tensors.norm(f"{side}.block.{layer}.layer.{place}.layer_norm")
                at = f"{side}.block.{layer}.layer.{place}.{module}"
                if module != "DenseReluDense":
                    for part, gain in {"q": 0.35, "k": 1, "v": 1}.items():
                        tensors.matrix(f"{at}.{part}", width, _HIDDEN, gain=gain)
                    tensors.matrix(f"{at}.o", _HIDDEN, width, gain=3)
                    continue
                for part in ("wi_0", "wi_1") if gated else ("wi",):
                    tensors.matrix(f"{at}.{part}", _INNER, _HIDDEN)
                tensors.matrix(f"{at}.wo", _HIDDEN, _INNER, gain=2)
    return tensors.save(folder)


MODELS = {
    "whisper80": write_whisper,
    "whisper128": lambda folder: write_whisper(folder, 128, english=True),
    "t5_gated": write_t5,
    "t5_tied": lambda folder: write_t5(folder, gated=False),
}


def sound(seed, seconds=1.5, rate=RATE):
    """Gliding tones. At any rate it is the same sound."""
    time, (pitches, glides, beats) = np.arange(round(seconds * rate)) / rate, np.random.RandomState(seed).rand(3, 6, 1)
    tones = np.sin(2 * np.pi * (100 + 3000 * pitches + 200 * glides * time) * time) * np.sin(20 * beats * time) ** 2
    return (tones.sum(axis=0) / 8).astype(np.float32)


def encoded(samples, rate=RATE, kind="WAV", subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind, **options)
    return file.getvalue()
