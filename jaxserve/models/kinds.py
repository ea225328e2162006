"""Hands a checkpoint to the loader of its kind: a Llama, a Llama that sees images, or an encoder-decoder."""

import importlib
import warnings
from types import ModuleType
from typing import Any

from jax.typing import DTypeLike

from jaxserve import checks
from jaxserve.checkpoint import ADAPTER_CONFIG, PathLike, open_checkpoint
from jaxserve.errors import CheckpointError
from jaxserve.models import loading
from jaxserve.models.config import ModelConfig
from jaxserve.models.config import load_config as load_llama_config
from jaxserve.models.families import WITH_ENCODER
from jaxserve.models.llama import Llama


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
) -> Llama:
    """Loads a hub name or folder onto the default device. Images and encoder-decoders need `LLM`.

    Args:
        dtype: `bfloat16`, `float16` or `float32`. `auto` is the checkpoint's on a GPU and float32 on a CPU.
        quantization: `fp8`, `fp8_static`, `int8`, `int4` (groups of 64) or `int4_g128`, for the layers' matrices.
            None leaves them as they are stored, as does the checkpoint's own format: `awq`, `gptq` or
            `compressed-tensors`.
        revision: A branch, tag or commit on the hub.
        download_dir: Where downloads are kept, in place of the Hugging Face cache.
        load_format: `auto` or `safetensors`. `dummy` reads only the configuration and makes random weights.
        max_model_len: The longest text that it will be given. LongRoPE and dynamic RoPE are set for it.
        trust_remote_code: Refused if true.
    """
    checks.no_remote_code(trust_remote_code)
    if (package := _package(name, revision, download_dir)) == "seq2seq":
        raise CheckpointError(f"{name} is an encoder-decoder, which make_batch cannot feed. Use LLM or AsyncLLM.")
    options: dict[str, Any] = {"revision": revision, "download_dir": download_dir, "load_format": load_format}
    options |= {"dtype": dtype, "quantization": quantization, "max_model_len": max_model_len}
    return _loader(package).open_model(name, **options).load()


def load_config(name: PathLike, *, revision: str | None = None, download_dir: PathLike | None = None) -> ModelConfig:
    """The configuration of a hub name or folder; with an encoder, the decoder's. No weights are downloaded."""
    package = _package(name, revision, download_dir)
    load = _loader(package).load_config if package else load_llama_config
    return load(name, revision=revision, download_dir=download_dir)


def open_model(
    name: PathLike, *, revision: str | None = None, download_dir: PathLike | None = None, **options: Any
) -> loading.Unread:
    """As `loading.open_model`, for a model of any kind."""
    loader = _loader(_package(name, revision, download_dir))
    return loader.open_model(name, revision=revision, download_dir=download_dir, **options)


def _package(name: PathLike, revision: str | None, download_dir: PathLike | None) -> str | None:
    """None for the Llama's loader, which also refuses what no loader knows."""
    checkpoint = open_checkpoint(name, ("config.json", ADAPTER_CONFIG), revision=revision, download_dir=download_dir)
    if checkpoint.has("config.json") and checkpoint.has(ADAPTER_CONFIG):  # transformers would apply it
        warnings.warn(f"{name} has an adapter beside its model. It is not applied: use lora_modules.", stacklevel=1)
    model_type = str((checkpoint.read_json("config.json") or {}).get("model_type"))
    return WITH_ENCODER[model_type][0] if model_type in WITH_ENCODER else None


def _loader(package: str | None) -> ModuleType:
    return importlib.import_module(f"jaxserve.models.{package}.loading") if package else loading
