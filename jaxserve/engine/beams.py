"""Beam search, as transformers defines it. The device offers each beam's best tokens, and this picks among them."""

import heapq
import math
from typing import Any, NamedTuple

from msgspec import structs

from jaxserve.params import group_size
from jaxserve.request import Detail, Event, FinishReason, Request, end_ids
from jaxserve.scheduler import Limits
from jaxserve.scheduler.groups import length_limit
from jaxserve.scheduler.step import NO_TOKEN

type _Offer = tuple[int, float, float, int]


class _Candidate(NamedTuple):
    merit: float  # its score, less the handicap for diversity
    score: float
    beam: int
    offer: _Offer


class _Path(NamedTuple):
    """An output. `link` is its last token's event and the link before it, so that paths share their starts."""

    score: float
    link: tuple[Event, Any] | None


class BeamSearch:
    def __init__(self, request: Request, limits: Limits) -> None:
        self._name, self._params = request.request_id, request.params
        self._width, self._ends = group_size(request.params), end_ids(request.params, limits.eos_token_ids)
        self._longest, self._length = length_limit(request, limits) - len(request.prompt_token_ids), 0
        # All rows start alike, so only one counts. A row with no beam to follow repeats another's work.
        self._beams: list[_Path | None] = [_Path(0.0, None), *[None] * (self._width - 1)]
        self._steps: dict[int, Event] = {}
        self._finished: list[tuple[float, _Path, FinishReason]] = []  # best first

    def add(self, event: Event) -> None:
        """Notes a beam's step. After a preemption the same may come again."""
        self._steps[event.index] = event

    def advance(self) -> tuple[list[int], list[int]] | None:
        """Once every beam has had its step: each row's parent and next token, or None if the search is over."""
        self._length += 1
        going_on: list[_Candidate] = []
        for place, candidate in enumerate(self._candidates()):
            stops = candidate.offer[0] in self._ends
            if not stops and self._length < self._longest:
                going_on.append(candidate)
                if len(going_on) == self._width:
                    break
            elif place < self._width:
                merit = self._normalised(candidate.score, self._length)
                self._finished.append((merit, self._extended(candidate), "stop" if stops else "length"))
        self._finished = heapq.nlargest(self._width, self._finished, key=lambda entry: entry[0])
        if not going_on or self._is_settled(max(candidate.score for candidate in going_on)):
            return None

        # A beam's first child stays in its row, so no page is both copied from and to.
        seats: dict[int, _Candidate] = {}
        moved = [candidate for candidate in going_on if seats.setdefault(candidate.beam, candidate) is not candidate]
        seats |= zip([row for row in range(self._width) if row not in seats], moved, strict=False)
        self._beams = [self._extended(seats[row]) if row in seats else None for row in range(self._width)]
        seated = [seats.get(row, going_on[0]) for row in range(self._width)]
        return [candidate.beam for candidate in seated], [candidate.offer[0] for candidate in seated]

    def results(self) -> list[Event]:
        """The events of the best outputs, as if each had been sampled."""
        events: list[Event] = []
        best = self._finished[: self._params.n]
        for index, (_, path, reason) in enumerate(best):
            backwards, link = [], path.link
            while link:
                step, link = link
                backwards.append(structs.replace(step, index=index))
            backwards[0].finish_reason, backwards[0].more = reason, index + 1 < len(best)
            events += reversed(backwards)
        return events or [Event(self._name, None, "error", error=NO_TOKEN)]

    def _candidates(self) -> list[_Candidate]:
        rate, most, candidates = self._params.beam_search_diversity_rate, self._width + len(self._ends), []
        for row, beam in enumerate(self._beams):
            if beam is not None and (detail := self._steps[row].detail):
                for rank, offer in enumerate((detail.offers or [])[:most]):
                    score = beam.score + offer[1]
                    candidates.append(_Candidate(score - rate * rank, score, row, offer))
        return sorted(candidates, key=lambda candidate: -candidate.merit)

    def _extended(self, candidate: _Candidate) -> _Path:
        beam, step, (token, _, logprob, rank) = (
            self._beams[candidate.beam],
            self._steps[candidate.beam],
            candidate.offer,
        )
        assert beam is not None and step.detail is not None
        logprobs = [(token, logprob, rank), *(step.logprobs or ())[1:]]
        detail = None if step.detail.logits is None else Detail(logits=step.detail.logits)
        event = Event(self._name, token, None, step.num_cached_tokens, logprobs, detail=detail)
        event.weight_version = step.weight_version
        return _Path(candidate.score, (event, beam.link))

    def _is_settled(self, best_score: float) -> bool:
        params = self._params
        if len(self._finished) < self._width:
            return False
        hoped_length = self._longest if params.early_stopping == "never" and params.length_penalty > 0 else self._length
        return params.early_stopping is True or self._normalised(best_score, hoped_length) <= self._finished[-1][0]

    def _normalised(self, score: float, length: int) -> float:
        return score / math.pow(length, self._params.length_penalty)
