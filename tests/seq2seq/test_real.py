"""Published checkpoints against transformers' recorded answers. The speech needs Debian's pocketsphinx-testdata."""

import difflib
import re

import numpy as np
import openai
import pytest
import soxr
from huggingface_hub import snapshot_download

from jaxserve import LLM, SamplingParams
from tests.frontends.triton.client import infer
from tests.seq2seq import recordings
from tests.seq2seq.checkpoints import RATE, encoded
from tests.seq2seq.recordings import T5S, WHISPER
from tests.seq2seq.test_models import REFERENCE, assert_equal, error_in, heard
from tests.server.harness import Server

pytestmark = [pytest.mark.slow, pytest.mark.hub]
needs_speech = pytest.mark.skipif(not recordings.FOLDER.is_dir(), reason="pocketsphinx-testdata is not installed")

OPTIONS = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_tokens": 8192}
CASES = REFERENCE[WHISPER]["cases"]


def likeness(text, times):
    """The share of the reading's words that the text has, in their order."""
    read = re.sub(r"<.*?>|\(.*?\)", "", (recordings.FOLDER / "transcription").read_text()).replace("mister", "mr")
    words = re.findall(r"[a-z]+", text.lower())
    return difflib.SequenceMatcher(None, words, read.split() * times, autojunk=False).ratio()


def stereo(samples, rate, kind):
    return encoded(soxr.resample(samples, RATE, rate)[:, None] * [1.1, 0.9], rate, kind)


@pytest.fixture(scope="module")
def whisper():
    with LLM(WHISPER, **OPTIONS) as llm:
        yield llm


@needs_speech
def test_whisper_equals_transformers(whisper):
    prompts = [heard(sentence) for sentence in recordings.sentences()]
    results = whisper.generate(prompts, SamplingParams(temperature=0, max_tokens=100, logprobs=0))
    for result, case in zip(results, CASES, strict=True):
        assert_equal(result, case)
    (result,) = whisper.generate(prompts[0], SamplingParams(use_beam_search=True, best_of=3, max_tokens=100))
    assert result.prompt_token_ids + result.outputs[0].token_ids == REFERENCE[WHISPER]["beams"]


@needs_speech
def test_whispers_timestamps_are_transformers(whisper):
    segments = whisper.transcribe((recordings.joined(1), RATE), timestamps=True).segments
    theirs = REFERENCE[WHISPER]["segments"]
    assert [segment.text for segment in segments] == [text for _, _, text in theirs]
    # The last of transformers' ends after the recording does.
    np.testing.assert_allclose([(one.start, one.end) for one in segments], [one[:2] for one in theirs], atol=0.3)


@needs_speech
@pytest.mark.parametrize("timestamps", [False, True])
def test_a_long_recording_is_transcribed_whole(whisper, timestamps):
    result = whisper.transcribe(stereo(recordings.joined(3), 44_100, "MP3"), timestamps=timestamps)
    print(result.text, likeness(result.text, 3), [(one.start, one.end) for one in result.segments])
    assert result.duration > 81 and (result.language, result.finish_reason) == ("en", "stop")
    assert likeness(result.text, 3) > 0.95  # a missing sentence would cost more


@needs_speech
def test_the_real_clients_get_transformers_text_from_three_formats():
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    sentence, text = recordings.sentences()[0], CASES[0]["text"].strip()
    folder = snapshot_download(WHISPER, allow_patterns=["*.json", "model.safetensors"])
    with Server(folder, *flags, "--served-model-name=whisper", fake=False) as server:
        create = openai.OpenAI(base_url=f"{server.ready().url}/v1", api_key="-").audio.transcriptions.create
        for file in (
            stereo(sentence, 48_000, "WAV"),
            stereo(sentence, 22_050, "FLAC"),
            stereo(sentence, 44_100, "MP3"),
        ):
            assert create(model="whisper", file=file).text == text
            assert infer(server, "whisper_bls", WAV=np.array([[file]], object))["TRANSCRIPTS"].item().decode() == text
        prefix = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
        outputs = infer(server, "whisper_bls", TEXT_PREFIX=prefix, WAV=sentence[None], WAV_LENS=len(sentence))
        assert outputs["TRANSCRIPTS"].item().decode() == text
        *deltas, done = create(model="whisper", file=encoded(recordings.joined(2), kind="FLAC"), stream=True)
        assert "".join(event.delta for event in deltas) == done.text and likeness(done.text, 2) > 0.95
        server.wait_until_idle()
        assert server.stats().compiles_since_ready == 0


@pytest.mark.parametrize("name", T5S)
def test_t5_equals_transformers(name):
    reference = REFERENCE[name]
    with LLM(name, **OPTIONS) as llm:
        results = llm.generate(reference["given"], SamplingParams(temperature=0, max_tokens=40, logprobs=0))
        (best,) = llm.generate(reference["given"][0], SamplingParams(use_beam_search=True, best_of=3, max_tokens=40))
    for result, case in zip(results, reference["cases"], strict=True):
        assert_equal(result, case)
    assert best.prompt_token_ids + best.outputs[0].token_ids == reference["beams"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(T5S[0], "float16"), (T5S[0], "bfloat16"), pytest.param(WHISPER, "bfloat16", marks=needs_speech)],
)
def test_16_bits_are_about_as_close_as_transformers(name, dtype):
    reference = REFERENCE[name]
    given = reference["given"][:1] if "given" in reference else [heard(recordings.sentences()[0])]
    error = error_in(dtype, name, given, reference["cases"], "xla", attention_backend="xla", kv_cache_tokens=4096)
    print(error, reference["errors"][dtype])
    assert 0 < error <= 1.5 * reference["errors"][dtype]
