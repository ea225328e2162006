"""Turns another server's command line, configuration file and variables into the flags of `jaxserve serve`."""

import contextlib
import ipaddress
import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxserve import checks, files
from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.server.foreign_flags import (
    ALWAYS_ON,
    ALWAYS_SO,
    MODEL,
    RENAMED,
    RESPELT,
    SHARD_VARIABLES,
    VARIABLES,
    advice,
)

type Kind = Literal["switch", "value", "list"]
type Flags = dict[str, list[str]]  # by name with no two dashes; a switch has "true" or "false"

_TRUTH = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
_MEDIA_LIMITS = "limit-mm-per-prompt"
_CONVERTED: dict[str, Kind] = {
    "config": "value",
    MODEL: "value",
    "speculate": "value",
    "sharded": "value",
    "headless": "switch",
    "cuda-memory-fraction": "value",
    "swap-space": "value",
    "num-gpu-blocks-override": "value",
    "disable-custom-kernels": "switch",
    **dict.fromkeys((_MEDIA_LIMITS, *(f"{_MEDIA_LIMITS}.{kind}" for kind in ("image", "video", "audio"))), "value"),
}
_TOKEN_COUNTS = ("max-model-len", "max-num-batched-tokens")


class Translation(NamedTuple):
    arguments: list[str]
    variables: list[str]  # the names of those that were used


def translate(arguments: Iterable[str], environment: Mapping[str, str], own: Mapping[str, Kind]) -> Translation:
    """The command line wins over `--config`, and that over the environment. Unknown words are left for the parser."""
    reader = _Reader(own)
    flags, unknown = reader.command_line(deque(arguments))
    if "help" in flags:
        return Translation(["--help"], [])
    if "config" in flags:
        flags = reader.config(flags.pop("config")[-1]) | flags
    variables = []
    is_shard = "shard-uds-path" in flags or environment.get("SHARD_UDS_PATH")  # its router may share its environment
    for variable, name in (SHARD_VARIABLES if is_shard else VARIABLES).items():
        value = environment.get(variable, "")
        if _is_meant(variable, value) and reader.target(name) not in flags:
            reader.add(flags, name, [value], f"the variable {variable}")
            variables.append(variable)
    if blocks := flags.pop("num-gpu-blocks-override", None):
        size = flags.get("block-size", [str(EngineOptions.block_size)])[-1]
        tokens = _number("--num-gpu-blocks-override", blocks[-1], int) * _number("--block-size", size, int)
        flags.setdefault("kv-cache-tokens", [str(tokens)])
    _check_implied(flags)
    model, words = flags.pop(MODEL, []), []
    for name, values in flags.items():
        if own[name] != "switch":
            words += [f"--{name}={value}" for value in values]
        elif values[-1] == "true":
            words.append(f"--{name}")
        elif f"no-{name}" in own:
            words.append(f"--no-{name}")
    return Translation([*unknown, *words, "--", *model], variables)


def _check_implied(flags: Flags) -> None:
    """Takes out the flags that say only what others imply."""
    several = flags.get("tensor-parallel-size", ["1"])[-1] != "1"
    if (sharded := flags.pop("sharded", None)) and _TRUTH.get(sharded[-1].lower()) != several:
        checks.refuse("--sharded", "true with a --num-shard above 1, and else false", sharded[-1])
    if flags.pop("headless", ["false"])[-1] == "true" and flags.get("node-rank", ["0"])[-1] == "0":
        raise InvalidInputError("--headless needs a --node-rank above 0: host 0 always serves")


class _Reader:
    def __init__(self, own: Mapping[str, Kind]) -> None:
        self._own = own
        self._kinds: dict[str, Kind] = {
            **dict.fromkeys(ALWAYS_ON, "switch"),
            **dict.fromkeys(ALWAYS_SO, "value"),
            **_CONVERTED,
            **own,
        }

    def target(self, name: str) -> str:
        """The flag that this one sets."""
        converted = {
            "speculate": "speculative-config",
            "cuda-memory-fraction": "gpu-memory-utilization",
            "swap-space": "kv-cache-host-memory-bytes",
            "disable-custom-kernels": "attention-backend",
        }
        if name.startswith(_MEDIA_LIMITS):
            return "max-num-images"
        return name if name in self._own else (RENAMED | converted).get(name, name)

    def command_line(self, words: deque[str]) -> tuple[Flags, list[str]]:
        flags: Flags = {}
        unknown, names_model = [], any(re.match(r"--model([-_]id)?(=|$)", word) for word in words)
        while words:
            if (word := words.popleft()) == "--":
                flags.setdefault(MODEL, []).extend(words)
                break
            if not _is_flag(word):
                flags.setdefault(MODEL, []).append(word)
                continue
            given, equals, value = word.partition("=")
            name = "help" if given == "-h" else given.removeprefix("--").replace("_", "-")
            kind, values = self._kind(name), [value] if equals else []
            if kind is None and advice(name) is None:
                unknown.append(word)
                continue
            if kind in ("value", "list") and not equals:
                if not words or words[0].startswith("--"):
                    raise InvalidInputError(f"{given} needs a value")
                values.append(words.popleft())
                # As in vLLM, a list takes the words that follow it. Before MODEL, that could be one of them.
                while kind == "list" and (names_model or MODEL in flags) and words and not _is_flag(words[0]):
                    values.append(words.popleft())
            self.add(flags, name, values or ["true"], given)
        return flags, unknown

    def config(self, path: str) -> Flags:
        entries = files.read_yaml(Path(path), f"--config {path}", as_flags=True)
        if not isinstance(entries, dict | None):
            raise InvalidInputError(f"--config {path} must map the names of flags to their values")
        flags: Flags = {}
        for key, value in (entries or {}).items():
            if key == "config":
                raise InvalidInputError(f"--config {path} cannot name another such file")
            if value is not None:
                texts = [_text(item) for item in (value if isinstance(value, list) else [value])]
                self.add(flags, str(key).replace("_", "-"), texts, f"{key!r} in {path}")
        return flags

    def add(self, flags: Flags, name: str, values: list[str], source: str) -> None:
        """Raises for what cannot be done, and names `source`."""
        kind, target = self._kind(name), self.target(name)
        if kind == "list":
            flags.setdefault(target, []).extend(item for value in values for item in _items(name, value, source))
            return
        if len(values) != 1:
            raise InvalidInputError(f"{source} takes one value")
        value = values[0]
        if kind is None and value.lower() == "false":  # a switch that is left off
            return
        if kind == "switch":
            if (on := _TRUTH.get(value.lower())) is None:
                checks.refuse(source, "true or false", value)
            value = "true" if on else "false"
        if name not in self._own and name not in RENAMED and name not in _CONVERTED:
            if value.lower() in ALWAYS_SO.get(name, ("true",) if name in ALWAYS_ON else ()):
                return
            if name == "enable-prefill-logprobs":  # they cost nothing until a request asks
                return
            asked = f"{source} {value}" if name in ALWAYS_SO else source
            raise InvalidInputError(f"{asked} is not supported: {advice(name) or 'see `jaxserve serve --help`'}")
        if target.startswith("no-"):
            target, value = target.removeprefix("no-"), "false" if value == "true" else "true"
        if (converted := _converted(name, target, value, source)) is not None:
            flags[target] = [*flags.get(target, ()), converted] if target == MODEL else [converted]

    def _kind(self, name: str) -> Kind | None:
        return self._kinds.get(name) or self._kinds.get(RENAMED.get(name, ""))


