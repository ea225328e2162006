"""Choices, `best_of` and beams, through `LLM` and `AsyncLLM`."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from jaxserve import AsyncLLM, InvalidInputError, SamplingParams
from tests.checkpoints import TOKENIZER_SIZE
from tests.engine import book
from tests.engine.conftest import SMALL, preempting
from tests.models.dense import dense_logits
from tests.references import load_reference

PROMPT, BEAMS = load_reference("tiny")["cases"][0]["prompt_token_ids"], load_reference("decoding")["beams"]
CHOICES = SamplingParams(n=3, seed=7, max_tokens=14, ignore_eos=True, temperature=1.5)


def ids(result):
    return [output.token_ids for output in result.outputs]


def test_beams_equal_transformers(tiny_llm, crowded_llm):
    params = [SamplingParams(**case["params"]) for case in BEAMS]
    expected = [case["outputs"] for case in BEAMS]
    assert len({str(outputs) for outputs in expected}) >= 9  # the settings matter
    assert list(map(ids, tiny_llm.generate([PROMPT] * len(params), params))) == expected
    with preempting(crowded_llm):
        long = [replace(CHOICES, n=1, max_tokens=60)] * 2
        assert list(map(ids, crowded_llm.generate([PROMPT] * (len(params) + 2), long + params)[2:])) == expected


def test_a_beam_reports_its_own_logprobs_and_text(tiny_llm, tiny_folder):
    params = SamplingParams(use_beam_search=True, n=3, max_tokens=9, logprobs=1, presence_penalty=-2.0)
    for index, output in enumerate(tiny_llm.generate(PROMPT, params)[0].outputs):
        logprobs = special.log_softmax(dense_logits(tiny_folder, PROMPT + output.token_ids)[len(PROMPT) - 1 : -1], 1)
        for token, position, row in zip(output.token_ids, output.logprobs, logprobs, strict=True):
            assert set(position) == {token, row.argmax()}
            assert position[token].rank == 1 + (row > row[token]).sum()
        assert output.cumulative_logprob == pytest.approx(logprobs[range(9), output.token_ids].sum(), abs=1e-3)
        assert (output.index, output.finish_reason) == (index, "length")
        assert output.text == tiny_llm._tokenizer.decode(output.token_ids)


@pytest.mark.parametrize(("rate", "temperature"), [(0.0, 2.0), (3.0, 1.0)])
def test_diversity_handicaps_siblings_and_temperature_applies(tiny_llm, tiny_folder, rate, temperature):
    beams = [(0.0, [])]
    for _ in range(5):
        candidates = []
        for score, output in beams:
            row = special.log_softmax(dense_logits(tiny_folder, PROMPT + output)[-1] / temperature)[:TOKENIZER_SIZE]
            best = enumerate(np.argsort(-row)[:4].tolist())
            candidates += [
                (score + row[token] - rate * rank, score + row[token], [*output, token]) for rank, token in best
            ]
        beams = [candidate[1:] for candidate in sorted(candidates, reverse=True)[:4]]
    plain = SamplingParams(use_beam_search=True, n=4, max_tokens=5)
    varied = replace(plain, beam_search_diversity_rate=rate, temperature=temperature)
    first, second = map(ids, tiny_llm.generate([PROMPT] * 2, [varied, plain]))
    assert first == [output for _, output in sorted(beams, reverse=True)] != second


def test_a_search_with_few_ways_gives_those_that_there_are(tiny_llm):
    params = SamplingParams(use_beam_search=True, n=4, max_tokens=2, allowed_token_ids=[7, 8], no_repeat_ngram_size=1)
    two, none = tiny_llm.generate([PROMPT] * 2, [params, replace(params, max_tokens=3)])
    assert sorted(ids(two)) == [[7, 8], [8, 7]]
    assert {output.finish_reason for output in none.outputs} == {"error"} and not tiny_llm._engine._searches


@pytest.mark.parametrize(
    "fields", [{}, {"frequency_penalty": 1.0}, {"mirostat_mode": 2, "mirostat_tau": 4, "mirostat_eta": 1}]
)
def test_seeded_choices_differ_and_repeat(tiny_llm, crowded_llm, tiny_folder, fields):
    params = replace(CHOICES, **fields)
    prompts = [PROMPT[:1], PROMPT * 2, [*PROMPT, *range(9, 40)][:17], PROMPT * 2]
    alone = [ids(tiny_llm.generate(prompt, params)[0]) for prompt in prompts]
    assert all(len(set(map(tuple, outputs))) == 3 for outputs in alone)
    assert ids(tiny_llm.generate(PROMPT * 2, replace(params, n=1))[0]) == alone[1][:1]
    assert not {*map(tuple, alone[1])} & {*map(tuple, ids(tiny_llm.generate(PROMPT * 2, replace(params, seed=8))[0]))}
    shown = replace(params, logprobs=0, logprobs_mode="processed_logprobs")
    with preempting(crowded_llm):
        results = crowded_llm.generate(prompts * 2, [params] * 4 + [shown] * 4)
    assert list(map(ids, results)) == alone * 2
    for prompt, result in zip(prompts, results[4:], strict=True):
        for output in result.outputs:
            steps = zip(
                book.distributions(tiny_folder, prompt, output.token_ids, params), output.token_ids, strict=True
            )
            assert output.cumulative_logprob == pytest.approx(sum(row[token] for row, token in steps), abs=5e-3)


@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_best_of_returns_the_likeliest(tiny_llm, length_penalty):
    params = replace(CHOICES, n=8, logprobs=0, stop_token_ids=range(300, 400, 2))
    each = tiny_llm.generate(PROMPT, params)[0].outputs
    each.sort(key=lambda output: -output.cumulative_logprob / len(output.token_ids) ** length_penalty)
    best = tiny_llm.generate(PROMPT, replace(params, n=4, best_of=8, logprobs=None, length_penalty=length_penalty))[0]
    assert [(output.index, output.text, output.logprobs) for output in best.outputs] == [
        (index, output.text, None) for index, output in enumerate(each[:4])
    ]


def with_stops(llm):
    """Settings whose stops end two of three choices early, and the texts that they leave."""
    texts = [output.text for output in llm.generate(PROMPT, CHOICES)[0].outputs]
    stops = [texts[0][3:9], texts[2][12:18]]
    return replace(CHOICES, stop=stops), [texts[0][:3], texts[1], texts[2][:12]]


def test_a_stop_string_ends_its_choice_alone(tiny_llm, monkeypatch):
    (params, texts), running, step = with_stops(tiny_llm), [], tiny_llm._engine.step
    monkeypatch.setattr(
        tiny_llm._engine, "step", lambda: running.append(tiny_llm._engine.stats().running_requests) or step()
    )
    outputs = tiny_llm.generate(PROMPT, params)[0].outputs
    assert [output.text for output in outputs] == texts
    assert [output.finish_reason for output in outputs] == ["stop", "length", "stop"]
    assert (max(running), running[-1]) == (3, 1)


def test_groups_stream_and_abort_whole(tiny_llm, tiny_folder):
    params, texts = with_stops(tiny_llm)

    async def main():
        async with AsyncLLM(tiny_folder, **SMALL | {"max_num_batched_tokens": 2}) as llm:
            results = [result async for result in llm.generate(PROMPT, replace(params, prompt_logprobs=0))]
            pieces = [output for result in results for output in result.outputs]
            assert ["".join(piece.text for piece in pieces if piece.index == index) for index in range(3)] == texts
            assert sorted(piece.index for piece in pieces if piece.finish_reason) == [0, 1, 2]
            assert [result.finished for result in results] == [False] * (len(results) - 1) + [True]
            assert len(results[0].prompt_logprobs) == len(PROMPT) and results[1].prompt_logprobs is None

            (ranked,) = [result async for result in llm.generate(PROMPT, replace(CHOICES, n=1, best_of=3))]
            assert ids(ranked) == ids(tiny_llm.generate(PROMPT, replace(CHOICES, n=1, best_of=3))[0])

            async for result in llm.generate(PROMPT, replace(CHOICES, max_tokens=400), "long"):
                await llm.abort("long")
                last = result
            assert [output.finish_reason for output in last.outputs] == ["abort"] * 3
            stats = await llm._client.stats()
            assert (stats.running_requests, stats.free_pages) == (0, stats.total_pages)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 3, "best_of": 2}, "best_of .* at least n"),
        ({"n": 9}, "n is 9, but max_num_seqs is 8"),
        ({"best_of": 8, "max_tokens": 300}, "lower best_of or max_tokens"),
        ({"length_penalty": 2.0}, "length_penalty needs"),
        ({"early_stopping": True}, "early_stopping needs"),
        ({"use_beam_search": True, "early_stopping": "always"}, "early_stopping"),
        ({"use_beam_search": True, "top_p": 0.5}, "top_p cannot be used with use_beam_search"),
        ({"use_beam_search": True, "stop": "."}, "stop cannot be used with use_beam_search"),
        ({"use_beam_search": True, "max_tokens": 0}, "max_tokens"),
        ({"use_beam_search": True, "stop_token_ids": range(128)}, "stop_token_ids"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tiny_llm, fields, words):
    with pytest.raises(InvalidInputError, match=words):
        tiny_llm.generate(PROMPT, SamplingParams(**fields))
