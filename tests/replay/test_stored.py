"""The files in `stored` stand for users' own, so none is ever written again. Each name starts with its version."""

import json
import zlib
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

from jaxserve.cli import app
from jaxserve.replay import container, schema

FOLDER = Path(__file__).with_name("stored")
STORED = sorted(FOLDER.iterdir())


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_each_opens_whole_and_replays(path, tmp_path):
    """Only a change of policy may make the status 3."""
    stored = msgspec.msgpack.decode(zlib.decompress(path.read_bytes()[60:]))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(container.read(path))) == stored
    assert CliRunner().invoke(app, ["replay", str(path), f"--perfetto={tmp_path}/trace"]).exit_code == 0
    assert json.loads((tmp_path / "trace").read_text())["traceEvents"]


def test_one_is_explained_as_it_was():
    result = CliRunner().invoke(app, ["replay", str(FOLDER / "1-traffic.replay"), "--request=call-r23"])
    assert "0 of 13 were free; most pages were held by 'call-r20' 12, 'call-r23' 4, 'kept:r23' 2" in result.stdout


def filled(value):
    """Each kind of record in it, and each field that is not empty."""
    if isinstance(value, schema.Record):
        fields = msgspec.structs.asdict(value)
        yield type(value), None
        yield from ((type(value), name) for name, each in fields.items() if each)
        value = tuple(fields.values())
    for each in value if isinstance(value, tuple) else ():
        yield from filled(each)


def test_they_have_every_field_of_the_format():
    """If this fails, the format has changed: raise `schema.VERSION`, and add a file of that version."""
    fields = {(kind, name) for kind in schema.Record.__subclasses__() for name in (None, *kind.__struct_fields__)}
    assert fields == set(filled(tuple(map(container.read, STORED))))
    versions = [int.from_bytes(path.read_bytes()[16:20], "little") for path in STORED]
    assert versions == [int(path.name.partition("-")[0]) for path in STORED]
    assert set(versions) == set(range(1, schema.VERSION + 1))
