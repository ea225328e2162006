"""Recordings that are longer than a clip."""

import asyncio
import contextlib
import itertools

import numpy as np
import pytest

from jaxserve import AsyncLLM, SamplingParams
from jaxserve.engine.transcription import Job
from jaxserve.errors import InvalidInputError
from jaxserve.request import CompletionOutput, RequestOutput
from tests.checkpoints import EOS
from tests.seq2seq.checkpoints import RATE, STAMP_BIAS, ZERO, encoded, sound
from tests.seq2seq.conftest import SMALL
from tests.seq2seq.test_models import REFERENCE, heard

SHORT = SamplingParams(temperature=0, max_tokens=6)
LONG = np.concatenate([np.pad(sound(seed, 1.4), (0, 3200)) for seed in range(6)])


def test_a_clip_gives_what_transformers_gives(engines):
    params, reference = SamplingParams(temperature=0, max_tokens=24), REFERENCE["whisper80"]
    result = engines("whisper80").transcribe((sound(0), RATE), params)
    assert (result.text, result.language, result.duration) == (reference["cases"][0]["text"].strip(), "de", 1.5)
    assert result.finish_reason == "length"
    options = {"language": "German", "task": "translate", "prompt": "the water"}
    (segment,) = engines("whisper80").transcribe((sound(0), RATE), params, **options).segments
    assert segment.token_ids == reference["apart"]["tokens"]


def test_a_long_recording_is_its_pieces_in_order(engines):
    llm = engines("whisper80")
    result = llm.transcribe(encoded(LONG, subtype="FLOAT"), SHORT, language="fr")
    cuts = [0, *(segment.end for segment in result.segments)]
    assert [segment.start for segment in result.segments] == cuts[:-1] and cuts[-1] == result.duration == 9.6
    assert len(cuts) == 7 and all(cut % 1.6 > 1.38 for cut in cuts[1:-1])  # in the pauses
    pieces = Job(llm._engine.info, llm._tokenizer, (LONG, RATE)).pieces
    opening = {"prompt": "<|startoftranscript|><|fr|><|transcribe|><|notimestamps|>"}
    texts = [one.outputs[0].text for one in llm.generate([heard(piece.samples) | opening for piece in pieces], SHORT)]
    assert result.text == "".join(texts).strip() and len(set(texts)) > 3


def test_timestamps_follow_transformers_rules(engines):
    params = SamplingParams(
        temperature=0, max_tokens=24, logit_bias=STAMP_BIAS, logits_processors=["whisper_timestamps"]
    )
    theirs = REFERENCE["whisper80"]["timed"]
    (result,) = engines("whisper80").generate(heard(sound(1, 2)) | {"prompt_token_ids": theirs[:3]}, params)
    assert result.outputs[0].token_ids == theirs[3:] and sum(token >= ZERO for token in theirs) > 3


def test_timestamps_make_segments_and_a_phrase_that_was_left_out_is_heard_again(engines):
    llm = engines("whisper80")
    job = Job(llm._engine.info, llm._tokenizer, (sound(0, 2), RATE), language="en", timestamps=True)
    the, water = (llm._tokenizer.encode(word, add_special_tokens=False) for word in (" the", " water"))
    answers = [[ZERO, *the, ZERO + 20, ZERO + 25, *water, ZERO + 55, ZERO + 60, EOS], [*the, ZERO + 99, *water, EOS]]

    def scripted(prompts, params):
        unused = dict.fromkeys(("logprobs", "cumulative_logprob", "stop_reason"))
        output = CompletionOutput(index=0, text="", token_ids=answers.pop(0), finish_reason="stop", **unused)
        known = {"request_id": "", "prompt": None, "prompt_token_ids": [], "num_cached_tokens": 0}
        return [RequestOutput(outputs=[output], finished=True, **known)]

    segments = [(one.start, one.end, one.text) for one in job.run(scripted).segments]
    assert segments == [(0, 0.4, " the"), (0.5, 1.1, " water"), (1.2, 2, " the"), (2, 2, " water")]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("t5_gated", {}, "needs a Whisper"),
        ("whisper80", {"language": "es"}, "language must be one that the model has .de, en, fr"),
        ("whisper80", {"task": "sing"}, "task"),
        ("whisper80", {"prompt": "a <|translate|>"}, "plain text"),
        ("whisper80", {"sampling_params": SamplingParams(n=2)}, "n must be 1"),
        ("whisper128", {"language": "de"}, "language"),
        ("whisper128", {"task": "translate"}, "task"),
    ],
)
def test_what_the_model_cannot_do_is_refused(engines, name, options, message):
    with pytest.raises(InvalidInputError, match=message):
        engines(name).transcribe((sound(0), RATE), **options)


@pytest.mark.slow
def test_async_llm_gives_the_same_and_leaves_nothing_running(engines, folders):
    async def run(llm):
        whole = await llm.transcribe((LONG, RATE), SHORT)
        short = [result async for result in llm.generate(heard(sound(0)), SHORT, request_id="a")]
        job = Job(llm._client.info, llm._client.tokenizer, (LONG, RATE))
        async with contextlib.aclosing(job.follow(llm._client)) as texts:
            await anext(texts)
        with pytest.raises(InvalidInputError, match="NaN"):
            await llm.transcribe((np.append(LONG, np.nan), RATE), SHORT)
        stats = await llm._client.stats()
        await llm.close()
        return whole, short, stats

    whole, short, stats = asyncio.run(run(AsyncLLM(folders("whisper80"), **SMALL, kv_cache_tokens=1024)))
    assert whole == engines("whisper80").transcribe((LONG, RATE), SHORT)
    tokens = list(itertools.chain(*(result.outputs[0].token_ids for result in short)))
    assert tokens == REFERENCE["whisper80"]["cases"][0]["tokens"][:6]
    assert stats.running_requests == stats.waiting_requests == 0
