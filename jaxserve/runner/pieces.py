"""Deterministic mode's pass of the model: a token's arithmetic is the same whatever shares its step.

XLA and cuBLAS choose the order of a sum by the shapes, so they see only one: a step runs as pieces of one size, all
through the same program. Only the fused layers, which keep their order for any number of tokens, take several sizes.
A token attends to none after it, so the pieces can run in turn.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int32

from jaxserve.models import fused
from jaxserve.models.layers import Linear
from jaxserve.runner import batch
from jaxserve.runner.batch import Buckets, Fields, Layout
from jaxserve.runner.forward import Forward, Samples, Weights, model_batch
from jaxserve.runner.memory import on_gpu
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.store import ProgramStore

_CPU_PIECE, _GPU_PIECE, _LONGEST_FUSED = 16, 128, 2048


class Piecewise(Forward):
    def __init__(self, weights: Weights, cache: Any, store: ProgramStore | None, hidden: Array, **sizes: Any) -> None:
        super().__init__(weights, cache, store, hidden, **sizes)
        is_fused = fused.serves(weights.outline, cache.implementation, _LONGEST_FUSED, deterministic=True)
        whole = _CPU_PIECE if not on_gpu() else _LONGEST_FUSED if is_fused else _GPU_PIECE
        self._sizes = batch.token_buckets(whole, gpu=True) if is_fused else Buckets((whole,))
        fixed: dict[str, Any] = {"merge": weights.merge, "normed_as": whole if is_fused else None}
        self._piece = Program(_piece, store, donate=("cache", "hidden"), **fixed)

    def describe(self) -> str:
        layers = super().describe() if len(self._sizes.sizes) == 1 else "fused layers"
        return f"{layers}; deterministic, {self._sizes.sizes[-1]} tokens at a time"

    def run(self, layout: Layout, packed: Int32[np.ndarray, " packed"], last: Int32[Array, " max_rows"]) -> Samples:
        step, whole = layout.unpack(packed), self._sizes.sizes[-1]
        count = int(step.query_starts[-1]) or min(layout.tokens, whole)  # an idle step rehearses its size
        for start in range(0, count, whole):
            piece = self._layout(count - start, layout)
            arguments = self._arguments(piece, last, _cut(step, start, piece))
            self.cache, self.hidden, samples = self._piece(piece, np.int32(start), *arguments)
        return samples

    def _step_calls(self, layouts: list[Layout], last: Int32[Array, " max_rows"]) -> Iterator[Call]:
        for piece in dict.fromkeys(self._layout(layout.tokens, layout) for layout in layouts):
            yield Call(self._piece, piece, (np.int32(0), *self._arguments(piece, last, piece.idle())))

    def _layout(self, tokens: int, step: Layout) -> Layout:
        return replace(step, tokens=self._sizes.fit(min(tokens, self._sizes.sizes[-1])))


def _cut(step: Fields, start: int, layout: Layout) -> Int32[np.ndarray, " packed"]:
    """The tokens from `start` on, as a step of their own. Its samples are still the whole step's."""
    packed, bounds = layout.idle(), np.clip(step.query_starts, start, start + layout.tokens)
    piece, seqs = layout.unpack(packed), np.diff(bounds).nonzero()[0]
    tokens, ends = step.tokens[start : bounds[-1]], bounds[seqs + 1]
    piece.tokens[: len(tokens)] = tokens
    piece.rows[: len(seqs)] = step.rows[seqs]
    piece.kv_lengths[: len(seqs)] = step.kv_lengths[seqs] - (step.query_starts[seqs + 1] - ends)
    piece.query_starts[1:] = len(tokens)
    piece.query_starts[1 : len(seqs) + 1] = ends - start
    piece.sample_indices[:], piece.sample_rows[:] = step.sample_indices, step.sample_rows
    piece.sample_positions[:] = step.sample_positions
    return packed


def _piece(
    layout: Layout,
    start: Array,
    arrays: list[Array],
    cache: Any,
    hidden: Array,
    table: Array,
    last: Array,
    packed: Array,
    riding: dict[str, Any],
    *,
    merge: Any,
    normed_as: int | None,
) -> tuple[Any, Array, Samples]:
    fields, model = layout.unpack(packed), merge(arrays)
    for _, part in nnx.iter_graph(model):
        if isinstance(part, Linear):
            part.fixed_order = True
    its_batch = replace(model_batch(fields, table, last, cache.page_size), deterministic=True, **riding)
    if normed_as is None:
        states, cache = model(its_batch, cache)
    else:  # the last norm is the one sum that the fused layers leave to XLA
        _, (states,), cache = model.tapped(its_batch, cache, (len(model.layers),))
        states = lax.optimization_barrier(jnp.pad(states, ((0, normed_as - layout.tokens), (0, 0))))
        states = lax.optimization_barrier(model.norm(states))[: layout.tokens]
    hidden = hidden.at[layout.max_rows + start + jnp.arange(layout.tokens)].set(states, mode="drop")
    hidden = hidden.at[: layout.max_rows].set(hidden[layout.max_rows + fields.sample_indices])
    return cache, hidden, Samples(fields.sample_rows, fields.sample_positions)
