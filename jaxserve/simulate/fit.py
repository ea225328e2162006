"""`jaxserve bench fit`: times a server's steps under a set of loads, and fits a profile to them."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from scipy.optimize import nnls

from jaxserve.bench.options import check_output
from jaxserve.bench.report import printable
from jaxserve.config import EngineOptions, flag
from jaxserve.errors import GenerationError, InvalidInputError
from jaxserve.simulate import profile
from jaxserve.simulate.probes import probes
from jaxserve.simulate.profile import TERMS, Profile
from jaxserve.simulate.timed import Recording, Turn, timed_server
from jaxserve.simulate.work import Counts

if TYPE_CHECKING:
    from jaxserve.engine.core import Engine

logger = logging.getLogger("jaxserve")

_NOT_MODELLED = ("speculative_config", "kv_cache_host_memory_bytes")
_BLOCKED_SECONDS = 2e-4  # a shorter wait may be for a step that had ended already
_DOUBTFUL = 0.02  # the weight of a step whose end, or start, the host came too late to see
_LONG = 2  # times its launch
_ROUNDS, _OUTLIER = 8, 0.1  # of reweighting, and the relative error past which a measurement counts for less

type Measured = tuple[Counts, float, float]  # seconds, and a weight


class Setup(msgspec.Struct, frozen=True):
    engine: profile.Engine
    token_buckets: tuple[int, ...]
    sample_buckets: tuple[int, ...]


def benchmark(options: EngineOptions, path: Path) -> None:
    check_output("output", path)
    for name in _NOT_MODELLED:
        if getattr(options, name):
            raise InvalidInputError(f"`jaxserve simulate` has no model of {flag(name)}, so it cannot be fitted")
    with timed_server(options) as server:
        setup, recordings = setup_of(server.engine, options), []
        for name, load in probes(setup.engine.limits, setup.token_buckets):
            logger.info("Timing %s", name)
            recordings.append(server.record(load))
    fitted = fit(setup, recordings[1:])
    profile.write(fitted, path)
    errors = [abs(fitted.device_seconds(counts) / seconds - 1) for counts, seconds, _ in _steps(recordings[1:])]
    median, high = np.percentile(errors, [50, 90])
    print(f"{printable(str(path))} fits {len(errors):,} steps: half within {median:.1%}, and 90% within {high:.1%}")


def setup_of(engine: "Engine", options: EngineOptions) -> Setup:
    if engine.info.encoder and engine.info.encoder.cross:
        raise InvalidInputError("`jaxserve simulate` has no model of an encoder-decoder, so it cannot be fitted")
    runner, known = engine.runner, vars(options) | vars(engine.info)
    described = profile.Engine(**{name: known[name] for name in profile.Engine.__struct_fields__})
    return Setup(described, runner._token_buckets.sizes, runner._sample_buckets.sizes)


def fit(setup: Setup, recordings: Sequence[Recording]) -> Profile:
    # A size costs what the one below it does, and something more. So one that no step had is still priced.
    floors = {
        name: dict(zip(sizes, (0, *sizes), strict=False))
        for name, sizes in {"token": setup.token_buckets, "sample": setup.sample_buckets}.items()
    }
    rises = {f"{name} {size}": (name, floor) for name in floors for size, floor in floors[name].items()}
    steps = [
        (counts | {rise: counts[name] > floor for rise, (name, floor) in rises.items()}, seconds, weight)
        for counts, seconds, weight in _steps(recordings)
    ]
    device = _prices([*rises, *TERMS["device"]], steps)
    layers, head = (
        dict(zip(sizes, itertools.accumulate(device[f"{name} {size}"] for size in sizes), strict=True))
        for name, sizes in floors.items()
    )
    costs = {name: dict.fromkeys(terms, 0.0) for name, terms in TERMS.items()}
    costs["device"] = {name: device[name] for name in TERMS["device"]}
    layers = {size: max(ms, 1e-3) for size, ms in layers.items()}
    so_far = Profile(engine=setup.engine, layers_ms=layers, head_ms=head, costs_ms=costs)

    after = _prices([*TERMS["commit"], *TERMS["intake"]], list(_after_waits(recordings)))
    costs |= {name: {term: after[term] for term in TERMS[name]} for name in ("commit", "intake")}
    turns = [turn for recording in recordings for turn in recording.turns]
    measured = {
        "launch": [(turn.counts, turn.launched - turn.began, 1.0) for turn in turns if turn.counts],
        "start": list(_starts(recordings, so_far)),
        "inbound": list(_inbound(recordings)),
        "outbound": list(_outbound(recordings)),
    }
    costs |= {name: _prices(TERMS[name], each) for name, each in measured.items()}
    return Profile(
        engine=setup.engine,
        layers_ms=_rounded(layers),
        head_ms=_rounded(head),
        costs_ms={name: _rounded(prices) for name, prices in costs.items()},
    )


def _prices(terms: Sequence[str], measured: Sequence[Measured]) -> dict[str, float]:
    """In milliseconds, none below 0. It minimises relative errors, with Huber's loss."""
    if not measured:
        raise GenerationError(f"nothing was measured that prices {', '.join(terms)}")
    counts = np.array([[each[term] for term in terms] for each, _, _ in measured], float)
    ms, trust = np.array([(seconds * 1e3, weight) for _, seconds, weight in measured]).T
    scale = counts.max(axis=0).clip(1)
    expected, weights = np.maximum(ms, np.median(ms)).clip(1e-3), trust
    for _ in range(_ROUNDS):
        root = np.sqrt(weights) / expected
        prices = nnls(counts / scale * root[:, None], ms * root, maxiter=100 * len(terms))[0] / scale
        expected = (counts @ prices).clip(1e-3)
        weights = trust / np.maximum(abs(ms / expected - 1) / _OUTLIER, 1)
    return dict(zip(terms, prices.tolist(), strict=True))


