"""What is read from an adapter's files, and what is refused. `test_results.py` holds the numbers to PEFT's."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import CheckpointError, InvalidInputError
from jaxserve.adapters import Base, read_adapter, tensorrt
from jaxserve.config import EngineOptions
from tests.adapters.converted import to_tensorrt, write_tensorrt
from tests.checkpoints import write_json
from tests.references.adapters import SAVED

SIZES = {"q": (64, 64), "k": (64, 32), "v": (64, 32), "o": (64, 64), "gate": (64, 128), "up": (64, 128)}
BASE = Base(num_layers=2, sizes=SIZES | {"down": (128, 64)}, joined=False, max_rank=8)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAVED / "plain", tmp_path / "adapter")


def configure(folder, **changes):
    write_json(folder / CONFIG, json.loads((folder / CONFIG).read_bytes()) | changes)


def change_tensors(folder, changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / WEIGHTS)


def test_patterns_give_the_ranks_that_peft_saved():
    adapter = read_adapter(SAVED / "patterns", BASE)
    assert {place: (len(a), scale * len(a)) for place, (a, _, scale) in adapter.factors.items()} == {
        (0, "k"): (6, 9),
        (0, "gate"): (3, 4),
        (0, "down"): (1, 4),
        (1, "k"): (3, 9),
        (1, "o"): (3, 9),
        (1, "gate"): (3, 2.5),
        (1, "down"): (5, 2.5),
    }
    assert (adapter.rank, adapter.factors[0, "k"][0].dtype.name) == (6, "bfloat16")


def test_the_digest_follows_the_content_alone(folder):
    digest = read_adapter(SAVED / "plain", BASE).digest
    harmless = {"lora_dropout": 0.3, "base_model_name_or_path": "x", "init_lora_weights": "gaussian", "notes": "mine"}
    configure(folder, **harmless, target_modules=r".*\.[qv]_proj", loftq_config={"loftq_bits": 4})
    save_file(load_file(folder / WEIGHTS), folder / WEIGHTS, metadata={"step": "9"})
    text = json.dumps(json.loads((folder / CONFIG).read_bytes()), indent=4).replace("\n", "\r\n")
    (folder / CONFIG).write_bytes(text.encode("utf-8-sig"))
    assert read_adapter(folder, BASE).digest == digest
    configure(folder, lora_alpha=17)
    rescaled = read_adapter(folder, BASE).digest
    b = load_file(folder / WEIGHTS)[f"{Q}.lora_B.weight"]
    b[-1, -1] += 1
    change_tensors(folder, {f"{Q}.lora_B.weight": b})
    assert len({digest, rescaled, read_adapter(folder, BASE).digest}) == 3


def test_a_hub_name_is_found_in_the_download_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(SAVED / "plain", (repository := tmp_path / "models--owner--lora") / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    assert read_adapter("owner/lora", BASE, download_dir=tmp_path).digest == read_adapter(SAVED / "plain", BASE).digest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, r"use_dora \(DoRA\)"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "lora_only"}, "bias 'lora_only'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [4]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [4]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": ["mlp.up_proj.weight"]}, "target_parameters"),
        ({"use_qalora": True}, "use_qalora"),
        ({"arrow_config": {"top_k": 3}}, "arrow_config"),
        *(({"init_lora_weights": way}, way) for way in ("pissa", "pissa_niter_4", "olora", "loftq", "corda", "new")),
        ({"peft_type": "IA3"}, "peft_type must be 'LORA'.*'IA3'"),
        ({"r": 4}, "gives it rank 4"),
        ({"r": "8"}, r"Expected `int`, got `str` - at `\$.r`"),
        ({"lora_alpha": float("nan")}, "alpha of model.layers.0"),
        ({"rank_pattern": {"(": 8}}, "rank_pattern has a bad regular expression"),
        ({"target_modules": ["q_proj"]}, "v_proj, which the target_modules"),
        ({"layers_to_transform": 0}, "layers.1.self_attn.q_proj, which the target_modules"),
        ({"target_modules": ["q_proj", "v_proj", "up_proj"]}, "targets model.layers.0.mlp.up_proj"),
    ],
)
def test_settings_are_refused_by_name(folder, changes, message):
    configure(folder, **changes)
    with pytest.raises(CheckpointError, match=f"{folder} cannot be used.*{message}"):
        read_adapter(folder, BASE)


def pair(module, value=1):
    return {f"base_model.model.{module}.lora_{side}.weight": np.full((8, 8), value, np.float32) for side in "AB"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (pair("lm_head"), "tensor base_model.model.lm_head.lora_B"),
        (pair("model.vision_tower.encoder.layers.0.self_attn.q_proj"), "tensor .*vision_tower"),
        (pair("model.layers.0.self_attn.qkv_proj"), "this one has no model.layers.0.self_attn.qkv_proj"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": np.ones((8, 8))}, "lora_embedding_A"),
        ({f"{Q}.lora_magnitude_vector": np.ones(64)}, "lora_magnitude_vector"),
        ({f"{Q}.lora_B.weight": None}, "only one of lora_A and lora_B"),
        ({f"{Q}.lora_B.weight": np.full((64, 8), np.inf, np.float16)}, "q_proj of layer 0 are not all finite"),
        ({f"{Q}.lora_B.weight": np.ones((64, 8), np.int8)}, "has the type I8"),
    ],
)
def test_tensors_are_refused_by_name(folder, changes, message):
    change_tensors(folder, changes)
    with pytest.raises(CheckpointError, match=message):
        read_adapter(folder, BASE)


@pytest.mark.parametrize(
    ("base", "message", "as_tensors"),
    [
        (replace(BASE, num_layers=1), "is for layer 1, and this one has 1 layers", None),
        (replace(BASE, num_layers=3), "another model.*targets model.layers.2", False),
        (replace(BASE, sizes=SIZES | {"v": (64, 16)}), r"has the shape \[32, 8\], and this one needs \[16, 8\]", "640"),
        (replace(BASE, sizes=SIZES | {"q": (64, 96)}), "another model", "must be 1280 values"),
        (replace(BASE, max_rank=7), "has rank 8, but max_lora_rank is 7", None),
    ],
)
def test_an_adapter_must_fit_the_model(base, message, as_tensors):
    with pytest.raises(CheckpointError, match=message):
        read_adapter(SAVED / "plain", base)
    if as_tensors is not False:  # tensors do not say which layers they were meant for
        with pytest.raises(InvalidInputError, match=as_tensors or message):
            tensorrt.from_tensors(*to_tensorrt(SAVED / "plain"), base)


def test_damaged_and_missing_files_are_named(folder):
    whole = (folder / WEIGHTS).read_bytes()
    for damaged in (b"", whole[:100], whole[:-1], b"version https://git-lfs", whole.replace(b"[8,64]", b"[8,64}")):
        (folder / WEIGHTS).write_bytes(damaged)
        with pytest.raises(CheckpointError, match=f"{WEIGHTS} is cut off or damaged"):
            read_adapter(folder, BASE)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="Only safetensors are read"):
        read_adapter(folder, BASE)
    with pytest.raises(CheckpointError, match=f"is a file. Give the folder that holds {CONFIG}"):
        read_adapter(folder / CONFIG, BASE)
    for text, message in (("{", "not valid JSON"), ("[" * 2**19, "nested too deeply"), (" " * 2**21, "over 1 MiB")):
        (folder / CONFIG).write_text(text)
        with pytest.raises(CheckpointError, match=message):
            read_adapter(folder, BASE)
    (folder / CONFIG).unlink()
    with pytest.raises(CheckpointError, match=f"has no {CONFIG}"):
        read_adapter(folder, BASE)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([[8, 0, 1]], "the module in row 0"),
        ([[1, -1, 1]], "layer -1"),
        ([[1, 0, 0]], "the rank in row 0"),
        ([[0, 0, 1], [2, 0, 1]], "row 1 of lora_config is the second for k_proj"),
        ([[1, 0, 1, 1]], "DoRA"),
        ([[1, 0]], "shape of lora_config"),
        ([[1.0, 0, 1]], "type of lora_config"),
    ],
)
def test_bad_tensors_are_refused(config, message):
    with pytest.raises(InvalidInputError, match=message):
        tensorrt.from_tensors(np.zeros((len(config), 192), np.float16), np.array(config), BASE)


def test_a_prefetch_folder_gives_its_tasks(tmp_path):
    write_tensorrt(SAVED / "plain", tmp_path / "07")
    (tmp_path / "notes.txt").touch()
    ((name, path),) = tensorrt.prefetched(tmp_path).items()
    assert name == tensorrt.task_name(7)
    assert read_adapter(path, BASE).digest == tensorrt.from_tensors(*to_tensorrt(SAVED / "plain"), BASE).digest
    np.save(tmp_path / "07" / tensorrt.CONFIG, np.array([{}]))
    with pytest.raises(CheckpointError, match="allow_pickle"):
        read_adapter(path, BASE)
    (tmp_path / "other").mkdir()
    with pytest.raises(InvalidInputError, match="named by a task id"):
        tensorrt.prefetched(tmp_path)


def test_lora_modules_are_taken_in_each_form():
    listed = ["a=x=1", '{"name": "b", "path": "y", "base_model_name": "m"}', {"name": "c", "path": SAVED}]
    for given in (listed, {"a": "x=1", "b": "y", "c": SAVED}):
        options = EngineOptions(model="m", lora_modules=given, max_loras=2)
        assert (options.lora_modules, options.enable_lora) == ({"a": "x=1", "b": "y", "c": str(SAVED)}, True)
    assert not EngineOptions(model="m", lora_modules=[]).enable_lora


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_modules": ["path"]}, "NAME=PATH"),
        ({"lora_modules": ['{"name": "a", "path": "x", "rank": 8}']}, "NAME=PATH"),
        ({"lora_modules": ["a=x", "a=y"]}, "two that are named 'a'"),
        ({"lora_modules": ["a="]}, "the path of 'a'"),
        ({"lora_modules": {"a\nb": "x"}}, "printable"),
        ({"max_loras": 2}, "max_loras needs enable_lora"),
        ({"max_lora_rank": 64}, "max_lora_rank needs enable_lora"),
        ({"max_cpu_loras": 64}, "max_cpu_loras needs enable_lora"),
        ({"enable_lora": True, "max_cpu_loras": 7}, "max_cpu_loras.* from 8"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InvalidInputError, match=message):
        EngineOptions(model="m", **options)


@pytest.mark.slow
def test_reading_needs_no_jax():
    subprocess.run([sys.executable, "-c", "import jaxserve.adapters, sys; sys.exit('jax' in sys.modules)"], check=True)
