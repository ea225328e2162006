"""A profile: what an engine's steps cost on one card and host, and its file."""

import bisect
import json
import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from jaxserve import __version__, checks, files
from jaxserve.bench.report import printable
from jaxserve.bench.workload import Limits
from jaxserve.config import MOST_ROWS
from jaxserve.errors import InvalidInputError
from jaxserve.simulate.work import Counts

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("profiles")
_MOST_PAGES = 1 << 24

Size = Annotated[int, Meta(ge=1, le=checks.INT32_MAX)]
Milliseconds = Annotated[float, Meta(ge=0, le=1e9)]
Prices = dict[str, Milliseconds]  # for each of a count
Steps = Annotated[dict[Size, Milliseconds], Meta(min_length=1)]  # by the size that a step is padded to

# The counts that each cost is linear in.
TERMS = {
    "device": ("token", "row", "key", "shared_key", "chunk_key", "pair"),
    "launch": ("step", "row", "token", "admission", "admitted_row", "admitted_token"),
    "start": ("launch_ms",),
    "commit": ("step", "event", "ended"),
    "intake": ("request", "token"),
    "inbound": ("request", "token"),
    "outbound": ("step", "event"),
}


class Engine(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What was measured."""

    model: str
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    device: str
    attention: str
    tensor_parallel_size: Size
    vocab_size: Size
    max_model_len: Size
    max_num_seqs: Annotated[int, Meta(ge=1, le=MOST_ROWS)]
    max_num_batched_tokens: Size
    max_queued_requests: Size
    block_size: Size
    kv_cache_tokens: Size
    window: Size | None
    sink_token_length: Annotated[int, Meta(ge=0, le=checks.INT32_MAX)]
    enable_prefix_caching: bool
    batch_scheduler_policy: Literal["max_utilization", "guaranteed_no_evict"]

    def __post_init__(self) -> None:
        checks.integer("kv_cache_tokens", self.kv_cache_tokens, self.block_size, self.block_size * _MOST_PAGES)

    @property
    def limits(self) -> Limits:
        return msgspec.convert(self, Limits, from_attributes=True)


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`docs/benchmarking.md` says what each cost is."""

    format_version: int = FORMAT_VERSION
    jaxserve_version: str = __version__
    engine: Engine
    layers_ms: Steps
    head_ms: Steps
    costs_ms: dict[str, Prices]

    def __post_init__(self) -> None:
        for name in sorted(self.costs_ms.keys() | TERMS.keys()):
            if name not in TERMS or self.costs_ms.get(name, {}).keys() != set(TERMS[name]):
                checks.refuse("costs_ms", f"the entries {TERMS}", {name: self.costs_ms.get(name)})
        tokens = self.engine.max_num_batched_tokens
        for name, most in {"layers_ms": tokens, "head_ms": min(tokens, self.engine.max_num_seqs)}.items():
            steps = getattr(self, name)
            if (sizes := sorted(steps))[-1] != most:
                checks.refuse(f"the sizes of {name}", f"up to and with {most}", sizes)
            for size in sizes:  # into rising order: a formatter may have sorted the keys as text
                steps[size] = steps.pop(size)
        if not all(self.layers_ms.values()):
            checks.refuse("each of layers_ms", "above 0", self.layers_ms)

    def seconds(self, cost: str, counts: Counts) -> float:
        return sum(price * counts[name] for name, price in self.costs_ms[cost].items()) / 1e3

    def device_seconds(self, counts: Counts) -> float:
        head = _padded(self.head_ms, counts["sample"]) if counts["sample"] else 0
        return (_padded(self.layers_ms, counts["token"]) + head) / 1e3 + self.seconds("device", counts)


def _padded(steps: Steps, count: float) -> float:
    sizes = list(steps)
    return steps[sizes[bisect.bisect_left(sizes, count)]]


class _Versioned(msgspec.Struct):
    format_version: Annotated[int, Meta(ge=1)]


def locate(name: str) -> Path:
    """A file, or else one of those that come with jaxserve."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.json"))}
    if path := Path(name) if os.path.exists(name) else shipped.get(name):
        return path
    checks.refuse("PROFILE", " or ".join(["a file of `jaxserve bench fit`", *shipped]), name)


def read(name: str) -> Profile:
    shown = printable(name)
    data = files.read_bytes(locate(name), f"the profile {shown}")
    try:
        text = json.dumps(files.parse_json(data, "it"))
        if (version := msgspec.json.decode(text, type=_Versioned).format_version) <= FORMAT_VERSION:
            return msgspec.json.decode(text, type=Profile)
    except (msgspec.DecodeError, RecursionError, InvalidInputError) as error:
        cause = printable(str(error)[:600])
        raise InvalidInputError(f"{shown} is damaged, or is not a profile of `jaxserve bench fit`: {cause}") from None
    raise InvalidInputError(
        f"{shown} has format_version {version}, and jaxserve {__version__} reads up to {FORMAT_VERSION}: upgrade "
        "jaxserve, or fit the profile again"
    )


def write(profile: Profile, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be written: {error.strerror}") from None
