import pytest

from jaxserve.server.engine_process import with_one_trace

ONE = "--xla_cmd_buffer_trace_cache_size=1"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", ONE),
        ("--xla_cmd_buffer_trace_cache_size=4", f"{ONE} --xla_cmd_buffer_trace_cache_size=4"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_the_operators_own_flags_have_the_last_word(given, expected):
    assert with_one_trace(given) == expected
