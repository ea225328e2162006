"""The green lists of the watermark (Kirchenbauer et al., 2023), and the test that finds it in a text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve import checks

GAMMA = 0.5
KEY = 15485863


def is_green(key: Any, gamma: Any, previous: Any, token: Any) -> Any:
    """For NumPy's or JAX's arrays, which broadcast: `gamma` is float32, and the others are uint32."""
    return (_mix(_mix(_mix(key) + previous) ^ token) >> 8).astype(np.float32) < gamma * np.float32(2**24)


def _mix(x: Any) -> Any:
    """MurmurHash3's finaliser: a bijection in which each bit depends on every other."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@dataclass(frozen=True, slots=True, kw_only=True)
class WatermarkScore:
    num_tokens_scored: int
    num_green_tokens: int
    z_score: float
    p_value: float  # the chance of so high a score in a text with no watermark


def detect_watermark(token_ids: Sequence[int], *, gamma: float = GAMMA, key: int = KEY) -> WatermarkScore:
    """Scores each distinct pair of neighbouring tokens once, so that a text which repeats itself proves no more."""
    gamma, key = checks.number("gamma", gamma, 0.01, 0.99), checks.integer("key", key, 0, 2**32 - 1)
    ids = [checks.integer("each of token_ids", token, 0) for token in checks.items("token_ids", token_ids, 2**31)]
    if len(ids) < 2:
        checks.refuse("token_ids", "at least two tokens", ids)
    previous, tokens = np.unique(np.array([ids[:-1], ids[1:]], np.uint32), axis=1)
    count, green = len(tokens), int(is_green(np.array([key], np.uint32), np.float32(gamma), previous, tokens).sum())
    z = (green - gamma * count) / math.sqrt(count * gamma * (1 - gamma))
    return WatermarkScore(
        num_tokens_scored=count, num_green_tokens=green, z_score=z, p_value=math.erfc(z / math.sqrt(2)) / 2
    )
