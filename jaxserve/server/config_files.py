"""Reads the files that a command line names, up to a size. `source` is how a message names the file."""

import io
from pathlib import Path
from typing import Any

from jaxserve.errors import InvalidInputError

_MAX_BYTES = 1 << 20


def read_bytes(path: Path, source: str, most: int = _MAX_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(most + 1)
    except OSError as error:
        raise InvalidInputError(f"{source} cannot be read: {error.strerror}") from None
    if len(raw) > most:
        raise InvalidInputError(f"{source} is larger than {most} bytes")
    return raw


def read_text(path: Path, source: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, source)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InvalidInputError(f"{source} is not UTF-8: save it in that encoding") from None


def read_yaml(path: Path, source: str) -> Any:
    import yaml

    raw = read_bytes(path, source)
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(raw)):  # they can multiply without end
            raise InvalidInputError(f"{source} may not use YAML's aliases")
        return yaml.safe_load(raw)
    except InvalidInputError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # the last for a date such as 2024-13-01
        raise InvalidInputError(f"{source} is not valid YAML: {error}") from None
