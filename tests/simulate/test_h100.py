"""The shipped profile still predicts what `benchmarks/simulator_check.py` measured on an H100."""

import pytest

from benchmarks.simulator_check import FIGURES, figures, held_out
from jaxserve.simulate import profile, replica

# Output tokens a second, and the medians of ttft, tpot and e2el in ms.
MEASURED = {
    "48 open, 768 / 160, mixed": (3483, 92.2, 10.9, 1983),
    "3/s, 7,000 / 24, mixed": (64.9, 205, 7.9, 416),
    "2 open, 300 / 80": (356, 19.3, 5.4, 448),
    "16/s, 1,400 / 150, mixed": (1889, 63.3, 12.8, 1853),
    "45/s, 2,500 shared + 200 / 80": (2971, 25.4, 7.3, 626),
}


@pytest.mark.parametrize("name", MEASURED)
def test_held_out_workloads_are_predicted(name):
    h100 = profile.read("h100-llama-8b")
    predicted = figures(replica.run(h100, held_out(name, h100.engine.limits, 1), {}))
    assert predicted == [
        pytest.approx(real, rel=most) for real, most in zip(MEASURED[name], FIGURES.values(), strict=True)
    ]
