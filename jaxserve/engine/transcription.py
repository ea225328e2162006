"""Transcribes a recording of any length. It is cut at pauses, and each piece is a request of its own."""

import asyncio
import contextlib
import itertools
import logging
import re
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.engine import intake
from jaxserve.engine.client import EngineClient
from jaxserve.engine.stream import Stream
from jaxserve.engine.threads import FILES
from jaxserve.errors import GenerationError, InvalidInputError, OverloadedError
from jaxserve.media import audio
from jaxserve.media.whisper import TIMESTAMPS, Whisper
from jaxserve.metrics.progress import Progress
from jaxserve.params import SamplingParams
from jaxserve.request import Media, RequestOutput
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger("jaxserve")

SIDE_BY_SIDE = 16  # pieces of one recording that a shared engine is given at once
MAX_PROMPT_LENGTH = 1 << 16  # characters

_GREEDY = SamplingParams(temperature=0, max_tokens=None)
_RETRY_SECONDS = 0.1
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


@dataclass(frozen=True, kw_only=True)
class Segment:
    start: float  # seconds
    end: float
    text: str
    token_ids: list[int]


@dataclass(frozen=True, kw_only=True)
class Transcription:
    text: str
    language: str | None  # its code; None if the model has no token for it
    duration: float  # seconds
    segments: list[Segment]  # the pieces, or with timestamps the model's own phrases
    finish_reason: str  # "length" if any piece ran out of tokens, else "stop"


class Piece(NamedTuple):
    start: int  # in samples
    samples: audio.Samples
    clip: Media


