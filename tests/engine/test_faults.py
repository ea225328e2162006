"""The library when a step fails or hangs, or the device's memory runs out; and the watchdog's count of time."""

import asyncio
import re
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, AsyncLLM, EngineStoppedError, InvalidInputError, SamplingParams
from jaxserve.engine import exhaustion, grammars, watchdog
from jaxserve.engine.watchdog import Pulse, Watchdog
from jaxserve.runner.page_memory import PageMemory
from jaxserve.runner.programs import Program
from jaxserve.runner.step import Runner
from tests.checkpoints import write_tiny_llama
from tests.engine.conftest import SMALL
from tests.server import fake_engine
from tests.server.fake_engine import HOLD, exhaust, inject, release
from tests.server.harness import PATIENCE, eventually

ADVICE = "Lower gpu_memory_utilization or kv_cache_tokens, .* or max_num_batched_tokens or max_num_seqs"


def test_memory_that_runs_out_at_the_start_names_the_options(tiny_folder, monkeypatch):
    monkeypatch.setattr(PageMemory, "take", exhaust)
    with pytest.raises(InvalidInputError, match=f"{ADVICE}.* needs quantization"):
        LLM(tiny_folder, skip_tokenizer_init=True, **SMALL)


def test_memory_that_runs_out_in_a_step_names_them_too_and_closes_the_engine(tiny_folder, monkeypatch):
    monkeypatch.setattr(Runner, "launch", lambda runner, plan: exhaust(None))
    with LLM(tiny_folder, skip_tokenizer_init=True, **SMALL) as llm:
        with pytest.raises(jax.errors.JaxRuntimeError, match=ADVICE):
            llm.generate([5, 6])
        with pytest.raises(EngineStoppedError, match="a step failed"):
            llm.generate([5, 6])


def test_other_errors_get_no_advice_about_memory():
    assert not exhaustion.is_exhaustion(RuntimeError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded"))
    assert not exhaustion.is_exhaustion(InvalidInputError(exhaustion.ADVICE))


@pytest.mark.gpu
def test_a_card_that_runs_out_is_recognised():
    with pytest.raises(Exception) as caught:
        jax.numpy.ones(1 << 40, "int8").block_until_ready()
    assert exhaustion.is_exhaustion(caught.value)


@pytest.mark.slow
def test_an_infinite_logit_fails_only_the_requests_in_which_it_is_positive(tmp_path):
    """One weight of the head is infinite, so the other sign must fail exactly the other prompts."""
    tensors, failed = load_file((folder := write_tiny_llama(tmp_path)) / "model.safetensors"), []
    prompts, settings = [[token] for token in range(100, 116)], [{"temperature": 0}, {}, {"repetition_penalty": 1.2}]
    for weight in (np.inf, -np.inf):
        tensors["lm_head.weight"][50, 0] = weight
        save_file(tensors, folder / "model.safetensors")
        with LLM(folder, skip_tokenizer_init=True, **SMALL) as llm:
            for its in settings:
                results = llm.generate(prompts, SamplingParams(max_tokens=1, **its))
                failed.append([result.outputs[0].finish_reason == "error" for result in results])
    assert 0 < sum(failed[0]) < len(prompts)
    assert failed == [failed[0]] * 3 + [[not one for one in failed[0]]] * 3


def test_async_llm_gives_up_a_step_that_hangs(tmp_path, monkeypatch):
    async def read(results):
        return [result async for result in results]

    async def main():
        async with AsyncLLM(tmp_path, skip_tokenizer_init=True, max_num_seqs=1, step_timeout=0.5) as llm:
            inject(tmp_path, "hang")
            calls = [read(llm.generate([5], SamplingParams(seed=HOLD))) for _ in range(2)]
            errors = await asyncio.gather(*calls, return_exceptions=True)
            errors += await asyncio.gather(read(llm.generate([5])), return_exceptions=True)
        assert [(type(error), "step_timeout" in str(error)) for error in errors] == [(EngineStoppedError, True)] * 3

    monkeypatch.setitem(sys.modules, "jaxserve.engine.core", fake_engine)
    try:
        asyncio.run(asyncio.wait_for(main(), PATIENCE))
        assert (tmp_path / "dumped-stall").exists() and not (tmp_path / "closed").exists()
    finally:
        release(tmp_path)
    eventually((tmp_path / "closed").exists)  # a step that does return still frees the device


@pytest.mark.slow
def test_a_compile_on_first_use_is_no_hang(tiny_folder, monkeypatch):
    limit, compile_, delayed = 2, Program.compile, []

    def slowly(*arguments):
        delayed.append(delayed or time.sleep(1.5 * limit))
        return compile_(*arguments)

    async def main():
        async with AsyncLLM(tiny_folder, skip_tokenizer_init=True, step_timeout=limit, **SMALL) as llm:
            monkeypatch.setattr(Program, "compile", slowly)
            return [result async for result in llm.generate([5, 6], SamplingParams(max_tokens=1, temperature=0))]

    assert asyncio.run(main())[-1].finished and delayed


@pytest.mark.slow
def test_a_request_that_waits_for_its_grammar_or_through_a_sleep_is_no_hang(tiny_folder, monkeypatch):
    limit, compile_, delayed = 3, grammars._compile, []

    def slowly(*arguments):
        delayed.append(time.sleep(1.5 * limit))
        return compile_(*arguments)

    async def main():
        async with AsyncLLM(tiny_folder, step_timeout=limit, **SMALL) as llm:
            results = llm.generate([5, 6], SamplingParams(max_tokens=301, regex="( [a-z]){150}"))
            text = (await anext(results)).outputs[0].text
            await llm.sleep()
            await asyncio.sleep(1.5 * limit)
            await llm.wake_up()
            return text + "".join([result.outputs[0].text async for result in results])

    monkeypatch.setattr(grammars, "_compile", slowly)
    assert re.fullmatch("( [a-z]){150}", asyncio.run(main())) and delayed


@pytest.mark.parametrize(
    ("limit", "looks", "excused", "first_alarm"),
    [
        (8, range(20), (), 8),
        (8, [0, 1, *range(1000, 1020)], (), 1005),  # it was stopped along with the engine
        (8, range(20), range(5, 8), 15),
        (0, range(20), (), None),
    ],
)
def test_only_time_that_was_seen_to_pass_in_one_step_counts(limit, looks, excused, first_alarm):
    pulse, alarms = Pulse(), []
    dog = Watchdog(pulse, limit, lambda: now in excused)
    pulse.work()
    for now in looks:
        alarms += [now] * dog.sees_hang(now)
    assert next(iter(alarms), None) == first_alarm
    for change in (pulse.work, pulse.rest):
        for now in range(2000, 2020):
            change()
            assert not dog.sees_hang(now)


def test_a_process_with_no_supervisor_is_told_of_its_hang():
    code = f"""
import os, runpy, time
runpy.run_path({watchdog.__file__!r})["guard"](0.2, lambda reason: os._exit(3)).work()
time.sleep({PATIENCE})
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 3 and "line 4 in <module>" in done.stderr
