"""Triton's `context_phase_params`: which server kept which pages. It has no address, so a request names no peer."""

import hashlib
import os
from collections.abc import Sequence

import numpy as np

from jaxserve.errors import InvalidInputError
from jaxserve.request import Handover

INSTANCE_BYTES = 8
_VERSION, _RANDOM_BYTES, _CHECK_BYTES = b"\1", 16, 8


def issue(instance: str) -> Handover:
    return Handover(bytes.fromhex(instance) + os.urandom(_RANDOM_BYTES), keep=True)


def instance_of(ticket: bytes) -> bytes:
    return ticket[:INSTANCE_BYTES]


def write(handover: Handover, token_ids: Sequence[int]) -> bytes:
    check = hashlib.blake2b(handover.ticket + np.asarray(token_ids, "<i8").tobytes(), digest_size=_CHECK_BYTES)
    return _VERSION + handover.ticket + check.digest()


def read(params: bytes, token_ids: Sequence[int]) -> Handover:
    handover = Handover(params[len(_VERSION) :][: INSTANCE_BYTES + _RANDOM_BYTES], keep=False)
    if write(handover, token_ids) != params:
        raise InvalidInputError(
            "context_phase_params must be what a context_only request with the same input_ids returned, unchanged"
        )
    return handover
