"""The pipeline reads only as much of a row as its longest text needs, and no result shows it."""

import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.runner import pipeline
from tests.engine.conftest import SMALL

RULES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "penalty_mode": "relative", "dry_multiplier": 0.8}
PARAMS = SamplingParams(
    **RULES, temperature=0, max_tokens=48, ignore_eos=True, logprobs=3, logprobs_mode="processed_logprobs"
)


def check(llm, monkeypatch, params, tokens):
    own, widths = llm._engine.runner._pipeline, []
    constrain = own._constrain
    monkeypatch.setattr(own, "_constrain", lambda width, *rest: widths.append(width) or constrain(width, *rest))
    [whole] = llm.generate([[7, 8, 9] * 3], params)[0].outputs
    assert set(widths) == {512 // 16}
    widths.clear()
    monkeypatch.setattr(pipeline, "_WIDTHS", (tokens,))
    [narrow] = llm.generate([[7, 8, 9] * 3], params)[0].outputs
    assert widths == sorted(widths) and set(widths) == {tokens // 16, 512 // 16}
    assert narrow.token_ids == whole.token_ids
    assert narrow.cumulative_logprob == pytest.approx(whole.cumulative_logprob, abs=1e-4)
    return narrow


def test_a_text_grows_from_one_width_to_the_next(tiny_llm, monkeypatch):
    check(tiny_llm, monkeypatch, PARAMS, 48)


@pytest.mark.slow
def test_accepted_drafts_do_not_outrun_the_width(tiny_folder, monkeypatch):
    settings = {"temperature": 0, "max_tokens": 200, "logprobs": 1, "logprobs_mode": "processed_logprobs"}
    params = SamplingParams(**settings, frequency_penalty=0.05, logit_bias={7: 12}, ignore_eos=True)
    with LLM(tiny_folder, **SMALL, speculative_config={"method": "ngram", "num_speculative_tokens": 7}) as llm:
        assert check(llm, monkeypatch, params, 160).num_accepted_tokens > 20
