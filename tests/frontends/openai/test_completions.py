"""`/v1/completions` and the small routes, through OpenAI's client."""

import json
import re
from collections import Counter

import openai
import pytest

from jaxserve import __version__
from tests.references import load_reference
from tests.server.fake_engine import FAIL, HOLD

CASES, DECODING = load_reference("tiny")["cases"], load_reference("decoding")
PARIS, CAFE = CASES[0], CASES[3]


def complete(client, prompt=PARIS["prompt"], stream=False, **fields):
    return client.completions.create(model="tiny", prompt=prompt, stream=stream, extra_body={"temperature": 0} | fields)


def joined(chunks):
    """The streamed choices by index, each as one."""
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        whole = choices.setdefault(choice.index, {"text": "", "logprobs": {}, "finish_reason": None})
        assert whole["finish_reason"] is None
        whole["text"], whole["finish_reason"] = whole["text"] + choice.text, choice.finish_reason
        for key, values in choice.logprobs or ():
            whole["logprobs"].setdefault(key, []).extend(values)
    return [choices[index] for index in range(len(choices))]


@pytest.mark.parametrize("form", ["prompt", "prompt_token_ids"])
def test_greedy_text_is_transformers(tiny, form):
    reply = complete(tiny, [case[form] for case in CASES[:3]], max_tokens=32, return_token_ids=True)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(c["text"] for c in CASES[:3]))
    assert (reply.choices[1].token_ids, reply.choices[1].prompt_token_ids) == (
        CASES[1]["token_ids"],
        CASES[1]["prompt_token_ids"],
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (62, 96, 158)
    assert (reply.object, reply.model, reply.id[:5]) == ("text_completion", "tiny", "cmpl-")
    default = complete(tiny, PARIS[form])
    assert (default.usage.completion_tokens, default.choices[0].finish_reason) == (16, "length")


def test_a_stream_of_several_prompts_and_choices_equals_the_whole(tiny):
    fields = {"prompt": ["Paris is", "A café"], "n": 2, "seed": 3, "temperature": 1, "echo": True, "logprobs": 2}
    whole = complete(tiny, **fields)
    *chunks, last = complete(tiny, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage) == ([], whole.usage) and not any(chunk.usage for chunk in chunks)
    assert len({choice.text for choice in whole.choices}) == 4
    for streamed, choice in zip(joined(chunks), whole.choices, strict=True):
        assert (streamed["text"], streamed["finish_reason"]) == (choice.text, choice.finish_reason)
        assert streamed["logprobs"]["text_offset"] == choice.logprobs.text_offset
        assert streamed["logprobs"]["token_logprobs"] == pytest.approx(choice.logprobs.token_logprobs, abs=1e-3)


def test_echo_scores_a_text_as_transformers_does(tiny):
    ids, start = CAFE["prompt_token_ids"] + CAFE["token_ids"], len(CAFE["prompt_token_ids"])
    reply = complete(tiny, ids, echo=True, logprobs=1, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, reply.usage.completion_tokens) == ("<s>" + CAFE["prompt"] + CAFE["text"], 0)
    scores = choice.logprobs
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[start:] == pytest.approx(CAFE["logprobs"], abs=1e-3)
    assert [max(top.values()) for top in scores.top_logprobs[start:]] == scores.token_logprobs[start:]
    scored = complete(tiny, ids, prompt_logprobs=0, max_tokens=1).choices[0].prompt_logprobs
    assert scored[0] is None and scored[start] == {
        "302": {"logprob": pytest.approx(CAFE["logprobs"][0], abs=1e-3), "rank": 1, "decoded_token": " from"}
    }


@pytest.mark.parametrize(
    ("prompt", "fields", "text", "offsets"),
    [
        # <s> é é " €" € " the", and the same again. The tokenizer's own <s> is in no text.
        ("é € the", {}, "é € theé € the", [0, 0, 0, 1, 2, 3, 7, 7, 7, 8, 9, 10]),
        ("<s>a", {"add_special_tokens": False, "skip_special_tokens": False}, "<s>a<s>a", [0, 3, 4, 7]),
        ([0, 198, 172, 265], {}, "<s>é theé the", [0, 3, 3, 4, 8, 8, 8, 9]),
        ([100, 198, 100], {}, "a\ufffdaa\ufffda", [0, 1, 2, 3, 4, 5]),  # half a character
        ("abcd", {"truncate_prompt_tokens": 2}, "cdcd", [0, 1, 2, 3]),
    ],
)
def test_offsets_are_places_in_the_text(echo_server, prompt, fields, text, offsets):
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": len(offsets) // 2, **fields}
    (choice,) = json.load(echo_server.http("/v1/completions", body))["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, offsets)


@pytest.mark.parametrize("case", [*DECODING["greedy"][1:4], *DECODING["beams"][:2]], ids=str)
def test_bans_and_beams_are_transformers(tiny, case):
    fields = {name: value for name, value in case["params"].items() if name != "best_of"}  # n is the beams' width
    assert [choice.token_ids for choice in complete(tiny, return_token_ids=True, **fields).choices] == case["outputs"]


@pytest.mark.parametrize("case", DECODING["drawn"][::2], ids=lambda case: str(case["params"]))
def test_aphrodites_samplers_are_transformers(tiny, case):
    fields = {"temperature": 1, "logprobs_mode": "processed_logprobs", "logprobs": 20} | case["params"]
    (scores,) = complete(tiny, return_tokens_as_token_ids=True, **fields).choices[0].logprobs.top_logprobs
    top = dict(Counter(scores).most_common(20))  # the token that was drawn comes too, however unlikely
    wanted = {f"token_id:{token}": value for token, value in zip(case["token_ids"], case["logprobs"], strict=True)}
    assert top == pytest.approx(wanted, abs=1e-3)


def test_stops_and_biases(tiny):
    (choice,) = complete(tiny, stop="our").choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" ge from y", "stop", "our")
    assert joined(complete(tiny, stream=True, stop=["our", "x"]))[0]["text"] == " ge from y"
    assert complete(tiny, stop_token_ids=[333]).choices[0].stop_reason == 333
    assert complete(tiny, logit_bias={"100": 1e9}, max_tokens=3).choices[0].text == "aaa"


SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
OBJECT = r'\{\s*"a"\s*:\s*(true|false)\s*\}'


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}}, OBJECT),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, OBJECT),
        ({"response_format": {"type": "json_object"}, "max_tokens": 4}, r'\{\s*(".*|\})?'),
        ({"response_format": {"type": "text"}, "guided_json": json.dumps(SCHEMA)}, OBJECT),
        ({"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": True}}, r'\{"a":\w+\}'),
        ({"guided_json": SCHEMA, "guided_whitespace_pattern": "~", "logit_bias": {"129": 100}}, r'\{~+"?.*'),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"guided_choice": ["yes", "no"], "guided_decoding_backend": "outlines"}, "yes|no"),
        ({"guided_grammar": 'root ::= "x" [ab]'}, "x[ab]"),
    ],
)
def test_each_spelling_of_a_grammar(tiny, fields, pattern):
    assert re.fullmatch(pattern, complete(tiny, **{"max_tokens": 150} | fields).choices[0].text, re.DOTALL)


