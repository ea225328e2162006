"""From TGI's `inputs` to a prompt of the library's, for the HTTP routes and the shard alike."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxserve.config import EngineInfo
from jaxserve.engine import intake
from jaxserve.errors import InvalidInputError
from jaxserve.media import images
from jaxserve.text.tokenizer import Tokenizer

_LINK = re.compile(r"!\[\]\(([^)]*)\)")


@dataclass(frozen=True)
class Prompt:
    given: dict[str, Any]  # for `intake.make_request`
    length: int  # in tokens, with those of its images
    lead: list[int]  # the tokens that the output continues: an encoder's prompt is not among them


def takes_images(info: EngineInfo) -> bool:
    return info.encoder is not None and not info.encoder.cross


def pipeline_tag(info: EngineInfo) -> str:
    if info.encoder is None:
        return "text-generation"
    tags = {"t5": "text2text-generation", "whisper": "automatic-speech-recognition"}
    return tags.get(info.encoder.kind, "image-text-to-text")


def split_links(info: EngineInfo, tokenizer: Tokenizer, inputs: str) -> tuple[str, list[str]]:
    """The text with a placeholder for each `![](URL)`, and the URLs. To a model that takes no images, they are text."""
    if not takes_images(info):
        return inputs, []
    end = inputs.rfind(")") + 1  # past it, the search would read on to the end from every opening
    parts = _LINK.split(inputs[:end])
    if not (urls := parts[1::2]):
        return inputs, []
    images.check_count(info, len(urls))
    return images.placeholder(info, tokenizer).join(parts[::2]) + inputs[end:], urls


def make_prompt(
    info: EngineInfo, tokenizer: Tokenizer, ids: list[int], files: Sequence[bytes], truncate: int | None
) -> Prompt:
    """`ids` have a placeholder for each of the images' `files`. As in TGI, truncation keeps the last tokens."""
    given: dict[str, Any] = {"prompt_token_ids": ids}
    if files:
        given = intake.expanded(info, tokenizer, given | {"multi_modal_data": {"image": list(files)}})
        ids = given["prompt_token_ids"]
    if truncate and len(ids) > truncate:
        if files and info.encoder and info.encoder.settings["image_token_id"] in ids[:-truncate]:
            raise InvalidInputError(
                f"`truncate` would cut into an image: it is {truncate}, and `inputs` has {len(ids)} tokens"
            )
        ids = given["prompt_token_ids"] = ids[-truncate:]
    return Prompt(given, len(ids), [] if info.encoder and info.encoder.cross else ids)
