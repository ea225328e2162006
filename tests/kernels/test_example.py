import runpy
from pathlib import Path

import pytest

from tests.kernels.cases import TOLERANCE


@pytest.mark.slow
def test_example_matches_dense_attention(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "kernels_in_jit.py"), run_name="__main__")
    assert 0 < float(capsys.readouterr().out.split()[-1]) <= TOLERANCE["bfloat16"]
