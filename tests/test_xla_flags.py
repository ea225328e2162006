import os

import pytest

from jaxserve import xla_flags

SIZE = "--xla_cmd_buffer_trace_cache_size="


@pytest.mark.parametrize(
    ("given", "expected", "of_programs"),
    [
        ("", f"{SIZE}1", []),
        ("--xla_dump_to=x", f"{SIZE}1 --xla_dump_to=x", ["--xla_dump_to=x"]),
        (f"{SIZE}4", f"{SIZE}4", []),
        ("flags.txt", "flags.txt", ["flags.txt"]),
    ],
)
def test_one_trace_is_kept_unless_the_operator_says_otherwise(monkeypatch, given, expected, of_programs):
    monkeypatch.setenv("XLA_FLAGS", given)
    xla_flags.keep_one_trace()
    assert (os.environ["XLA_FLAGS"], xla_flags.of_programs()) == (expected, of_programs)
