"""libsndfile stops at the length that an MP3 states, or else at a guess from its first frame. Either may be short."""

from jaxserve.errors import InvalidInputError

MOST_TAIL = 4096  # bytes that a decoder may leave unread: a part of a frame, and a tag

_ENDLESS = 2**31 - 1  # frames


def endless(data: bytes, rate: int) -> bytes | None:
    """The file's frames, after one that states an endless length. None if it states its own rightly."""
    start = 0
    while data[start : start + 3] == b"ID3":
        start += 10 + sum(
            byte << shift for byte, shift in zip(data[start + 6 : start + 10], (21, 14, 7, 0), strict=False)
        )
    header = data[start : start + 4]
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:  # not layer III, so its bit rate is constant
        return None
    mpeg1, mono = header[1] & 0x18 == 0x18, header[3] >> 6 == 3
    tag_at = 4 + ((32, 17) if mpeg1 else (17, 9))[mono]
    tag = data[start + tag_at : start + tag_at + 16]
    if tag[:4] in (b"Xing", b"Info") and int.from_bytes(tag[4:8]) & 3 == 3:  # it counts frames, then bytes
        stated = int.from_bytes(tag[12:])
        if len(data) < 0.99 * stated:
            raise InvalidInputError(f"audio is cut short: its header states {stated} bytes, and it has {len(data)}")
        end = start + stated + 128 * data.startswith(b"TAG", start + stated)
        if not data.startswith((b"\xff", b"ID3"), end):  # no other file was joined to it
            return None
    # With no checksum or padding, and the ninth bit rate.
    first = bytes([0xFF, header[1] | 1, 0x90 | header[2] & 0x0C, header[3]]).ljust(tag_at, b"\0")
    first += b"Xing" + (1).to_bytes(4) + _ENDLESS.to_bytes(4)
    return (
        first.ljust((144 * 128_000 if mpeg1 else 72 * 80_000) // rate, b"\0") + data[start:].partition(b"APETAGEX")[0]
    )
