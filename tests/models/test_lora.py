"""Adapters in their slots give each token what a dense float64 model with that adapter alone does."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.kernels.low_rank import Run
from jaxserve.models import load_model, lora, make_batch, make_cache
from tests.checkpoints import write_tiny_llama
from tests.models import rounding
from tests.models.dense import Dense
from tests.models.stepping import relative_error

SLOTS, RANK = 3, 12
OWNERS = [2, -1, 0, 2]


class Adapted(Dense):
    def __init__(self, folder, factors, *multiply):
        super().__init__(folder, *multiply)
        self.factors = factors

    def linear(self, x, name):
        _, _, layer, _, part = name.split(".")
        if (key := (int(layer), part.removesuffix("_proj"))) not in self.factors:
            return super().linear(x, name)
        a, b, scale = self.factors[key]
        return super().linear(x, name) + scale * (x @ a.T) @ b.T


def random_factors(slots, seed):
    """Of mixed ranks. A third of the projections are left alone."""
    random, factors = np.random.default_rng(seed), {}
    for layer in range(slots.config.num_layers):
        for part, (outputs, inputs) in slots.shapes().items():
            rank = random.integers(1, RANK + 1)
            a, b = random.standard_normal((rank, inputs)) / inputs**0.5, random.standard_normal((outputs, rank))
            if random.random() > 1 / 3:
                factors[layer, part] = a, b, 0.3 / rank**0.5
    return factors


def errors(folder, length, dtype, quantization=None, implementations=("xla",)):
    """Of each implementation, for each sequence; and last, those of leaving the adapters out."""
    model = load_model(folder, dtype=dtype, quantization=quantization)
    slots = lora.Slots(model.config, model.dtype, SLOTS, RANK)
    layers, factors = [slots.empty_layer() for _ in model.layers], {-1: {}}
    for seed, slot in enumerate([2, 0, 1, 2]):  # the last leaves nothing of the first
        factors[slot] = random_factors(slots, seed)
        fill = jax.jit(slots.fill)
        layers = [fill(pairs, slots.pack(factors[slot], i), np.int32(slot)) for i, pairs in enumerate(layers)]
    tokens = np.random.default_rng(0).integers(3, 500, (len(OWNERS), length))
    multiply = [rounding.multiplier(quantization)] if quantization else []
    exact = [Adapted(folder, factors[slot], *multiply).logits(its) for slot, its in zip(OWNERS, tokens, strict=True)]

    table = np.arange(len(OWNERS) * -(-length // 16)).reshape(len(OWNERS), -1)
    starts = np.arange(len(OWNERS) + 1) * length
    batch, found = make_batch(tokens.ravel(), table, [length] * len(OWNERS), starts, page_size=16), []
    step = jax.jit(lambda model, batch, cache: model.logits(model(batch, cache)[0]))
    for kernels, owners in [*((kernels, OWNERS) for kernels in implementations), (implementations[0], [-1] * 4)]:
        adapters = lora.Adapters(tuple(layers), np.repeat(np.int32(owners), length), Run(RANK))
        cache = make_cache(model, num_pages=table.size, implementation=kernels)
        logits = np.split(np.asarray(step(model, dataclasses.replace(batch, adapters=adapters), cache)), len(OWNERS))
        found.append(np.array([relative_error(*pair) for pair in zip(logits, exact, strict=True)]))
    return found


def test_each_token_gets_its_own_adapter(tmp_path):
    adapted, left_out = errors(write_tiny_llama(tmp_path), 5, "float32")
    assert adapted.max() < 1e-5
    assert list(left_out > 0.1) == [owner >= 0 for owner in OWNERS]


@pytest.mark.hopper
@pytest.mark.parametrize("length", [20, 50])  # one launch, and more tokens than that takes
@pytest.mark.parametrize("quantization", [None, "int4", "fp8"])
def test_the_fused_layers_are_as_near_as_the_plain_ones(tmp_path, quantization, length):
    fused, plain, left_out = errors(write_tiny_llama(tmp_path), length, "bfloat16", quantization, ("hopper", "xla"))
    assert fused.mean() < 1.2 * plain.mean() and left_out.mean() > 2 * fused.mean()


def test_slots_that_would_outweigh_the_model_are_refused():
    EngineOptions(model="m", enable_lora=True, max_lora_rank=256)
    with pytest.raises(InvalidInputError, match=r"max_loras times max_lora_rank .* 2048"):
        EngineOptions(model="m", enable_lora=True, max_loras=9, max_lora_rank=256)
