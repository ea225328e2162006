"""Reads the files that users write. `source` is how a message names the file.

Text is UTF-8, with a BOM or none and any line ends. JSON and YAML go to their libraries as bytes, and those read UTF-16
too.
"""

import contextlib
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxserve.errors import InvalidInputError

MAX_BYTES = 1 << 20
_MAX_YAML_NESTING = 32
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # UTF-16 with no BOM, and what `surrogateescape` makes of a stray byte
_YAML_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


@contextlib.contextmanager
def opened(path: Path, source: str) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InvalidInputError(f"{source} cannot be read: {error.strerror}") from error


def read_bytes(path: Path, source: str, most: int = MAX_BYTES) -> bytes:
    with opened(path, source) as file:
        raw = file.read(most + 1)
    if len(raw) > most:
        raise InvalidInputError(f"{source} is larger than {most} bytes")
    return raw


def lines(file: BinaryIO, source: str) -> Iterator[str]:
    """Each as soon as it has come, with "\\n" for its line end."""
    with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as text:
        for number, line in enumerate(text, 1):
            if _NOT_TEXT.search(line):
                raise InvalidInputError(f"{source}, line {number}: the text is not UTF-8. Save it in that encoding")
            yield line


def read_text(path: Path, source: str, most: int = MAX_BYTES) -> str:
    return "".join(lines(io.BytesIO(read_bytes(path, source, most)), source))


def parse_json(raw: bytes, source: str) -> Any:
    try:
        return json.loads(raw, object_pairs_hook=lambda pairs: _mapping(pairs, source))
    except UnicodeDecodeError:
        raise InvalidInputError(f"{source} is not valid JSON (its text is not UTF-8)") from None
    except RecursionError:
        raise InvalidInputError(f"{source} is nested too deeply") from None
    except ValueError as error:
        raise InvalidInputError(f"{source} is not valid JSON ({error})") from None


def read_yaml(path: Path, source: str, *, as_flags: bool = False) -> Any:
    """With `as_flags`, a top key's numbers stay text: to YAML, the names 0123 and 1.10 are 83 and 1.1."""
    import yaml

    raw, depth = read_bytes(path, source), 0
    try:
        for event in yaml.parse(raw, yaml.CSafeLoader):  # the one in Python takes no tab as white space
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_YAML_NESTING:  # each open level slows every later token
                raise InvalidInputError(f"{source} is nested more than {_MAX_YAML_NESTING} deep")
            if isinstance(event, yaml.AliasEvent):  # they can multiply without end
                raise InvalidInputError(f"{source} may not use YAML's aliases")
        if (root := yaml.compose(raw, yaml.CSafeLoader)) is None:
            return None
        pairs = root.value if isinstance(root, yaml.MappingNode) else []
        values = list(_mapping([(str(key.value), value) for key, value in pairs], source).values())
        for node in itertools.chain(values, *(one.value for one in values if isinstance(one, yaml.SequenceNode))):
            if as_flags and node.tag in _YAML_NUMBERS:
                node.tag = "tag:yaml.org,2002:str"
        return yaml.constructor.SafeConstructor().construct_document(root)
    except InvalidInputError:
        raise
    except yaml.reader.ReaderError as error:
        raise InvalidInputError(f"{source} is not UTF-8 text ({error.reason}). Save it in that encoding") from None
    except Exception as error:  # a date such as 2024-13-01, or a tag on the wrong value, raises what it leads to
        raise InvalidInputError(f"{source} is not valid YAML: {error}") from None


def _mapping[T](pairs: list[tuple[str, T]], source: str) -> dict[str, T]:
    """The last of a repeated key counts, as in transformers and vLLM. That may undo an edit further up."""
    if len(mapping := dict(pairs)) < len(pairs):
        for key in [key for key, value in pairs if value is not mapping[key] and value != mapping[key]][:1]:
            warnings.warn(f"{source} has the key {key!r:.80} more than once, and only the last counts", stacklevel=1)
    return mapping
