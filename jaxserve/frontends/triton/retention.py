"""TensorRT-LLM's `retention_*` inputs, which say what the prefix cache should keep longest."""

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.triton.calls import Row
from jaxserve.request import DEFAULT_RETENTION, Retention

_RANGE, _DECODE = "retention_token_range_", "retention_decode_"
_MOST_RANGES = 256
_OPEN = -1  # an end or a duration


def read_retention(row: Row) -> tuple[Retention, ...]:
    starts = checks.items(f"{_RANGE}starts", row.get(f"{_RANGE}starts", ()), _MOST_RANGES)
    columns = {name: row.get(_RANGE + name, ()) for name in ("ends", "priorities")}
    columns["durations_ms"] = row.get(f"{_RANGE}durations_ms", [_OPEN] * len(starts))
    for name, column in columns.items():
        if len(column) != len(starts):
            raise InvalidInputError(f"{_RANGE}{name} has {len(column)} entries, but {_RANGE}starts has {len(starts)}")
    ranges = []
    for given, end, priority, ms in zip(starts, *columns.values(), strict=True):
        start = checks.integer(f"each of {_RANGE}starts", given, 0)
        end = None if end == _OPEN else checks.integer(f"each of {_RANGE}ends, unless it is -1,", end, start + 1)
        priority = checks.integer(f"each of {_RANGE}priorities", priority, 0, 100)
        ranges.append(Retention(start, end, priority, _seconds(f"each of {_RANGE}durations_ms", ms)))
    if f"{_DECODE}priority" in row or f"{_DECODE}duration_ms" in row:
        priority = checks.integer(f"{_DECODE}priority", row.get(f"{_DECODE}priority", DEFAULT_RETENTION), 0, 100)
        seconds = _seconds(f"{_DECODE}duration_ms", row.get(f"{_DECODE}duration_ms", _OPEN))
        ranges.append(Retention(None, None, priority, seconds))
    return tuple(ranges)


def _seconds(field: str, ms: int) -> float | None:
    return None if ms == _OPEN else checks.integer(field, ms, _OPEN) / 1000
