"""What needs no card: the choice of implementation, refusals, and lowering for CUDA."""

import functools
import re
import types

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import pytest

from jaxserve.kernels import paged_attention, prefix_attention, write_kv
from jaxserve.kernels.dispatch import choose_implementation
from jaxserve.kernels.tiling import KIB, Target, decode_tiling, prefill_tiling

SHAPE = dict(dtype="bfloat16", cache_dtype="bfloat16", head_dim=128, group=4, page_size=16)


def arrays(tokens=256, seqs=4, heads=8, kv_heads=2, dim=64, page_size=16, dtype="bfloat16", cache_dtype=None, pages=9):
    cache = jax.ShapeDtypeStruct((pages, page_size, kv_heads, dim), cache_dtype or dtype)
    integers = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(seqs, 8), (seqs,), (seqs + 1,)])
    return [jax.ShapeDtypeStruct((tokens, heads, dim), dtype), cache, cache, *integers]


def pretend(monkeypatch, capability):
    device = types.SimpleNamespace(compute_capability=capability, device_kind="some card")
    monkeypatch.setattr(jax, "local_devices", lambda: [device])


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("9.0", "hopper"), ("8.0", "ampere"), ("8.9", "ampere"), ("7.5", "xla"), ("10.0", "xla"), ("gfx942", "xla")],
)
def test_auto_follows_the_card(monkeypatch, capability, expected):
    pretend(monkeypatch, capability)
    assert choose_implementation("auto", **SHAPE) == expected
    assert choose_implementation("auto", **SHAPE | dict(page_size=8)) == "xla"
    assert choose_implementation("auto", **SHAPE | dict(dtype="float32", cache_dtype="float32")) == "xla"


