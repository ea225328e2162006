import pytest

from examples import own_loop
from tests.checkpoints import write_tiny_llama
from tests.references import load_reference


@pytest.mark.slow
def test_the_example_prints_transformers_text(tmp_path, capsys):
    cases = load_reference("tiny")["cases"][:3]
    own_loop.main([str(write_tiny_llama(tmp_path)), *(case["prompt"] for case in cases), "--dtype", "float32"])
    assert capsys.readouterr().out == "".join(f"{case['prompt']}{case['text']}\n" for case in cases)
