"""Opening SmolVLM and LLaVA checkpoints. tests/engine/test_images.py has their answers."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jaxserve.errors import CheckpointError
from jaxserve.models import load_config, load_model
from jaxserve.models.kinds import open_model
from tests.checkpoints import shard, write_json
from tests.kernels.test_dispatch import lowered_for_cuda
from tests.references import load_reference, vision
from tests.vision_checkpoints import change_json, picture, write_tiny_vision


def assert_outlined(unread):
    outline, model = unread.outline(), unread.load()
    (graph, shapes), (loaded_graph, arrays) = nnx.split(outline), nnx.split(model)
    assert graph == loaded_graph
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(shapes)] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(arrays)
    ]
    return model


def test_a_sparse_text_config_has_transformers_defaults(tmp_path):
    for family, sizes in load_reference("vision")["sparse"].items():
        text = vision.SPARSE["text_config"] if family == "llama" else {"model_type": family}
        write_json(tmp_path / "config.json", vision.SPARSE | {"text_config": text, "image_token_index": 7})
        config = load_config(tmp_path)
        ours = config.vocab_size, config.hidden_size, config.intermediate_size, config.num_layers, config.num_heads
        assert [*ours, config.num_kv_heads] == sizes
        assert config.dtype == "float16"


def test_config_json_alone_outlines_llava_15(tmp_path):
    write_json(tmp_path / "config.json", vision.SPARSE)
    encoder = open_model(tmp_path, load_format="dummy").outline().encoder_info
    assert (encoder.shape, encoder.length, encoder.settings["max_items_per_image"]) == ((336, 336, 3), 576, 1)


@pytest.mark.slow
@pytest.mark.parametrize("tower", [{}, {"model_type": "siglip_vision_model", "hidden_size": 1152, "image_size": 384}])
def test_a_full_size_tower_lowers_to_the_hopper_kernels(tmp_path, monkeypatch, tower):
    write_json(tmp_path / "config.json", vision.SPARSE | {"vision_config": vision.SPARSE["vision_config"] | tower})
    model = open_model(tmp_path, load_format="dummy", dtype="bfloat16").outline()
    tiles, lengths = np.zeros((3, *model.encoder_info.shape), np.uint8), np.ones(3, np.int32)
    text = lowered_for_cuda(monkeypatch, "hopper", lambda model: model.encode(tiles, lengths, "hopper"), model)
    assert "custom_call @mosaic_gpu" in text


def test_only_the_language_part_is_quantised(tmp_path):
    folder = write_tiny_vision(tmp_path, "llava")
    shard(folder)
    model = assert_outlined(open_model(folder, quantization="int8"))
    assert np.dtype(np.int8) in {x.dtype for x in jax.tree.leaves(nnx.state(model.layers))}
    assert {x.dtype for x in jax.tree.leaves(nnx.state(model.tower))} == {np.dtype(np.float32)}
    assert len(model.tower.layers) == 2  # the third is never read


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_random_weights_encode(tmp_path, name):
    (write_tiny_vision(tmp_path, name) / "model.safetensors").unlink()
    model = assert_outlined(open_model(tmp_path, load_format="dummy", quantization="int4"))
    encoder = model.encoder_info
    tiles = np.stack([picture(seed, *encoder.shape[:2]) for seed in range(2)])
    output = nnx.jit(type(model).encode)(model, tiles, np.array([encoder.length] * 2))
    assert output.shape == (2, encoder.length, 128)
    assert np.isfinite(output).all() and not np.allclose(*output)


@pytest.mark.parametrize("where", ["top", "text_config"])
def test_a_head_may_be_tied(tmp_path, where):
    folder = write_tiny_vision(tmp_path, "llava")
    tensors = load_file(folder / "model.safetensors")
    del tensors["language_model.lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"lacks the tensor lm_head\.weight"):
        open_model(folder)
    config = json.loads((folder / "config.json").read_bytes())
    config.get(where, config)["tie_word_embeddings"] = True
    write_json(folder / "config.json", config)
    assert load_model(folder).head is None


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("llava", "config", {"model_type": "llava_next"}, "llava_next.*Mistral.*SmolVLM.*LLaVA.*Whisper.*T5"),
        ("llava", "config", {"architectures": ["LlavaLlamaForCausalLM"]}, "LlavaLlamaForCausalLM.*llava-hf"),
        ("llava", "config", {"text_config": {"model_type": "gemma"}}, "model_type of text_config.*'gemma'"),
        ("llava", "config", {"vision_config": {"model_type": "pixtral"}}, "model_type of vision_config.*'pixtral'"),
        ("llava", "config", {"vision_feature_layer": -5}, "vision_feature_layer must be an integer from -4 to 3"),
        ("llava", "config", {"vision_feature_select_strategy": "cls"}, "vision_feature_select_strategy"),
        ("llava", "config", {"image_token_index": 512}, "image_token_id must be"),
        ("llava", "config", {"multimodal_projector_bias": False}, "linear_1.bias.*does not use"),
        ("llava", "preprocessor_config", {"crop_size": 30}, "crop_size must be the tower's.*preprocessor_config.json"),
        ("llava", "preprocessor_config", {"do_center_crop": False}, "size must be the tower's"),
        ("llava", "preprocessor_config", {"image_processor_type": "BitImageProcessor"}, "image_processor_type"),
        ("smolvlm", "config", {"scale_factor": 4}, "scale_factor must be a divisor of the 15"),
        ("smolvlm", "config", {"scale_factor": 3}, "modality_projection.proj.weight.*has the shape"),
        ("smolvlm", "preprocessor_config", {"do_resize": False}, "do_resize"),
        ("smolvlm", "preprocessor_config", {"image_std": [1, 0, 1]}, "image_std"),
        ("smolvlm", "preprocessor_config", None, "has no preprocessor_config.json"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, file, change, message):
    path = write_tiny_vision(tmp_path, name) / f"{file}.json"
    change_json(path, **change) if change else path.unlink()
    with pytest.raises(CheckpointError, match=message):
        open_model(tmp_path)
