"""Reads PEFT's adapter_config.json: which modules it adapts, with what rank and scale, and what must be refused."""

import math
from typing import Annotated, Any

import msgspec
import regex

from jaxserve import checks
from jaxserve.errors import InvalidInputError

_MOST_PATTERNS = 2048
_MOST_REPEATS = 1024  # a pattern's counts such as {3}, multiplied: compiling writes each repeat out
_MATCH_SECONDS = 5.0  # of the whole process's processor time. A sound pattern takes microseconds
_MERGE = "Merge the adapter into the model with PEFT's merge_and_unload, and serve that"
_UNSUPPORTED = {  # each is off when it is null, false or empty
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that replace the model's",
    "lora_bias": "biases in the adapter",
    "trainable_token_indices": "trained token embeddings",
    "alora_invocation_tokens": "aLoRA",
    "layer_replication": "repeated layers",
    "target_parameters": "parameters in place of modules",
}
# These act in training alone, or through init_lora_weights. Any other `use_*` or `*_config` is taken for a variant.
_HARMLESS = ("use_rslora", "runtime_config", "eva_config", "velora_config", "loftq_config", "megatron_config")
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")  # leave the model as it is

type _Rank = Annotated[int, msgspec.Meta(ge=1, le=checks.INT32_MAX)]
type _Names = str | frozenset[str] | None  # a regular expression, or endings


class Settings(msgspec.Struct, kw_only=True, dict=True):
    """With PEFT's defaults. A module is named by its path in the model, as `model.layers.0.mlp.up_proj`."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: _Names = None
    exclude_modules: _Names = None
    layers_to_transform: int | frozenset[int] | None = None
    layers_pattern: str | list[str] | None = None

    def __post_init__(self) -> None:
        self._ranks = _compiled("rank_pattern", self.rank_pattern or {})
        self._alphas = _compiled("alpha_pattern", self.alpha_pattern or {})

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        """The first pattern in the file's order wins."""
        rank = next((value for pattern, value in self._ranks if pattern.matches(module)), self.r)
        alpha = next((value for pattern, value in self._alphas if pattern.matches(module)), self.lora_alpha)
        checks.number(f"the alpha of {module}", alpha, -1e30, 1e30)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def adapts(self, module: str, layer: int) -> bool:
        targets, layers = self.target_modules, self.layers_to_transform
        if self.exclude_modules and _names("exclude_modules", self.exclude_modules, module):
            return False
        if isinstance(targets, str):  # PEFT heeds no layers_to_transform here, nor for a module's whole name
            return targets.lower() == "all-linear" or _names("target_modules", targets, module)
        if targets is None or not _names("target_modules", targets, module):
            return False
        if module in targets or layers in (None, frozenset()):
            return True
        lists = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        if self.layers_pattern and not any(
            _Pattern("layers_pattern", rf"(?:^|.*?\.){name}\.\d+\.").matches(module) for name in lists or ()
        ):
            return False
        return layer in layers if isinstance(layers, frozenset) else layer == layers


def read_settings(raw: dict[str, Any]) -> Settings:
    if (kind := raw.get("peft_type")) != "LORA":
        checks.refuse("peft_type", "'LORA', the one kind that is supported", kind)
    for key, what in _UNSUPPORTED.items():
        if raw.get(key):
            raise InvalidInputError(f"it has {key} ({what}), which is not supported. {_MERGE}")
    if (bias := raw.get("bias")) not in (None, "none"):
        raise InvalidInputError(f"it has bias {bias!r:.40} (trained biases), which is not supported. {_MERGE}")
    if str(init := raw.get("init_lora_weights")).lower() not in _PLAIN_INITS:
        raise InvalidInputError(
            f"its init_lora_weights is {init!r:.40}, which changes the model's own weights and is not supported. Save "
            "it as plain LoRA with PEFT's path_initial_model_for_weight_conversion, or merge it into the model"
        )
    for key, value in raw.items():
        if (key.startswith("use_") or key.endswith("_config")) and value and key not in _HARMLESS:
            raise InvalidInputError(f"it has {key:.80} (a variant of LoRA), which is not supported. {_MERGE}")
    try:
        return msgspec.convert(raw, Settings)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:  # the last for a lone surrogate
        raise InvalidInputError(f"adapter_config.json is wrong: {error}") from error


class _Pattern:
    """A regular expression from the file. It runs in the step loop's process, so it may not backtrack without end."""

    def __init__(self, field: str, text: str) -> None:
        self._field, repeats = field, 1
        try:
            if regex.search(r"\(\?[-+]?[R\d&]|\(\?P[>&]", text):  # which PEFT's `re` lacks too
                raise ValueError("it calls itself")
            for count in regex.findall(r"\{\s*(\d+)", text):
                if (repeats := repeats * max(int(count), 1)) > _MOST_REPEATS:
                    raise ValueError(f"its counts come to more than {_MOST_REPEATS} repeats")
            self._compiled = regex.compile(text)
        except Exception as error:  # not only `regex.error`: flags that clash, or deep nesting, raise others
            raise InvalidInputError(f"{field} has a bad regular expression ({error})") from error

    def matches(self, module: str, *, whole: bool = False) -> bool:
        match = self._compiled.fullmatch if whole else self._compiled.match
        try:
            return bool(match(module, concurrent=False, timeout=_MATCH_SECONDS))
        except (TimeoutError, MemoryError):
            raise InvalidInputError(f"{self._field} has a regular expression that takes too long to match") from None


def _compiled[T](field: str, patterns: dict[str, T]) -> list[tuple[_Pattern, T]]:
    """A key is a regular expression for the whole of a module's name, or for all that follows one of its dots."""
    return [
        (_Pattern(field, rf"(.*\.)?({key})$"), patterns[key]) for key in checks.items(field, patterns, _MOST_PATTERNS)
    ]


def _names(field: str, names: str | frozenset[str], module: str) -> bool:
    if isinstance(names, str):
        return _Pattern(field, names).matches(module, whole=True)
    parts = module.split(".")
    return any(".".join(parts[start:]) in names for start in range(len(parts)))
