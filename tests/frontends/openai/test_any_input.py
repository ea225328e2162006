"""Whatever a field holds, the answer is a result or a refusal in OpenAI's form."""

import json
import random

import pytest

from jaxserve.frontends.openai.bodies import FIELDS

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TAG = {"type": "structural_tag", "structures": [{"begin": "<f", "schema": {}, "end": ">"}], "triggers": ["<"]}
SOUND = [
    ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 1}),
    ("/v1/completions", {"prompt": [[5, 6]], "stream": True, "stream_options": {"include_usage": True}}),
    ("/v1/completions", {"prompt": "a", "response_format": TAG, "logit_bias": {"5": 1}, "bad_words_ids": [[5]]}),
    ("/v1/completions", {"prompt": "a", "structured_outputs": {"json": {"type": "null"}, "whitespace_pattern": " "}}),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}),
    (
        "/v1/chat/completions",
        {"messages": [{"role": "assistant", "tool_calls": [CALL]}], "tools": [TOOL], "tool_choice": TOOL},
    ),
    ("/tokenize", {"messages": [{"role": "user", "content": "a"}], "tools": [TOOL], "return_token_strs": True}),
    ("/detokenize", {"tokens": [5]}),
]
NAMES = sorted(FIELDS | {"guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"})
VALUES = [None, True, False, 0, -1, 2, 512, 2**31, 2**64, -(2**70), 0.5, 1e308, "", "a", "inf", "\0", "{", "[]"]
VALUES += [[], [None], [""], ["a"], [5], [-1], [0.5], [[]], [[5]], [{}], {}, {"a": None}, {"5": []}, {"type": "a"}]


def places(value):
    """Each list or object within `value`, with each of its keys."""
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def spoilt(body, draw):
    body = json.loads(json.dumps(body | {"max_tokens": 2}))
    holder, key = draw.choice(list(places(body))) if draw.random() < 0.5 else (body, draw.choice(NAMES))
    holder[key] = draw.choice(VALUES)
    return body if body["max_tokens"] not in (None, 512) else body | {"max_tokens": 2}


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.mark.parametrize(("path", "body"), SOUND)
def test_no_value_is_the_servers_fault(tiny_server, path, body):
    assert tiny_server.http(path, body | {"max_tokens": 2}).status == 200
    draw = random.Random(str(body))
    for _ in range(40):
        response = tiny_server.http(path, sent := spoilt(body, draw))
        text = response.read().decode()
        if response.headers.get_content_type() == "text/event-stream":
            assert '"error"' not in text and text.endswith("data: [DONE]\n\n"), sent
        else:
            error = json.loads(text, parse_constant=refuse).get("error", {"code": 200})
            assert error["code"] == response.status and response.status in (200, 400, 404), (sent, error)
