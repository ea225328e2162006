"""The work lists, at an H100's size: the interpreter has too few blocks to split work as a card does."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.kernels import plan, tiling
from jaxserve.kernels.problem import Problem

H100 = tiling.Target(hopper=True, interpret=False, sms=132, smem=227 * 1024)
NARROW, WIDE = tiling.decode_tiling(H100, 128, False), tiling.prefill_tiling(H100, 128, False)


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames=("causal", "sinks"))
def work_lists(heads, kv_heads, lengths, starts, window, hint, causal=True, sinks=0):
    cache, table = jnp.zeros((1, 16, kv_heads, 128)), jnp.zeros((len(lengths), 256), jnp.int32)
    problem = Problem(
        jnp.zeros((400, heads, 128)), cache, cache, table, lengths, starts, window, None, None, None, hint, None, 1
    )
    problem = dataclasses.replace(problem, causal=causal, sinks=sinks)
    return plan.decode_plan(problem, NARROW)[0], plan.prefill_plan(problem, WIDE, NARROW)


def items(heads, kv_heads, *batch, **options):
    """Every item that a block reaches."""
    tables = work_lists(heads, kv_heads, *batch, **options)
    narrow, wide = ([plan.Item(*row) for row in table.tolist()] for table in tables)
    for item in narrow[: max(NARROW.blocks // kv_heads, 1)]:
        while item.tokens:
            yield item
            item = narrow[item.following]
    yield from wide[: [item.tokens for item in wide].index(0)]


def batches(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        new = rng.choice([0, 1, 1, 1, 1, 1, 1, 2, 16, 17, 70], 24)
        new[np.cumsum(new) > 400] = 0
        lengths, starts = new + rng.choice([0, 1, 63, 64, 256, 257, 1000, 3000], 24), np.cumsum([0, *new])
        yield new, lengths, starts, rng.choice([0, 0, 1, 17, 300]), rng.choice([0, 256, 288, 960, 4000], 24)


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (9, 3), (64, 1)])
def test_each_token_meets_each_of_its_keys_once(heads, kv_heads):
    for new, lengths, starts, window, hint in batches(heads, 40):
        met = np.zeros((starts[-1], 4096), int)
        for item in items(heads, kv_heads, lengths, starts, window, hint):
            for offset in range(item.tokens):
                position = item.position + offset
                met[
                    item.token + offset, max(item.start, position - item.window + 1) : min(item.stop, position + 1)
                ] += 1
        distance = (np.arange(starts[-1]) + np.repeat(lengths - starts[1:], new))[:, None] - np.arange(4096)
        np.testing.assert_array_equal(met, (distance >= 0) & (distance < (window or 4096)))


def test_with_no_mask_each_token_meets_all_keys_once():
    for new, lengths, starts, _, hint in batches(0, 10):
        lengths -= new
        met = np.zeros((starts[-1], 4096), int)
        for item in items(32, 8, lengths, starts, None, hint, causal=False):
            met[item.token : item.token + item.tokens, item.start : item.stop] += 1
        np.testing.assert_array_equal(met, np.arange(4096) < np.repeat(lengths, new)[:, None])


def test_sinks_are_met_once_and_the_pages_after_them_are_not_read():
    sinks, gap = 20, 32
    for new, lengths, starts, window, hint in batches(1, 20):
        positions = np.arange(starts[-1]) + np.repeat(lengths - starts[1:], new)
        oldest = np.maximum(positions - (window or 4096) + 1, 0)
        met = np.zeros((starts[-1], 4096), int)
        for item in items(32, 8, lengths, starts, window, hint, sinks=sinks):
            key = np.arange(item.start, item.stop)
            stored = np.where(key < gap, key, key + item.skipped)
            assert ((stored < gap) | (stored >= oldest[item.token] // 16 * 16)).all()
            own = item.position + np.arange(item.tokens)[:, None]
            seen = (key <= own) & ((key > own - item.window) | (key < sinks))
            met[item.token : item.token + item.tokens, stored] += seen
        key = np.arange(4096)
        np.testing.assert_array_equal(met, (key <= positions[:, None]) & ((key >= oldest[:, None]) | (key < sinks)))


def test_a_shared_prefix_is_read_once_for_a_tile_of_rows():
    def keys_read(hint):
        batch = np.full(32, 2048 + 64), np.arange(33), 0, np.full(32, hint)
        return sum(item.stop - item.start for item in items(32, 8, *batch))

    assert (keys_read(0), keys_read(2048)) == (32 * (2048 + 64), 2 * 2048 + 32 * 64)
