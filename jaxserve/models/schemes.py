"""Reads what a quantised checkpoint's settings say of its weights, and refuses the other formats by name."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from jaxserve.checkpoint import GPTQ_SETTINGS, Checkpoint
from jaxserve.errors import CheckpointError

# Before config.json had a quantization_config, these stood beside it.
SETTINGS_FILES = {GPTQ_SETTINGS: "gptq", "quant_config.json": "awq"}

_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "modelopt": "ModelOpt"}
# Tensors that show a format which no settings declare.
_MARKS = {
    "qweight": "AWQ or GPTQ with no quantization_config in config.json",
    "q_invperm": "EXL2",
    "trellis": "EXL3",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "W_q": "HQQ",
    "weight_scale_2": "NVFP4",
}


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How each quantised projection of a checkpoint is stored."""

    method: str  # the quant_method
    levels: Literal["int4", "int8", "fp8"]
    packing: Literal["awq", "gptq", "rows"] | None = None  # of levels into 32-bit words
    group: int | None = None  # the inputs that share a scale; None for all
    block: int = 1  # the outputs that share it
    symmetric: bool = True
    ordered: bool = False  # a group's inputs need not be neighbours
    activations: Literal["fp8", "fp8_static", "int8"] | None = None  # what it was made for
    # GPTQ v1 stores zero points less 1. AutoGPTQ wraps each 0 by itself; GPTQModel borrows from the next in the word.
    lowered: Literal["each", "word"] | None = None

    def quantization(self, widths: Iterable[int]) -> str:
        """The weight type that holds it. A wider group than the kernel's, or a ragged one, repeats its scale."""
        if self.levels != "int4" and self.group is None and self.symmetric:
            return "int8" if self.levels == "int8" else self.activations or "fp8_a16"
        group = math.gcd(128, self.group or 0, *widths)
        return "int4" if (self.levels, group) == ("int4", 64) else f"{self.levels}_g{group}"

    def __str__(self) -> str:
        scales = f"blocks of {self.block} by {self.group}" if self.block > 1 else f"groups of {self.group}"
        details = [self.levels, *[scales] * bool(self.group), *["activation order"] * self.ordered]
        details += [f"made for {self.activations.removesuffix('_static')} activations"] if self.activations else []
        return f"{_NAMES.get(self.method, self.method)} ({', '.join(details)})"


class _UnsupportedError(Exception):
    """Names the setting."""


def unsupported(name: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"{name} has quantised weights of a kind that is not supported: {what}. Choose the bfloat16 or float16 "
        "checkpoint and set quantization, or one in AWQ, GPTQ (4 or 8 bits), compressed-tensors (FP8, W8A8, W8A16, "
        "W4A16) or FP8."
    )


def refuse_undeclared(name: str, tensors: Iterable[str]) -> None:
    for tensor in tensors:
        if mark := _MARKS.get(tensor.rpartition(".")[2]):
            raise unsupported(name, mark)


def read_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """None if the weights are not quantised."""
    raw = checkpoint.read_json("config.json") or {}
    settings = raw.get("quantization_config") or raw.get("compression_config")
    for file, method in SETTINGS_FILES.items():
        if not settings and (beside := checkpoint.read_json(file)):
            settings = {"quant_method": "awq" if "w_bit" in beside else method} | beside
    try:
        return _read(settings) if settings else None
    except _UnsupportedError as error:
        raise unsupported(checkpoint.name, str(error)) from None


def _read(settings: Any) -> Scheme | None:
    if not isinstance(settings, dict):
        raise _UnsupportedError("a quantization_config that is not an object")
    match settings.get("quant_method"):
        case "awq":
            return _read_awq(settings)
        case "gptq":
            return _read_gptq(settings)
        case "fp8":
            return _read_fp8(settings)
        case "modelopt":
            _choose("ModelOpt", settings, "quant_algo", None, ("FP8",))
            return Scheme(method="modelopt", levels="fp8", activations="fp8_static")
        case "compressed-tensors":
            return _read_compressed(settings)
        case _ if "kv_cache_scheme" in settings and not settings.get("config_groups"):
            return None
        case None if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            raise _UnsupportedError("bitsandbytes")
        case None:
            raise _UnsupportedError("a quantization_config with no quant_method, as MLX writes")
        case method:
            raise _UnsupportedError(f"quant_method {method!r}")


def _choose(method: str, settings: dict[str, Any], key: str, default: Any, choices: tuple[Any, ...]) -> Any:
    value = default if settings.get(key) is None else settings[key]
    for choice in choices:
        if str(value).lower() == str(choice).lower():
            return choice
    raise _UnsupportedError(f"{method} with {key} {value!r}")


