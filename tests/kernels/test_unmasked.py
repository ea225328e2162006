"""The models' attention within an encoder and to one, against JAX's dense attention in float32."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.models.batch import Cross, make_batch
from jaxserve.models.unmasked import cross_attend, self_attend
from tests.kernels.cases import ON_CARD, TOLERANCE, XLA, make_case


def check_encoder(lengths, length, heads, dim, dtype, *, reach=None, **way):
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, len(lengths), length, heads, dim), np.float32).astype(jnp.dtype(dtype))
    options, dense = {}, None
    if reach:
        options = dict(bias=rng.standard_normal((heads, 2 * reach + 1), np.float32), scale=0.2)
        dense = options["bias"][:, reach + (np.arange(length) - np.arange(length)[:, None]).clip(-reach, reach)]
    for item, keys in enumerate(lengths):
        k[item, keys:] = v[item, keys:] = np.nan
    out = jax.jit(functools.partial(self_attend, **options, **way))(q, k, v, np.array(lengths))
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    reference = jax.jit(functools.partial(jax.nn.dot_product_attention, scale=options.get("scale")))
    for got, keys, *item in zip(np.asarray(out, np.float32), lengths, q, k, v, strict=True):
        if not keys:
            assert not got.any()
            continue
        operands = (x[:rows].astype(np.float32) for x, rows in zip(item, (length, keys, keys), strict=True))
        with jax.default_matmul_precision("highest"):
            expected = np.asarray(reference(*operands, None if dense is None else dense[..., :keys]))
        assert np.linalg.norm(got - expected) <= TOLERANCE[dtype] * np.linalg.norm(expected)


@pytest.mark.parametrize("reach", [None, 8])
def test_an_encoder_of_any_length_and_head_size(reach):
    check_encoder([37, 0, 5, 0], 37, 3, 10, "float32", reach=reach)


@pytest.mark.parametrize("way", ON_CARD)
@pytest.mark.parametrize(
    ("lengths", "length", "heads", "dim", "dtype", "reach"),
    [
        pytest.param([1500, 1500, 0], 1500, 6, 64, "float16", None, id="whisper"),
        pytest.param([1024, 0, 1024], 1024, 4, 72, "bfloat16", None, id="siglip"),
        pytest.param([577] * 3, 577, 4, 80, "bfloat16", None, id="clip"),
        pytest.param([512, 3, 130, 0], 512, 8, 64, "bfloat16", 128, id="t5"),
        pytest.param([16, 7], 16, 4, 10, "bfloat16", 8, id="tiny"),
    ],
)
def test_an_encoder_on_a_card(lengths, length, heads, dim, dtype, reach, way):
    check_encoder(lengths, length, heads, dim, dtype, reach=reach, **way)


@pytest.mark.parametrize("way", [XLA, *ON_CARD])
def test_cross_attention(way):
    case = make_case([(1500, 1), (1500, 4), (0, 0), (7, 20), (1500, 1)], heads=2, causal=False, tokens=32)
    q, k, v, table, lengths, starts = case.arrays
    batch = make_batch(np.zeros(32, int), np.zeros((5, 2), int), np.diff(starts), starts, page_size=16)
    with pytest.raises(ValueError, match="the batch has none"):
        cross_attend(q, batch, 1, way["implementation"])
    batch = dataclasses.replace(batch, cross=Cross(((v, k), (k, v)), table, lengths))
    case.check(cross_attend(q, batch, 1, way["implementation"]))
