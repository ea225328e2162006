"""Grammars as users lay them out, against Python's regular expressions."""

import json
import re

from hypothesis import given
from hypothesis import strategies as st

from jaxserve.errors import InvalidInputError
from jaxserve.text import grammar
from tests.conftest import examples
from tests.parsers.inputs import damaged, value_or
from tests.text.test_grammar import accepts

LETTERS = 'a|#" '
words = st.text(LETTERS, min_size=1, max_size=2)
bars = st.sampled_from([" | ", "|", "\n  | ", "\r\n\r\n\t| ", ' # or | "a"\n | ', " # [\r\n| "])
SOURCES = {
    "grammar": b'root ::= "a" rest # b\n  | [c-d]+\nrest ::= ("e" | "f"){1,3}\n',
    "json_schema": b'{"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}}',
    "regex": b"(a|[b-c]){1,3}",
}


@examples(30)
@given(st.lists(st.tuples(bars, words, st.booleans()), min_size=1, max_size=3), st.lists(words, max_size=4))
def test_an_ebnf_means_the_same_however_its_alternatives_are_laid_out(alternatives, others):
    source, options = 'root ::= "z"', ["z"]
    for bar, word, is_class in alternatives:
        source += bar + (f"[{word}]" if is_class else json.dumps(word))
        options.append(f"[{re.escape(word)}]" if is_class else re.escape(word))
    valid = accepts("grammar", source + "\n")
    for text in ["z", *others, *(word for _, word, _ in alternatives)]:
        assert valid(text) == bool(re.fullmatch("|".join(options), text)), source


@examples(30)
@given(st.lists(st.text(max_size=3), min_size=1, max_size=4), st.text(max_size=1))
def test_choices_are_accepted_and_nothing_else(choices, more):
    valid = accepts("choice", json.dumps(choices))
    for text in [*choices, *(choice + more for choice in choices), *(choice[:-1] for choice in choices)]:
        assert valid(text) == (text in choices)


@examples(4)
@given(st.sampled_from(list(SOURCES)), st.data())
def test_any_grammar_is_translated_or_refused(field, data):
    pieces = [b"(" * 9000, b"[" * 9000, b'"\\' * 9000, b"{999999999}", b"1e999", b"\n|", b"::=", b"\0"]
    with value_or(InvalidInputError):
        assert grammar.translated(field, data.draw(damaged(SOURCES[field], pieces)).decode(errors="replace"))
