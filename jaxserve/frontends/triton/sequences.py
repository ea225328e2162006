"""Turns the engine's results for one batch row into the pieces that Triton sends, each as a response."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from jaxserve.frontends.triton.jobs import Job
from jaxserve.request import CompletionOutput, RequestOutput
from jaxserve.text.detokenize import TextStream
from jaxserve.text.tokenizer import Tokenizer


@dataclass(slots=True)
class Beam:
    """Some of a sequence's tokens. The figures below the lists are of the whole sequence so far."""

    ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass(slots=True)
class Piece:
    sequence_index: int
    beams: list[Beam]
    cached_tokens: int
    prompt_logits: np.ndarray | None


class Sequences:
    """A stream has a piece for each token. Otherwise a sequence is one piece, and so are all beams together."""

    def __init__(self, job: Job, tokenizer: Tokenizer | None, *, accumulate: bool) -> None:
        """Without a tokenizer there is no text. To `accumulate` is to repeat the text so far in each piece."""
        params = self._params = job.params
        self.finished = False
        self._streams = job.streams and not params.use_beam_search
        # Stop words and drafts end a sequence here, unknown to the engine, which must then be heard at each step.
        self.watched = bool(self._streams or job.stop_words or params.draft_token_ids)
        self._accumulate = accumulate
        self._stops = defaultdict(list)
        for word in job.stop_words:
            self._stops[word[-1]].append(word)
        prompt = job.prompt.ids
        tail = prompt[-max(map(len, job.stop_words), default=1) :]  # a stop word may start in the prompt
        self._histories = [list(tail) for _ in range(params.n)]
        self._beams = [Beam() for _ in range(params.n)]
        self._open = params.n
        self._prompt_logits: np.ndarray | None = None
        self._texts = [
            TextStream(tokenizer, prompt, stop=params.stop or (), skip_special_tokens=params.skip_special_tokens)
            for _ in range(params.n * self.watched)
            if tokenizer is not None
        ]

    def add(self, result: RequestOutput) -> list[Piece]:
        if result.prompt_logits is not None:
            self._prompt_logits = result.prompt_logits
        ready: list[tuple[int, list[Beam]]] = []
        for output in result.outputs:
            if not (beam := self._beams[output.index]).finish_reason:
                beam.drafted, beam.accepted = output.num_draft_tokens, output.num_accepted_tokens
                if self.watched:
                    ready += [(output.index, [part]) for part in self._watch(output)]
                else:
                    ready.append((output.index, [self._whole(beam, output)]))
                self._open -= bool(beam.finish_reason)
        if self._params.use_beam_search:
            for output in result.outputs:
                self._beams[output.index].cumulative_logprob = output.cumulative_logprob or 0.0
            ready = [(0, [beam for _, (beam,) in ready] or [Beam()])]
        self.finished = result.finished or not self._open
        pieces = [Piece(index, beams, result.num_cached_tokens, None) for index, beams in ready]
        if pieces:
            pieces[0].prompt_logits, self._prompt_logits = self._prompt_logits, None
        return pieces

    def _whole(self, beam: Beam, output: CompletionOutput) -> Beam:
        kept = len(output.token_ids) - _has_end_token(output)
        beam.ids, beam.texts, beam.generated = output.token_ids[:kept], [output.text], len(output.token_ids)
        if output.logprobs is not None:
            beam.logprobs = [scores[token].logprob for token, scores in zip(beam.ids, output.logprobs, strict=False)]
        if output.logits is not None:
            beam.logits = list(output.logits[:kept])
        beam.cumulative_logprob = output.cumulative_logprob or 0.0
        beam.finish_reason, beam.stop_reason = output.finish_reason, output.stop_reason
        return beam

    def _watch(self, output: CompletionOutput) -> Iterator[Beam]:
        beam, last = self._beams[output.index], len(output.token_ids) - 1
        text = self._texts[output.index] if self._texts else None
        for position, token in enumerate(output.token_ids):
            beam.generated += 1
            logprob = None if output.logprobs is None else output.logprobs[position][token].logprob
            beam.cumulative_logprob += logprob or 0.0
            if is_cut := self._is_cut(output.index, token):
                beam.finish_reason = "stop"
            if (is_cut and token in self._stops) or position < last or not _has_end_token(output):
                beam.ids.append(token)
                if text:
                    beam.texts.append(text.push(token))
                if logprob is not None:
                    beam.logprobs.append(logprob)
                if output.logits is not None:
                    beam.logits.append(output.logits[position])
            if is_cut:
                break
            if self._streams and (position < last or not output.finish_reason):
                yield self._take(beam)
        if beam.finish_reason or output.finish_reason:
            beam.finish_reason, beam.stop_reason = beam.finish_reason or output.finish_reason, output.stop_reason
            if text:
                beam.texts.append(text.flush())
            yield beam

    def _is_cut(self, index: int, token: int) -> bool:
        """By a stop word, or by a token in place of the caller's draft: that caller drafts again from there."""
        if self._stops:
            (history := self._histories[index]).append(token)
            if any(history[-len(word) :] == word for word in self._stops.get(token, ())):
                return True
        drafts, position = self._params.draft_token_ids or (), self._beams[index].generated - 1
        return position < len(drafts) and drafts[position] != token

    def _take(self, beam: Beam) -> Beam:
        figures = beam.cumulative_logprob, beam.generated, beam.drafted, beam.accepted
        part = Beam(beam.ids, beam.texts, beam.logprobs, beam.logits, *figures)
        beam.ids, beam.logprobs, beam.logits = [], [], []
        beam.texts = ["".join(beam.texts)] if self._accumulate else []
        return part


def _has_end_token(output: CompletionOutput) -> bool:
    """TensorRT-LLM leaves it out of the output."""
    return output.finish_reason == "stop" and not isinstance(output.stop_reason, str)
