import errno
import logging
import os
import resource
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxserve import LLM, SamplingParams
from jaxserve.runner.programs import Program, compiles_so_far
from jaxserve.runner.store import ProgramStore
from tests.checkpoints import write_tiny_llama
from tests.references import load_reference

CASE = load_reference("tiny")["cases"][0]


@pytest.fixture(autouse=True)
def without_jaxs_own_cache(monkeypatch):
    folder = jax.config.jax_compilation_cache_dir
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()


def run(model, folder, **options):
    """The tokens, and whether any program was compiled for them."""
    options = {"dtype": "float32", "kv_cache_tokens": 64, "max_num_batched_tokens": 2} | options
    with LLM(model, compile_cache_dir=folder, **options) as llm:
        before = compiles_so_far()
        (result,) = llm.generate(CASE["prompt_token_ids"], SamplingParams(temperature=0, max_tokens=32, logprobs=1))
        return result.outputs[0].token_ids, compiles_so_far() > before


def test_a_second_start_compiles_nothing(tmp_path):
    """Both are new processes: JAX's settings are part of a key, and other tests leave some changed in this one."""
    model, folder = write_tiny_llama(tmp_path / "model"), tmp_path / "programs"
    for compiles in (True, False):
        start = f"from {__name__} import *; assert run('{model}', '{folder}') == (CASE['token_ids'], {compiles})"
        subprocess.run([sys.executable, "-c", start], check=True, cwd=Path(__file__).parents[2])


def test_damage_is_rebuilt(tmp_path, caplog):
    model, folder = write_tiny_llama(tmp_path / "model"), tmp_path / "programs"
    assert run(model, folder) == (CASE["token_ids"], True)
    flipped, cut, swapped, *_ = entries = sorted(folder.iterdir(), key=lambda path: -path.stat().st_size)
    swapped.write_bytes(cut.read_bytes())
    cut.write_bytes(cut.read_bytes()[:-100])
    flipped.write_bytes(flipped.read_bytes()[:5000] + b"\xff" * 8 + flipped.read_bytes()[5008:])
    with caplog.at_level(logging.WARNING, "jaxserve"):
        assert run(model, folder) == (CASE["token_ids"], True)
    assert caplog.text.count("is rebuilt: it is damaged") == 3
    assert run(model, folder) == (CASE["token_ids"], False)
    assert set(folder.iterdir()) == set(entries)


@pytest.mark.parametrize("room", [0, 1000])
def test_a_full_disk_costs_one_warning_and_leaves_no_damaged_entry(tmp_path, caplog, room):
    def double(variant, x):
        return 2 * x

    store, limits = ProgramStore(tmp_path, None), resource.getrlimit(resource.RLIMIT_FSIZE)
    Program(double, store)("kept", np.arange(3))
    (kept,) = tmp_path.iterdir()
    Program(double, store)("cut", np.arange(3))
    (cut,) = set(tmp_path.iterdir()) - {kept}
    cut.write_bytes(cut.read_bytes()[:-100])
    program, whole = Program(double, store), kept.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        results = [program(variant, np.arange(3)).tolist() for variant in ("kept", "cut", "new")]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert results == [[0, 2, 4]] * 3
    assert caplog.text.count("could not be kept") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {kept: whole}


def test_a_disk_with_no_room_for_the_folder_does_not_stop_the_start(tmp_path, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "mkdir", full)
    program = Program(lambda variant, x: 2 * x, ProgramStore(tmp_path / "programs", None))
    assert program("any", np.arange(3)).tolist() == [0, 2, 4]
    assert caplog.text.count("could not be kept") == 1 and "No space left" in caplog.text


@pytest.mark.slow
def test_a_model_of_the_same_shapes_gets_programs_of_its_own(tmp_path):
    first, second = write_tiny_llama(tmp_path / "first"), write_tiny_llama(tmp_path / "second", rope_theta=500.0)
    run(first, tmp_path / "programs")
    tokens, compiled = run(second, tmp_path / "programs")
    assert compiled and tokens != CASE["token_ids"]


def test_the_key_follows_jax_settings_that_change_later(tmp_path):
    store = ProgramStore(tmp_path, None)
    with jax.default_matmul_precision("bfloat16"):
        other = store.key()
    assert other != store.key()


def test_importing_the_kernels_changes_no_key(tmp_path):
    """Mosaic sets environment variables as it is imported, which is during the first compile."""
    key = f"ProgramStore('{tmp_path}', None).key()"
    code = f"from jaxserve.runner.store import *; key = {key}; import jaxserve.kernels.mosaic; assert key == {key}"
    clean = {name: value for name, value in os.environ.items() if not name.startswith("MOSAIC")}
    subprocess.run([sys.executable, "-c", code], check=True, env=clean, cwd=Path(__file__).parents[2])


@pytest.mark.hopper
def test_the_hopper_kernels_load_from_disk(tmp_path):
    model = write_tiny_llama(tmp_path / "model")
    tokens, _ = run(model, tmp_path / "programs", dtype="bfloat16")
    assert run(model, tmp_path / "programs", dtype="bfloat16") == (tokens, False)


def test_a_folder_that_others_can_write_to_is_refused(tmp_path):
    model = write_tiny_llama(tmp_path)
    tmp_path.chmod(0o777)
    with pytest.raises(ValueError, match=r"compile_cache_dir .* no one else may"):
        run(model, tmp_path)
    with pytest.raises(ValueError, match=r"compile_cache_dir .* cannot be made"):
        run(model, model / "config.json")
