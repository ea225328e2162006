"""Writes tiny SmolVLM and LLaVA checkpoints, and pictures to show them. The same arguments give the same files."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.checkpoints import (
    CONFIG,
    END_OF_TURN,
    EOS,
    TOKENIZER_SIZE,
    of_family,
    tiny_tensors,
    write_json,
    write_tokenizer,
)

IMAGE = TOKENIZER_SIZE  # the placeholder's id
# <row_2_col_2> is missing, so it takes several tokens, as all such labels do in the first SmolVLM.
IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_1_col_2>"]
IMAGE_TOKENS += ["<row_2_col_1>", "<end_of_utterance>"]
# Like LLaVA's, it writes no BOS and prints nothing for a content that is a string.
PARTS_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %} {{ part.text }}{% endif %}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)

_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
_SMOLVLM = {
    "model_type": "idefics3",
    "architectures": ["Idefics3ForConditionalGeneration"],
    "image_token_id": IMAGE,
    "scale_factor": 5,
    # Two pixels are left over, as six are in SmolVLM 2B. With most other grids, transformers 5.17 rounds patches into
    # the wrong positions in bfloat16, and its error would be no bar for ours.
    "vision_config": _TOWER | {"image_size": 47, "patch_size": 3},
}
_SPLITTING = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 94},
    "max_image_size": {"longest_edge": 47},
}
_LLAVA = {
    "model_type": "llava",
    "architectures": ["LlavaForConditionalGeneration"],
    "image_token_index": IMAGE,
    "vision_config": _TOWER | {"num_hidden_layers": 3, "image_size": 28, "patch_size": 7},
}
_CROPPING = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 30}, "crop_size": 28}
_SIGLIP = {"model_type": "siglip_vision_model", "hidden_size": 144, "num_hidden_layers": 2}  # heads of 72, as so400m's
# How the names of the language model, its head, the tower and the projector start.
_SMOLVLM_NAMES = ("model.text_model.", "", "model.vision_model.", "model.connector.")
_OLD_NAMES = ("language_model.model.", "language_model.", "vision_tower.vision_model.", "multi_modal_projector.")
_NEW_NAMES = ("model.language_model.", "", "model.vision_tower.vision_model.", "model.multi_modal_projector.")

# config.json, the language model's family and overrides, the image processor, and the tensors' names.
MODELS = {
    "smolvlm": (_SMOLVLM, of_family("llama"), _SPLITTING, _SMOLVLM_NAMES),
    "llava": (_LLAVA, of_family("llama"), _CROPPING, _OLD_NAMES),
    "smolvlm2_whole": (
        _SMOLVLM | {"model_type": "smolvlm", "architectures": ["SmolVLMForConditionalGeneration"], "scale_factor": 3},
        of_family("llama"),
        _SPLITTING | {"do_image_splitting": False, "image_mean": [0.4, 0.5, 0.6], "resample": 2},
        _SMOLVLM_NAMES,
    ),
    "llava_siglip_qwen2": (
        _LLAVA
        | {"vision_config": _LLAVA["vision_config"] | _SIGLIP}
        | {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"},
        of_family("qwen2"),
        {"image_processor_type": "SiglipImageProcessor", "size": {"height": 28, "width": 28}},
        (*_OLD_NAMES[:2], "vision_tower.", _OLD_NAMES[3]),  # as transformers 5 saves them
    ),
    "llava_layers_mistral": (
        _LLAVA
        | {"vision_feature_layer": [0, -1, 1], "vision_feature_select_strategy": "full"}
        | {"multimodal_projector_bias": False, "projector_hidden_act": "silu"},
        of_family("mistral", sliding_window=28),
        _CROPPING | {"image_processor_type": "LlavaImageProcessor", "do_pad": True},
        _NEW_NAMES,
    ),
}


def write_tiny_vision(folder, name="smolvlm", **config_overrides):
    """Writes one of `MODELS` with its tokenizer and processor, and returns the folder."""
    config, family, image_processor, (language, head, tower, projector) = MODELS[name]
    folder = write_tokenizer(Path(folder))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(IMAGE_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))

    text = CONFIG | family | {"hidden_size": 128}
    tensors = {
        head + key if key.startswith("lm_head") else language + key.removeprefix("model."): x
        for key, x in tiny_tensors(text).items()
    }
    tensors |= _vision_tensors(config, text["hidden_size"], tower, projector)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_json(folder / "config.json", config | {"text_config": text, "pad_token_id": EOS} | config_overrides)
    write_json(folder / "generation_config.json", {"eos_token_id": [EOS, END_OF_TURN]})

    vision = config["vision_config"]
    if config["model_type"] == "llava":
        processor = {"processor_class": "LlavaProcessor", "patch_size": vision["patch_size"]}
        processor["vision_feature_select_strategy"] = config.get("vision_feature_select_strategy", "default")
        processor["num_additional_image_tokens"] = int("model_type" not in vision)
    else:
        processor = {"processor_class": "Idefics3Processor", "image_seq_len": (15 // config["scale_factor"]) ** 2}
    if name in ("smolvlm", "llava"):  # as transformers 4 saved them
        write_json(folder / "preprocessor_config.json", image_processor)
        write_json(folder / "chat_template.json", {"chat_template": PARTS_TEMPLATE})
    else:
        processor["image_processor"] = image_processor
        (folder / "chat_template.jinja").write_text(PARTS_TEMPLATE)
    write_json(folder / "processor_config.json", processor)
    return folder


def change_json(path, **changes):
    write_json(path, json.loads(Path(path).read_bytes()) | changes)


def picture(seed, width=90, height=70):
    """Blocks of colour with noise on them, so that it differs from any shifted or resized version of itself."""
    random = np.random.RandomState(seed)
    blocks = random.randint(0, 200, (height // 9 + 1, width // 9 + 1, 3)).repeat(9, 0).repeat(9, 1)
    return Image.fromarray((blocks[:height, :width] + random.randint(0, 56, (height, width, 3))).astype(np.uint8))


def _vision_tensors(config, output, tower, projector):
    random, vision, tensors = np.random.RandomState(1), config["vision_config"], {}
    hidden, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    is_llava = config["model_type"] == "llava"
    clip = is_llava and "model_type" not in vision

    def linear(name, outputs, *inputs, gain=1.0, bias=True):
        tensors[f"{name}.weight"] = random.standard_normal((outputs, *inputs)) * gain / np.sqrt(np.prod(inputs))
        if bias:
            tensors[f"{name}.bias"] = random.standard_normal(outputs) * 0.1 * gain

    def norm(name):
        tensors[f"{name}.weight"] = random.uniform(0.5, 1.5, hidden)
        tensors[f"{name}.bias"] = random.standard_normal(hidden) * 0.1

    linear(f"{tower}embeddings.patch_embedding", hidden, 3, patch, patch, bias=not clip)
    positions = (vision["image_size"] // patch) ** 2 + clip
    linear(f"{tower}embeddings.position_embedding", positions, hidden, gain=3, bias=False)
    if clip:
        tensors[f"{tower}embeddings.class_embedding"] = random.standard_normal(hidden)
        norm(f"{tower}pre_layrnorm")
    for layer in range(vision["num_hidden_layers"]):
        at = f"{tower}encoder.layers.{layer}"
        norm(f"{at}.layer_norm1")
        norm(f"{at}.layer_norm2")
        for part, gain in (("q", 1.5), ("k", 1.5), ("v", 1), ("out", 1)):
            linear(f"{at}.self_attn.{part}_proj", hidden, hidden, gain=gain)
        linear(f"{at}.mlp.fc1", inner, hidden)
        linear(f"{at}.mlp.fc2", hidden, inner)
    norm(f"{tower}post_layernorm")
    if is_llava:
        taps, bias = np.size(config.get("vision_feature_layer", -2)), config.get("multimodal_projector_bias", True)
        linear(f"{projector}linear_1", output, hidden * taps, bias=bias)
        linear(f"{projector}linear_2", output, output, gain=0.3, bias=bias)
    else:
        inputs = hidden * config["scale_factor"] ** 2
        linear(f"{projector}modality_projection.proj", output, inputs, gain=0.3, bias=False)
    if is_llava and not clip:  # one tensor of SigLIP's pooling, which LLaVA never runs
        tensors[f"{tower}head.probe"] = random.standard_normal((1, 1, hidden))
    return {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}
