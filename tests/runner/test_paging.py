"""A block takes all that is kept for its pages from one engine's arrays to another's."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np

from jaxserve.config import EngineOptions
from jaxserve.runner.paging import Paging

SHAPES = [((2, 2, 4), jnp.float8_e4m3fn), ((2,), jnp.int32), ((2, 2, 4), jnp.float8_e4m3fn), ((2, 3), jnp.bfloat16)]


def filled(seed):
    random = np.random.default_rng(seed)
    pools = [random.integers(-8, 8, (6, *shape)).astype(dtype) for shape, dtype in SHAPES]
    paging = Paging(None, EngineOptions(model="-", block_size=2), max_tokens=8)
    paging.size(1, max_model_len=32)
    paging.forward = SimpleNamespace(travelling=list(map(jnp.array, pools)), notes=np.full(6, bool(seed)))
    return paging, [*pools, paging.forward.notes.copy()]


def test_a_block_outlasts_the_buffers_that_it_came_in():
    paging, _ = filled(1)
    sent = paging.read(np.arange(4)).numpy()
    for offset in (0, 16):  # JAX copies an array only if it is not aligned
        memory = [np.zeros(array.nbytes + 128, np.uint8) for array in sent]
        buffers = [
            np.ndarray(array.shape, array.dtype, raw, -raw.ctypes.data % 64 + offset)
            for array, raw in zip(sent, memory, strict=True)
        ]
        for buffer, array in zip(buffers, sent, strict=True):
            buffer[:] = array
        block = paging.block(buffers)
        for raw in memory:
            raw[:] = 0
        assert [array.tobytes() for array in block.numpy()] == [array.tobytes() for array in sent]


def test_the_named_pages_arrive_and_no_other_changes():
    (sender, sent), (receiver, wanted) = filled(1), filled(0)
    block = sender.read(np.array([5, 0, 2]))
    assert block.arrays[0].sharding.memory_kind == "pinned_host"
    assert sender.form == (("float8_e4m3fn", 32), ("int32", 2), ("bfloat16", 6), ("bool", 1))
    pages = np.array([5, 0, 2])
    sender.write(sender.stage([receiver.read(np.arange(4))], [pages]), pages)  # too late to change the block
    halves = [receiver.block([array[part] for array in block.numpy()]) for part in (slice(2), slice(2, 3))]
    receiver.write(receiver.stage(halves, [pages]), np.array([1, -1, -1, -1, 4]))  # not where they were expected
    for found, ours, theirs in zip([*receiver.forward.travelling, receiver.forward.notes], wanted, sent, strict=True):
        ours[[1, 4]] = theirs[[5, 2]]
        assert np.asarray(found).tobytes() == ours.tobytes()
