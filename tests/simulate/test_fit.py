"""`jaxserve bench fit`."""

import json
import subprocess

import numpy as np
import pytest

from jaxserve.bench.stats import Trace
from jaxserve.bench.workload import Limits, check_fit
from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.simulate import fit
from jaxserve.simulate import profile as profiles
from jaxserve.simulate.probes import probes
from jaxserve.simulate.timed import Passage, Recording, Turn
from tests.checkpoints import write_tiny_llama
from tests.server.harness import COMMAND, environment
from tests.simulate.profiles import made_up


def recording(random, steps):
    """One request on a device with known costs, whose host sometimes stalls. Times are in ms until they are stored."""
    prompt = int(random.integers(1, 500))
    now = submitted = 0.8 + 0.002 * prompt
    turns, device_ends = [], None
    for number in range(steps + 1):
        rows = int(random.integers(1, 9))
        tokens, samples, keys = (
            int(random.choice([rows, 40, 64])),
            int(random.integers(rows + 1)),
            int(random.integers(4000)),
        )
        counts = dict.fromkeys([*profiles.TERMS["device"], *profiles.TERMS["launch"]], 0)
        counts |= {"step": 1, "token": tokens, "row": rows, "sample": samples, "key": keys}
        began, launched = now, now + 2 + 0.1 * rows
        waited = launched if device_ends is None else max(launched + 0.01, device_ends)
        takes = (10 if tokens <= 8 else 30) + (0 if not samples else 1 if samples <= 2 else 3) + 0.001 * keys
        device_ends = max(device_ends or 0, began + 0.6 * (launched - began)) + takes * random.normal(1, 0.01)
        turns.append(Turn(began / 1e3, launched / 1e3, waited / 1e3, counts if number < steps else None, events=rows))
        turns[-1].arrivals = int(random.integers(3))
        now = waited + (0.5 + 0.2 * turns[-1].arrivals if number else 0) + (50 if random.random() < 0.03 else 0)
    times = [turns[1].waited + 0.0007, turns[-1].waited + 0.0007]
    trace = Trace("", 0, times[-1], times, [1, 1], prompt)
    return Recording(turns, [trace], [Passage(submitted / 1e3, 1, steps)], [], 0)


def test_known_costs_are_found_despite_stalls():
    random = np.random.default_rng(0)
    fitted = fit.fit(fit.Setup(made_up().engine, (8, 64), (2, 8)), [recording(random, 40) for _ in range(20)])
    assert fitted.layers_ms == pytest.approx({8: 10, 64: 30}, rel=0.02)
    assert fitted.head_ms == pytest.approx({2: 1, 8: 3}, abs=0.1)
    assert fitted.costs_ms["device"]["key"] == pytest.approx(0.001, rel=0.05)
    counts = dict.fromkeys(profiles.TERMS["launch"], 0) | {"step": 1, "request": 1, "token": 40, "row": 5, "event": 5}
    expected = {"launch": 2.5, "start": 1.5, "commit": 0.5, "intake": 0.2, "inbound": 0.88, "outbound": 0.7}
    assert {
        name: 1e3 * fitted.seconds(name, counts | {"ended": 0, "launch_ms": 2.5}) for name in expected
    } == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("length", "rows", "cache", "buckets"), [(64, 1, 128, (2,)), (100, 9, 4000, (8, 32, 256))])
def test_the_probes_fit_a_small_engine(length, rows, cache, buckets):
    limits = Limits(vocab_size=50, max_model_len=length, max_num_seqs=rows, kv_cache_tokens=cache, block_size=16)
    for _, load in probes(limits, buckets):
        check_fit([*load.samples, *load.background], limits)
        assert (load.concurrency or 1) <= len(load.samples) and len(load.background) < rows


def test_what_cannot_be_simulated_is_refused_before_the_start(tmp_path):
    for name, value in {
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
        "kv_cache_host_memory_bytes": 1 << 20,
    }.items():
        with pytest.raises(InvalidInputError, match=f"no model of --{name.replace('_', '-')}"):
            fit.benchmark(EngineOptions(model="none", **{name: value}), tmp_path / "profile.json")
    with pytest.raises(InvalidInputError, match="--output must be a file that can be written"):
        fit.benchmark(EngineOptions(model="none"), tmp_path)


@pytest.mark.slow
def test_a_real_server_is_fitted_and_then_simulated(tmp_path):
    model, path = write_tiny_llama(tmp_path / "model", num_hidden_layers=1), tmp_path / "profile.json"
    sizes = ["--max-num-seqs=4", "--max-num-batched-tokens=8", "--max-model-len=128", "--kv-cache-tokens=512"]
    traffic = ["--input-len=20", "--output-len=5", "--num-prompts=9", f"--output-json={tmp_path / 'report.json'}"]
    for arguments in (["bench", "fit", model, f"--output={path}", *sizes], ["simulate", path, *traffic]):
        done = subprocess.run([*COMMAND, *arguments], env=environment(fake=False), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    fitted = profiles.read(str(path))
    assert (fitted.engine.kv_cache_tokens, fitted.engine.max_num_seqs, max(fitted.layers_ms)) == (512, 4, 8)
    # These are whole durations. The others are differences, which a busy machine's noise may hide.
    assert all(any(fitted.costs_ms[name].values()) for name in ("launch", "inbound", "outbound"))
    assert json.loads((tmp_path / "report.json").read_bytes())["runs"][0]["output_tokens"] == 45
