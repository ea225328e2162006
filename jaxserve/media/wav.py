"""libsndfile stops at the size that a WAV states. A recorder that was cut off leaves an earlier one there, or 0."""

import re

_MOST_CHUNKS = 256  # before the samples
_MOST_TAIL = 256  # bytes after them that need not be a chunk, such as padding and an ID3v1 tag
_NAME = re.compile(rb"[ -~]{4}")


def with_true_size(data: bytes) -> bytes:
    """If samples go on past the size that is stated, the same file as it would be written to a pipe."""
    if not (data.startswith(b"RIFF") and data[8:12] == b"WAVE"):
        return data
    start = 12
    for _ in range(_MOST_CHUNKS):
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        end = start + 8 + size
        if data.startswith(b"data", start):
            if len(data) - end <= _MOST_TAIL or any(_is_tag(data, at) for at in (end, end + size % 2)):
                break
            return b"".join([b"RIFF\xff\xff\xff\xff", data[8 : start + 4], b"\xff" * 4, memoryview(data)[start + 8 :]])
        start = end + size % 2
    return data


def _is_tag(data: bytes, start: int) -> bool:
    fits = start + 8 + int.from_bytes(data[start + 4 : start + 8], "little") <= len(data)
    return data.startswith((b"ID3", b"APETAGEX"), start) or bool(fits and _NAME.match(data, start))
