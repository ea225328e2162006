"""Carries whole messages over a socket between threads or processes."""

import select
import socket
import struct
import time
from typing import Any

import msgspec
import numpy as np

_LENGTH = struct.Struct("<Q")  # a step's logits may pass 4 GiB
_READ_BYTES = 1 << 18  # from a client in one step: some 60,000 ids, which take a few milliseconds to hash


class Message(msgspec.Struct, tag=True, array_like=True):
    """What travels on a `Link`."""


class Link:
    """One end of a socket pair that carries whole messages and never blocks, unless `receive` is given time.

    What the socket cannot take waits here until the owner calls `flush`. A peer that is gone shows in `receive` alone.
    """

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._encoder, self._decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(incoming)
        self._inbox, self._outbox = bytearray(), bytearray()
        self._large: memoryview | None = None  # a message that is read straight into a buffer of its own
        self._filled = 0

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def flushed(self) -> bool:
        return not self._outbox

    def send(self, message: Message) -> bool:
        """True if nothing is left to flush."""
        body = self._encoder.encode(message)
        self._outbox += _LENGTH.pack(len(body))
        self._outbox += body
        return self.flush()

    def flush(self) -> bool:
        """True if nothing is left to flush."""
        try:
            del self._outbox[: self.socket.send(self._outbox)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._outbox.clear()
        return not self._outbox

    def receive(self, until: float = 0) -> list[Any] | None:
        """The messages that one read completes, or None once the peer is gone.

        A socket holds little, so in the middle of a large message it goes on reading `until` that `time.monotonic`.
        """
        try:
            return self._receive_small() if self._large is None else self._receive_large(self._large, until)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None

    def _receive_small(self) -> list[Any] | None:
        if not (received := self.socket.recv(_READ_BYTES)):
            return None
        inbox, messages = self._inbox, []
        inbox += received
        while len(inbox) >= _LENGTH.size:
            (size,) = _LENGTH.unpack_from(inbox)
            if len(inbox) < (end := _LENGTH.size + size):
                if size > _READ_BYTES:
                    self._large, self._filled = np.empty(size, np.uint8).data, len(inbox) - _LENGTH.size
                    self._large[: self._filled] = inbox[_LENGTH.size :]
                    inbox.clear()
                break
            messages.append(self._decoder.decode(inbox[_LENGTH.size : end]))
            del inbox[:end]
        return messages

    def _receive_large(self, buffer: memoryview, until: float) -> list[Any] | None:
        readable = select.poll()
        readable.register(self.socket, select.POLLIN)
        while count := self.socket.recv_into(buffer[self._filled :]):
            self._filled += count
            if self._filled == len(buffer):
                self._large = None
                return [self._decoder.decode(buffer)]
            if (left := until - time.monotonic()) <= 0 or not readable.poll(1000 * left):
                return []
        return None
