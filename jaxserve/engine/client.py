"""The asyncio side of the step loop, shared by `AsyncLLM` and the server's front ends."""

import asyncio
import contextlib
import itertools
import os
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float32

from jaxserve import checks, errors
from jaxserve.adapters import tensorrt
from jaxserve.config import EngineInfo, EngineStats, adapter_name, adapter_path
from jaxserve.engine import adapters, intake
from jaxserve.engine.link import Link, Message
from jaxserve.engine.loop import queue_is_full
from jaxserve.engine.messages import (
    Abort,
    AbortChoice,
    AdapterNames,
    Answer,
    AskStats,
    Cancel,
    Encode,
    Failed,
    FromLoop,
    Load,
    LoadTensors,
    Order,
    QueuedBytes,
    Refused,
    Scheduled,
    Stats,
    Stepped,
    Submit,
    Tensor,
    Unload,
    array_bytes,
    too_many_bytes,
)
from jaxserve.engine.stream import Stream
from jaxserve.engine.threads import FILES, off_loop_if_long, texts_of
from jaxserve.engine.transcript import Transcript
from jaxserve.errors import EngineStoppedError, OverloadedError
from jaxserve.media import seq2seq
from jaxserve.metrics.progress import Progress
from jaxserve.params import MAX_LOGPROBS
from jaxserve.request import Event, Handover, Media, Request, Retention, SamplingParams
from jaxserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxserve.metrics.recorder import Recorder

UNNAMED = "-"
_DECODERS = 4  # threads. The largest image takes about 1 GB and a few seconds, however small its file is


