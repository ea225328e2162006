"""Runs a checked request on the engine, and tells of its tokens as TGI does."""

import contextlib
import math
from collections.abc import AsyncGenerator

from jaxserve.engine.stream import Stream
from jaxserve.frontends.serving import Serving
from jaxserve.frontends.tgi import validation
from jaxserve.frontends.tgi.bodies import Details, PrefillToken, StreamDetails, StreamEvent
from jaxserve.frontends.tgi.output import Output, Token, alternative
from jaxserve.frontends.tgi.sampling import sampling_params
from jaxserve.request import RequestOutput
from jaxserve.text.tokenizer import Tokenizer


class Generation:
    """One sequence. Without `scored`, its tokens' logprobs are NaN."""

    def __init__(self, serving: Serving, tokenizer: Tokenizer, job: validation.Job, *, scored: bool) -> None:
        self._serving, self._tokenizer, self._job = serving, tokenizer, job
        parameters, chooser = job.parameters, validation.chooser(job.parameters)
        self._seed, self._top_n = chooser.reported_seed, parameters.top_n_tokens or 0
        self._params = sampling_params(
            chooser,
            serving.options,
            job.guide,
            max_tokens=job.max_new_tokens,
            logprobs=self._top_n if scored else None,
            prefill=bool(parameters.decoder_input_details),
        )
        self.output = Output(
            tokenizer,
            job.prompt.lead,
            max_new_tokens=job.max_new_tokens,
            end_ids=serving.client.info.eos_token_ids,
            stops=parameters.stop or (),
        )
        self._prefill: list[PrefillToken] = []
        self._events: list[StreamEvent] = []

    async def events(self, prefix: str = "") -> AsyncGenerator[list[StreamEvent]]:
        """Those that are ready, each time. Closing it cancels the request. `prefix` goes before the whole text."""
        job, adapter = self._job, self._job.parameters.adapter_id or None
        opened = self._serving.client.open(job.prompt.given, self._params, arrived=job.arrived, adapter=adapter)
        with await opened as stream:
            self.progress = stream.progress
            async for result in stream:
                events = self._read(result)
                if self.output.finish_reason:
                    self._end(stream, events[-1], prefix)
                    yield events
                    return
                yield events

    async def run(self) -> "Generation":
        async with contextlib.aclosing(self.events()) as ready:
            async for events in ready:
                self._events += events
        return self

    def mean_logprob(self) -> float:
        return sum(event.token.logprob for event in self._events) / len(self._events)

    def details(self) -> Details:
        return Details(
            finish_reason=self.output.finish_reason,
            generated_tokens=self.output.generated_tokens,
            seed=self._seed,
            prefill=self._prefill,
            tokens=[event.token for event in self._events],
            top_tokens=[event.top_tokens for event in self._events] if self._top_n else [],
        )

    def _read(self, result: RequestOutput) -> list[StreamEvent]:
        output, (new,), events = self.output, result.outputs, []
        if result.prompt_logprobs:
            self._prefill = [
                PrefillToken(token, self._tokenizer.token_text(token), scores[token].logprob if scores else None)
                for token, scores in zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
            ]
        for place, token_id in enumerate(new.token_ids):
            scores = new.logprobs[place] if new.logprobs else None
            token = output.add(token_id, scores[token_id].logprob if scores else math.nan)
            top: list[Token] = []
            if scores and self._top_n:
                ranked = sorted((score.rank, other) for other, score in scores.items() if score.rank <= self._top_n)
                top = [alternative(self._tokenizer, other, scores[other].logprob) for _, other in ranked]
            events.append(
                StreamEvent(
                    index=output.generated_tokens, token=token, top_tokens=top, generated_text=None, details=None
                )
            )
            if output.finish_reason:
                break
        return events

    def _end(self, stream: Stream, last: StreamEvent, prefix: str) -> None:
        output = self.output
        # The engine knows nothing of a stop sequence. It is no abort, and tokens that came after it do not count.
        stream.progress.tokens = output.generated_tokens
        stream.close("stop")
        last.generated_text = prefix + output.text()
        if self._job.parameters.details:
            length = self._job.prompt.length
            last.details = StreamDetails(output.finish_reason, output.generated_tokens, self._seed, length)
