"""Recordings: decoded a block at a time, cut at pauses, and turned into Whisper's log-mel spectrogram."""

import functools
import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import soundfile
import soxr
from jaxtyping import Float, Float32

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.media import mp3, wav

type Audio = bytes | tuple[Any, int] | np.ndarray
type Samples = Float32[np.ndarray, " samples"]

MAX_BYTES = 2 << 30
MAX_SECONDS = 4 * 3600
MAX_CHANNELS = 8
MAX_VALUES = MAX_SECONDS * 48_000 * 2  # in all channels: silence compresses to nothing, yet takes time to decode
RATES = 1000, 384_000

_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "MP3", "OGG")
_BLOCK = 1 << 16  # frames
_LOUDEST = 2.0**31  # far below what would overflow
_UNKNOWN_FRAMES = 2**62  # libsndfile gives more for a FLAC that was written to a pipe
_UNKNOWN_BYTES = 0x7FFF0000  # as do the writers of such a WAV
_PAUSE_SHARE = 0.01  # of a clip: 0.3 s
_CUT_SHARES = 0.6, 0.97  # where in a clip it may end. What follows is then long enough to hold a word


def blocks(audio: object, rate: int) -> Iterator[Samples]:
    """A recording in mono at `rate`. What its header says is checked before any of it is decoded."""
    source = _file_blocks(bytes(audio)) if isinstance(audio, bytes | bytearray | memoryview) else _arrays(audio, rate)
    resampler, frames = None, 0
    for block, given_rate in source:
        frames += len(block)
        _check_size(frames, block.shape[1], given_rate)  # a header may say less than there is
        if not np.abs(block).max() <= _LOUDEST:
            raise InvalidInputError("audio has samples that are NaN, infinite or far outside -1 to 1")
        mono = block.mean(axis=1).astype(np.float32)
        if given_rate != rate:
            resampler = resampler or soxr.ResampleStream(given_rate, rate, 1)
            mono = resampler.resample_chunk(mono)
        yield mono
    if not frames:
        raise InvalidInputError("audio is empty: it has no samples")
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def pieces(audio: object, rate: int, longest: int) -> Iterator[Samples]:
    """The whole recording, in one or more pieces of at most `longest` samples. Each but the last ends in a pause."""
    held = np.zeros(0, np.float32)
    for block in blocks(audio, rate):
        held = np.concatenate([held, block])
        while len(held) > longest:
            cut = _quietest(held[:longest])
            yield held[:cut].copy()
            held = held[cut:]
    yield held


