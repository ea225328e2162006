"""Gives each parser its worst kinds of input at two sizes, and prints how its processor time grows. Needs no GPU.

Eight times the input should take about eight times as long, or less where it is refused. 64 would be quadratic.
"""

import argparse
import contextlib
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jaxserve import files
from jaxserve.adapters.tensors import TensorFile
from jaxserve.bench.openai_driver import EventReader
from jaxserve.errors import InvalidInputError
from jaxserve.frontends import bodies
from jaxserve.frontends.tgi.prompts import split_links
from jaxserve.frontends.triton import tensors
from jaxserve.frontends.triton.settings import Settings
from jaxserve.media import images, mp3, wav
from jaxserve.text.reasoning import ReasoningParser
from jaxserve.text.tool_calls import ToolCallParser

FACTOR = 8
WORST_GROWTH = 24
SHORTEST_SECONDS = 0.002  # a time below this is noise


def reply(make: Callable[[], Any], piece: int, text: str) -> None:
    parser = make()
    for start in range(0, len(text), piece):
        parser.feed(text[start : start + piece], last=start + piece >= len(text))


def events(line: bytes) -> None:
    reader = EventReader()
    for start in range(0, len(line), 64):
        reader.feed(line[start : start + 64])


def cases(folder: Path) -> dict[str, Callable[[int], object]]:
    """Each takes a size, which is about its input's bytes."""

    def saved(content: str | bytes) -> Path:
        (path := folder / "config.pbtxt").write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def safetensors(shape: list[int]) -> None:
        header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 4]}}).encode()
        with saved(len(header).to_bytes(8, "little") + header + bytes(4)).open("rb") as file:
            TensorFile(file).read("a")

    vision: Any = SimpleNamespace(encoder=SimpleNamespace(cross=False))
    found: dict[str, Callable[[int], object]] = {
        "JSON body, brackets": lambda n: bodies.decode(b"[" * 8 * n),
        "JSON body, escapes": lambda n: bodies.decode(b"[" + b'["\\\\\\""],' * n + b"0]"),
        "tensor, empty strings": lambda n: tensors.to_array(tensors.Tensor("a", "BYTES", [n // 4], bytes(n // 4 * 4))),
        "tensor, nested lists": lambda n: tensors.to_array(tensors.Tensor("a", "INT8", [n], [[[[1]]]] * n)),
        "safetensors, a long shape": lambda n: safetensors([2**62] * (n // 2)),
        "WAV, empty chunks": lambda n: wav.with_true_size(b"RIFF\0\0\0\0WAVE" + bytes(8 * n)),
        "MP3, tags": lambda n: mp3.endless(mp3.untagged(b"ID3".ljust(10, b"\0") * n + b"APETAGEX" * n), 16_000, n),
        "data URL, escapes": lambda n: images.from_data_url("a", "data:;base64," + "%2B%%" * n),
        "TGI's links, never closed": lambda n: split_links(vision, vision, ")" + "![](" * n),
        "events, one long line": lambda n: events(b"data: " + b"a" * 8 * n),
        "YAML, brackets": lambda n: files.read_yaml(saved("[" * n), "it"),
        "YAML, a long list": lambda n: files.read_yaml(saved("a: [" + "1, " * (n // 16) + "]"), "it"),
        "YAML, a number in base 60": lambda n: files.read_yaml(saved("a: {b: 1" + ":1" * n + "}"), "it"),
        "config.pbtxt, one long line": lambda n: Settings(saved("input {} " * (n // 9)).parent),
        "config.pbtxt, an open string": lambda n: Settings(saved('name: "' + "\\" * n).parent),
        "config.pbtxt, spaces": lambda n: Settings(saved("count" + " " * n + ":" + " " * n + "${" * n).parent),
    }
    replies = {
        "hermes": ("<tool_call>", "<tool", '<tool_call>{"id":[', '<tool_call>{"name":"a"}', " "),
        "llama3_json": ("{", '{"', '{"id":1,'),
        "mistral": ("[TOOL_CALLS]a", "[TOOL_CALLS]a{"),
        "list": ("[",),
    }
    makers = {form: partial(ToolCallParser, form, ["a"]) for form in replies}
    makers["reasoning"], replies["reasoning"] = partial(ReasoningParser, "always"), ("</think", " ")
    for form, units in replies.items():
        for unit in units:
            for piece, how in ((3, "in pieces"), (2**30, "whole")):
                read = partial(reply, makers[form], piece)
                found[f"{form}, {unit!r} repeated, {how}"] = lambda n, r=read, u=unit: r(u * (n // 4 // len(u)))
    return found


def seconds(case: Callable[[int], object], size: int) -> float:
    start = time.process_time()
    with contextlib.suppress(InvalidInputError):
        case(size)
    return time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=16_000, help="The smaller size.")
    size, worst = parser.parse_args().size, 0.0
    with tempfile.TemporaryDirectory() as folder:
        for name, case in cases(Path(folder)).items():
            seconds(case, 64)  # imports
            small, large = seconds(case, size), seconds(case, FACTOR * size)
            worst = max(worst, growth := large / max(small, SHORTEST_SECONDS))
            print(f"{name:66}{1e3 * small:9.1f} ms{1e3 * large:9.1f} ms{growth:7.1f}")
    print(f"The worst growth is {worst:.1f} for {FACTOR} times the input")
    return worst > WORST_GROWTH


if __name__ == "__main__":
    raise SystemExit(main())
