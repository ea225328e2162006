"""A recording's file: a signature, the version, the body's size, a SHA-256, and the body, in MessagePack and zlib."""

import hashlib
import struct
import zlib
from pathlib import Path

import msgspec

from jaxserve import files
from jaxserve.errors import InvalidInputError
from jaxserve.replay.schema import VERSION, Recording

MOST_BYTES = 256 << 20  # of the body, both packed and unpacked
_FREE_BYTES, _MOST_RATIO = 1 << 20, 32
SIGNATURE = b"jaxserve replay\n"
_HEAD = struct.Struct("<16sIQ")
_BODY = _HEAD.size + hashlib.sha256().digest_size


def pack(recording: Recording) -> bytes:
    if len(body := msgspec.msgpack.encode(recording)) > MOST_BYTES:
        raise InvalidInputError(f"the recording would be larger than {MOST_BYTES} bytes: lower replay_steps")
    packed = zlib.compress(body, 3)
    return seal(packed if len(body) <= _most_unpacked(len(packed)) else zlib.compress(body, 0))


def seal(body: bytes, version: int = VERSION) -> bytes:
    head = _HEAD.pack(SIGNATURE, version, len(body))
    return head + hashlib.sha256(head + body).digest() + body


def read(path: Path) -> Recording:
    with files.opened(path, str(path)) as file:
        head = file.read(_BODY)
        content = head + file.read(_size(head, str(path)) + 1)  # one byte shows that it is too long
    return unpack(content, str(path))


def unpack(content: bytes, source: str) -> Recording:
    size, body = _size(content, source), content[_BODY:]
    if len(body) < size:
        raise InvalidInputError(f"{source} is cut short: it has {len(content)} of its {_BODY + size} bytes")
    if hashlib.sha256(content[: _HEAD.size] + body).digest() != content[_HEAD.size : _BODY]:
        raise InvalidInputError(f"{source} is damaged: its checksum does not match")
    try:
        most = _most_unpacked(size)
        if len(plain := zlib.decompressobj().decompress(body, most + 1)) > most:
            raise InvalidInputError(f"{source} holds more than {most} bytes, the limit for a recording of its size")
        return msgspec.msgpack.decode(plain, type=Recording)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInputError(f"{source} is damaged: {str(error)!r:.200}") from None


def _most_unpacked(size: int) -> int:
    """So that a small file cannot take much memory."""
    return min(_FREE_BYTES + _MOST_RATIO * size, MOST_BYTES)


def _size(content: bytes, source: str) -> int:
    if not content or not SIGNATURE.startswith(content[: len(SIGNATURE)]):
        raise InvalidInputError(f"{source} is not a recording of jaxserve's scheduler")
    if len(content) < _BODY:
        raise InvalidInputError(f"{source} is cut short: it has only {len(content)} bytes")
    _, version, size = _HEAD.unpack_from(content)
    if version > VERSION:
        raise InvalidInputError(f"{source} has version {version}, and this jaxserve reads up to {VERSION}: upgrade it")
    if not version:
        raise InvalidInputError(f"{source} is damaged: there is no version 0")
    if size > MOST_BYTES:
        raise InvalidInputError(f"{source} is damaged: it claims more than the limit of {MOST_BYTES} bytes")
    return size
