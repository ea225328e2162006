"""The soak passes a sound server, and each of its checks can fail."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks.soak.asks import Answer, Ask, BreachError, Piece
from tests.server.harness import QUICK_COMPILES, ROOT, environment

A, END = Piece(0, "a", 1), Piece(0, "b", 1, "length")


def soak(*flags, site=None):
    variables = environment(fake=False) | QUICK_COMPILES
    variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [site, variables["PYTHONPATH"]])))
    command = [sys.executable, "-m", "benchmarks.soak", "--api-server-count=1", *flags]
    done = subprocess.run(command, env=variables, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    failures = re.findall(r"FAILED (.*)", done.stdout)
    assert done.returncode == bool(failures)
    return done.stdout, failures


@pytest.mark.slow
def test_a_short_soak():
    """It is too short to judge memory by: one page more is 4 bytes a request."""
    report, failures = soak("--requests=4000", "--clients=2", "--kv-cache-tokens=192")
    totals = [sum(map(int, counts.split())) for counts in re.findall(r"^  all (.*)", report, re.MULTILINE)]
    assert totals == [2000, 2000]
    assert not [failure for failure in failures if not failure.startswith("memory")]


@pytest.mark.slow
def test_a_faulty_server_fails_each_check():
    flags = "--requests=1000", "--clients=1", "--policies=max_utilization", "--patience=10", "--rows=4"
    _, failures = soak(*flags, site=ROOT / "tests/server/leaky")
    for expected in (
        "requests: .* it never ended",
        "requests: .* a fixed prompt got another answer under load",
        "pages: 1 of",
        "compiles: ",
        "answers: ",
        r"memory: it grew by \d{5} bytes",
    ):
        assert any(re.match(expected, failure) for failure in failures), expected


@pytest.mark.parametrize(
    ("pieces", "breach"),
    [
        ([A, END, END], "went on after its end"),
        ([A, END, A], "went on after its end"),
        ([A, A], "before each choice had ended"),
        ([END], "too few or too many"),
        ([A, A, END], "too few or too many"),
        ([A, END, Piece(1)], "not asked for"),
    ],
)
def test_a_reply_must_end_once_with_all_its_tokens(pieces, breach):
    def read(pieces):
        answer = Answer(Ask(name="", protocol="grpc", prompt="", max_tokens=2))
        for piece in pieces:
            answer.add(piece)
        answer.check_whole()
        return answer.text

    assert read([A, END]) == "ab"
    with pytest.raises(BreachError, match=breach):
        read(pieces)
