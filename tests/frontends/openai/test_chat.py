"""`/v1/chat/completions`, through OpenAI's client."""

import contextlib
import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from tokenizers import Tokenizer

from tests.checkpoints import write_json, write_tokenizer
from tests.frontends.openai.conftest import connect
from tests.references import load_reference
from tests.server.harness import Server

CHAT = load_reference("tiny")["chat"]


def tool(name, value):
    """Tools that have the same `$ref` to different things."""
    schema = {"properties": {"x": {"$ref": "#/$defs/X"}}, "required": ["x"], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema | {"$defs": {"X": value}}}}


TOOLS = [tool("flip", {"type": "boolean"}), tool("pick", {"enum": ["red", "blue"]})]


def ask(client, messages=CHAT["messages"], **fields):
    return client.chat.completions.create(model="tiny", messages=messages, extra_body={"temperature": 0} | fields)


def streamed(client, messages=CHAT["messages"], **fields):
    """The reply as the client's own helper puts it together."""
    with client.chat.completions.stream(model="tiny", messages=messages, extra_body={"temperature": 0} | fields) as s:
        return s.until_done().current_completion_snapshot


def summary(reply):
    (choice,) = reply.choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning", None), choice.message.content or None, calls, choice.finish_reason


@pytest.mark.parametrize("send", [ask, streamed])
def test_the_reply_and_its_logprobs_are_transformers(tiny, send):
    reply = send(tiny, max_tokens=5, max_completion_tokens=32, logprobs=True, top_logprobs=3)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", CHAT["text"], "length")
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(CHAT["logprobs"], abs=1e-3)
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token for entry in entries)


def test_chunks_open_with_the_role_and_end_with_the_usage(tiny):
    fields = {"n": 2, "seed": 1, "max_tokens": 4, "stream_options": {"include_usage": True}}
    *chunks, last = tiny.chat.completions.create(model="tiny", messages=CHAT["messages"], stream=True, **fields)
    for index in range(2):
        first, *rest = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert first.delta.to_dict() == {"role": "assistant", "content": ""}
        assert [choice.finish_reason for choice in rest] == [None] * (len(rest) - 1) + ["length"]
    assert (last.object, last.id[:9], last.choices) == ("chat.completion.chunk", "chatcmpl-", [])
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(CHAT["prompt_token_ids"]), 8)


@pytest.mark.parametrize("max_tokens", [None, 512])
def test_the_output_ends_with_the_context(tiny, max_tokens):
    reply = ask(tiny, [{"role": "user", "content": "a" * 470}], ignore_eos=True, max_tokens=max_tokens)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_the_client_parses_a_structured_reply(tiny):
    class Verdict(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    reply = tiny.chat.completions.parse(model="tiny", messages=CHAT["messages"], response_format=Verdict, seed=0)
    assert reply.choices[0].message.parsed.colour in ("red", "blue")


def test_a_named_tool_is_called_by_grammar(tiny):
    fields = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "pick"}}}
    _, content, [(name, arguments)], reason = whole = summary(ask(tiny, **fields))
    assert (content, name, reason) == (None, "pick", "stop") and json.loads(arguments)["x"] in ("red", "blue")
    assert summary(streamed(tiny, **fields)) == whole


def test_required_calls_follow_their_own_tools_schemas(tiny):
    fields = {"tools": TOOLS, "tool_choice": "required", "temperature": 2, "seed": 0, "parallel_tool_calls": False}
    schemas, called = {one["function"]["name"]: one["function"]["parameters"] for one in TOOLS}, set()
    for send, letter in [(ask, "f"), (streamed, "p")]:
        _, content, [(name, arguments)], reason = summary(send(tiny, logit_bias={ord(letter) + 3: 50}, **fields))
        jsonschema.validate(json.loads(arguments), schemas[name])
        assert (content, reason) == (None, "tool_calls")
        called.add(name)
    assert called == {"flip", "pick"}


# The fake engine repeats its prompt, and this template makes the last message the whole prompt. So a test dictates what
# the model says.
DICTATION = "{{ messages[-1].content }}{{ eos_token }}{{ after }}"
FLAGS = {
    "hermes": ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"],
    "llama3_json": ["--tool-call-parser=llama3_json", "--trust-request-chat-template", "--response-role=model"],
    "mistral": [
        '--default-chat-template-kwargs={"after": "!"}',
        "--enable-prompt-tokens-details",
        "--max-client-batch-size=2",
    ],
}


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        servers = {}
        for parser, flags in FLAGS.items():
            shown = "{# [TOOL_CALLS] #}" if parser == "mistral" else ""
            folder = write_tokenizer(tmp_path_factory.mktemp(parser), chat_template=DICTATION + shown)
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
            tokenizer.add_special_tokens(["[TOOL_CALLS]", "<|python_tag|>"])
            tokenizer.save(str(folder / "tokenizer.json"))
            write_json(folder / "generation_config.json", {"max_new_tokens": 300} if parser == "mistral" else {})
            servers[parser] = stack.enter_context(Server(folder, "--served-model-name=tiny", *flags))
        yield {parser: stack.enter_context(connect(server.ready())) for parser, server in servers.items()}


