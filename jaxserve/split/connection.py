"""A call's socket, which carries frames: a length, then that many bytes. Pages go from array to array with no copy.

It blocks with no timeout of its own, so a whole block is one system call, and the step loop keeps the GIL meanwhile.
"""

import contextlib
import select
import socket
import ssl
import struct
import threading

import msgspec
import numpy as np

from jaxserve.split.wire import PeerError

_LENGTH = struct.Struct("<Q")


class Connection:
    """One thread uses it, and any may `cut` it. Its calls raise `OSError` or `PeerError`."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._closing = connected, threading.Lock()
        self._flags = 0 if isinstance(connected, ssl.SSLSocket) else socket.MSG_WAITALL

    def begin(self) -> None:
        self._socket.setblocking(True)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if isinstance(self._socket, ssl.SSLSocket):
            self._socket.do_handshake()

    def cut(self) -> None:
        """Fails the call that is waiting, and all later ones."""
        with self._closing, contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # an SSLSocket's own would also turn TLS off

    def close(self) -> None:
        with self._closing:
            self._socket.close()

    @property
    def has_ended(self) -> bool:
        """For when the other side has nothing more to say."""
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        return bool(readable.poll(0))

    def say(self, word: bytes) -> None:
        """With no frame, as its length is known."""
        self._socket.sendall(word)

    def hear(self, size: int) -> bytes:
        self._read(memoryview(word := bytearray(size)))
        return bytes(word)

    def send(self, data: bytes | np.ndarray) -> None:
        view = memoryview(data) if isinstance(data, bytes) else _bytes_of(np.ascontiguousarray(data))
        self._socket.sendall(_LENGTH.pack(len(view)))
        self._socket.sendall(view)

    def fill(self, array: np.ndarray) -> None:
        if self._length() != array.nbytes:
            raise PeerError("it sent pages of the wrong size")
        self._read(_bytes_of(array))

    def message[T](self, kind: type[T], most_bytes: int) -> T:
        if (size := self._length()) > most_bytes:
            raise PeerError(f"it announced a message of {size} bytes, and the limit is {most_bytes}")
        self._read(body := np.empty(size, np.uint8).data)
        try:
            return msgspec.msgpack.decode(body, type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise PeerError(f"it sent a message that cannot be read: {str(error)[:200]!r}") from None

    def _length(self) -> int:
        return _LENGTH.unpack(self.hear(_LENGTH.size))[0]

    def _read(self, view: memoryview) -> None:
        while view:
            if not (count := self._socket.recv_into(view, len(view), self._flags)):
                raise PeerError("its stream ended early")
            view = view[count:]


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.view(np.uint8).data.cast("B")
