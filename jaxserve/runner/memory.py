"""Decides how many pages the cache has, and how long a request can be with them."""

import logging
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax

from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.models.config import ModelConfig
from jaxserve.models.streamed import is_hosted
from jaxserve.parallel import mesh as meshes
from jaxserve.scheduler.state import window_pages

logger = logging.getLogger("jaxserve")

GIB = 2**30
CPU_CACHE_BYTES = GIB
# The scheduler copies its page columns each step. A small model would fill a card with pages that it cannot use.
MOST_DEFAULT_PAGES = 2**18
_SLACK_BYTES = GIB // 2  # for the allocator's fragments
ROUNDING_BYTES = _SLACK_BYTES // 2  # of the slack, what the weights may take beyond their size
_JAX_DEFAULT_FRACTION = 0.75
_SLICE_ROWS = 128  # scoring a prompt and the pipeline take as much as this many rows, however few there are
STREAMED_AT_ONCE = 3  # layers: the one that runs, the next, and the last until it is freed
_LIVE_RESULTS = 4  # raw and adjusted logits, of two steps in flight


def device_stats() -> dict[str, int]:
    mesh = meshes.current()
    return meshes.tightest_stats(mesh) if mesh else jax.local_devices()[0].memory_stats() or {}


def bytes_in_use() -> int:
    return device_stats().get("bytes_in_use", 0)


