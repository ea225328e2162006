"""Recordings as people have them, and as they should not be."""

import struct

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from jaxserve.errors import InvalidInputError
from jaxserve.media import audio
from tests.seq2seq.checkpoints import RATE, encoded, sound


def decoded(recording):
    return np.concatenate(list(audio.blocks(recording, RATE)))


def distance(ours, exact):
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("bins", "seconds"), [(80, 0.001), (80, 1.3), (128, 2)])
def test_the_spectrogram_is_transformers(bins, seconds):
    samples = sound(0, seconds) + np.float32(0.1)
    theirs = WhisperFeatureExtractor(bins, chunk_length=2)(samples, sampling_rate=RATE).input_features[0]
    np.testing.assert_allclose(
        audio.log_mel(samples, bins=bins, frames=200, rate=RATE, fft=400, hop=160), theirs, atol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels", "tolerance"),
    [
        ("WAV", "PCM_16", 16_000, 1, 0.001),
        ("WAV", "PCM_U8", 11_025, 1, 0.05),
        ("WAV", "ULAW", 8000, 1, 0.2),  # its band ends below the highest tone
        ("WAVEX", "PCM_24", 96_000, 6, 0.002),
        ("FLAC", "PCM_24", 44_100, 2, 0.002),
        ("MP3", None, 48_000, 2, 0.1),
        ("MP3", None, 22_050, 1, 0.1),
        ("OGG", "VORBIS", 44_100, 1, 0.1),
    ],
)
def test_a_file_gives_its_sound_at_any_rate(kind, subtype, rate, channels, tolerance):
    samples = sound(1, 3, rate)[:, None] * np.linspace(0, 2, channels + 2)[1:-1]  # their mean is the sound
    assert distance(decoded(encoded(samples, rate, kind, subtype)), sound(1, 3)) < tolerance


def test_arrays_may_be_integers_and_have_their_channels_on_either_axis():
    stereo = np.stack([sound(1, rate=44_100) * 1.5, sound(1, rate=44_100) * 0.5])
    for array in (stereo, stereo.T, (stereo * 2**15).astype(np.int16), stereo.mean(axis=0).tolist()):
        assert distance(decoded((array, 44_100.0)), sound(1)) < 0.002


def test_files_that_were_written_to_a_pipe_are_read_whole():
    wav, flac = bytearray(encoded(sound(1, 5))), bytearray(encoded(sound(1, 5), kind="FLAC"))
    wav[4:8] = wav[40:44] = b"\xff" * 4  # the sizes
    flac[22:26] = bytes(4)  # the number of samples
    for data in (wav, flac):
        assert distance(decoded(data), sound(1, 5)) < 0.001


def test_an_mp3_that_states_no_length_is_read_whole():
    """Its first frames are its largest, so a length that is guessed from them is too short."""
    noise = np.random.RandomState(0).uniform(-0.5, 0.5, RATE)
    data = encoded(np.concatenate([noise, np.zeros(8 * RATE), sound(1, 1)]), kind="MP3", bitrate_mode="VARIABLE")
    bare = data[data.index(data[:2], data.index(b"Xing") + 160) :]
    tagged = b"ID3\x03\0\0\0\0\x01\0" + bytes(128) + bare + b"TAG" + bytes(125)
    for one in (bare, tagged):
        assert 10 <= len(decoded(one)) / RATE < 10.2


def ape_tag(items, *, header):
    def end(flags):
        return b"APETAGEX" + struct.pack("<4I8x", 2000, len(items) + 32, 1, flags << 29)

    return end(5) * header + items + end(4 * header)


