"""The audio routes through their real clients. The engine repeats each prompt, so a transcript repeats `prompt`."""

import dataclasses
import json

import numpy as np
import openai
import pytest
from tritonclient.utils import InferenceServerException

from jaxserve.models.seq2seq.loading import load_config
from tests.checkpoints import write_json
from tests.frontends.triton.client import infer
from tests.seq2seq.checkpoints import DE, NO_TIMESTAMPS, PREVIOUS, START, TRANSLATE, encoded, sound, write_whisper
from tests.seq2seq.test_transcription import LONG
from tests.server import fake_engine
from tests.server.harness import Server

ASKED = {"model": "tiny", "file": ("a.mp3", encoded(LONG, kind="FLAC"), "text/plain"), "prompt": "the water"}
SHORT = {"extra_body": {"max_completion_tokens": 3}}
TEXT = " ".join(["the water"] * 6)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = load_config(folder := write_whisper(tmp_path_factory.mktemp("whisper")))
    info = {"encoder": dataclasses.asdict(config.encoder_info), "encoder_pages": 64, "vocab_size": config.vocab_size}
    write_json(folder / "engine-info.json", info | {"logits_processors": ["whisper_timestamps"]})
    flags = "--served-model-name=tiny", "--max-model-len=16", "--max-media-bytes=1000000", "--max-request-bytes=50000"
    with Server(folder, *flags) as server:
        yield server.ready()
        server.wait_until_idle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def audio(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0) as client:
        yield client.audio


def test_each_format_has_the_whole_recording(audio):
    def asked(**fields):
        return audio.transcriptions.create(**ASKED, **SHORT, language="de", temperature=0.2, **fields)

    assert (asked().text, asked().usage.seconds) == (TEXT, 10)
    assert asked(response_format="text") == TEXT + "\n"
    verbose = asked(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.text, verbose.language, verbose.duration, verbose.segments[-1].end) == (TEXT, "german", 9.6, 9.6)
    end = f"{verbose.segments[0].end:.3f}"
    assert asked(response_format="vtt").startswith(
        f"WEBVTT\n\n00:00:00.000 --> 00:00:0{end}\nthe water\n\n00:00:0{end}"
    )
    assert asked(response_format="srt").startswith(
        f"1\n00:00:00,000 --> 00:00:0{end.replace('.', ',')}\nthe water\n\n2\n"
    )
    *deltas, done = asked(stream=True)
    assert "".join(event.delta for event in deltas) == done.text == TEXT and done.type == "transcript.text.done"


def test_a_translation_asks_the_model_for_that(server, audio):
    assert audio.translations.create(**ASKED, extra_body={"max_completion_tokens": 3, "language": "de"}).text == TEXT
    first, _, _, *opening = fake_engine.requests(server.folder)[-1]["prompt"]
    assert (first, opening) == (PREVIOUS, [START, DE, TRANSLATE, NO_TIMESTAMPS])


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"file": b"words, not a sound"}, 400, "not a WAV"),
        ({"file": b"", "stream": True}, 400, "empty"),
        ({"file": bytes(1_000_001)}, 413, "max_media_bytes"),
        ({"prompt": "a" * 50_001}, 413, "max_request_bytes"),
        ({"model": "whisper-1"}, 404, "whisper-1"),
        ({"language": "xx"}, 400, "language"),
        ({"temperature": -1}, 400, "temperature"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"response_format": "srt", "stream": True}, 400, "stream"),
        ({"response_format": "verbose_json", "timestamp_granularities": ["word"]}, 400, "timestamp_granularities"),
        ({"include": ["logprobs"]}, 400, "include"),
    ],
)
def test_bad_requests_are_refused_by_name(audio, fields, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        audio.transcriptions.create(**ASKED | {"language": "en"} | fields)
    assert caught.value.status_code == status


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/json", b"{}"),
        ("multipart/form-data", b"--b--"),
        ("multipart/form-data; boundary=b", b""),
        ("multipart/form-data; boundary=b", b"--b--\r\n"),
        ("multipart/form-data; boundary=b", b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nRIFF'),
        ("multipart/form-data; boundary=b", b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n\r\n' * 99),
    ],
)
def test_a_body_that_is_no_whole_form_is_refused(server, kind, body):
    reply = server.http("/v1/audio/transcriptions", body, headers={"Content-Type": kind})
    assert reply.status == 400 and json.load(reply)["error"]["message"]


def test_whisper_bls_takes_a_batch_of_samples_or_files(server):
    prefixes = np.array([[b" the<|startoftranscript|>"], [b" water<|startoftranscript|>"]], object)
    lengths = np.array([[len(sound(0))], [len(LONG)]], np.int32)
    wav = np.stack([np.pad(sound(0), (0, len(LONG) - len(sound(0)))), LONG])[:, :50_000]
    files = np.array([[encoded(one[:length])] for one, (length,) in zip(wav, lengths, strict=True)], object)
    for inputs in ({"WAV": wav, "WAV_LENS": np.minimum(lengths, 50_000)}, {"WAV": files}):
        texts = infer(server, "whisper_bls", TEXT_PREFIX=prefixes, **inputs)["TRANSCRIPTS"].ravel()
        assert [text.split() for text in texts] == [[b"the"] * 7, [b"water"] * 14]
    with pytest.raises(InferenceServerException, match="WAV_LENS must be an integer from 1 to 50000"):
        infer(server, "whisper_bls", WAV=wav, WAV_LENS=lengths)
