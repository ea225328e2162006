"""Opens the `model` of a `speculative_config`: a smaller model, Medusa's heads or an EAGLE-3 layer."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.checkpoint import INDEX, Checkpoint, open_checkpoint
from jaxserve.config import EngineOptions
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.models import eagle, medusa
from jaxserve.models.config import load_config
from jaxserve.models.loading import Unread, open_model, random_weight, stored_weights
from jaxserve.models.source import Source
from jaxserve.models.weights import Layout, Tensor, check_tensors, list_tensors, stacked_shape
from jaxserve.speculation import SpeculativeConfig


@dataclass(frozen=True)
class UnreadHeads:
    """Heads that have passed every check short of reading their weights."""

    build: Callable[[Mapping[str, Any]], Any]
    layout: Layout
    tensors: Mapping[str, Tensor] | None  # None for random weights
    dtype: jnp.dtype
    tables: Mapping[str, np.ndarray]  # of integers, which have been read

    def outline(self) -> Any:
        shapes = {name: jax.ShapeDtypeStruct(stacked_shape(parts), self.dtype) for name, parts in self.layout.items()}
        return self.build(shapes | dict(self.tables))

    def load(self) -> Any:
        if self.tensors is None:
            shapes = {name: stacked_shape(parts) for name, parts in self.layout.items()}
            return self.build({name: random_weight(len(name), shapes[name], self.dtype, None) for name in shapes})
        source = Source(
            tensors=self.tensors, layout=self.layout, kv_scales={}, quantization=None, quantized=frozenset()
        )
        return self.build(stored_weights(source, self.dtype) | jax.device_put(dict(self.tables)))


def open_draft(config: SpeculativeConfig, options: EngineOptions, target: Unread) -> Unread | UnreadHeads | None:
    if config.model is None:
        return None
    where: dict[str, Any] = {"revision": config.revision, "download_dir": options.download_dir}
    if config.method == "draft_model":
        # Past its own limit it drafts badly, which changes no output.
        length = min(target.config.length(options.max_model_len), load_config(config.model, **where).longest)
        draft = open_model(
            config.model, dtype=target.dtype.name, load_format=options.load_format, max_model_len=length, **where
        )
        if (size := draft.config.vocab_size) != target.config.vocab_size:
            raise InvalidInputError(
                f"the draft model {config.model} has a vocabulary of {size} tokens, but {options.model} has "
                f"{target.config.vocab_size}: choose one with the same tokenizer"
            )
        return draft
    checkpoint = open_checkpoint(config.model, ("config.json", INDEX), **where)
    if (raw := checkpoint.read_json("config.json")) is None:
        raise checkpoint.missing("config.json", f"Give a checkpoint for the method {config.method!r}.")
    tensors = None if options.load_format == "dummy" else _list_tensors(checkpoint)
    try:
        heads = (_open_medusa if config.method == "medusa" else _open_eagle)(raw, tensors, target)
    except InvalidInputError as error:
        raise CheckpointError(
            f"{checkpoint.name} cannot be used as {config.method} for {options.model}: {error}"
        ) from error
    if tensors is not None:
        read = {name: tensor for name, tensor in tensors.items() if name not in (*heads.tables, *eagle.UNUSED)}
        check_tensors(
            checkpoint.name, read, {name: shape for parts in heads.layout.values() for name, shape in parts.items()}
        )
    if config.method == "medusa" and (count := len(heads.outline().heads)) < config.num_speculative_tokens:
        raise InvalidInputError(
            f"num_speculative_tokens is {config.num_speculative_tokens}, but {checkpoint.name} has {count} heads"
        )
    return heads


def _list_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    checkpoint.fetch([medusa.FILE])
    own = checkpoint.folder / medusa.FILE
    return list_tensors([own] if own.is_file() else checkpoint.weight_files())


def _open_medusa(raw: dict[str, Any], tensors: Mapping[str, Tensor] | None, target: Unread) -> UnreadHeads:
    return UnreadHeads(medusa.Medusa, medusa.layout(raw, target.config, tensors), tensors, target.dtype, {})


def _open_eagle(raw: dict[str, Any], tensors: Mapping[str, Tensor] | None, target: Unread) -> UnreadHeads:
    config, tables = eagle.read_config(raw, target.config), {}
    size, vocab_size = config.draft_vocab_size, target.config.vocab_size
    if tensors is not None and (eagle.OFFSETS in tensors or size != vocab_size):
        stored = tensors.get(eagle.OFFSETS)
        if stored is None or stored.shape != (size,) or stored.dtype not in ("I64", "I32"):
            raise InvalidInputError(f"its draft vocabulary needs the tensor {eagle.OFFSETS}, of {size} integers")
        offsets: np.ndarray = np.empty(size, np.int64 if stored.dtype == "I64" else np.int32)
        stored.read_into(offsets)
        if not ((ids := offsets + np.arange(size)) >= 0).all() or ids.max() >= vocab_size:
            raise InvalidInputError(f"{eagle.OFFSETS} leads outside the vocabulary of {vocab_size} tokens")
        tables[eagle.OFFSETS] = offsets.astype(np.int32)
    return UnreadHeads(
        functools.partial(eagle.Eagle, config), eagle.layout(config, tensors), tensors, target.dtype, tables
    )