ID3 = b"ID3\x03\0\0\0\0\0\x0a" + bytes(10)
COVER = np.random.RandomState(0).bytes(9000)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"", b""),
        (b"", bytes(100)),
        (ID3 + bytes(100), b"TAG" + bytes(125)),
        (ID3, ape_tag(COVER, header=True) + b"TAG" + bytes(125)),
        (b"", ape_tag(COVER, header=False)),
    ],
    ids=["bare", "padded", "padded ID3", "APEv2", "APEv1"],
)
def test_mp3s_are_read_whole_whatever_their_tags_and_when_joined(before, after):
    plain = encoded(sound(1), kind="MP3")
    np.testing.assert_array_equal(decoded(before + plain + after), decoded(plain))
    assert 3 <= len(decoded((before + plain + after) * 2)) / RATE < 3.3


@pytest.mark.parametrize("stated", [0, 2 * RATE])
def test_a_wav_whose_recorder_was_cut_off_is_read_whole(stated):
    wav = bytearray(whole := encoded(sound(1, 3)))
    wav[4:8], wav[40:44] = struct.pack("<I", 36 + stated), struct.pack("<I", stated)
    np.testing.assert_array_equal(decoded(wav), decoded(whole))


@pytest.mark.parametrize("tag", [b"id3 " + struct.pack("<I", 9000) + COVER, ID3 + COVER], ids=["chunk", "bare"])
def test_a_tag_after_a_wav_is_no_sound(tag):
    np.testing.assert_array_equal(decoded(encoded(sound(1)) + tag), decoded(encoded(sound(1))))


def claiming(frames):
    flac = bytearray(encoded(sound(0), kind="FLAC"))
    flac[22:26] = frames.to_bytes(4)
    return bytes(flac)


@pytest.mark.parametrize(
    ("recording", "message"),
    [
        (b"", "empty"),
        (encoded(np.zeros(0)), "empty"),
        ((np.zeros(0), RATE), "empty"),
        (b"not a sound at all" * 20, "not a WAV"),
        (encoded(sound(0))[:30], "header is damaged"),
        (encoded(sound(0))[:20_000], "cut short"),
        (encoded(sound(0), kind="FLAC")[:9000], "cut short"),
        (encoded(sound(0, 5), kind="MP3")[:5000], "cut short"),
        (encoded(sound(0), kind="MP3") + encoded(sound(0, 5), 44_100, kind="MP3"), "changes its format"),
        (encoded(sound(0), kind="OGG") * 2, "several Ogg streams"),
        (encoded(sound(0), kind="AIFF"), "format AIFF"),
        (encoded(np.array([0, np.nan]), subtype="FLOAT"), "NaN"),
        ((np.array([0, np.inf]), RATE), "infinite"),
        (claiming(5 * 3600 * RATE), "too long"),
        (encoded(sound(0), 500), "sampling rate"),
        ((sound(0), 0), "sampling rate"),
        ((np.zeros((100, 9)), RATE), "channels"),
        ((np.zeros(9, np.uint8), RATE), "floats, int16 or int32"),
        ("speech.wav", "the bytes of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio_is_refused(recording, message):
    with pytest.raises(InvalidInputError, match=message):
        decoded(recording)


@pytest.mark.parametrize("length", [1, 32_000, 32_001, 200_000])
def test_pieces_hold_every_sample_once(length):
    samples = np.random.RandomState(length).uniform(-1, 1, length).astype(np.float32)
    pieces = list(audio.pieces((samples, RATE), RATE, 32_000))
    np.testing.assert_array_equal(np.concatenate(pieces), samples)
    assert all(0 < len(piece) <= 32_000 for piece in pieces) and (len(pieces) == 1) == (length <= 32_000)


def test_pieces_end_in_pauses():
    samples, pauses = np.random.RandomState(0).uniform(-1, 1, 70 * RATE), [21, 48]
    for second in (5, *pauses):
        samples[second * RATE : second * RATE + 8000] *= 0.01
    ends = np.cumsum([len(piece) for piece in audio.pieces((samples, RATE), RATE, 30 * RATE)]) / RATE
    np.testing.assert_allclose(ends, [21.25, 48.25, 70], atol=0.11)
