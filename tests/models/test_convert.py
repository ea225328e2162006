"""`jaxserve convert`: what it writes loads as the original does, and a failure leaves nothing behind."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jaxserve import LLM, SamplingParams
from jaxserve.config import QUANTIZATIONS
from jaxserve.convert import write_converted
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.models import converted, load_model
from tests.checkpoints import write_json, write_tiny_llama
from tests.models import rounding
from tests.models.dense import dense_logits
from tests.models.stepping import logits_of
from tests.models.test_loading import change_tensors, scales
from tests.models.test_quant import AUTO_FP8, needs_exact_sums, write_fp8

VERSION_1 = Path(__file__).parent / "version_1"


@pytest.fixture
def model(tmp_path):
    return write_tiny_llama(tmp_path / "model", num_hidden_layers=1)


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(VERSION_1 / "int4", tmp_path / "stored"))


def assert_same(model, expected):
    (arrays, tree), (expected_arrays, expected_tree) = (jax.tree.flatten(nnx.state(m)) for m in (model, expected))
    assert (tree, model.quantization) == (expected_tree, expected.quantization)
    for array, wanted in zip(arrays, expected_arrays, strict=True):
        assert (array.dtype, array.shape, array.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


@pytest.mark.parametrize("quantization", [None, *QUANTIZATIONS])
def test_it_loads_bit_for_bit_as_the_original_does(tmp_path, quantization):
    model = write_tiny_llama(tmp_path / "model", attention_bias=True, tie_word_embeddings=quantization == "int8")
    change_tensors(model, scales("k_proj.k_scale", "v_proj.v_scale"))
    if quantization == "fp8_static":
        rounding.add_input_scales(model)
    write_converted(model, tmp_path / "out", quantization=quantization, with_tokenizer=False)
    for dtype in ("float32", "bfloat16"):
        assert_same(
            load_model(tmp_path / "out", dtype=dtype), load_model(model, dtype=dtype, quantization=quantization)
        )


def test_a_published_fp8_checkpoint_is_kept_as_it_is(tmp_path):
    write_fp8(tmp_path / "model", AUTO_FP8)
    write_converted(tmp_path / "model", tmp_path / "out", with_tokenizer=False)
    assert_same(load_model(tmp_path / "out"), load_model(tmp_path / "model"))


def test_an_unquantised_folder_is_plain_orbax_and_can_be_quantised_later(model, tmp_path):
    import orbax.checkpoint as ocp

    (out := tmp_path / "an empty földer").mkdir(0o700)
    write_converted(model, out, with_tokenizer=False)
    assert out.stat().st_mode & 0o777 == 0o700
    np.testing.assert_equal(ocp.PyTreeCheckpointer().restore(out / "weights"), load_file(model / "model.safetensors"))
    assert_same(load_model(out, quantization="int8"), load_model(model, quantization="int8"))


@pytest.mark.slow
def test_the_command_gives_a_folder_with_the_same_tokens(model, tmp_path):
    command = [sys.executable, "-m", "jaxserve", "convert", model, tmp_path / "new/out", "--quantization=int4"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    options = {"dtype": "float32", "kv_cache_tokens": 32, "max_num_batched_tokens": 2, "max_num_seqs": 1}
    with LLM(tmp_path / "new/out", **options) as llm:
        (result,) = llm.chat([{"role": "user", "content": "the"}], SamplingParams(max_tokens=6, temperature=0))
    tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
    assert dense_logits(model, tokens[:-1], rounding.multiplier("int4"))[-6:].argmax(1).tolist() == tokens[-6:]


@pytest.mark.parametrize("quantization", ["fp8_static", "int8", "int4"])
def test_version_1_still_opens(quantization):
    """Never write these folders again: they stand for the ones that users keep."""
    needs_exact_sums(quantization)
    recorded = json.loads((VERSION_1 / "logits.json").read_text())
    logits = logits_of(load_model(VERSION_1 / quantization, dtype="float32"), [recorded["tokens"]])
    np.testing.assert_allclose(logits[-1], recorded[quantization], atol=0.001)


@pytest.mark.parametrize("option", [{"quantization": "int8"}, {"quantization": "fp8"}, {"load_format": "safetensors"}])
def test_an_option_that_conflicts_is_refused(option):
    with pytest.raises(InvalidInputError, match=f"{next(iter(option))} is .*, but"):
        load_model(VERSION_1 / "fp8_static", **option)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "tensors": "of a new kind"}, "format version 2.*Upgrade jaxserve"),
        ({"version": "1"}, r"jaxserve\.json is damaged"),
        ({"quantization": "int3"}, r"jaxserve\.json is damaged"),
        ({"quantization": "int8"}, "has the shape"),
        ({"tensors": {}}, "has no such weights"),
    ],
)
def test_a_wrong_manifest(stored, change, message):
    write_json(stored / "jaxserve.json", json.loads((stored / "jaxserve.json").read_text()) | change)
    with pytest.raises(CheckpointError, match=message):
        load_model(stored)


@pytest.mark.parametrize(
    "lost", ["jaxserve.json", "generation_config.json", "weights", "weights/manifest.ocdbt", "weights/ocdbt.process_0"]
)
def test_a_part_that_is_lost(stored, tmp_path, lost):
    (stored / lost).rename(tmp_path / "lost")
    with pytest.raises(CheckpointError, match="Copy the folder again"):
        load_model(stored)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_damaged_values(stored, damage):
    path = max((stored / "weights/ocdbt.process_0/d").iterdir(), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[100] ^= 1
    path.write_bytes(content if damage == "flipped" else content[:100])
    with pytest.raises(CheckpointError, match=r"damaged.*Copy the folder again"):
        load_model(stored)


def test_it_loads_by_any_path(stored, tmp_path):
    moved = stored.rename(tmp_path / "llama[int4]")
    assert_same(load_model(moved / "weights" / ".."), load_model(VERSION_1 / "int4"))


@pytest.mark.parametrize("out", ["llama[int8]/out", "a\\b"])
def test_a_path_that_orbax_would_get_wrong_is_refused(model, tmp_path, out):
    with pytest.raises(InvalidInputError, match="Convert to another place"):
        write_converted(model, tmp_path / out)


def test_weights_that_cannot_be_read_back_are_a_failure(tmp_path):
    (folder := tmp_path / "llama[int8]" / "out").mkdir(parents=True)  # here Orbax skips its last step, and only warns
    with pytest.raises(OSError, match="could not be read back"):
        converted.write_weights(folder, {"weight": np.ones(4, np.float32)}, None)


def test_nothing_that_exists_is_overwritten(model, tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in model.iterdir()}
    for out in (model, model / "config.json"):
        with pytest.raises(InvalidInputError, match="overwrites nothing"):
            write_converted(model, out)
    assert {path: path.read_bytes() for path in model.iterdir()} == before
    # Nor is a folder that appears while the model is being written.
    monkeypatch.setattr(converted, "write_weights", lambda *_: shutil.copytree(model, tmp_path / "out"))
    with pytest.raises(CheckpointError, match="could not be written"):
        write_converted(model, tmp_path / "out", with_tokenizer=False)
    assert (tmp_path / "out/model.safetensors").is_file()


@pytest.mark.parametrize(
    ("failure", "options", "message"),
    [
        ("full disk", {}, "out could not be written.*File too large"),
        ("Ctrl-C", {}, None),
        (None, {"with_tokenizer": True}, "has no tokenizer.json"),
        (None, {"quantization": "fp8_static"}, "has no .*input_scale"),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax abandons its other writes
def test_a_failure_leaves_nothing(model, tmp_path, monkeypatch, failure, options, message):
    write_weights = converted.write_weights

    def fail(*arguments):
        if failure == "Ctrl-C":
            signal.raise_signal(signal.SIGINT)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if failure == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            write_weights(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(converted, "write_weights", fail)
    (model / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError if message else KeyboardInterrupt, match=message):
        write_converted(model, tmp_path / "out", **{"with_tokenizer": False} | options)
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("step", [(shutil, "copyfile"), (Path, "write_text"), (os, "fsync"), (Path, "rename")])
def test_a_disk_that_fills_at_any_other_step_costs_the_user_nothing(model, tmp_path, monkeypatch, step):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def everything():
        return {path: path.is_dir() or path.read_bytes() for path in tmp_path.rglob("*")}

    (tmp_path / "out").mkdir()
    before = everything()
    monkeypatch.setattr(*step, full)
    with pytest.raises(CheckpointError, match=r"out could not be written.*No space left"):
        write_converted(model, tmp_path / "out", with_tokenizer=False)
    assert everything() == before
