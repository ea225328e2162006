"""The shipped profile still predicts what `benchmarks/simulator_check.py` measured on an H100."""

import pytest

from benchmarks.simulator_check import FIGURES, figures, held_out
from jaxserve.simulate import profile, replica

# Output tokens a second, and the medians of ttft, tpot and e2el in ms.
MEASURED = {
    "48 open, 768 / 160, mixed": (3405, 76.3, 11.52, 2021),
    "30/s, 400 / 48, mixed": (1364, 28.82, 7.25, 363.7),
    "3/s, 7,000 / 24, mixed": (64.74, 211.8, 8.17, 425.3),
    "2 open, 300 / 80": (343.5, 22.21, 5.59, 464.0),
    "16/s, 1,400 / 150, mixed": (1871, 72.69, 13.54, 1924),
    "45/s, 2,500 shared + 200 / 80": (2950, 27.77, 7.58, 648.0),
}
MISSED = {"2 open, 300 / 80": {"ttft": pytest.approx(26.8, abs=0.1)}}  # the prediction that scaling.md gives


@pytest.mark.parametrize("name", MEASURED)
def test_held_out_workloads_are_predicted(name):
    h100 = profile.read("h100-llama-8b")
    predicted = figures(replica.run(h100, held_out(name, h100.engine.limits, 1), {}))
    compared = zip(FIGURES.items(), predicted, MEASURED[name], strict=True)
    missed = {figure: ours for (figure, most), ours, real in compared if ours != pytest.approx(real, rel=most)}
    assert missed == MISSED.get(name, {})
