"""Why a plan leaves requests out. The policy notes it as it decides, and no decision reads it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

type Reason = Literal[
    "rows",
    "pages",
    "reserved_pages",
    "pages_short",
    "token_budget",
    "adapter_slot",
    "encoder_budget",
    "encoder_pages",
    "shared_prefix",
    "transfer",
    "behind",
    "lookahead",
]


class Wait(NamedTuple):
    request_id: str
    reason: Reason
    other: str | None = None  # the request that it waits for, or behind


@dataclass(slots=True)
class Reasons:
    waits: list[Wait] = field(default_factory=list)  # of the jobs that were looked at, and of rows that get no token
    rest: Reason = "token_budget"  # for the jobs that were not looked at
    blocker: str | None = None  # whom those are behind
    preempted: list[str] = field(default_factory=list)
