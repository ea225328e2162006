"""Turns what a transition gave into its record. The writer and the player share it, so that theirs can be compared."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxserve.replay import schema
from jaxserve.replay.schema import packed
from jaxserve.scheduler import Plan, State
from jaxserve.scheduler.reasons import Reasons
from jaxserve.scheduler.state import VACANT

type Number = Callable[[str], int]  # from a request's id

MOST_HOLDERS = 5
_RESOURCES = {"reserved_pages": "pages", "pages_short": "pages"}  # of the reasons that are not named for theirs


def counts(state: State, **more: Any) -> schema.Outcome:
    return schema.Outcome(waiting=state.num_waiting, running=state.num_running, free_pages=state.num_free_pages, **more)


def outcome(
    given: schema.Input, before: State, after: State, result: tuple[Any, ...], number: Number
) -> schema.Outcome:
    """`result` is what the transition gave beside the state."""
    more: dict[str, Any] = {}
    match given:
        case schema.Schedule() | schema.Extend():
            more["plan"] = plan(result[0], after, number)
        case schema.Commit():
            ends = [event for event in result[0] if event.finish_reason]
            more["ended"] = tuple((number(each.request_id), each.index, each.finish_reason) for each in ends)
            more["gone"] = tuple(sorted({number(each.request_id) for each in ends if not each.more}))
        case schema.Abort() | schema.AbortChoice():
            more["gone"] = tuple(sorted(map(number, _gone(before, after))))
        case schema.Moves():
            more["stores"], more["loads"] = (tuple(each.block for each in moves) for moves in result)
            more["pages"] = tuple(packed(each.pages) for each in result[0])
        case schema.Arrive():
            more["pages"] = tuple(map(packed, result[0]))
        case schema.Pin():
            more["pages"] = (packed(result[1]),)
        case schema.Expect() if result[0] is not None:
            more["pages"] = (packed(list(after.inbound.values())[-1].pages),)
    if after.num_waiting > before.num_waiting and not isinstance(given, schema.Submit):
        more["requeued"] = tuple(sorted(number(name) for name in _running(before) if name in after.waiting))
    return counts(after, **more)


def plan(made: Plan, state: State, number: Number) -> schema.Plan:
    borrowed, size = state.columns.borrowed, state.limits.block_size
    drafts = made.lookahead
    return schema.Plan(
        number=made.number,
        names=packed(list(map(number, state.names[made.rows].tolist()))),
        rows=packed(made.rows),
        starts=packed(made.starts),
        counts=packed(made.counts),
        samples=packed(made.samples, "?"),
        admitted=tuple((row, number(state.names[row]), borrowed.item(row) * size) for row, *_ in made.admitted),
        new_pages=packed(made.new_pages),
        copies=made.copies,
        heirs=made.heirs,
        encodes=tuple(packed(each.pages) for each in made.encodes),
        lookahead=drafts and (packed(drafts.drafts, "<i8"), packed(drafts.reach, "<i8"), packed(drafts.slack, "<i8")),
    )


def why(reasons: Reasons, before: State, after: State, number: Number) -> schema.Why | None:
    if not (reasons.waits or after.num_waiting):
        return None
    short = {_RESOURCES.get(reason, reason) for reason in (reasons.rest, *(wait.reason for wait in reasons.waits))}
    state = before if reasons.preempted else after
    holdings = {resource: _holdings(state, resource) for resource in sorted(short)}
    return schema.Why(
        waits=tuple(
            (number(name), reason, None if other is None else number(other))
            for name, reason, other in dict.fromkeys(reasons.waits)
        ),
        rest=reasons.rest,
        blocker=None if reasons.blocker is None else number(reasons.blocker),
        free_pages=state.num_free_pages,
        holders={
            resource: tuple((number(name), count) for name, count in held.most_common(MOST_HOLDERS))
            for resource, held in holdings.items()
            if held
        },
    )


def _holdings(state: State, resource: str) -> Counter[str]:
    """How much of it each request has. A shared page counts for each."""
    columns, held = state.columns, Counter[str]()
    rows = np.flatnonzero(columns.since != VACANT)
    match resource:
        case "pages":
            for name, count in zip(state.names[rows], (columns.held - columns.dropped)[rows].tolist(), strict=True):
                held[name] += count
            held.update({name: len(pages) for name, pages in state.pins.items()})
            held.update({name: len(each.pages) for name, each in state.inbound.items()})
        case "rows":
            held.update(state.names[rows].tolist())
        case "adapter_slot":
            by_slot = dict(zip(columns.slot[rows].tolist(), state.names[rows].tolist(), strict=True))
            held.update(name for slot, name in by_slot.items() if slot)
        case "encoder_pages":
            held.update({name: sum(len(one.pages) for one in each.media) for name, each in state.media.held.items()})
    return held


def _running(state: State) -> set[str]:
    return set(state.names[state.columns.since != VACANT].tolist())


def _gone(before: State, after: State) -> list[str]:
    stopped = [name for name in _running(before) - _running(after) if name not in after.waiting]
    return stopped + before.waiting.gone_from(after.waiting)
