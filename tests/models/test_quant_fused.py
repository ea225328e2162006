"""The fused kernel on what only checkpoints bring: float16 scales, groups of 32 and activation order."""

import functools

import jax
import numpy as np
import pytest

from jaxserve.kernels.tiling import find_target
from jaxserve.models import quant
from tests.kernels.test_layer import SMOLLM, Case, Layer, as_bytes, run


class Stored(Layer):
    """Its matrices are random levels, scales and zero points. The reference multiplies by what they stand for."""

    def __init__(self, case, group, ordered):
        super().__init__(case)
        self.weights = {}
        for name, matrix in self.matrices.items():
            (outputs, inputs), random = matrix.shape, self.random
            levels = random.integers(0, 16, matrix.shape, np.uint8)
            zero = random.integers(0, 16, (outputs, inputs // group), np.uint8)
            scale = (random.uniform(0.08, 0.2, zero.shape) / inputs**0.5).astype(np.float16)
            order = random.permutation(inputs).astype(np.int32) if ordered else None
            values = (levels.astype(np.float64) - zero.repeat(group, 1)) * scale.repeat(group, 1)
            matrix[:, slice(None) if order is None else order] = values
            fields = {
                "weight": levels[:, 0::2] | levels[:, 1::2] << 4,
                "weight_scale": scale,
                "weight_zero_point": zero,
            }
            self.weights[name] = quant.make_weight("int4", fields | {"order": order}).matrix()

    def operands(self):
        residual, closing, opening, counters = super().operands()

        def swapped(part):
            names = self.weights.keys() & part._fields
            kept = {name: {key: getattr(getattr(part, name), key) for key in ("bias", "low_rank")} for name in names}
            return part._replace(**{name: self.weights[name]._replace(**kept[name]) for name in names})

        return jax.device_put((residual, swapped(closing), swapped(opening), counters))


def test_interpreted():
    made = Stored(Case(hidden=64, inner=128, heads=1, dtype="float16"), 32, True)
    made.check(run(made.operands(), find_target("hopper", True)), closed=True, opened=True)


def test_lowers_for_cuda():
    launch = jax.jit(functools.partial(run, target=find_target("hopper", False)))
    lowered = launch.trace(Stored(Case(hidden=64, heads=1), 32, True).operands()).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("@mosaic_gpu") == 1


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("case", "group", "ordered"),
    [
        (Case(None, 8, 4096, 512, 4, 1, 128, "float16"), 128, False),
        (Case(None, 24, **SMOLLM, dtype="float16", bias=True), 32, False),
        (Case(None, 128, **SMOLLM), 32, True),
        (Case(None, 8, 1024, 14336, 8, 2, 128, "float16"), 128, True),
        (Case(None, 16, **SMOLLM, slots=3), 64, True),
    ],
    ids=str,
)
def test_on_a_card(case, group, ordered):
    made, target = Stored(case, group, ordered), find_target("hopper", False)
    operands = made.operands()
    result = first = run(operands, target)
    made.check(result, closed=True, opened=True)
    # A block that failed to wait would read what the launch before left in the same memory.
    other = -operands[0] * 2, operands[1]._replace(mixed=operands[1].mixed[::-1]), operands[2]
    for _ in range(20):
        result = run((*operands[:3], run((*other, result.counters), target).counters), target)
        assert as_bytes(result) == as_bytes(first)
