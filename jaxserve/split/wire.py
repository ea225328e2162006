"""What peers say on a gRPC stream, and how each proves that it has the secret, which never travels.

    generation                                context
    a nonce and its proof, as metadata   ->
                                         <-   a proof for that nonce, then a Greeting with a challenge
    a proof for the challenge, an Order  ->
                                         <-   an Offer, then its pages

`jax.experimental.transfer` does not serve: it has no authentication and no TLS, and what it pulls goes to the device
before anything can check it.
"""

import hashlib
import hmac
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from jaxserve.errors import InvalidInputError
from jaxserve.request import Media, Request
from jaxserve.server.config_files import read_text

SERVICE, METHOD = "jaxserve.split.v1.Context", "Pull"
KNOCK = "jaxserve-knock-bin"
NONCE_BYTES, PROOF_BYTES = 16, 32
PIECE_BYTES = 1 << 20  # in a gRPC message. Copying one holds the GIL, which the step loop needs
GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", PIECE_BYTES),
    ("grpc.http2.lookahead_bytes", 8 * PIECE_BYTES),
    ("grpc.http2.max_frame_size", PIECE_BYTES),
)
_LENGTH = struct.Struct("<Q")
_SHORTEST_SECRET = 16
_WATCH_SECONDS = 0.1


class PeerError(Exception):
    """The other side broke the protocol, refused, or fell silent."""


class MismatchError(PeerError):
    """It has another secret, model or cache type, so trying again will not help."""


class Greeting(msgspec.Struct):
    challenge: bytes
    instance: bytes  # new with each start
    fingerprint: dict[str, str]


class Prompt(msgspec.Struct, tag=True):
    """All that decides a request's pages."""

    token_ids: list[int]
    cache_salt: str | None
    adapter: str | None  # its content's digest
    media: tuple[Media, ...]

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(list(request.prompt_token_ids), request.cache_salt, request.adapter, request.media)

    def digest(self) -> bytes:
        media = [(medium.digest, medium.start) for medium in self.media]
        return hashlib.sha256(msgspec.msgpack.encode([self.token_ids, self.cache_salt, self.adapter, media])).digest()


class Claim(msgspec.Struct, tag=True):
    """For the pages that a context_only request left."""

    ticket: bytes
    digest: bytes  # of the prompt


class Order(msgspec.Struct):
    source: Prompt | Claim
    places: list[int]  # in the prompt's page table, of the pages to send
    block_pages: int  # the most that the receiver takes at a time
    priority: int


class Offer(msgspec.Struct):
    """Unless it has a refusal, the pages follow in blocks, each with an array for each entry of the pages' form."""

    block_pages: int = 0
    refusal: str | None = None


class Secret:
    def __init__(self, path: str) -> None:
        self._key = read_text(Path(path), f"--kv-secret-file {path}").strip().encode()
        if len(self._key) < _SHORTEST_SECRET:
            raise InvalidInputError(f"--kv-secret-file {path} must hold at least {_SHORTEST_SECRET} characters")

    def proof(self, step: str, nonce: bytes) -> bytes:
        return hmac.digest(self._key, step.encode() + b"\0" + nonce, "sha256")

    def proves(self, proof: bytes, step: str, nonce: bytes) -> bool:
        return hmac.compare_digest(proof, self.proof(step, nonce))


def pieces(data: bytes | np.ndarray) -> Iterator[bytes]:
    view = memoryview(data) if isinstance(data, bytes) else data.reshape(-1).view(np.uint8).data
    return (bytes(view[start : start + PIECE_BYTES]) for start in range(0, len(view), PIECE_BYTES))


def framed(message: msgspec.Struct) -> Iterator[bytes]:
    body = msgspec.msgpack.encode(message)
    yield _LENGTH.pack(len(body))
    yield from pieces(body)


class Reader:
    def __init__(self, incoming: Iterator[bytes]) -> None:
        self._incoming = incoming

    def fill(self, buffer: np.ndarray) -> np.ndarray:
        """Reads exactly its bytes. No piece may reach past them."""
        flat, filled = buffer.reshape(-1).view(np.uint8), 0
        while filled < len(flat):
            if (piece := next(self._incoming, None)) is None:
                raise PeerError("its stream ended early")
            if not 0 < len(piece) <= len(flat) - filled:
                raise PeerError("it sent a piece of the wrong size")
            flat[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
            filled += len(piece)
        return buffer

    def take(self, size: int) -> bytes:
        return self.fill(np.empty(size, np.uint8)).tobytes()

    def message[T](self, kind: type[T], most_bytes: int) -> T:
        if (size := _LENGTH.unpack(self.take(_LENGTH.size))[0]) > most_bytes:
            raise PeerError(f"it announced a message of {size} bytes, and the limit is {most_bytes}")
        try:
            return msgspec.msgpack.decode(self.take(size), type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise PeerError(f"it sent a message that cannot be read: {str(error)[:200]!r}") from None


class Watch:
    """Cancels the calls that make no progress. gRPC's own deadline is for a whole call, however much it moves."""

    def __init__(self) -> None:
        self._deadlines: dict[Callable[[], object], float] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="jaxserve-watch", daemon=True).start()

    def allow(self, cancel: Callable[[], object], seconds: float) -> None:
        self._deadlines[cancel] = time.monotonic() + seconds

    def forget(self, cancel: Callable[[], object]) -> None:
        self._deadlines.pop(cancel, None)

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            for cancel, deadline in self._deadlines.copy().items():
                if deadline < time.monotonic():
                    self.forget(cancel)
                    cancel()
