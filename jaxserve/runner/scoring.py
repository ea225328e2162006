"""Scores prompts as their chunks are computed, a slice at a time, so that few logits exist at once."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Int32

from jaxserve.params import scores_prompt
from jaxserve.request import Detail
from jaxserve.runner.batch import Fields
from jaxserve.runner.head import Head
from jaxserve.runner.sampler import Scores, listed_scores
from jaxserve.scheduler.plan import Admission


class _Run(NamedTuple):
    """Positions of one prompt that lie side by side in a slice."""

    admission: Admission
    start: int  # in the prompt
    span: slice  # in the slice
    logits: bytes | None = None


class ScoredSlice(NamedTuple):
    runs: list[_Run]
    scores: Scores

    def fetch(self) -> Iterator[tuple[int, Detail]]:
        scores = jax.device_get(self.scores)
        for admission, start, span, logits in self.runs:
            detail, top = Detail(logits, start, span.stop - span.start), admission.request.params.prompt_logprobs
            if top is not None:
                count = min(detail.prompt_count, len(admission.tokens) - 1 - start)  # nothing follows the last
                part = Scores(*(column[span] for column in scores))
                detail.prompt_logprobs = list(listed_scores(part, [top] * count).values())
            yield admission.row, detail


class PromptScorer:
    def __init__(self, head: Head, *, max_rows: int, size: int) -> None:
        self._prompts: dict[int, Admission] = {}  # by row, until they are scored or the row is reused
        self._head, self._max_rows, self._size = head, max_rows, size

    def admit(self, admissions: Iterable[Admission]) -> None:
        """A request that has output was scored before it was preempted."""
        for admission in admissions:
            request = admission.request
            fresh = admission.choice == 0 and len(admission.tokens) == len(request.prompt_token_ids)
            if fresh and scores_prompt(request.params):
                self._prompts[admission.row] = admission
            else:
                self._prompts.pop(admission.row, None)

    def has_any(self, rows: Int[np.ndarray, " rows"]) -> bool:
        return bool(self._prompts) and not self._prompts.keys().isdisjoint(rows.tolist())

    def run(self, fields: Fields, num_seqs: int, hidden: Float[Array, "states hidden"]) -> list[ScoredSlice]:
        slices, used = [], 0
        runs: list[_Run] = []
        packed = self._idle()
        for seq in np.isin(fields.rows[:num_seqs], list(self._prompts)).nonzero()[0].tolist():
            admission, stop = self._prompts[fields.rows[seq]], int(fields.kv_lengths[seq])
            first, end = fields.query_starts[seq : seq + 2].tolist()
            start, offset = stop - (end - first), self._max_rows + end - stop
            stop = min(stop, len(admission.tokens))  # drafts may follow
            while start < stop:
                count = min(stop - start, self._size - used)
                targets = admission.tokens[start + 1 : start + 1 + count]
                packed[0, used : used + count] = offset + np.arange(start, start + count)
                packed[1, used : used + len(targets)] = targets
                runs.append(_Run(admission, start, slice(used, used + count)))
                start, used = start + count, used + count
                if used == self._size:
                    slices.append(self._launch(runs, hidden, packed))
                    runs, packed, used = [], self._idle(), 0
            if stop == len(admission.tokens):
                del self._prompts[admission.row]
        return [*slices, self._launch(runs, hidden, packed)] if runs else slices

    def rehearse(self, hidden: Array) -> None:
        jax.block_until_ready(self._launch([], hidden, self._idle()).scores)

    def _idle(self) -> Int32[np.ndarray, "2 size"]:
        """Where each position's state is in `hidden`, and the token after it."""
        return np.zeros((2, self._size), np.int32)

    def _launch(self, runs: list[_Run], hidden: Array, packed: np.ndarray) -> ScoredSlice:
        logits = self._head.logits(hidden, packed[0])
        scores = self._head.score(logits, packed[1])
        # Fetched at once, though it stalls the next step: left on the device, logits could fill it.
        runs = [
            run._replace(logits=np.asarray(logits)[run.span].tobytes())
            if run.admission.request.params.prompt_logits
            else run
            for run in runs
        ]
        return ScoredSlice(runs, scores)
