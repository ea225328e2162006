"""What peers say on a call's TCP connection, and how each proves that it has the secret, which never travels.

    generation                                context
    PROTOCOL, a nonce and its proof      ->
                                         <-   WELCOME and a proof for that nonce, then a Greeting with a challenge
    a proof for the challenge            ->
                                         <-   WELCOME
    an Order                             ->
                                         <-   an Offer, then its pages

`jax.experimental.transfer` does not serve: it has no authentication and no TLS, and what it pulls goes to the device
before anything can check it. Nor does gRPC, whose Python layer copies each byte several times.
"""

import hashlib
import hmac
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import msgspec

from jaxserve.engine.messages import MAX_QUEUED_BYTES
from jaxserve.errors import InvalidInputError
from jaxserve.files import read_text
from jaxserve.request import Media, Request

PROTOCOL = b"jaxserve pages 2"  # with its version
WELCOME, FULL, OTHER_SECRET, OTHER_PROTOCOL = b"W", b"F", b"S", b"P"
NONCE_BYTES, PROOF_BYTES = 16, 32
KNOCK_BYTES = len(PROTOCOL) + NONCE_BYTES + PROOF_BYTES
MOST_ORDER_BYTES = MAX_QUEUED_BYTES // 4
GREETING_SECONDS = 5.0  # it needs no step, so a peer that takes longer is down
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


class Watch:
    """Cancels the calls that make no progress. A socket's own timeout would start again with every byte."""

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
