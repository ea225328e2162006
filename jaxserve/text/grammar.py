"""From a request's `json_schema`, `json_object`, `regex`, `choice` or `grammar` to llguidance's own form."""

import functools
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxserve import checks
from jaxserve.errors import InvalidInputError

FIELDS = ("json_schema", "json_object", "regex", "choice", "grammar")
MAX_GRAMMAR_LENGTH = 2**17  # characters
MAX_COMPILE_SECONDS = 1  # of processor time
CACHED_GRAMMARS = 128

_TRIAL = Path(__file__).with_name("grammar_trial.py")
_MOST_REASON = 400  # characters: llguidance quotes the grammar


def checked_fields(params: Any) -> dict[str, object]:
    """The five fields of `SamplingParams` as plain values. Whether they compile is left to `translated`."""
    plain: dict[str, object] = {"json_object": checks.boolean("json_object", params.json_object)}
    if params.json_schema is not None:
        plain["json_schema"] = _checked_text("json_schema", _schema_text(params.json_schema)).removeprefix("\ufeff")
    if params.regex is not None:
        plain["regex"] = _checked_text("regex", params.regex)
    if params.grammar is not None:
        plain["grammar"] = _checked_text("grammar", params.grammar).removeprefix("\ufeff")
    if params.choice is not None:
        choices = plain["choice"] = tuple(checks.items("choice", params.choice, MAX_GRAMMAR_LENGTH))
        if not choices or not all(isinstance(choice, str) for choice in choices):
            checks.refuse("choice", "a list of strings that is not empty", params.choice)
        _checked_text("choice, all together,", "|".join(choices) or "|")
    if len(given := [field for field in FIELDS if plain.get(field)]) > 1:
        raise InvalidInputError(f"{given[0]} cannot be given with {given[1]}: a request has one grammar")
    return plain


def guide_field(params: Any) -> str | None:
    """The name of the field that guides a request, if any does."""
    return next((field for field in FIELDS if getattr(params, field)), None)


def translated(params: Any) -> str | None:
    """A grammar that is safe to compile. The first call for each takes a tenth of a second, without the GIL."""
    if (field := guide_field(params)) is None:
        return None
    if field == "json_object":
        works, answer = _on_trial("json_schema", '{"type": "object"}')
    else:
        works, answer = _on_trial(field, json.dumps(params.choice) if field == "choice" else getattr(params, field))
    if not works:
        raise InvalidInputError(f"{field} cannot be used: {answer}")
    return answer


def one_line(reason: str) -> str:
    reason = " ".join(reason.replace("<non-verbose/>", "").split())
    half = _MOST_REASON // 2
    cut = reason if len(reason) <= _MOST_REASON else f"{reason[:half]} ... {reason[-half:]}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in cut)


def _schema_text(schema: object) -> object:
    if not isinstance(schema, Mapping):
        return schema
    try:
        return json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"json_schema must hold only JSON's values: {error}") from None


def _checked_text(field: str, text: object) -> str:
    return checks.text(field, text, MAX_GRAMMAR_LENGTH)


@functools.lru_cache(CACHED_GRAMMARS)
def _on_trial(field: str, text: str) -> tuple[bool, str]:
    """Whether the grammar works; then its translation, or why not."""
    trial = subprocess.run(
        [sys.executable, "-P", "-S", _TRIAL, field, str(MAX_COMPILE_SECONDS)],
        input=text.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    if trial.returncode == 0:
        return True, trial.stdout.decode()
    if trial.returncode == -signal.SIGXCPU:
        return False, f"it takes more than {MAX_COMPILE_SECONDS} s to compile"
    if -trial.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return False, "it is too large, or its rules are nested too deeply"
    if not trial.stdout:
        raise RuntimeError(f"a grammar's trial ended with {trial.returncode}: {one_line(trial.stderr.decode())}")
    return False, one_line(trial.stdout.decode())
