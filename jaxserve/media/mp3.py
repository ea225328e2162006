"""libsndfile stops at the length that an MP3 states, or else at a guess from its first frame. Either may be short."""

import re

from jaxserve.errors import InvalidInputError

MOST_TAIL = 4096  # bytes that a decoder may leave unread: a part of a frame, and a tag

_ENDLESS = 2**31 - 1  # frames
_MOST_TAGS = 1024  # of each kind that are looked for
_ZEROS = re.compile(rb"\0*")
_APE = b"APETAGEX"


def untagged(data: bytes) -> bytes:
    """Without the ID3 tags before its sound. Taggers pad past a tag's stated size, which libsndfile does not expect."""
    start = 0
    for _ in range(_MOST_TAGS):
        if not data.startswith(b"ID3", start):
            break
        head = data[start : start + 10].ljust(10, b"\0")
        size = sum(byte << shift for byte, shift in zip(head[6:], (21, 14, 7, 0), strict=True))
        start = _past_zeros(data, start + 10 + size + 10 * bool(head[5] & 0x10))  # it may have a footer
    return data[start:]


def _past_zeros(data: bytes, start: int) -> int:
    return found.end() if (found := _ZEROS.match(data, start)) else start


def _without_ape_tags(data: bytes) -> bytes:
    """Each has a footer, and perhaps a header. Both state the size of its items and its footer."""
    parts: list[bytes] = []
    start = 0
    while (at := data.find(_APE, start)) >= 0 and len(parts) < _MOST_TAGS:
        size, flags = (int.from_bytes(data[at + field : at + field + 4], "little") for field in (12, 20))
        is_header = flags >> 29 & 1
        parts.append(data[start : at if is_header else max(at + 32 - size, start)])
        start = at + 32 + size * is_header
    return b"".join([*parts, data[start:]])


def endless(data: bytes, rate: int, file_bytes: int) -> bytes | None:
    """An untagged file's frames, after one that states an endless length. None if it states its own rightly."""
    data = _without_ape_tags(data)
    header = data[:4]
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:  # not layer III, so its bit rate is constant
        return None
    mpeg1, mono = header[1] & 0x18 == 0x18, header[3] >> 6 == 3
    tag_at = 4 + ((32, 17) if mpeg1 else (17, 9))[mono]
    tag = data[tag_at : tag_at + 16]
    if tag[:4] in (b"Xing", b"Info") and int.from_bytes(tag[4:8]) & 3 == 3:  # it counts frames, then bytes
        stated = int.from_bytes(tag[12:])
        if file_bytes < 0.99 * stated:  # with its tags, which a writer may have counted
            raise InvalidInputError(f"audio is cut short: its header states {stated} bytes, and it has {file_bytes}")
        end = _past_zeros(data, stated + 128 * data.startswith(b"TAG", stated))
        if not data.startswith((b"\xff", b"ID3"), end):  # no other file was joined to it
            return None
    # With no checksum or padding, and the ninth bit rate.
    first = bytes([0xFF, header[1] | 1, 0x90 | header[2] & 0x0C, header[3]]).ljust(tag_at, b"\0")
    first += b"Xing" + (1).to_bytes(4) + _ENDLESS.to_bytes(4)
    return first.ljust((144 * 128_000 if mpeg1 else 72 * 80_000) // rate, b"\0") + data
