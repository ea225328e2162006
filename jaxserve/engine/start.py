"""Turns options into a runner with its weights and cache."""

from typing import Any

import jax

from jaxserve import models
from jaxserve.config import EngineInfo, EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.runner import memory
from jaxserve.runner.step import Runner
from jaxserve.text.tokenizer import Tokenizer


def start(options: EngineOptions, tokenizer: Tokenizer | None) -> tuple[Runner, EngineInfo]:
    source: dict[str, Any] = {"revision": options.revision, "download_dir": options.download_dir}
    config = models.load_config(options.model, **source)
    wanted_length = memory.wanted_length(options, config.max_position_embeddings)
    ends = {*config.eos_token_ids, tokenizer.eos_token_id if tokenizer else None}
    eos_token_ids = tuple(sorted(token for token in ends if token is not None and 0 <= token < config.vocab_size))
    gpu = jax.default_backend() == "gpu"
    if options.attention_backend not in ("auto", "xla") and not gpu:
        raise InvalidInputError(f"attention_backend {options.attention_backend!r} needs a GPU, and JAX has none")
    max_rows = options.max_num_seqs or (256 if gpu else 32)
    max_tokens = options.max_num_batched_tokens or (2048 if gpu else 256)

    callers_bytes = memory.bytes_in_use()
    model = models.load_model(
        options.model, dtype=options.dtype, load_format=options.load_format, quantization=options.quantization, **source
    )
    runner = Runner(model, options, tokenizer, max_rows=max_rows, max_tokens=max_tokens, eos_token_ids=eos_token_ids)

    def make_cache(num_pages: int) -> Any:
        return models.make_cache(
            model,
            num_pages=num_pages,
            page_size=options.block_size,
            dtype=options.kv_cache_dtype,
            implementation=options.attention_backend,
        )

    num_pages = memory.count_pages(
        options, runner, make_cache, max_model_len=wanted_length, max_rows=max_rows, callers_bytes=callers_bytes
    )
    max_model_len = memory.fitted_length(options, wanted_length, num_pages * options.block_size)
    cache = make_cache(num_pages)
    runner.attach(cache, max_model_len)
    return runner, EngineInfo(
        model=options.model,
        dtype=jax.numpy.dtype(model.dtype).name,
        quantization=model.quantization,
        device=jax.local_devices()[0].device_kind,
        attention=cache.implementation,
        vocab_size=config.vocab_size,
        eos_token_ids=eos_token_ids,
        max_model_len=max_model_len,
        max_num_seqs=max_rows,
        max_num_batched_tokens=max_tokens,
        block_size=options.block_size,
        kv_cache_tokens=num_pages * options.block_size,
    )
