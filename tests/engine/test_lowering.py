"""A server's start as on a card, with every program lowered for CUDA and none compiled or run.

It takes the branches that only a GPU takes, so a fault in one shows without a GPU.
"""

import logging

import jax
import jax.experimental.mosaic.gpu as mgpu
import pytest

from jaxserve.config import EngineOptions
from jaxserve.engine import intake
from jaxserve.engine.core import Engine
from jaxserve.kernels import dispatch
from jaxserve.runner import memory
from jaxserve.runner.paging import Paging
from jaxserve.runner.programs import Program
from jaxserve.runner.step import Runner
from tests.checkpoints import of_family, write_tiny_llama
from tests.engine.test_hopper import proposer
from tests.models.dense import Dense
from tests.references import FOLDER
from tests.seq2seq.checkpoints import write_t5, write_whisper
from tests.vision_checkpoints import write_tiny_vision

HOPPER, AMPERE = 9, 8
SIZES = {"dtype": "bfloat16", "kv_cache_tokens": 2048, "max_num_seqs": 4, "max_num_batched_tokens": 8}
FUSED, PLAIN = "fused layers", "layers in XLA"


def family(name, **overrides):
    return lambda folder: write_tiny_llama(folder, **of_family(name, **overrides))


def quantized(name):
    return lambda _: FOLDER / "quantized" / name


@pytest.fixture
def start(monkeypatch, caplog):
    """Gives the start's log, and the text of its programs."""
    texts = []

    def lower(program, variant, args, *_):
        texts.append(program.trace(variant, *args).lower(lowering_platforms=("cuda",)).as_text())

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(memory, "device_stats", lambda: {"bytes_limit": 60 * memory.GIB, "bytes_in_use": 0})
    monkeypatch.setattr(Program, "_load_or_build", lower)
    monkeypatch.setattr(Runner, "rehearse", lambda *_, **__: None)
    monkeypatch.setattr(Paging, "read", lambda *_: None)  # it pins the host's tier by running a program

    def started(folder, generation=HOPPER, **options):
        monkeypatch.setattr(dispatch, "_generation", lambda: generation)
        monkeypatch.setattr(mgpu.utils, "_infer_arch", lambda: (generation, 0))
        options = EngineOptions(model=folder, **SIZES | options)
        with caplog.at_level(logging.INFO, "jaxserve"):
            Engine(options, intake.tokenizer_for(options), warm=True).close()
        assert f": {'hopper' if generation == HOPPER else 'ampere'} attention" in caplog.text
        assert any("@mosaic_gpu" in text for text in texts)
        return caplog.text

    yield started
    jax.clear_caches()  # what was traced for a card must not serve a later test


CASES = {
    "llama": (write_tiny_llama, {"max_num_batched_tokens": 192}, FUSED),
    "mistral": (family("mistral", sliding_window=32), {}, FUSED),
    "qwen2": (family("qwen2"), {}, FUSED),
    "qwen3": (family("qwen3"), {}, FUSED),
    "phi3": (family("phi3", partial_rotary_factor=0.5), {}, PLAIN),
    "sinks": (write_tiny_llama, {"max_attention_window_size": 32, "sink_token_length": 4}, FUSED),
    "fp8": (write_tiny_llama, {"quantization": "fp8", "kv_cache_dtype": "fp8"}, FUSED),
    "int4 with adapters": (write_tiny_llama, {"quantization": "int4", "enable_lora": True}, FUSED),
    "adapters": (write_tiny_llama, {"enable_lora": True, "max_num_batched_tokens": 192}, FUSED),
    "awq": (quantized("awq_g128"), {"skip_tokenizer_init": True}, FUSED),
    "activation order": (quantized("gptq_ordered"), {"skip_tokenizer_init": True}, FUSED),
    "differing orders": (quantized("autogptq_own_orders"), {"skip_tokenizer_init": True}, PLAIN),
    "streamed": (write_tiny_llama, {"gpu_weights_percent": 0.5, "enable_lora": True}, FUSED),
    "host tier": (write_tiny_llama, {"kv_cache_host_memory_bytes": 2**24}, FUSED),
    "soft prompts": (write_tiny_llama, {"max_prompt_embedding_table_size": 8}, FUSED),
    "mesh": (write_tiny_llama, {"tensor_parallel_size": 2, "enable_lora": True}, PLAIN),
    "deterministic": (write_tiny_llama, {"deterministic": True, "max_num_batched_tokens": 192}, FUSED),
    "smolvlm": (write_tiny_vision, {}, FUSED),
    "llava": (lambda folder: write_tiny_vision(folder, "llava"), {}, FUSED),
    "whisper": (write_whisper, {}, PLAIN),
    "t5": (write_t5, {}, PLAIN),
}


@pytest.mark.slow
@pytest.mark.parametrize(("write", "options", "layers"), CASES.values(), ids=CASES)
def test_on_hopper(start, tmp_path, write, options, layers):
    log = start(write(tmp_path), **options)
    assert (PLAIN in log) == (layers == PLAIN) and layers in log


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mistral", "int4 with adapters", "smolvlm", "t5"])
def test_on_ampere(start, tmp_path, case):
    write, options, _ = CASES[case]
    assert PLAIN in start(write(tmp_path), AMPERE, **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "lookahead", "draft_model", "medusa", "eagle3"])
def test_with_drafts(start, tiny_folder, tmp_path, method):
    config = {"method": method, "num_speculative_tokens": 3}
    config |= proposer(method, tmp_path, Dense(tiny_folder), tiny_folder)
    assert FUSED in start(tiny_folder, speculative_config=config, max_num_batched_tokens=32)
