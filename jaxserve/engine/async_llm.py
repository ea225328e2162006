"""`AsyncLLM`: the engine for asyncio programs, stepped in a thread of the caller's process."""

import asyncio
import contextlib
import os
import socket
import uuid
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from jaxserve import checks
from jaxserve.engine import intake, transcription
from jaxserve.engine.client import EngineClient
from jaxserve.engine.loop import StepLoop
from jaxserve.engine.opening import Model, open_engine
from jaxserve.engine.residency import Residency
from jaxserve.engine.step_thread import StepThread
from jaxserve.engine.stream import Stream
from jaxserve.engine.turns import Errands
from jaxserve.engine.watchdog import Pulse, Watchdog
from jaxserve.request import RequestOutput, SamplingParams


class Results(AsyncIterator[RequestOutput]):
    """One request's results. Unlike an async generator, it frees its id the moment that it is dropped."""

    def __init__(self, open_stream: Callable[[], Awaitable[Stream]], owner: object) -> None:
        self.closed = self._aborted = self._reading = False
        self._open_stream, self._owner = open_stream, owner  # the engine stops when its owner is dropped
        self._stream: Stream | None = None

    async def __anext__(self) -> RequestOutput:
        if self.closed:
            raise StopAsyncIteration
        if self._reading:
            raise RuntimeError("another task is already waiting for this request's next result")
        self._reading = True
        try:
            if self._stream is None:
                self._loop = asyncio.get_running_loop()
                self._stream = await self._open_stream()
                if self._aborted:
                    self._stream.abort()
            result = await anext(self._stream)
        except BaseException:
            self._close()
            raise
        finally:
            self._reading = False
        if result.finished:
            self._close()
        return result

    async def aclose(self) -> None:
        self.abort()  # wakes a task that is waiting for a result
        self._close()

    def abort(self) -> None:
        self._aborted = True
        if self._stream is not None and not self.closed:
            self._stream.abort()

    def _close(self) -> None:
        self.closed = True
        if self._stream is not None:
            self._stream.close()

    def __del__(self) -> None:
        if self._stream is None or self.closed:
            return
        if self._loop.is_closed():
            self._stream.close()
        else:  # the garbage collector may run in any thread, or in the middle of a send
            self._loop.call_soon_threadsafe(self._stream.close)


class AsyncLLM:
    """Streams results to many tasks at once, from one batch. It takes the options of `LLM`.

    The constructor blocks while the model loads; steps compile on first use. One event loop may use it at a time.
    """

    def __init__(self, model: Model, **options: Any) -> None:
        engine, settings, tokenizer = open_engine(model, options)
        self._residency, self._errands = Residency(engine), Errands()
        ours, theirs = socket.socketpair()
        self._client = EngineClient(ours, engine.info, tokenizer, max_queued_requests=settings.max_queued_requests)
        self._requests: weakref.WeakValueDictionary[str, Results] = weakref.WeakValueDictionary()
        pulse = Pulse()
        loop = StepLoop(engine, [theirs], settings.max_queued_requests, pulse=pulse, between_steps=self._errands.run)
        self._thread = StepThread(loop, engine, Watchdog(pulse, settings.step_timeout, lambda: engine.compiling))
        # Also at exit: a thread that is inside JAX while the interpreter shuts down crashes the process.
        weakref.finalize(self, _stop, ours, self._thread)

    def generate(
        self,
        prompt: intake.Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        adapter: str | None = None,
    ) -> Results:
        """Yields what is new since the last result. The request starts with the loop, and leaving it cancels."""
        return self._results(
            partial(self._client.open, prompt, priority=priority, adapter=adapter), sampling_params, request_id
        )

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        adapter: str | None = None,
    ) -> Results:
        """Like `generate`, for the assistant's next turn in one conversation."""
        return self._results(
            partial(self._client.open_chat, messages, priority=priority, adapter=adapter), sampling_params, request_id
        )

    async def transcribe(
        self,
        audio: Any,
        sampling_params: SamplingParams | None = None,
        *,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str | None = None,
        timestamps: bool = False,
    ) -> transcription.Transcription:
        """The text of a recording of any length: a file's bytes, or (samples, rate). It is greedy by default."""
        options: dict[str, Any] = {"language": language, "task": task, "prompt": prompt, "timestamps": timestamps}
        self._residency.check_awake()
        return await transcription.transcribe(self._client, audio, sampling_params, **options)

    async def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Gives `name` to the adapter in a folder or on the hub. Running requests keep what the name meant before."""
        await self._client.load_adapter(name, path)

    async def unload_adapter(self, name: str) -> None:
        """Requests that are running or waiting with it finish with it."""
        await self._client.unload_adapter(name)

    async def update_weights(self, weights: Any) -> int:
        """Copies in the device arrays of a module or of its `nnx.state`, and gives their version.

        If they do not fit, the old ones go on serving. Running requests continue with the new ones.
        """
        checked = await asyncio.to_thread(self._residency.check_weights, weights)
        return await self._between_steps(partial(self._residency.update_weights, checked))

    async def sleep(self, level: int = 1) -> None:
        """As `LLM.sleep`. Requests that have begun wait until it is awake, and new ones are refused."""
        await self._between_steps(partial(self._residency.sleep, level))

    async def wake_up(self) -> None:
        """Takes the cache's memory again. If the device lacks it, this raises and may be called again."""
        await self._between_steps(self._residency.wake_up)

    async def is_sleeping(self) -> bool:
        """Whether `generate` needs a `wake_up` or an `update_weights` first."""
        return self._residency.asleep

    async def abort(self, request_id: str) -> None:
        """Ends a request; its last result has the finish reason "abort". An id that is not running is ignored."""
        if results := self._requests.pop(request_id, None):
            results.abort()

    async def close(self) -> None:
        """Frees the weights and the cache. Requests that are still running raise `EngineStoppedError`."""
        self._client.close("the engine was closed")
        await asyncio.to_thread(self._thread.join)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _between_steps[T](self, call: Callable[[], T]) -> T:
        errand = self._errands.put(call)
        try:
            await self._until_done(errand)
        finally:
            if not errand.cancel():  # it has begun, and a cancelled caller may go on to donate what it reads
                await self._until_done(errand)
        return errand.result()

    async def _until_done(self, errand: Future[Any]) -> None:
        while not errand.done():
            await self._client.stats()  # gives the loop a turn, and raises if it has stopped

    def _results(
        self, open_stream: Callable[..., Awaitable[Stream]], params: SamplingParams | None, request_id: str | None
    ) -> Results:
        name = uuid.uuid4().hex if request_id is None else checks.text("request_id", request_id, intake.MAX_NAME_LENGTH)
        if (earlier := self._requests.get(name)) and not earlier.closed:
            checks.refuse("request_id", "different from those of the running requests", name)

        def begin() -> Awaitable[Stream]:
            self._residency.check_awake()
            return open_stream(SamplingParams() if params is None else params, request_id=name)

        results = self._requests[name] = Results(begin, self)
        return results


def _stop(connection: socket.socket, thread: StepThread) -> None:
    with contextlib.suppress(OSError):  # closed already
        connection.shutdown(socket.SHUT_RDWR)
    thread.join()
