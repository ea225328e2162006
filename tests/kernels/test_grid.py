"""The acceptance grid for `prefix_attention`, against dense float32: 216 cases on each kernel, and 15 with options.

pytest tests/kernels/test_grid.py -n 8 --dist loadgroup
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.kernels import prefix_attention
from tests.kernels.cases import ON_CARD, TOLERANCE, alibi_slopes, make_case

HEADS, SEQS, PAGES, PAGE, MOST = 64, 10, 640, 32, 1024
SHAPES = [
    pytest.param(*shape, marks=pytest.mark.xdist_group("-".join(map(str, shape))))  # a group compiles once
    for shape in itertools.product([1, 8, 64], [128, 96, 24], ["float16", "float8_e4m3fn", "float8_e5m2"])
]

_rng = np.random.default_rng(0)
CACHED, NEW = _rng.integers(16, MOST + 1, (2, SEQS))
CACHED[:3], NEW[:3] = (16, MOST, MOST), (MOST, 16, MOST)
LENGTHS, STARTS = CACHED + NEW, np.cumsum([0, *NEW])
TABLE = _rng.permutation(PAGES).reshape(SEQS, -1)
USED = np.zeros((PAGES, PAGE), bool)
USED[TABLE] = (np.arange(2 * MOST) < LENGTHS[:, None]).reshape(SEQS, -1, PAGE)
REACH = 128
NO_BIAS = np.zeros((HEADS, 2 * REACH + 1), np.float32)
BIAS = _rng.standard_normal(NO_BIAS.shape, np.float32)


def quick_jit(function, **options):
    """Tuning the reference's matmuls would take longer than the whole grid."""
    untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    return jax.jit(function, compiler_options=untuned, **options)


@functools.partial(quick_jit, static_argnums=(0, 1, 2))
def draw(group, dim, cache_dtype, tiny, used):
    """Returns q, the caches with NaN in their unused slots, and fitted scales."""

    def values(seed, *shape):
        uniform = jax.random.uniform(jax.random.key(seed, impl="rbg"), shape, minval=-0.999999, maxval=0.999999)
        return jnp.where(tiny, uniform * 0.001, jax.lax.erf_inv(uniform) * 2**0.5)

    caches, scales = [], {}
    for seed, name in enumerate(("k_scale", "v_scale")):
        cache = values(seed, PAGES, PAGE, HEADS // group, dim)
        if cache_dtype != "float16":
            scales[name] = jnp.abs(cache).max() / float(jnp.finfo(cache_dtype).max)
            cache /= scales[name]
        caches.append(jnp.where(used[..., None, None], cache, jnp.nan).astype(cache_dtype))
    return values(2, STARTS[-1], HEADS, dim).astype(jnp.float16), caches, scales


@quick_jit
def errors(out, q, caches, scales, window, slopes, pages, start, cached, new, causal=True, sinks=0, bias=NO_BIAS):
    """One sequence's relative L2 error, and its largest absolute error."""
    query, key = jnp.arange(MOST), jnp.arange(2 * MOST)
    k, v = (
        jnp.repeat(cache[pages].reshape(len(key), -1, q.shape[2]), HEADS // cache.shape[2], axis=1)
        .astype(jnp.float32) * scales.get(name, 1)
        for cache, name in zip(caches, ("k_scale", "v_scale"), strict=True)
    )  # fmt: skip
    rows, got = (x.at[start + query].get(mode="clip").astype(jnp.float32) for x in (q, out))
    distance = cached * causal + query[:, None] - key
    scores = jnp.einsum("qhd,khd->hqk", rows, k, precision="highest") / q.shape[2] ** 0.5
    scores += jnp.asarray(bias)[:, REACH - distance.clip(-REACH, REACH)]
    seen = jnp.where(causal, (distance >= 0) & ((distance < window) | (key < sinks)), key < cached + new)
    scores = jnp.where(seen, scores - slopes[:, None, None] * distance, -jnp.inf)
    v = jnp.where((key < cached + new)[:, None, None], v, 0)
    expected = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v, precision="highest")
    error, expected = (jnp.where((query < new)[:, None, None], x, 0) for x in (got - expected, expected))
    return jnp.linalg.norm(error) / jnp.linalg.norm(expected), jnp.abs(error).max()


@pytest.mark.parametrize("window", [0, 16, 64, 128, 256, 512, 2048, "alibi"])
@pytest.mark.parametrize("way", ON_CARD)
@pytest.mark.parametrize(("group", "dim", "cache_dtype"), SHAPES)
def test_grid(group, dim, cache_dtype, way, window):
    alibi = window == "alibi"
    options = {"alibi_slopes": alibi_slopes(HEADS)} if alibi else {"window": jnp.int32(window)}
    seen, slopes = 2 * MOST if alibi or not window else window, alibi_slopes(HEADS) * alibi
    for tiny in (False, True):
        q, caches, scales = draw(group, dim, cache_dtype, tiny, USED)
        out = prefix_attention(q, *caches, TABLE, LENGTHS, STARTS, **scales, **options, **way)
        sequences = zip(TABLE, STARTS[:-1], CACHED, NEW, strict=True)
        relative, absolute = np.array([errors(out, q, caches, scales, seen, slopes, *seq) for seq in sequences]).T
        if tiny:  # softmax is uniform here, so this checks underflow only
            assert (absolute <= (1e-6 if cache_dtype == "float16" else 1e-3)).all(), absolute
        else:
            assert (relative <= TOLERANCE["float16"]).all(), relative


@pytest.mark.parametrize(
    "options",
    [dict(causal=False), dict(causal=False, bias=BIAS), dict(bias=BIAS), dict(sinks=4), dict(sinks=150)],
    ids=["unmasked", "unmasked-bias", "bias", "4-sinks", "150-sinks"],
)
@pytest.mark.parametrize("way", ON_CARD)
@pytest.mark.parametrize(
    ("group", "dim", "cache_dtype"), [(1, 128, "float16"), (8, 96, "float8_e4m3fn"), (64, 24, "float8_e5m2")]
)
def test_options_grid(group, dim, cache_dtype, way, options):
    q, caches, scales = draw(group, dim, cache_dtype, False, USED)
    for window in (0, 16, 64, 512) if "sinks" in options else (None,):
        traced = None if window is None else jnp.int32(window)
        out = prefix_attention(q, *caches, TABLE, LENGTHS, STARTS, **scales, window=traced, **options, **way)
        shared = out, q, caches, scales, window or 2 * MOST, np.zeros(HEADS, np.float32)
        settings = dict(causal=True, sinks=0, bias=NO_BIAS) | options  # so that the reference compiles once
        sequences = zip(TABLE, STARTS[:-1], CACHED, NEW, strict=True)
        relative = np.array([errors(*shared, *seq, **settings)[0] for seq in sequences])
        assert (relative <= TOLERANCE["float16"]).all(), (window, relative)


@pytest.mark.parametrize(
    ("group", "dim", "options"),
    [
        (1, 128, dict(window=64)),
        pytest.param(8, 96, dict(cache_dtype="float8_e4m3fn", alibi=True), marks=pytest.mark.slow),
        (64, 24, dict(cache_dtype="float8_e5m2", window=16)),
    ],
)
def test_sample_in_the_interpreter(group, dim, options):
    """One KV head, and just enough new tokens to reach the prefill body."""
    sequences = [(150, 128 // group + 3), (90, 1)]
    case = make_case(sequences, heads=group, kv_heads=1, dim=dim, page_size=PAGE, dtype="float16", **options)
    case.check(case.prefix(implementation="hopper", interpret=True))
