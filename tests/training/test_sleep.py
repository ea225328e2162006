import jax
import pytest

from jaxserve import EngineAsleepError, InvalidInputError
from tests.training.conftest import PROMPT, assert_made_by, greedy, on_the_device


def cache_arrays(llm):
    [shape] = {leaf.shape for leaf in jax.tree.leaves(llm._engine.runner.forward.cache)}
    return [array for array in jax.live_arrays() if array.shape == shape]


def test_sleep_frees_the_cache_and_wake_up_takes_it_again(llm, references):
    llm.generate([PROMPT], greedy())
    held, count = jax.tree.leaves(llm._engine.runner.forward.cache), len(cache_arrays(llm))
    with on_the_device():
        llm.sleep()
        llm.sleep()
        assert llm.is_sleeping() and all(array.is_deleted() for array in held)
        assert len(cache_arrays(llm)) == count - len(held)
        with pytest.raises(EngineAsleepError, match="the engine is asleep: call wake_up first"):
            llm.generate([PROMPT])
        llm.wake_up()
        llm.wake_up()
    assert not llm.is_sleeping() and len(cache_arrays(llm)) == count
    [result] = llm.generate([PROMPT], greedy())
    assert result.num_cached_tokens == 0
    assert_made_by(references[0], result)


def test_level_2_frees_the_weights_too(llm, models, references):
    held = list(llm._engine.runner.weights[0].arrays)
    llm.sleep(level=2)
    assert all(array.is_deleted() for array in held)
    with pytest.raises(EngineAsleepError, match="call wake_up and update_weights first"):
        llm.generate([PROMPT])
    with on_the_device():
        llm.wake_up()
        assert llm.is_sleeping()
        llm.update_weights(models[1])
    assert_made_by(references[1], llm.generate([PROMPT], greedy())[0])


def test_a_wake_up_that_fails_keeps_nothing_and_can_be_tried_again(llm, references, monkeypatch):
    def exhausted():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 6144 bytes.")

    llm.sleep()
    memory, count = llm._engine.runner.page_memory, len(cache_arrays(llm))
    with monkeypatch.context() as patch, pytest.raises(EngineAsleepError, match="still asleep") as caught:
        patch.setattr(memory, "_makers", [*memory._makers[:-1], exhausted])
        llm.wake_up()
    assert caught.value.__cause__ and llm.is_sleeping() and len(cache_arrays(llm)) == count
    llm.wake_up()
    assert_made_by(references[0], llm.generate([PROMPT], greedy())[0])


@pytest.mark.parametrize("level", [0, 3, "1"])
def test_another_level_is_refused(llm, level):
    with pytest.raises(InvalidInputError, match="level must be"):
        llm.sleep(level=level)
    assert not llm.is_sleeping()
