"""The fused layer kernel against float64 NumPy: small in the interpreter, and at real sizes on a card."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy import special

from jaxserve.kernels.fused import chain, layer
from jaxserve.kernels.low_rank import LowRank, Run
from jaxserve.kernels.matrix import Matrix
from jaxserve.kernels.tiling import find_target
from jaxserve.models import lora, quant
from tests.models import rounding
from tests.models.stepping import relative_error

EPS, SCALES = 1e-5, (0.5, 0.25)


class Case(NamedTuple):
    quantization: str | None = None
    tokens: int = 8
    hidden: int = 192
    inner: int = 320
    heads: int = 3
    kv_heads: int = 1
    dim: int = 64
    dtype: str = "bfloat16"
    cache_dtype: str | None = None
    bias: bool = False
    chained: bool = True
    slots: int = 0  # for adapters, of which the last is not in use
    rank: int = 16
    head_norms: bool = False

    def __str__(self):
        return "-".join(str(value) for value in self if value)


class Layer:
    """Random operands, and what they should give. It rounds where the model's plain layer does."""

    def __init__(self, case):
        self.case, self.random = case, np.random.default_rng(0)
        hidden, q, kv = case.hidden, case.heads * case.dim, case.kv_heads * case.dim
        shapes = {"out": (hidden, q), "gate_up": (2 * case.inner, hidden), "down": (hidden, case.inner)}
        self.matrices = {
            name: self.rounded(self.normal(*shape) * self.random.uniform(0.5, 1.5, (shape[0], 1)) / shape[1] ** 0.5)
            for name, shape in (shapes | {"qkv": (q + 2 * kv, hidden)}).items()
        }
        self.biases = {name: self.normal(len(matrix)) * case.bias for name, matrix in self.matrices.items()}
        self.residual, self.mixed = self.normal(case.tokens, hidden), self.normal(case.tokens, q)
        self.gains = self.rounded(self.random.uniform(0.5, 1.5, (2, hidden)))
        self.angles = self.random.uniform(0, 6, (case.tokens, 1, case.dim // 2))
        self.room = 16 * max(9, -(-case.tokens // 16))
        self.cache = self.normal(2, self.room // 16, 16, case.kv_heads, case.dim).astype(case.cache_dtype or case.dtype)
        self.slots = self.random.permutation(self.room)[: case.tokens].astype(np.int32)
        self.slots[[2, 5]] = -1, self.room
        self.head_gains = self.rounded(self.random.uniform(0.5, 1.5, (2, case.dim)))
        self.chosen, self.adapters = np.arange(case.tokens, dtype=np.int32) % max(case.slots, 1) - 1, {}
        for name, matrix in self.matrices.items() if case.slots else ():
            run, (outputs, inputs) = case.rank * len(lora.PARTS[name]), matrix.shape
            width = -(-case.slots * run // 64) * 64
            a, b = self.normal(width, inputs) / inputs**0.5, self.normal(outputs, width) / run**0.5 / 2
            self.adapters[name] = self.rounded(a), self.rounded(b), run

    def rounded(self, x):
        return x.astype(self.case.dtype).astype(np.float64)

    def normal(self, *shape):
        return self.rounded(self.random.standard_normal(shape, np.float32))

    def operands(self):
        case = self.case

        def narrow(x):
            return x.astype(case.dtype)

        def matrix(name):
            if not case.slots:
                return plain(name)
            a, b, run = self.adapters[name]
            used = self.chosen.max(keepdims=True) + 1
            return plain(name)._replace(low_rank=LowRank(narrow(a), narrow(b), self.chosen, used, Run(run)))

        def plain(name):
            bias, values = narrow(self.biases[name]) if case.bias else None, self.matrices[name]
            if case.quantization is None:
                return Matrix(narrow(values), bias=bias)
            tensors = quant.quantize(case.quantization, values.astype(np.float32))
            tensors |= {"input_scale": np.float32(rounding.INPUT_SCALE)} if case.quantization == "fp8_static" else {}
            return quant.make_weight(case.quantization, tensors).matrix()._replace(bias=bias)

        cos, sin = np.cos(self.angles, dtype=np.float32), np.sin(self.angles, dtype=np.float32)
        rotation = np.concatenate([cos, cos], 2), np.concatenate([-sin, sin], 2)
        scales = tuple(np.float32([scale]) if case.cache_dtype else None for scale in SCALES)
        closing = layer.Closing(
            narrow(self.mixed), matrix("out"), narrow(self.gains[0]), *map(matrix, ("gate_up", "down"))
        )
        opening = layer.Opening(narrow(self.gains[1]), matrix("qkv"), rotation, self.slots, scales, tuple(self.cache))
        opening = opening._replace(head_gains=tuple(narrow(self.head_gains)) if case.head_norms else None)
        counters = chain.zeroed_counters() if case.chained else None
        return jax.device_put((narrow(self.residual), closing, opening, counters))

    def linear(self, x, name, quantization):
        x, matrix = x if "fp8" in str(quantization) else self.rounded(x), self.matrices[name]
        y = (rounding.multiply(x, matrix, quantization) if quantization else x @ matrix.T) + self.biases[name]
        for token in (self.chosen >= 0).nonzero()[0]:
            a, b, run = self.adapters[name]
            own = slice(self.chosen[token] * run, (self.chosen[token] + 1) * run)
            y[token] += b[:, own] @ (a[own] @ x[token])
        return y

    def close(self, quantization):
        x = self.rounded(self.residual + self.linear(self.mixed, "out", quantization))
        gate, up = np.split(self.linear(norm(x) * self.gains[0], "gate_up", quantization), 2, axis=1)
        return x + self.linear(self.rounded(gate * special.expit(gate) * up), "down", quantization)

    def open(self, x):
        case, half = self.case, self.case.dim // 2
        heads = self.linear(norm(x) * self.gains[1], "qkv", case.quantization).reshape(len(x), -1, case.dim)
        if case.head_norms:
            for part, gain in zip(np.split(heads, [case.heads, -case.kv_heads], axis=1), self.head_gains, strict=False):
                part[:] = norm(part) * gain
        turned = (heads[..., :half] + 1j * heads[..., half:]) * np.exp(1j * self.angles)
        q, k, _ = np.split(np.concatenate([turned.real, turned.imag], 2), [case.heads, -case.kv_heads], axis=1)
        return q, k, heads[:, -case.kv_heads :]

    def check(self, result, *, closed, opened):
        case, residual = self.case, np.asarray(result.residual)
        limit = 0.005 if case.dtype == "bfloat16" else 0.001
        if not closed:
            np.testing.assert_array_equal(residual.astype(np.float64), self.residual)
        elif "fp8" in str(case.quantization):
            # One rounding moves some inputs of the next matmul by a whole FP8 step. Not quantising is further off.
            assert relative_error(residual, self.closed) < 0.6 * relative_error(self.close(None), self.closed)
        else:
            assert relative_error(residual, self.closed) < limit
        if not opened:
            return
        limit = 0.01 if "fp8" in str(case.quantization) else limit  # a card adds FP8 products in about 14 bits
        q, *new = self.open(residual.astype(np.float64))
        assert relative_error(np.asarray(result.q), q) < limit
        kept = (self.slots >= 0) & (self.slots < self.room)
        for before, after, values, scale in zip(self.cache, result.caches, new, SCALES, strict=True):
            before, after = (np.asarray(x).reshape(-1, *x.shape[2:]).astype(np.float64) for x in (before, after))
            np.testing.assert_array_equal(*(np.delete(x, self.slots[kept], axis=0) for x in (before, after)))
            exact = values[kept] / (scale if case.cache_dtype else 1)
            nearest = relative_error(exact.astype(self.cache.dtype), exact) if case.cache_dtype else 0
            assert relative_error(after[self.slots[kept]], exact) < nearest + limit

    @functools.cached_property
    def closed(self):
        return self.close(self.case.quantization)


def norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS)


def run(operands, target, *, closed=True, opened=True):
    residual, closing, opening, counters = operands
    parts = closing if closed else None, opening if opened else None
    return layer.between_attentions(residual, *parts, counters, eps=EPS, target=target)


def as_bytes(result):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(result[:3])]


SMALL = [
    Case(bias=True, cache_dtype="float8_e4m3fn"),
    Case("int8", dtype="float16", heads=2, dim=32, head_norms=True),
    Case("int4", inner=1088, hidden=64, heads=1),
    Case("fp8", hidden=64, inner=192, heads=1),
    Case("fp8", hidden=64, inner=128, heads=1, slots=4),
    Case("fp8_static", 16, 64, 128, 1, bias=True, cache_dtype="float8_e5m2", chained=False, slots=3, rank=8),
]
SMOLLM = {"hidden": 576, "inner": 1536, "heads": 9, "kv_heads": 3}
WIDE = {"hidden": 4096, "inner": 1024, "heads": 32, "kv_heads": 8, "dim": 128}
ON_CARD = [
    *SMALL,
    Case(None, 32, **WIDE),
    *(Case(quantization, 8, 4096, 512, 4, 1, 128) for quantization in ("int8", "int4", "fp8")),
    Case(None, 8, 128, 128, 64, 8, 64),
    Case(None, 64, 1024, 17024, 4, 2, 256, "float16", "float8_e5m2"),
    Case(None, 136, 128, 8256, 4, 2, 128, bias=True, chained=False),
    Case("fp8", 144, **SMOLLM, dtype="float16", cache_dtype="float8_e4m3fn", chained=False),
    Case(None, 64, **WIDE, slots=9),
    Case(None, 128, 1024, 17024, 4, 2, 128, slots=3, rank=64, head_norms=True),
    Case(None, 8, **SMOLLM, slots=1),
    Case(None, 24, **SMOLLM, slots=8, rank=256),
    Case("int8", 32, **SMOLLM, dtype="float16", slots=5, rank=12),
    Case("fp8", 96, 2048, 1024, 16, 4, 128, slots=9),
    Case(None, 144, **WIDE, chained=False, slots=9, head_norms=True),
    Case("int4", 40, **SMOLLM, bias=True, slots=4, head_norms=True),
    Case("fp8_static", 16, **SMOLLM, slots=4),
    Case("int8", 128, **SMOLLM, bias=True),
    Case("int4", 24, **SMOLLM, dtype="float16"),
    Case("int4_g128", 96, 1024, 2176, 8, 4, 80),
    Case("fp8_static", 48, **SMOLLM, bias=True),
    Case("fp8", 16, 2048, 1024, 16, 4, 128, cache_dtype="float8_e4m3fn"),
]


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_interpreted(case):
    made = Layer(case)
    made.check(run(made.operands(), find_target("hopper", True)), closed=True, opened=True)


@pytest.mark.parametrize("case", ON_CARD[-7:], ids=str)
def test_lowers_for_cuda(case):
    launch = jax.jit(functools.partial(run, target=find_target("hopper", False)))
    lowered = launch.trace(Layer(case._replace(hidden=128, inner=128)).operands()).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("@mosaic_gpu") == (1 if case.chained else 6)


@pytest.mark.hopper
@pytest.mark.parametrize("case", ON_CARD, ids=str)
def test_on_a_card(case):
    made, target = Layer(case), find_target("hopper", False)
    operands = made.operands()
    result = first = run(operands, target)
    made.check(result, closed=True, opened=True)
    # A block that failed to wait would read what the launch before left in the same memory.
    other = -operands[0] * 2, operands[1]._replace(mixed=operands[1].mixed[::-1]), operands[2]
    for _ in range(20):
        result = run((*operands[:3], run((*other, result.counters), target).counters), target)
        assert as_bytes(result) == as_bytes(first)


@pytest.mark.hopper
@pytest.mark.parametrize("case", [Case(), Case("fp8", 16, chained=False)], ids=str)
def test_a_nan_stays_in_its_token(case):
    made, target = Layer(case), find_target("hopper", False)
    clean = run(made.operands(), target)
    made.mixed[3, 7] = np.nan
    for before, after in zip(clean[:2], run(made.operands(), target), strict=False):
        assert np.isnan(after[3]).all()
        assert np.delete(after, 3, axis=0).tobytes() == np.delete(before, 3, axis=0).tobytes()


@pytest.mark.hopper
@pytest.mark.parametrize(("closed", "opened"), [(False, True), (True, True), (True, False)])
def test_on_fewer_blocks_than_tokens(closed, opened):
    made, parts = Layer(Case(None, 40, **SMOLLM)), {"closed": closed, "opened": opened}
    made.check(run(made.operands(), dataclasses.replace(find_target("hopper", False), sms=7), **parts), **parts)
