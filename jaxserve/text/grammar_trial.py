"""A script that translates one grammar for llguidance and compiles it on trial, in a process that may die of it.

A grammar of a few kilobytes can compile for minutes, or overflow the native stack. This imports nothing of jaxserve's,
so that it starts in milliseconds. Arguments: the field's name, and the seconds allowed. The text comes on standard
input; the translation, or else the reason and exit status 1, goes to standard output.
"""

import functools
import json
import math
import re
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from
from llguidance.gbnf_to_lark import gbnf_to_lark

END = 256  # the token after the bytes

_MEMORY_BYTES = 2**31
_STACK_BYTES = 2**20  # less than that of any thread that will use the grammar
# A model that is unsure what to write would otherwise fill its output with white space.
_WHITE_SPACE = r"[ \n\r\t]{1,32}"
_EXACT = 2**53  # llguidance reads a schema's numbers as floats, which lack most integers past this
_WIDEST = 2**63 - 1024  # the last float that it can make an int64 of
_LEAST = 1e-30
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # their keys are no keywords
# A literal or a class, or else white space and comments, with the bar that follows them.
_GBNF_PART = re.compile(r"""  "(?:\\.|[^"\\])*"  |  \[(?:\\.|[^]\\])*]  |  (?:\s|\#.*)++(\|)?  """, re.VERBOSE)


def translate(field: str, text: str) -> str:
    if field == "json_schema":
        # A schema's own `x-guidance` must not let through an output that fails to validate.
        strict = {"lenient": False, "coerce_one_of": False}
        _make_exact(schema := json.loads(text))
        text = json.dumps(schema)
        grammar = LLMatcher.grammar_from_json_schema(text, {"whitespace_pattern": _WHITE_SPACE}, strict)  # type: ignore[arg-type]
    elif field == "choice":  # as one terminal: the parser takes at most 2,000 alternatives
        grammar = "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(text)))
    elif field == "grammar":
        grammar = LLMatcher.grammar_from_lark(_as_lark(text))
    else:
        grammar = grammar_from(field, text)  # type: ignore[arg-type]
    limits = LLParserLimits(verbose_errors=False)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    if failed:
        raise ValueError(messages[0])
    # Any other error here may be for want of the model's special tokens.
    matcher = LLMatcher(byte_tokenizer(), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if matcher.get_error().startswith("NoExtensionBias"):
        raise ValueError("no text matches it")
    return grammar


def _make_exact(schema: Any) -> None:
    """Moves inwards each bound that llguidance would let a number pass, and refuses a constant that it would round."""
    if isinstance(schema, list):
        for part in schema:
            _make_exact(part)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in _INWARDS and type(value) in (int, float):
                exclusive = (
                    key.startswith("exclusive") or schema.get(f"exclusive{key.title()}") is True
                )  # as in draft 4
                schema[key] = _safe_bound(value, _INWARDS[key], exclusive)
            elif key in ("const", "enum"):
                if _has_large_integer(value):
                    raise ValueError(f"{key} has an integer of 2^53 or more, which may be rounded; use a string")
            elif key not in ("default", "examples"):
                _make_exact(list(value.values()) if key in _BY_NAME and isinstance(value, dict) else value)


def _safe_bound(bound: float, inwards: int, exclusive: bool) -> float:
    if bound * inwards <= -_WIDEST:
        return -inwards * _WIDEST
    # In a range such as (0, 0.5] or [-1.5, -1), llguidance lets the whole number through.
    if abs(bound) >= _EXACT or (exclusive and bound == int(bound) and bound * inwards >= 0):
        return math.nextafter(bound, inwards * math.inf) if bound else inwards * _LEAST
    return bound


def _has_large_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_large_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) >= _EXACT


def _as_lark(text: str) -> str:
    if not re.search(r"(?m)^[ \t]*[\w<>-]+[ \t]*::=", text):
        return text
    # In xgrammar's EBNF, an alternative may start a line.
    return gbnf_to_lark(_GBNF_PART.sub(lambda part: " |" if part[1] else part[0], text))


class _Bytes(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@functools.cache
def byte_tokenizer() -> LLTokenizer:
    tokens = [bytes([byte]) for byte in range(256)] + [b"\xff<end>"]  # marked as special, so no text matches it
    return LLTokenizer(TokenizerWrapper(_Bytes(tokens=tokens, eos_token_id=END, bos_token_id=None)), slices=[])


def main() -> int:
    field, seconds = sys.argv[1], int(sys.argv[2])
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds, resource.RLIMIT_DATA: _MEMORY_BYTES}
    for kind, limit in limits.items():
        if (hard := resource.getrlimit(kind)[1]) == resource.RLIM_INFINITY or limit < hard:
            resource.setrlimit(kind, (limit, hard))
    threading.stack_size(_STACK_BYTES)
    try:
        answer, status = ThreadPoolExecutor(1).submit(translate, field, sys.stdin.buffer.read().decode()).result(), 0
    except BaseException as error:  # a panic in Rust is no Exception
        answer, status = str(error) or type(error).__name__, 1
    sys.stdout.buffer.write(answer.encode(errors="replace"))
    return status


if __name__ == "__main__":
    sys.exit(main())
