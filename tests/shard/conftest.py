import math

import pytest
from safetensors.numpy import load_file, save_file

from tests.checkpoints import SPECIAL_TOKENS, write_tiny_llama
from tests.server.harness import QUICK_COMPILES
from tests.shard.router import Shard

SHAPE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "max_position_embeddings": 2048}
POISON = "\a"  # its embedding is NaN
CARD_BYTES = (512 + 76) << 20  # the first 512 MiB are left for the allocator's fragments


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("shard"), **SHAPE)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][len(SPECIAL_TOKENS) + ord(POISON)] = math.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="package")
def shard(model):
    """On the CPU, with four rows and a card's memory figures."""
    variables = {"FAKE_CARD_BYTES": str(CARD_BYTES), "JAX_PLATFORMS": "cpu", "JAX_LOG_COMPILES": "1"}
    with Shard(model, "--max-num-seqs=4", **QUICK_COMPILES, **variables) as shard:
        yield shard
