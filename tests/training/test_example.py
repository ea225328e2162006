"""The manual's loops run, and the example's reward rises."""

import re

import numpy as np
import pytest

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
