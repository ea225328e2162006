"""`update_weights`, against a NumPy model of each checkpoint."""

import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout

from jaxserve import LLM, EngineAsleepError, EngineStoppedError, InvalidInputError, SamplingParams
from jaxserve.models import load_model
from jaxserve.runner import reloading
from tests.checkpoints import of_family, write_tiny_llama
from tests.engine.test_speculation import speculating
from tests.seq2seq.checkpoints import write_t5
from tests.training.conftest import (
    PROMPT,
    SHAPE,
    SMALL,
    assert_changes_once,
    assert_made_by,
    greedy,
    logprobs_of,
    on_the_device,
)


def copied(model):
    return jax.tree.map(lambda array: jax.device_put(np.array(array)), model)


def test_the_guard_sees_a_trip_through_the_host(models):
    with pytest.raises(Exception, match=r"Disallowed .* transfer"), on_the_device():
        copied(models[0])


@pytest.mark.parametrize("form", [lambda model: model, nnx.state, lambda model: nnx.to_pure_dict(nnx.state(model))])
def test_new_weights_serve_and_no_old_prefix_does(llm, models, references, form):
    llm.generate([PROMPT], greedy(1))
    [before] = llm.generate([PROMPT], greedy())
    with on_the_device():
        version = llm.update_weights(form(models[1]))
    [after], [again] = (llm.generate([PROMPT], greedy()) for _ in range(2))
    assert [each.num_cached_tokens for each in (before, after, again)] == [16, 0, 16]
    assert (before.weight_version, after.first_weight_version, after.weight_version) == (version - 1, version, version)
    for reference, result in ((references[0], before), (references[1], after), (references[1], again)):
        assert_made_by(reference, result)


def test_the_host_forgets_its_prefixes(llm, models, references):
    def evict_and_return():
        loaded = llm._engine.stats().loaded_pages
        for first in range(5):
            llm.generate([[first + 5, *PROMPT]], greedy(3))
        return loaded

    llm.generate([PROMPT], greedy(1))
    evict_and_return()
    assert llm._engine.stats().cached_host_pages
    llm.update_weights(models[1])
    [fresh] = llm.generate([PROMPT], greedy())
    loaded = evict_and_return()
    [fetched] = llm.generate([PROMPT], greedy())
    assert (fresh.num_cached_tokens, fetched.num_cached_tokens) == (0, 16)
    assert llm._engine.stats().loaded_pages > loaded
    assert_made_by(references[1], fresh)
    assert_made_by(references[1], fetched)


def test_a_fetch_from_the_host_that_is_under_way_is_discarded(llm, models, references, monkeypatch):
    for prompt in (PROMPT, *([first + 5, *PROMPT] for first in range(5))):
        llm.generate([prompt], greedy(3))
    engine, step, versions = llm._engine, llm._engine.step, []

    def updating():
        if engine.mover.busy and not versions:
            versions.append(llm._residency.update_weights(llm._residency.check_weights(models[1])))
            assert not engine.mover.busy
        return step()

    monkeypatch.setattr(engine, "step", updating)
    [result] = llm.generate([PROMPT], greedy())
    assert (versions, result.num_cached_tokens) == ([result.first_weight_version], 0)
    assert_made_by(references[1], result)


def test_the_caller_may_donate_its_arrays_and_the_engine_never_harms_them(llm, models, references):
    mine, old = copied(models[1]), list(llm._engine.runner.weights[0].arrays)
    llm.update_weights(mine)
    assert all(array.is_deleted() for array in old)  # so there is no third copy
    llm.update_weights(mine)
    llm.sleep(level=2)
    jax.tree.map(np.testing.assert_array_equal, mine, models[1])
    llm.update_weights(mine)
    llm.wake_up()
    jax.block_until_ready(jax.jit(lambda model: jax.tree.map(jnp.negative, model), donate_argnums=0)(mine))
    assert_made_by(references[1], llm.generate([PROMPT], greedy())[0])
    with pytest.raises(InvalidInputError, match="has been deleted or donated"):
        llm.update_weights(mine)


