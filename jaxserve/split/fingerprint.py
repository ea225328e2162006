"""What two servers must have in common for one's pages to be right in the other."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from jaxserve import __version__
from jaxserve.config import EngineInfo
from jaxserve.runner.step import Runner

_SHAPE = ("model_type", "vocab_size", "hidden_size", "num_layers", "num_heads", "num_kv_heads", "head_dim")
_SETTINGS = ("rms_norm_eps", "rope", "windows", "sinks")


def fingerprint(runner: Runner, info: EngineInfo) -> dict[str, str]:
    """The weights are known by their values on the device, so their name and folder count for nothing."""
    assert runner.paging is not None
    model, cache = runner.weights[0].outline, runner.forward.cache
    parts = {name: getattr(model.config, name) for name in (*_SHAPE, *_SETTINGS)}
    parts |= {
        "dtype": jnp.dtype(model.dtype).name,
        "quantization": model.quantization,
        "kv_cache_dtype": cache.layers[0][0].dtype.name,
        "block_size": cache.page_size,
        "deterministic": info.deterministic,
        "speculative method": info.speculative_method,
        "checksum of the weights": _checksum([array for weights in runner.weights for array in weights.arrays]),
        "page layout": runner.paging.form,
    }
    if info.deterministic:  # the load decides which server computes a page, so both must give it the same bits
        device = jax.local_devices()[0]
        parts |= {
            "device": (info.device, getattr(device, "core_count", None)),
            "attention_backend": info.attention,
            "max_loras": info.max_loras,
            "max_lora_rank": info.max_lora_rank,
            "version of jaxserve": __version__,
            "version of JAX": (jax.__version__, device.client.platform_version),
        }
    return {name: str(value) for name, value in parts.items()}


def _checksum(arrays: list[Array]) -> str:
    kinds = {jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays}
    with ThreadPoolExecutor() as pool:
        programs = dict(zip(kinds, pool.map(lambda kind: _sums.lower(kind).compile(), kinds), strict=True))
    device = jax.sharding.make_single_device_sharding(jax.local_devices()[0], memory_kind="device")
    # One at a time, since a streamed layer must be copied to the device for it.
    sums = [
        np.asarray(programs[jax.ShapeDtypeStruct(array.shape, array.dtype)](jax.device_put(array, device)))
        for array in arrays
    ]
    return hashlib.blake2b(np.array(sums).tobytes(), digest_size=8).hexdigest()


@jax.jit
def _sums(array: Array) -> UInt32[Array, " 2"]:
    """Of each element's bits, mixed with its index. Sums of integers are the same in any order, so on any device."""
    bits = lax.bitcast_convert_type(array, jnp.dtype(f"uint{jax.dtypes.itemsize_bits(array.dtype)}")).reshape(-1)
    mixed = bits.astype(jnp.uint32) + lax.iota(jnp.uint32, len(bits)) * np.uint32(0x9E3779B1)
    first = (mixed ^ (mixed >> 16)) * np.uint32(0x85EBCA6B)
    second = (first ^ (first >> 13)) * np.uint32(0xC2B2AE35)
    return jnp.stack([first.sum(), (second ^ (second >> 16)).sum()])
