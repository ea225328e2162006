"""What users say about drafts: the engine's `speculative_config`, and those that come with a request."""

import ast
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from jaxtyping import Float32

from jaxserve import checks, files
from jaxserve.errors import InvalidInputError

METHODS = ("ngram", "lookahead", "draft_model", "medusa", "eagle3")
MAX_DRAFTS = 15  # in a line
MAX_TREE_NODES = 31  # beside the root: `tree_mask` has 32 bits

_WITH_MODEL = ("draft_model", "medusa", "eagle3")
_ONLY_FOR = {
    "model": _WITH_MODEL,
    "revision": _WITH_MODEL,
    "prompt_lookup_min": ("ngram",),
    "prompt_lookup_max": ("ngram",),
    "speculative_token_tree": ("medusa", "eagle3"),
}
_LOOKUP_MIN, _LOOKUP_MAX, _LONGEST_MATCH = 2, 5, 16
_LONGEST_TEXT = 8192

type Path = tuple[int, ...]  # from the root to a node: the rank of the guess at each depth


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    speculative_token_tree: tuple[Path, ...] | None = None


def read_config(given: object) -> SpeculativeConfig:
    """From a mapping, or from its JSON as a flag gives it."""
    if isinstance(given, SpeculativeConfig):  # from `dataclasses.replace`
        return given
    if isinstance(given, str):
        given = files.parse_json(checks.text("speculative_config", given, _LONGEST_TEXT).encode(), "speculative_config")
    if not isinstance(given, Mapping):
        checks.refuse("speculative_config", "a mapping, or one in JSON", given)
    values: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    for key in values:
        checks.one_of("each key of speculative_config", key, [field.name for field in fields(SpeculativeConfig)])
    method = values.setdefault("method", "draft_model" if "model" in values else None)
    checks.one_of("the method of speculative_config", method, METHODS)
    for key, methods in _ONLY_FOR.items():
        if key in values and method not in methods:
            raise InvalidInputError(f"speculative_config has {key}, which the method {method!r} does not take")
    if method in _WITH_MODEL:
        model = os.fspath(model) if isinstance(model := values.get("model"), os.PathLike) else model
        values["model"] = checks.text("the model of speculative_config", model, 4096)
    if "revision" in values:
        checks.text("the revision of speculative_config", values["revision"], 4096)
    depth = values["num_speculative_tokens"] = checks.integer(
        "num_speculative_tokens", values.get("num_speculative_tokens"), 1, MAX_DRAFTS
    )
    if method == "ngram":
        most = values.get("prompt_lookup_max", _LOOKUP_MAX)
        most = values["prompt_lookup_max"] = checks.integer("prompt_lookup_max", most, 1, _LONGEST_MATCH)
        least = values.get("prompt_lookup_min", min(_LOOKUP_MIN, most))
        values["prompt_lookup_min"] = checks.integer("prompt_lookup_min", least, 1, most)
    if "speculative_token_tree" in values:
        values["speculative_token_tree"] = _checked_tree(values["speculative_token_tree"], depth)
    return SpeculativeConfig(**values)


def _checked_tree(tree: object, depth: int) -> tuple[Path, ...]:
    field = "speculative_token_tree"
    if isinstance(tree, str):  # vLLM takes the text of a Python list
        try:
            tree = ast.literal_eval(checks.text(field, tree, _LONGEST_TEXT).removeprefix("\ufeff").strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            checks.refuse(field, "a list of paths, such as [(0,), (1,), (0, 0)]", tree)
    paths = {
        tuple(
            checks.integer(f"each rank of {field}", rank, 0, 15)
            for rank in checks.items(f"a path of {field}", path, depth)
        )
        for path in checks.items(field, tree, MAX_TREE_NODES)
    } - {()}
    if max(map(len, paths), default=0) != depth:
        checks.refuse(field, f"as deep as num_speculative_tokens ({depth})", tree)
    for path in paths:
        if len(path) > 1 and path[:-1] not in paths:
            raise InvalidInputError(f"{field} has {list(path)}, but not its parent {list(path[:-1])}")
    return tuple(sorted(paths))


def checked_draft_ids(field: str, ids: Any) -> tuple[int, ...]:
    listed = checks.items(field, ids.tolist() if hasattr(ids, "tolist") else ids, MAX_DRAFTS)
    return tuple(checks.integer(f"each of {field}", token, 0) for token in listed)


def checked_draft_logits(field: str, logits: Any) -> bytes:
    """As little-endian float32, which is also how they travel."""
    if isinstance(logits, bytes):
        return logits
    try:
        rows = np.asarray(logits, "<f4")
    except (ValueError, TypeError):
        checks.refuse(field, "an array of numbers", logits)
    if rows.ndim != 2 or len(rows) > MAX_DRAFTS:
        checks.refuse(f"the shape of {field}", "[drafts, vocabulary]", rows.shape)
    return rows.tobytes()


def draft_rows(ids: Sequence[int], logits: bytes) -> Float32[np.ndarray, "drafts vocab"]:
    return np.frombuffer(logits, "<f4").reshape(len(ids), -1)


def check_draft_rows(ids: Sequence[int], logits: bytes) -> None:
    if not ids or len(logits) % (4 * len(ids)) or len(logits) // (4 * len(ids)) <= max(ids):
        raise InvalidInputError("draft_logits must have a row as wide as the vocabulary for each of draft_token_ids")
    rows = draft_rows(ids, logits)
    if not ((rows < np.inf).all() and (rows[range(len(ids)), ids] > -np.inf).all()):
        raise InvalidInputError("draft_logits may hold -inf for tokens that were not drafted, but no NaN or inf")
