"""With `deterministic`, a token's bits depend on neither its batch nor its chunk."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxserve.kernels import prefix_attention
from jaxserve.kernels.fused import chain, stream
from jaxserve.kernels.low_rank import LowRank, Run, multiply, multiply_apart
from jaxserve.kernels.tile import Tile
from jaxserve.kernels.tiling import find_target
from tests.kernels import test_layer
from tests.kernels.cases import INTERPRETED, ON_CARD, SLOWLY_INTERPRETED, XLA, make_case, reference
from tests.models.stepping import relative_error

SEQUENCES = [(290, 41), (130, 3), (0, 1), (0, 0), (200, 1)]
VARIANTS = {
    "plain": dict(heads=4, kv_heads=1),
    "sinks": dict(heads=4, kv_heads=1, sinks=5, window=100),
    "window": dict(heads=3, kv_heads=1, window=70, page_size=24),
    "e4m3": dict(heads=8, kv_heads=2, dim=128, cache_dtype="float8_e4m3fn"),
    "bias": dict(heads=2, reach=30, dtype="float16"),
    "cross": dict(heads=2, causal=False),
}


def peaked(variant, **changes):
    """Scores far apart, so that each row's running maximum is raised at steps of its own."""
    case = make_case(SEQUENCES, tokens=48, **VARIANTS[variant] | changes)
    case.q[:] = case.q.astype(np.float32) * 4
    return case


def without_old_pages(case):
    """Pages behind the window now hold NaN, as another request's may."""
    window, sinks, size = case.options.get("window"), case.options.get("sinks", 0), case.k_cache.shape[1]
    table, spoilt = case.page_table.copy(), np.isnan(case.v_cache.astype(np.float32)).all((1, 2, 3)).argmax()
    for row, cached in zip(table, case.kv_lengths - np.diff(case.query_starts), strict=True):
        row[-(-sinks // size) : max(cached - window + 1, 0) // size if window else 0] = spoilt
    return dataclasses.replace(case, page_table=table)


def regrouped(case, spans):
    """Each (sequence, first, stop) of the new tokens becomes a sequence. Also gives the tokens' places in `case`."""
    seqs, firsts, stops = np.array(spans, np.int32).T
    tokens = np.concatenate([case.query_starts[seq] + np.arange(first, stop) for seq, first, stop in spans])
    lengths = case.kv_lengths[seqs] - (np.diff(case.query_starts)[seqs] - stops) * case.options.get("causal", True)
    starts = np.cumsum([0, *(stops - firsts)], dtype=np.int32)
    fields = {"q": case.q[tokens], "page_table": case.page_table[seqs], "kv_lengths": lengths, "query_starts": starts}
    return without_old_pages(dataclasses.replace(case, **fields)), tokens


@pytest.fixture
def exact_wgmma(monkeypatch):
    """The interpreter's is NumPy's matmul, whose order of summation depends on a row's place."""
    matmul = np.matmul
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: matmul(a, b, dtype=np.float64).astype(dtype))


@pytest.fixture
def same_bits(monkeypatch, exact_wgmma):
    """Rounding to 16 bits would hide most differences. So XLA runs in float32, and a kernel stores its lowest bits."""

    def lowest_bits(self, acc, softmax, divided=Tile.divided):
        return (jax.lax.bitcast_convert_type(divided(self, acc, softmax), np.int32) & 127).astype(np.float32)

    def compare(variant, way, **options):
        case = peaked(variant, **{"dtype": "float32"} if way["implementation"] == "xla" else {})
        options["scale"] = 0.11  # so that no other test shares the changed kernel
        monkeypatch.setattr(Tile, "divided", lowest_bits)
        whole = np.asarray(without_old_pages(case).prefix(**way, **options))
        spans = [(1, 2, 3), (0, 40, 41), (0, 3, 40), (4, 0, 1), (0, 1, 2), (1, 0, 2), (0, 0, 1)]
        other, tokens = regrouped(case, spans)
        assert len(np.unique(whole)) > 100
        return np.asarray(other.prefix(**way, **options)).tobytes() == whole[tokens].tobytes()

    return compare


def each_way(quick):
    return [
        pytest.param(variant, *way.values, marks=way.marks if way in ON_CARD else slow, id=f"{variant}-{way.id}")
        for variant in VARIANTS
        for way in (XLA, INTERPRETED, *ON_CARD)
        for slow in [() if f"{variant}-{way.id}" in quick else pytest.mark.slow]
    ]


@pytest.mark.parametrize(("variant", "way"), each_way(["sinks-xla", "cross-xla", "sinks-interpreted"]))
def test_attention_has_the_same_bits_in_any_chunk(variant, way, same_bits):
    assert same_bits(variant, way, deterministic=True)


@pytest.mark.parametrize("way", [XLA, SLOWLY_INTERPRETED, *ON_CARD])
def test_by_default_it_has_not(way, same_bits):
    assert not same_bits("sinks", way)


@pytest.mark.parametrize(("variant", "way"), each_way(["sinks-xla", "window-xla", "sinks-interpreted"]))
def test_attention_is_right(variant, way):
    case = peaked(variant)
    case.check(without_old_pages(case).prefix(**way, deterministic=True), reference(case))


@pytest.mark.parametrize("implementation", ["hopper", pytest.param("ampere", marks=pytest.mark.slow)])
def test_attention_lowers_for_cuda_as_one_launch(implementation):
    case = make_case(SEQUENCES, tokens=48, **VARIANTS["sinks"] | VARIANTS["e4m3"])
    attend = functools.partial(prefix_attention, **case.options, deterministic=True, implementation=implementation)
    assert jax.jit(attend).trace(*case.arrays).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 1


def test_a_tree_is_refused():
    with pytest.raises(ValueError, match="deterministic cannot go with tree_mask"):
        make_case(SEQUENCES).prefix(deterministic=True, tree_mask=np.full(46, -1))


def first_tokens(operands, count, shift):
    """The same work for `count` of the tokens, with each adapter `shift` slots further on."""

    def moved(matrix):
        if (low_rank := matrix.low_rank) is None:
            return matrix
        slots, by = low_rank.slots[:count], shift * low_rank.run
        a, b, slots = np.roll(low_rank.a, by, 0), np.roll(low_rank.b, by, 1), np.where(slots < 0, -1, slots + shift)
        return matrix._replace(low_rank=LowRank(a, b, slots, slots.max(keepdims=True) + 1, low_rank.run))

    residual, closing, opening, _ = operands
    matrices = {name: moved(getattr(closing, name)) for name in ("out", "gate_up", "down")}
    closing = closing._replace(mixed=closing.mixed[:count], **matrices)
    rotation = tuple(table[:count] for table in opening.rotation)
    opening = opening._replace(qkv=moved(opening.qkv), rotation=rotation, slots=opening.slots[:count])
    return jax.device_put((residual[:count], closing, opening, chain.zeroed_counters()))


def layer_has_same_bits(case, target, counts):
    made = test_layer.Layer(case)
    operands = made.operands()
    whole = test_layer.run(operands, target)
    made.check(whole, closed=True, opened=True)
    parts = [(count, test_layer.run(first_tokens(operands, count, 1), target)) for count in counts]
    return all(
        np.asarray(got).tobytes() == np.asarray(expected)[:count].tobytes()
        for count, part in parts
        for got, expected in zip(part[:2], whole[:2], strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    "case", [test_layer.Case(None, 72, 64, 512, 1), test_layer.Case(None, 16, 64, 512, 1, slots=3, rank=128)], ids=str
)
def test_a_fused_layer_has_the_same_bits_for_fewer_tokens_and_in_other_slots(case, deterministic, exact_wgmma):
    assert layer_has_same_bits(case, find_target("hopper", True, deterministic=deterministic), [8]) == deterministic


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        test_layer.Case(None, 40, 64, 704, 1, bias=True),
        test_layer.Case("fp8", 40, 64, 128, 1, slots=3),
        test_layer.Case("int8", 40, 64, 704, 1),
    ],
    ids=str,
)
def test_nor_do_bands_that_overlap_change_a_bit(case, exact_wgmma, monkeypatch):
    """Three of 16 tokens, on a target that no other test has, since its kernels are cached."""
    monkeypatch.setattr(stream, "FEW_TOKENS", 16)
    monkeypatch.setattr(stream, "_MOST_BAND", 16)
    target = dataclasses.replace(find_target("hopper", True, deterministic=True), sms=3)
    assert layer_has_same_bits(case, target, [8])