def dictate(text):
    return [{"role": "user", "content": text}]


FLIP, PICK = '{"name": "flip", "arguments": {"x": true}}', '{"name": "pick", "arguments": {"x": "r€d"}}'
CALLS = [("flip", '{"x": true}'), ("pick", '{"x": "r€d"}')]


@pytest.mark.parametrize("send", [ask, streamed])
@pytest.mark.parametrize(
    ("parser", "said", "ids"),
    [
        ("hermes", f"<tool_call>\n{FLIP}\n</tool_call>\n<tool_call>{PICK}</tool_call>", "chatcmpl-tool-[0-9a-f]+"),
        ("llama3_json", f"<|python_tag|>{FLIP}; {PICK}".replace("arguments", "parameters"), "chatcmpl-tool-[0-9a-f]+"),
        ("mistral", f"[TOOL_CALLS][{FLIP}, {PICK}]", "[A-Za-z0-9]{9}"),
    ],
    ids=list(FLAGS),
)
def test_auto_finds_calls(clients, send, parser, said, ids):
    client, messages = clients[parser], dictate("Wait." + said)
    reply = send(client, messages, tools=TOOLS)
    assert summary(reply) == (None, "Wait.", CALLS, "tool_calls")
    first, second = reply.choices[0].message.tool_calls
    assert re.fullmatch(ids, first.id) and first.id != second.id and first.type == "function"
    assert summary(send(client, messages, tools=TOOLS, parallel_tool_calls=False))[2] == CALLS[:1]
    assert summary(send(client, messages, tools=TOOLS, tool_choice="none"))[2:] == ([], "stop")
    assert summary(send(client, dictate("No need."), tools=TOOLS)) == (None, "No need.", [], "stop")


def test_a_broken_call_is_content_unless_it_was_streamed(clients):
    said = '<tool_call>{"name": "flip", "arguments": {"x": tr'
    assert summary(ask(clients["hermes"], dictate(said), tools=TOOLS)) == (None, said, [], "stop")
    assert summary(streamed(clients["hermes"], dictate(said), tools=TOOLS))[2] == [("flip", '{"x": tr')]


@pytest.mark.parametrize("send", [ask, streamed])
def test_reasoning_is_split_out(clients, send):
    def reply(said, **fields):
        return summary(send(clients["hermes"], dictate(said), **fields))[:3]

    assert reply("<think>Hm.</think>Four.") == ("Hm.", "Four.", [])
    assert reply("<think>Hm.</think>Four.", include_reasoning=False) == (None, "Four.", [])
    assert reply("<think>Hm") == ("Hm", None, [])
    assert reply("Hm.</think>Four.", chat_template_kwargs={"after": "<think>\n"}) == ("Hm.", "Four.", [])
    assert reply("<think>a", chat_template_kwargs={"after": "<think>\n\n</think>\n\n"}) == (None, "<think>a", [])
    said = f"<think><tool_call>{PICK}</think>\n\n<tool_call>{FLIP}</tool_call>"
    assert reply(said, tools=TOOLS) == (f"<tool_call>{PICK}", None, CALLS[:1])
    said = f"<think>Hm.</think>\n\n[{FLIP}, {PICK}]"
    assert reply(said, tools=TOOLS, tool_choice="required") == ("Hm.", None, CALLS)
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "flip"}}}
    assert reply('<think>Hm.</think>\n\n{"x": true}', **named) == ("Hm.", None, CALLS[:1])
    assert reply("<think>Hm", **named) == ("Hm", None, [])


@pytest.mark.parametrize("send", [ask, streamed])
def test_reasoning_is_counted_and_can_be_withheld(clients, send):
    def reply(said, **fields):
        usage = {"stream_options": {"include_usage": True}} if send is streamed else {}
        return send(clients["hermes"], dictate(said), **usage | fields)

    said = "<think>123</think>45"  # a token for each digit
    assert reply(said).usage.completion_tokens_details.reasoning_tokens == 3
    assert reply("45").usage.completion_tokens_details.reasoning_tokens == 0
    (choice,) = reply(said, include_reasoning=False, logprobs=True, return_token_ids=True).choices
    assert (choice.message.content, choice.logprobs, getattr(choice, "token_ids", None)) == ("45", None, None)


