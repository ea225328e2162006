"""Builds SmolVLM or LLaVA from a checkpoint. Its language part is loaded as any Llama is; the tower stays in floats."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxserve.checkpoint import INDEX, Checkpoint, PathLike, open_checkpoint
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.media.tiles import Processor
from jaxserve.models import loading
from jaxserve.models.config import CONFIG_FILES, ModelConfig, as_stored
from jaxserve.models.families import SUPPORTED, WITH_ENCODER
from jaxserve.models.source import Source, stored_tensors
from jaxserve.models.vision.config import TowerConfig, section, text_config, tower_config
from jaxserve.models.vision.processor import read_processor, usual_settings
from jaxserve.models.vision.tower import SeeingLlama, Tower, layout
from jaxserve.models.weights import Layout, Tensor, check_tensors, stacked_shape

_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
# How the names of each part's tensors start. transformers has moved LLaVA's more than once.
_TOWER = re.compile(r"(model\.)?(vision_tower\.(vision_model\.)?|vision_model\.)")
_PROJECTOR = re.compile(r"(model\.)?(multi_modal_projector|connector)\.")
_HEAD = re.compile(r"^language_model\.(?=lm_head\.)")
_LANGUAGE = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)*")
# What LLaVA's towers keep for other uses: the layers past the last tap, the pooling, and a table of indices.
_SPARE = re.compile(r"encoder\.layers\.\d+\.|post_layernorm\.|head\.|embeddings\.position_ids")


@dataclass(frozen=True, kw_only=True)
class Unread(loading.Unread):
    tower: TowerConfig
    processor: Processor
    tower_source: Source | None

    def outline(self) -> SeeingLlama:
        shapes = {name: jax.ShapeDtypeStruct(stacked_shape(parts), self.dtype) for name, parts in self._layout.items()}
        return SeeingLlama(super().outline(), Tower(self.tower, self.processor, shapes))

    def load(self) -> SeeingLlama:
        weights = loading.stored_weights(self.tower_source, self.dtype) if self.tower_source else self._random_tower()
        return SeeingLlama(super().load(), Tower(self.tower, self.processor, weights))

    @property
    def _layout(self) -> Layout:
        return layout(self.tower, "", "")

    def _random_tower(self) -> dict[str, Array]:
        weights = {}
        for seed, (name, parts) in enumerate(self._layout.items()):
            rows, *rest = shape = stacked_shape(parts)
            flat = (rows, math.prod(rest)) if rest else shape
            weights[name] = loading.random_weight(seed, flat, self.dtype, None).reshape(shape)
        return weights


def load_config(name: PathLike, *, revision: str | None = None, download_dir: PathLike | None = None) -> ModelConfig:
    return _read_configs(open_checkpoint(name, CONFIG_FILES, revision=revision, download_dir=download_dir))[0]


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
    dummy = load_format == "dummy"
    files = (*CONFIG_FILES, _PROCESSOR, _IMAGE_PROCESSOR, *(() if dummy else (INDEX,)))
    checkpoint = open_checkpoint(name, files, revision=revision, download_dir=download_dir)
    config, tower = _read_configs(checkpoint)
    processor = _read_processor(checkpoint, tower, dummy)
    listed = functools.cache(stored_tensors)
    language = loading.open_llama(
        checkpoint,
        config.limited(max_model_len, max_window, sinks),
        dtype=dtype,
        quantization=quantization,
        load_format=load_format,
        tensors=lambda checkpoint: _language_part(listed(checkpoint)),
    )
    source = None if dummy else _tower_source(checkpoint.name, listed(checkpoint), tower)
    return Unread(**vars(language), tower=tower, processor=processor, tower_source=source)


def _read_configs(checkpoint: Checkpoint) -> tuple[ModelConfig, TowerConfig]:
    raw = checkpoint.read_json("config.json") or {}
    architectures, (_, known) = raw.get("architectures"), WITH_ENCODER[raw["model_type"]]
    if architectures and architectures != re.findall(r"\((\w+)\)", known):
        raise CheckpointError(
            f"{checkpoint.name} has the architectures {architectures}, which is not supported. Choose a checkpoint of "
            f"one of these, in transformers' own format (for LLaVA, those of llava-hf): {SUPPORTED}."
        )
    with _blaming(checkpoint, "config.json"):
        config = text_config(raw, checkpoint.read_json("generation_config.json") or {})
        tower = tower_config(raw, config)
    return as_stored(config, checkpoint), tower


def _read_processor(checkpoint: Checkpoint, tower: TowerConfig, dummy: bool) -> Processor:
    whole = checkpoint.read_json(_PROCESSOR) or {}
    nested = "image_processor" in whole  # as transformers 5 saves it
    with _blaming(checkpoint, _PROCESSOR if nested else _IMAGE_PROCESSOR):
        given = section(whole, "image_processor") if nested else checkpoint.read_json(_IMAGE_PROCESSOR)
        if given is None and not dummy:
            raise checkpoint.missing(_IMAGE_PROCESSOR, "It says how images are resized: save the processor there too.")
        return read_processor(usual_settings(tower) if given is None else given, tower)


@contextlib.contextmanager
def _blaming(checkpoint: Checkpoint, file: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise CheckpointError(
            f"The configuration of {checkpoint.name} cannot be used: {error}. See its {file}."
        ) from error


def _language_part(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under a plain Llama's names. A tensor of no part is among them, to be refused there."""
    others = [name for name in tensors if not (_TOWER.match(name) or _PROJECTOR.match(name))]
    return {_LANGUAGE.sub("model.", _HEAD.sub("", name)): tensors[name] for name in others}


def _tower_source(name: str, tensors: Mapping[str, Tensor], config: TowerConfig) -> Source:
    def prefix(pattern: re.Pattern[str], usual: str) -> str:
        return next((found[0] for found in map(pattern.match, tensors) if found), usual)

    tower = prefix(_TOWER, "model.vision_model.")
    weights = layout(config, tower, prefix(_PROJECTOR, "model.connector."))
    shapes = {tensor: shape for parts in weights.values() for tensor, shape in parts.items()}
    ours = [tensor for tensor in tensors if _TOWER.match(tensor) or _PROJECTOR.match(tensor)]
    if rounded := [tensor for tensor in ours if tensor.endswith((".qweight", ".weight_packed", ".weight_scale"))]:
        raise CheckpointError(
            f"{name} has a quantised vision tower or projector ({rounded[0]}), which is not supported. Choose a "
            "checkpoint in which only the language model is quantised."
        )
    spare = set() if config.shuffle else {t for t in ours if _SPARE.match(t.removeprefix(tower))}.difference(shapes)
    check_tensors(name, {tensor: tensors[tensor] for tensor in ours if tensor not in spare}, shapes)
    return Source(tensors=tensors, layout=weights, kv_scales={}, quantization=None, quantized=frozenset())
