"""From a batch row's text, ids, images and table to a prompt of the library's."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.engine import intake
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.triton import pixels
from jaxserve.frontends.triton.calls import Row
from jaxserve.frontends.triton.models import Model
from jaxserve.media import images
from jaxserve.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Prompt:
    given: dict[str, Any]  # for the engine's client
    ids: list[int]  # that the output continues; an encoder's prompt is not among them
    shown: list[int]  # the same, less what stands for images, which has no text
    length: int  # as `num_input_tokens` counts it


def read_prompt(model: Model, row: Row, info: EngineInfo, tokenizer: Tokenizer | None) -> Prompt:
    if info.encoder and info.encoder.kind == "whisper":
        raise InvalidInputError(f"{info.model} transcribes speech: send that to whisper_bls")
    found, table = pixels.read_images(row, info), _table(row)
    if "text_input" in row:
        ids = encode(model, row, info, intake.require(tokenizer, "text_input"), len(found), info.max_model_len)
        if table is not None:  # no text can select a row, so all go first, as in prompt tuning
            ids = [*range(info.vocab_size, info.vocab_size + len(table)), *ids]
    else:
        ids = _ids(row, "input_ids", "input_lengths", info, 0 if table is None else len(table))
    if (decoder := decoder_ids(row, info, tokenizer)) is not None:
        if table is not None:
            raise InvalidInputError(f"prompt_embedding_table cannot be used with {info.model}, an encoder-decoder")
        sides = {"encoder_prompt": ids, "decoder_prompt": decoder}
        return Prompt(given=sides, ids=decoder, shown=decoder, length=len(ids))
    given: dict[str, Any] = {"prompt_token_ids": ids} | ({} if table is None else {"prompt_embedding_table": table})
    if not (found and info.encoder):
        return Prompt(given=given, ids=ids, shown=ids, length=len(ids))
    given = intake.expanded(info, tokenizer, given | {"multi_modal_data": {"image": found}})
    whole, shown = given["prompt_token_ids"], [one for one in ids if one != info.encoder.settings["image_token_id"]]
    return Prompt(given=given, ids=whole, shown=shown, length=len(whole))


def encode(model: Model, row: Row, info: EngineInfo, tokenizer: Tokenizer, count: int, limit: int | None) -> list[int]:
    """`text_input`, with a placeholder for each of `count` images. A text that has none is a question about them."""
    text = checks.text("text_input", row["text_input"], checks.INT32_MAX)
    if count and (mark := images.placeholder(info, tokenizer)) not in text:
        if tokenizer.chat_template:
            content = [*[{"type": "image"}] * count, {"type": "text", "text": text}]
            turn = tokenizer.render_chat([{"role": "user", "content": content}], add_generation_prompt=True)
            return tokenizer.encode_rendered(turn, max_model_len=limit)
        text = mark * count + text
    return tokenizer.encode(text, add_special_tokens=model.habits.add_special_tokens, max_model_len=limit)


def decoder_ids(row: Row, info: EngineInfo, tokenizer: Tokenizer | None) -> list[int] | None:
    """From the start token on. None for a model that has only a decoder."""
    if not (info.encoder and info.encoder.cross):
        for name in ("decoder_text_input", "decoder_input_ids", "decoder_input_lengths"):
            if name in row:
                raise InvalidInputError(f"{name} needs an encoder-decoder model, and {info.model} is not one")
        return None
    if "decoder_input_ids" in row:
        ids = _ids(row, "decoder_input_ids", "decoder_input_lengths", info, 0)
    elif text := row.get("decoder_text_input"):
        tokenizer = intake.require(tokenizer, "decoder_text_input")
        ids = tokenizer.encode(text, add_special_tokens=False, max_model_len=info.max_model_len)
    else:
        ids = []
    start = info.encoder.settings["start"]
    return ids if ids[:1] == [start] else [start, *ids]


def _ids(row: Row, name: str, length_name: str, info: EngineInfo, table_rows: int) -> list[int]:
    ids = row[name]
    ids = ids[: checks.integer(length_name, row.get(length_name, len(ids)), 1, len(ids))]
    encoded = name == "input_ids" and info.encoder is not None and info.encoder.cross
    checks.integer(f"the length of {name}", len(ids), 1, info.max_model_len - (not encoded))
    checks.token_ids(f"each of {name}", listed := ids.tolist(), info.vocab_size + table_rows)
    return listed


def _table(row: Row) -> np.ndarray | None:
    """Extra ids tell tables apart in TensorRT-LLM's prefix cache. Here their content does, so those change nothing."""
    if (table := row.get("prompt_embedding_table")) is None:
        if row.get("prompt_vocab_size"):
            raise InvalidInputError("prompt_vocab_size needs a prompt_embedding_table")
        return None
    table = table[: checks.integer("prompt_vocab_size", row.get("prompt_vocab_size", len(table)), 1, len(table))]
    return table if table.dtype.kind == "f" else table.astype(np.float32)