def _absent(method: str, settings: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise _UnsupportedError(f"{method} with {key}")


def _group(method: str, size: Any) -> int | None:
    if size != -1 and not (isinstance(size, int) and size > 0 and size % 16 == 0):
        raise _UnsupportedError(f"{method} with group_size {size!r}")
    return None if size == -1 else size


def _check_uniform(method: str, settings: dict[str, Any]) -> None:
    """GPTQModel's additions. In `dynamic`, a pattern that starts with `-:` only leaves modules out."""
    _absent(method, settings, "lm_head", "adapter", "rotation", "is_marlin_format")
    _choose(method, settings, "pack_dtype", "int32", ("int32",))
    rules = settings.get("dynamic") or {}
    if not isinstance(rules, dict) or any(rule and not pattern.startswith("-:") for pattern, rule in rules.items()):
        raise _UnsupportedError(f"{method} with settings that differ by module (dynamic)")


def _read_awq(settings: dict[str, Any]) -> Scheme:
    _check_uniform("AWQ", settings)
    for key in ("version", "format", "checkpoint_format"):
        _choose("AWQ", settings, key, "gemm", ("gemm",))
    if settings.get("backend") == "llm-awq":
        raise _UnsupportedError("AWQ with backend 'llm-awq'")
    _choose("AWQ", settings, "bits", settings.get("w_bit", 4), (4,))
    group = _group("AWQ", settings.get("group_size", settings.get("q_group_size", 128)))
    return Scheme(method="awq", levels="int4", packing="awq", group=group, symmetric=False)


def _read_gptq(settings: dict[str, Any]) -> Scheme:
    _check_uniform("GPTQ", settings)
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    first = _choose("GPTQ", settings, key, "gptq", ("gptq", "gptq_v2")) == "gptq"
    group = _group("GPTQ", settings.get("group_size", -1))
    return Scheme(
        method="gptq",
        levels="int4" if _choose("GPTQ", settings, "bits", None, (4, 8)) == 4 else "int8",
        packing="gptq",
        group=group,
        symmetric=settings.get("sym") is True,
        ordered=bool(group and settings.get("desc_act") and not settings.get("static_groups")),
        lowered=("word" if "gptqmodel" in str(settings.get("meta")) else "each") if first else None,
    )


def _read_fp8(settings: dict[str, Any]) -> Scheme:
    static = _choose("FP8", settings, "activation_scheme", "dynamic", ("dynamic", "static")) == "static"
    block, group = _block("FP8", settings["weight_block_size"]) if settings.get("weight_block_size") else (1, None)
    return Scheme(method="fp8", levels="fp8", group=group, block=block, activations="fp8_static" if static else "fp8")


def _block(method: str, shape: Any) -> tuple[int, int]:
    match shape:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0 and inputs % 16 == 0:
            return outputs, inputs
    raise _UnsupportedError(f"{method} with blocks of {shape!r}")


def _read_compressed(settings: dict[str, Any]) -> Scheme | None:
    name, groups, sparsity = "compressed-tensors", settings.get("config_groups"), settings.get("sparsity_config")
    _absent(name, settings, "transform_config")
    if isinstance(sparsity, dict):
        _choose(f"sparse {name}", sparsity, "format", "dense", ("dense",))
    if not groups:
        return None
    if not isinstance(groups, dict):
        raise _UnsupportedError(f"{name} whose config_groups is not an object")
    schemes = {_read_group(name, group, settings.get("format")) for group in groups.values()}
    if len(schemes) > 1:
        raise _UnsupportedError(f"{name} of mixed precision: {' and '.join(sorted(map(str, schemes)))}")
    return schemes.pop()


def _read_group(name: str, group: Any, layout: Any) -> Scheme:
    if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
        raise _UnsupportedError(f"{name} with a group that quantises no weights")
    plain = ("naive-quantized", "int-quantized", "float-quantized")
    packed = _choose(name, group, "format", layout or plain[0], ("pack-quantized", *plain)) == "pack-quantized"
    _absent(name, group, "output_activations")
    _absent(name, weights, "dynamic")
    levels: Any = {"int4": "int4", "int8": "int8", "float8": "fp8"}.get(kind := _type(weights))
    if levels is None or (levels == "int4" and not packed) or (levels == "fp8" and packed):
        raise _UnsupportedError(f"{name} with {'packed' if packed else 'unpacked'} weights of the type {kind!r}")
    strategy = _choose(name, weights, "strategy", None, ("tensor", "channel", "group", "block"))
    block, size = _block(name, weights.get("block_structure")) if strategy == "block" else (1, None)
    size = _group(name, weights.get("group_size")) if strategy == "group" else size
    activations: Any = None
    if inputs := group.get("input_activations"):
        if not isinstance(inputs, dict) or _type(inputs) != kind or levels == "int4":
            raise _UnsupportedError(f"{name} with {kind} weights and {_type(inputs)!r} activations")
        activations = levels
        if levels == "fp8" and size is None:  # the one case in which they are rounded here too
            dynamic = _choose(name, inputs, "dynamic", False, (True, False))
            _choose(f"{name} activations", inputs, "strategy", None, ("token" if dynamic else "tensor",))
            activations = "fp8" if dynamic else "fp8_static"
    return Scheme(
        method=name,
        levels=levels,
        packing="rows" if packed else None,
        group=size,
        block=block,
        symmetric=levels == "fp8" or weights.get("symmetric") is not False,
        ordered=bool(size) and weights.get("actorder") in (True, "group", "dynamic"),
        activations=activations,
    )


def _type(settings: Any) -> str:
    return f"{settings.get('type', 'int')}{settings.get('num_bits', 8)}" if isinstance(settings, dict) else "unknown"
