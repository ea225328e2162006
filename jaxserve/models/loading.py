"""Builds a model from a checkpoint. Nothing is unpickled, and no code of the checkpoint's is run."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxserve import checks
from jaxserve.checkpoint import INDEX, Checkpoint, PathLike, open_checkpoint
from jaxserve.errors import InvalidInputError
from jaxserve.models import converted, llama, quant
from jaxserve.models.config import CONFIG_FILES, DTYPES, ModelConfig, read_config
from jaxserve.models.layers import Quantized
from jaxserve.models.source import Source, choose_quantization, make_source, stored_tensors
from jaxserve.models.weights import Layout, Tensor, read_each, read_tensors, stacked_shape

logger = logging.getLogger("jaxserve")

_DUMMY_INPUT_SCALE = 1 / 16  # the activations of random weights have a variance near 1
_SCALE = jax.ShapeDtypeStruct((), jnp.float32)


def load_model(
    name: PathLike,
    *,
    dtype: DTypeLike = "auto",
    quantization: str | None = None,
    revision: str | None = None,
    download_dir: PathLike | None = None,
    load_format: str = "auto",
    max_model_len: int | None = None,
    trust_remote_code: bool = False,
) -> llama.Llama:
    """Loads a hub name or folder onto the default device.

    Args:
        dtype: `bfloat16`, `float16` or `float32`. `auto` is the checkpoint's on a GPU and float32 on a CPU.
        quantization: `fp8`, `fp8_static`, `int8`, `int4` (groups of 64) or `int4_g128`, for the layers' matrices.
            None leaves them as they are stored.
        revision: A branch, tag or commit on the hub.
        download_dir: Where downloads are kept, in place of the Hugging Face cache.
        load_format: `auto` or `safetensors`. `dummy` reads only the configuration and makes random weights.
        max_model_len: The longest text that it will be given. LongRoPE and dynamic RoPE are set for it.
        trust_remote_code: Refused if true.
    """
    checks.no_remote_code(trust_remote_code)
    options: dict[str, Any] = {"revision": revision, "download_dir": download_dir, "load_format": load_format}
    return open_model(name, dtype=dtype, quantization=quantization, max_model_len=max_model_len, **options).load()


@dataclass(frozen=True)
class Unread:
    """A model that has passed every check short of reading its weights."""

    config: ModelConfig
    dtype: jnp.dtype
    quantization: str | None
    source: Source | None  # None for random weights

    def outline(self) -> llama.Llama:
        """The model with shapes in place of arrays, which is all that compiling needs."""
        source = self.source
        layout, quantized = (source.layout, source.quantized) if source else self._random_layout()
        shape = functools.cache(self._weight_shape)
        weights = {name: shape(stacked_shape(parts), name in quantized) for name, parts in layout.items()}
        weights |= dict.fromkeys(source.kv_scales if source else (), _SCALE)
        return llama.Llama(self.config, weights, self.quantization)

    def load(self) -> llama.Llama:
        weights = stored_weights(self.source, self.dtype) if self.source else self._random_weights()
        return llama.Llama(self.config, weights, self.quantization)

    def _weight_shape(self, shape: tuple[int, ...], quantized: bool) -> Any:
        if not (quantized and self.quantization):
            return jax.ShapeDtypeStruct(shape, self.dtype)
        fields = quant.tensor_types(self.quantization, *shape)
        fields |= {"input_scale": _SCALE} if self.quantization == "fp8_static" else {}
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
        return {name: random_weight(seed, *kind) for seed, (name, kind) in enumerate(kinds.items())}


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
    """Downloads and checks what `load_model` would read."""
    _check_options(dtype, load_format)
    files = CONFIG_FILES if load_format == "dummy" else (*CONFIG_FILES, INDEX)
    checkpoint = open_checkpoint(name, files, revision=revision, download_dir=download_dir)
    config = read_config(checkpoint).limited(max_model_len, max_window, sinks)
    return open_llama(checkpoint, config, dtype=dtype, quantization=quantization, load_format=load_format)


def _check_options(dtype: DTypeLike, load_format: str) -> None:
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
    _check_options(dtype, load_format)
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
    source = None if load_format == "dummy" else make_source(checkpoint, tensors(checkpoint), config, quantization)
    return Unread(config, jnp.dtype(dtype), quantization, source)


def stored_weights(source: Source, dtype: jnp.dtype) -> dict[str, Array | Quantized]:
    """Stacks, converts and quantises on the host, so that the device holds nothing but the finished weights."""
    device = jax.config.jax_default_device  # a setting of the calling thread

    def load(name: str) -> Array | Quantized:
        parts = source.layout[name]
        weight: Any
        if source.quantization and name in source.quantized:
            weight = quant.make_weight(source.quantization, _stack([source.read_quantized(part) for part in parts]))
        else:
            weight = read_tensors(source.tensors, parts, dtype).reshape(stacked_shape(parts))
        with jax.default_device(device):
            return jax.block_until_ready(jax.device_put(weight))

    scales = {weight: jax.device_put(source.read_scale(name)) for weight, name in source.kv_scales.items()}
    return read_each(source.layout, source.tensors, load) | scales


def _stack(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The parts share one input, so they share its scale: the largest clips nothing that another would keep."""
    fields = {key: [part[key] for part in parts] for key in parts[0]}
    return {key: np.max(values) if key == "input_scale" else np.concatenate(values) for key, values in fields.items()}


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
