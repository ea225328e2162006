"""Builds a model from a checkpoint. Nothing is unpickled, and no code of the checkpoint's is run."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxserve import checks
from jaxserve.checkpoint import INDEX, Checkpoint, PathLike, open_checkpoint
from jaxserve.errors import InvalidInputError
from jaxserve.models import converted, llama, quant, streamed
from jaxserve.models.config import CONFIG_FILES, DTYPES, ModelConfig, read_config
from jaxserve.models.layers import Quantized
from jaxserve.models.source import Source, choose_quantization, make_source, stored_tensors
from jaxserve.models.weights import FLOATS, Layout, Tensor, read_each, read_tensors, stacked_shape

logger = logging.getLogger("jaxserve")

_DUMMY_INPUT_SCALE = 1 / 16  # the activations of random weights have a variance near 1
_SCALE = jax.ShapeDtypeStruct((), jnp.float32)


@dataclass(frozen=True)
class Unread:
    """A model that has passed every check short of reading its weights."""

    config: ModelConfig
    dtype: jnp.dtype
    quantization: str | None
    source: Source | None  # None for random weights
    on_device: float = 1.0  # the fraction of the layers that is not streamed
    spread: Callable[[str, Any], Any] | None = None  # puts each weight on a mesh

    def outline(self) -> llama.Llama:
        """The model with shapes in place of arrays, which is all that compiling needs."""
        source, place = self.source, self._placer()
        layout, quantized = (source.layout, source.quantized) if source else self._random_layout()
        shape = functools.cache(self._quantized_shape)

        def weight(name: str) -> Any:
            if name not in quantized:
                return jax.ShapeDtypeStruct(stacked_shape(layout[name]), self.dtype)
            return _joined(
                [shape(stacked_shape(parts)) for parts in (source.stacks(name) if source else [layout[name]])]
            )

        weights = {name: place(name, weight(name)) for name in layout}
        weights |= dict.fromkeys(source.kv_scales if source else (), _SCALE)
        return llama.Llama(self.config, weights, self.quantization)

    def load(self) -> llama.Llama:
        source, views = self.source, self.spread is not None
        weights = stored_weights(source, self.dtype, self._placer(), views) if source else self._random_weights()
        return llama.Llama(self.config, weights, self.quantization)

    def _placer(self) -> Callable[[str, Any], Any]:
        return self.spread or streamed.placer(self.config.num_layers, self.on_device)

    @property
    def _ordered(self) -> bool:
        return self.source.ordered if self.source else bool(self.config.scheme and self.config.scheme.ordered)

    def _quantized_shape(self, shape: tuple[int, ...]) -> Any:
        assert self.quantization is not None
        fields = quant.tensor_types(self.quantization, *shape)
        fields |= {"input_scale": _SCALE} if self.quantization == "fp8_static" else {}
        fields |= {"order": jax.ShapeDtypeStruct(shape[1:], jnp.int32)} if self._ordered else {}
        return jax.eval_shape(functools.partial(quant.make_weight, self.quantization), fields)

    def _random_layout(self) -> tuple[Layout, frozenset[str]]:
        layout = llama.layout(self.config, own_head=not self.config.tie_word_embeddings)
        return layout, frozenset(llama.projections(layout) if self.quantization else ())

    def _random_weights(self) -> dict[str, Array | Quantized]:
        layout, quantized = self._random_layout()
        kinds = {
            name: (stacked_shape(parts), self.dtype, self.quantization if name in quantized else None)
            for name, parts in layout.items()
        }
        # Compiled side by side, but run one at a time, since temporaries would leave holes between the weights.
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda kind: random_weight.lower(0, *kind).compile(), set(kinds.values())))
        weights, place = {}, self._placer()
        for seed, (name, kind) in enumerate(kinds.items()):
            weight = random_weight(seed, *kind)
            if name in quantized and self._ordered:
                weight = replace(weight, order=np.random.default_rng(seed).permutation(kind[0][1]).astype(np.int32))
            weights[name] = place(name, weight)
        return weights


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
    """Downloads and checks a Llama. `kinds.load_model` describes the options."""
    check_options(dtype, load_format)
    files = CONFIG_FILES if load_format == "dummy" else (*CONFIG_FILES, INDEX)
    checkpoint = open_checkpoint(name, files, revision=revision, download_dir=download_dir)
    config = read_config(checkpoint).limited(max_model_len, max_window, sinks)
    return open_llama(checkpoint, config, dtype=dtype, quantization=quantization, load_format=load_format)


def check_options(dtype: DTypeLike, load_format: str) -> None:
    checks.one_of("load_format", load_format, ("auto", "safetensors", "dummy"))
    checks.one_of("dtype", jnp.dtype(dtype).name if isinstance(dtype, type) else dtype, ("auto", *DTYPES))


def open_llama(
    checkpoint: Checkpoint,
    config: ModelConfig,
    *,
    dtype: DTypeLike = "auto",
    quantization: str | None = None,
    load_format: str = "auto",
    tensors: Callable[[Checkpoint], Mapping[str, Tensor]] = stored_tensors,
) -> Unread:
    """A Llama that may be one part of its checkpoint: `tensors` lists that part, once the options have passed."""
    check_options(dtype, load_format)
    if dtype == "auto":
        dtype = "float32" if jax.default_backend() == "cpu" else config.dtype
    if load_format == "safetensors" and converted.is_converted(checkpoint):
        raise InvalidInputError(f"load_format is 'safetensors', but {checkpoint.name} is converted. Choose 'auto'.")
    quantization = choose_quantization(checkpoint, config, quantization)
    if quantization in quant.FP8_KINDS and not quant.has_fp8_arithmetic():
        logger.warning(
            "%s has no FP8 arithmetic, so only the weights are FP8: activations stay in %s",
            *(jax.local_devices()[0].device_kind, jnp.dtype(dtype).name),
        )
    if config.scheme:
        rounded = quantization in quant.FP8_KINDS and quant.has_fp8_arithmetic()
        logger.info(
            "%s is stored as %s. Its weights are held as %s, and multiply activations in %s",
            *(checkpoint.name, config.scheme, quantization, "FP8" if rounded else jnp.dtype(dtype).name),
        )
    source = None if load_format == "dummy" else make_source(checkpoint, tensors(checkpoint), config, quantization)
    return Unread(config, jnp.dtype(dtype), quantization, source)


def stored_weights(
    source: Source,
    dtype: jnp.dtype,
    place: Callable[[str, Any], Any] = lambda _, weight: jax.device_put(weight),
    views: bool = False,
) -> dict[str, Array | Quantized]:
    """Stacks, converts and quantises on the host, so that the device holds nothing but the finished weights.

    With `views`, `place` gets a weight of floats as a list of its unread parts, to take what it needs.
    """
    device = jax.config.jax_default_device  # a setting of the calling thread

    def load(name: str) -> Array | Quantized:
        parts = source.layout[name]
        weight: Any
        if source.quantization and name in source.quantized:
            stacks = (_stack([source.read_quantized(part) for part in stack]) for stack in source.stacks(name))
            weight = _joined([quant.make_weight(source.quantization, fields) for fields in stacks])
        elif views and all(source.tensors[part].dtype in FLOATS for part in parts):
            weight = [source.tensors[part].view() for part in parts]
        else:
            weight = read_tensors(source.tensors, parts, dtype).reshape(stacked_shape(parts))
        with jax.default_device(device):
            return jax.block_until_ready(place(name, weight))

    scales = {weight: jax.device_put(source.read_scale(name)) for weight, name in source.kv_scales.items()}
    return read_each(source.layout, source.tensors, load) | scales


def _stack(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The parts share one input, so they share its scale: the largest clips nothing that another would keep."""
    fields = {key: [part[key] for part in parts] for key in parts[0]}
    joins: dict[str, Any] = {"input_scale": np.max, "order": lambda orders: orders[0]}
    return {key: joins.get(key, np.concatenate)(values) for key, values in fields.items()}


def _joined(stacks: list[Quantized]) -> Quantized:
    return stacks[0] if len(stacks) == 1 else quant.SplitWeight(tuple(stacks))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def random_weight(seed: int, shape: tuple[int, ...], dtype: jnp.dtype, quantization: str | None) -> Array | Quantized:
    if quantization is None:
        return _random(seed, shape, dtype)
    fields = quant.quantize(quantization, _random(seed, shape, jnp.dtype(jnp.float32)))
    fields |= {"input_scale": jnp.float32(_DUMMY_INPUT_SCALE)} if quantization == "fp8_static" else {}
    return quant.make_weight(quantization, fields)


def _random(seed: int, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """A matrix that keeps its input's variance, or a vector of ones."""
    if len(shape) == 1:
        return jnp.ones(shape, dtype)
    bits = jax.random.bits(jax.random.key(seed, impl="rbg"), shape, jnp.uint8)
    return ((bits - 127.5) * (math.sqrt(3 / shape[1]) / 128)).astype(dtype)
