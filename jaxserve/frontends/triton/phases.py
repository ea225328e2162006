"""Triton's `request_type` and `context_phase_params`, which run a prompt on one server and its output on another."""

from collections.abc import Sequence

import numpy as np

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.errors import UnsupportedError
from jaxserve.frontends.triton.calls import Call, Row
from jaxserve.request import Handover
from jaxserve.split import tickets

PARAMS = "context_phase_params"
_TYPES = ("context_and_generation", "context_only", "generation_only")
# The generation server samples every token for itself, the first one too.
_ONE_TOKEN = {"max_tokens": 1, "beam_width": 1, "num_return_sequences": 1}


def check(call: Call, info: EngineInfo) -> None:
    kind = checks.one_of("request_type", call.request_type, _TYPES)
    if kind != "context_and_generation":
        if not info.kv_instance:
            raise UnsupportedError(f"request_type {kind} needs a server that was started with --kv-role")
        ports = call.model.outputs if kind == "context_only" else call.model.inputs
        if call.model.role != "engine" or all(port.meaning != PARAMS for port in ports.values()):
            raise InvalidInputError(
                f"request_type {kind} needs a model with {PARAMS}, and '{call.model.name}' has none"
            )
    if (PARAMS in call.rows[0]) != (kind == "generation_only"):
        raise InvalidInputError(f"{PARAMS} must be given with request_type generation_only, and only then")


def limited(call: Call, row: Row) -> Row:
    return row | _ONE_TOKEN if call.request_type == "context_only" else row


def handover(call: Call, row: Row, token_ids: Sequence[int], info: EngineInfo) -> Handover | None:
    if call.request_type == "context_only":
        return tickets.issue(info.kv_instance)
    return tickets.read(row[PARAMS].astype(np.uint8).tobytes(), token_ids) if PARAMS in row else None
