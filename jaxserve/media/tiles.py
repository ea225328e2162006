"""Cuts an image into the square tiles that a vision tower takes, pixel for pixel as transformers' processors do."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from jaxserve.media.images import check_size

_LONGEST_EDGE = 4096  # that SmolVLM's processor allows, whatever it is asked for


@dataclass(frozen=True, kw_only=True)
class Processor:
    """What a checkpoint says of its images. These are the `settings` of its `EncoderInfo`."""

    image_token_id: int
    side: int  # of a tile
    resample: int
    rescale_factor: float  # these three are applied on the device
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    # SmolVLM scales the longest edge, and may then split.
    longest_edge: int | None = None
    split: bool = False
    # LLaVA may pad to a square, scales the shortest edge or else both, and keeps the centre.
    pad_color: tuple[int, ...] | None = None
    shortest_edge: int | None = None
    size: tuple[int, int] | None = None  # width and height

    @property
    def most_tiles(self) -> int:
        edge = self.longest_edge or 0
        across = math.ceil(min(edge + edge % 2, _LONGEST_EDGE) / self.side)
        return across**2 + 1 if self.split and across > 1 else 1


@dataclass(frozen=True, eq=False)
class Tiled:
    """An image as the tower takes it: `rows` of `columns` tiles, if it was split, and then the whole in one tile."""

    tiles: tuple[UInt8[np.ndarray, "side side 3"], ...]
    rows: int = 0
    columns: int = 0


def tile(field: str, image: Image.Image, processor: Processor) -> Tiled:
    if processor.longest_edge is None:
        return Tiled((np.asarray(_centre(field, image, processor)),))
    side, resample = processor.side, processor.resample
    image = image.resize(_scaled(image.size, processor.longest_edge), resample)
    rows = columns = 0
    if processor.split:
        image = image.resize(_in_whole_tiles(image.size, side), resample)
        if image.size != (side, side):
            rows, columns = image.height // side, image.width // side
    corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
    parts = [image.crop((left, top, left + side, top + side)) for left, top in corners]
    return Tiled(tuple(map(np.asarray, [*parts, image.resize((side, side), resample)])), rows, columns)


def _shorter(size: tuple[int, int], longer: int) -> int:
    """The shorter edge at that length of the longer. The order of the operations decides where it rounds down."""
    ratio = size[0] / size[1]
    return int(longer / ratio if size[0] >= size[1] else longer * ratio)


def _like(size: tuple[int, int], longer: int, shorter: int) -> tuple[int, int]:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)


def _scaled(size: tuple[int, int], longest: int) -> tuple[int, int]:
    shorter = _shorter(size, longest)
    size = _like(size, longest, max(shorter + shorter % 2, 1))
    return _like(size, _LONGEST_EDGE, max(_shorter(size, _LONGEST_EDGE), 1)) if max(size) > _LONGEST_EDGE else size


def _in_whole_tiles(size: tuple[int, int], side: int) -> tuple[int, int]:
    longer = math.ceil(max(size) / side) * side
    return _like(size, longer, max(math.ceil(_shorter(size, longer) / side), 1) * side)


def _centre(field: str, image: Image.Image, processor: Processor) -> Image.Image:
    if processor.pad_color is not None:
        edge = max(image.size)
        check_size(f"{field}, padded to a square,", edge, edge)
        square = Image.new("RGB", (edge, edge), tuple(processor.pad_color))
        square.paste(image, ((edge - image.width) // 2, (edge - image.height) // 2))
        image = square
    if shortest := processor.shortest_edge:
        width, height = _like(image.size, int(shortest * max(image.size) / min(image.size)), shortest)
        check_size(f"{field} is too narrow: with its shorter edge at the model's {shortest}, it", width, height)
    else:
        assert processor.size is not None
        width, height = processor.size
    left, top = (width - processor.side) // 2, (height - processor.side) // 2
    image = image.resize((width, height), processor.resample)
    return image.crop((left, top, left + processor.side, top + processor.side))