ON_A_CARD = [  # 520 tokens are bands that overlap
    test_layer.Case(None, 512, **test_layer.WIDE),
    test_layer.Case(None, 520, **test_layer.WIDE, slots=9, head_norms=True),
    *(test_layer.Case(kind, 520, **test_layer.SMOLLM, bias=True) for kind in ("fp8", "int8", "int4")),
    test_layer.Case("fp8", 520, **test_layer.SMOLLM, slots=3),
]


@pytest.mark.hopper
@pytest.mark.parametrize("case", ON_A_CARD, ids=str)
def test_a_fused_layer_on_a_card(case):
    assert layer_has_same_bits(case, find_target("hopper", False, deterministic=True), [8, 128])


@pytest.mark.parametrize(
    "quantization", [None, *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("fp8", "int8", "int4"))]
)
def test_a_fused_layer_lowers_for_cuda(quantization):
    launch = jax.jit(functools.partial(test_layer.run, target=find_target("hopper", False, deterministic=True)))
    operands = test_layer.Layer(test_layer.Case(quantization, 264, 128, 128, 2, slots=2)).operands()
    assert launch.trace(operands).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 1


def test_an_adapter_in_xla_has_the_same_bits_in_any_slot():
    random = np.random.default_rng(0)
    x, a, b = (random.standard_normal(shape, np.float32) for shape in ((16, 64), (48, 64), (96, 48)))
    low_rank = LowRank(np.tile(a, (12, 1)), np.tile(b, 12), np.arange(16) - 1, np.array([12]), Run(48))
    low_rank = low_rank._replace(slots=np.minimum(low_rank.slots, 11))
    same = np.asarray(jax.jit(multiply_apart)(np.tile(x[:1], (16, 1)), low_rank))
    assert not same[0].any() and len({row.tobytes() for row in same[1:]}) == 1
    assert relative_error(same[1], b @ (a @ x[0])) < 1e-5
    assert relative_error(np.asarray(multiply_apart(x, low_rank)), np.asarray(multiply(x, low_rank))) < 1e-5