def log_mel(samples: Samples, *, bins: int, frames: int, rate: int, fft: int, hop: int) -> Float32[np.ndarray, "b f"]:
    """Of the samples, with silence after them to fill the frames."""
    padded = np.pad(np.pad(samples, (0, frames * hop - len(samples))), fft // 2, mode="reflect")
    heard = min(frames, (len(samples) + fft) // hop + 1)  # the later frames hold only zeros
    windows = np.lib.stride_tricks.sliding_window_view(padded, fft)[::hop][:heard]
    taper = np.hanning(fft + 1)[:-1]
    spectrum = np.fft.rfft(windows * taper)
    energy = np.zeros((bins, frames))
    energy[:, :heard] = ((spectrum.real**2 + spectrum.imag**2) @ _mel_filters(bins, rate, fft)).T
    decades = np.log10(np.maximum(energy, 1e-10))
    return (np.maximum(decades, decades.max() - 8) / 4 + 1).astype(np.float32)


@functools.cache
def _mel_filters(bins: int, rate: int, fft: int) -> Float[np.ndarray, "frequencies bins"]:
    from transformers.audio_utils import mel_filter_bank  # takes seconds

    return mel_filter_bank(fft // 2 + 1, bins, 0.0, 8000.0, rate, norm="slaney", mel_scale="slaney")


def _quietest(clip: Samples) -> int:
    """The middle of the quietest stretch in the clip's last part."""
    width = max(int(len(clip) * _PAUSE_SHARE), 1)
    first, last = (int(len(clip) * share) for share in _CUT_SHARES)
    changes = np.diff(clip[first:last])  # an offset or a hum counts for little
    energy = np.square(changes, dtype=np.float64).cumsum()
    return first + int(np.argmin(energy[width:] - energy[:-width])) + width // 2


def _check_size(frames: int, channels: int, rate: int) -> None:
    checks.integer("the audio's sampling rate", rate, *RATES)
    checks.integer("the audio's number of channels", channels, 1, MAX_CHANNELS)
    if frames > (most := min(MAX_SECONDS * rate, MAX_VALUES // channels)):
        raise InvalidInputError(
            f"audio is too long: at {rate} Hz with {channels} channels it may last {most // rate} s. Send it in parts"
        )


def _arrays(audio: Any, rate: int) -> Iterator[tuple[Float[np.ndarray, "frames channels"], int]]:
    wanted = "the bytes of a WAV, FLAC or MP3 file, or (samples, sampling rate)"
    if isinstance(audio, tuple) and len(audio) == 2:
        audio, rate = audio[0], int(checks.number("the audio's sampling rate", audio[1], *RATES))
    elif not hasattr(audio, "__array__"):
        checks.refuse("audio", wanted, audio)
    try:
        array = np.asarray(audio)
    except ValueError:  # rows of different lengths
        checks.refuse("audio", wanted, audio)
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype in (np.int16, np.int32)):
        got = f"{array.dtype} of shape {array.shape}"
        checks.refuse("the audio's samples", "floats, int16 or int32, with one axis, or another for channels", got)
    if not array.size:
        return
    # Libraries differ in which axis is the channels'.
    array = array[:, None] if array.ndim == 1 else array.T if len(array) < array.shape[1] else array
    _check_size(len(array), array.shape[1], rate)
    full_scale = -float(np.iinfo(array.dtype).min) if array.dtype.kind == "i" else 1.0
    for start in range(0, len(array), _BLOCK):
        yield array[start : start + _BLOCK].astype(np.float64) / full_scale, rate


class _Sequential(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Else soundfile seeks after each read, which fails in a FLAC of unknown length and restarts MP3's decoder."""
        return False


def _opened(source: io.BytesIO) -> _Sequential:
    try:
        return _Sequential(source)
    except soundfile.LibsndfileError:
        raise InvalidInputError("audio is not a WAV, FLAC, MP3 or Ogg file, or its header is damaged") from None


def _file_blocks(data: bytes) -> Iterator[tuple[Float[np.ndarray, "frames channels"], int]]:
    """libsndfile ends a faulty file early without an error, so each way in which it does is checked here."""
    if not data:
        raise InvalidInputError("audio is empty: the file has no bytes")
    if len(data) > MAX_BYTES:
        raise InvalidInputError(f"audio is too large: it has {len(data)} bytes, and may have {MAX_BYTES}")
    size, data = len(data), wav.with_true_size(mp3.untagged(data))
    with _opened(io.BytesIO(data)) as file:
        kind, rate, stated = file.format, file.samplerate, file.frames if file.frames < _UNKNOWN_FRAMES else 0
        if kind not in _FORMATS:
            raise InvalidInputError(f"audio is in the format {kind}. Convert it to WAV, FLAC, MP3 or Ogg")
        _check_size(stated, file.channels, rate)
        sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
    if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_BYTES:
        raise InvalidInputError(f"audio is cut short: its header states {sizes[1]} bytes, and it has {sizes[2]}")
    if kind == "OGG" and data.count(b"OggS\0\2") > 1:  # a page that starts a stream
        raise InvalidInputError("audio has several Ogg streams. Convert it to one")
    frames, endless = 0, mp3.endless(data, rate, size) if kind == "MP3" else None
    with _opened(source := io.BytesIO(endless or data)) as file:
        try:
            while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                frames += len(block)
                yield block, rate
        except soundfile.LibsndfileError as error:
            raise InvalidInputError(f"audio is damaged or cut short after {frames / rate:.1f} s: {error}") from None
    if len(source.read()) > mp3.MOST_TAIL if endless else frames < stated - rate * (kind == "MP3"):
        raise InvalidInputError(
            f"audio is damaged, cut short or changes its format: only {frames / rate:.1f} s of it can be decoded"
        )
