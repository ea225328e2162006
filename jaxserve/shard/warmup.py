"""Warmup: sizes the cache beside the router's largest step, compiles for it, and runs the router's batch as proof."""

import logging
from dataclasses import replace

from jaxserve import checks
from jaxserve.config import EngineInfo, EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.runner import memory
from jaxserve.shard import generate_pb2 as pb
from jaxserve.shard.batches import Batches
from jaxserve.shard.requests import prompt_of, slots_needed
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger("jaxserve")

_CPU_STEP_TOKENS = 256  # larger steps are no faster there, and each size must be compiled
_PROOF_TOKENS = 2  # one from the prompt's step, and one from a decoding step


def engine_options(options: EngineOptions, call: pb.WarmupRequest) -> EngineOptions:
    """The shard's options with the router's limits. This refuses what it can before any memory is given up."""
    budget = checks.integer("max_prefill_tokens", call.max_prefill_tokens, 1)
    total = options.max_model_len
    if call.HasField("max_total_tokens"):
        total = checks.integer("max_total_tokens", call.max_total_tokens, 2, total or checks.INT32_MAX)
    if call.HasField("max_input_tokens"):
        checks.integer("max_input_tokens", call.max_input_tokens, 1, total - 1 if total else checks.INT32_MAX)
    step = options.max_num_batched_tokens or (budget if memory.on_gpu() else _CPU_STEP_TOKENS)
    return replace(options, max_model_len=total, max_num_batched_tokens=min(step, budget))


def prove(
    batches: Batches, tokenizer: Tokenizer, call: pb.WarmupRequest, max_input_tokens: int | None
) -> pb.WarmupResponse:
    """Settles the limits, and runs the call's batch. `max_input_tokens` is the shard's own flag."""
    info = batches.info
    # Block 0 is for health checks. The router would queue for ever a request that needs more than the others.
    total = min(info.max_model_len, info.kv_cache_tokens - info.block_size)
    longest = call.max_input_tokens or max_input_tokens or total - 1
    if total < max(call.max_total_tokens, longest + 1, 2):
        raise InvalidInputError(
            f"max_total_tokens can be {total} at most, and max_input_tokens one less: max_model_len is "
            f"{info.max_model_len}, and the cache holds {info.kv_cache_tokens} tokens with the block for health checks"
        )
    for request in call.batch.requests:  # the router sends an image to any model, and the start has run the encoder
        for chunk in request.input_chunks.chunks:
            chunk.ClearField("image")
    lengths = [min(prompt_of(request, info, tokenizer).length, longest) for request in call.batch.requests]
    _run(batches, _with_blocks(call.batch, lengths, total, info))
    news = (request.stopping_parameters.max_new_tokens for request in call.batch.requests)
    logger.info(
        "Warmup: %d requests need %d slots, and the cache has %d beside steps of %d tokens; %s attention",
        *(len(lengths), sum(map(slots_needed, lengths, news)), info.kv_cache_tokens),
        *(info.max_num_batched_tokens, info.attention),
    )
    return pb.WarmupResponse(
        max_supported_total_tokens=info.kv_cache_tokens, max_input_tokens=longest, max_total_tokens=total
    )


def _with_blocks(given: pb.Batch, lengths: list[int], total: int, info: EngineInfo) -> pb.Batch:
    """As many of the requests as the cache holds, with short outputs. They come with no blocks, and one id."""
    batch, free = pb.Batch(), 1
    for request, length in zip(given.requests, lengths, strict=True):
        new = min(_PROOF_TOKENS, total - length)
        end = free - (-slots_needed(length, new) // info.block_size)
        if end * info.block_size > info.kv_cache_tokens:
            break
        copy = batch.requests.add()
        copy.CopyFrom(request)
        copy.id, copy.truncate, copy.stopping_parameters.max_new_tokens = free, length, new
        copy.blocks[:], free = range(free, end), end
    return batch


def _run(batches: Batches, batch: pb.Batch) -> None:
    if batch.requests:
        reply: pb.PrefillResponse | pb.DecodeResponse = batches.prefill(pb.PrefillRequest(batch=batch))
        while reply.HasField("batch"):
            reply = batches.decode(pb.DecodeRequest(batches=[reply.batch]))