@pytest.mark.parametrize(
    ("fields", "template", "prompt"),
    [
        ({"reasoning_effort": "none"}, "{{ reasoning_effort }} {{ enable_thinking }}", "none False"),
        ({"reasoning_effort": "low"}, "{{ enable_thinking }}", "True"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": 0}}, "{{ enable_thinking }}", "0"),
        (
            {"tools": [{"function": {"parameters": {}, "other": 1, "name": "é"}}]},
            "{{ tools[0] | tojson }}",
            '{"type": "function", "function": {"name": "é", "description": null, "parameters": {}}}',
        ),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": '{"x": tr'}}]}]},
            "{{ messages[0].tool_calls[0].function.arguments }}",
            '{"x": tr',
        ),
        (
            {"messages": dictate(["a", {"type": "input_text", "text": "b"}, {"type": "refusal", "refusal": "c"}])},
            "{{ messages[0].content }}",
            "a\nb\nc",
        ),
        ({"messages": [{"role": "tool", "content": None}]}, "[{{ messages[0].content }}]", "[]"),
        ({"messages": [{"role": "developer", "content": "a"}]}, "{# developers #}{{ messages[0].role }}", "system"),
        ({"messages": [{"role": "developer", "content": "a"}]}, "{{ messages[0].role == 'developer' }}", "True"),
    ],
)
def test_what_the_template_is_given(clients, fields, template, prompt):
    fields = fields | {"chat_template": template, "return_prompt_text": True, "max_tokens": 1}
    assert ask(clients["llama3_json"], **fields).prompt_text == prompt


def test_a_reply_goes_back_to_the_template_as_it_expects(clients):
    client = clients["llama3_json"]
    message = ask(client, dictate(FLIP), tools=TOOLS).choices[0].message
    assert (message.role, message.content) == ("model", None)
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        message.model_dump() | {"role": "assistant"},
        {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "heads"},
        {"role": "assistant", "content": "c", "tool_calls": []},
    ]
    template = (
        "{{ tools[1].function.name }} {{ documents[0].title }}{% for m in messages %}|{{ m.role }} {{ m.content }}"
        "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments.x }}{% endif %}{% endfor %}{{ eos_token }}"
    )
    reply = ask(client, history, tools=TOOLS, documents=[{"title": "t"}], chat_template=template)
    assert reply.choices[0].message.content == "pick t|system a\nb|assistant True|tool heads|assistant c"


@pytest.mark.parametrize("send", [ask, streamed])
def test_the_last_message_is_continued_and_echoed(clients, send):
    fields = {"add_generation_prompt": False, "continue_final_message": True, "echo": True, "max_tokens": 3}
    reply = send(clients["hermes"], [{"role": "assistant", "content": "ab"}], **fields)
    assert reply.choices[0].message.content == "ababa"


def test_bytes_are_each_tokens_own(clients):
    entries = ask(clients["hermes"], dictate("é € 🙂"), logprobs=True).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é € 🙂</s>"
    assert all(entry.top_logprobs == [] for entry in entries)


def test_the_servers_defaults_apply(clients):
    reply = ask(clients["mistral"], dictate("a"), ignore_eos=True, return_token_ids=True, add_special_tokens=True)
    assert (reply.prompt_token_ids, reply.usage.completion_tokens) == ([0, 100, 1, 36], 300)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    complete = clients["mistral"].completions.create
    assert complete(model="tiny", prompt=["a", "b"]).usage.completion_tokens == 2 * 16
    assert complete(model="tiny", prompt=[5, 6, 7], max_tokens=None).usage.completion_tokens == 300
    with pytest.raises(openai.BadRequestError, match="prompt may have at most 2"):
        complete(model="tiny", prompt=["a", "b", "c"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages must be a list of at least one"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\].content must be"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "takes no images"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "refused by the chat template: unknown role"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, r"messages\[0\].tool_calls\[0\].function is wrong"),
        ({"messages": dictate("a") * 8193}, "messages may have at most 8192"),
        ({"chat_template": "a"}, "--trust-request-chat-template"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs cannot set chat_template"),
        ({"continue_final_message": True}, "needs add_generation_prompt to be false"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"tools": []}, "tools must be a list that is not empty"),
        ({"tools": TOOLS}, "needs a server with --tool-call-parser"),
        ({"tool_choice": "required"}, "tool_choice needs tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "the name of one of tools"),
        ({"tools": TOOLS, "tool_choice": "required", "guided_regex": "a"}, "guided_regex cannot be given with"),
        ({"tools": [tool("a", {"type": "word"})], "tool_choice": "required"}, "tool_choice: json_schema cannot be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name(echo, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(echo, **fields)
