"""With any feature, a GPU's warm start runs every program twice: XLA records a CUDA graph in the second run."""

import contextlib

import pytest

from jaxserve.config import EngineOptions
from jaxserve.engine import intake
from jaxserve.engine.core import Engine
from tests.engine.test_core import fewest_runs
from tests.engine.test_hopper import proposer
from tests.engine.test_lowering import CASES, SIZES
from tests.models.dense import Dense

pytestmark = pytest.mark.slow

FEATURES = [
    "sinks",
    "adapters",
    "streamed",
    "host tier",
    "soft prompts",
    "mesh",
    "deterministic",
    "smolvlm",
    "whisper",
    "t5",
]


def fewest_runs_with(folder, **options):
    options = EngineOptions(model=folder, **SIZES | options | {"dtype": "float32", "max_num_batched_tokens": 32})
    with contextlib.closing(Engine(options, intake.tokenizer_for(options), warm=True)) as engine:
        return fewest_runs(engine._runner)


@pytest.mark.parametrize("feature", FEATURES)
def test_with_a_feature(tmp_path, feature):
    write, options, _ = CASES[feature]
    assert fewest_runs_with(write(tmp_path), **options) == 2


@pytest.mark.parametrize("method", ["ngram", "lookahead", "draft_model", "medusa", "eagle3"])
def test_with_drafts(tiny_folder, tmp_path, method):
    config = {"method": method, "num_speculative_tokens": 3}
    config |= proposer(method, tmp_path, Dense(tiny_folder), tiny_folder)
    assert fewest_runs_with(tiny_folder, speculative_config=config) == 2
