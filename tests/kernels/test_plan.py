"""The work lists, at an H100's size: the interpreter has too few blocks to split work as a card does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.kernels import plan, tiling
from jaxserve.kernels.problem import Problem

H100 = tiling.Target(hopper=True, interpret=False, sms=132, smem=227 * 1024)
NARROW, WIDE = tiling.decode_tiling(H100, 128, False), tiling.prefill_tiling(H100, 128, False)


@functools.partial(jax.jit, static_argnums=(0, 1))
def work_lists(heads, kv_heads, lengths, starts, window, hint):
    cache, table = jnp.zeros((1, 16, kv_heads, 128)), jnp.zeros((len(lengths), 256), jnp.int32)
    problem = Problem(
        jnp.zeros((400, heads, 128)), cache, cache, table, lengths, starts, window, None, None, None, hint, None, 1
    )
    return plan.decode_plan(problem, NARROW)[0], plan.prefill_plan(problem, WIDE, NARROW)


def items(heads, kv_heads, *batch):
    """Every item that a block reaches."""
    narrow, wide = ([plan.Item(*row) for row in table.tolist()] for table in work_lists(heads, kv_heads, *batch))
    for item in narrow[: max(NARROW.blocks // kv_heads, 1)]:
        while item.tokens:
            yield item
            item = narrow[item.following]
    yield from wide[: [item.tokens for item in wide].index(0)]


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (9, 3), (64, 1)])
def test_each_token_meets_each_of_its_keys_once(heads, kv_heads):
    rng = np.random.default_rng(heads)
    for _ in range(40):
        new = rng.choice([0, 1, 1, 1, 1, 1, 1, 2, 16, 17, 70], 24)
        new[np.cumsum(new) > 400] = 0
        lengths, starts = new + rng.choice([0, 1, 63, 64, 256, 257, 1000, 3000], 24), np.cumsum([0, *new])
        window, hint = rng.choice([0, 0, 1, 17, 300]), rng.choice([0, 256, 288, 960, 4000], 24)
        met = np.zeros((starts[-1], 4096), int)
        for item in items(heads, kv_heads, lengths, starts, window, hint):
            for offset in range(item.tokens):
                position = item.position + offset
                met[
                    item.token + offset, max(item.start, position - item.window + 1) : min(item.stop, position + 1)
                ] += 1
        distance = (np.arange(starts[-1]) + np.repeat(lengths - starts[1:], new))[:, None] - np.arange(4096)
        np.testing.assert_array_equal(met, (distance >= 0) & (distance < (window or 4096)))


def test_a_shared_prefix_is_read_once_for_a_tile_of_rows():
    def keys_read(hint):
        batch = np.full(32, 2048 + 64), np.arange(33), 0, np.full(32, hint)
        return sum(item.stop - item.start for item in items(32, 8, *batch))

    assert (keys_read(0), keys_read(2048)) == (32 * (2048 + 64), 2 * 2048 + 32 * 64)
