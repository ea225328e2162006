"""Images as the back end's tensors have them: as URLs, as decoded pixels, or as a processor's normalised values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from jaxserve import checks
from jaxserve.config import EncoderInfo, EngineInfo
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.serving import Serving
from jaxserve.frontends.triton.calls import Call, Row
from jaxserve.media import images
from jaxserve.media.tiles import Tiled

type Tile = UInt8[np.ndarray, "side side 3"]

_INPUTS = ("image_input", "image_bytes_input", "image_url_input")
_MAX_TILE_BYTES = 256 << 20  # of a call with several rows
_ROUNDING = 1.0  # of 255: how far past black or white a value in 16 bits may lie


def check_batch(call: Call, info: EngineInfo) -> None:
    """The smallest image is scaled up to whole tiles, so a call's size says nothing of the memory that it takes."""
    counts = [sum(len(row.get(name, ())) for name in _INPUTS[1:]) for row in call.rows]
    images.check_count(info, max(counts))
    if len(counts) > 1 and any(counts):
        encoder = encoder_of(info)
        most = max(_MAX_TILE_BYTES // (encoder.settings["max_items_per_image"] * math.prod(encoder.shape)), 1)
        if sum(counts) > most:
            raise InvalidInputError(f"a batch may have {most} images, got {sum(counts)}: send fewer batch rows")


async def fetch_images(serving: Serving, call: Call) -> None:
    """Puts files in place of the rows' URLs."""
    name, listed = call.spelt("image_url_input"), (url for row in call.rows for url in row["image_url_input"])
    urls = {f"{name}[{number}]": url for number, url in enumerate(listed)}
    files = iter(await serving.fetcher.fetch(urls, len(urls)))
    for row in call.rows:
        row["image_url_input"] = [next(files) for _ in row["image_url_input"]]


def read_images(row: Row, info: EngineInfo) -> list[Any]:
    """As the library's `multi_modal_data` takes them."""
    if len(given := [name for name in _INPUTS if name in row]) > 1:
        raise InvalidInputError(f"{given[0]} and {given[1]} cannot both be given: their order would be unknown")
    if "image_sizes_input" in row and given != ["image_bytes_input"]:
        raise InvalidInputError("image_sizes_input needs image_bytes_input")
    if not given:
        return []
    images.check_count(info, len(values := row[given[0]]))
    if given == ["image_url_input"]:
        return values
    if given == ["image_bytes_input"]:
        return _cropped(values, row.get("image_sizes_input"))
    if encoder_of(info).settings["longest_edge"] is not None:
        raise InvalidInputError(
            f"image_input does not say how its tiles lie, which {info.model} needs: send image_bytes_input or "
            "image_url_input"
        )
    return [Tiled((tile,)) for tile in to_tiles(values, info)]


def encoder_of(info: EngineInfo) -> EncoderInfo:
    images.check_count(info, 1)
    assert info.encoder is not None
    return info.encoder


def to_tiles(values: Float[np.ndarray, "tiles 3 side side"], info: EngineInfo) -> list[Tile]:
    """Undoes the processor's last step, which the encoder does again. 16 bits are enough to give each pixel back."""
    encoder = encoder_of(info)
    if values.shape[1:] != (shape := (3, *encoder.shape[:2])):
        checks.refuse("each image of image_input", f"of the shape {list(shape)}", list(values.shape[1:]))
    factor, mean, deviation = _normalisation(encoder)
    with np.errstate(over="ignore", invalid="ignore"):
        levels = (np.moveaxis(values, 1, 3).astype(np.float32) * deviation + mean) / factor
    if not (levels.min() >= -_ROUNDING and levels.max() <= 255 + _ROUNDING):
        raise InvalidInputError(
            "image_input has values that the model's image processor cannot give. For plain pixels, send "
            "image_bytes_input"
        )
    return list(np.ascontiguousarray(levels.round().clip(0, 255), np.uint8))


def from_tiles(tiles: Sequence[Tile], info: EngineInfo) -> Float[np.ndarray, "tiles 3 side side"]:
    factor, mean, deviation = _normalisation(encoder := encoder_of(info))
    return np.moveaxis((np.array(tiles, np.float32).reshape(-1, *encoder.shape) * factor - mean) / deviation, 3, 1)


def _normalisation(encoder: EncoderInfo) -> list[np.ndarray]:
    return [np.array(encoder.settings[key], np.float32) for key in ("rescale_factor", "image_mean", "image_std")]


def _cropped(padded: np.ndarray, sizes: np.ndarray | None) -> list[np.ndarray]:
    """Images of several sizes are padded to one tensor, and `sizes` has each one's height and width."""
    if padded.dtype != np.uint8:
        checks.refuse("the datatype of image_bytes_input", "UINT8", padded.dtype.name.upper())
    if sizes is None:
        return list(padded)
    if sizes.shape != (len(padded), 2) or sizes.min() < 1 or (sizes > padded.shape[1:3]).any():
        wanted = f"a height and a width, of at most {list(padded.shape[1:3])}, for each of {len(padded)} images"
        checks.refuse("image_sizes_input", wanted, sizes[:8].tolist())
    return [image[:height, :width] for image, (height, width) in zip(padded, sizes.tolist(), strict=True)]
