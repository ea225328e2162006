"""Whatever is wrong with a file, it gets a clear error."""

import contextlib
import functools
import io
import os
import struct
import tracemalloc
import zlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxserve import InvalidInputError
from jaxserve.replay import command, container, player, schema, story
from jaxserve.replay.lives import Lives
from tests.conftest import examples
from tests.replay.test_stored import STORED
from tests.replay.traffic import Loop, Traffic, ask


@functools.cache
def good(seed=0):
    return container.pack(Traffic(seed, steps=8).go(6).recording(tokens=True))


def sealed(tree):
    return container.seal(zlib.compress(msgspec.msgpack.encode(tree)))


def tree_of(content):
    return msgspec.msgpack.decode(zlib.decompress(content[60:]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: b"", "not a recording"),
        (lambda file: b"\x80\x04pickle" * 99, "not a recording"),
        (lambda file: file[:30], "cut short"),
        (lambda file: file[:-1], "cut short"),
        (lambda file: file + b"\n", "checksum"),
        (lambda file: file.replace(b"\n", b"\r\n"), "not a recording"),
        (lambda file: container.seal(file[60:], 2), "version 2, and this jaxserve reads up to 1"),
        (lambda file: container.seal(file[60:], 0), "no version 0"),
        (lambda file: file[:20] + struct.pack("<Q", 2**62) + file[28:], "claims more than"),
        (lambda file: container.seal(b"not zlib"), "damaged"),
        (lambda file: container.seal(zlib.compress(b"\x91" * 100_000)), "damaged"),
        (lambda file: container.seal(zlib.compress(b"\x81\xa5names\xdd\xff\xff\xff\xff")), "damaged"),
        (lambda file: sealed(tree_of(file) | {"cause": "\x1b[2J"}), "damaged"),
    ],
)
def test_each_kind_of_damage_is_named(tmp_path, change, words):
    (tmp_path / "file").write_bytes(change(good()))
    with pytest.raises(InvalidInputError, match=words):
        container.read(tmp_path / "file")


def test_what_is_no_file_or_has_no_end(tmp_path):
    for path, words in [
        (tmp_path, "Is a directory"),
        (tmp_path / "no", "No such"),
        (tmp_path / "/dev/zero", "not a rec"),
    ]:
        with pytest.raises(InvalidInputError, match=words):
            container.read(path)


def test_no_more_is_read_than_a_file_claims(tmp_path):
    (tmp_path / "file").write_bytes(good())
    os.truncate(tmp_path / "file", 64 << 20)
    tracemalloc.start()
    with pytest.raises(InvalidInputError, match="checksum"):
        container.read(tmp_path / "file")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_a_body_past_the_limit_is_neither_written_nor_inflated(monkeypatch):
    bomb, recording = container.seal(zlib.compress(bytes(20 << 20), 1)), container.unpack(good(), "it")
    tracemalloc.start()
    with pytest.raises(InvalidInputError, match="holds more than"):
        container.unpack(bomb, "it")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 << 20
    repetitive = msgspec.structs.replace(recording, names=(schema.Name(id="a", prompt=bytes(2 << 20)),))
    assert container.unpack(container.pack(repetitive), "it") == repetitive
    monkeypatch.setattr(container, "MOST_BYTES", 1000)
    with pytest.raises(InvalidInputError, match="would be larger"):
        container.pack(recording)


def test_numbers_that_would_take_gigabytes_are_refused(tmp_path):
    content = container.pack(Loop().run(ask("a", 5)).recording())
    pool, prompts, keys = (tree_of(content) for _ in range(3))
    pool["limits"]["num_pages"] = 2**31 - 1
    prompts["steps"][0]["input"]["requests"] = [{"name": 0, "length": 2**26, "pages": b"", "max_tokens": 1}] * 5
    keys["steps"][0]["input"]["requests"][0]["length"] = 2**26
    for tree, words in [(pool, "sizes of its limits"), (prompts, "the limit of a replay"), (keys, "lacks the numbers")]:
        (tmp_path / "file").write_bytes(sealed(tree))
        with pytest.raises(InvalidInputError, match=words):
            command.replay(tmp_path / "file", request=None, timeline=None)


def test_a_replay_that_runs_out_of_memory_is_no_divergence(monkeypatch):
    recording = Loop().run(ask("a", 5)).recording()
    monkeypatch.setattr("jaxserve.scheduler.policy.schedule", lambda _: bytearray(2**62))
    with pytest.raises(InvalidInputError, match="out of memory at transition 2"):
        player.play(recording)


@examples(100)
@given(st.data())
def test_any_changed_or_missing_bytes_are_refused(data):
    content = good()
    start = data.draw(st.integers(0, 70) | st.integers(0, len(content)))
    changed = content[:start] + data.draw(st.binary(max_size=4)) + content[start + data.draw(st.integers(0, 9999)) :]
    if changed != content:
        with pytest.raises(InvalidInputError):
            container.unpack(changed, "it")


def places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places(value)


EDGES = [-1, 0, 1, 2, 3, 9, 1000, 2**16, 2**24, 2**31 - 1]


def mutated(value, random):
    """Mostly of the same type, so that it gets past the schema."""
    if not random.randrange(20):
        return random.choice([None, "x", [], {}, b"", 1.5])
    match value:
        case bool():
            return not value
        case int() | None:
            return random.choice([*EDGES, -(2**63), 2**40, 2**63 - 1, 2**64 - 1, (value or 0) ^ 1])
        case float():
            return random.choice([0.0, -1e12, 1e12, float("inf"), float("nan")])
        case str():
            return random.choice(["", "\x1b", "behind", "pages", "schedule", "guaranteed_no_evict"])
        case bytes():
            at, word = random.randrange(len(value) // 4 + 1) * 4, struct.pack("<i", random.choice(EDGES))
            return random.choice([value[:at] + word + value[at + 4 :]] * 3 + [value[:at], value[1:], value * 2])
        case list():
            return random.choice([value[1:], value[:-1], value[::-1], value * 2, []])
    return {key: each for key, each in value.items() if random.randrange(4)}


@examples(100)
@given(st.sampled_from([*range(8), *STORED]), st.randoms(use_true_random=True))
def test_any_contents_under_a_right_checksum_get_a_verdict_or_an_error(tmp_path_factory, source, random):
    tree, folder = tree_of(source.read_bytes() if source in STORED else good(source)), tmp_path_factory.getbasetemp()
    for _ in range(random.choice([1, 1, 3])):
        parts = [tree.get(random.choice(["limits", "snapshot", "snapshot", "steps", "steps", "all"]))]
        parent, key = random.choice(list(places(parts if parts[0] else tree)))
        parent[key] = mutated(parent[key], random)
    (folder / "fuzzed").write_bytes(sealed(tree))
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            lives = Lives(container.read(folder / "fuzzed"))
            for name in list(lives.by_name):
                print(*story.tell(lives, name))
            command.replay(folder / "fuzzed", request=None, timeline=folder / "fuzzed.json")
        except InvalidInputError as error:
            print(error)
    assert out.getvalue().replace("\n", "").isprintable()
