"""Deterministic mode's sampling: slices of one size, in which each row gets the programs that it would get alone."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, Int32

from jaxserve.runner.choosing import Chooser, Rows
from jaxserve.runner.forward import Forward, Samples
from jaxserve.runner.guides import Masks
from jaxserve.runner.head import Head
from jaxserve.runner.launched import Launched
from jaxserve.runner.programs import Call
from jaxserve.runner.sampler import Guesses, Needs, Sampler, Scores, listed_scores
from jaxserve.runner.settings import METHODS
from jaxserve.scheduler.plan import Sampled

GPU_SLICE, CPU_SLICE = 64, 8


class Picked(NamedTuple):
    """Some rows of a slice that the device has been given."""

    places: Int[np.ndarray, " size"]  # the slice's, among the step's samples
    own: Bool[np.ndarray, " size"]
    tokens: Int32[Array, " size"]
    scores: Scores | None
    wanted: list[int]  # logprobs

    def fetch(self, tokens: Int32[np.ndarray, " samples"], extras: dict[int, Sampled]) -> None:
        tokens[self.places[self.own]] = np.asarray(self.tokens)[self.own]
        for at, scored in listed_scores(self.scores, self.wanted).items() if self.scores else ():
            extras[self.places.item(at)] = Sampled(scored)


class SlicedSampler(Sampler):
    """Its logits and logprobs are those of a `Head`."""

    def run(
        self, head: Head, size: int, hidden: Array, places: Rows, rows: Rows, positions: Rows, masks: Masks | None
    ) -> Iterator[Picked]:
        """A slice of up to `size` of the step's samples, at these `places`."""
        real, places = np.arange(size) < len(places), np.resize(places, size).astype(np.int32)
        rows, positions, logits = rows[places], positions[places], head.logits(hidden, places)
        allowed = logits if masks is None else self.mask(logits, masks[places])
        methods = self._host_columns.method[rows]
        for method in np.unique(methods):
            own = real & (methods == method)
            needs = self.needs(rows[own], positions[own])
            samples = Samples(*np.array([np.where(own, rows, len(self.last)), positions], np.int32))
            tokens = self.pick(needs, allowed, samples, None)
            tokens.copy_to_host_async()
            wanted = np.where(own, self.logprobs_wanted(rows), -1).tolist()
            yield Picked(places, own, tokens, head.score(logits, tokens) if needs.score else None, wanted)

    def rehearse(self, sizes: Iterable[int], hidden: Array, samples: Samples, guesses: Guesses | None) -> None:
        for size in sizes:
            logits = self.mask(jax.device_put(np.zeros((size, self._vocab_size), np.float32)), self._no_masks(size))
            for method in METHODS:
                jax.block_until_ready(self.pick(Needs(True, method, True), logits, self._nobody(size), None))

    def calls(self, sizes: Iterable[int], hidden: Array, guesses: Guesses | None) -> Iterator[Call]:
        for size in sizes:
            yield from self._pick_calls(size, self._nobody(size), None)

    def _nobody(self, size: int) -> Samples:
        return Samples(*np.full((2, size), len(self.last), np.int32))


class SlicedChooser(Chooser):
    """For steps with no drafts."""

    _sampler: SlicedSampler

    def __init__(self, head: Head, *parts: Any) -> None:
        super().__init__(*parts)
        self._head, (self._size,) = head, self._buckets.sizes

    def run(
        self,
        launched: Launched,
        forward: Forward,
        samples: Samples,
        rows: Rows,
        positions: Rows,
        plain: Bool[np.ndarray, " samples"],
    ) -> None:
        masks = self._masks(launched, len(rows), rows) if self._guides.any_of(rows) else None
        chosen: list[Any] = []
        if not plain.all():
            step = self._pipeline_step(launched, rows, positions, masks)
            chosen += self._pipeline.run(step, (~plain).nonzero()[0], forward, samples)
        places, size = plain.nonzero()[0], self._size
        for part in (places[start : start + size] for start in range(0, len(places), size)):
            chosen += self._sampler.run(self._head, size, forward.hidden, part, rows, positions, masks)
        launched.chosen = chosen
        launched.tokens.copy_to_host_async()
