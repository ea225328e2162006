"""The benchmarks of pages in transit run to their ends on a CPU, so that a GPU's time is not lost to a stale script."""

import json
import re
import subprocess
import sys

import pytest

from tests.server.harness import ROOT

pytestmark = pytest.mark.slow

TINY = "benchmarks/shapes/tiny"


def run(script, *flags):
    command = [sys.executable, f"benchmarks/{script}.py", "--rounds=1", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_split_serving():
    printed = run("split_serving", TINY, "--lengths", "128", "512", "--options", '{"max_num_batched_tokens": 64}')
    assert printed.count("one server gave 1 after a prefix hit, 1 cold") == 2
    assert printed.endswith("0 prompts recomputed, 0 pages still held, 0 late compiles\n")


def test_split_wire():
    assert re.findall(r"^(\w+) TLS: 64 MiB", run("split_wire", "--tls", "--blocks=2"), re.M) == ["Without", "With"]


def test_host_tier():
    printed = run("host_tier", TINY, "--prompt=512", "--options", json.dumps({"kv_cache_host_memory_bytes": 1 << 25}))
    assert re.findall(r"^\| on the host \|[^|]+\|[^|]+\| (\d+) \|", printed, re.M) == ["496", "496"]