def by_columns(array):
    """As a step that is compiled with automatic layouts may leave it."""
    return jax.device_put(array, Format(Layout(tuple(reversed(range(array.ndim)))), array.sharding))


def test_arrays_may_have_their_axes_in_any_order_in_memory(llm, models, references):
    llm.update_weights(jax.tree.map(by_columns, models[1]))
    assert_made_by(references[1], llm.generate([PROMPT], greedy())[0])


def test_weights_that_diverged_leave_no_nan_behind(llm, models, references):
    llm.update_weights(jax.tree.map(lambda array: jax.device_put(np.full_like(array, np.nan)), models[0]))
    results = llm.generate([[first, *PROMPT] for first in range(6)], greedy())
    assert {result.outputs[0].finish_reason for result in results} == {"error"}
    llm.update_weights(models[1])
    assert_made_by(references[1], llm.generate([PROMPT], greedy())[0])


def test_arrays_that_are_donated_while_the_update_waits_change_nothing(llm, models, references):
    mine = copied(models[1])
    with concurrent.futures.ThreadPoolExecutor(1) as updater, llm._step_lock:
        asked = updater.submit(llm.update_weights, mine)
        while not llm._step_lock._next.locked():
            threading.Event().wait(0.001)
        mine.norm.weight.get_value().delete()
    with pytest.raises(InvalidInputError, match=r"norm\.weight has been deleted or donated"):
        asked.result()
    assert_made_by(references[0], llm.generate([PROMPT], greedy())[0])


