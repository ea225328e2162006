"""Recordings against libsndfile's reading of the plain file, and the URLs of images against the standard library's."""

import base64
import functools
import io
import urllib.parse
from types import SimpleNamespace

import numpy as np
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from jaxserve.errors import InvalidInputError
from jaxserve.frontends.tgi.prompts import split_links
from jaxserve.media import audio, images
from tests.conftest import examples
from tests.parsers.inputs import damaged, value_or
from tests.seq2seq.checkpoints import RATE, encoded, sound
from tests.seq2seq.test_audio import ape_tag, decoded

MARKS = [b"data", b"LIST", b"ID3", b"APETAGEX", b"TAG", b"Xing", b"OggS", b"\xff\xf3", b"\xff" * 4, bytes(4), b"\x7f"]


@functools.cache
def recording(kind):
    return encoded(sound(1, 0.25), kind=kind)


def plainly(data):
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


def chunk(name, content):
    return name + len(content).to_bytes(4, "little") + content + bytes(len(content) % 2)


def id3(size, padding, footer):
    head = bytes([4, 0, 0x10 * footer, 0, 0, size >> 7, size & 0x7F])
    return b"ID3" + head + b"\xff" * size + (b"3DI" + head) * footer + bytes(padding)


chunks = st.lists(
    st.builds(chunk, st.sampled_from([b"JUNK", b"note"]), st.binary(min_size=4, max_size=400)), max_size=2
)


@examples(40)
@given(chunks, chunks, st.none() | st.integers(0, 3000))
def test_a_wav_has_its_samples_whatever_chunks_and_stale_size_it_has(before, after, stale):
    plain = recording("WAV")
    form, samples = plain[12:36], plain[44:]
    if stale is None:
        rest = chunk(b"data", samples) + b"".join(after)
    else:  # its recorder was cut off
        rest = b"data" + (2 * stale).to_bytes(4, "little") + samples
    data = chunk(b"RIFF", b"WAVE" + form + b"".join(before) + rest)
    np.testing.assert_array_equal(decoded(data), plainly(plain))


@examples(40)
@given(
    st.lists(st.builds(id3, st.integers(0, 999), st.integers(0, 99), st.booleans()), max_size=2),
    st.just(b"") | st.builds(ape_tag, st.binary(max_size=99), header=st.booleans()),
    st.sampled_from([b"", b"TAG" + bytes(125)]),
)
def test_an_mp3_has_its_samples_whatever_tags_it_has(before, ape, last):
    plain = recording("MP3")
    np.testing.assert_allclose(decoded(b"".join([*before, plain, ape, last])), plainly(plain), atol=1e-6)


@examples(150)
@given(st.sampled_from(["WAV", "RF64", "FLAC", "MP3", "OGG"]), st.sampled_from([60, 60, None]), st.data())
def test_a_damaged_recording_is_sound_or_is_refused(kind, within, data):
    file = data.draw(damaged(recording(kind), data.draw(st.sampled_from([(), MARKS])), within))
    with value_or(InvalidInputError):
        assert all(np.isfinite(block).all() for block in audio.blocks(file, RATE))


@examples(40)
@given(st.binary(max_size=99), st.sampled_from([base64.encodebytes, base64.urlsafe_b64encode]), *[st.booleans()] * 2)
def test_a_data_url_gives_its_bytes(content, encode, padded, quoted):
    text = encode(content).decode().replace("\n", "\r\n").replace("=", "=" * padded)
    url = f"data:image/png;base64,{urllib.parse.quote(text, safe='') if quoted else text}"
    assert images.from_data_url("image", url) == content


@examples(40)
@given(damaged(b"data:image/png;base64,AA%2F%2b==", [b"%", b"=", b",", b"\n", b"\xff"]))
def test_any_data_url_is_an_image_or_is_refused(url):
    with value_or(InvalidInputError):
        assert images.read_image("image", url.decode(errors="surrogateescape")).mode == "RGB"


@examples(60)
@given(st.lists(st.sampled_from(["![](", ")", "(", "![]", "a", "\n"]), max_size=12).map("".join))
def test_tgis_image_links_are_found_as_a_plain_search_finds_them(inputs):
    encoder = SimpleNamespace(cross=False, settings={"image_token_id": 7})
    info, tokenizer = SimpleNamespace(encoder=encoder, max_num_images=9), SimpleNamespace(token_text="<{}>".format)
    text, urls, rest = "", [], inputs
    while (start := rest.find("![](")) >= 0 and (end := rest.find(")", start)) >= 0:
        text, urls, rest = f"{text}{rest[:start]}<7>", [*urls, rest[start + 4 : end]], rest[end + 1 :]
    assert split_links(info, tokenizer, inputs) == (text + rest, urls)
