"""The served-decode benchmark times what it says it does."""

import re
import subprocess
import sys

import pytest

from benchmarks.served_decode import BenchmarkError, window
from tests.server.harness import PATIENCE, ROOT, environment


def arrivals(first, last, tokens_a_message=1):
    """A stream that makes a token at each whole second."""
    return [(float(at), tokens_a_message) for at in range(first + tokens_a_message - 1, last + 1, tokens_a_message)]


def test_the_window_follows_the_mean_stream_and_counts_tokens_not_messages():
    assert window([arrivals(1, 100), arrivals(11, 110)], 20, 50) == (25, 75)
    assert window([arrivals(1, 100, 5)], 20, 50) == (20, 70)


@pytest.mark.parametrize("straggler", [arrivals(30, 129), arrivals(1, 60)], ids=["late", "ended"])
def test_a_window_in_which_a_stream_did_not_decode_is_refused(straggler):
    with pytest.raises(BenchmarkError, match="not all"):
        window([arrivals(1, 100), arrivals(1, 100), straggler], 10, 60)


@pytest.mark.slow
def test_it_reports_the_rows_that_it_can_and_fails_for_the_rest():
    """On the fake engine, whose eight rows cannot hold nine streams."""
    flags = ["--no-peer", "--streams", "9", "1", "--context=2048", "--tokens=2000", "--api-server-count=1"]
    flags.append("--skip-tokenizer-init")
    command = [sys.executable, ROOT / "benchmarks/served_decode.py", *flags]
    done = subprocess.run(command, env=environment(fake=True), capture_output=True, text=True, timeout=PATIENCE)
    assert re.search(r"kernel path: none\n.*\n +1 +\d+\.\d{3} .*\ncompiles since ready: 0\n", done.stdout, re.DOTALL)
    assert done.returncode == 1
    assert re.search(r"error: 9 streams of \d+ tokens need a larger --max-num-seqs\n$", done.stderr)
