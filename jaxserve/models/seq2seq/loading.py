"""Builds Whisper or T5 from a checkpoint."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.checkpoint import INDEX, PathLike, open_checkpoint
from jaxserve.errors import InvalidInputError
from jaxserve.models.loading import check_options, random_weight, stored_weights
from jaxserve.models.seq2seq.blocks import Seq2Seq
from jaxserve.models.seq2seq.config import FILES, Seq2SeqConfig, read_config
from jaxserve.models.seq2seq.t5 import T5
from jaxserve.models.seq2seq.whisper import Whisper
from jaxserve.models.source import Source, stored_tensors
from jaxserve.models.weights import Layout, check_tensors, stacked_shape

_MODELS: dict[str, type[T5] | type[Whisper]] = {"t5": T5, "whisper": Whisper}


@dataclass(frozen=True)
class Unread:
    """As a Llama's."""

    config: Seq2SeqConfig
    dtype: jnp.dtype
    layout: Layout
    source: Source | None  # None for random weights
    quantization = None

    def outline(self) -> Seq2Seq:
        shapes = {name: jax.ShapeDtypeStruct(stacked_shape(parts), self.dtype) for name, parts in self.layout.items()}
        return _MODELS[self.config.model_type](self.config, shapes)

    def load(self) -> Seq2Seq:
        if self.source:
            weights = stored_weights(self.source, self.dtype)
        else:
            shapes = enumerate((name, stacked_shape(parts)) for name, parts in self.layout.items())
            weights = {name: random_weight(seed, shape, self.dtype, None) for seed, (name, shape) in shapes}
        return _MODELS[self.config.model_type](self.config, weights)


def load_config(name: PathLike, *, revision: str | None = None, download_dir: PathLike | None = None) -> Seq2SeqConfig:
    return read_config(open_checkpoint(name, FILES, revision=revision, download_dir=download_dir))


def open_model(
    name: PathLike,
    *,
    dtype: DTypeLike = "auto",
    quantization: str | None = None,
    revision: str | None = None,
    download_dir: PathLike | None = None,
    load_format: str = "auto",
    max_model_len: int | None = None,
    max_window: int | None = None,
    sinks: int = 0,
) -> Unread:
    check_options(dtype, load_format)
    if quantization is not None:
        raise InvalidInputError("quantization is not supported with an encoder-decoder model")
    checkpoint = open_checkpoint(name, (*FILES, INDEX), revision=revision, download_dir=download_dir)
    config = read_config(checkpoint).limited(max_model_len, max_window, sinks)
    if dtype == "auto":
        dtype = "float32" if jax.default_backend() == "cpu" else config.dtype
    model = _MODELS[config.model_type]
    tensors = {} if load_format == "dummy" else stored_tensors(checkpoint)
    layout = model.layout(config)
    # As in transformers, a stored head is used even if the configuration ties it to the embedding.
    if model.HEAD in tensors or not config.tie_word_embeddings:
        layout["head"] = {model.HEAD: (config.vocab_size, config.hidden_size)}
    if load_format == "dummy":
        return Unread(config, jnp.dtype(dtype), layout, None)
    shapes = {name: shape for parts in layout.values() for name, shape in parts.items()}
    check_tensors(checkpoint.name, {name: tensors[name] for name in tensors if name not in model.SPARE}, shapes)
    source = Source(tensors=tensors, layout=layout, kv_scales={}, quantization=None, quantized=frozenset())
    return Unread(config, jnp.dtype(dtype), layout, source)
