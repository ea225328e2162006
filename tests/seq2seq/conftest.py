import functools

import pytest

from jaxserve import LLM
from tests.seq2seq.checkpoints import MODELS

# Few programs, prompts in several chunks, and too few pages for every row at once.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 4, "block_size": 4, "dtype": "float32"}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return functools.cache(lambda name: MODELS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def engines(folders):
    def start(name):
        if name.startswith("whisper"):  # 16 pages for the decoder, and 100 for four clips
            return LLM(folders(name), **SMALL, kv_cache_tokens=464, cross_kv_cache_fraction=100 / 116)
        return LLM(folders(name), **SMALL, kv_cache_tokens=128, max_model_len=64)

    return functools.cache(start)
