"""The manual's loops run, and the example's reward rises."""

import re
import sys

import numpy as np
import pytest

from benchmarks import training
from examples import train_grpo
from tests.conftest import SMOLLM
from tests.test_docs import ROOT


def test_grpo_raises_the_reward(folders):
    rewards = list(train_grpo.train(str(folders[0]), steps=20, learning_rate=1e-2, dtype="float32"))
    assert np.mean(rewards[-3:]) > 2 * np.mean(rewards[:3])


@pytest.mark.slow
def test_the_manuals_examples_run(folders):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    assert examples
    names = {}
    for example in examples:
        exec(example.replace(SMOLLM, str(folders[0])), names)


@pytest.mark.slow
@pytest.mark.parametrize("masters", ["float32", "bfloat16"])
def test_the_benchmark_runs(folders, masters, monkeypatch, capsys):
    flags = f"--masters {masters} --rounds 2 --gradient 2 8".split()
    monkeypatch.setattr(sys, "argv", ["training.py", str(folders[0]), *flags])
    training.main()
    printed = capsys.readouterr().out
    assert re.search(r"^0 compiles; .* again in 2 of 2 rounds$", printed, re.MULTILINE)
    assert float(re.search(r"by at most (.*)", printed)[1]) < 0.1 and printed.endswith(", finite\n")
