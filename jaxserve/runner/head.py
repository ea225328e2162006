"""The output head and the logprobs, for a slice of a step's states.

Prompts, the pipeline and deterministic sampling call the same two programs, so slices of one size get the same bits.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxserve.runner.forward import Weights
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.sampler import Logits, Scores, score
from jaxserve.runner.store import ProgramStore


class Head:
    def __init__(self, weights: Weights, store: ProgramStore | None, sizes: set[int]) -> None:
        self._arrays, self._vocab_size, self._sizes = weights.arrays, weights.outline.config.vocab_size, sizes
        self._logits, self._score = Program(_logits_at, store, merge=weights.merge), Program(_score_slice, store)

    def logits(self, hidden: Float[Array, "states hidden"], places: Int32[np.ndarray, " size"]) -> Logits:
        return self._logits(len(places), self._arrays, hidden, places)

    def score(self, logits: Logits, tokens: Int32[Any, " size"]) -> Scores:
        """They are on their way to the host."""
        scores = self._score(len(logits), logits, tokens)
        for array in scores:
            array.copy_to_host_async()
        return scores

    def calls(self, hidden: Array) -> Iterator[Call]:
        for size in self._sizes:
            each = np.zeros(size, np.int32)
            yield Call(self._logits, size, (self._arrays, hidden, each))
            yield Call(self._score, size, (jax.ShapeDtypeStruct((size, self._vocab_size), jnp.float32), each))


def _logits_at(size: int, arrays: list[Array], hidden: Array, places: Array, *, merge: Any) -> Logits:
    return merge(arrays).logits(hidden[places])


def _score_slice(size: int, logits: Logits, tokens: Array) -> Scores:
    return score(logits, tokens)
