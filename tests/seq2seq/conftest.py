import functools

import pytest

from jaxserve import LLM
from tests.seq2seq.checkpoints import MODELS

# Few programs, prompts in several chunks, and too few pages for every row at once.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 2, "block_size": 4, "dtype": "float32"}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return functools.cache(lambda name: MODELS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def engines(folders):
    def start(name):
        if name.startswith("whisper"):  # 12 pages for the decoder, and 100 for four clips
            return LLM(folders(name), **SMALL, kv_cache_tokens=448, cross_kv_cache_fraction=100 / 112)
        return LLM(folders(name), **SMALL, kv_cache_tokens=192, cross_kv_cache_fraction=0.75, max_model_len=48)

    return functools.cache(start)
