"""A script that translates one grammar for llguidance and compiles it on trial, in a process that may die of it.

A grammar of a few kilobytes can compile for minutes, or overflow the native stack. This imports nothing of jaxserve's,
so that it starts in milliseconds. Arguments: the field's name, and the seconds allowed. The text comes on standard
input; the translation, or else the reason and exit status 1, goes to standard output.
"""

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

_MEMORY_BYTES = 2**31
_STACK_BYTES = 2**20  # less than that of any thread that will use the grammar
# A model that is unsure what to write would otherwise fill its output with white space.
_WHITE_SPACE = r"[ \n\r\t]{1,32}"


def translate(field: str, text: str) -> str:
    if field == "json_schema":
        # A schema's own `x-guidance` must not let through an output that fails to validate.
        strict = {"lenient": False, "coerce_one_of": False}
        grammar = LLMatcher.grammar_from_json_schema(text, {"whitespace_pattern": _WHITE_SPACE}, strict)  # type: ignore[arg-type]
    else:
        grammar = grammar_from(field, text)  # type: ignore[arg-type]
    limits = LLParserLimits(verbose_errors=False)
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    if failed:
        raise ValueError(messages[0])
    # Any other error here may be for want of the model's special tokens.
    matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if matcher.get_error().startswith("NoExtensionBias"):
        raise ValueError("no text matches it")
    return grammar


class _Bytes(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _byte_tokenizer() -> LLTokenizer:
    tokens = [bytes([byte]) for byte in range(256)] + [b"<end>"]
    return LLTokenizer(TokenizerWrapper(_Bytes(tokens=tokens, eos_token_id=256, bos_token_id=None)), slices=[])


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
