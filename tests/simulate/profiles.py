"""Profiles with round prices, whose results can be worked out by hand."""

from jaxserve.simulate.profile import TERMS, Engine, Profile

ENGINE = {
    **{"model": "made-up", "dtype": "bfloat16", "quantization": None, "kv_cache_dtype": "auto", "device": "card"},
    **{"attention": "xla", "tensor_parallel_size": 1, "vocab_size": 1000, "max_model_len": 1024, "max_num_seqs": 8},
    **{"max_num_batched_tokens": 64, "max_queued_requests": 4096, "block_size": 16, "kv_cache_tokens": 8192},
    **{"window": None, "sink_token_length": 0, "enable_prefix_caching": True},
    "batch_scheduler_policy": "max_utilization",
}


def made_up(*, layers=None, head=None, **changes):
    """`changes` are the engine's fields, and the prices of a cost. All other prices are 0."""
    costs = {name: dict.fromkeys(terms, 0.0) | changes.pop(name, {}) for name, terms in TERMS.items()}
    engine = Engine(**ENGINE | changes)
    layers, head = layers or {8: 10.0, 64: 30.0}, head or {engine.max_num_seqs: 0.0}
    return Profile(engine=engine, layers_ms=layers, head_ms=head, costs_ms=costs)