class EngineClient:
    """Checks prompts, submits them to a step loop and turns its events into results.

    It serves one event loop at a time. `name` must differ among the clients of one step loop. `house_rules` raises
    for a request that the engine could run and its operator does not allow.
    """

    def __init__(
        self,
        connection: socket.socket,
        info: EngineInfo,
        tokenizer: Tokenizer | None,
        *,
        max_queued_requests: int,
        max_logprobs: int = MAX_LOGPROBS,
        name: str = "",
        metrics: "Recorder | None" = None,
        house_rules: Callable[[Request], None] = lambda request: None,
    ) -> None:
        self._max_logprobs, self._metrics, self._house_rules = max_logprobs, metrics, house_rules
        self.info, self.tokenizer, self.max_queued_requests = info, tokenizer, max_queued_requests
        self._link = Link(connection, FromLoop)
        self._engine_ids = (f"{name}:{number}" for number in itertools.count())
        self._streams: dict[str, Stream] = {}  # of the requests that are live in the engine, by its ids
        self._askers: deque[asyncio.Future[EngineStats]] = deque()
        # These wait for room in the socket, so that an abort need not wait behind them.
        self._unsent, self._unsent_bytes = OrderedDict[str | int, Submit | Order](), QueuedBytes()
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[Tensor | None]] = {}
        self._adapters = info.adapters
        self._unread: set[Stream] = set()  # ended in the engine, but their tokens are still held here
        self._preparing = 0
        self._decoders = ThreadPoolExecutor(_DECODERS, "jaxserve-media")  # so that no text waits behind files
        self._on_cancel: Callable[[str], None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopped: str | None = None  # the reason

    async def open(
        self,
        prompt: intake.Prompt,
        params: SamplingParams,
        *,
        request_id: str = UNNAMED,
        priority: int = 0,
        arrived: float | None = None,
        adapter: str | None = None,
        handover: Handover | None = None,
        retention: tuple[Retention, ...] = (),
    ) -> Stream:
        """Submits a request. `request_id` is only a label: the engine knows it by an id of this client's.

        A caller that has spent time on the request, as by tokenising it, gives the `time.monotonic` when it `arrived`.
        """
        arrived = arrived or time.monotonic()
        await self.check_adapter(adapter)
        check = partial(self._check, prompt, params, request_id, priority, adapter, handover)
        request, transcript = await self.prepare(check, texts_of(prompt, params))
        request = replace(request, retention=retention) if retention else request
        if probe := seq2seq.language_probe(request, self.info):
            with self._submit(arrived, probe, Transcript(probe, None, None), counted=False) as stream:
                request = seq2seq.with_language(request, await stream.whole())
            transcript = Transcript(request, self.tokenizer, intake.prompt_text(prompt))
        return self._submit(arrived, request, transcript)

    async def open_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams,
        *,
        request_id: str = UNNAMED,
        priority: int = 0,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> Stream:
        """Like `open`, for the assistant's next turn."""

        def check() -> tuple[Request, Transcript]:
            prompt = intake.chat_prompt(self.info, self.tokenizer, messages, params)
            return self._check(prompt | {"cache_salt": cache_salt}, params, request_id, priority, adapter)

        arrived = time.monotonic()
        await self.check_adapter(adapter)
        return self._submit(arrived, *await self.prepare(check, texts_of(messages, params)))

    async def prepare[T](self, work: Callable[[], T], source: object) -> T:
        """Does a caller's text work on `source`, which takes a place in the queue while it lasts."""
        # The step loop refuses requests too, but only after they have been tokenised and held in memory.
        if (
            self._preparing + len(self._streams) + len(self._unread)
            >= self.info.max_num_seqs + self.max_queued_requests
        ):
            raise OverloadedError(queue_is_full(self.max_queued_requests))
        self._preparing += 1
        try:
            if source is FILES:
                return await asyncio.get_running_loop().run_in_executor(self._decoders, work)
            return await off_loop_if_long(work, source)
        finally:
            self._preparing -= 1

    async def stats(self) -> EngineStats:
        """The engine's load once it has seen this client's earlier messages, but for submits that are unsent."""
        answer: asyncio.Future[EngineStats] = self._attach().create_future()
        self._askers.append(answer)
        self._send(AskStats())
        return await answer

    async def adapters(self) -> Mapping[str, str | None]:
        """The path of each adapter by its name, or None for one that came as tensors."""
        if self.info.max_loras:
            await self.stats()
        return self._adapters

    async def check_adapter(self, name: str | None) -> None:
        """Raises unless it is None or an adapter's. Another client may have loaded or unloaded it a moment ago."""
        if name is not None:
            checks.text("adapter", name, intake.MAX_NAME_LENGTH)
            self._attach()
            self._receive()
            if name not in self._adapters and name not in await self.adapters():
                raise adapters.unknown(name, self._adapters, self.info.max_loras)

    async def load_adapter(self, name: str, path: str | os.PathLike[str], *, replace: bool = True) -> None:
        """The engine reads any path or hub name that it is given."""
        await self._order(Load(next(self._tickets), adapter_name("name", name), adapter_path("path", path), replace))

    async def load_adapter_tensors(self, name: str, weights: np.ndarray, config: np.ndarray) -> None:
        """From TensorRT-LLM's `lora_weights` and `lora_config`. The name lasts until the host's cache evicts them."""
        tensors = map(Tensor.of, tensorrt.checked(weights, config))
        await self._order(LoadTensors(next(self._tickets), adapter_name("name", name), *tensors), weights.nbytes)

    async def unload_adapter(self, name: str) -> None:
        await self._order(Unload(next(self._tickets), checks.text("name", name, intake.MAX_NAME_LENGTH)))

    async def encode(self, media: Sequence[Media]) -> Float32[np.ndarray, "tokens hidden"]:
        """What would stand in a prompt for them, end to end. Steps wait for it."""
        outputs = await self._order(Encode(next(self._tickets), tuple(media)), sum(len(item.data) for item in media))
        assert outputs is not None
        return outputs.array()

    async def cancel_elsewhere(self, call_id: str) -> None:
        """Returns once the step loop has told its other clients."""
        self._send(Cancel(call_id))
        await self.stats()

    def hear_cancels(self, listener: Callable[[str], None]) -> None:
        """`listener` gets the ids that other clients cancel from now on."""
        self._attach()
        self._receive()  # an earlier one is not meant for a call that starts now
        self._on_cancel = listener

    def close(self, reason: str) -> None:
        """Fails every open and later call with `reason`. The step loop aborts this client's requests."""
        if self._stopped is not None:
            return
        self._stopped = reason
        self._detach()
        with contextlib.suppress(OSError):  # a forked child may hold a copy, so closing alone would tell no one
            self._link.socket.shutdown(socket.SHUT_RDWR)
        self._link.socket.close()
        self._unsent.clear()
        streams, self._streams = self._streams, {}
        for stream in streams.values():
            stream.fail(EngineStoppedError(reason))
        answers: list[asyncio.Future[Any]] = [*self._askers, *self._answers.values()]
        for answer in answers:
            if not answer.done():
                answer.set_exception(EngineStoppedError(reason))

    def _check(
        self,
        prompt: intake.Prompt,
        params: SamplingParams,
        request_id: str,
        priority: int,
        adapter: str | None,
        handover: Handover | None = None,
    ) -> tuple[Request, Transcript]:
        request = intake.make_request(
            self.info, self.tokenizer, prompt, params, request_id=request_id, priority=priority, adapter=adapter
        )
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self._max_logprobs:
                checks.refuse(name, f"at most {self._max_logprobs}, the server's max_logprobs", count)
        request = replace(request, handover=handover) if handover else request
        self._house_rules(request)
        return request, Transcript(request, self.tokenizer, intake.prompt_text(prompt))

    def _submit(self, arrived: float, request: Request, transcript: Transcript, *, counted: bool = True) -> Stream:
        self._attach()
        engine_id = next(self._engine_ids)
        prompt = seq2seq.encoder_tokens(request) or request.prompt_token_ids
        progress = Progress(request.params, len(prompt), arrived, time.monotonic())
        sent = replace(
            request, request_id=engine_id, label=None if request.request_id == UNNAMED else request.request_id
        )
        self._enqueue(engine_id, Submit(sent), array_bytes(request))
        if (metrics := self._metrics if counted else None) is not None:
            metrics.queued(progress)
        withdraw = partial(self._withdraw, engine_id)
        stream = self._streams[engine_id] = Stream(transcript, progress, withdraw, self._unread, metrics)
        return stream

    async def _order(self, order: Order, size: int = 0) -> Tensor | None:
        """Once it is sent, it is carried out even if the caller is cancelled."""
        answer = self._answers[order.ticket] = self._attach().create_future()
        try:
            self._enqueue(order.ticket, order, size)
            return await answer
        finally:
            self._dequeue(order.ticket)
            del self._answers[order.ticket]

    def _enqueue(self, key: str | int, message: Submit | Order, size: int) -> None:
        if not self._unsent_bytes.reserve(key, size):
            raise OverloadedError(too_many_bytes())
        self._unsent[key] = message
        self._flush()

    def _dequeue(self, key: str | int) -> Submit | Order | None:
        self._unsent_bytes.release(key)
        return self._unsent.pop(key, None)

    def _attach(self) -> asyncio.AbstractEventLoop:
        if self._stopped is not None:
            raise EngineStoppedError(self._stopped)
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            if self._loop is not None and self._loop.is_running():
                raise RuntimeError("this engine is in use by another running event loop")
            self._detach()
            self._loop = loop
            loop.add_reader(self._link.fileno(), self._receive)
        return loop

    def _detach(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._link.fileno())
            self._loop.remove_writer(self._link.fileno())

    def _send(self, message: Message) -> None:
        self._link.send(message)
        self._flush()

    def _flush(self) -> None:
        flushed = self._link.flush()
        while flushed and self._unsent:
            key, message = self._unsent.popitem(last=False)
            self._unsent_bytes.release(key)
            flushed = self._link.send(message)
        if self._loop is not None and not self._loop.is_closed():
            if flushed:
                self._loop.remove_writer(self._link.fileno())
            else:
                self._loop.add_writer(self._link.fileno(), self._flush)

    def _withdraw(self, engine_id: str, index: int | None = None) -> None:
        if index is not None:
            self._send(AbortChoice(engine_id, index))
        elif self._streams.pop(engine_id, None) and not self._dequeue(engine_id):
            self._send(Abort(engine_id))

    def _receive(self) -> None:
        if (received := self._link.receive()) is None:
            return self.close("the engine has stopped")
        for message in received:
            match message:
                case Stepped(events):
                    self._deliver(events)
                case Scheduled(engine_ids, when):
                    for stream in filter(None, map(self._streams.get, engine_ids)):
                        stream.progress.scheduled = stream.progress.scheduled or max(when, stream.progress.queued)
                case Refused(engine_id, reason, error):
                    if refused := self._streams.pop(engine_id, None):
                        refused.fail(getattr(errors, error)(reason))
                case AdapterNames(paths):
                    self._adapters = paths
                case Answer(ticket, value, kind, reason):
                    if (waiter := self._answers.get(ticket)) and not waiter.done():
                        waiter.set_exception(getattr(errors, kind)(reason)) if kind else waiter.set_result(value)
                case Stats(stats):
                    if not (answer := self._askers.popleft()).done():
                        answer.set_result(stats)
                case Cancel(call_id) if self._on_cancel is not None:
                    self._on_cancel(call_id)
                case Failed(reason):
                    return self.close(reason)

    def _deliver(self, events: list[Event]) -> None:
        streams, now = self._streams, time.monotonic()
        tokens, gaps, accepted, method = 0, [], [], "decode"
        for event in events:
            last = event.finish_reason and not event.more
            stream = streams.pop(event.request_id, None) if last else streams.get(event.request_id)
            if stream is None:
                continue
            progress, has_token = stream.progress, event.token_id is not None
            if has_token or event.finish_reason in ("stop", "length"):
                if not progress.first_token:
                    self._begin(stream, event, now)
                    method = "prefill"
                elif progress.last_token != now:
                    gaps.append(now - progress.last_token)
                progress.last_token = now
                progress.tokens += has_token
                tokens += has_token
                if event.drafts:
                    accepted.append(event.drafts[1])
            try:
                stream.add(event)
            except Exception as error:  # one request's text must not cost the others their tokens
                stream.fail(error)
        if self._metrics is not None:
            self._metrics.stepped(method, tokens, gaps, accepted, time.monotonic() - now)

    def _begin(self, stream: Stream, event: Event, now: float) -> None:
        progress = stream.progress
        progress.first_token, progress.cached_tokens = now, event.num_cached_tokens
        progress.scheduled = progress.scheduled or progress.queued
        if stream.metrics is not None:
            stream.metrics.began(progress)
