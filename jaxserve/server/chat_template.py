"""`--chat-template`: a file, or the template itself."""

from pathlib import Path

import jinja2

from jaxserve.errors import InvalidInputError
from jaxserve.text.tokenizer import Tokenizer


def install(given: str, tokenizer: Tokenizer) -> None:
    try:
        tokenizer.chat_template = Path(given).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError(f"chat_template {given!r} must be saved as UTF-8") from None
    except OSError as error:
        if "{{" not in given and "{%" not in given:
            raise InvalidInputError(f"chat_template {given!r} cannot be read: {error.strerror}") from None
        tokenizer.chat_template = given
    if not tokenizer.chat_template:
        raise InvalidInputError(f"chat_template {given!r} is empty")
    try:
        tokenizer.render_chat([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    except InvalidInputError as refusal:  # a template may have other reasons to refuse this conversation
        if isinstance(fault := refusal.__cause__, jinja2.TemplateSyntaxError):
            raise InvalidInputError(f"chat_template has an error on line {fault.lineno}: {fault.message}") from None