def test_the_wire_form_of_a_stream(echo_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [100], "max_tokens": "3", "stream": True, "stream_options": options, "unknown": 1, "n": None}
    response = echo_server.http("/v1/completions", body | {"request_id": "a"}, headers={"X-Request-Id": "b"})
    *events, done, end = response.read().decode().split("\n\n")
    assert (response.headers.get_content_type(), done, end) == ("text/event-stream", "data: [DONE]", "")
    chunks, text = [json.loads(event.removeprefix("data: ")) for event in events], ""
    for chunk in chunks:
        text += "".join(choice["text"] for choice in chunk["choices"])
        assert (chunk["id"], chunk["usage"]["completion_tokens"]) == ("cmpl-b", len(text))
    assert (text, chunks[-1]["choices"]) == ("aaa", [])


def test_a_failure_is_an_error_whole_or_streamed(echo):
    with pytest.raises(openai.InternalServerError, match="the logits were NaN"):
        complete(echo, ["a", "b"], seed=FAIL)
    stream = complete(echo, [100], stream=True, seed=FAIL)
    assert next(stream).choices[0].text == "a"
    with pytest.raises(openai.APIError, match="the logits were NaN"):
        next(stream)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_choice": ["a"], "min_tokens": 5}, "choice and min_tokens cannot all be met"),
        ({"guided_regex": "a", "allowed_token_ids": [5]}, "regex and allowed_token_ids cannot all be met"),
        ({"allowed_token_ids": [100], "bad_words": ["a"]}, "allowed_token_ids and bad_words cannot all be met"),
        ({"guided_grammar": "start: <nonesuch>"}, "grammar cannot be used"),
    ],
)
def test_rules_that_leave_no_token_are_bad_input(tiny, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        complete(tiny, **fields)
    with pytest.raises(openai.APIError, match=message) as caught:
        list(complete(tiny, stream=True, **fields))
    assert caught.value.type == "BadRequestError"


def test_hanging_up_frees_every_prompts_pages(echo, echo_server):
    with complete(echo, [[100], [101]], stream=True, seed=HOLD) as stream:
        assert {next(stream).choices[0].text for _ in range(2)} == {"a", "b"}
        assert echo_server.stats().running_requests == 2
    echo_server.wait_until_idle()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "missing required field `prompt`"),
        ({"prompt": []}, "prompt must have at least one token"),
        ({"prompt": ["a", [1]]}, r"prompt\[1\] is wrong"),
        ({"prompt": [[5], [512]]}, "each token id of prompt must be an integer from 0 to 511"),
        ({"prompt": [2**70]}, "each token id of prompt"),
        ({"prompt": ["a"] * 2049}, "prompt may have at most 2048"),
        ({"prompt": ["a"] * 1025, "n": 2}, "n times the number of prompts may be at most 2048"),
        ({"prompt": [5] * 30000, "n": 8, "echo": True, "logprobs": 20}, "n is too large"),
        ({"prompt": "a b" * 300000}, "^This model's maximum context length is 100000 tokens"),
        ({"prompt": [5] * 100000}, "^This model's maximum context length is 100000 tokens.*100000 tokens of prompt"),
        ({"max_tokens": 100001}, "^This model's maximum context length is 100000 tokens, and max_tokens is 100001"),
        ({"prompt": "\ud800"}, "not valid JSON"),
        ({"temperature": float("nan")}, "not valid JSON"),
        ({"temperature": "nan"}, "temperature must be a finite number"),
        ({"temperature": []}, "temperature is wrong"),
        ({"seed": 2**64}, "seed must be"),
        ({"max_tokens": 0}, "max_tokens must be at least 1, unless echo"),
        ({"max_tokens": -1}, "max_tokens must be"),
        ({"n": 2, "temperature": 0}, "n must be 1 when temperature is 0"),
        ({"logit_bias": {"512": 1}}, "logit_bias must be an integer from 0 to 511"),
        ({"logit_bias": {"a": 1}}, "logit_bias is wrong"),
        ({"logprobs": 21}, "logprobs must be"),
        ({"stop": ["a"] * 65}, "stop may have at most 64"),
        ({"stop": {"a": 1}}, "stop must be a list"),
        ({"stream_options": {"include_usage": True}}, "stream_options needs stream"),
        ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs cannot be streamed"),
        ({"stream": True, "top_p": 0}, "top_p must be"),
        ({"suffix": "b"}, "suffix is not supported"),
        ({"sampler_priority": ["tfs"]}, "sampler_priority is not supported"),
        ({"guided_regex": "("}, "guided_regex: regex cannot be used"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "a request has one grammar"),
        ({"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        ({"response_format": {"type": "json_schema", "value": {"name": "n"}}}, "missing required field `schema`"),
        ({"response_format": {"type": "json", "value": 5}}, "response_format is wrong"),
        ({"response_format": {"type": "structural_tag", "format": {}}}, "with a format is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(echo_server, fields, message):
    response = echo_server.http("/v1/completions", {"prompt": "a"} | fields)
    error = json.load(response)["error"]
    assert (response.status, error["code"]) == (400, 400) and re.search(message, error["message"]), error


def test_an_empty_prompt_is_its_start_token(echo):
    assert complete(echo, "").usage.prompt_tokens == 1
    with pytest.raises(openai.BadRequestError, match="at least one token"):
        complete(echo, "", add_special_tokens=False)


def test_the_priority_header_wins(echo_server):
    def status(header, field):
        body = {"prompt": "a", "priority": field}
        return echo_server.http("/v1/completions", body, headers={"X-Vllm-Priority": header}).status

    assert [status("-1", 2**40), status(str(2**40), 0), status("soon", 0), status("\xff", 0)] == [200, 400, 400, 400]


def test_errors_have_vllms_types(echo):
    def error(kind, **fields):
        with pytest.raises(kind) as caught:
            complete(echo, **fields)
        return caught.value.type, caught.value.param

    assert error(openai.BadRequestError, top_k=-2) == ("BadRequestError", "top_k")
    assert error(openai.BadRequestError, echo="perhaps") == ("Bad Request", "echo")
    assert error(openai.NotFoundError, model="other") == ("NotFoundError", "model")


def test_the_small_routes(echo, echo_server):
    def answer(path, body=None):
        return json.load(echo_server.http(path, body))

    (model,) = echo.models.list()
    assert (model.id, model.max_model_len, model.root) == ("tiny", 100000, str(echo_server.folder))
    assert echo.models.retrieve("tiny") == model and answer("/version") == {"version": __version__}
    ids, chat = CAFE["prompt_token_ids"], load_reference("tiny")["chat"]
    wanted = {"count": len(ids), "max_model_len": 100000, "tokens": ids, "token_strs": None}
    assert answer("/tokenize", {"prompt": CAFE["prompt"]}) == wanted
    named = answer("/v1/tokenize", {"prompt": "a the", "add_special_tokens": False, "return_token_strs": True})
    assert named["token_strs"] == ["a", "Ġthe"]
    assert answer("/tokenize", {"messages": chat["messages"]})["tokens"] == chat["prompt_token_ids"]
    assert answer("/detokenize", {"tokens": ids}) == {"prompt": "<s>" + CAFE["prompt"]}
    assert answer("/v1/detokenize", {"tokens": [-1]})["error"]["code"] == 400
    assert "at most 262144" in answer("/detokenize", {"tokens": [5] * 262145})["error"]["message"]
    assert answer("/invocations", {"prompt": "a"})["object"] == "text_completion"
    assert answer("/invocations", {"messages": chat["messages"], "max_tokens": 1})["object"] == "chat.completion"
