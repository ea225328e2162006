"""`jaxserve replay`."""

import datetime
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxserve import __version__
from jaxserve.errors import InvalidInputError
from jaxserve.replay import container, perfetto, player, schema, story
from jaxserve.replay.lives import Lives
from jaxserve.replay.schema import unpacked

_LONGEST_WAITS = 5


def replay(path: Path, *, request: str | None, timeline: Path | None) -> bool:
    """Whether every decision was reproduced and every invariant held."""
    recording = container.read(path)
    lives = Lives(recording)
    print(*_summary(lives), sep="\n")
    if timeline is not None:
        _write_timeline(lives, timeline, path)
    print(*(_longest_waits(lives) if request is None else _stories(lives, request)), sep="\n", flush=True)
    try:
        fault = player.play(recording)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path} cannot be replayed: {error}") from None
    print("", *_verdict(lives, fault), sep="\n")
    return fault is None


def _summary(lives: Lives) -> Iterator[str]:
    recording, steps = lives.recording, lives.recording.steps
    preemptions = sum(len(step.outcome.requeued) for step in steps)
    yield (
        f"Written on a {recording.cause} by jaxserve {recording.release}: {len(list(lives.plans()))} steps in "
        f"{lives.time(None):.3f} s, {len(lives.by_name)} requests, {preemptions} preemptions"
    )
    if steps and 0 <= (began := recording.epoch + steps[0].at) < 1e11:
        yield f"Times are from {datetime.datetime.fromtimestamp(began, datetime.UTC):%Y-%m-%d %H:%M:%S.%f} UTC"
    if steps:
        end, pages = steps[-1].outcome, recording.limits.num_pages
        yield f"At the end: {end.running} rows running, {end.waiting} waiting, {end.free_pages} of {pages} pages free"
    for place, step in enumerate(steps):
        if step.outcome.error:
            yield f"{_where(lives, place).capitalize()} raised {step.outcome.error}"


def _longest_waits(lives: Lives) -> Iterator[str]:
    waits = {
        name: sum(lives.seconds(phase) for phase in life.phases if phase.kind != "running")
        for name, life in lives.by_name.items()
    }
    yield "\nThe longest waits, which --request ID explains:" if waits else "No request was live in that time"
    for name in sorted(waits, key=waits.__getitem__, reverse=True)[:_LONGEST_WAITS]:
        yield f"{waits[name]:10.3f} s  {lives.client_id(name)!r}"


def _stories(lives: Lives, request: str) -> Iterator[str]:
    """Several requests may have one id: the prompts of a batch, or calls that reused it."""
    ids = {name: (each.id, each.label) for name, each in enumerate(lives.recording.names)}
    if not (names := [name for name in lives.by_name if request in ids.get(name, ())]):
        raise InvalidInputError(f"no request with the id {request!r} was live in the recorded time")
    for name in names:
        yield ""
        yield from story.tell(lives, name)


def _write_timeline(lives: Lives, path: Path, source: Path) -> None:
    try:
        if path.exists() and path.samefile(source):
            raise InvalidInputError("--perfetto would overwrite the recording")
        path.write_text(json.dumps(perfetto.trace(lives), separators=(",", ":")))
    except OSError as error:
        raise InvalidInputError(f"--perfetto {path} cannot be written: {error.strerror}") from None
    print(f"The timeline is in {path}. Open it at ui.perfetto.dev")


def _verdict(lives: Lives, fault: player.Fault | None) -> Iterator[str]:
    recording = lives.recording
    if fault is None:
        yield f"All {len(recording.steps)} transitions were reproduced, and the invariants held"
    elif fault.place is None:
        yield f"An invariant is broken in the snapshot: {fault.broken}"
    elif fault.replayed is None:
        yield f"An invariant is broken by {_where(lives, fault.place)}: {fault.broken}"
    else:
        yield f"The first divergence is {_where(lives, fault.place)}:"
        for name, old, new in player.differences(recording.steps[fault.place].outcome, fault.replayed):
            yield f"  {name}: recorded {_shown(name, old)}, replayed {_shown(name, new)}"
        if recording.release != __version__:
            yield f"This is jaxserve {__version__}, whose scheduler may decide otherwise. What is above is as recorded"


def _where(lives: Lives, place: int) -> str:
    kind = lives.recording.steps[place].input.__struct_config__.tag
    return f"transition {place + 1} ({kind}, at {lives.time(place):.3f} s)"


def _shown(name: str, value: Any) -> str:
    def plain(each: Any) -> Any:
        if isinstance(each, bytes):
            dtype = {"plan.samples": "u1", "plan.lookahead": "<i8"}.get(name, "<i4")
            return unpacked(each[: min(len(each) // int(dtype[-1]), 64) * int(dtype[-1])], dtype).tolist()
        return "a plan" if isinstance(each, schema.Plan) else [*map(plain, each)] if isinstance(each, tuple) else each

    return f"{plain(value)!s:.200}"
