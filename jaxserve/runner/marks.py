"""What each row says of each token of the vocabulary: its marks and its bias.

The host lists only the tokens that differ from the rest. Whole rows would take a megabyte of pinned memory for each
request of a step, and JAX never gives that back.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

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

_FEW = 1024  # tokens in the shorter list


class Listed(NamedTuple):
    ids: Int32[np.ndarray, " listed"]
    marks: Int32[np.ndarray, " listed"]
    biases: Float32[np.ndarray, " listed"]
    other_bias: float  # of the tokens that are not listed, which have no marks


class Tables:
    def __init__(
        self, store: ProgramStore | None, max_rows: int, vocab_size: int, eos_token_ids: tuple[int, ...]
    ) -> None:
        self.marks = jnp.zeros((max_rows, vocab_size), jnp.int32)
        self.biases = jnp.zeros((max_rows, vocab_size), jnp.float32)
        self._sizes = Buckets((_FEW, vocab_size) if vocab_size > _FEW else (vocab_size,))
        self._eos_token_ids = eos_token_ids
        self._mark = Program(_mark, store, donate=("marks", "biases"))

    def admit(self, admission: Admission) -> None:
        listed = _listed(admission, self._eos_token_ids)
        size, stop = self._sizes.fit(len(listed.ids)), 1 + len(listed.ids)
        packed = self._idle(size)
        packed[0, 0], packed[2, 0] = admission.row, np.float32(listed.other_bias).view(np.int32)
        packed[:, 1:stop] = listed.ids, listed.marks, listed.biases.view(np.int32)
        self._write(size, packed)

    def rehearse(self) -> None:
        for size in self._sizes.sizes:
            self._write(size, self._idle(size))

    def calls(self) -> Iterator[Call]:
        return (Call(self._mark, size, (self.marks, self.biases, self._idle(size))) for size in self._sizes.sizes)

    def _idle(self, size: int) -> Int32[np.ndarray, "3 1+size"]:
        """Ids, marks and the bits of biases. The first column has the row and its other bias."""
        packed = np.zeros((3, 1 + size), np.int32)
        packed[0, 0], packed[0, 1:] = self.marks.shape
        return packed

    def _write(self, size: int, packed: Int32[np.ndarray, "3 1+size"]) -> None:
        self.marks, self.biases = self._mark(size, self.marks, self.biases, packed)


def _mark(size: int, marks: Array, biases: Array, packed: Int32[Array, "3 1+size"]) -> tuple[Array, Array]:
    row, ids, values = packed[0, 0], packed[0, 1:], lax.bitcast_convert_type(packed[2], jnp.float32)
    its_marks = jnp.zeros_like(marks[0]).at[ids].set(packed[1, 1:], mode="drop")
    its_biases = jnp.full_like(biases[0], values[0]).at[ids].set(values[1:], mode="drop")
    return marks.at[row].set(its_marks, mode="drop"), biases.at[row].set(its_biases, mode="drop")


def _listed(admission: Admission, eos_token_ids: tuple[int, ...]) -> Listed:
    params, prompt_length = admission.request.params, len(admission.request.prompt_token_ids)
    outputs, allowed, biased = admission.tokens[prompt_length:], params.allowed_token_ids or (), params.logit_bias or {}
    banned = [word[0] for word in params.bad_words_ids or () if len(word) == 1]
    flagged: dict[int, Any] = {
        IN_PROMPT: admission.tokens[:prompt_length] if params.repetition_penalty != 1 else (),
        ENDS_REQUEST: list(end_ids(params, eos_token_ids)),
        BREAKS_REPEATS: params.dry_sequence_breaker_ids or (),
        NEVER_FIRST: admission.request.banned_first,
    }
    lists = outputs, allowed, list(biased), banned, *flagged.values()
    ids = np.unique(np.concatenate([np.asarray(each, np.int32) for each in lists]))
    marks = np.bincount(ids.searchsorted(outputs), minlength=len(ids)).astype(np.int32) * ONE_OUTPUT
    for flag, each in flagged.items():
        marks[ids.searchsorted(each)] |= flag
    other_bias = -np.inf if allowed else 0.0
    biases = np.full(len(ids), other_bias, np.float32)
    biases[ids.searchsorted(allowed)] = 0
    biases[ids.searchsorted(banned)] = -np.inf
    biases[ids.searchsorted(list(biased))] += list(biased.values())
    return Listed(ids, marks, biases, other_bias)
