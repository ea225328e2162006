"""Pinned host memory. Streamed layers, adapters and the host's pages all take it from one pool of XLA's."""

import math
import os
from collections.abc import Mapping

from jaxserve.errors import InvalidInputError
from jaxserve.runner import memory

_XLA_LIMIT, _XLA_DEFAULT_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
_WITH_FRAGMENTS = 1.1


def check(needs: Mapping[str, int]) -> None:
    """`needs` has the bytes by the option that asks for them. Running out would fail a late load, or a running step."""
    total = sum(needs.values())
    asked = " and ".join(f"{name} needs {size / memory.GIB:.1f} GiB" for name, size in needs.items() if size)
    if total >= (installed := memory.host_bytes()):
        raise InvalidInputError(f"{asked} of host memory, but the host has only {installed / memory.GIB:.1f} GiB")
    if (
        total
        and memory.on_gpu()
        and total >= (limit := int(os.environ.get(_XLA_LIMIT) or _XLA_DEFAULT_GIB)) * memory.GIB
    ):
        raise InvalidInputError(
            f"{asked} of host memory, but XLA pins less than {limit} GiB: set "
            f"{_XLA_LIMIT}={math.ceil(_WITH_FRAGMENTS * total / memory.GIB)} before JAX starts"
        )
