"""Reads an image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""

import base64
import contextlib
import io
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.errors import InvalidInputError
from jaxserve.text.tokenizer import Tokenizer

MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 1 << 26
MAX_IMAGE_SIDE = 1 << 16  # resizing takes 50 bytes for each pixel of a side
_MAX_SCANNED_PIXELS = 64 * MAX_IMAGE_PIXELS  # each scan of a progressive JPEG, however short, visits the whole image
_SCAN = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e]")  # with its length, or a phone's appended video would count too

# By a file's first bytes. `Image.open` would also try formats that are not ours, and warn of sizes that we refuse.
_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
}
_OTHER_FORMATS = {
    rb"GIF8": "GIF",
    rb"BM": "BMP",
    rb"II[*+]\0|MM\0[*+]": "TIFF",
    rb"....ftypavi": "AVIF",
    rb"....ftyp(he|mif1|msf1)": "HEIC",
    rb"\xff\x0a|\0\0\0\x0cJXL": "JPEG XL",
    rb"\0\0\0\x0cjP|\xff\x4f\xff\x51": "JPEG 2000",
    rb"%PDF": "PDF",
    rb".*<svg": "SVG",
    rb".*<(html|HTML|!DOCTYPE html|!doctype html)": "HTML",
}
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Replaced in bulk, since `unquote` takes a step of Python for each %.
_ESCAPES = {form % code: bytes([code]) for code in b"+/= \t\r\n" for form in (b"%%%02X", b"%%%02x")}
_callers_images = threading.Lock()  # one that is not loaded yet may be in several requests, and has one open file


def check_count(info: EngineInfo, count: int) -> None:
    if count and (info.encoder is None or info.encoder.cross):
        raise InvalidInputError(f"{info.model} takes no images: that needs a SmolVLM or a LLaVA")
    if count > info.max_num_images:
        raise InvalidInputError(f"the prompt has {count} images, but max_num_images is {info.max_num_images}")


def placeholder(info: EngineInfo, tokenizer: Tokenizer) -> str:
    """The text that stands for one image in a prompt."""
    check_count(info, 1)
    assert info.encoder is not None
    return tokenizer.token_text(info.encoder.settings["image_token_id"])


def from_data_url(field: str, url: str) -> bytes:
    """Its MIME type is not read, since a file's first bytes are more often right."""
    _check_bytes(field, len(url) // 2)  # base64 with line breaks and escapes is shorter than that
    head, comma, data = url.partition(",")
    if not (comma and re.fullmatch(r"data:.*;base64", head, re.IGNORECASE)):
        checks.refuse(field, "a URL of the form data:image/png;base64,...", url)
    try:
        plain = data.encode()
        for escape, character in _ESCAPES.items() if "%" in data else ():
            plain = plain.replace(escape, character)
        plain = plain.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
        return base64.b64decode(plain + b"=" * (-len(plain) % 4), validate=True)
    except ValueError as error:
        raise InvalidInputError(f"{field} is not valid base64 ({error})") from error


def read_image(field: str, source: Any) -> Image.Image:
    """From a file's bytes, a data URL, a PIL image or an array. Of an animation, the first frame."""
    if isinstance(source, str):
        if source[:5].lower() != "data:":
            checks.refuse(field, "an image or a data: URL (other URLs and paths are not opened here)", source)
        source = from_data_url(field, source)
    with _decoding(field):
        if isinstance(source, bytes | bytearray | memoryview):
            return _as_shown(field, _opened(field, source))
        if isinstance(source, Image.Image):
            check_size(field, *source.size)
            with _callers_images:
                return _as_shown(field, source)
        return _as_shown(field, _from_array(field, source))


def check_size(field: str, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise InvalidInputError(
            f"{field} has {width} x {height} pixels, but an image may have 1 to {MAX_IMAGE_PIXELS}, and "
            f"{MAX_IMAGE_SIDE} on a side"
        )


def _check_bytes(field: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InvalidInputError(f"{field} is larger than {MAX_IMAGE_BYTES >> 20} MiB, the most for an image")


@contextlib.contextmanager
def _decoding(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError:
        raise
    except Exception as error:  # Pillow's readers raise whatever a bad file leads them to
        raise InvalidInputError(f"{field} is cut off or damaged ({error})") from error


def _opened(field: str, source: bytes | bytearray | memoryview) -> Image.Image:
    """Has read only the header."""
    _check_bytes(field, memoryview(source).nbytes)
    data = bytes(source)
    for start, reader in _READERS.items():
        if re.match(start, data, re.DOTALL):
            image = reader(io.BytesIO(data))
            check_size(field, *image.size)
            if image.format == "JPEG" and _has_scans(data, _MAX_SCANNED_PIXELS // (image.width * image.height) + 1):
                raise InvalidInputError(f"{field} has too many scans for a JPEG of its size. Save it again.")
            return image
    found = next((name for start, name in _OTHER_FORMATS.items() if re.match(start, data[:512], re.DOTALL)), None)
    raise InvalidInputError(
        f"{field} must be a PNG, JPEG or WebP file, got {found or f'{len(data)} bytes that start with {data[:8]!r}'}"
    )


def _has_scans(data: bytes, count: int) -> bool:
    return any(itertools.islice(_SCAN.finditer(data), count - 1, None))


def _from_array(field: str, source: Any) -> Image.Image:
    if not hasattr(source, "__array__"):
        checks.refuse(field, "a PIL image, an array or the bytes of a file", source)
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InvalidInputError(
            f"{field} must be uint8, [height, width] with or without 1, 3 or 4 channels, got {array.dtype} "
            f"{list(array.shape)}"
        )
    check_size(field, array.shape[1], array.shape[0])
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _as_shown(field: str, image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F", "LAB"):
        checks.refuse(f"the mode of {field}", "one with a known white, such as RGB, L or I;16", image.mode)
    image.load()
    turn = None
    with contextlib.suppress(Exception):  # a viewer shows a picture whose EXIF is damaged as it is stored
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith("I;16"):  # `convert` would clip all but the darkest to white
        grey = np.asarray(image)
        image = Image.fromarray(np.where(grey == image.info.get("transparency", -1), 255, grey >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if turn is None else image.transpose(turn)
