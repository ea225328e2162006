import asyncio

import numpy as np
import pytest

from jaxserve import AsyncLLM, EngineAsleepError, EngineStoppedError, InvalidInputError
from jaxserve.replay.command import replay
from jaxserve.runner.programs import compiles_so_far
from tests.training.conftest import PROMPT, SMALL, assert_changes_once, greedy, logprobs_of


def test_requests_in_flight_outlast_an_update_and_a_sleep_and_replay(models, references, tmp_path):
    async def main(llm):
        engine, step = llm._residency._engine, llm._residency._engine.step
        begun = engine.state.num_plans
        # So that the request cannot end before the test has acted, the loop idles from its twelfth plan to the sleep.
        engine.step = lambda: [] if engine.state.num_plans == begun + 12 and not engine.weight_version else step()
        stream = llm.generate(PROMPT, greedy(20))
        results = [await anext(stream)]
        with pytest.raises(InvalidInputError, match="lack"):
            await llm.update_weights({})
        await llm.sleep()
        assert await llm.is_sleeping()
        with pytest.raises(EngineAsleepError, match="call wake_up first"):
            await anext(llm.generate(PROMPT))
        compiles = compiles_so_far()
        assert await llm.update_weights(models[1]) == 1
        assert compiles_so_far() == compiles and engine.stats().waiting_requests == 1
        await llm.wake_up()
        results += [result async for result in stream]
        assert replay(engine.ledger.dump("signal"), request=None, timeline=None)
        await llm.close()
        with pytest.raises(EngineStoppedError):
            await llm.wake_up()
        return results

    results = asyncio.run(main(AsyncLLM(models[0], **SMALL, replay_dir=tmp_path)))
    tokens = [token for result in results for token in result.outputs[0].token_ids]
    assert len(tokens) == 20
    assert_changes_once(references, PROMPT, tokens, np.concatenate([logprobs_of(each.outputs[0]) for each in results]))
    assert [(each.first_weight_version, each.weight_version) for each in (results[0], results[-1])] == [(0, 0), (0, 1)]
