"""Follows each guided row through its grammar, and makes the masks of the tokens that may come next."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt32
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from jaxserve.request import Request
from jaxserve.scheduler.plan import Plan
from jaxserve.text.grammar import one_line

type Masks = UInt32[np.ndarray, "size words"]  # bit t % 32 of word t // 32 allows token t

MASK_THREADS = 4
_FEW_MASKS = 16  # fewer are made sooner than threads wake


@dataclass(frozen=True, slots=True, kw_only=True)
class GuidedRequest(Request):
    matcher: LLMatcher  # before the first token; only ever copied, and its copies share one lock
    mask_words: int  # which may cover more tokens than the model has


class _Guide(NamedTuple):
    request: GuidedRequest
    matcher: LLMatcher
    since: int  # the plan that admitted its row


class Guides:
    def __init__(self, vocab_size: int, eos_token_ids: tuple[int, ...]) -> None:
        self.rows: dict[int, _Guide] = {}  # until they are reused
        self._words, self._eos_token_ids = -(-vocab_size // 32), eos_token_ids

    def admit(self, plan: Plan) -> None:
        for row, request, tokens, *_ in plan.admitted:
            if isinstance(request, GuidedRequest):
                self.rows[row] = _Guide(request, request.matcher.deep_copy(), plan.number)
                if len(output := tokens[len(request.prompt_token_ids) :]):
                    self.rows[row].matcher.consume_tokens(output.tolist())
            else:
                self.rows.pop(row, None)

    def any_of(self, rows: Int[np.ndarray, " rows"]) -> bool:
        return bool(self.rows) and not self.rows.keys().isdisjoint(rows.tolist())

    def advance(self, plan: Plan, rows: Iterable[int], tokens: Iterable[int]) -> None:
        """By the tokens that a plan gave. A beam's come with `fork`."""
        for row, token in zip(rows, tokens, strict=True):
            guide = self.rows.get(row)
            if guide and guide.since <= plan.number and token >= 0 and not guide.request.params.use_beam_search:
                guide.matcher.consume_token(token)

    def fork(self, rows: Sequence[int], parents: Sequence[int], tokens: Sequence[int]) -> None:
        """Makes beam i the beam `parents[i]`, followed by `tokens[i]`."""
        if rows[0] in self.rows:
            matchers = [self.rows[rows[parent]].matcher.deep_copy() for parent in parents]
            for row, matcher, token in zip(rows, matchers, tokens, strict=True):
                matcher.consume_token(token)
                self.rows[row] = self.rows[row]._replace(matcher=matcher)

    def masks(self, size: int, rows: Sequence[int], parents: Sequence[int], drafts: Sequence[int]) -> Masks:
        """For each sample: its row, and the earlier sample and the draft that it follows, unless it is its own parent.

        A sample after a draft that the grammar forbids is never reached. A matcher that has failed allows nothing.
        """
        matchers: dict[int, LLMatcher] = {}
        for place, (row, parent, draft) in enumerate(zip(rows, parents, drafts, strict=True)):
            if parent == place and row in self.rows:
                matchers[place] = self.rows[row].matcher
            elif parent in matchers and draft >= 0 and matchers[parent].validate_tokens([draft]):
                matchers[place] = matchers[parent].deep_copy()
                matchers[place].consume_token(draft)
        masks = np.full((size, next(iter(self.rows.values())).request.mask_words), 2**32 - 1, np.uint32)
        self._fill(masks, matchers, rows)
        for place, matcher in matchers.items():
            if matcher.is_error():
                masks[place] = 0
            elif stops := self.rows[rows[place]].request.params.stop_token_ids:
                _set_bits(masks[place], [*stops, *self._eos_token_ids], matcher.is_accepting())
        return masks[:, : self._words]

    def failure(self, request_id: str) -> str | None:
        """Why a request's grammar has allowed no token, if it is to blame."""
        for request, matcher, _ in self.rows.values():
            if request.request_id == request_id and matcher.is_error():
                return f"the grammar failed: {one_line(matcher.get_error())}"
        return None

    def _fill(self, masks: Masks, matchers: dict[int, LLMatcher], rows: Sequence[int]) -> None:
        by_lock = defaultdict[int, list[tuple[LLMatcher, int]]](list)
        for place, matcher in matchers.items():
            by_lock[id(self.rows[rows[place]].request.matcher)].append((matcher, place))
        # Threads that wait for one lock are slower than a loop. The pool gives each a stretch of this list.
        work = [item for group in by_lock.values() for item in group]
        if len(work) >= _FEW_MASKS and 2 * max(map(len, by_lock.values())) <= len(work):
            fill_next_token_bitmask_par(self._threads, work, masks.view(np.int32))
        else:
            for matcher, place in work:
                fill_next_token_bitmask(matcher, masks.view(np.int32), place)

    @functools.cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(min(os.cpu_count() or 1, MASK_THREADS))


def _set_bits(mask: UInt32[np.ndarray, " words"], tokens: Sequence[int], value: bool) -> None:
    words, bits = np.divmod(np.array(tokens, np.uint32), 32)
    if value:
        np.bitwise_or.at(mask, words, 1 << bits)
    else:
        np.bitwise_and.at(mask, words, ~(1 << bits))
