"""Runs Triton's calls, whichever transport they came by."""

import asyncio
import contextlib
import logging
import reprlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.engine import intake
from jaxserve.engine.client import UNNAMED
from jaxserve.engine.stream import Stream
from jaxserve.engine.threads import FILES, off_loop_if_long
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.errors import NotFoundError, UnsupportedError, in_callers_terms
from jaxserve.frontends.limits import LONG
from jaxserve.frontends.serving import Serving, together
from jaxserve.frontends.triton import adapters, encoders, phases, pixels, processing, whisper
from jaxserve.frontends.triton.calls import Call, Outputs
from jaxserve.frontends.triton.jobs import Job, make_jobs
from jaxserve.frontends.triton.models import Catalogue, Model, standard_catalogue
from jaxserve.frontends.triton.outputs import piece_outputs, response
from jaxserve.frontends.triton.sequences import Sequences
from jaxserve.metrics import recorder

logger = logging.getLogger("jaxserve")

type Send = Callable[[list[Outputs], bool], Awaitable[None]]  # responses, and whether the last is the call's last


@dataclass(frozen=True, kw_only=True)
class Order:
    """A call as its transport hands it over."""

    model: Model
    id: str
    size: int  # in bytes, which tells whether reading it needs a thread
    read: Callable[[], Call]
    send: Send
    many: bool  # whether the transport can send several responses


@dataclass(eq=False)
class _Running:
    streams: list[Stream] = field(default_factory=list)
    stopped: bool = False


