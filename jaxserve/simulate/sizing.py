"""How many replicas some traffic needs."""

import math
from collections.abc import Callable

from jaxserve.bench import workload
from jaxserve.bench.stats import Run
from jaxserve.bench.workload import Load
from jaxserve.errors import InvalidInputError
from jaxserve.simulate.options import ATTAINMENT, SimulateOptions
from jaxserve.simulate.profile import Engine

_NEARLY_ALONE = 0.1  # requests open on average, below which more replicas gain next to nothing
_TURNOVERS = 40  # times that a run must replace its open requests, for its empty start to count for little


def size(options: SimulateOptions, engine: Engine, load: Load, run: Callable[[Load], Run]) -> int:
    """The fewest that keep up and meet the targets, with an equal share each. It takes it that more are never worse."""
    assert options.total_rate is not None
    total, samples, background = options.total_rate, load.samples, load.background
    if len(samples) < 2 * engine.max_num_seqs:
        raise InvalidInputError(
            f"--total-rate needs enough prompts to fill a replica twice, {2 * engine.max_num_seqs}, got {len(samples)}"
        )
    allowed = math.floor(round(len(samples) * (1 - (options.attainment or ATTAINMENT)), 6))
    unreachable = "no number of replicas meets --goodput: {} of {} requests miss it {}"
    alone = run(Load(samples[: 2 * allowed + 2], 1, background=background))
    if _missed(alone) > allowed:
        raise InvalidInputError(unreachable.format(_missed(alone), alone.completed, "even one at a time"))

    def meets(replicas: int) -> bool:
        result = run(workload.at_rate(options, samples, background, total / replicas))
        result.replicas = replicas
        if _missed(result) <= allowed:
            return True
        if result.e2el_ms and total / replicas * result.e2el_ms.mean / 1e3 < _NEARLY_ALONE:
            raise InvalidInputError(unreachable.format(_missed(result), len(samples), f"on {replicas} replicas"))
        return False

    # A run ends before a slight overload shows in its latencies, so the search starts from what a full replica serves.
    full = min(2 * engine.max_num_seqs, engine.max_num_seqs + engine.max_queued_requests - len(background))
    enough = math.ceil(total / run(Load(samples, full, background=background)).request_throughput)
    too_few, stride = enough - 1, max(enough // 4, 1)
    while not meets(enough):
        too_few, enough, stride = enough, enough + stride, 2 * stride
    while (middle := (too_few + enough) // 2) > too_few:
        too_few, enough = (too_few, middle) if meets(middle) else (middle, enough)
    return enough


def prompts_to_settle(run: Run) -> int:
    """For a run at this one's rate. A replica starts empty, so a shorter run flatters it."""
    assert run.request_rate is not None
    return math.ceil(_TURNOVERS * run.request_rate * run.e2el_ms.mean / 1e3) if run.e2el_ms else 0


def _missed(run: Run) -> int:
    return run.completed + run.failed - run.good
