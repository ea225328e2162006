"""`--chat-template`: a file, or the template itself."""

import os
from pathlib import Path

import jinja2

from jaxserve.errors import InvalidInputError
from jaxserve.text.template_files import read_template
from jaxserve.text.tokenizer import Tokenizer


def install(given: str, tokenizer: Tokenizer) -> None:
    is_file = os.path.exists(given) or not ("{{" in given or "{%" in given)
    source = f"chat_template {given!r}" if is_file else "chat_template"
    tokenizer.chat_template = read_template(Path(given), source) if is_file else given
    if not tokenizer.chat_template:
        raise InvalidInputError(f"{source} is empty")
    try:
        tokenizer.render_chat([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    except InvalidInputError as refusal:  # a template may have other reasons to refuse this conversation
        if isinstance(fault := refusal.__cause__, jinja2.TemplateSyntaxError):
            raise InvalidInputError(f"{source} has an error on line {fault.lineno}: {fault.message}") from None
