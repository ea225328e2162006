"""From OpenAI's messages and tools to the text of a prompt."""

from typing import Any

from jaxserve import checks
from jaxserve.engine import intake
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.bodies import decode
from jaxserve.frontends.errors import MalformedError
from jaxserve.frontends.grpc import MAX_MESSAGES
from jaxserve.frontends.openai.bodies import Conversation, converted, without_nulls
from jaxserve.frontends.openai.service import Service

MAX_TOOLS = 512


def render(service: Service, chat: Conversation) -> str:
    if chat.chat_template and not service.options.trust_request_chat_template:
        raise InvalidInputError("chat_template is refused, unless the server has --trust-request-chat-template")
    messages = checks.items("messages", chat.messages, MAX_MESSAGES)
    has_developer = "developer" in (chat.chat_template or service.template)
    effort = without_nulls({"reasoning_effort": chat.reasoning_effort})
    return intake.require(service.tokenizer, "messages").render_chat(
        [_message(f"messages[{index}]", message, has_developer) for index, message in enumerate(messages)],
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        tools=checks.items("tools", chat.tools, MAX_TOOLS) if chat.tools else None,
        documents=chat.documents,
        template=chat.chat_template,
        variables=service.template_variables | effort | chat.chat_template_kwargs,
    )


def _message(field: str, given: dict[str, Any], has_developer: bool) -> dict[str, Any]:
    """As templates expect it. They test whether a key is there, so those with no value go."""
    message = without_nulls(given)
    if message.get("role") == "developer" and not has_developer:
        message["role"] = "system"
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls := converted(f"{field}.tool_calls", message.pop("tool_calls", []), list[dict[str, Any]]):
        message["tool_calls"] = [_call(f"{field}.tool_calls[{index}]", call) for index, call in enumerate(calls)]
    return message


def _call(field: str, call: dict[str, Any]) -> dict[str, Any]:
    function = converted(f"{field}.function", call.get("function"), dict)
    if isinstance(arguments := function.get("arguments") or {}, str):
        try:
            arguments = decode(arguments.encode())
        except MalformedError:
            checks.refuse(f"{field}.function.arguments", "JSON, in a string", arguments)
    return call | {"function": function | {"arguments": arguments}}
