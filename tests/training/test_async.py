import asyncio
import contextlib
import random
import threading

import jax
import numpy as np
import pytest

from jaxserve import AsyncLLM, EngineAsleepError, EngineStoppedError, InvalidInputError, SamplingParams
from jaxserve.replay.command import replay
from jaxserve.runner import reloading
from jaxserve.runner.programs import compiles_so_far
from tests.training.conftest import PROMPT, SMALL, assert_changes_once, errors_of, greedy, logprobs_of
from tests.training.test_updates import copied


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


def test_an_update_that_is_cancelled_midway_has_let_go_of_the_arrays(models, monkeypatch):
    begun, resumed, copy = threading.Event(), threading.Event(), reloading._copy_on

    def held(*arguments):
        begun.set()
        resumed.wait()
        return copy(*arguments)

    async def main(llm):
        mine = copied(models[1])
        monkeypatch.setattr(reloading, "_copy_on", held)
        async with llm:
            update = asyncio.create_task(llm.update_weights(mine))
            await asyncio.to_thread(begun.wait)
            update.cancel()
            await asyncio.wait([update], timeout=0.05)
            resumed_first = not update.done()
            resumed.set()
            with pytest.raises(asyncio.CancelledError):
                await update
            jax.tree.map(lambda array: array.delete(), mine)
            assert resumed_first and await llm.update_weights(models[0]) == 2

    asyncio.run(main(AsyncLLM(models[0], **SMALL)))


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "num_speculative_tokens": 2}])
def test_under_updates_sleeps_and_aborts_at_once_each_token_is_one_versions(models, references, drafts):
    """Even versions are the first model's, and odd ones the second's."""
    chance, spans, endings = random.Random(0), [], []

    async def ask(llm, name):
        prompt = PROMPT[: chance.randint(2, 17)] * 2
        rare = chance.choice([{}, {"n": 2}, {"repetition_penalty": 1.3}, {"prompt_logprobs": 0}])
        params = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=0, **rare)
        texts, latest, abort_at = {}, None, chance.randint(1, 60)
        async for result in llm.generate(prompt, params, name):
            versions = range(result.first_weight_version if latest is None else latest, result.weight_version + 1)
            for output in result.outputs:
                texts.setdefault(output.index, []).append((output, {version % 2 for version in versions}))
            latest, abort_at = result.weight_version, abort_at - 1
            if not abort_at:
                await llm.abort(name)
        spans.append(result.weight_version - result.first_weight_version)
        return prompt, texts

    async def keep_asking(llm, name):
        answers = []
        while len(answers) < 8:
            with contextlib.suppress(EngineAsleepError):
                answers.append(await ask(llm, name))
            await asyncio.sleep(0.002)
        return answers

    async def keep_updating(llm):
        version = 0
        while True:
            await asyncio.sleep(chance.random() / 3)
            version = await llm.update_weights(models[(version + 1) % 2])

    async def keep_sleeping(llm):
        while True:
            await asyncio.sleep(chance.random() / 3)
            await llm.sleep(chance.choice([1, 1, 2]))
            await llm.wake_up()

    async def main(llm):
        others = [asyncio.create_task(work(llm)) for work in (keep_updating, keep_sleeping)]
        answers = await asyncio.gather(*(keep_asking(llm, name) for name in "abcd"))
        assert not any(task.done() for task in others)
        await llm.close()
        assert {type(end) for end in await asyncio.gather(*others, return_exceptions=True)} == {EngineStoppedError}
        return [answer for each in answers for answer in each]

    options = SMALL | {"max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_host_memory_bytes": 2**18}
    for prompt, texts in asyncio.run(main(AsyncLLM(models[0], **options, speculative_config=drafts))):
        for pieces in texts.values():
            tokens = [token for output, _ in pieces for token in output.token_ids]
            endings.append(pieces[-1][0].finish_reason)
            assert endings[-1] == "abort" or len(tokens) == 20
            if tokens:
                logprobs = np.concatenate([logprobs_of(output) for output, _ in pieces])
                errors = np.array([errors_of(reference, prompt, tokens, logprobs) for reference in references])
                allowed = [list(its) for output, its in pieces for _ in output.token_ids]
                assert all(errors[its, place].min() < 1e-3 for place, its in enumerate(allowed))
    assert set(endings) == {"abort", "length"} and max(spans) > 0
