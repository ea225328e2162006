"""Gives each image its tokens in a prompt, and finds the tokens whose embeddings an image or a table replaces."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float32

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.errors import InvalidInputError
from jaxserve.media import images
from jaxserve.media.tiles import Processor, Tiled, tile
from jaxserve.request import Media
from jaxserve.text.tokenizer import Tokenizer

_FENCE = "<fake_token_around_image>"


def read_images(info: EngineInfo, data: Any) -> list[Tiled]:
    """From a prompt's `multi_modal_data`. Only one image is whole in memory at a time."""
    if data is None:
        return []
    if not isinstance(data, Mapping):
        checks.refuse("multi_modal_data", 'a mapping such as {"image": image}', data)
    for key in data:
        if key != "image":
            raise InvalidInputError(f"multi_modal_data has {str(key)[:64]!r}, which {info.model} does not take")
    given = data.get("image")
    several = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4
    sources: Any = given if several else [] if given is None else [given]
    images.check_count(info, len(sources))
    return [
        source if isinstance(source, Tiled) else _read(f"image {number}", source, info)
        for number, source in enumerate(sources, 1)
    ]


def _read(field: str, source: Any, info: EngineInfo) -> Tiled:
    assert info.encoder is not None
    processor = Processor(**{field.name: info.encoder.settings[field.name] for field in dataclasses.fields(Processor)})
    return tile(field, images.read_image(field, source), processor)


def expand(info: EngineInfo, tokenizer: Tokenizer | None, tokens: list[int], found: Sequence[Tiled]) -> list[int]:
    """The prompt with a placeholder for each token of each tile. It has that already, or one for each image."""
    if info.encoder is None or info.encoder.cross:
        return tokens
    mark, length = info.encoder.settings["image_token_id"], info.encoder.length
    count, full = tokens.count(mark), length * sum(len(image.tiles) for image in found)
    if count == full:
        return tokens
    if count != len(found):
        text = "" if tokenizer is None else tokenizer.token_text(mark) + ", "
        raise InvalidInputError(
            f"the prompt has {count} image placeholders ({text}id {mark}) and {len(found)} images: give one "
            "placeholder for each image"
        )
    spans = (_span(info, tokenizer, image) for image in found)
    return list(itertools.chain.from_iterable(next(spans) if token == mark else (token,) for token in tokens))


def _span(info: EngineInfo, tokenizer: Tokenizer | None, image: Tiled) -> list[int]:
    """SmolVLM labels each tile. In some of its vocabularies a label is several tokens."""
    assert info.encoder is not None
    marks = [info.encoder.settings["image_token_id"]] * info.encoder.length
    if info.encoder.settings["longest_edge"] is None:
        return marks
    if tokenizer is None:
        raise InvalidInputError(
            "the labels of an image's tiles need a tokenizer, but skip_tokenizer_init is set; give the ids that "
            "transformers' processor makes"
        )
    labels = [
        "\n" * (row > 0 and column == 0) + f"{_FENCE}<row_{row + 1}_col_{column + 1}>"
        for row in range(image.rows)
        for column in range(image.columns)
    ]
    labels.append("\n\n" * bool(labels) + f"{_FENCE}<global-img>")
    ids = [token for label in labels for token in tokenizer.encode(label, add_special_tokens=False) + marks]
    return ids + tokenizer.encode(_FENCE, add_special_tokens=False)


def read_table(info: EngineInfo, field: str, given: Any) -> Float32[np.ndarray, "rows hidden"]:
    if not (most := info.max_prompt_embedding_table_size):
        raise InvalidInputError(f"{field} needs an engine with max_prompt_embedding_table_size above 0")
    wanted = f"an array of floats, [rows, {info.hidden_size}]"
    try:
        table = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"{field} must be {wanted}, that NumPy can read ({error})") from error
    if "float" not in table.dtype.name or table.shape[1:] != (info.hidden_size,) or not len(table):
        raise InvalidInputError(f"{field} must be {wanted}, got {table.dtype} {list(table.shape)}")
    if len(table) > most:
        raise InvalidInputError(f"{field} has {len(table)} rows, but max_prompt_embedding_table_size is {most}")
    with np.errstate(over="ignore"):
        table = table.astype(np.float32)
    if not np.abs(table).max() <= (65504 if info.dtype == "float16" else 1e38):
        raise InvalidInputError(f"{field} has values that are not finite in {info.dtype}")
    return table


def place(
    info: EngineInfo, tokens: list[int], found: Sequence[Tiled], table: Float32[np.ndarray, "rows hidden"] | None
) -> tuple[list[int], tuple[Media, ...]]:
    """The media of an expanded prompt, and its ids with a valid one in place of each that selects a row."""
    ids, vocab_size = np.array(tokens), info.vocab_size
    # A run of rows is one item, whichever rows they are.
    runs = np.flatnonzero(np.diff(ids >= vocab_size, prepend=False, append=False)).reshape(-1, 2).tolist()
    if table is not None and not runs:
        raise InvalidInputError(
            f"no token selects a row of prompt_embedding_table: in prompt_token_ids, {vocab_size} + i selects row i"
        )
    tiles = [tile for image in found for tile in image.tiles]
    length = info.encoder.length if info.encoder else 0
    _check_room(info, [length] * len(tiles) + [end - start for start, end in runs])
    media = []
    if info.encoder and tiles:
        places = np.flatnonzero(ids == info.encoder.settings["image_token_id"]).reshape(-1, length)
        if (places[:, -1] - places[:, 0] >= length).any():
            raise InvalidInputError(f"the placeholders of an expanded prompt must come in unbroken runs of {length}")
        starts = places[:, 0].tolist()
        media += [Media.of(tile, length=length, start=start) for tile, start in zip(tiles, starts, strict=True)]
    if table is not None:
        media += [Media.of(table[ids[a:b] - vocab_size], length=b - a, start=a, encoded=True) for a, b in runs]
        # Penalties count the stand-in, so it is one that no output needs: vocabularies end in rare or reserved tokens.
        ids[ids >= vocab_size] = next(token for token in reversed(range(vocab_size)) if token not in info.eos_token_ids)
    return ids.tolist(), tuple(sorted(media, key=lambda item: item.start or 0))


def _check_room(info: EngineInfo, lengths: list[int]) -> None:
    if (pages := sum(-(-length // info.block_size) for length in lengths)) > info.encoder_pages:
        raise InvalidInputError(
            f"the prompt's images and runs of embeddings need {pages} pages of {info.block_size} tokens, but this "
            f"engine has {info.encoder_pages} for them: raise max_num_images or max_prompt_embedding_table_size"
        )
