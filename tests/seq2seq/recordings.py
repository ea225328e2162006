"""Real speech: a LibriVox reading, from the Debian package pocketsphinx-testdata."""

import os
from pathlib import Path

import numpy as np
import soundfile

FOLDER = Path(os.environ.get("POCKETSPHINX_TESTDATA", "/usr/share/pocketsphinx/test/data"), "librivox")
WHISPER, T5S = "openai/whisper-tiny", ("google/flan-t5-small", "google-t5/t5-small")


def sentences():
    """Five, at 16 kHz."""
    return [soundfile.read(path, dtype="float32")[0] for path in sorted(FOLDER.glob("*.wav"))]


def joined(times):
    """Each time is 27 s."""
    return np.concatenate([np.pad(one, (0, 8000)) for one in sentences()] * times)
