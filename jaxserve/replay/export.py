"""Turns a history into a recording, which has stand-ins for all that is private.

It applies the transitions again, for the states between them: those give the pages' keys, the ends of requests and the
policy's reasons. The plans are the ones that the engine ran.
"""

import time
from typing import Any

import numpy as np

from jaxserve import __version__
from jaxserve.replay import outcomes, schema, snapshots
from jaxserve.replay.history import Capture, Entry, hold, restored
from jaxserve.replay.masking import Mask
from jaxserve.replay.schema import packed
from jaxserve.replay.standins import END, FAILED
from jaxserve.scheduler import Plan, State, groups, lookahead, policy, reset, retention, step, transfers
from jaxserve.scheduler.plan import Verified
from jaxserve.scheduler.reasons import Reasons
from jaxserve.scheduler.state import TOKEN, Draft


def recording(capture: Capture, cause: str, *, tokens: bool = False) -> schema.Recording:
    state = restored(capture.state)
    mask = Mask(state.limits, tokens=tokens)
    commits = [entry.arguments[0] for entry in capture.entries if entry.transition is step.commit_scored]
    in_flight = [plan for plan in commits if plan.number <= state.num_plans]
    snapshot, limits = snapshots.record(state, in_flight, capture.held, mask), snapshots.limits_record(state.limits)
    steps: list[schema.Step] = []
    last_plan = None
    for entry in capture.entries:
        if cause == "signal":
            time.sleep(0)  # lets the step thread have the interpreter
        arguments = entry.arguments
        if entry.transition is step.submit_any:
            arguments = ([asked.request() for asked in arguments[0]],)
        elif entry.transition is step.commit_scored:
            arguments = *arguments[:2], {}, (), arguments[4]
        elif entry.transition is lookahead.extend:
            arguments = last_plan, *arguments
        state, record = _again(state, entry, arguments, mask)
        steps.append(record)
        last_plan = entry.plan or last_plan
    return schema.Recording(
        release=__version__,
        cause=cause,
        epoch=time.time() - time.monotonic(),
        limits=limits,
        names=mask.all_names(),
        snapshot=snapshot,
        steps=tuple(steps),
    )


def _again(before: State, entry: Entry, arguments: tuple[Any, ...], mask: Mask) -> tuple[State, schema.Step]:
    given, reasons, error = _input(before, entry, arguments, mask), Reasons(), entry.error
    if error is None:
        try:
            scheduled = entry.transition is policy.schedule
            result = policy.decide(before, reasons) if scheduled else entry.transition(before, *arguments)
        except Exception as raised:  # so the scheduler is not pure, which is what the file should show
            error = type(raised).__name__
    if error is not None:
        return before, schema.Step(at=entry.at, input=given, outcome=outcomes.counts(before, error=error))
    after, *others = result if isinstance(result, tuple) else (result,)
    outcome = outcomes.outcome(given, before, after, (entry.plan,) if entry.plan else tuple(others), mask.name)
    if isinstance(given, schema.Commit):
        mask.note_events(others[0])
    elif isinstance(given, schema.ForkBeams):
        mask.note_rows(Draft(after), after.groups[arguments[0]])
    why = outcomes.why(reasons, before, after, mask.name) if scheduled else None
    return after, schema.Step(at=entry.at, input=given, outcome=outcome, why=why)


def _input(state: State, entry: Entry, arguments: tuple[Any, ...], mask: Mask) -> schema.Input:
    match entry.transition, arguments:
        case policy.schedule, ():
            return schema.Schedule()
        case step.commit_scored, (plan, tokens, _, _, verified):
            return _commit(state, plan, tokens, verified, mask)
        case step.submit_any, (requests,):
            return schema.Submit(requests=tuple(map(mask.request, requests)))
        case step.abort, (names,):
            return schema.Abort(names=tuple(map(mask.name, names)))
        case groups.abort_choice, (name, choice):
            return schema.AbortChoice(name=mask.name(name), choice=choice)
        case groups.fork_beams, (name, parents, tokens):
            draft, rows = Draft(state), state.groups.get(name, ())
            pairs = zip(parents, tokens, strict=True) if rows and entry.error is None else ()
            standins = [mask.token(draft, rows[parent], packed([token])) for parent, token in pairs]
            return schema.ForkBeams(name=mask.name(name), parents=packed(parents), tokens=packed(standins))
        case lookahead.extend, (_, (drafts, depths, waits)):
            return schema.Extend(drafts=packed(drafts, "<i8"), depths=packed(depths, "<i8"), waits=packed(waits, "?"))
        case retention.advance, (now,):
            return schema.Tick(now=float(now))
        case transfers.moves, (room,):
            return schema.Moves(room=int(room))
        case transfers.arrive, (keys,):
            return schema.Arrive(pages=mask.pages.of(keys))
        case transfers.expect, (name, keys):
            return schema.Expect(name=mask.name(name), pages=mask.pages.of(keys))
        case transfers.pin, (name, keys):
            return schema.Pin(name=mask.name(name), pages=mask.pages.of(keys))
        case transfers.release, (names,):
            return schema.Release(names=tuple(map(mask.name, names)))
        case reset.drop_cache, ():
            return schema.DropCache()
        case transition, (held,) if transition is hold:
            return schema.Hold(held=mask.held(held))
    raise TypeError(f"a recording has no record for the transition {entry.transition.__name__}")


def _commit(state: State, plan: Plan, tokens: np.ndarray, verified: Verified | None, mask: Mask) -> schema.Commit:
    rows = plan.rows[plan.samples]
    runs = verified.accepted + 1 if verified else np.ones(len(rows), np.int64)
    standins = np.where(tokens < 0, FAILED, 0).ravel()
    if tokens.shape == (runs.sum(),):  # or the commit has raised
        draft, rows, firsts = Draft(state), np.repeat(rows, runs), np.repeat(np.cumsum(runs) - runs, runs)
        columns, size = draft.columns, state.limits.block_size
        lengths = columns.known[rows] + np.arange(len(rows)) - firsts + 1  # of its row's text, with each token
        notable = (
            (lengths % size == 0) | (columns.own_ends[rows] > 0) | np.isin(tokens, list(state.limits.eos_token_ids))
        )
        kept = (columns.since[rows] <= plan.number) & (columns.beam[rows] == 0) & (tokens >= 0)
        for place in np.flatnonzero(notable & kept).tolist():
            job = draft.job(row := rows.item(place))
            output = lengths[place] - len(job.prompt) // TOKEN.itemsize
            if tokens.item(place) in job.ends and output > job.request.params.min_tokens:
                standins[place] = END
            else:
                standins[place] = mask.token(draft, row, tokens[firsts[place] : place + 1].tobytes())
    places = standins.nonzero()[0]
    return schema.Commit(
        plan=plan.number,
        count=len(standins),
        places=packed(places),
        tokens=packed(standins[places]),
        verified=verified and (packed(verified.drafted), packed(verified.accepted)),
    )
