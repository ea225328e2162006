"""Servers of the fake engine, which repeats each prompt, that pose as models with an encoder."""

import pytest

from tests.checkpoints import write_json
from tests.seq2seq.checkpoints import write_t5
from tests.server.fake_engine import save_adapter
from tests.server.harness import Server
from tests.vision_checkpoints import IMAGE, write_tiny_vision

PROCESSOR = {"image_token_id": IMAGE, "side": 28, "resample": 3, "rescale_factor": 1 / 255, "max_items_per_image": 1}
PROCESSOR |= {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
PROCESSOR |= {"longest_edge": None, "split": False, "pad_color": None, "shortest_edge": 30, "size": None}
TOWER = {"kind": "llava", "cross": False, "dtype": "uint8", "shape": [28, 28, 3], "length": 16, "settings": PROCESSOR}
READER = {"kind": "t5", "cross": True, "dtype": "int32", "shape": [16], "length": 16, "ragged": True}


def _served(folder, *flags):
    with Server(folder, *flags) as server:
        yield server.ready()
        server.wait_until_idle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def llava(tmp_path_factory):
    """Its adapter "up" adds 1 to every token id. The host's cache holds two adapters."""
    folder = write_tiny_vision(tmp_path_factory.mktemp("llava"), "llava")
    sizes = {"hidden_size": 8, "encoder_pages": 64, "max_num_images": 2, "max_prompt_embedding_table_size": 32}
    write_json(folder / "engine-info.json", sizes | {"encoder": TOWER})
    flags = f"--lora-modules=up={save_adapter(folder / 'up', 1)}", "--max-loras=1", "--max-cpu-loras=2"
    limits = "--max-model-len=200", "--max-request-bytes=20000", "--max-media-bytes=200000"
    yield from _served(folder, *flags, *limits, "--api-server-count=2")


@pytest.fixture(scope="package")
def t5(tmp_path_factory):
    folder = write_t5(tmp_path_factory.mktemp("t5"))
    write_json(folder / "engine-info.json", {"encoder": READER | {"settings": {"start": 0}}, "encoder_pages": 8})
    yield from _served(folder, "--max-model-len=16", "--max-input-tokens=12")
