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

MAX_GRAMMAR_LENGTH = 2**17  # characters
MAX_COMPILE_SECONDS = 1  # of processor time
CACHED_GRAMMARS = 128

_TRIAL = Path(__file__).with_name("grammar_trial.py")
_MOST_REASON = 400  # characters: llguidance quotes the grammar


def checked_text(field: str, text: object) -> str:
    return checks.text(field, text, MAX_GRAMMAR_LENGTH)


def checked_file(field: str, text: object) -> str:
    return checked_text(field, text.removeprefix("\ufeff") if isinstance(text, str) else text)


def checked_schema(field: str, schema: object) -> str:
    if isinstance(schema, Mapping):
        try:
            schema = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInputError(f"{field} must hold only JSON's values: {error}") from None
    return checked_file(field, schema)


def checked_choices(field: str, given: object) -> tuple[str, ...]:
    choices = tuple(checks.items(field, given, MAX_GRAMMAR_LENGTH))
    if not choices or not all(isinstance(choice, str) for choice in choices):
        checks.refuse(field, "a list of strings that is not empty", given)
    checked_text(f"{field}, all together,", "|".join(choices) or "|")
    return choices


def translated(field: str, value: Any) -> str:
    """A grammar that is safe to compile. The first call for each takes a tenth of a second, without the GIL."""
    if field == "json_object":
        works, answer = _on_trial("json_schema", '{"type": "object"}')
    else:
        works, answer = _on_trial(field, json.dumps(value) if field == "choice" else value)
    if not works:
        raise InvalidInputError(f"{field} cannot be used: {answer}")
    return answer


def one_line(reason: str) -> str:
    reason = " ".join(reason.replace("<non-verbose/>", "").split())
    half = _MOST_REASON // 2
    cut = reason if len(reason) <= _MOST_REASON else f"{reason[:half]} ... {reason[-half:]}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in cut)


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
