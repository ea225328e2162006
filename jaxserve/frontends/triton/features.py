"""The engine's options for adapters, images, encoders, sinks and streamed weights, from a repository's parameters."""

import functools
from collections.abc import Callable
from typing import Any

from jaxserve.adapters import tensorrt
from jaxserve.checkpoint import open_checkpoint
from jaxserve.config import MOST_LORA_RANK, EngineOptions
from jaxserve.errors import CheckpointError
from jaxserve.frontends.triton.repository import Repository
from jaxserve.frontends.triton.settings import Settings

_LORA_RANK = 64  # TensorRT-LLM's default
_UNSIZED = ("lora_cache_gpu_memory_fraction", "lora_cache_optimal_adapter_size")
_LORA_KEYS = (*_UNSIZED, "lora_cache_max_adapter_size", "lora_cache_host_memory_bytes", "lora_prefetch_dir")


def feature_options(repository: Repository, model: str, chosen: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Beside the options `chosen` so far. A parameter that the checkpoint has no use for is left to be listed."""

    @functools.cache
    def config() -> dict[str, Any]:
        source = {name: chosen.get(name) for name in ("revision", "download_dir")}
        return open_checkpoint(model, ("config.json",), **source).read_json("config.json") or {}

    main = repository.settings[repository.main.name]
    options: dict[str, Any] = {"gpu_weights_percent": main.fraction("gpu_weights_percent", above_zero=False)}
    signs = main.peek("cross_kv_cache_fraction") or main.peek("encoder_model_path")
    if signs and config().get("model_type") in ("t5", "whisper"):
        options["cross_kv_cache_fraction"] = main.fraction("cross_kv_cache_fraction")
        if main.peek("max_attention_window_size"):  # the back end's own examples set one that is never reached
            options["max_attention_window_size"] = None
            notes.append("An encoder-decoder takes no max_attention_window_size: its decoder sees all its output")
    elif chosen.get("max_attention_window_size"):
        options["sink_token_length"] = main.integer("sink_token_length", 0)
    counting = [one for one in repository.settings.values() if one.peek("max_num_images")]
    if counting and "vision_config" in config():
        options["max_num_images"] = max(one.integer("max_num_images") or 0 for one in counting)
    if any(map(main.peek, _LORA_KEYS)) and chosen.get("enable_lora", True):
        options |= _adapter_options(main, config, chosen, notes)
    return options


def _adapter_options(
    main: Settings, config: Callable[[], dict[str, Any]], chosen: dict[str, Any], notes: list[str]
) -> dict[str, Any]:
    rank = main.integer("lora_cache_max_adapter_size", 1, MOST_LORA_RANK) or _LORA_RANK
    options: dict[str, Any] = {"enable_lora": True, "max_lora_rank": rank}
    if folder := main.text("lora_prefetch_dir"):
        named = EngineOptions(model="-", lora_modules=chosen.get("lora_modules")).lora_modules
        options["lora_modules"] = tensorrt.prefetched(folder) | (named or {})
    if "max_cpu_loras" not in chosen and (room := main.integer("lora_cache_host_memory_bytes", 1, 2**63)):
        count = min(max(room // _adapter_bytes(config(), chosen.get("max_lora_rank", rank)), 1), 1 << 20)
        slots = chosen.get("max_loras", min(count, EngineOptions.max_loras))
        options |= {"max_loras": slots, "max_cpu_loras": max(count, slots)}
        notes.append(f"lora_cache_host_memory_bytes holds {count} adapters of the highest rank: see --max-cpu-loras")
    if unsized := [key for key in _UNSIZED if main.text(key)]:
        notes.append(f"The device has --max-loras slots of --max-lora-rank, whatever {' and '.join(unsized)} may say")
    return options


def _adapter_bytes(config: dict[str, Any], rank: int) -> int:
    """On every projection, in 16 bits."""
    try:
        text = config.get("text_config", config)
        hidden, heads = text["hidden_size"], text["num_attention_heads"]
        attention = (text.get("head_dim") or hidden // heads) * (heads + (text.get("num_key_value_heads") or heads))
        return max(
            2 * rank * text["num_hidden_layers"] * (7 * hidden + 2 * attention + 3 * text["intermediate_size"]), 1
        )
    except (AttributeError, KeyError, TypeError, ZeroDivisionError):
        raise CheckpointError(
            "lora_cache_host_memory_bytes cannot be turned into a count, since config.json does not give the model's "
            "sizes: give --max-cpu-loras"
        ) from None
