"""The inputs whose answers `record_vision.py` wrote to vision.json and smolvlm.json."""

import importlib

import numpy as np
from PIL import Image

from tests.vision_checkpoints import picture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Each text with its pictures' seeds and sizes: wide, tall, small and square.
CASES = [
    ("<image> What is it?", [(0, 90, 70)]),
    ("Look at<image><image> and then at <image>", [(1, 31, 120), (2, 11, 5), (3, 64, 64)]),
    ("The people who first came down to the water", []),
]
SOFT_IDS = [0, 512, 513, 514, 300, 301, 515, 512, 516, 516, 302]  # from 512 on, the rows of `table`
# As the config.json of llava-1.5 has it: transformers' defaults stand for the rest.
SPARSE = {
    "model_type": "llava",
    "architectures": ["LlavaForConditionalGeneration"],
    "torch_dtype": "float16",
    "vision_config": {"hidden_size": 1024, "image_size": 336, "num_attention_heads": 16, "patch_size": 14},
    "text_config": {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "vocab_size": 32064},
}


def prompt_of(case):
    text, pictures = case
    return {"prompt": text, "multi_modal_data": {"image": [picture(*each) for each in pictures]}}


def conversation(part=lambda image: {"type": "image", "image": image}):
    def text(words):
        return {"type": "text", "text": words}

    return [
        {"role": "user", "content": [part(picture(4, 40, 20)), text("what is this")]},
        {"role": "assistant", "content": [text("water")]},
        {"role": "user", "content": [text("and"), part(picture(5, 20, 40)), text("this")]},
    ]


def table(rows=5):
    return (np.random.RandomState(0).standard_normal((rows, 128)) * 0.3).astype(np.float32)


def photograph_chat():
    """A portrait of Grace Hopper, from matplotlib's sample data."""
    from matplotlib import cbook

    image = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this photograph."}]
    return [{"role": "user", "content": parts}]


def their_image_processor(name, **changes):
    """It needs no PyTorch. transformers 5.17 gives SmolVLM's only from its own module."""
    from transformers import ImageProcessingMixin

    settings = ImageProcessingMixin.get_image_processor_dict(name)[0] | changes
    kind = settings["image_processor_type"]
    model = kind.removesuffix("ImageProcessor").lower()
    module = importlib.import_module(f"transformers.models.{model}.image_processing_pil_{model}")
    return getattr(module, kind + "Pil").from_dict(settings)