def test_the_wrong_card_is_refused(monkeypatch):
    pretend(monkeypatch, "8.0")
    with pytest.raises(ValueError, match="cannot run on some card"):
        jax.eval_shape(functools.partial(prefix_attention, implementation="hopper"), *arrays())


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (dict(dim=16), {}, "got 16"),
        (dict(dim=100), {}, "got 100"),
        (dict(dim=264), {}, "got 264"),
        (dict(heads=130), {}, "got 65"),
        (dict(heads=7), {}, "got (256, 7, 64)"),
        (dict(page_size=8), {}, "got 8"),
        (dict(page_size=512), {}, "got 512"),
        (dict(pages=2**26), {}, f"got {2**31}"),
        (dict(dtype="float32"), {}, "got float32"),
        (dict(cache_dtype="float16"), {}, "got float16"),
        (dict(cache_dtype="int8"), {}, "got int8"),
        ({}, dict(window=-1), "got -1"),
        ({}, dict(scale=0.0), "got 0.0"),
        ({}, dict(k_scale=float("nan")), "got nan"),
        ({}, dict(alibi_slopes=[1.0, 2.0]), "got (2,)"),
        ({}, dict(tree_mask=[-1]), "tree_mask must be integers of shape (256,)"),
        ({}, dict(tree_mask=[-1] * 256, window=8), "tree_mask cannot go with window"),
        ({}, dict(tree_mask=[-1] * 256, alibi_slopes=[1.0] * 8), "tree_mask cannot go with alibi_slopes"),
        ({}, dict(tree_mask=[-1] * 256, bias=[[0.0]] * 8), "tree_mask cannot go with bias"),
        ({}, dict(causal=None), "causal must be a Python bool, got None"),
        ({}, dict(causal=False, window=8), "causal=False cannot go with window"),
        ({}, dict(causal=False, alibi_slopes=[1.0] * 8), "causal=False cannot go with alibi_slopes"),
        ({}, dict(causal=False, tree_mask=[-1] * 256), "causal=False cannot go with tree_mask"),
        ({}, dict(bias=[[0.0] * 4] * 8), "got (8, 4)"),
        ({}, dict(bias=[[0.0] * 3] * 2), "got (2, 3)"),
        ({}, dict(bias=[0.0] * 8), "got (8,)"),
        ({}, dict(sinks=-1, window=8), "got -1"),
        ({}, dict(sinks=1.5, window=8), "got 1.5"),
        ({}, dict(sinks=4), "sinks needs a window"),
        ({}, dict(sinks=4, window=8, bias=[[0.0]] * 8), "sinks cannot go with bias"),
        ({}, dict(sinks=4, window=8, alibi_slopes=[1.0] * 8), "sinks cannot go with alibi_slopes"),
        ({}, dict(implementation="triton"), "got 'triton'"),
        ({}, dict(implementation="xla", interpret=True), "got 'xla'"),
    ],
)
def test_refusals_name_the_value(shape, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(functools.partial(prefix_attention, **{"implementation": "ampere"} | options), *arrays(**shape))


@pytest.mark.parametrize(("card", "smem"), [("A100", 163 * KIB), ("A10 and L4", 99 * KIB)])
def test_every_head_size_fits_on_ampere(card, smem):
    target = Target(hopper=False, interpret=False, sms=58, smem=smem)
    for dim in range(24, 257, 8):
        for fp8 in (False, True):
            assert min(decode_tiling(target, dim, fp8).stages, prefill_tiling(target, dim, fp8).stages) >= 2


def lowered_for_cuda(monkeypatch, implementation, function, *operands):
    monkeypatch.setattr("jaxserve.kernels.dispatch._generation", lambda: 9)
    monkeypatch.setattr(mgpu.utils, "_infer_arch", lambda: (9 if implementation == "hopper" else 8, 0))
    monkeypatch.setattr(jax, "local_devices", lambda *_, **__: jax.devices("cpu"))
    text = jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search(r"stablehlo\.(while|case|if)\b", text), "control flow breaks a CUDA graph"
    return text


@pytest.mark.parametrize("implementation", ["hopper", "ampere"])
@pytest.mark.parametrize(
    "shape",
    [dict(dim=128), dict(dim=24, heads=6, dtype="float16", cache_dtype="float8_e5m2"), dict(dim=256, page_size=24)],
    ids=["128", "24-fp8", "256"],
)
def test_a_layer_lowers_for_cuda_as_three_launches(monkeypatch, shape, implementation):
    def layer(q, k_cache, v_cache, table, lengths, starts):
        caches = write_kv(k_cache, v_cache, q[:4, :2], q[:4, :2], lengths, implementation=implementation)
        options = dict(window=lengths[0], alibi_slopes=q[0, :, 0], v_scale=2.0) if "cache_dtype" in shape else {}
        options |= dict(tree_mask=jnp.resize(lengths, len(q))) if "page_size" in shape else {}
        return prefix_attention(q, *caches, table, lengths, starts, implementation=implementation, **options)

    assert lowered_for_cuda(monkeypatch, implementation, layer, *arrays(**shape)).count("custom_call @mosaic_gpu") == 3


@pytest.mark.parametrize(
    ("implementation", "cache_dtype"),
    [
        ("hopper", "bfloat16"),
        pytest.param("hopper", "float8_e4m3fn", marks=pytest.mark.slow),
        pytest.param("ampere", "bfloat16", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "options",
    [dict(causal=False, bias=[[0.5] * 9] * 8), dict(sinks=4, window=40)],
    ids=["unmasked-bias", "sinks"],
)
def test_options_lower_for_cuda_as_two_launches(monkeypatch, options, implementation, cache_dtype):
    attend = functools.partial(prefix_attention, implementation=implementation, **options)
    text = lowered_for_cuda(monkeypatch, implementation, attend, *arrays(cache_dtype=cache_dtype))
    assert text.count("custom_call @mosaic_gpu") == 2


def test_paged_attention_lowers_for_cuda_as_two_launches(monkeypatch):
    monkeypatch.setattr("jaxserve.kernels.dispatch._generation", lambda: 9)
    *operands, _ = arrays(tokens=4)
    traced = jax.jit(paged_attention).trace(*operands, shared_prefix=operands[-1])
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 2