def changed(model, **entries):
    state = nnx.to_pure_dict(nnx.state(model)) | entries
    return {name: value for name, value in state.items() if value is not None}


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"head": None}, "lack 'head'"),
        ({"value_head": np.zeros(3)}, "an unknown 'value_head'"),
        ({"norm": {"weight": (63, "float32")}}, r"norm.weight must have the shape \(64,\), got \(63,\)"),
        ({"norm": {"weight": (64, "int8")}}, "norm.weight must be bfloat16 or float16 or float32, got int8"),
        ({"norm": {"weight": np.zeros(64, "f4")}}, "norm.weight must be a JAX array on a device"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(llm, models, references, entries, message):
    def made(entry):
        return jax.device_put(np.zeros(*entry)) if isinstance(entry, tuple) else entry

    [before] = llm.generate([PROMPT], greedy(1))
    with pytest.raises(InvalidInputError, match=message):
        llm.update_weights(changed(models[1], **jax.tree.map(made, entries, is_leaf=lambda x: isinstance(x, tuple))))
    [after] = llm.generate([PROMPT], greedy(2))
    assert (after.weight_version, after.num_cached_tokens) == (before.weight_version, 16)
    assert_made_by(references[0], after)


def test_what_is_no_module_or_is_another_model_is_refused(llm, models, tmp_path):
    with pytest.raises(InvalidInputError, match=r"weights must be a module or its nnx\.state"):
        llm.update_weights(jax.tree.leaves(models[1]))
    with pytest.raises(InvalidInputError, match=r"outside jax\.jit"):
        jax.jit(llm.update_weights)(models[1])
    with pytest.raises(InvalidInputError, match="the module's rope is"):
        llm.update_weights(load_model(write_tiny_llama(tmp_path, **SHAPE, rope_theta=500.0)))


def test_a_module_with_another_window_is_refused_unless_no_text_would_show_it(tmp_path):
    def with_window(size, **options):
        shape = of_family("mistral", num_hidden_layers=1, sliding_window=size)
        return load_model(write_tiny_llama(tmp_path / str(size), **shape), **options)

    with LLM(with_window(100), **SMALL) as llm:
        assert llm.update_weights(with_window(200)) == 1
        with pytest.raises(InvalidInputError, match=r"window in each layer is \(16,\), but .* is \(None,\)"):
            llm.update_weights(with_window(16))


def test_a_copy_that_fails_midway_leaves_no_mix_serving(llm, models, references, monkeypatch):
    copies = iter([reloading._copy_on] * 3)
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(reloading, "_copy_on", lambda *arguments: next(copies)(*arguments))
        llm.update_weights(models[1])
    with pytest.raises(EngineAsleepError, match="call update_weights first"):
        llm.generate([PROMPT])
    llm.update_weights(models[1])
    assert_made_by(references[1], llm.generate([PROMPT], greedy())[0])


def generate_across(llm, model, steps, params, monkeypatch):
    """Another thread asks for the update while the engine is in one of its steps."""
    step, counter, updater = llm._engine.step, iter(range(10**6)), concurrent.futures.ThreadPoolExecutor(1)
    asked = []

    def counted():
        if next(counter) == steps:
            asked.append(updater.submit(llm.update_weights, model))
            while not llm._step_lock._next.locked():
                threading.Event().wait(0.001)
        return step()

    with updater, monkeypatch.context() as patch:
        patch.setattr(llm._engine, "step", counted)
        [result] = llm.generate([PROMPT], params)
    assert (result.first_weight_version, result.weight_version) == (asked[0].result() - 1, asked[0].result())
    return result


@pytest.mark.parametrize("n", [1, 2])
def test_a_running_request_goes_on_with_the_new_weights(llm, models, references, monkeypatch, n):
    params = SamplingParams(n=n, seed=1, max_tokens=20, ignore_eos=True, logprobs=0)
    result = generate_across(llm, models[1], 18, params, monkeypatch)
    for output in result.outputs:
        assert 8 <= assert_changes_once(references, PROMPT, output.token_ids, logprobs_of(output)) <= 10
    # Its pages are offered to others, and are the new weights'.
    [later] = llm.generate([PROMPT + result.outputs[0].token_ids], greedy())
    assert later.num_cached_tokens == 36
    assert_made_by(references[1], later)


@pytest.mark.slow
def test_beams_go_on_too(llm, models, references, monkeypatch):
    params = SamplingParams(n=2, use_beam_search=True, temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    for output in generate_across(llm, models[1], 18, params, monkeypatch).outputs:
        assert_changes_once(references, PROMPT, output.token_ids, logprobs_of(output))


@pytest.mark.slow
def test_an_engine_from_a_checkpoint_takes_them_and_keeps_its_draft_model(folders, models, references):
    options = SMALL | {"max_num_batched_tokens": 8}
    with speculating(folders[0], options, method="draft_model", model=str(folders[1]), num_speculative_tokens=2) as llm:
        [before] = llm.generate([PROMPT], greedy(12))
        llm.sleep(level=2)
        with on_the_device():
            assert llm.update_weights(models[1]) == 1
        llm.wake_up()
        [after] = llm.generate([PROMPT], greedy(12))
    assert_made_by(references[0], before)
    assert_made_by(references[1], after)
    old, new = before.outputs[0], after.outputs[0]
    assert old.num_accepted_tokens < old.num_draft_tokens and new.num_accepted_tokens == new.num_draft_tokens > 0
    with pytest.raises(EngineStoppedError):
        llm.update_weights(models[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_weights_percent": 0}, "update_weights cannot be used with gpu_weights_percent"),
        ({"quantization": "int8"}, "the module's quantization is None, but that of the served model is int8"),
        ({"quantization": "int8", "tensor_parallel_size": 2}, "update_weights cannot be used with quantization on"),
    ],
)
def test_engines_that_cannot_take_them_say_why(folders, models, options, message):
    with LLM(folders[0], **SMALL, **options) as llm, pytest.raises(InvalidInputError, match=message):
        llm.update_weights(models[1])


@pytest.mark.slow
def test_an_encoder_decoder_keeps_the_weights_that_nothing_could_replace(tmp_path):
    with LLM(write_t5(tmp_path), kv_cache_tokens=512, max_num_seqs=2, max_num_batched_tokens=8) as llm:
        [before] = llm.generate("the water", greedy())
        with pytest.raises(InvalidInputError, match="sleep at level 2 cannot be used with an encoder-decoder"):
            llm.sleep(level=2)
        llm.sleep()
        llm.wake_up()
        assert llm.generate("the water", greedy())[0].outputs == before.outputs
