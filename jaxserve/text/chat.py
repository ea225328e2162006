"""Checks chat messages and renders them with the checkpoint's template."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxserve import checks
from jaxserve.errors import InvalidInputError

type Message = Mapping[str, Any]

_MAX_ROLE_LENGTH = 256
# The types of an image part, as OpenAI, vLLM and transformers write them, and the keys that may hold the image.
_IMAGE_KEYS = {"image_url": ("image_url",), "image_pil": ("image_pil",), "image": ("image", "url", "path")}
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
    image_token: str | None = None,
) -> str:
    """The prompt for a conversation. `tokenizer` is transformers', which runs the template in Jinja's sandbox.

    With an `image_token`, messages may have images, and the prompt has that token once for each.
    """
    if checks.boolean("add_generation_prompt", add_generation_prompt) and continue_final_message:
        raise InvalidInputError("continue_final_message needs add_generation_prompt to be false")
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        checks.refuse("messages", "a list of at least one message", messages)
    as_parts = image_token is not None and _reads_parts(tokenizer, template, image_token)
    plain = [_checked(f"messages[{index}]", message, image_token, as_parts) for index, message in enumerate(messages)]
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


def content_text(field: str, message: Message, image: str | None = None) -> str:
    """An image is refused, unless `image` gives the text for it; an empty one leaves it out."""
    texts = [part.get("text", image or None) for part in _parts(field, message, image is not None)]
    return "\n".join(text for text in texts if text is not None)


def images_of(messages: Sequence[Any]) -> list[tuple[str, Any]]:
    """Each image part's field, and what it holds: a URL, or an image in any form."""
    return [(field, _source(field, part)) for field, part in image_parts(messages)]


def image_parts(messages: Sequence[Any]) -> Iterator[tuple[str, Message]]:
    """Checks nothing, so it can be asked of any list."""
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(content := message.get("content"), list):
            for at, part in enumerate(content):
                if _is_image_part(part):
                    yield f"messages[{index}].content[{at}]", part


def _source(field: str, part: Message) -> Any:
    keys = _IMAGE_KEYS[part["type"]]
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        checks.one_of(f"{field}.{keys[0]}.detail", source.get("detail") or "auto", ("auto", "high"))
        source = source.get("url")
    if source is None:
        checks.refuse(field, f"a part with an image or its URL in {keys[0]}", part)
    return source


def _checked(field: str, message: object, image_token: str | None, as_parts: bool) -> dict[str, Any]:
    """The message with its content in the one form that the template reads. Other keys are the template's business."""
    if not isinstance(message, Mapping):
        checks.refuse(field, "a mapping with a role and a content", message)
    checks.text(f"{field}.role", message.get("role"), _MAX_ROLE_LENGTH)
    content = _parts(field, message, True) if as_parts else content_text(field, message, image_token)
    return {**message, "content": content}


def _parts(field: str, message: Message, images: bool) -> list[dict[str, str]]:
    """At least one. A template is told where an image is, and never sees it."""
    content = message.get("content")
    # An assistant's turn may be all tool calls, or all reasoning.
    if (content is None and message.get("role") == "assistant") or (isinstance(content, list) and not content):
        content = ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list) or not all(_is_text_part(p) or (images and _is_image_part(p)) for p in parts):
        kinds = "text and image parts" if images else "text parts (this model takes no images)"
        checks.refuse(f"{field}.content", f"a string or a list of {kinds}", content)
    return [{"type": "text", "text": part["text"]} if _is_text_part(part) else {"type": "image"} for part in parts]


def _reads_parts(tokenizer: Any, template: str | None, image_token: str) -> bool:
    """A processor's template may print nothing for a string, and a tokenizer's prints a list as Python does."""
    trial = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
    with contextlib.suppress(Exception):
        text = tokenizer.apply_chat_template(trial, chat_template=template or None, tokenize=False)
        return image_token in text and "'type'" not in text
    return False


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(kind := part.get("type"), str) and kind in _IMAGE_KEYS