class Service:
    def __init__(self, serving: Serving, catalogue: Catalogue) -> None:
        self.serving = serving
        self._serve(catalogue)
        self._running: dict[str, set[_Running]] = {}  # by the id that their callers gave them

    def fit(self, info: EngineInfo) -> None:
        """Settles the models that depend on the checkpoint's kind, once that is known."""
        if self.serving.options.model_repository is None:
            return self._serve(standard_catalogue(info))
        models, main = self.catalogue.models, self.catalogue.main
        misfits = {name: why for name, model in models.items() if (why := model.misfit(info))}
        for name, why in misfits.items():
            logger.warning("Model repository: '%s' is not served: %s", name, why)
        kept = {name: model for name, model in models.items() if name not in misfits}
        self._serve(Catalogue(kept, main, self.catalogue.unavailable | misfits))

    def _serve(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.counts = {
            name: self.serving.metrics.model(name, model.version, runs_engine=name == catalogue.main)
            for name, model in catalogue.models.items()
        }

    def find(self, name: str, version: str = "") -> Model:
        if name in self.catalogue.unavailable:
            raise NotFoundError(f"model '{name}' is unavailable: {self.catalogue.unavailable[name]}")
        if (model := self.catalogue.models.get(name)) is None:
            raise NotFoundError(f"Request for unknown model: {reprlib.repr(name)} is not found")
        if version not in ("", model.version):
            raise NotFoundError(f"Request for unknown model: '{name}' version {reprlib.repr(version)} is not found")
        return model

    def is_ready(self, name: str, version: str) -> bool:
        model = self.catalogue.models.get(name)
        return self.serving.ready and model is not None and version in ("", model.version)

    def find_unary(self, name: str, version: str) -> Model:
        if (model := self.find(name, version)).habits.decoupled:
            raise UnsupportedError(
                f"model '{name}' has a decoupled transaction policy: use ModelStreamInfer, generate or generate_stream"
            )
        return model

    async def run(self, order: Order) -> None:
        """Sends the call's responses: one, unless both its model and its transport allow more."""
        model = order.model
        with contextlib.ExitStack() as stack:
            tallies = [stack.enter_context(self.counts[model.name].call())]
            running = stack.enter_context(self._listed(order.id))
            client, call = self.serving.client, await off_loop_if_long(order.read, range(order.size))
            if order.size > self.serving.options.max_request_bytes:
                self.serving.check_size(call.other_bytes, call.media_bytes)
            # A row of a few bytes may ask for a whole vocabulary's biases, or name a large image.
            weight: object = LONG if call.media_bytes else range(order.size * len(call.rows))
            if call.rows[0].keys() & {"image_url_input", "image_bytes_input"}:
                weight = FILES
            tallies[0].batch_size = len(call.rows)
            if call.rows[0].get("stop"):
                await self._stop_everywhere(order.id)
                return await order.send([{}], True)
            self.serving.check_ready()  # a stream that is open may bring more calls
            phases.check(call, client.info)
            stack.enter_context(in_callers_terms(call.spelt))
            pixels.check_batch(call, client.info)
            if "image_url_input" in call.rows[0]:
                await pixels.fetch_images(self.serving, call)
            if model.role == "encoders":
                return await order.send([await encoders.encode(call, client)], True)
            if model.role in ("preprocessing", "postprocessing"):
                work = processing.preprocess if model.role == "preprocessing" else processing.postprocess
                tokenizer = intake.require(client.tokenizer, f"model '{model.name}'")
                outputs = await client.prepare(partial(work, call, tokenizer, client.info), weight)
                return await order.send([outputs], True)
            if model.engine:
                tallies.append(stack.enter_context(self.counts[model.engine].call()))
            if model.role == "whisper":
                outputs, requests = await whisper.transcribe(call, client, tallies[0].arrived)
                for tally in tallies:
                    tally.batch_size, tally.requests = len(call.rows), requests
                    tally.responded()
                return await order.send([outputs], True)
            jobs = await client.prepare(partial(make_jobs, call, client.info, client.tokenizer), weight)
            _check_streaming(order, jobs)
            for job in jobs:
                await adapters.load_adapter(client, job.row, job.adapter)
                opened = client.open(
                    job.prompt.given,
                    job.params,
                    request_id=order.id or UNNAMED,
                    priority=call.priority,
                    arrived=tallies[0].arrived,
                    adapter=job.adapter,
                    handover=job.handover,
                    retention=job.retention,
                )
                running.streams.append(stack.enter_context(await opened))
                if len(jobs) > 1:
                    await asyncio.sleep(0)  # other streams go on while a large batch is submitted
            for tally in tallies:
                tally.batch_size, tally.requests = len(jobs), [stream.progress for stream in running.streams]
            if running.stopped:
                for stream in running.streams:
                    stream.abort()
            await self._generate(order, call, jobs, running.streams, tallies)

    async def _generate(
        self, order: Order, call: Call, jobs: list[Job], streams: list[Stream], tallies: list[recorder.Call]
    ) -> None:
        model, client = call.model, self.serving.client
        apart, unfinished = order.many and model.habits.decoupled is not False, len(jobs)
        held: dict[tuple[int, int], Outputs] = {}

        async def send(responses: list[Outputs], last: bool) -> None:
            for tally in tallies:
                tally.responded()
            await order.send(responses, last)

        async def follow(index: int, job: Job, stream: Stream) -> None:
            nonlocal unfinished
            tokenizer = None if model.role == "engine" else client.tokenizer
            sequences = Sequences(job, tokenizer, accumulate=model.habits.accumulate_tokens)
            while not sequences.finished:
                pieces = sequences.add(await (anext(stream) if sequences.watched else stream.whole()))
                if sequences.finished:
                    stream.close("stop")
                    unfinished -= 1
                parts = [piece_outputs(call, job, index, piece, stream.progress, client.info) for piece in pieces]
                if not apart:
                    held.update(
                        {(index, piece.sequence_index): part for piece, part in zip(pieces, parts, strict=True)}
                    )
                elif parts:
                    await send([response(call, [part]) for part in parts], not unfinished)

        await together(map(follow, range(len(jobs)), jobs, streams))
        if not apart:
            await send([response(call, [held[key] for key in sorted(held)])], True)

    @contextlib.contextmanager
    def _listed(self, call_id: str) -> Iterator[_Running]:
        running = _Running()
        if not call_id:
            yield running
            return
        checks.text("id", call_id, intake.MAX_NAME_LENGTH)
        self.serving.client.hear_cancels(self._stop)
        self._running.setdefault(call_id, set()).add(running)
        try:
            yield running
        finally:
            self._running[call_id].discard(running)
            if not self._running[call_id]:
                del self._running[call_id]

    async def _stop_everywhere(self, call_id: str) -> None:
        """The call to stop may have come by another connection, to another front end."""
        if not call_id:
            raise InvalidInputError("a request with stop needs the id of the request to stop")
        self._stop(call_id)
        await self.serving.client.cancel_elsewhere(call_id)

    def _stop(self, call_id: str) -> None:
        for running in self._running.get(call_id, ()):
            running.stopped = True
            for stream in running.streams:
                stream.abort()


def _check_streaming(order: Order, jobs: list[Job]) -> None:
    if any(job.streams for job in jobs):
        if order.model.habits.decoupled is False:
            raise InvalidInputError("Streaming is only supported if model is deployed using decoupled mode.")
        if not order.many:
            raise InvalidInputError("stream is true, but this call has one response: use a streaming route or RPC")
