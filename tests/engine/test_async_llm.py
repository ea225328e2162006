"""`AsyncLLM`: its answers on the real engine, and its lifecycle on one that repeats each prompt."""

import asyncio
import gc
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxserve import AsyncLLM, EngineStoppedError, GenerationError, OverloadedError, SamplingParams
from jaxserve.engine.stream import MAX_BUFFERED_TOKENS
from tests.checkpoints import write_tiny_llama
from tests.server import fake_engine
from tests.server.fake_engine import CRASH, FAIL, HOLD, release

REFERENCE = json.loads((Path(__file__).parents[1] / "references/tiny.json").read_text())
HELD = SamplingParams(seed=HOLD, max_tokens=3)
ONE = SamplingParams(max_tokens=1)


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Makes an `AsyncLLM` with one row, so that a second request runs only once the first has given it up."""
    monkeypatch.setitem(sys.modules, "jaxserve.engine.core", fake_engine)
    return lambda **options: AsyncLLM(tmp_path, skip_tokenizer_init=True, max_num_seqs=1, **options)


async def outputs(results):
    return [result.outputs[0] async for result in results]


async def tokens(results):
    return [token for output in await outputs(results) for token in output.token_ids]


async def started(results):
    await anext(results)
    return results


def test_concurrent_streams_equal_transformers(tmp_path):
    params = SamplingParams(max_tokens=32, temperature=0)
    options = {"dtype": "float32", "kv_cache_tokens": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 16}

    async def main():
        async with AsyncLLM(write_tiny_llama(tmp_path), **options) as llm:
            streams = [llm.generate(case["prompt"], params) for case in REFERENCE["cases"]]
            return await asyncio.gather(*map(outputs, [*streams, llm.chat(REFERENCE["chat"]["messages"], params)]))

    for parts, case in zip(asyncio.run(main()), [*REFERENCE["cases"], REFERENCE["chat"]], strict=True):
        assert [token for part in parts for token in part.token_ids] == case["token_ids"]
        assert "".join(part.text for part in parts) == case["text"]
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


@pytest.mark.parametrize("how", ["break", "cancel", "abort"])
def test_leaving_frees_the_row_and_the_id(fake, how):
    async def main():
        async with fake() as llm:
            if how == "break":
                async for _ in llm.generate([5], HELD, request_id="a"):
                    break
            else:
                reader = asyncio.create_task(outputs(await started(llm.generate([5], HELD, request_id="a"))))
                await asyncio.sleep(0)
                if how == "cancel":
                    reader.cancel()
                    await asyncio.sleep(0)
                else:
                    await llm.abort("a")
                    assert [output.finish_reason for output in await reader] == ["abort"]
            assert await tokens(llm.generate([7], ONE, request_id="a")) == [7]

    asyncio.run(main())


def test_an_abort_reaches_a_prompt_that_is_still_being_checked(fake):
    async def main():
        async with fake() as llm:
            reader = asyncio.create_task(outputs(llm.generate([5] * 100_000, HELD, request_id="a")))
            await asyncio.sleep(0)
            await llm.abort("a")
            await llm.abort("never seen")
            assert [(output.token_ids, output.finish_reason) for output in await reader] == [([], "abort")]

    asyncio.run(main())


def test_a_held_iterator_can_be_closed_and_an_abort_may_come_before_the_first_read(fake):
    async def main():
        async with fake() as llm:
            held = await started(llm.generate([5], HELD, request_id="a"))
            await held.aclose()
            unread = llm.generate([5], HELD, request_id="a")
            await llm.abort("a")
            assert [output.finish_reason for output in await outputs(unread)] == ["abort"]
            assert await tokens(llm.generate([7], ONE, request_id="a")) == [7]

    asyncio.run(main())


def test_a_second_reader_is_refused_and_the_first_goes_on(fake, tmp_path):
    async def main():
        async with fake() as llm:
            results = await started(llm.generate([5], HELD))
            first = asyncio.create_task(tokens(results))
            await asyncio.sleep(0)
            with pytest.raises(RuntimeError, match="another task"):
                await anext(results)
            release(tmp_path)
            assert await first == [5, 5]

    asyncio.run(main())


def test_parameters_changed_after_their_check_fail_that_request_alone(fake):
    async def main():
        async with fake() as llm:
            params = SamplingParams(logit_bias={5: 1})
            params.logit_bias[7] = -math.inf
            with pytest.raises(ValueError, match="logit_bias"):
                await tokens(llm.generate([5], params))
            assert await tokens(llm.generate([7], ONE, request_id=np.str_("a"))) == [7]

    asyncio.run(main())


def test_streams_that_have_ended_unread_hold_their_place_in_the_queue(fake, tmp_path):
    async def main():
        async with fake(max_queued_requests=1) as llm:
            first = await started(llm.generate([5], HELD))
            release(tmp_path)
            second = await started(llm.generate([5], SamplingParams(max_tokens=None)))
            with pytest.raises(OverloadedError, match="max_queued_requests"):
                await tokens(llm.generate([7], ONE))
            await first.aclose()
            await second.aclose()
            assert await tokens(llm.generate([7], ONE)) == [7]

    asyncio.run(main())


def test_a_burst_larger_than_the_socket_arrives_whole_but_for_what_is_cancelled(fake):
    async def main():
        async with fake() as llm:
            tasks = [asyncio.create_task(tokens(llm.generate([300 + i] * 2000, ONE))) for i in range(200)]
            await asyncio.sleep(0)
            for task in tasks[1::2]:
                task.cancel()
            assert await asyncio.gather(*tasks[::2]) == [[300 + i] for i in range(0, 200, 2)]

    asyncio.run(main())


def test_closing_does_not_wait_for_a_copy_of_the_socket(fake):
    async def main():
        llm = fake()
        with llm._client._link.socket.dup():  # as a forked child holds one
            await asyncio.wait_for(llm.close(), 60)

    asyncio.run(main())


def test_refusals_harm_no_other_request(fake, tmp_path):
    async def main():
        async with fake(max_queued_requests=1) as llm:
            running = await started(llm.generate([5, 6], HELD, request_id="a"))
            with pytest.raises(ValueError, match="request_id"):
                await tokens(llm.generate([5], request_id="a"))
            with pytest.raises(ValueError, match="prompt_token_ids"):
                await tokens(llm.generate([-1]))
            queued = asyncio.create_task(tokens(llm.generate([7], ONE)))
            await asyncio.sleep(0)
            with pytest.raises(OverloadedError, match="max_queued_requests"):
                await tokens(llm.generate([8]))
            release(tmp_path)
            assert (await tokens(running), await queued) == ([6, 5], [7])
            with pytest.raises(GenerationError, match="NaN"):
                await tokens(llm.generate([5], SamplingParams(seed=FAIL)))
            assert await tokens(llm.generate([9], ONE)) == [9]

    asyncio.run(main())


def test_a_reader_that_falls_behind_gets_its_tokens_and_then_an_error(fake):
    async def main():
        async with fake() as llm:
            slow = await started(llm.generate([5], SamplingParams(max_tokens=None)))
            assert await tokens(llm.generate([6], ONE)) == [6]
            assert len((await anext(slow)).outputs[0].token_ids) == MAX_BUFFERED_TOKENS
            with pytest.raises(OverloadedError, match="behind"):
                await anext(slow)

    asyncio.run(main())


def test_a_failed_step_ends_every_call(fake, tmp_path):
    async def main():
        async with fake() as llm:
            calls = [tokens(llm.generate([5], params)) for params in (SamplingParams(seed=CRASH), ONE)]
            errors = await asyncio.gather(*calls, return_exceptions=True)
            assert [type(error) for error in errors] == [EngineStoppedError] * 2
            with pytest.raises(EngineStoppedError, match="the device is gone"):
                await tokens(llm.generate([5]))

    asyncio.run(main())
    assert (tmp_path / "closed").exists()


def test_closing_ends_open_and_later_calls(fake, tmp_path):
    async def main():
        async with fake() as llm:
            running = await started(llm.generate([5], HELD))
        assert (tmp_path / "closed").exists()
        for results in (running, llm.generate([5])):
            with pytest.raises(EngineStoppedError, match="closed"):
                await tokens(results)
        await llm.close()

    asyncio.run(main())


def test_it_serves_one_event_loop_after_another_and_stops_when_dropped(fake, tmp_path):
    llm = fake()
    assert [asyncio.run(tokens(llm.generate([token], ONE))) for token in (5, 6)] == [[5], [6]]
    del llm
    gc.collect()
    assert (tmp_path / "closed").exists()
