"""The prompt's logprobs, and logits, against the dense model."""

import jax
import numpy as np
import pytest
from scipy import special

from jaxserve import InvalidInputError, SamplingParams
from jaxserve.engine import intake
from jaxserve.engine.transcript import Transcript
from tests.engine.conftest import preempting
from tests.models.dense import dense_logits

RNG = np.random.default_rng(0)


def check_scores(folder, result, top):
    prompt = result.prompt_token_ids
    logits = dense_logits(folder, prompt)
    np.testing.assert_allclose(result.prompt_logits, logits, atol=1e-3)
    assert result.prompt_logprobs[0] is None
    for token, position, row in zip(prompt[1:], result.prompt_logprobs[1:], logits[:-1], strict=True):
        order, row = np.argsort(-row).tolist(), special.log_softmax(row)
        assert set(position) == {token, *order[:top]}
        for candidate, entry in position.items():
            assert entry.logprob == pytest.approx(row[candidate], abs=1e-3)
            assert (row > row[candidate] + 1e-4).sum() < entry.rank <= (row > row[candidate] - 1e-4).sum()
    for output in result.outputs:
        if output.token_ids:
            expected = dense_logits(folder, prompt + output.token_ids)[len(prompt) - 1 : -1]
            np.testing.assert_allclose(output.logits, expected, atol=1e-3)


def scored(**fields):
    return SamplingParams(**{"prompt_logprobs": 2, "prompt_logits": True, "output_logits": True, "seed": 0} | fields)


def test_scores_are_the_same_with_chunks_prefix_hits_and_preemption(crowded_llm, tiny_folder):
    stem = RNG.integers(3, 500, 50).tolist()
    crowded_llm.generate(stem, SamplingParams(max_tokens=1))
    kinds = [{}, {"n": 2}, {"use_beam_search": True, "n": 2}, {"best_of": 2}, {"typical_p": 0.5, "temperature": 2.0}]
    prompts = [stem[:length] for length in (17, 1, 2, 9, 8, 30, 16, 5, 13, 50)]
    with preempting(crowded_llm):
        results = crowded_llm.generate(prompts, [scored(max_tokens=18, **kind) for kind in kinds * 2])
    for result in results:
        check_scores(tiny_folder, result, 2)
        assert result.num_cached_tokens == 0


def test_a_prompt_that_is_preempted_half_scored_is_scored_once(crowded_llm, tiny_folder, monkeypatch):
    repeats, add = [], Transcript._add_prompt
    monkeypatch.setattr(Transcript, "_add_prompt", lambda *arguments: repeats.append(arguments[2]) or add(*arguments))
    prompts = [RNG.integers(3, 500, length).tolist() for length in (2, 2, 2, 74)]
    params = [SamplingParams(max_tokens=10, ignore_eos=True)] * 3 + [scored(max_tokens=1)]
    with preempting(crowded_llm):
        check_scores(tiny_folder, crowded_llm.generate(prompts, params)[-1], 2)
    assert max(repeats) > 0


def test_scoring_alone_generates_nothing(tiny_llm, tiny_folder):
    prompts = [RNG.integers(3, 500, length).tolist() for length in (1, 70, 5, 33)]
    for result in tiny_llm.generate(prompts, scored(max_tokens=0, prompt_logprobs=20, logprobs=1)):
        check_scores(tiny_folder, result, 20)
        (output,) = result.outputs
        assert (output.token_ids, output.text, output.logprobs, output.finish_reason) == ([], "", [], "length")
    (unscored,) = tiny_llm.generate(prompts[1], SamplingParams(max_tokens=0))
    assert (unscored.prompt_logprobs, unscored.prompt_logits, unscored.num_cached_tokens) == (None, None, 64)


def test_a_long_prompts_logits_never_exist_together(tiny_llm, monkeypatch):
    scorer, most = tiny_llm._engine._runner._scorer, []

    def launch(*arguments, launch=scorer._launch):
        most.append(sum(array.nbytes for array in jax.live_arrays()))
        return launch(*arguments)

    monkeypatch.setattr(scorer, "_launch", launch)
    (result,) = tiny_llm.generate(RNG.integers(3, 500, 500), SamplingParams(max_tokens=0, prompt_logprobs=1))
    assert len(result.prompt_logprobs) == 500 and len(most) == 16
    assert max(most) - most[0] < 32 * 512 * 4


def test_logits_past_the_limit_are_refused(tiny_llm, monkeypatch):
    monkeypatch.setattr(intake, "MAX_LOGITS_BYTES", 10 * 512 * 4)
    tiny_llm.generate([3] * 4, scored(max_tokens=3, n=2))
    with pytest.raises(InvalidInputError, match=r"may cover 10 positions .* may have 11"):
        tiny_llm.generate([3] * 5, scored(max_tokens=3, n=2))
