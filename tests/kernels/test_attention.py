"""One suite for every implementation: XLA, the kernels in the interpreter, and the kernels on a card."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.kernels import prefix_attention, tiling
from tests.kernels.cases import INTERPRETED, ON_CARD, SLOWLY_INTERPRETED, XLA, make_case

# (cached, new): decode rows, a draft, chunks, an empty row and one with nothing new, in no order.
MIXED = [(300, 1), (0, 70), (0, 0), (0, 1), (130, 3), (40, 0), (250, 45), (63, 1), (0, 0)]
DECODE = [(500, 1), (0, 1), (15, 1), (64, 1), (127, 1)]

VARIANTS = {
    "plain": {},
    "llama": dict(heads=8, kv_heads=2, dim=128, page_size=32, dtype="float16"),
    "smollm": dict(heads=9, kv_heads=3),
    "window": dict(window=100, scale=0.2),
    "alibi": dict(alibi=True, dim=80, page_size=24),
    "e4m3": dict(cache_dtype="float8_e4m3fn", dim=128),
    "e5m2-24": dict(cache_dtype="float8_e5m2", dim=24, dtype="float16", window=16),
    "e4m3-alibi": dict(cache_dtype="float8_e4m3fn", dim=80, dtype="float16", heads=10, kv_heads=2, alibi=True),
    "wide": dict(dim=256, heads=2, kv_heads=1, page_size=256),
    "e5m2-168": dict(cache_dtype="float8_e5m2", dim=168, heads=7, kv_heads=1, alibi=True, window=200),
    "e4m3-256": dict(cache_dtype="float8_e4m3fn", dim=256, dtype="float16", heads=2),
    "group-64": dict(heads=64, kv_heads=1, dim=32),
    "group-33": dict(heads=66, kv_heads=2, dim=192, page_size=48),
}


@pytest.mark.parametrize("way", [XLA, *ON_CARD])
@pytest.mark.parametrize("variant", VARIANTS)
def test_mixed_batch(variant, way):
    case = make_case(MIXED, tokens=130, **VARIANTS[variant])
    case.check(case.prefix(**way))


@pytest.mark.parametrize(("implementation", "variant"), [("hopper", "e4m3-alibi"), ("ampere", "e5m2-168")])
def test_mixed_batch_interpreted(implementation, variant):
    case = make_case(MIXED, tokens=130, **VARIANTS[variant])
    case.check(case.prefix(implementation=implementation, interpret=True))


# (keys, queries): more queries than keys, more keys than queries, and none of either.
UNMASKED = [(300, 1), (70, 150), (0, 0), (1, 1), (130, 3), (40, 0), (257, 70), (5, 9), (0, 2)]
# The window is past the sinks, beside them and on them, and a chunk leaves them behind as it goes.
STREAMS = [(700, 1), (0, 200), (0, 0), (2, 1), (56, 1), (65, 3), (413, 45), (85, 1), (333, 7)]

OPTIONS = {
    "whisper": (UNMASKED, dict(causal=False, heads=2)),
    "siglip": (UNMASKED, dict(causal=False, heads=2, dim=72, dtype="float16")),
    "unmasked-e4m3": (UNMASKED, dict(causal=False, cache_dtype="float8_e4m3fn", dim=80, page_size=24)),
    "t5-encoder": (UNMASKED, dict(causal=False, reach=40, heads=2, scale=0.2)),
    "t5-decoder": (MIXED, dict(reach=128, heads=2, dim=128, dtype="float16")),
    "bias-e5m2": (MIXED, dict(reach=20, heads=6, cache_dtype="float8_e5m2", window=100, alibi=True)),
    "sinks": (STREAMS, dict(sinks=4, window=50)),
    "sinks-128": (STREAMS, dict(sinks=70, window=130, heads=8, dim=128, page_size=32, dtype="float16")),
    "sinks-e4m3": (STREAMS, dict(sinks=23, window=17, cache_dtype="float8_e4m3fn", page_size=24)),
}
QUICK = {"xla": ["t5-encoder", "bias-e5m2", "sinks-e4m3"], "hopper": [], "ampere": []}


@pytest.mark.parametrize("way", ON_CARD)
@pytest.mark.parametrize("variant", OPTIONS)
def test_options(variant, way):
    sequences, options = OPTIONS[variant]
    case = make_case(sequences, tokens=270, **options)
    case.check(case.prefix(**way))


@pytest.mark.parametrize(
    ("implementation", "variant"),
    [
        pytest.param(implementation, variant, marks=() if variant in QUICK[implementation] else pytest.mark.slow)
        for implementation, variant in itertools.product(QUICK, OPTIONS)
    ],
)
def test_options_with_no_card(implementation, variant):
    test_options(variant, {"implementation": implementation, "interpret": implementation != "xla"})


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["llama", "e4m3", "wide", "e4m3-256"])
def test_ampere_with_the_shared_memory_of_an_l4(variant):
    case = make_case(MIXED, tokens=130, **VARIANTS[variant])
    with mock.patch.object(
        tiling, "find_target", lambda *_: tiling.Target(hopper=False, interpret=False, sms=58, smem=99 * 1024)
    ):
        case.check(case.prefix(implementation="ampere"))


@pytest.mark.parametrize("way", [XLA, SLOWLY_INTERPRETED, *ON_CARD])
def test_scores_that_keep_growing(way):
    """The running maximum must follow them, or the weights overflow."""
    case = make_case(MIXED, tokens=130, **VARIANTS["smollm"])
    for pages, length in zip(case.page_table, case.kv_lengths, strict=True):
        key = np.arange(length)
        case.k_cache[pages[key // 16], key % 16, :, 0] = key[:, None]
    case.q[..., 0] = 4
    case.check(case.prefix(**way))


@pytest.mark.parametrize("way", [XLA, SLOWLY_INTERPRETED, *ON_CARD])
def test_paged_attention(way):
    case = make_case(DECODE, dim=128)
    case.check(case.paged(**way))
    case.kv_lengths[1] = 0
    case.check(case.paged(**way))


@pytest.mark.parametrize("way", [XLA, SLOWLY_INTERPRETED, *ON_CARD])
def test_new_tokens_with_no_keys_give_zeros(way):
    case = make_case(MIXED, tokens=130, **VARIANTS["smollm"])
    case.kv_lengths[:2] = 0
    case.check(case.prefix(**way))
    case.kv_lengths[:], case.query_starts[:] = 0, 0
    case.check(case.prefix(**way))


@pytest.mark.parametrize("way", [XLA, SLOWLY_INTERPRETED, *ON_CARD])
def test_window_does_not_read_the_pages_behind_it(way):
    case = make_case([(400, 1), (400, 40)], window=50)
    for pages in case.page_table[:, : (400 - 49) // 16]:
        case.k_cache[pages] = case.v_cache[pages] = np.nan
    clean = make_case([(400, 1), (400, 40)], window=50)
    clean.check(case.prefix(**way))


@pytest.mark.parametrize("way", [XLA, INTERPRETED, *ON_CARD])
def test_shared_prefix(way):
    sequences = [(600, 1), (520, 1), (512, 1), (700, 1), (700, 1), (600, 20), (650, 1), (300, 1), (330, 1), (10, 1)]
    shared = [0, 512, 512, 384, 640, 512, 512, 0, 288, 0]
    case = make_case(sequences, shared=shared, heads=16, kv_heads=1, tokens=32)
    case.check(case.prefix(**way))


@pytest.mark.parametrize(
    "way", [pytest.param(*way.values, id=way.id, marks=pytest.mark.slow) for way in (XLA, INTERPRETED)] + ON_CARD
)
@pytest.mark.parametrize(
    "options", [dict(causal=False), dict(reach=30), dict(sinks=4, window=600)], ids=["unmasked", "bias", "sinks"]
)
def test_paged_attention_with_options_and_a_shared_prefix(options, way):
    sequences = [(550, 1), (520, 1), (513, 1), (1500, 1), (10, 1)]
    case = make_case(sequences, shared=[0, 512, 512, 0, 0], **options)
    case.check(case.paged(**way))


@pytest.mark.parametrize("way", [XLA, SLOWLY_INTERPRETED, *ON_CARD])
def test_tree_mask(way):
    """Through the decode and prefill bodies, across the ends of their steps, and beside rows that share a prefix."""
    sequences = [(300, 1), (290, 1), (60, 9), (128, 5), (0, 3), (110, 45), (159, 1)]
    case = make_case(sequences, shared=[0, 256, 0, 0, 0, 0, 0], heads=8, tokens=70)
    masks = np.random.default_rng(0).integers(-(2**31), 2**31, 70, np.int32) | 1
    masks[20], masks[64] = -1, 1
    case.options["tree_mask"] = masks
    case.check(case.prefix(**way))


@pytest.mark.parametrize("way", ON_CARD)
@pytest.mark.parametrize(
    "options", [{}, dict(window=1100), dict(alibi=True), dict(cache_dtype="float8_e4m3fn")], ids=str
)
def test_many_rows_share_a_prefix(options, way):
    case = make_case([(1024 + 3 * i, 1) for i in range(50)], shared=[0] + [1024] * 49, heads=8, dim=128, **options)
    case.check(case.paged(**way))


@pytest.mark.parametrize("way", ON_CARD)
@pytest.mark.parametrize("cache_dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_long_context(cache_dtype, way):
    case = make_case([(32767, 1), (32768 - 50, 50)], heads=8, dim=128, cache_dtype=cache_dtype)
    case.check(case.prefix(**way))


@pytest.mark.parametrize("way", ON_CARD)
def test_more_work_than_blocks(way):
    """Every block takes several items. Repeats must agree to the bit, or there is a race."""
    rng = np.random.default_rng(0)
    sequences = [(int(rng.integers(700)), int(rng.choice([0, 1, 1, 1, 1, 4, 17, 150]))) for _ in range(200)]
    case = make_case(sequences, heads=32, kv_heads=8, dim=128, tokens=8192)
    out = case.prefix(**way)
    case.check(out)
    for _ in range(5):
        assert jnp.array_equal(case.prefix(**way), out)


@pytest.mark.parametrize("way", ON_CARD)
def test_operands_may_be_slices_of_packed_arrays(way):
    """XLA may pass a slice as a pointer into its array, and Mosaic refuses one that is not aligned."""
    case = make_case(MIXED, tokens=130, cache_dtype="float8_e4m3fn", alibi=True)
    q, k, v, table, lengths, starts = case.arrays
    floats = np.concatenate([[0, case.options["k_scale"], case.options["v_scale"]], case.options["alibi_slopes"]])

    @jax.jit
    def attend(q, k, v, table, floats):
        return prefix_attention(
            q[1:].reshape(case.q.shape), k, v, table[1:], lengths, starts,
            k_scale=floats[1], v_scale=floats[2], alibi_slopes=floats[3:], **way,
        )  # fmt: skip

    case.check(attend(np.insert(q.ravel(), 0, 0), k, v, np.insert(table, 0, 0, axis=0), floats.astype(np.float32)))
