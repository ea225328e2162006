"""The shipped profile still predicts what `benchmarks/simulator_check.py` measured on an H100."""

import pytest

from benchmarks.simulator_check import FIGURES, figures, held_out
from jaxserve.simulate import profile, replica

# Output tokens a second, and the medians of ttft, tpot and e2el in ms.
MEASURED = {
    "32 open, 1,024 / 128": (2505, 191, 11.1, 1590),
    "4/s, 6,000 / 32, mixed": (128, 223, 12.7, 644),
    "1 open, 512 / 96": (175, 21.8, 5.6, 549),
    "20/s, 1,000 / 200, mixed": (2953, 57.2, 12.0, 2327),
    "60/s, 1,500 shared + 100 / 64": (3335, 25.4, 7.3, 494),
}


@pytest.mark.parametrize("name", MEASURED)
def test_held_out_workloads_are_predicted(name):
    h100 = profile.read("h100-llama-8b")
    predicted = figures(replica.run(h100, held_out(name, h100.engine.limits, 1), {}))
    assert predicted == [
        pytest.approx(real, rel=most) for real, most in zip(MEASURED[name], FIGURES.values(), strict=True)
    ]
