"""The tool-call and reasoning parsers find what was written, wherever the stream is cut."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxserve.text.reasoning import ReasoningParser, thinking_after
from jaxserve.text.tool_calls import MARKERS, ToolCallParser, parser_for
from tests.conftest import examples

NAMES = ["get_weather", "add", "files.read-2"]
BITS = [*MARKERS.values(), "</tool_call>", "<think>", "</think>", "[ARGS]", "<tool", "</thi", "[TOOL", "add", "null"]
BITS += ['{"name": "add"', '"arguments":', '"parameters": {', *'{}[]",:;\\ \n<é🙂']

junk = st.lists(st.sampled_from(BITS), max_size=14).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | junk,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(junk, inner, max_size=3),
    max_leaves=4,
)
calls = st.lists(
    st.tuples(st.sampled_from(NAMES), st.dictionaries(junk | st.just("name"), values, max_size=3)),
    min_size=1,
    max_size=3,
)
prose = st.sampled_from(["", "Let me look.", "If a < b, see [1] and <tool> {x}.\n", " é🙂 "])
sizes = st.lists(st.integers(0, 9), max_size=5).map(lambda some: [*some, 1])


def fed(parser, text, sizes):
    at, results = 0, []
    for size in itertools.cycle(sizes):
        results.append(parser.feed(text[at : at + size], last=(at := at + size) >= len(text)))
        if at >= len(text):
            return results


def parse(form, text, sizes=(10**9,), names=NAMES):
    content, found = "", []
    for new, pieces in fed(ToolCallParser(form, names), text, sizes):
        content += new
        for piece in pieces:
            if piece.name is not None:
                found.append([piece.name, ""])
            assert piece.index == len(found) - 1
            found[-1][1] += "".join(piece.arguments)
    return content, found


def split(thinking, text, sizes=(10**9,)):
    return tuple(map("".join, zip(*fed(ReasoningParser(thinking), text, sizes), strict=True)))


WRITERS = {
    "hermes": lambda objects, _: "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in objects),
    "hermes, not closed": lambda objects, _: "</tool_call>".join(f"<tool_call>{one}" for one in objects),
    "llama3_json": lambda objects, _: "; ".join(objects),
    "llama3_json, tagged": lambda objects, _: "<|python_tag|>" + "\n".join(objects),
    "mistral": lambda objects, _: f"[TOOL_CALLS] [{', '.join(objects)}]",
    "mistral, later": lambda _, pairs: "".join(f"[TOOL_CALLS]{name}[ARGS]{text}" for name, text in pairs),
    "mistral, with ids": lambda _, pairs: "".join(f"[TOOL_CALLS]{a}[CALL_ID]a1b2c3d4e[ARGS]{b}" for a, b in pairs),
    "list": lambda objects, _: f"[{','.join(objects)} ]",
}


@pytest.mark.parametrize("style", WRITERS)
@examples(30)
@given(prose, calls, sizes, st.data())
def test_written_calls_are_found(style, before, calls, sizes, data):
    options = {"indent": data.draw(st.sampled_from([None, 1])), "ensure_ascii": data.draw(st.booleans())}
    key, order = data.draw(st.sampled_from(["arguments", "parameters"])), data.draw(st.sampled_from([1, -1]))
    objects = [json.dumps(dict([("name", name), (key, given)][::order]), **options) for name, given in calls]
    text = WRITERS[style](objects, [(name, json.dumps(given, **options)) for name, given in calls])
    content, found = parse(style.partition(",")[0], before + text + "\n", sizes)
    assert content == before
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@pytest.mark.parametrize("form", [*MARKERS, "list"])
@examples(120)
@given(st.lists(junk, max_size=3).map("".join), sizes)
def test_any_text_parses_alike_in_pieces_and_none_is_lost_without_a_call(form, text, sizes):
    content, found = parse(form, text, sizes)
    assert (content, found) == parse(form, text)
    assert found or content == text


@pytest.mark.parametrize("style", WRITERS)
def test_a_reply_that_is_cut_short_is_content_or_the_start_of_its_call(style):
    arguments = '{"a": "}\\"", "b": [{}]}'
    text = WRITERS[style]([f'{{"name": "add", "arguments": {arguments}}}'], [("add", arguments)])
    start = text.index(arguments)
    for end in range(start + len(arguments) + 1):
        wanted = (text[:end], []) if end <= start else ("", [["add", text[start:end]]])
        assert parse(style.partition(",")[0], text[:end], [3]) == wanted


def test_content_and_arguments_are_not_held_back():
    parser = ToolCallParser("hermes", NAMES)
    assert parser.feed("a < b <tool", last=False) == ("a < b ", [])
    _, (piece,) = parser.feed('_call>{"name": "add", "arguments": {"a": "x', last=False)
    assert (piece.name, "".join(piece.arguments)) == ("add", '{"a": "x')
    assert ToolCallParser("llama3_json", NAMES).feed('{"answer": 4', last=False) == ('{"answer": 4', [])
    assert ReasoningParser("tagged").feed("<think>so </th", last=False) == ("so ", "")


@pytest.mark.parametrize(
    ("form", "text", "content", "found"),
    [
        ("hermes", '<tool_call>{"name": "other"}</tool_call> Done.', " Done.", [["other", "{}"]]),
        ("hermes", '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}', "", [["add", '{"a": 1}']]),
        ("hermes", '<tool_call>{"name": "add", "arguments": null}', "", [["add", "{}"]]),
        ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}', None, []),
        ("hermes", "<tool_call>add(1, 2)</tool_call>", None, []),
        ("llama3_json", '{"name": "Ada", "parameters": {"age": 36}}', None, []),
        ("llama3_json", '{"name": "add", "description": "Adds."}', None, []),
        ("llama3_json", '{"type": "function", "name": "add", "parameters": {}, "note": 1}', "", [["add", "{}"]]),
        ("llama3_json", '<|python_tag|>search.call(query="a")', None, []),
        ("mistral", '[TOOL_CALLS]add{"a": 1}', "", [["add", '{"a": 1}']]),
        ("mistral", "[TOOL_CALLS] []", None, []),
    ],
)
def test_models_habits(form, text, content, found):
    assert parse(form, text, [2]) == (text if content is None else content, found)


def test_a_named_tool_takes_the_whole_reply():
    assert parse("arguments", '{"name": 1}', [4], names=["add"]) == ("", [["add", '{"name": 1}']])


def test_depth_needs_no_stack():
    arguments = '{"a": ' + "[" * 5000 + "]" * 5000 + "}"
    assert parse("mistral", f"[TOOL_CALLS]add{arguments}", [7]) == ("", [["add", arguments]])


@examples(200)
@given(st.sampled_from(["always", "tagged", "never"]), st.sampled_from(["", "<think>", "\n<think>"]), junk, sizes)
def test_reasoning_is_split_as_the_whole_text_would_be(thinking, start, rest, sizes):
    text = start + rest
    tagged = text.lstrip().startswith("<think>")
    if thinking == "never" or (thinking == "tagged" and not tagged):
        wanted = ("", text)
    else:
        wanted = (text.partition("<think>")[2] if tagged else text).partition("</think>")[::2]
    assert split(thinking, text, sizes) == wanted


def test_the_prompt_may_open_or_close_the_reasoning():
    begun = ["", "<think>\n", "<think>\n\n</think>\n\n"]
    assert [thinking_after("qwen3", text) for text in begun] == ["tagged", "always", "never"]
    assert [thinking_after("deepseek_r1", text) for text in begun] == ["always", "always", "never"]
    assert thinking_after(None, "<think>") == "never"


def test_a_template_shows_its_parser():
    templates = ["'<tool_call>\\n'", "[TOOL_CALLS] [", """Environment: ipython '"parameters": '""", "{{ messages }}"]
    assert list(map(parser_for, templates)) == ["hermes", "mistral", "llama3_json", None]
