"""Checkpoints in folders: the forms that load, and the message for each that does not."""

import json
import pickle

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.models import load_config, load_model
from jaxserve.models.loading import open_model
from jaxserve.runner.forward import Weights
from tests.checkpoints import CONFIG, shard, write_json, write_tiny_llama
from tests.models.stepping import logits_of

INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return write_tiny_llama(tmp_path / "model")


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")


def weights_of(folder, **options):
    return [np.asarray(x) for x in jax.tree.leaves(nnx.state(load_model(folder, **options)))]


def test_the_configuration(folder):
    config = load_config(folder)
    assert (config.vocab_size, config.hidden_size, config.intermediate_size, config.num_layers) == (512, 256, 384, 2)
    assert (config.num_heads, config.num_kv_heads, config.head_dim) == (4, 2, 64)
    assert (config.max_position_embeddings, config.dtype) == (512, "bfloat16")


@pytest.mark.parametrize(
    ("in_config", "in_generation", "expected"),
    [(1, [7, 8, 7], (7, 8)), (1, 0, (0,)), ([1, 2], None, (1, 2)), (None, None, ()), (1, [7, 512], (7,))],
)
def test_end_ids(tmp_path, in_config, in_generation, expected):
    write_json(tmp_path / "config.json", CONFIG | {"eos_token_id": in_config})
    if in_generation is not None:
        write_json(tmp_path / "generation_config.json", {"eos_token_id": in_generation})
    assert load_config(tmp_path).eos_token_ids == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    expected = load_config(folder)
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert load_config(folder) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel.*Choose a checkpoint"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification.*Choose a check"),
        ({"architectures": None, "model_type": "gemma"}, "gemma.*Choose a checkpoint"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised.*Choose the bfloat16"),
        ({"hidden_size": None}, "hidden_size must be an integer"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be an integer"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must be a divisor"),
        ({"head_dim": 63}, "head_dim must be even"),
        ({"hidden_act": "gelu"}, "hidden_act must be"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be an integer"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be"),
        ({"sliding_window": 128}, "sliding_window must be null"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor must be"),
        ({"rope_interleaved": True}, "rope_interleaved must be"),
        ({"rope_theta": 0}, "rope_theta must be"),
        ({"rope_scaling": {"type": "mrope", "factor": 2.0}}, "rope_type of rope_scaling.*'mrope'"),
        ({"rope_parameters": {"rope_type": "su", "factor": 2.0}}, "rope_type of rope_parameters.*'su'"),
        ({"rope_scaling": {"factor": 2.0}}, "rope_type of rope_scaling"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor must be"),
        ({"rope_parameters": {"full_attention": {"rope_type": "linear"}}}, "rope_parameters must be one flat object"),
    ],
    ids=str,
)
def test_a_configuration_that_would_run_wrongly_is_refused(tmp_path, change, message):
    write_json(tmp_path / "config.json", CONFIG | change)
    with pytest.raises(CheckpointError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", INDEX])
@pytest.mark.parametrize("content", [b"", b'{"a": 1,}', b"[]", b"\xff\x00\xfe"])
def test_broken_json_is_named(folder, file, content):
    (folder / file).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"/{file} (is not valid JSON|must hold a JSON object)"):
        load_model(folder)


def test_what_is_not_a_checkpoint(tmp_path, folder):
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        load_model(tmp_path)
    with pytest.raises(CheckpointError, match=r"is a file\. Give the folder"):
        load_model(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="neither a folder nor a hub name"):
        load_model(tmp_path / "absent")


@pytest.mark.parametrize(
    "bad",
    [{"dtype": "int8"}, {"dtype": None}, {"load_format": "pt"}, {"revision": "main"}, {"trust_remote_code": True}],
)
def test_bad_options_are_named(folder, bad):
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        load_model(folder, **bad)


def test_types(folder):
    assert load_model(folder).dtype == ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    exact = weights_of(folder, dtype="float32")
    for dtype in ("bfloat16", jnp.float16, np.dtype("float16")):
        narrow = weights_of(folder, dtype=dtype)
        assert {x.dtype for x in narrow} == {jnp.dtype(dtype)}
        assert all((x == wide.astype(dtype)).all() for x, wide in zip(narrow, exact, strict=True))


def test_loading_shows_progress_and_leaves_stdout_alone(folder, capsys):
    load_model(folder)
    output = capsys.readouterr()
    assert output.out == ""
    assert "Loading weights" in output.err


def test_only_the_shards_that_the_index_names_are_read(folder):
    expected = weights_of(folder)
    shard(folder)
    (folder / "model.safetensors").write_bytes(b"stale")
    (folder / "consolidated.safetensors").write_bytes(b"another layout")
    np.testing.assert_equal(weights_of(folder), expected)


def test_a_missing_shard(folder):
    files = shard(folder)
    (folder / files[1]).unlink()
    with pytest.raises(CheckpointError, match=f"has no {files[1]}, which {INDEX} names. Download"):
        load_model(folder)


def test_a_tensor_in_two_shards(folder):
    first, second, _ = (folder / file for file in shard(folder))
    save_file(load_file(first) | load_file(second), second)
    with pytest.raises(CheckpointError, match="is in both"):
        load_model(folder)


@pytest.mark.parametrize("weight_map", [{UP: "../model.safetensors"}, {UP: "/model.safetensors"}, {UP: "a.bin"}, {}])
def test_a_bad_index(folder, weight_map):
    write_json(folder / INDEX, {"weight_map": weight_map})
    with pytest.raises(CheckpointError, match=r"files inside the checkpoint|has no weight_map"):
        load_model(folder)


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_cut_off_file(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is cut off.*download it again"):
        load_model(folder)


def test_a_git_lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        load_model(folder)


def scales(k, v, value=0.5):
    return {f"model.layers.{i}.self_attn.{name}": np.array(value, np.float32) for i in (0, 1) for name in (k, v)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks the tensor {UP}. Check that config.json"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({UP: np.zeros((256, 384), np.float32)}, rf"{UP} .* shape \[256, 384\], but config.json implies \[384, 256\]"),
        ({UP: np.zeros((384, 256), np.int8)}, f"{UP} .* has the type I8"),
        ({UP: np.zeros((384, 256), ml_dtypes.float8_e4m3fn)}, f"{UP} .* has the type F8_E4M3"),
        ({"model.layers.0.self_attn.q_proj.bias": np.zeros(256, np.float32)}, "q_proj.bias that its model does not"),
        ({"model.layers.0.self_attn.k_scale": np.ones(1, np.float32)}, "lacks model.layers.0.self_attn.v_scale"),
        (scales("k_scale", "v_scale", 0), "k_scale .* must be one positive number"),
        (scales("k_scale", "v_scale", [1, 2]), "k_scale .* must be one positive number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    change_tensors(folder, changes)
    with pytest.raises(CheckpointError, match=message):
        load_model(folder)


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale",) * 2])
def test_each_spelling_of_the_cache_scales(tmp_path, names):
    only_the_cache = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    change_tensors(write_tiny_llama(tmp_path, quantization_config=only_the_cache), scales(*names))
    assert load_model(tmp_path).has_kv_scales


def test_llama_2s_stored_frequencies_are_passed_over(folder):
    expected = weights_of(folder)
    change_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32, np.float32)})
    np.testing.assert_equal(weights_of(folder), expected)


def test_a_stored_head_wins_over_tying_as_in_transformers(folder):
    expected = weights_of(folder)
    write_json(folder / "config.json", CONFIG | {"tie_word_embeddings": True})
    np.testing.assert_equal(weights_of(folder), expected)


def test_a_pickle_is_refused(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(CheckpointError, match=r"unpickling .* can run code\. Convert"):
        load_model(folder)


def test_a_checkpoints_code_is_not_run(folder):
    (folder / "custom.py").write_text("raise SystemExit('the code ran')")
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"auto_map": {"AutoModelForCausalLM": "custom.Model"}})
    with pytest.warns(UserWarning, match="code of its own.*not run"):
        load_model(folder)


def test_dummy_weights_need_only_the_configuration(tmp_path):
    write_json(tmp_path / "config.json", CONFIG)
    logits = logits_of(load_model(tmp_path, load_format="dummy", dtype="float16"), [list(range(20))])
    assert np.isfinite(logits).all()
    assert 0.5 < logits.std() < 2
    assert len(set(logits.argmax(axis=1))) > 5


@pytest.mark.parametrize(("load_format", "quantization"), [("auto", None), ("auto", "int4"), ("dummy", "fp8_static")])
def test_the_outline_has_the_shapes_of_the_weights(tmp_path, load_format, quantization):
    unread = open_model(write_tiny_llama(tmp_path), load_format=load_format, quantization=quantization)
    outline, loaded = Weights(unread.outline()), Weights(unread.load())
    assert outline.structure == loaded.structure
    assert [(x.shape, x.dtype) for x in outline.arrays] == [(x.shape, x.dtype) for x in loaded.arrays]
