"""Warmup with 8, 4 and 2 requests of 1,024 tokens and 1,024 new ones, and then a full cache."""

import random
import re

import pytest

from tests.checkpoints import CONFIG, WORDS, write_json, write_tokenizer
from tests.shard.conftest import CARD_BYTES
from tests.shard.router import BLOCK, EVERY_SAMPLER, Router, Shard, request

SLOTS = {8: 16376, 4: 8188, 2: 4094}


def warm_up(shard, count, budget):
    reply = shard.warm_up(count, 1024, 1024, max_prefill_tokens=budget, max_input_tokens=1024, max_total_tokens=2048)
    assert (reply.max_input_tokens, reply.max_total_tokens) == (1024, 2048)
    assert re.search(f"Warmup: {count} requests need {SLOTS[count]} slots.* steps of {budget} tokens", shard.log)
    assert reply.max_supported_total_tokens >= SLOTS[count]
    return reply.max_supported_total_tokens


def fill(shard, capacity, budget, length):
    """Writes every block, a few with all samplers on. Gives the first request, and its rerun from the cache."""
    router, words = Router(shard, capacity, budget), random.Random(0)
    whole, rest = divmod(capacity - BLOCK, length)
    lengths = list(filter(None, [length] * whole + [rest]))
    texts = [" ".join(words.choices(WORDS.split(), k=tokens)) for tokens in lengths]
    entries = router.run(request(texts[0], 1, truncate=length, prefill_logprobs=True))  # its blocks are freed
    entries += router.run(
        *(
            request(text, 1, EVERY_SAMPLER if place % 8 == 1 else {}, truncate=tokens, top_n_tokens=20)
            for place, (text, tokens) in enumerate(zip(texts, lengths, strict=True))
        )
    )
    assert len(entries[0].generations[0].prefill_tokens.logprobs) == length
    assert all(entry.end.generated_tokens == 1 and entry.logprobs[0] <= 0 for entry in entries)
    assert not router.free and sorted(router.trie.values()) == list(range(1, capacity // BLOCK))

    entry = router.submit(request(texts[0], 1, truncate=length, chunk_len=1))
    (generation,) = shard.call("Prefill", batch=router.next_batch(budget)).generations  # one token was enough
    entry.generations.append(generation)
    return entries[0], entry


@pytest.mark.slow
def test_capacity_grows_as_the_batch_shrinks_and_can_be_filled(shard):
    capacities = [warm_up(shard, 8, 8192), warm_up(shard, 4, 8192), warm_up(shard, 2, 2048)]  # each budget compiles
    assert capacities[0] == capacities[1] < capacities[2]
    slot_bytes = 2 * 2 * 128 * 4  # keys and values, layers, width, float32
    assert 0.8 < capacities[-1] * slot_bytes / (CARD_BYTES - (512 << 20)) < 1  # so no earlier cache is left
    first, again = fill(shard, capacities[-1], 2048, 256)
    assert again.ids == first.ids and again.logprobs == pytest.approx(first.logprobs, abs=1e-4)


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    """JAX is given 6% of the card and no more, so a cache that is too large ends in a real error."""
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}
    shape |= {"num_hidden_layers": 4, "vocab_size": 32000, "max_position_embeddings": 2048}
    write_json(write_tokenizer(tmp_path) / "config.json", CONFIG | shape)
    flags = "--load-format=dummy", "--gpu-memory-utilization=0.06"
    with Shard(tmp_path, *flags, XLA_PYTHON_CLIENT_PREALLOCATE="true") as shard:
        assert shard.call("Info").device_type == "cuda"
        capacities = []
        for count in SLOTS:
            capacities.append(warm_up(shard, count, count * 1024))
            fill(shard, capacities[-1], count * 1024, 1024)
        assert capacities == sorted(set(capacities))
        assert "Traceback" not in shard.log and "ran out of memory" not in shard.log
