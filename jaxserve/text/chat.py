"""Checks chat messages and renders them with the checkpoint's template."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve import checks
from jaxserve.errors import InvalidInputError

type Message = Mapping[str, Any]

_MAX_ROLE_LENGTH = 256
# Keywords that would change what transformers does, or replace what it gives the template.
_NOT_VARIABLES = (
    *("self", "conversation", "conversations", "messages", "tools", "documents", "chat_template", "tokenize"),
    *("add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length", "return_tensors"),
    *("return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
)


def render_chat(
    tokenizer: Any,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    documents: Sequence[Mapping[str, Any]] | None = None,
    template: str | None = None,
    variables: Mapping[str, Any] | None = None,
) -> str:
    """The prompt for a conversation. `tokenizer` is transformers', which runs the template in Jinja's sandbox."""
    if checks.boolean("add_generation_prompt", add_generation_prompt) and continue_final_message:
        raise InvalidInputError("continue_final_message needs add_generation_prompt to be false")
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        checks.refuse("messages", "a list of at least one message", messages)
    plain = [_checked(f"messages[{index}]", message) for index, message in enumerate(messages)]
    check_variables("chat_template_kwargs", variables or {})
    if not (template or tokenizer.chat_template):
        raise InvalidInputError(
            "messages need a chat template, and this tokenizer has none. Send a plain prompt, choose the model's "
            "instruct version, or put a chat_template.jinja beside the tokenizer."
        )
    try:
        return tokenizer.apply_chat_template(
            plain,
            tools=tools,
            documents=documents,
            chat_template=template or None,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **variables or {},
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise InvalidInputError(f"messages were refused by the chat template: {error}") from error


def check_variables(field: str, variables: Mapping[str, Any]) -> None:
    for name in _NOT_VARIABLES:
        if name in variables:
            raise InvalidInputError(f"{field} cannot set {name}, which is not a variable of the template's own")


def content_text(field: str, message: Message) -> str:
    content = message.get("content")
    if content is None and message.get("role") == "assistant":  # a turn may be all tool calls, or all reasoning
        return ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        checks.refuse(f"{field}.content", "a string or a list of text parts", content)
    return content


def _checked(field: str, message: object) -> dict[str, Any]:
    """The message with its content as one string. Its other keys are the template's business."""
    if not isinstance(message, Mapping):
        checks.refuse(field, "a mapping with a role and a content", message)
    checks.text(f"{field}.role", message.get("role"), _MAX_ROLE_LENGTH)
    return {**message, "content": content_text(field, message)}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
