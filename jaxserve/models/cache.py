"""The paged KV cache, and a layer's attention through it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxserve import checks
from jaxserve.kernels import prefix_attention, write_kv
from jaxserve.kernels.checks import FP8
from jaxserve.kernels.dispatch import check_device, choose_implementation
from jaxserve.models.batch import Batch

if TYPE_CHECKING:
    from jaxserve.models.llama import Llama

type LayerCache = tuple[Float[Array, "pages page_size kv_heads dim"], Float[Array, "pages page_size kv_heads dim"]]
type Scales = tuple[Float[Array, ""], Float[Array, ""]] | None  # of the keys and the values

_FP8_TYPES = {"fp8": jnp.float8_e4m3fn, "fp8_e4m3": jnp.float8_e4m3fn, "fp8_e5m2": jnp.float8_e5m2}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Cache:
    layers: tuple[LayerCache, ...]  # separate arrays, so that a donated one is updated in place
    implementation: str = field(metadata={"static": True})
    page_size: int = field(metadata={"static": True})
    num_pages: int = field(metadata={"static": True})


def make_cache(
    model: "Llama", *, num_pages: int, page_size: int = 16, dtype: str = "auto", implementation: str = "auto"
) -> Cache:
    """An empty cache for `model`.

    Args:
        num_pages, page_size: The cache holds their product in tokens.
        dtype: `auto` is the model's. `fp8` (or `fp8_e4m3`) and `fp8_e5m2` use the checkpoint's scales, if it has any.
        implementation: The attention kernels that will read it, as in `prefix_attention`.
    """
    config = model.config
    page_size = checks.integer("page_size", page_size, 1)
    num_pages = checks.integer("num_pages", num_pages, 1, checks.INT32_MAX // page_size)
    stored = _FP8_TYPES.get(checks.one_of("the cache's dtype", dtype, ("auto", *_FP8_TYPES)), model.dtype)
    implementation = choose_implementation(
        implementation,
        dtype=model.dtype,
        cache_dtype=stored,
        head_dim=config.head_dim,
        group=config.num_heads // config.num_kv_heads,
        page_size=page_size,
    )
    check_device(implementation, implementation, interpret=False)
    shape = (num_pages, page_size, config.num_kv_heads, config.head_dim)
    layers = tuple((jnp.zeros(shape, stored), jnp.zeros(shape, stored)) for _ in range(config.num_layers))
    return Cache(layers=layers, implementation=implementation, page_size=page_size, num_pages=num_pages)


def write(
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"],
    batch: Batch,
    kv: LayerCache,
    scales: Scales,
    implementation: str,
) -> LayerCache:
    return write_kv(*kv, k, v, batch.slots, **used_scales(kv, scales), implementation=implementation)


def attend(
    q: Float[Array, "tokens heads dim"],
    batch: Batch,
    kv: LayerCache,
    scales: Scales,
    window: int | None,
    implementation: str,
    sinks: int = 0,
    *,
    scale: float | None = None,
    bias: Float[Array, "heads distances"] | None = None,
) -> Float[Array, "tokens heads dim"]:
    """The new keys and values must be in the cache."""
    return prefix_attention(
        q,
        *kv,
        batch.page_table,
        batch.kv_lengths,
        batch.query_starts,
        **used_scales(kv, scales),
        window=window,
        shared_prefix=batch.shared_prefix,
        tree_mask=batch.tree_mask,
        sinks=sinks if window else 0,  # a layer with no window sees them as it is
        scale=scale,
        bias=bias,
        deterministic=batch.deterministic,
        implementation=implementation,
    )


def used_scales(kv: LayerCache, scales: Scales) -> dict[str, Any]:
    """Only an FP8 cache is scaled."""
    return {"k_scale": scales[0], "v_scale": scales[1]} if scales is not None and kv[0].dtype in FP8 else {}
