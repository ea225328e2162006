"""From OpenAI's messages and tools to a prompt: its text and its images."""

import contextlib
from typing import Any

from jaxserve import checks
from jaxserve.engine import intake
from jaxserve.engine.threads import FILES
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.bodies import decode
from jaxserve.frontends.errors import MalformedError
from jaxserve.frontends.limits import MAX_MESSAGES
from jaxserve.frontends.openai.bodies import Conversation, Tool, converted, without_nulls
from jaxserve.frontends.openai.service import Service
from jaxserve.media import images
from jaxserve.text.chat import content_text, image_parts, images_of

MAX_TOOLS = 512


def render(service: Service, chat: Conversation) -> str:
    if chat.chat_template and not service.options.trust_request_chat_template:
        raise InvalidInputError("chat_template is refused, unless the server has --trust-request-chat-template")
    messages = checks.items("messages", chat.messages, MAX_MESSAGES)
    template = chat.chat_template or service.template
    has_developer = '"developer"' in template or "'developer'" in template
    effort = {}
    if chat.reasoning_effort is not None:  # a template knows one of these at most
        effort = {"reasoning_effort": chat.reasoning_effort, "enable_thinking": chat.reasoning_effort != "none"}
    return intake.require(service.tokenizer, "messages").render_chat(
        [_message(f"messages[{index}]", message, has_developer) for index, message in enumerate(messages)],
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        tools=list(map(_tool, checks.items("tools", chat.tools, MAX_TOOLS))) if chat.tools else None,
        documents=chat.documents,
        template=chat.chat_template,
        variables=service.template_variables | effort | chat.chat_template_kwargs,
    )


def image_urls(service: Service, chat: Conversation, size: int) -> dict[str, str]:
    """By field. `size` is the body's, which may be past `max_request_bytes` only by these."""
    messages = checks.items("messages", chat.messages, MAX_MESSAGES)
    images.check_count(service.serving.client.info, sum(1 for _ in image_parts(messages)))
    found = images_of(messages)
    for field, url in found:
        if not isinstance(url, str):
            checks.refuse(field, "a part whose URL is a string", url)
    service.serving.check_size(size - sum(len(url) for _, url in found))
    return dict(found)


async def with_images(service: Service, ids: list[int], urls: dict[str, str]) -> tuple[list[int], dict[str, Any]]:
    """The ids with all the tokens of the images, and the prompt's other keys."""
    if not urls:
        return ids, {}
    client = service.serving.client
    files = await service.serving.fetcher.fetch(urls, client.info.max_num_images)
    given = {"prompt_token_ids": ids, "multi_modal_data": {"image": files}}
    prompt = await client.prepare(lambda: intake.expanded(client.info, service.tokenizer, given), FILES)
    return prompt["prompt_token_ids"], {"multi_modal_data": prompt["multi_modal_data"]}


def last_text(chat: Conversation) -> str:
    return content_text("messages", _with_plain_content(chat.messages[-1]), image="")


def _tool(tool: Tool) -> dict[str, Any]:
    """Templates print a tool as JSON, so it gets the keys that vLLM gives it, in that order."""
    given = tool.function
    parameters = given.arguments if given.parameters is None else given.parameters
    function = {"name": given.name, "description": given.description, "parameters": parameters}
    return {"type": tool.type, "function": function | without_nulls({"strict": given.strict})}


def _message(field: str, given: dict[str, Any], has_developer: bool) -> dict[str, Any]:
    """As templates expect it. They test whether a key is there, so those with no value go."""
    message = _with_plain_content(without_nulls(given))
    if message.get("role") == "developer" and not has_developer:
        message["role"] = "system"
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls := converted(f"{field}.tool_calls", message.pop("tool_calls", []), list[dict[str, Any]]):
        message["tool_calls"] = [_call(f"{field}.tool_calls[{index}]", call) for index, call in enumerate(calls)]
    return message


def _with_plain_content(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(content := message.get("content"), list):
        return message | {"content": list(map(_part, content))}
    return message | {"content": ""} if content is None and message.get("role") == "tool" else message


def _part(part: object) -> object:
    """A part that is text under another name, as a text part."""
    match part:
        case str(text) | {"type": "input_text" | "output_text", "text": text} | {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
    return part


def _call(field: str, call: dict[str, Any]) -> dict[str, Any]:
    function = converted(f"{field}.function", call.get("function"), dict)
    if isinstance(arguments := function.get("arguments") or {}, str):
        # A streamed call may have been cut short. It stays text, or every later turn would be refused for it.
        with contextlib.suppress(MalformedError):
            arguments = decode(arguments.encode())
    return call | {"function": function | {"arguments": arguments}}
