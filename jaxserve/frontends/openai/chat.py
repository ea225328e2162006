"""`/v1/chat/completions`."""

import re
import secrets
import string
import time
import uuid
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.errors import in_callers_terms
from jaxserve.frontends.openai import conversation, guides, logprobs
from jaxserve.frontends.openai.bodies import Body, Chat, Conversation, Json, Tool, read
from jaxserve.frontends.openai.guides import Guide
from jaxserve.frontends.openai.replies import Reply, prompt_ids
from jaxserve.frontends.openai.service import Service
from jaxserve.params import MAX_LOGPROBS, SamplingParams
from jaxserve.request import CompletionOutput, RequestOutput
from jaxserve.text.reasoning import CLOSE, OPEN, ReasoningCounter, ReasoningParser, Thinking, thinking_after
from jaxserve.text.tool_calls import MARKERS, CallPiece, ToolCallParser

_TAGS_AT_END = re.compile(rf"(?:(?:{OPEN}|{CLOSE})\s*)+$")
_END_LENGTH = 64  # characters


class _Turn(NamedTuple):
    """What to expect of the reply."""

    prompt: str
    role: str
    echoed: str
    thinking: Thinking
    form: str | None  # of its tool calls
    names: frozenset[str]  # of the tools that it may call


async def chat(service: Service, request: web.Request) -> web.StreamResponse:
    reply, arrived, adapter, media = await _read(service, request)  # apart, so that a large body is not kept
    with in_callers_terms(reply.spelt):
        return await reply.send(request, arrived, adapter, media)


async def _read(service: Service, request: web.Request) -> tuple["_Messages", float, str | None, dict[str, Any]]:
    body, raw, adapter = await service.read(request, images=True)
    service.check_writes(body)
    arrived = time.monotonic()

    def prepare() -> tuple[Chat, dict[str, Any], list[int], dict[str, str], Guide | None, _Turn]:
        asked, talk = read(body, Chat), read(body, Conversation)
        urls = conversation.image_urls(service, talk, len(raw))
        fields = _fields(service, body, asked)
        form, names, guide = _tool_use(service, asked, guides.asked_guide(body, service.tokenizer))
        text = conversation.render(service, talk)
        turn = _turn(service, asked, talk, text, form, names)
        if _has_special_tags(service, turn):
            fields["skip_special_tokens"] = False
        ids = service.encode("messages", text, fields, add_special_tokens=talk.add_special_tokens)
        return asked, fields, ids, urls, guide, turn

    asked, fields, ids, urls, guide, turn = await service.serving.client.prepare(prepare, raw)
    ids, media = await conversation.with_images(service, ids, urls)
    with in_callers_terms(partial(_spelt, asked)):
        params = await service.params(fields, [ids], guide, turn.thinking)
    return _Messages(service, asked, ids, params, turn), arrived, adapter, media


def _spelt(asked: Chat, field: str) -> str:
    if field == "max_tokens" and asked.max_completion_tokens is not None:
        return "max_completion_tokens"
    return "top_logprobs" if field == "logprobs" else field


def _fields(service: Service, body: Body, asked: Chat) -> dict[str, Any]:
    fields = service.fields(body)
    if asked.max_completion_tokens is not None:
        fields["max_tokens"] = checks.integer("max_completion_tokens", asked.max_completion_tokens, 1)
    checks.integer("max_tokens", fields.get("max_tokens", 1), 1)
    if checks.integer("top_logprobs", asked.top_logprobs, 0, MAX_LOGPROBS) and not asked.logprobs:
        raise InvalidInputError("top_logprobs needs logprobs to be true")
    if asked.stream and fields.get("prompt_logprobs"):
        raise InvalidInputError("prompt_logprobs cannot be streamed")
    return fields | {"logprobs": asked.top_logprobs if asked.logprobs else None}


def _tool_use(service: Service, asked: Chat, guide: Guide | None) -> tuple[str | None, frozenset[str], Guide | None]:
    """The form of the reply's calls, the tools that it may call, and its grammar."""
    if asked.tools == []:
        checks.refuse("tools", "a list that is not empty, or absent", [])
    choice = asked.tool_choice or ("auto" if asked.tools else "none")
    if choice == "none":
        return None, frozenset(), guide
    if not asked.tools:
        raise InvalidInputError("tool_choice needs tools")
    tools = checks.items("tools", asked.tools, conversation.MAX_TOOLS)
    functions = {checks.text("each name in tools", tool.function.name, 256): tool.function for tool in tools}
    if choice == "auto":
        if service.tool_parser is None:
            raise InvalidInputError(
                'tool_choice "auto" needs a server with --tool-call-parser: the chat template does not show how this '
                'model writes calls. "required" and a named tool work with any model'
            )
        return service.tool_parser, frozenset(functions), guide
    if guide is not None and guide.source != "response_format":  # which is about content, and there will be none
        raise InvalidInputError(f"{guide.source} cannot be given with a tool_choice that forces a call")
    if not isinstance(choice, Tool):
        several = asked.parallel_tool_calls
        return "list", frozenset(functions), guides.calls_guide(list(functions.values()), several=several)
    if (name := choice.function.name) not in functions:
        checks.refuse("tool_choice", "the name of one of tools", name)
    return "arguments", frozenset([name]), guides.arguments_guide(functions[name])