class Job:
    """One recording, decoded only as its pieces are needed. `prefix` is a decoder prompt that replaces the usual."""

    def __init__(
        self,
        info: EngineInfo,
        tokenizer: Tokenizer | None,
        recording: audio.Audio,
        params: SamplingParams | None = None,
        *,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str | None = None,
        timestamps: bool = False,
        prefix: str | None = None,
    ) -> None:
        if info.encoder is None or info.encoder.kind != "whisper":
            raise InvalidInputError(f"{info.model} cannot transcribe audio: that needs a Whisper model")
        whisper = self.whisper = Whisper.of(info.encoder)
        self._info, self._tokenizer = info, intake.require(tokenizer, "a transcription")
        self.params = _GREEDY if params is None else params
        if not isinstance(self.params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", params)
        if self.params.n > 1:
            raise InvalidInputError("n must be 1 for a transcription; best_of sets the number of beams or samples")
        self.language = whisper.language if language is None else whisper.code_of(language)
        self._task = checks.one_of("task", task, whisper.tasks or ["transcribe"])
        self._before, self._prefix = self._earlier_text(prompt), prefix
        self._zero: int | None = None  # the first timestamp, if they are wanted
        if checks.boolean("timestamps", timestamps):
            self._zero = (whisper.no_timestamps or 0) + 1
            if TIMESTAMPS not in info.logits_processors or self._zero not in self._tokenizer.vocabulary.known:
                raise InvalidInputError(f"timestamps are not supported: {info.model} has no tokens for them")
            processors: Any = self.params.logits_processors or {}
            self.params = replace(self.params, logits_processors={**processors, TIMESTAMPS: 1})
        self.pieces = self._pieces(recording)
        self.progress: list[Progress] = []  # of its requests, on a shared engine
        self._segments: list[Segment] = []
        self._samples = self._cut_short = 0

    @property
    def needs_language(self) -> bool:
        return bool(self.whisper.languages) and self.language is None and not self._prefix

    def probe(self, piece: Piece) -> tuple[dict[str, Any], SamplingParams]:
        """The request that detects the language. As in transformers, the first piece decides for all."""
        prompt = {"prompt_token_ids": [self.whisper.start], "multi_modal_data": {"audio": piece.clip}}
        return prompt, self.whisper.detection()

    def hear_language(self, probed: RequestOutput) -> None:
        (token,) = _tokens(probed)
        self.language = next(code for code, its in self.whisper.languages.items() if its == token)

    def prompt(self, piece: Piece) -> dict[str, Any]:
        whisper, heard = self.whisper, {"multi_modal_data": {"audio": piece.clip}}
        if self._prefix:
            return heard | {"prompt": self._prefix}
        opening = whisper.opening
        if whisper.languages and self.language:
            opening = [whisper.start, whisper.languages[self.language], *filter(None, [whisper.tasks.get(self._task)])]
        last = [] if self._zero or whisper.no_timestamps is None else [whisper.no_timestamps]
        return heard | {"prompt_token_ids": [*self._before, *opening, *last]}

    def add(self, piece: Piece, results: Sequence[RequestOutput]) -> Piece | None:
        """Takes all of a piece's results. Gives what is left of it, if the model says that it stopped early."""
        tokens, rate = [token for result in results for token in _tokens(result)], self.whisper.rate
        self._cut_short += results[-1].outputs[0].finish_reason == "length"
        tokens = [token for token in tokens if token not in self._info.eos_token_ids]
        if self._zero is None:
            text = _TIMESTAMP.sub("", "".join(result.outputs[0].text for result in results))
            self._note(piece, 0, len(piece.samples), text, tokens)
            return None
        heard = 0  # samples
        runs = [(timed, list(run)) for timed, run in itertools.groupby(tokens, self._zero.__le__)]
        for (timed, run), (_, after) in itertools.pairwise([*runs, (True, [])]):
            if timed:
                heard = max(heard, self._place(piece, run[-1]))
            else:
                start, heard = heard, max(heard, self._place(piece, after[0])) if after else len(piece.samples)
                self._note(piece, start, heard, self._tokenizer.decode(run), run)
        # A last timestamp that opens a phrase says that the clip does not hold all of that phrase.
        if runs and runs[-1][0] and len(runs[-1][1]) > 1 and rate <= heard < len(piece.samples) - rate // 4:
            return self._piece(piece.start + heard, piece.samples[heard:])
        return None

    def result(self) -> Transcription:
        if self._cut_short:
            logger.warning("%d pieces of a transcription reached max_tokens or max_model_len", self._cut_short)
        segments = sorted(self._segments, key=lambda segment: segment.start)
        return Transcription(
            text="".join(segment.text for segment in segments).strip(),
            language=self.language,
            duration=self._samples / self.whisper.rate,
            segments=segments,
            finish_reason="length" if self._cut_short else "stop",
        )

    def run(self, generate: Callable[..., list[RequestOutput]]) -> Transcription:
        """On an engine that is the caller's alone."""
        left: list[Piece] = []
        while batch := [*left, *itertools.islice(self.pieces, self._info.max_num_seqs - len(left))]:
            if self.needs_language:
                self.hear_language(*generate(*self.probe(batch[0])))
            results = generate(list(map(self.prompt, batch)), self.params)
            left = [rest for piece, result in zip(batch, results, strict=True) if (rest := self.add(piece, [result]))]
        return self.result()

    async def follow(self, client: EngineClient, **options: Any) -> AsyncGenerator[str]:
        """Runs on a shared engine, and gives the text as it comes, in order. The options are `client.open`'s.

        A full queue refuses only its start. After that it waits for room, or all its work would be lost.
        """
        running: deque[tuple[Piece, Stream]] = deque()
        room = min(SIDE_BY_SIDE, max(self._info.max_num_seqs // 2, 1))
        ahead: Piece | None = None  # decoded, and follows all that run
        again: Piece | None = None  # goes before them
        may_wait = False  # some pieces are done, and none has given a part of its text

        async def begin(piece: Piece) -> tuple[Piece, Stream]:
            if self.needs_language:
                with await client.open(*self.probe(piece), **options) as probe:
                    self.hear_language(await probe.whole())
            stream = await client.open(self.prompt(piece), self.params, **options)
            self.progress.append(stream.progress)
            return piece, stream

        async def fill() -> None:
            nonlocal ahead, again
            if again:
                running.appendleft(await begin(again))
                again = None
            try:
                decode = partial(next, self.pieces, None)
                while len(running) < room and (ahead := ahead or await client.prepare(decode, FILES)):
                    running.append(await begin(ahead))
                    ahead = None
            except OverloadedError:
                if not running:  # else reading those makes room
                    raise

        try:
            while True:
                try:
                    await fill()
                    if not running:
                        return
                    (again, stream), results = running.popleft(), []
                    with stream:
                        async for result in stream:
                            may_wait = False
                            results.append(result)
                            yield _TIMESTAMP.sub("", result.outputs[0].text)
                    again, may_wait = await asyncio.to_thread(self.add, again, results), True
                except OverloadedError:
                    if not may_wait:
                        raise
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            for _, stream in running:
                stream.close()

    async def finish(self, client: EngineClient, **options: Any) -> Transcription:
        async with contextlib.aclosing(self.follow(client, **options)) as texts:
            async for _ in texts:
                pass
        return self.result()

    def _earlier_text(self, prompt: str | None) -> list[int]:
        """Whisper was trained with at most half of its positions for this, so its end is kept."""
        if prompt is None or prompt == "":
            return []
        if self.whisper.previous is None:
            raise InvalidInputError(f"prompt is not supported: {self._info.model} names no prev_sot_token_id")
        text = " " + checks.text("prompt", prompt, MAX_PROMPT_LENGTH).strip()
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        if not self._tokenizer.vocabulary.ordinary.issuperset(ids) or _TIMESTAMP.search(text):
            checks.refuse("prompt", "plain text, with none of the model's special tokens", prompt)
        return [self.whisper.previous, *ids[-max(self._info.max_model_len // 2 - 1, 1) :]]

    def _pieces(self, recording: audio.Audio) -> Iterator[Piece]:
        for samples in audio.pieces(recording, self.whisper.rate, self.whisper.clip_samples):
            start, self._samples = self._samples, self._samples + len(samples)
            yield self._piece(start, samples)

    def _piece(self, start: int, samples: audio.Samples) -> Piece:
        return Piece(start, samples, self.whisper.clip(samples))

    def _place(self, piece: Piece, timestamp: int) -> int:
        """Each timestamp is one of the encoder's outputs, which are two frames apart."""
        assert self._zero is not None
        return min((timestamp - self._zero) * 2 * self.whisper.hop, len(piece.samples))

    def _note(self, piece: Piece, start: int, end: int, text: str, tokens: list[int]) -> None:
        first, last = (round((piece.start + place) / self.whisper.rate, 3) for place in (start, end))
        self._segments.append(Segment(start=first, end=last, text=text, token_ids=tokens))


async def prepare(client: EngineClient, recording: audio.Audio, params: SamplingParams | None, **options: Any) -> Job:
    return await client.prepare(partial(Job, client.info, client.tokenizer, recording, params, **options), FILES)


async def transcribe(
    client: EngineClient, recording: audio.Audio, params: SamplingParams | None = None, **options: Any
) -> Transcription:
    return await (await prepare(client, recording, params, **options)).finish(client)


def _tokens(result: RequestOutput) -> list[int]:
    (output,) = result.outputs
    if output.finish_reason in ("error", "abort"):
        raise GenerationError(
            f"a piece of the transcription ended with {output.finish_reason!r}: the log has the cause"
        )
    return output.token_ids
