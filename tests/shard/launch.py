"""The `jaxserve` command with one size of step, so that a Warmup compiles little.

With FAKE_CARD_BYTES, the cache is sized as on a GPU that has so much for JAX, less the arrays that are alive. With
FAKE_FAULT, one of the fake engine's strikes each Decode.
"""

import os

import jax

from jaxserve import cli
from jaxserve.runner import batch, memory
from jaxserve.shard.service import Service
from tests.server.fake_engine import FAULTS

batch.token_buckets = batch.sample_buckets = lambda most, *, gpu: batch.Buckets((most,))
if limit := int(os.environ.get("FAKE_CARD_BYTES", 0)):
    memory.on_gpu = lambda: True
    memory.device_stats = lambda: {"bytes_limit": limit, "bytes_in_use": memory.size_of(jax.live_arrays())}
if fault := os.environ.get("FAKE_FAULT"):
    Service.Decode = lambda self, call: FAULTS[fault](os.path.dirname(__file__))
cli.main()
