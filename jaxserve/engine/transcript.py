"""Turns one request's events into results: text, stop strings, logprobs and the ranking of its choices."""

import numpy as np

from jaxserve.media.seq2seq import encoder_tokens
from jaxserve.params import group_size, is_ranked, scores_prompt
from jaxserve.request import CompletionOutput, Detail, Event, FinishReason, Logprob, Request, RequestOutput, Scored
from jaxserve.text.detokenize import TextStream
from jaxserve.text.tokenizer import Tokenizer


class Transcript:
    """Gathers a request's events until `take` hands them over.

    Stop strings are found here, so the engine does not know of them. When one ends a choice, the caller aborts that
    choice, or the request if the transcript is finished; later events are ignored.
    """

    def __init__(self, request: Request, tokenizer: Tokenizer | None, prompt: str | None = None) -> None:
        params = self._params = request.params
        self.finished = False
        self.size = group_size(params)
        self._name, self._tokenizer, self._prompt = request.request_id, tokenizer, prompt
        self._prompt_token_ids, self._encoder_token_ids = list(request.prompt_token_ids), encoder_tokens(request)
        count = params.n if params.use_beam_search else self.size
        self._choices = [_Choice(request, tokenizer, self._prompt_token_ids) for _ in range(count)]
        self._open = count
        self._ranked = is_ranked(params)
        self._num_cached_tokens = self._untaken = 0
        self._scored = 0 if scores_prompt(params) else len(self._prompt_token_ids)  # positions of the prompt
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = (
            None if params.prompt_logprobs is None else [None]
        )
        self._prompt_logits: list[bytes] = []
        self._first_version = self._version = -1  # of the weights, from the first event on

    @property
    def untaken_tokens(self) -> int:
        """Those that `take` would give. A ranked group's wait for its end, and any wait for the prompt's scores."""
        return 0 if self._ranked or self._scored < len(self._prompt_token_ids) else self._untaken

    @property
    def longest_output(self) -> int:
        return max(choice.generated for choice in self._choices)

    def add(self, event: Event) -> bool:
        """True if a stop string has ended the event's choice, which the engine still runs."""
        if self.finished:
            return False
        if event.weight_version > self._version:
            self._version = event.weight_version
            self._first_version = self._version if self._first_version < 0 else self._first_version
        if event.detail is not None and event.detail.prompt_count:
            self._add_prompt(event.detail, self._scored - event.detail.prompt_start)
            return False
        if event.finish_reason in ("abort", "error"):
            for choice in self._choices:
                if not choice.finish_reason:
                    choice.add(event)
            self.finished = True
            return False
        choice, cut = self._choices[event.index], False
        if not choice.finish_reason:
            choice.add(event)
            self._untaken += 1
            self._num_cached_tokens = event.num_cached_tokens
            if choice.finish_reason:
                self._open -= 1
                cut = not event.finish_reason
        # A search may end with fewer outputs than were asked for.
        self.finished = not self._open or (event.finish_reason is not None and not event.more)
        return cut

    def take(self) -> RequestOutput:
        """What is new since the last call: the prompt's scores once, and the choices that have changed."""
        choices, params = self._choices, self._params
        if self._ranked and not params.use_beam_search:
            choices = sorted(choices, key=_Choice.merit, reverse=True)[: params.n]
        result = RequestOutput(
            request_id=self._name,
            prompt=self._prompt,
            prompt_token_ids=self._prompt_token_ids,
            outputs=[choice.take(index) for index, choice in enumerate(choices) if choice.has_news],
            finished=self.finished,
            num_cached_tokens=self._num_cached_tokens,
            prompt_logprobs=self._prompt_logprobs,
            encoder_prompt_token_ids=self._encoder_token_ids,
            weight_version=max(self._version, 0),
            first_weight_version=max(self._first_version, 0),
        )
        if self._prompt_logits:
            result.prompt_logits = _matrix(self._prompt_logits, self._scored)
        self._untaken, self._prompt_logprobs, self._prompt_logits = 0, None, []
        return result

    def _add_prompt(self, detail: Detail, known: int) -> None:
        """The first `known` positions came before, if the request was preempted."""
        if self._scored == len(self._prompt_token_ids):
            return
        if self._prompt_logprobs is not None and detail.prompt_logprobs:
            self._prompt_logprobs += [_logprobs(scored, self._tokenizer) for scored in detail.prompt_logprobs[known:]]
        if detail.logits is not None:
            self._prompt_logits.append(detail.logits[known * len(detail.logits) // detail.prompt_count :])
        self._scored += max(detail.prompt_count - known, 0)


class _Choice:
    def __init__(self, request: Request, tokenizer: Tokenizer | None, prompt_token_ids: list[int]) -> None:
        self.finish_reason: FinishReason | None = None
        self.has_news = False
        params = self._params = request.params
        self._tokenizer = tokenizer
        self._stream: TextStream | None = None
        if tokenizer is not None:
            self._stream = TextStream(
                tokenizer,
                prompt_token_ids,
                stop=params.stop or (),
                include_stop=params.include_stop_str_in_output,
                skip_special_tokens=params.skip_special_tokens,
                grammar=request.grammar,
            )
        self._summed = params.logprobs is not None or is_ranked(params)
        self._stop_reason: int | str | None = None
        self.generated = self._drafted = self._accepted = self._to_come = 0
        self._cumulative_logprob = 0.0
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        self._logits: list[bytes] = []

    def merit(self) -> float:
        return self._cumulative_logprob / max(self.generated, 1) ** self._params.length_penalty

    def add(self, event: Event) -> None:
        self.finish_reason, self.has_news = event.finish_reason, True
        if event.drafts:
            self._drafted, self._to_come = self._drafted + event.drafts[0], event.drafts[1]
        elif self._to_come and event.token_id is not None:  # counted as they come: a stop string may cut them off
            self._accepted, self._to_come = self._accepted + 1, self._to_come - 1
        if event.token_id is not None:
            self._add_token(event.token_id, event)
        if self._stream is None:
            return
        if self.finish_reason:
            self._pieces.append(self._stream.flush())
        if self._stream.stopped_by is not None:
            self.finish_reason, self._stop_reason = "stop", self._stream.stopped_by

    def _add_token(self, token: int, event: Event) -> None:
        params = self._params
        self.generated += 1
        self._token_ids.append(token)
        if event.logprobs is not None:
            self._cumulative_logprob += event.logprobs[0][1]
            if params.logprobs is not None:
                self._logprobs.append(_logprobs(event.logprobs, self._tokenizer))
        if event.detail is not None and event.detail.logits is not None:
            self._logits.append(event.detail.logits)
        is_end_token = event.finish_reason == "stop"
        if is_end_token and token in (params.stop_token_ids or ()):
            self._stop_reason = token
        if self._stream is not None and (not is_end_token or params.include_stop_str_in_output):
            self._pieces.append(self._stream.push(token, check_stops=self.generated > params.min_tokens))

    def take(self, index: int) -> CompletionOutput:
        completion = CompletionOutput(
            index=index,
            text="".join(self._pieces),
            token_ids=self._token_ids,
            logprobs=None if self._params.logprobs is None else self._logprobs,
            cumulative_logprob=self._cumulative_logprob if self._summed else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            logits=_matrix(self._logits, len(self._logits)) if self._logits else None,
            num_draft_tokens=self._drafted,
            num_accepted_tokens=self._accepted,
        )
        self._pieces, self._token_ids, self._logprobs, self._logits, self.has_news = [], [], [], [], False
        return completion


def _logprobs(scored: Scored, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    return {
        token: Logprob(logprob=logprob, rank=rank, decoded_token=tokenizer.token_text(token) if tokenizer else None)
        for token, logprob, rank in scored
    }


def _matrix(pieces: list[bytes], rows: int) -> np.ndarray:
    return np.frombuffer(bytearray().join(pieces), np.float32).reshape(rows, -1)