def _pairs(recordings: Sequence[Recording]) -> Iterator[tuple[Turn, Turn]]:
    return (pair for recording in recordings for pair in itertools.pairwise(recording.turns))


def _blocked(turn: Turn) -> bool:
    return turn.waited - turn.launched > _BLOCKED_SECONDS


def _steps(recordings: Sequence[Recording]) -> Iterator[Measured]:
    """A step that was queued behind another runs from the end of that one's wait to the end of its own."""
    for turn, following in _pairs(recordings):
        if turn.counts and turn.waited > turn.launched:
            seconds = following.waited - turn.waited
            # If the one before had ended, this one began late in its launch. That is near enough for a long step.
            began_known = _blocked(turn) or seconds > _LONG * (turn.launched - turn.began)
            yield turn.counts, seconds, 1 if began_known and _blocked(following) else _DOUBTFUL


def _starts(recordings: Sequence[Recording], fitted: Profile) -> Iterator[Measured]:
    """What a step on an idle device takes beyond its own time."""
    for turn, following in _pairs(recordings):
        if turn.counts and turn.waited == turn.launched:
            beyond = following.waited - turn.began - fitted.device_seconds(turn.counts)
            yield (
                {"launch_ms": (turn.launched - turn.began) * 1e3},
                max(beyond, 0),
                1 if _blocked(following) else _DOUBTFUL,
            )


def _after_waits(recordings: Sequence[Recording]) -> Iterator[Measured]:
    for turn, following in _pairs(recordings):
        if turn.waited > turn.launched and not turn.idle:
            counts = {"step": 1.0, "event": turn.events, "ended": turn.ended}
            yield counts | {"request": turn.arrivals, "token": turn.arrived_tokens}, following.began - turn.waited, 1


def _inbound(recordings: Sequence[Recording]) -> Iterator[Measured]:
    """Of requests that came alone to an idle engine, since a busy one reads them only between steps."""
    for recording in recordings:
        order = sorted(zip(recording.traces, recording.passages, strict=True), key=lambda pair: pair[0].due)
        if not recording.background and all(a.ended <= b.due for (a, _), (b, _) in itertools.pairwise(order)):
            for trace, passage in order:
                if passage:
                    yield {"request": 1, "token": trace.prompt_tokens}, passage.submitted - trace.due, 1


def _outbound(recordings: Sequence[Recording]) -> Iterator[Measured]:
    for recording in recordings:
        for trace, passage in zip(recording.traces, recording.passages, strict=True):
            for number, seen in (
                ((passage.first_turn, trace.times[0]), (passage.last_turn, trace.times[-1])) if passage else ()
            ):
                turn = recording.turns[number]
                yield {"step": 1, "event": turn.events}, seen - turn.waited, 1


def _rounded[K](prices: dict[K, float]) -> dict[K, float]:
    return {key: float(f"{ms:.4g}") for key, ms in prices.items()}