def size_of(tree: Any) -> int:
    """The bytes of some arrays, or of their shapes, on one device."""
    return sum(math.prod(meshes.own_shape(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def size_on_device(tree: Any) -> int:
    """Without the weights that are streamed from the host."""
    return size_of([leaf for leaf in jax.tree.leaves(tree) if not is_hosted(leaf)])


def is_fitted(options: EngineOptions) -> bool:
    """Whether the cache takes what the model and its largest step leave."""
    return (options.kv_cache_tokens is None or options.kv_cache_free_gpu_mem_fraction is not None) and on_gpu()


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


@dataclass(frozen=True, kw_only=True)
class Budget:
    options: EngineOptions
    page_bytes: int
    most_useful_pages: int  # with every row at its longest
    callers_bytes: int  # what the device held before the engine started

    def count_pages(self, *, unloaded_bytes: int, step_bytes: int) -> int:
        """`unloaded_bytes` are those of the weights, and of other arrays, that the device does not hold yet."""
        options = self.options
        if options.kv_cache_tokens is not None and not is_fitted(options):
            pages = -(-options.kv_cache_tokens // options.block_size)
            free = max(_free_bytes() - unloaded_bytes - step_bytes - _SLACK_BYTES, 0)
            if (needed := pages * self.page_bytes) > free:
                raise InvalidInputError(
                    f"kv_cache_tokens of {options.kv_cache_tokens} needs {needed / GIB:.1f} GiB, but there is only "
                    f"{free / GIB:.1f} GiB: fewer than {free // self.page_bytes * options.block_size} tokens would fit"
                )
            return pages
        if not on_gpu():
            return max(1, min(CPU_CACHE_BYTES // self.page_bytes, self.most_useful_pages))
        spare = self.spare(unloaded_bytes=unloaded_bytes, step_bytes=step_bytes)
        if spare < self.page_bytes:
            held = bytes_in_use() - self.callers_bytes + unloaded_bytes
            raise InvalidInputError(
                f"no memory is left for the cache: the model holds {held / GIB:.1f} GiB and its largest step needs "
                f"{step_bytes / GIB:.1f} GiB, which is {-spare / GIB:.1f} GiB too much. Raise gpu_memory_utilization, "
                "or lower max_num_batched_tokens or max_num_seqs. A model larger than the card needs quantization, "
                "tensor_parallel_size or gpu_weights_percent"
            )
        if fraction := options.kv_cache_free_gpu_mem_fraction:
            free = int(_card_bytes(_gpu_stats())) - bytes_in_use() - unloaded_bytes - step_bytes
            spare = min(spare, max(int(fraction * free), self.page_bytes))
        pages = min(spare // self.page_bytes, MOST_DEFAULT_PAGES)
        # The count is a shape in every step, so keep only its leading bits: a few bytes more or less compile nothing.
        pages -= pages % (1 << max(pages.bit_length() - 8, 0))
        return min(pages, -(-options.kv_cache_tokens // options.block_size)) if options.kv_cache_tokens else pages

    def spare(self, *, unloaded_bytes: int, step_bytes: int) -> int:
        left = spare_bytes(_gpu_stats(), self.options.gpu_memory_utilization, self.callers_bytes)
        return left - unloaded_bytes - step_bytes - _SLACK_BYTES

    def note_limit(self) -> None:
        stats = _gpu_stats()
        share = self.options.gpu_memory_utilization * _card_bytes(stats)
        if share > (allowed := stats["bytes_limit"] - self.callers_bytes) + _card_bytes(stats) / 100:
            logger.info(
                "JAX has %.1f GiB to give, less than gpu_memory_utilization's %.1f GiB. For more, set "
                "XLA_PYTHON_CLIENT_MEM_FRACTION before JAX starts",
                *(allowed / GIB, share / GIB),
            )


def guess_step_bytes(config: ModelConfig, *, max_rows: int, max_tokens: int) -> int:
    """Meant to be a little high. The cache's size is a shape, so it must be known before XLA can plan any step."""
    sampling = 8 * min(max(max_rows, _SLICE_ROWS), max_tokens) * config.vocab_size
    layer = (max_tokens + config.hidden_size) * 2 * config.intermediate_size  # with one matrix dequantised
    return 4 * max(sampling, layer + 8 * max_tokens * config.hidden_size)


def planned_bytes(programs: Iterable[jax.stages.Compiled]) -> int:
    """What XLA plans for the largest of these programs, beside the results of some others."""
    plans: list[Any] = [compiled.memory_analysis() for compiled in programs]
    outputs = sorted(plan.output_size_in_bytes - plan.alias_size_in_bytes for plan in plans)
    return sum(outputs[-_LIVE_RESULTS:]) + max(plan.temp_size_in_bytes for plan in plans)


def jax_share() -> float:
    """Of each card."""
    asked = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    return float(asked or _JAX_DEFAULT_FRACTION)


def _card_bytes(stats: dict[str, int]) -> float:
    return stats["bytes_limit"] / jax_share()


def spare_bytes(stats: dict[str, int], utilization: float, callers_bytes: int) -> int:
    """What is left of the engine's share of the card, or of what JAX may allocate if that is less."""
    share, allowed = int(utilization * _card_bytes(stats)), stats["bytes_limit"] - callers_bytes
    return min(share, allowed) - (stats["bytes_in_use"] - callers_bytes)


def fitted_length(options: EngineOptions, wanted: int, cache_tokens: int, window: int | None = None) -> int:
    """With a `window` whose pages are freed, a cache that holds it and the sinks will do for any length."""
    size = options.block_size
    enough = wanted if window is None else min(wanted, window_pages(window, options.sink_token_length, size) * size)
    if enough <= cache_tokens:
        return wanted
    more = "gpu_memory_utilization" if is_fitted(options) else "kv_cache_tokens"
    if options.max_model_len is not None or cache_tokens < 2:
        raise InvalidInputError(
            f"max_model_len is {wanted}, but the cache holds {cache_tokens} tokens: lower max_model_len to "
            f"{cache_tokens}, or raise {more}" + (f" until it holds the window's {enough}" if enough < wanted else "")
        )
    return cache_tokens


def _gpu_stats() -> dict[str, int]:
    stats = device_stats()
    if not stats.get("bytes_limit"):
        raise InvalidInputError("this XLA_PYTHON_CLIENT_ALLOCATOR reports no memory use, so the cache cannot be sized")
    return stats


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _free_bytes() -> int:
    if not on_gpu():
        return host_bytes()
    return _gpu_stats()["bytes_limit"] - bytes_in_use()
