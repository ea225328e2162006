"""One request's results, from the step loop's events to their reader."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from jaxserve.engine import dead_ends
from jaxserve.engine.transcript import Transcript
from jaxserve.errors import OverloadedError
from jaxserve.metrics.progress import Progress
from jaxserve.request import Event, RequestOutput

if TYPE_CHECKING:
    from jaxserve.metrics.recorder import Recorder

MAX_BUFFERED_TOKENS = 4096  # how far a stream's reader may fall behind


class Stream:
    """One request's results. Iterating gives all that is new each time; leaving the `with` block cancels."""

    def __init__(
        self,
        transcript: Transcript,
        progress: Progress,
        withdraw: Callable[..., None],
        unread: set["Stream"],
        metrics: "Recorder | None",
    ) -> None:
        """`withdraw` aborts the request, or the choice whose index it is given."""
        self.progress, self.metrics = progress, metrics
        self._transcript, self._withdraw, self._unread = transcript, withdraw, unread
        self._error: Exception | None = None
        self._done = False
        self._reader: asyncio.Future[None] | None = None  # set while the reader waits, and until it has resumed
        self._reader_wants_all = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self, outcome: str = "abort") -> None:
        """`outcome` is how a request that still runs is counted."""
        self._end(outcome)
        self._unread.discard(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        if self._done:
            raise StopAsyncIteration
        if not (self._transcript.untaken_tokens or self._ended):
            await self._wait()
        if self._error is not None and not self._transcript.untaken_tokens:  # tokens made before it come first
            raise self._error
        result = self._transcript.take()
        self._done = result.finished
        return result

    async def whole(self) -> RequestOutput:
        """The entire output, in place of iterating."""
        self._reader_wants_all = True
        if not self._ended:
            await self._wait()
        if self._error is not None:
            raise self._error
        return self._transcript.take()

    def abort(self) -> None:
        """Ends the request, with a last result whose finish reason is "abort"."""
        self._withdraw()
        if not self._ended:
            self.add(Event("", None, "abort"))

    def add(self, event: Event) -> None:
        transcript = self._transcript
        if event.finish_reason == "error":
            return self.fail(dead_ends.failure(event.error, self.progress.params))
        cut = transcript.add(event)  # by a stop string, of which the engine knows nothing
        if cut and not transcript.finished:
            self._withdraw(event.index)
        if transcript.finished:
            self._end(event.finish_reason or "stop")
            self._wake()
        elif self._reader is None:
            if transcript.untaken_tokens >= MAX_BUFFERED_TOKENS * transcript.size:
                self.fail(OverloadedError(f"the stream's reader fell {MAX_BUFFERED_TOKENS} tokens behind"))
        elif not self._reader_wants_all and transcript.untaken_tokens:
            self._wake()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._end("error")
        self._wake()

    def _end(self, outcome: str) -> None:
        self._withdraw()
        if self.progress.outcome is None:
            self.progress.outcome, self.progress.longest_output = outcome, self._transcript.longest_output
            if self.metrics is not None:
                self.metrics.ended(self.progress)

    @property
    def _ended(self) -> bool:
        return self._error is not None or self._transcript.finished

    async def _wait(self) -> None:
        self._reader = asyncio.get_running_loop().create_future()
        try:
            await self._reader
        finally:
            self._reader = None

    def _wake(self) -> None:
        if self._ended:
            self._unread.add(self)
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
