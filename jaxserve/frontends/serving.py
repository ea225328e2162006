"""What the protocols of one front-end process share: the engine, the options, the key and the open calls."""

import asyncio
import hashlib
import hmac
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from jaxserve.config import EngineInfo, EngineOptions
from jaxserve.engine.client import EngineClient
from jaxserve.errors import EngineStoppedError
from jaxserve.frontends.errors import TooLargeError, UnauthorizedError, presentable
from jaxserve.frontends.options import ServerOptions
from jaxserve.media.fetch import Fetcher
from jaxserve.metrics.recorder import Recorder
from jaxserve.text.tokenizer import Tokenizer


class Serving:
    """It exists before the model is loaded, so that probes can be answered. Until then there is no `client`."""

    def __init__(
        self, options: ServerOptions, engine_options: EngineOptions, tokenizer: Tokenizer | None, metrics: Recorder
    ) -> None:
        self.options, self.engine_options, self.tokenizer, self.metrics = options, engine_options, tokenizer, metrics
        self.model_names = options.served_model_name or [engine_options.model]  # replies give the first
        self.fetcher = Fetcher(
            options.allowed_media_domains or (), options.allowed_local_media_path, options.max_media_bytes
        )
        self.stopping = asyncio.Event()
        self.live = True  # until a step hangs
        self.when_loaded: list[Callable[[EngineInfo], None]] = []
        self._client: EngineClient | None = None
        self._refusal: str | None = "the model is loading"
        self._keys = [_digest(key) for key in options.api_key or ()]
        self._calls: set[asyncio.Task[Any]] = set()

    @property
    def client(self) -> EngineClient:
        if self._client is None:
            raise EngineStoppedError(self._refusal)
        return self._client

    @property
    def ready(self) -> bool:
        """False while the model loads, and again from the start of a drain."""
        return self._refusal is None

    @property
    def media_bytes(self) -> int:
        """What a request may bring beyond `max_request_bytes`: nothing, unless the engine has a use for it."""
        info = self.client.info
        has_files = info.encoder is not None and not info.encoder.ragged
        takes = has_files or info.max_prompt_embedding_table_size or info.max_loras
        return self.options.max_media_bytes if takes else 0

    def check_size(self, text: int, media: int = 0) -> None:
        """Of a request that had room for media: its bytes that are not media, and those that are."""
        if text > (most := self.options.max_request_bytes):
            raise TooLargeError(f"the request is too large without its media: max_request_bytes is {most}")
        if media > (most := self.options.max_media_bytes):
            raise TooLargeError(f"the request's media are too large: max_media_bytes is {most}")

    def begin(self, client: EngineClient) -> None:
        for hook in self.when_loaded:
            hook(client.info)
        self._client, self._refusal = client, None

    def check_ready(self) -> None:
        if self._refusal is not None:
            raise EngineStoppedError(self._refusal)

    def check_key(self, authorization: str) -> None:
        scheme, _, key = authorization.partition(" ")
        if self._keys:
            given = _digest(key.strip())
            if not sum(hmac.compare_digest(given, known) for known in self._keys) or scheme.lower() != "bearer":
                raise UnauthorizedError("the API key is missing or wrong: send it as `Authorization: Bearer KEY`")

    def admit(self, authorization: str) -> None:
        """Lets the current task's call in, and keeps a drain waiting until that task has ended."""
        self.check_key(authorization)
        self.check_ready()
        if task := asyncio.current_task():
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)

    def failed(self, raised: Exception) -> Exception:
        """Counts a call's failure, and gives the error to show its caller."""
        error = presentable(raised)
        self.metrics.refused(error)
        return error

    def refuse_calls(self) -> None:
        self._refusal = "the server is shutting down"
        self.stopping.set()

    def fail(self, reason: str) -> None:
        self.live, self._refusal = False, reason

    async def calls_ended(self) -> None:
        while self._calls:
            await asyncio.wait(self._calls)


async def together[T](calls: Iterable[Awaitable[T]]) -> list[T]:
    """Their results. The first error ends them all."""
    if len(calls := list(calls)) == 1:
        return [await calls[0]]
    tasks = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time does not tell a key's length either."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()
