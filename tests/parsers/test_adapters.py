"""An adapter's files: its tensors against the safetensors library's writer, and any damage to them or its settings."""

import functools
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save_file

from jaxserve import CheckpointError
from jaxserve.adapters import read_adapter, tensorrt
from jaxserve.adapters.settings import Settings
from jaxserve.adapters.tensors import FLOATS, TensorFile
from tests.adapters.converted import to_tensorrt
from tests.adapters.test_reading import BASE, CONFIG, WEIGHTS
from tests.conftest import examples
from tests.parsers.inputs import damaged, edited, value_or, values
from tests.references.adapters import SAVED

PLAIN = SAVED / "plain"
SETTINGS, STORED = json.loads((PLAIN / CONFIG).read_bytes()), (PLAIN / WEIGHTS).read_bytes()
START = 8 + int.from_bytes(STORED[:8], "little")
HEADER = json.loads(STORED[8:START])
TOWER = "base_model.model.vision_tower.{}.lora_{}.weight".format
patterns = st.lists(st.sampled_from([*"()[]{}*+?|.\\^$9,", "(?a)", "(?u)", "q_proj", "(?P<a>", "\\w"])).map("".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapter")


def write(folder, settings=SETTINGS, header=HEADER):
    text = json.dumps(header).encode()
    (folder / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text + STORED[START:])
    (folder / CONFIG).write_text(json.dumps(settings))
    return folder


def assert_fits_or_is_refused(folder):
    with value_or(CheckpointError, most_bytes=300 << 20):  # a read may reserve its limit
        for (_, target), (a, b, scale) in read_adapter(folder, BASE).factors.items():
            assert (a.shape[1], len(b)) == BASE.sizes[target] and np.isfinite(scale)


@examples(20)
@given(
    st.dictionaries(
        st.text(max_size=5),
        st.tuples(arrays.arrays(np.int8, arrays.array_shapes(min_dims=0)), st.sampled_from(list(FLOATS.values()))),
        max_size=3,
    )
)
def test_tensors_are_read_as_the_library_wrote_them(folder, drawn):
    written = {name: array.astype(dtype) for name, (array, dtype) in drawn.items()}
    save_file(written, folder / "any", metadata={"format": "pt"})
    with (folder / "any").open("rb") as file:
        tensors = TensorFile(file)
        assert tensors.entries.keys() == written.keys()
        for name, array in written.items():
            np.testing.assert_array_equal(tensors.read(name), array, strict=True)


@examples(80)
@given(edited(SETTINGS, Settings.__struct_fields__, values | patterns | st.dictionaries(patterns, values, max_size=1)))
def test_any_settings_fit_or_are_refused(folder, settings):
    assert_fits_or_is_refused(write(folder, settings))


@examples(60)
@given(st.data())
def test_any_header_fits_or_is_refused(folder, data):
    first = next(entry for name, entry in HEADER.items() if "lora_B" in name)
    write(
        folder,
        header=data.draw(
            edited(HEADER | {TOWER(0, side): first for side in "AB"} if data.draw(st.booleans()) else HEADER)
        ),
    )
    if data.draw(st.booleans()):
        (folder / WEIGHTS).write_bytes(data.draw(damaged(STORED, within=START)))
    assert_fits_or_is_refused(folder)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return tmp_path_factory.mktemp("tensorrt")


@functools.cache
def npy_files():
    buffers = io.BytesIO(), io.BytesIO()
    for buffer, array in zip(buffers, to_tensorrt(PLAIN), strict=True):
        np.save(buffer, array)
    return dict(zip((tensorrt.WEIGHTS, tensorrt.CONFIG), map(io.BytesIO.getvalue, buffers), strict=True))


@examples(80)
@given(st.sampled_from([tensorrt.WEIGHTS, tensorrt.CONFIG]), st.data())
def test_any_npy_file_fits_or_is_refused(converted, name, data):
    words = [b"9" * 9, b"9" * 30, b"-", b"(", b"'", b"O", b"V", b"U", b">", b"[", b"True", b"\xff\xff"]
    for file, content in npy_files().items():
        (converted / file).write_bytes(data.draw(damaged(content, words, 180)) if file == name else content)
    assert_fits_or_is_refused(converted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 10**400}, r"\$\.r"),
        ({"rank_pattern": {"q_proj": 10**400}}, r"\$\.rank_pattern"),
        ({"\ud800": 1}, "surrogate"),
        ({"target_modules": "(?a)(?u).*"}, "target_modules has a bad regular expression"),
        ({"target_modules": "((a{99}){99}){99}"}, "more than 1024 repeats"),
        ({"target_modules": "(?R)"}, "calls itself"),
        ({"target_modules": r"(.|.|..)*\d{5}"}, "target_modules .* takes too long"),
        ({"alpha_pattern": {r"(.|.|..)*\d{5}": 1}}, "alpha_pattern .* takes too long"),
    ],
)
def test_extreme_settings_are_refused(folder, monkeypatch, changes, message):
    monkeypatch.setattr("jaxserve.adapters.settings._MATCH_SECONDS", 0.02)
    with pytest.raises(CheckpointError, match=message):
        read_adapter(write(folder, SETTINGS | changes), BASE)


@pytest.mark.parametrize(
    "shapes", [[[1] * 65], [[2**62] * 10**5], [[1]] * 9], ids=["more axes than NumPy's", "a long shape", "overlaps"]
)
def test_an_extreme_header_is_refused(folder, shapes):
    entries = [{"dtype": "F32", "shape": shape, "data_offsets": [0, 4]} for shape in shapes]
    header = json.dumps({TOWER(n, side): entry for n, entry in enumerate(entries) for side in "AB"}).encode()
    (write(folder) / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(CheckpointError, match="cut off or damaged"):
        read_adapter(folder, BASE)


@pytest.mark.parametrize("header", ["{", "{[]: 1}", str({"descr": "<f4", "fortran_order": False, "shape": (10**30,)})])
def test_a_bad_npy_header_is_refused(converted, header):
    (converted / tensorrt.WEIGHTS).write_bytes(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode())
    with pytest.raises(CheckpointError, match="cut off or damaged"):
        read_adapter(converted, BASE)
