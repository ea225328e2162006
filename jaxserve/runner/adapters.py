"""Keeps each slot on the device filled with the adapter that the scheduler gave it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import make_single_device_sharding
from jaxtyping import Array

from jaxserve.errors import CheckpointError
from jaxserve.kernels.low_rank import Run
from jaxserve.models import lora
from jaxserve.runner.batch import Fields
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.store import ProgramStore
from jaxserve.scheduler.plan import Plan


class Staged(NamedTuple):
    """An adapter in pinned host memory, from where it is copied while the host goes on."""

    layers: list[Any]

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)


class AdapterSlots:
    """A `Rider`. A slot may be refilled at once, since steps that read it were launched before."""

    source: Callable[[str], Staged]  # from an adapter's digest

    def __init__(self, model: Any, store: ProgramStore | None, *, max_loras: int, max_rank: int, max_rows: int) -> None:
        self._slots = lora.Slots(model.config, model.dtype, max_loras, max_rank)
        self._layers = [self._empty_layer() for _ in range(model.config.num_layers)]
        self._device = next(iter(self._layers[0]["out"][0].devices()))
        self._resident: list[str | None] = [None] * max_loras
        self._by_row = np.full(max_rows, -1, np.int32)
        self._fill = Program(_fill, store, donate=("pairs",), own_results=True, slots=self._slots)

    @property
    def nbytes(self) -> int:
        """Of one adapter, as it is staged and as it lies on a device on its way to a slot."""
        return self._slots.pack({}, 0).nbytes * len(self._layers)

    def stage(self, adapter: Any) -> Staged:
        """Any thread may call it."""
        layers = [self._pack(adapter.factors, layer) for layer in range(len(self._layers))]
        if not all(np.isfinite(layer).all() for layer in layers):  # it would spoil the other adapters' tokens too
            raise CheckpointError(f"The adapter's weights, times their scale, are too large for {layers[0].dtype}.")
        return self._pinned(layers)

    def prepare(self, plan: Plan) -> None:
        for admission in plan.admitted:
            slot, digest = admission.slot, admission.request.adapter
            self._by_row[admission.row] = slot
            if digest is not None and self._resident[slot] != digest:
                self._upload(self.source(digest), slot)
                self._resident[slot] = digest

    def inputs(self, fields: Fields) -> dict[str, Any]:
        slots: Any = np.full(len(fields.tokens), -1, np.int32)
        slots[: fields.query_starts[-1]] = np.repeat(self._by_row[fields.rows], np.diff(fields.query_starts))
        return {"adapters": lora.Adapters(tuple(self._layers), slots, Run(self._slots.rank))}

    def calls(self) -> Iterator[Call]:
        yield Call(self._fill, None, (self._layers[0], self._slots.pack({}, 0), np.int32(0)))

    def rehearse(self) -> None:
        if self._resident[0] is None:
            self._upload(self._pinned([self._pack({}, 0)]), 0)

    def _empty_layer(self) -> lora.Pairs:
        return self._slots.empty_layer()

    def _pack(self, factors: lora.Factors, layer: int) -> np.ndarray:
        return self._slots.pack(factors, layer)

    def _pinned(self, layers: list[np.ndarray]) -> Staged:
        pinned = make_single_device_sharding(self._device, memory_kind="pinned_host")
        return Staged(jax.block_until_ready(jax.device_put(layers, pinned)))

    def _on_device(self, staged: Staged) -> list[Array]:
        return jax.device_put(staged.layers, make_single_device_sharding(self._device, memory_kind="device"))

    def _upload(self, staged: Staged, slot: int) -> None:
        for index, packed in enumerate(self._on_device(staged)):
            self._layers[index] = self._fill(None, self._layers[index], packed, np.int32(slot))


def _fill(_: None, pairs: lora.Pairs, packed: Array, slot: Array, *, slots: lora.Slots) -> lora.Pairs:
    return slots.fill(pairs, packed, slot)