def _turn(
    service: Service, asked: Chat, talk: Conversation, prompt: str, form: str | None, names: frozenset[str]
) -> _Turn:
    last = talk.messages[-1]
    role = service.options.response_role if talk.add_generation_prompt else last["role"]
    said = conversation.last_text(talk)
    parser = service.options.reasoning_parser
    if talk.continue_final_message:  # an answer that has begun is past its reasoning
        thinking = thinking_after(parser, said if OPEN in said or not said else CLOSE)
    else:
        tags = _TAGS_AT_END.search(prompt[-_END_LENGTH:])
        thinking = thinking_after(parser, tags[0] if tags else "")
    return _Turn(prompt, role, said if asked.echo and last["role"] == role else "", thinking, form, names)


def _has_special_tags(service: Service, turn: _Turn) -> bool:
    """Whether a parser looks for a special token, which the text must then keep."""
    tags = [MARKERS.get(turn.form or "", ""), *([OPEN, CLOSE] if turn.thinking != "never" else [])]
    tokens = {guides.added_token(service.tokenizer, tag) for tag in tags} - {None}
    return service.tokenizer is not None and not tokens <= service.tokenizer.vocabulary.ordinary


class _Messages(Reply):
    prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")
    _asked: Chat

    def __init__(self, service: Service, asked: Chat, ids: list[int], params: SamplingParams, turn: _Turn) -> None:
        super().__init__(service, asked, [ids], params)
        self._turn, self.spelt = turn, partial(_spelt, asked)
        # By choice.
        self._thoughts = [ReasoningParser(turn.thinking) for _ in range(params.n) if turn.thinking != "never"]
        self._calls = [ToolCallParser(turn.form, turn.names) for _ in range(params.n) if turn.form]
        self._counters: list[ReasoningCounter] = []
        if service.options.reasoning_parser and (closing := guides.added_token(service.tokenizer, CLOSE)) is not None:
            opening = guides.added_token(service.tokenizer, OPEN)
            self._counters = [ReasoningCounter(opening, closing) for _ in range(params.n)]
        self._shows_tokens = asked.include_reasoning or not self._thoughts  # they would spell the reasoning out

    def _opening(self, index: int) -> Json:
        delta = {"role": self._turn.role, "content": self._turn.echoed}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _of_prompt(self, result: RequestOutput) -> Json:
        ids = {"prompt_token_ids": prompt_ids(result)} if self._asked.return_token_ids else {}
        text = {"prompt_text": self._turn.prompt} if self._asked.return_prompt_text else {}
        return {"prompt_logprobs": logprobs.for_prompt(result.prompt_logprobs), **ids, **text}

    def _of_output(self, indices: Iterable[int]) -> Json:
        if not self._counters:
            return {}
        return {"completion_tokens_details": {"reasoning_tokens": sum(self._counters[i].count for i in indices)}}

    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput, first: bool) -> Json | None:
        asked, reason = self._asked, output.finish_reason
        reasoning, content, calls, called = "", output.text, list[CallPiece](), False
        if self._thoughts:
            reasoning, content = self._thoughts[index].feed(content, last=reason is not None)
            if self._counters:
                self._counters[index].feed(output.token_ids, reasoning)
            reasoning = reasoning if asked.include_reasoning else ""
        if self._calls:
            content, calls, called = self._parse_calls(self._calls[index], content, reason is not None)
        if asked.stream:
            kind, message = "delta", self._delta(reasoning, content, calls)
            if not (message or reason or (self._shows_tokens and (output.logprobs or asked.return_token_ids))):
                return None
        else:
            kind, message = "message", self._message(reasoning, content, calls)
        choice = {
            "index": index,
            kind: message,
            "logprobs": None,
            "finish_reason": "tool_calls" if called and reason == "stop" and self._turn.form != "arguments" else reason,
            "stop_reason": output.stop_reason,
        }
        if output.logprobs is not None and self._shows_tokens:
            choice["logprobs"] = logprobs.for_chat(output.token_ids, output.logprobs, asked.top_logprobs, self._names)
        if asked.return_token_ids and self._shows_tokens:
            choice["token_ids"] = output.token_ids
        return choice

    def _parse_calls(self, parser: ToolCallParser, text: str, last: bool) -> tuple[str, list[CallPiece], bool]:
        """The content, what is new of the calls, and whether there has been any."""
        content, calls = parser.feed(text, last=last)
        if not self._asked.parallel_tool_calls:
            calls = [call for call in calls if call.index == 0]
        if not self._asked.stream and self._turn.form in MARKERS and not all(map(_is_whole, calls)):
            return text, [], False  # a stream cannot take a call back, but here the caller is spared a broken one
        return content, calls, parser.count > 0

    def _delta(self, reasoning: str, content: str, calls: list[CallPiece]) -> Json:
        delta: Json = {"content": content} if content else {}
        if reasoning:
            delta["reasoning"] = delta["reasoning_content"] = reasoning
        if calls:
            delta["tool_calls"] = [{"index": call.index} | self._call(call) for call in calls]
        return delta

    def _message(self, reasoning: str, content: str, calls: list[CallPiece]) -> Json:
        is_replaced = reasoning or (calls and self._turn.form in MARKERS)
        return {
            "role": self._turn.role,
            "content": self._turn.echoed + content or (None if is_replaced else ""),
            "reasoning": reasoning or None,
            "reasoning_content": reasoning or None,
            "tool_calls": list(map(self._call, calls)),
        }

    def _call(self, call: CallPiece) -> Json:
        arguments = "".join(call.arguments)
        if call.name is None:
            return {"function": {"arguments": arguments}}
        if self._service.tool_parser == "mistral":  # its templates refuse any other id when the call comes back
            name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        else:
            name = f"chatcmpl-tool-{uuid.uuid4().hex}"
        return {"id": name, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _is_whole(call: CallPiece) -> bool:
    try:
        msgspec.json.decode("".join(call.arguments), type=dict)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
