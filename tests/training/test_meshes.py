"""A module that is sharded over the caller's own mesh."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxserve import LLM
from jaxserve.models import load_model, token_logprobs
from tests.checkpoints import write_tiny_llama
from tests.parallel.conftest import devices  # noqa: F401
from tests.training.conftest import PROMPT, SHAPE, SMALL, assert_made_by, greedy, logprobs_of, on_the_device
from tests.training.test_updates import by_columns

pytestmark = pytest.mark.usefixtures("devices")


def mesh_of(ids, shape, kind=AxisType.Auto):
    names = ("data", "tensor")[: len(shape)]
    return jax.sharding.Mesh(np.array(jax.devices())[list(ids)].reshape(shape), names, (kind,) * len(shape))


def sharded(model, mesh, *spec):
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec[: x.ndim]))), model)


def devices_of(llm):
    runner = llm._engine.runner
    [found] = {frozenset(x.devices()) for x in jax.tree.leaves((runner.weights[0].arrays, runner.forward.cache))}
    return sorted(device.id for device in found)


@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)])
def test_it_is_served_on_its_own_devices_under_the_callers_mesh(models, references, kind):
    """Four shards, of which neighbours have the same one of the two KV heads."""
    mesh = mesh_of([7, 5, 6, 4], (2, 2), kind)
    first, second = (sharded(model, mesh, "tensor", "data") for model in models)
    with jax.set_mesh(mesh), LLM(first, **SMALL) as llm:
        assert devices_of(llm) == [4, 5, 6, 7]
        assert_made_by(references[0], llm.generate([PROMPT], greedy())[0])
        with on_the_device():
            llm.sleep(level=2)
            llm.update_weights(second)
            llm.wake_up()
        jax.tree.map(lambda array: array.delete(), second)
        assert_made_by(references[1], llm.generate([PROMPT], greedy())[0])
        assert jax.sharding.get_mesh() == mesh


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "options", "used"),
    [
        (range(8), {}, [0, 1, 2, 3]),  # it has four heads
        ([2, 3, 4, 5], {"tensor_parallel_size": 1}, [2]),
        ([0, 1], {"tensor_parallel_size": 1}, [0]),
        ([0, 1, 2, 3], {"gpu_device_ids": [6, 7]}, [6, 7]),
        ([3], {}, [3]),
        ([0], {"tensor_parallel_size": 2}, [0, 1]),
    ],
)
def test_any_layout_reaches_any_devices(tmp_path, ids, options, used):
    shape = SHAPE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": len(used) == 2}
    first, second = (load_model(write_tiny_llama(tmp_path / str(seed), seed=seed, **shape)) for seed in (0, 1))

    def assert_serves(model):
        [output] = llm.generate([PROMPT], greedy())[0].outputs
        expected = np.asarray(token_logprobs(model, [PROMPT + output.token_ids]))[0, len(PROMPT) :]
        np.testing.assert_allclose(logprobs_of(output), expected, atol=1e-3, rtol=0)
        assert devices_of(llm) == used

    mesh = mesh_of(ids, (len(ids),))
    with LLM(sharded(first, mesh, "data"), **SMALL, **options) as llm:
        assert_serves(first)
        respelled = sharded(second, mesh, ("data",), None)
        with on_the_device():
            llm.update_weights(respelled)
        assert_serves(second)
        unforeseen = jax.tree.map(by_columns, sharded(first, mesh_of([7, 1], (2,)), None, "data"))
        with jax.transfer_guard_host_to_device("disallow_explicit"):
            llm.update_weights(unforeseen)
        assert_serves(first)


@pytest.mark.parametrize(
    ("kind", "is_set"),
    [
        (AxisType.Explicit, True),
        (AxisType.Explicit, False),
        (AxisType.Auto, True),
        (AxisType.Auto, False),
    ],
)
@pytest.mark.slow
def test_the_gradient_on_a_mesh_is_that_on_one_device(models, kind, is_set):
    mesh, tokens = mesh_of(range(4), (2, 2), kind), np.random.default_rng(0).integers(500, size=(2, 9))
    gradient = jax.jit(jax.grad(lambda model, tokens: token_logprobs(model, tokens).sum()))
    arguments = sharded(models[0], mesh, "tensor", "data"), sharded(tokens, mesh, "data")
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        found = gradient(*arguments)
    for ours, expected in zip(*map(jax.tree.leaves, (found, gradient(models[0], tokens))), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())
