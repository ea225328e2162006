"""Checks on values from outside. Each raises with the field's name; most return the value as a plain Python type."""

import math
import numbers
import reprlib
from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np

from jaxserve.errors import InvalidInputError

INT32_MAX = 2**31 - 1


def refuse(field: str, wanted: str, value: object) -> NoReturn:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python prints no integer of over 4,300 digits
        shown = "a number that is too long to show"
    raise InvalidInputError(f"{field} must be {wanted}, got {shown}")


def integer(field: str, value: Any, low: int, high: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        refuse(field, f"an integer from {low} to {high}", value)
    return int(value)


def token_ids(field: str, ids: Collection[int] | None, vocab_size: int) -> None:
    if ids:
        for extreme in (min(ids), max(ids)):
            integer(field, extreme, 0, vocab_size - 1)


def number(field: str, value: Any, low: float, high: float = math.inf, *, above_low: bool = False) -> float:
    """A finite number from `low` to `high`; with `above_low`, `low` itself is refused."""
    real = isinstance(value, float | int | np.floating | np.integer) and not isinstance(value, bool)
    if not (real and low <= value <= high and abs(value) < 1e38) or (above_low and value == low):
        bounds = f"above {low}" if above_low else f"of at least {low}"
        refuse(field, f"a finite number {bounds}" + (f" and at most {high}" if high < math.inf else ""), value)
    return float(value)


def boolean(field: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        refuse(field, "True or False", value)
    return bool(value)


def text(field: str, value: Any, longest: int) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= longest:
        refuse(field, f"a string of 1 to {longest} characters", value)
    try:
        return value.encode().decode()  # a plain str, also from a subclass
    except UnicodeEncodeError:
        refuse(field, "valid Unicode, with no lone surrogate", value)


def one_of[T](field: str, value: T, choices: Collection[T]) -> T:
    if value not in tuple(choices):
        refuse(field, "one of " + ", ".join(map(repr, choices)), value)
    return value


def items(field: str, value: Any, most: int) -> list[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Collection):
        refuse(field, "a list", value)
    if len(value) > most:
        raise InvalidInputError(f"{field} may have at most {most} entries, got {len(value)}")
    return list(value)


def no_remote_code(trust_remote_code: bool) -> None:
    if trust_remote_code:
        raise InvalidInputError(
            "trust_remote_code is refused: a checkpoint's code would run with all your rights, and the supported "
            "models need none. Remove the option."
        )
