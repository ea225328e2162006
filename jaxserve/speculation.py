"""What users say about drafts: the engine's `speculative_config`, and those that come with a request."""

import ast
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from jaxserve import checks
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
_LONGEST_MATCH = 16
_LONGEST_TEXT = 8192

type Path = tuple[int, ...]  # from the root to a node: the rank of the guess at each depth


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 5
    speculative_token_tree: tuple[Path, ...] | None = None


def read_config(given: object) -> SpeculativeConfig:
    """From a mapping, or from its JSON as a flag gives it."""
    if isinstance(given, str):
        try:
            given = json.loads(checks.text("speculative_config", given, _LONGEST_TEXT).removeprefix("\ufeff"))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InvalidInputError(f"speculative_config is not valid JSON: {error}") from None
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
    depth = checks.integer("num_speculative_tokens", values.get("num_speculative_tokens"), 1, MAX_DRAFTS)
    if method == "ngram":
        most = values.get("prompt_lookup_max", SpeculativeConfig.prompt_lookup_max)
        most = values["prompt_lookup_max"] = checks.integer("prompt_lookup_max", most, 1, _LONGEST_MATCH)
        least = values.get("prompt_lookup_min", min(SpeculativeConfig.prompt_lookup_min, most))
        values["prompt_lookup_min"] = checks.integer("prompt_lookup_min", least, 1, most)
    if "speculative_token_tree" in values:
        values["speculative_token_tree"] = _checked_tree(values["speculative_token_tree"], depth)
    return SpeculativeConfig(**values | {"num_speculative_tokens": depth})


def _checked_tree(tree: object, depth: int) -> tuple[Path, ...]:
    field = "speculative_token_tree"
    if isinstance(tree, str):  # vLLM takes the text of a Python list
        try:
            tree = ast.literal_eval(checks.text(field, tree, _LONGEST_TEXT))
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


def checked_drafts(token_ids: Any, logits: Any) -> dict[str, object]:
    """`draft_token_ids` and `draft_logits` as plain values. The logits become little-endian float32 bytes."""
    listed = [] if token_ids is None else token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    ids = tuple(
        checks.integer("each of draft_token_ids", token, 0)
        for token in checks.items("draft_token_ids", listed, MAX_DRAFTS)
    )
    if logits is None:
        return {"draft_token_ids": ids}
    if not ids:
        raise InvalidInputError("draft_logits needs draft_token_ids")
    wanted = f"an array of {len(ids)} rows, one for each of draft_token_ids"
    try:
        rows = (
            np.frombuffer(logits, "<f4").reshape(len(ids), -1)
            if isinstance(logits, bytes)
            else np.asarray(logits, "<f4")
        )
    except (ValueError, TypeError):
        checks.refuse("draft_logits", wanted, logits)
    if rows.ndim != 2 or len(rows) != len(ids) or rows.shape[1] <= max(ids):
        checks.refuse("the shape of draft_logits", f"that of {wanted}, as wide as the vocabulary", rows.shape)
    if not ((rows < np.inf).all() and (rows[range(len(ids)), ids] > -np.inf).all()):
        raise InvalidInputError("draft_logits may hold -inf for tokens that were not drafted, but no NaN or inf")
    return {"draft_token_ids": ids, "draft_logits": rows.tobytes()}
