"""Image files as people have them, and their tiles against transformers' processors."""

import base64
import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from jaxserve.errors import InvalidInputError
from jaxserve.media.images import MAX_IMAGE_BYTES, read_image
from jaxserve.media.tiles import tile
from jaxserve.models.kinds import open_model
from tests.conftest import examples
from tests.references.vision import their_image_processor
from tests.vision_checkpoints import MODELS, change_json, picture, write_tiny_vision

PICTURE = picture(0, 24, 16)
PIXELS = np.asarray(PICTURE)
GREY = PIXELS[..., 0]


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def read(source):
    image = read_image("image 1", source)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def rgb(grey):
    return np.dstack([grey] * 3)


def claiming(width, height):
    """A PNG whose header gives that size."""
    data = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_every_form_gives_the_same_pixels():
    png, others = saved(PICTURE), {"save_all": True, "append_images": [picture(1, 24, 16)]}
    text = base64.b64encode(png).decode()
    sources = [PICTURE, Image.open(io.BytesIO(png)), PIXELS, np.moveaxis(PIXELS, 2, 0), PICTURE.convert("RGBA")]
    sources += [png, bytearray(png), png + b"trailing", saved(PICTURE, "WEBP", lossless=True)]
    sources += [saved(PICTURE, **others), saved(PICTURE, "WEBP", lossless=True, **others)]
    texts = [text, quote(text, safe=""), text.rstrip("="), base64.urlsafe_b64encode(png).decode()]
    texts.append(base64.encodebytes(png).decode().replace("\n", "\r\n"))
    sources += [f"data:image/png;base64,{each}" for each in texts]
    sources += [f"data:image/jpeg;base64,{text}", f"DATA:;charset=utf-8;BASE64,{text}"]
    for source in sources:
        np.testing.assert_array_equal(read(source), PIXELS)


def test_grey_palettes_and_16_bits_keep_their_shades():
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    for source in (GREY, GREY[..., None], saved(Image.fromarray(GREY)), saved(deep), deep):
        np.testing.assert_array_equal(read(source), rgb(GREY))
    np.testing.assert_array_equal(read(saved(Image.fromarray(GREY > 99))), rgb((GREY > 99) * 255))
    few = PICTURE.quantize(16)
    np.testing.assert_array_equal(read(saved(few)), np.reshape(few.getpalette(), (-1, 3))[np.asarray(few)])


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "MPO")])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_has_its_colours(mode, kind, progressive):
    others = {"save_all": True, "append_images": [picture(1)]} if kind == "MPO" else {}
    data = saved(PICTURE.convert(mode), kind, quality=100, subsampling=0, progressive=progressive, **others)
    assert np.abs(read(data) - PIXELS).max() <= 4


def test_a_video_after_a_jpeg_is_not_taken_for_scans(monkeypatch):
    """A phone's motion photo."""
    monkeypatch.setattr("jaxserve.media.images._MAX_SCANNED_PIXELS", 4 * 24 * 16)
    still = saved(PICTURE, "JPEG")
    np.testing.assert_array_equal(read(still + np.random.RandomState(0).bytes(1 << 20)), read(still))
    with pytest.raises(InvalidInputError, match="too many scans"):
        read(saved(PICTURE, "JPEG", progressive=True))


