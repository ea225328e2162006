"""What each row says of each token of the vocabulary: its marks and its bias.

Where few tokens differ from the rest, the host sends a list of those. A whole row takes a megabyte of pinned memory,
for each request of a step, and JAX never gives that back.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32

from jaxserve.request import end_ids
from jaxserve.runner.batch import Buckets
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.store import ProgramStore
from jaxserve.scheduler.plan import Admission

# IN_PROMPT is set only for a repetition penalty. From ONE_OUTPUT up, the bits count the token's outputs.
IN_PROMPT, ENDS_REQUEST, BREAKS_REPEATS, NEVER_FIRST, ONE_OUTPUT = 1, 2, 4, 8, 16

_LISTS = (256, 8192)  # their lengths

# Marks, the bits of biases and, unless it is a whole row, ids. The first column has the row and the other tokens' bias.
type Packed = Int32[Any, "parts 1+size"]


class Tables:
    def __init__(
        self, store: ProgramStore | None, max_rows: int, vocab_size: int, eos_token_ids: tuple[int, ...]
    ) -> None:
        self.marks = jnp.zeros((max_rows, vocab_size), jnp.int32)
        self.biases = jnp.zeros((max_rows, vocab_size), jnp.float32)
        self._max_rows, self._vocab_size, self._eos_token_ids = max_rows, vocab_size, eos_token_ids
        self._sizes = Buckets((*(size for size in _LISTS if 3 * size < vocab_size), vocab_size))
        self._mark = Program(_mark, store, donate=("marks", "biases"))

    def admit(self, admission: Admission) -> None:
        other_bias = np.float32(-np.inf if admission.request.params.allowed_token_ids else 0)
        marks, biases = self._row(admission, other_bias)
        (ids,) = ((marks != 0) | (biases != other_bias)).nonzero()
        packed = self._idle(size := self._sizes.fit(len(ids)))
        packed[:2, 0] = admission.row, other_bias.view(np.int32)
        if size == self._vocab_size:
            packed[0, 1:], packed[1, 1:] = marks, biases.view(np.int32)
        else:
            packed[:, 1 : 1 + len(ids)] = marks[ids], biases[ids].view(np.int32), ids
        self._write(size, packed)

    def rehearse(self) -> None:
        for size in self._sizes.sizes:
            self._write(size, self._idle(size))

    def calls(self) -> Iterator[Call]:
        return (Call(self._mark, size, (self.marks, self.biases, self._idle(size))) for size in self._sizes.sizes)

    def _row(
        self, admission: Admission, other_bias: np.float32
    ) -> tuple[Int32[np.ndarray, " vocab"], Float32[np.ndarray, " vocab"]]:
        params, prompt_length = admission.request.params, len(admission.request.prompt_token_ids)
        marks = np.zeros(self._vocab_size, np.int32)
        np.add.at(marks, admission.tokens[prompt_length:], np.int32(ONE_OUTPUT))
        if params.repetition_penalty != 1:
            marks[admission.tokens[:prompt_length]] |= IN_PROMPT
        marks[list(end_ids(params, self._eos_token_ids))] |= ENDS_REQUEST
        marks[list(params.dry_sequence_breaker_ids or ())] |= BREAKS_REPEATS
        marks[list(admission.request.banned_first)] |= NEVER_FIRST
        biases = np.full(self._vocab_size, other_bias)
        biases[list(params.allowed_token_ids or ())] = 0
        biases[[word[0] for word in params.bad_words_ids or () if len(word) == 1]] = -np.inf
        if params.logit_bias:
            biases[list(params.logit_bias)] += list(params.logit_bias.values())
        return marks, biases

    def _idle(self, size: int) -> Packed:
        packed = np.zeros((2 if size == self._vocab_size else 3, 1 + size), np.int32)
        packed[0, 0], packed[2:] = self._max_rows, self._vocab_size
        return packed

    def _write(self, size: int, packed: Packed) -> None:
        self.marks, self.biases = self._mark(size, self.marks, self.biases, packed)


def _mark(size: int, marks: Array, biases: Array, packed: Packed) -> tuple[Array, Array]:
    row, its_marks, values = packed[0, 0], packed[0, 1:], lax.bitcast_convert_type(packed[1], jnp.float32)
    its_biases = values[1:]
    if size < marks.shape[1]:
        ids = packed[2, 1:]
        its_marks = jnp.zeros_like(marks[0]).at[ids].set(its_marks, mode="drop")
        its_biases = jnp.full_like(biases[0], values[0]).at[ids].set(its_biases, mode="drop")
    return marks.at[row].set(its_marks, mode="drop"), biases.at[row].set(its_biases, mode="drop")