def _converted(name: str, target: str, value: str, source: str) -> str | None:
    """None leaves the default."""
    if name == "speculate":
        count = _number(source, value, int)
        return json.dumps({"method": "ngram", "num_speculative_tokens": count}) if count else None
    if name == "cuda-memory-fraction":  # TGI's 1.0 leaves some room too
        return str(_number(source, value, float) * EngineOptions.gpu_memory_utilization)
    if name == "swap-space":  # in GiB
        return str(int(checks.number(source, _number(source, value, float), 0) * 2**30))
    if name == "disable-custom-kernels":
        return "xla" if value == "true" else None
    if name.startswith(_MEDIA_LIMITS):
        kind = name.partition(".")[2]
        return _most_images(f"{kind}={value}" if kind else value, source)
    if target == "max-model-len" and value in ("auto", "-1"):
        return None
    if target in _TOKEN_COUNTS and (short := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kKmM])", value)):
        return str(int(Decimal(short[1]) * {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[short[2]]))
    return RESPELT.get((target, value), value)


def _number[T](source: str, value: str, kind: type[T]) -> T:
    try:
        return kind(value)  # type: ignore[call-arg]
    except ValueError:
        checks.refuse(source, "an integer" if kind is int else "a number", value)


def _most_images(value: str, source: str) -> str | None:
    """From JSON, or the older image=4,video=0. A prompt never has a video, or more than one audio."""
    limits = _json_object(value) or dict(entry.strip().partition("=")[::2] for entry in value.split(","))
    counts = {kind: str(n["count"] if isinstance(n, dict) and [*n] == ["count"] else n) for kind, n in limits.items()}
    images = counts.pop("image", None)
    if counts.items() - {("video", "0"), ("audio", "0"), ("audio", "1")} or not (images is None or images.isdecimal()):
        checks.refuse(source, 'a count of images, as {"image": 4}, with no video and at most one audio', value)
    return images


def _json_object(value: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(value), dict):
            return found
    return {}


def _tgi_adapter(entry: str, source: str) -> str:
    """From ID or NAME=PATH, and perhaps @REVISION."""
    entry, _, revision = entry.strip().partition("@")
    if revision not in ("", "main"):
        raise InvalidInputError(
            f"{source} names the revision {revision!r}, which is not supported: fetch it with `hf download`, and give "
            "NAME=PATH"
        )
    return entry if "=" in entry else f"{entry}={entry}"


def _items(name: str, value: str, source: str) -> list[str]:
    """vLLM takes the CORS lists as JSON, TGI has commas between its adapters, and a file may map names to paths."""
    if name == "lora-adapters":
        return [_tgi_adapter(entry, source) for entry in value.split(",") if entry.strip()]
    if name == "lora-modules" and (paths := _json_object(value)) and not paths.keys() & {"name", "path"}:
        return [json.dumps({"name": adapter, "path": path}) for adapter, path in paths.items()]
    if not (name.startswith("allowed-") and value.startswith("[")):
        return [value]
    with contextlib.suppress(ValueError, RecursionError):
        if (items := json.loads(value)) and all(isinstance(item, str) for item in items):
            return items
    checks.refuse(f"--{name}", "a JSON list of one or more strings", value)


def _text(value: object) -> str:
    return json.dumps(value, default=str, skipkeys=True) if isinstance(value, dict | list | bool) else str(value)


def _is_flag(word: str) -> bool:
    return re.match(r"-[-a-zA-Z]", word) is not None


def _is_meant(variable: str, value: str) -> bool:
    """Shells and containers set HOSTNAME to a name, and Kubernetes sets PROMETHEUS_PORT to a service's URL."""
    if variable == "HOSTNAME":
        try:
            return bool(ipaddress.ip_address(value))
        except ValueError:
            return False
    return bool(value) and not value.startswith("tcp://")
