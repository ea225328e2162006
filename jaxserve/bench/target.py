"""The server under test: how to reach it, and what it says of itself."""

from typing import Any, NamedTuple

import msgspec

from jaxserve.bench.workload import Limits

ANSWER_SECONDS = 30
RETRY_SECONDS = 0.25  # between asking a server that is not ready


class Target(msgspec.Struct, frozen=True):
    address: str  # gRPC's host:port, or a base URL
    api_key: str | None = None
    # The rest are for an OpenAI-compatible server.
    endpoint: str | None = None
    model: str | None = None
    vocab_size: int = 0
    extra_body: dict[str, Any] = msgspec.field(default_factory=dict)

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}


class ServerState(NamedTuple):
    engine: dict[str, Any]  # for the report
    limits: Limits
    counts: tuple[int, int] | None = None  # of compiles and preemptions, if it tells


class Message(msgspec.Struct, gc=False):
    """One message of a stream."""

    tokens: int
    prompt_tokens: int  # 0 if it does not say
    cached_tokens: int
    late: bool = False  # it brings no token, and only corrects the count of those that came before
