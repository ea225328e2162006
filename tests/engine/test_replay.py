"""What a real engine does can be replayed from its file."""

import asyncio

import numpy as np
import pytest

from jaxserve import LLM, AsyncLLM, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.replay import command, container, player, schema
from jaxserve.replay.recorder import Recorder
from tests.engine.conftest import SMALL, preempting
from tests.split.nodes import pair, prompt, write_secret

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


def replayed(path):
    recording = container.read(path)
    assert player.play(recording) is None
    return recording, {type(step.input) for step in recording.steps}


def test_preemptions_and_prefix_hits(crowded_llm, tmp_path, monkeypatch):
    ledger = crowded_llm._engine.ledger
    monkeypatch.setattr(ledger, "recorder", Recorder(ledger.state, EngineOptions(model="none", replay_dir=tmp_path)))
    before = ledger.state.num_preemptions
    with preempting(crowded_llm):
        results = crowded_llm.generate([prompt(0, 9) + prompt(seed, 9) for seed in range(5)], GREEDY)
    recording, _ = replayed(ledger.dump("signal"))
    assert sum(len(step.outcome.requeued) for step in recording.steps) == ledger.state.num_preemptions - before
    admissions = [each for step in recording.steps if step.outcome.plan for each in step.outcome.plan.admitted]
    firsts = {recording.names[name].id: cached for _, name, cached in reversed(admissions)}
    assert firsts == {result.request_id: result.num_cached_tokens for result in results} and any(firsts.values())


@pytest.mark.slow
def test_drafts_beams_choices_grammars_and_the_host_tier(tiny_folder, tmp_path):
    options = {"kv_cache_tokens": 128, "max_model_len": 128, "block_size": 4, "kv_cache_host_memory_bytes": 1 << 21}
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    repeats = SamplingParams(temperature=0, max_tokens=24, logit_bias=dict.fromkeys([300, 301], 14.0))
    others = [{"n": 2, "stop": list("aeiou")}, {"n": 2, "use_beam_search": True}, {"regex": "[a-c]{5}"}]
    with LLM(tiny_folder, **SMALL | options, speculative_config=config, replay_dir=tmp_path) as llm:
        for seed in (1, 2, 3, 1):
            llm.generate([prompt(seed, 90)], repeats)
        llm.generate([prompt(seed, 20) for seed in range(3)], [SamplingParams(seed=1, **each) for each in others])
        llm.sleep()
        _, kinds = replayed(llm._engine.ledger.dump("signal"))
    assert kinds >= {schema.Extend, schema.ForkBeams, schema.Hold, schema.Moves, schema.Arrive, schema.DropCache}


@pytest.mark.slow
def test_both_sides_of_split_serving(tiny_folder, tmp_path, capsys):
    with pair(tiny_folder, write_secret(tmp_path), {"replay_dir": tmp_path}) as (context, generation):
        generation.generate([prompt(seed) for seed in range(6)], request_id="mine")
        context.wait_until_idle()
        paths = [node.engine.ledger.dump("signal") for node in (context, generation)]
    assert replayed(paths[0])[1] >= {schema.Pin, schema.Release} and replayed(paths[1])[1] >= {schema.Expect}
    command.replay(paths[1], request="mine", timeline=None)
    assert capsys.readouterr().out.count("a context server was to compute its prompt") == 6


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LLM, AsyncLLM])
def test_a_failed_step_writes_one_file_before_the_caller_hears(tiny_folder, tmp_path, monkeypatch, capsys, kind):
    async def stream(llm):
        return [result async for result in llm.generate([5, 6, 7], GREEDY, request_id="0")]

    monkeypatch.setattr("jaxserve.runner.launched.Launched._fetch", lambda _: np.empty(2**60))
    llm = kind(tiny_folder, **SMALL, replay_dir=tmp_path)
    with pytest.raises(Exception, match="array is too big"):
        llm.generate([[5, 6, 7]], GREEDY) if kind is LLM else asyncio.run(stream(llm))
    [path] = tmp_path.iterdir()
    assert command.replay(path, request="0", timeline=None)
    text = capsys.readouterr().out
    assert "Written on a crash" in text and "a prompt of 3 tokens" in text and "the recording ends" in text
