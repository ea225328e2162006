"""Grammars as text, with no model: what a translation accepts, and where a stop string may end it."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.text.grammar_text import GuidedText
from jaxserve.text.grammar_trial import translate
from tests.text.test_detokenize import pieces, plain


def accepts(field, source):
    return GuidedText(translate(field, source)).may_end_after


@settings(max_examples=100)
@given(
    text=st.from_regex(r"(a[ é]{0,2}b){2,4}", fullmatch=True),
    stops=st.lists(st.sampled_from(["a", "b", " ", "é", "ba", "b ", "ab"]), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_a_stop_string_counts_only_where_it_leaves_valid_text(byte_level, text, stops, include):
    pattern = "(a[ é]*b)+"
    found = sorted((at + len(stop), at) for stop in stops for at in range(len(text)) if text.startswith(stop, at))
    cuts = [(text[: end if include else start], text[start:end]) for end, start in found]
    expected = next((cut for cut in cuts if re.fullmatch(pattern, cut[0])), (text, None))
    options = {"stop": stops, "include_stop": include, "grammar": translate("regex", pattern)}
    streamed, stopped_by = pieces(byte_level, plain(byte_level, text), **options)
    assert ("".join(streamed), stopped_by) == expected


@pytest.mark.parametrize(("low", "high"), [(-(2**63), 2**63 - 1), (2**53 + 1, 2**60 - 1), (0, 2**64 - 1)])
def test_large_bounds_are_never_passed(low, high):
    valid = accepts("json_schema", json.dumps({"type": "integer", "minimum": low, "maximum": high}))
    assert [valid(str(value)) for value in (low - 1, (low + high) // 2, high + 1)] == [False, True, False]


def test_a_constant_that_would_be_rounded_is_refused():
    with pytest.raises(ValueError, match="enum has an integer of 2"):
        translate("json_schema", json.dumps({"enum": [1, 2**53 + 1]}))


def test_an_alternative_may_start_a_line():
    valid = accepts("grammar", 'root ::= "a" # one | "x"\n    | " |#" [ |]\n\n  | rest\nrest ::= "c"\n')
    assert all(map(valid, ["a", " |#|", " |# ", "c"])) and not any(map(valid, ["x", "", "ac"]))
