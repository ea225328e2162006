"""Grammars as text, with no model: what a translation accepts, and where a stop string may end it."""

import itertools
import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxserve.text.grammar_text import GuidedText
from jaxserve.text.grammar_trial import translate
from tests.conftest import examples
from tests.text.test_detokenize import pieces, plain


def accepts(field, source):
    return GuidedText(translate(field, source)).may_end_after


@examples(100)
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
    assert [valid(str(value)) for value in (low - 1, (3 * low + high) // 4, high + 1)] == [False, True, False]


def test_no_number_passes_a_bound():
    lows = [{key: bound} for key in ("minimum", "exclusiveMinimum") for bound in (-3.4e38, -1.5, -0.5, 0, 1)]
    highs = [{key: bound} for key in ("maximum", "exclusiveMaximum") for bound in (-1, 0, 0.5, 1.5, 1e300)]
    numbers = [sign + digits for sign in ("", "-") for digits in ("0", "0.1", "0.5", "0.9", "1", "1.1", "1.5", "7")]
    for low, high in itertools.product(lows, highs):
        if max(low.values()) < max(high.values()):
            schema = {"type": "number"} | low | high
            valid, judge = accepts("json_schema", json.dumps(schema)), jsonschema.Draft202012Validator(schema)
            wanted = {number for number in numbers if judge.is_valid(json.loads(number))}
            assert wanted - {"-0"} <= set(filter(valid, numbers)) <= wanted, schema


def test_a_constant_that_would_be_rounded_is_refused():
    for schema in ({"enum": [1, 2**53 + 1]}, {"properties": {"id": {"const": {"a": [-(2**53) - 1]}}}}):
        with pytest.raises(ValueError, match="has an integer of 2"):
            translate("json_schema", json.dumps(schema))
    assert accepts("json_schema", json.dumps({"properties": {"enum": {"maximum": 2**60}}}))('{"enum":1}')


def test_thousands_of_choices_may_start_alike():
    choices = ["", 'a\x7f\\"😀', *(f"label {number}" for number in range(3000))]
    valid = accepts("choice", json.dumps(choices))
    assert all(map(valid, choices[:3] + choices[-1:])) and not any(map(valid, ["label ", "label 3000"]))


def test_an_alternative_may_start_a_line():
    valid = accepts("grammar", 'root ::= "a" # one | "x"\n    | " |#" [ |]\n\n  | rest\nrest ::= "c"\n')
    assert all(map(valid, ["a", " |#|", " |# ", "c"])) and not any(map(valid, ["x", "", "ac"]))
