"""Readings of the cards, from NVIDIA's management library. It needs no CUDA context."""

import contextlib
import functools
import os
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Card:
    uuid: str
    readings: dict[str, float]  # by Triton's names; a card may lack some


def read_cards() -> list[Card]:
    """Those that CUDA_VISIBLE_DEVICES leaves; none without a driver."""
    cards = []
    for uuid, handle in _handles():
        readings: dict[str, float] = {}
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            readings |= {"memory_total_bytes": memory.total, "memory_used_bytes": memory.used}
        with contextlib.suppress(pynvml.NVMLError):
            readings["utilization"] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        with contextlib.suppress(pynvml.NVMLError):
            readings["power_usage"] = pynvml.nvmlDeviceGetPowerUsage(handle) / 1000
            readings["power_limit"] = pynvml.nvmlDeviceGetPowerManagementLimit(handle) / 1000
        cards.append(Card(uuid, readings))
    return cards


@functools.cache
def _handles() -> list[tuple[str, Any]]:
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        cards = [(pynvml.nvmlDeviceGetUUID(handle), handle) for handle in handles]
    except pynvml.NVMLError:
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    names = tuple(visible.replace(",", " ").split())
    return [card for index, card in enumerate(cards) if str(index) in names or card[0].startswith(names)]