def test_what_is_transparent_is_white():
    alpha = PIXELS[..., 1:2]
    for colour, kind in ((PIXELS, "PNG"), (PIXELS, "WEBP"), (GREY[..., None], "PNG")):
        data = saved(Image.fromarray(np.dstack([colour, alpha])), kind, lossless=True)
        assert np.abs(read(data) - (255 - (255 - colour) * (alpha / 255))).max() <= 1
    shades = np.array([[0, 100]], np.uint8)
    keyed = [saved(Image.fromarray(shades).convert(mode), transparency=0) for mode in "LP"]
    keyed += [saved(Image.fromarray(rgb(shades)), transparency=(0, 0, 0))]
    keyed += [saved(Image.fromarray(shades.astype(np.uint16) * 257), transparency=0)]
    for data in keyed:
        np.testing.assert_array_equal(read(data), rgb([[255, 100]]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_it_upright(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(PICTURE, kind, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert upright.size == ((16, 24) if 5 <= orientation <= 8 else (24, 16))
        for source in (data, Image.open(io.BytesIO(data)), upright):
            np.testing.assert_array_equal(read(source), upright)
    assert read(saved(PICTURE, kind, exif=b"Exif\0\0damaged")).shape == PIXELS.shape


def test_threads_may_share_an_image_that_is_not_loaded():
    large = picture(0, 600, 600)
    shared = Image.open(io.BytesIO(saved(large, compress_level=1)))
    with ThreadPoolExecutor(4) as pool:
        for pixels in pool.map(read, [shared] * 4):
            np.testing.assert_array_equal(pixels, large)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((saved(PICTURE, kind), f"PNG, JPEG or WebP file, got {kind}") for kind in ("GIF", "BMP", "TIFF")),
        (b"\0\0\0\x18ftypheic", "got HEIC"),
        (b'<?xml version="1.0"?>\n<svg>', "got SVG"),
        (b"", "got 0 bytes"),
        *((saved(picture(0), kind)[:-200], "cut off") for kind in ("PNG", "JPEG", "WEBP")),
        (b"\x89PNG", "cut off"),
        (claiming(9000, 9000), "9000 x 9000 pixels"),
        (claiming(2**31 - 1, 1), "65536 on a side"),
        (saved(Image.new("L", (1024, 1024)), "JPEG") + b"\xff\xda\0\x08" * 5000, "too many scans"),
        (np.broadcast_to(np.uint8(0), (9000, 9000, 3)), "9000 x 9000 pixels"),
        (np.zeros((0, 4, 3), np.uint8), "4 x 0 pixels"),
        (PIXELS / 255, "must be uint8"),
        (np.zeros((5, 5, 5), np.uint8), r"got uint8 \[5, 5, 5\]"),
        (Image.new("F", (2, 2)), "the mode of"),
        (7, "a PIL image, an array or the bytes"),
        ("picture.png", "paths are not opened"),
        ("data:image/png,abcd", "of the form"),
        ("data:image/png;base64,a*cd", "not valid base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(source, message):
    with pytest.raises(InvalidInputError, match=message) as caught:
        read(source)
    assert "image 1" in str(caught.value)


def test_a_large_file_is_refused_unread():
    with pytest.raises(InvalidInputError, match="larger than 32 MiB"):
        read(saved(PICTURE) + bytes(MAX_IMAGE_BYTES))


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    st.sampled_from(["PNG", "JPEG", "WEBP"]), st.lists(st.tuples(st.integers(0, 160), st.integers(0, 255)), max_size=3)
)
@examples(60)
def test_a_damaged_file_gives_an_image_or_a_refusal(kind, changes):
    data = bytearray(saved(PICTURE, kind))
    for place, value in changes:
        data[place] = value
    try:
        assert read_image("image 1", data).mode == "RGB"
    except InvalidInputError as error:
        assert changes and "image 1" in str(error)


def both_processors(folder):
    return open_model(folder, load_format="dummy").processor, their_image_processor(folder)


def assert_same_tiles(ours, theirs, image):
    tiled, raw = tile("image 1", image, ours), {"do_rescale": False, "do_normalize": False}
    output = theirs([image], **raw | ({"return_row_col_info": True} if ours.longest_edge else {}))
    pixels = np.reshape(output["pixel_values"], (-1, 3, ours.side, ours.side))
    np.testing.assert_array_equal(np.stack(tiled.tiles), np.moveaxis(pixels, 1, 3))
    assert ([[tiled.rows]], [[tiled.columns]]) == (output.get("rows", [[0]]), output.get("cols", [[0]]))
    assert len(tiled.tiles) <= ours.most_tiles


@pytest.fixture(scope="module")
def processors(tmp_path_factory):
    folders = [write_tiny_vision(tmp_path_factory.mktemp(name), name) for name in MODELS]
    pairs = list(map(both_processors, folders))
    for folder, size in ((0, {"longest_edge": 141}), (0, {"longest_edge": 120}), (0, {"longest_edge": 40}), (1, 25)):
        change_json(folders[folder] / "preprocessor_config.json", size=size)
        pairs.append(both_processors(folders[folder]))
    return pairs


@given(st.integers(1, 200), st.integers(1, 200))
@example(200, 1)
@example(140, 141)
@settings(max_examples=15)
def test_tiles_equal_transformers(processors, width, height):
    for ours, theirs in processors:
        assert_same_tiles(ours, theirs, picture(0, width, height))


@pytest.mark.slow
def test_an_edge_stops_at_4096_as_in_transformers(tmp_path):
    change_json(write_tiny_vision(tmp_path) / "preprocessor_config.json", size={"longest_edge": 5000})
    assert_same_tiles(*both_processors(tmp_path), picture(0, 300, 7))


@pytest.mark.parametrize(("index", "message"), [(1, "too narrow"), (4, "padded to a square")])
def test_a_sliver_is_not_blown_up(processors, index, message):
    with pytest.raises(InvalidInputError, match=message):
        tile("image 1", Image.new("RGB", (60000, 1)), processors[index][0])
