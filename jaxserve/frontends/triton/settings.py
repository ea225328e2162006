"""One folder of a model repository: its `config.pbtxt`, and its `model.yaml` if it has the LLM API's layout."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

from google.protobuf import text_format

from jaxserve import checks, files
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.triton.messages import message

_PLACEHOLDER = re.compile(r"\$\{\w*\}")
# The fields that may be left unfilled. max_batch_size and decoupled may not: they decide how clients must call.
_UNFILLED = re.compile(
    r"\b(count|data_type|max_queue_size|max_queue_delay_microseconds|preferred_batch_size)(\s*:\s*)(\[\s*)?\$\{\w*\}"
)
_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
# These say what a model is. Every other field is a setting.
_STRUCTURE = ("name", "platform", "backend", "input", "output", "parameters", "ensemble_scheduling")
_OPENED = ("dynamic_batching", "default_queue_policy", "model_transaction_policy")
# The keys of model.yaml that config.pbtxt has under another name.
_YAML_NAMES = {
    "triton_config.decoupled": "decoupled",
    "kv_cache_config.free_gpu_memory_fraction": "kv_cache_free_gpu_mem_fraction",
    "kv_cache_config.max_tokens": "max_tokens_in_paged_kv_cache",
    "kv_cache_config.enable_block_reuse": "enable_kv_cache_reuse",
    "kv_cache_config.host_cache_size": "kv_cache_host_memory_bytes",
    "kv_cache_config.max_attention_window": "max_attention_window_size",
    "scheduler_config.capacity_scheduler_policy": "batch_scheduler_policy",
    "kv_cache_config.sink_token_length": "sink_token_length",
    "kv_cache_config.cross_kv_cache_fraction": "cross_kv_cache_fraction",
    "enable_chunked_prefill": "enable_chunked_context",
}


class Settings:
    """Every value is text, as `parameters` are. It remembers what was asked for, so that the rest can be listed."""

    def __init__(self, folder: Path) -> None:
        self.name, self.config = folder.name, _parse(folder / "config.pbtxt")
        if self.config.name not in ("", self.name):
            raise InvalidInputError(f"{folder / 'config.pbtxt'} has the name {self.config.name!r}, not its folder's")
        self.config.name = checks.text("a model's folder name", self.name, 255)
        versions = [int(one.name) for one in folder.iterdir() if one.is_dir() and one.name.isdecimal()]
        self.version = str(max(versions, default=1))
        self.has_code = (folder / self.version / "model.py").is_file()
        self.has_yaml = (yaml := folder / self.version / "model.yaml").is_file()
        given = dict(_fields(self.config)) | {key: one.string_value for key, one in self.config.parameters.items()}
        self._spelt: dict[str, str] = {}
        if self.has_yaml:
            if not isinstance(entries := files.read_yaml(yaml, str(yaml)), dict):
                raise InvalidInputError(f"{yaml} must map the LLM API's arguments to their values")
            for key, value in _flattened(entries):
                given[name := _YAML_NAMES.get(key, key)], self._spelt[name] = value, key
        self._values = {
            key: text for key, one in given.items() if (text := one.strip()) and not _PLACEHOLDER.match(text)
        }
        self._asked: set[str] = set()

    def unused(self) -> list[str]:
        return sorted(self._spelt.get(key, key) for key in self._values.keys() - self._asked)

    def text(self, key: str) -> str | None:
        self._asked.add(key)
        return self.peek(key)

    def peek(self, key: str) -> str | None:
        """For a key that tells something and changes nothing, and so is still listed as unused."""
        return self._values.get(key)

    def switch(self, key: str, default: bool) -> bool:
        value = self.text(key)
        return default if value is None else _TRUTH[self._among(key, value, _TRUTH, "true or false")]

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        value = self.text(key)
        return value and self._among(key, value, choices, "one of " + ", ".join(choices))

    def integer(self, key: str, low: int = 1, high: int = checks.INT32_MAX) -> int | None:
        values = self.integers(key, low, high)
        if len(values) > 1:
            self._refuse(key, "one integer, with no separator")
        return values[0] if values else None

    def integers(self, key: str, low: int = 1, high: int = checks.INT32_MAX) -> list[int]:
        parts = re.split(r"[,;]", value) if (value := self.text(key)) else []
        if not all(re.fullmatch(r"\s*\d{1,19}\s*", part) and low <= int(part) <= high for part in parts):
            self._refuse(key, f"made of integers from {low} to {high}")
        return list(map(int, parts))

    def fraction(self, key: str, *, above_zero: bool = True) -> float | None:
        value = self.text(key)
        try:
            return None if value is None else checks.number(key, float(value), 0, 1, above_low=above_zero)
        except ValueError:
            self._refuse(key, f"a number {'above 0 and at most' if above_zero else 'from 0 to'} 1, such as 0.9")

    def _among(self, key: str, value: str, choices: Collection[str], wanted: str) -> str:
        return value.lower() if value.lower() in choices else self._refuse(key, wanted)

    def _refuse(self, key: str, wanted: str) -> NoReturn:
        checks.refuse(f"in model '{self.name}', {self._spelt.get(key, key)}", wanted, self._values[key])


def _parse(path: Path) -> Any:
    text = _UNFILLED.sub(_unset, files.read_text(path, str(path)))
    try:
        return text_format.Parse(text, message("ModelConfig")())
    except text_format.ParseError as error:
        line = "".join(text.split("\n")[(number := error.GetLine() or 0) - 1 : number])
        if unfilled := _PLACEHOLDER.search(re.sub(r'"[^"]*"|#.*', "", line)):
            raise InvalidInputError(f"{path}:{number} still has {unfilled[0]}: put a value in its place") from None
        raise InvalidInputError(f"{path} cannot be parsed: {str(error)[:300]}") from None


def _unset(field: re.Match[str]) -> str:
    """The tensors whose type is left open hold floats."""
    return f"{field[1]}{field[2]}{field[3] or ('TYPE_FP32' if field[1] == 'data_type' else 0)}"


def _fields(config: Any) -> Iterator[tuple[str, str]]:
    for field, value in config.ListFields():
        if field.name in _OPENED:
            yield from _fields(value)
        elif field.name not in _STRUCTURE:
            yield field.name, str(value) or "{}"


def _flattened(entries: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in entries.items():
        if isinstance(value, dict) and not prefix:
            yield from _flattened(value, f"{key}.")
        elif value is not None:
            yield f"{prefix}{key}", ",".join(map(str, value)) if isinstance(value, list) else str(value)
