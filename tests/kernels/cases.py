"""Ragged batches over shuffled pages, and an independent float32 reference in NumPy."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.kernels import paged_attention, prefix_attention

TOLERANCE = {"float32": 1e-5, "bfloat16": 0.005, "float16": 0.001}

XLA = pytest.param({"implementation": "xla"}, id="xla")
INTERPRETED = pytest.param({"implementation": "hopper", "interpret": True}, id="interpreted")
SLOWLY_INTERPRETED = pytest.param(*INTERPRETED.values, id="interpreted", marks=pytest.mark.slow)
ON_CARD = [
    pytest.param({"implementation": "hopper"}, id="hopper", marks=[pytest.mark.gpu, pytest.mark.hopper]),
    pytest.param({"implementation": "ampere"}, id="ampere", marks=pytest.mark.gpu),
]


@dataclasses.dataclass
class Case:
    q: np.ndarray
    k_cache: np.ndarray
    v_cache: np.ndarray
    page_table: np.ndarray
    kv_lengths: np.ndarray
    query_starts: np.ndarray
    options: dict

    @property
    def arrays(self):
        return self.q, self.k_cache, self.v_cache, self.page_table, self.kv_lengths, self.query_starts

    def prefix(self, **options):
        return prefix_attention(*map(jnp.asarray, self.arrays), **self.options, **options)

    def paged(self, **options):
        return paged_attention(*map(jnp.asarray, self.arrays[:-1]), **self.options, **options)

    def check(self, out, expected=None):
        """Holds every sequence to the tolerance by itself, and padding to zero."""
        expected = reference(self) if expected is None else expected
        assert (out.shape, out.dtype) == (self.q.shape, self.q.dtype)
        out = np.asarray(out).astype(np.float32)
        for seq, (start, stop) in enumerate(zip(self.query_starts, self.query_starts[1:], strict=False)):
            error, size = np.linalg.norm(out[start:stop] - expected[start:stop]), np.linalg.norm(expected[start:stop])
            assert error <= TOLERANCE[self.q.dtype.name] * size, f"sequence {seq}: relative error {error / size}"
        assert not out[self.query_starts[-1] :].any(), "padding is not zero"


def make_case(
    sequences,
    *,
    heads=4,
    kv_heads=2,
    dim=64,
    page_size=16,
    dtype="bfloat16",
    cache_dtype=None,
    tokens=None,
    pages=None,
    shared=None,
    amplitude=None,
    alibi=False,
    reach=None,
    seed=0,
    **options,
):
    """`sequences` holds (cached, new) pairs. Unused slots and padding queries are NaN; stale table entries are wild.

    Values have unit variance, or are uniform within `amplitude`. Sequence i takes its first `shared[i]` tokens'
    pages from sequence i - 1. `reach` adds a relative bias. If not `causal`, the pairs are (keys, queries). With
    `sinks`, the pages between them and the window are unused.
    """
    rng = np.random.default_rng(seed)
    dtype, cache_dtype = jnp.dtype(dtype), jnp.dtype(cache_dtype or dtype)

    def draw(*shape):
        if amplitude:
            return rng.uniform(-amplitude, amplitude, shape).astype(np.float32)
        return rng.standard_normal(shape, np.float32)

    lengths = np.array([cached + new * options.get("causal", True) for cached, new in sequences], np.int32)
    starts = np.cumsum([0] + [new for _, new in sequences], dtype=np.int32)
    counts = -(-lengths // page_size)
    pages = pages or int(counts.sum()) + 2
    free = iter(rng.permutation(pages))
    table = rng.choice(np.array([-7, 0, pages - 1, 2**30], np.int32), (len(sequences), counts.max() + 3))
    used = np.zeros((pages, page_size), bool)
    for seq, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        common = shared[seq] // page_size if shared else 0
        table[seq, :count] = [*table[seq - 1, :common], *(next(free) for _ in range(count - common))]
        used[table[seq, np.arange(length) // page_size], np.arange(length) % page_size] = True
    if options.get("sinks") and options["window"]:
        stale = np.setdiff1d(np.arange(pages), table[np.arange(table.shape[1]) < counts[:, None]])[0]
        for row, (cached, _) in zip(table, sequences, strict=True):
            gap = row[-(-options["sinks"] // page_size) : max(cached - options["window"] + 1, 0) // page_size]
            gap[:] = stale
    caches = []
    for name in ("k_scale", "v_scale"):
        values = draw(pages, page_size, kv_heads, dim)
        if cache_dtype != dtype:
            options[name] = np.float32(np.abs(values).max() / float(jnp.finfo(cache_dtype).max))
            values /= options[name]
        values[~used] = np.nan
        caches.append(values.astype(cache_dtype))
    q = draw(tokens or starts[-1], heads, dim)
    q[starts[-1] :] = np.nan
    if alibi:
        options["alibi_slopes"] = alibi_slopes(heads)
    if reach is not None:
        options["bias"] = 2 * draw(heads, 2 * reach + 1)
    if shared:
        options["shared_prefix"] = np.array(shared, np.int32)
    return Case(q.astype(dtype), *caches, table, lengths, starts, options)


def alibi_slopes(heads):
    return (2 ** (-8 * np.arange(1, heads + 1) / heads)).astype(np.float32)


def reference(case):
    _, page_size, kv_heads, dim = case.k_cache.shape
    options, group = case.options, case.q.shape[1] // kv_heads
    out = np.zeros(case.q.shape, np.float32)
    for seq, length in enumerate(case.kv_lengths):
        start, stop = case.query_starts[seq : seq + 2]
        if length == 0 or start == stop:
            continue
        key = np.arange(length)
        slots = case.page_table[seq, key // page_size], key % page_size
        k = case.k_cache[slots].astype(np.float32) * options.get("k_scale", 1)
        v = case.v_cache[slots].astype(np.float32) * options.get("v_scale", 1)
        causal = options.get("causal", True)
        query = key[length - (stop - start) :] if causal else np.arange(stop - start)
        distance = (query[:, None] - key).astype(np.float32)
        behind = (distance >= (options.get("window") or np.inf)) & (key >= options.get("sinks", 0))
        hidden = ((distance < 0) | behind) & causal
        v[hidden.all(axis=0)] = 0
        for token, mask in enumerate(options.get("tree_mask", np.zeros(0))[start:stop].tolist()):
            hidden[token] |= np.isin(distance[token], [back for back in range(32) if not mask >> back & 1])
        for head in range(case.q.shape[1]):
            scores = case.q[start:stop, head].astype(np.float32) @ k[:, head // group].T
            scores *= options.get("scale", dim**-0.5)
            if "alibi_slopes" in options:
                scores -= options["alibi_slopes"][head] * distance
            if "bias" in options:
                reach = options["bias"].shape[1] // 2
                scores += options["bias"][head, reach - distance.clip(-reach, reach).astype(int)]
            scores[hidden] = -np.inf
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            out[start:stop, head] = weights @ v[:, head // group] / weights.sum(axis=1, keepdims=True)
    return out
