"""Applies a recording's inputs to this release's scheduler, and checks its decisions and its invariants."""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from jaxserve.errors import InvalidInputError
from jaxserve.replay import outcomes, schema, snapshots, standins
from jaxserve.replay.schema import unpacked
from jaxserve.scheduler import Plan, State, groups, invariants, lookahead, policy, reset, retention, step, transfers
from jaxserve.scheduler.invariants import BrokenInvariantError
from jaxserve.scheduler.plan import Verified
from jaxserve.scheduler.state import TOKEN

MOST_TOKENS = 1 << 28  # of all texts together, since a few bytes of a file stand for any number
_TOKENS_FOR_A_JOB = 64  # what its record is counted as
_MOST_ACCEPTED = 1024  # drafts of one sample
_MOST_IN_FLIGHT = 4  # plans whose writes are checked


class Fault(NamedTuple):
    place: int | None  # in the recording's steps; None for its snapshot
    broken: str | None = None  # an invariant
    replayed: schema.Outcome | None = None  # or what was decided in place of the recorded outcome


def play(recording: schema.Recording) -> Fault | None:
    """The first fault, if there is one. The inputs after it were answers to other decisions, so it stops there."""
    _check_sizes(recording)
    try:
        player = Player(recording)
        invariants.check_state(player.state)
    except BrokenInvariantError as error:
        return Fault(None, broken=str(error))
    except Exception as error:  # its numbers can be at odds with each other in any way
        raise InvalidInputError(f"its snapshot is no state of a scheduler ({error!r:.200})") from None
    for place, recorded in enumerate(recording.steps):
        try:
            replayed = player.apply(recorded.input)
        except BrokenInvariantError as error:
            return Fault(place, broken=str(error))
        except MemoryError:  # which is no decision
            raise InvalidInputError(f"this machine ran out of memory at transition {place + 1}") from None
        except Exception as error:  # as the recorded transition may have raised
            replayed = outcomes.counts(player.state, error=type(error).__name__)
        if replayed != recorded.outcome:
            return Fault(place, replayed=replayed)
    return None


class Player:
    def __init__(self, recording: schema.Recording) -> None:
        self.state = snapshots.restore(recording.limits, recording.snapshot)
        self._plans = {each.number: snapshots.plan(each) for each in recording.snapshot.in_flight}

    def apply(self, given: schema.Input) -> schema.Outcome:
        before = self.state
        with np.errstate(all="ignore"):
            result = self._transition(before, given)
        after, *others = result if isinstance(result, tuple) else (result,)
        invariants.check_state(after)
        if others and isinstance(plan := others[0], Plan):
            invariants.check_plan(plan, after.limits)
            self._plans[plan.number] = plan
            numbers = range(plan.number - _MOST_IN_FLIGHT + 1, plan.number + 1)
            invariants.check_writes(after, filter(None, map(self._plans.get, numbers)))
        outcome = outcomes.outcome(given, before, after, tuple(others), int)
        self.state = after
        return outcome

    def _transition(self, state: State, given: schema.Input) -> Any:
        match given:
            case schema.Schedule():
                return policy.schedule(state)
            case schema.Commit():
                return self._commit(state, given)
            case schema.Submit():
                return step.submit_any(state, [snapshots.request(each, state.limits) for each in given.requests])
            case schema.Hold():
                return state
            case schema.Abort():
                return step.abort(state, map(str, given.names))
            case schema.AbortChoice():
                return groups.abort_choice(state, str(given.name), given.choice)
            case schema.ForkBeams():
                parents, tokens = unpacked(given.parents).tolist(), unpacked(given.tokens).tolist()
                return groups.fork_beams(state, str(given.name), parents, tokens)
            case schema.Extend():
                columns = unpacked(given.drafts, "<i8"), unpacked(given.depths, "<i8"), unpacked(given.waits, "u1") != 0
                return lookahead.extend(state, self._plans[state.num_plans], lookahead.Wanted(*columns))
            case schema.Tick():
                return retention.advance(state, given.now)
            case schema.Moves():
                return transfers.moves(state, given.room)
            case schema.Arrive():
                return transfers.arrive(state, standins.keys(given.pages))
            case schema.Expect():
                return transfers.expect(state, str(given.name), standins.keys(given.pages))
            case schema.Pin():
                return transfers.pin(state, str(given.name), standins.keys(given.pages))
            case schema.Release():
                return transfers.release(state, map(str, given.names))
            case schema.DropCache():
                return reset.drop_cache(state)

    def _commit(self, state: State, given: schema.Commit) -> Any:
        tokens, verified = np.zeros(given.count, TOKEN), given.verified and Verified(*map(unpacked, given.verified))
        tokens[unpacked(given.places)] = unpacked(given.tokens)
        if verified and verified.accepted.max(initial=0) > _MOST_ACCEPTED:
            raise InvalidInputError("no step accepts that many drafts")
        result = step.commit_scored(state, self._plans[given.plan], tokens, {}, (), verified)
        del self._plans[given.plan]
        return result


def differences(recorded: msgspec.Struct, replayed: msgspec.Struct) -> list[tuple[str, Any, Any]]:
    """Each field that differs, with both values."""
    found = []
    for name in recorded.__struct_fields__:
        old, new = getattr(recorded, name), getattr(replayed, name)
        if isinstance(old, schema.Plan) and isinstance(new, schema.Plan):
            found += [(f"plan.{inner}", was, now) for inner, was, now in differences(old, new)]
        elif old != new:
            found.append((name, old, new))
    return found


def _check_sizes(recording: schema.Recording) -> None:
    """Each array that the limits call for must be in the file, so that none is larger than the file allows."""
    limits, snapshot = recording.limits, recording.snapshot
    encoder = len(snapshot.encoder_free) + sum(len(pages) for each in snapshot.encodings for _, pages in each.media)
    if (
        {len(snapshot.pool.refs), len(snapshot.pool.cached), len(snapshot.pool.followers)} != {4 * limits.num_pages}
        or len(snapshot.host.cached if snapshot.host else b"") != 4 * limits.num_host_blocks * limits.host_block_pages
        or limits.num_encoder_pages > encoder + (1 << 20)  # a few may be lost, which is for the invariants to say
    ):
        raise InvalidInputError("its snapshot's pools do not have the sizes of its limits")
    submitted = (each for one in recording.steps if isinstance(one.input, schema.Submit) for each in one.input.requests)
    requests = [*snapshot.requests, *submitted]
    asked = {each.name: each for each in snapshot.requests}
    jobs = [*(row.job for row in snapshot.rows), *(job for group in snapshot.waiting for job in group)]
    texts = [(each.length, len(each.pages)) for each in requests]
    for job in jobs:
        if job.output_length and (its := asked.get(job.name)):
            texts.append((its.length + job.output_length, len(its.pages) + len(job.output_pages)))
    tokens = sum(length for length, _ in texts) + sum(each.choices for each in requests) * _TOKENS_FOR_A_JOB
    if max([tokens, *(each.length * each.choices for each in requests)]) > MOST_TOKENS:
        raise InvalidInputError(f"its requests have more than {MOST_TOKENS} tokens, the limit of a replay")
    if limits.enable_prefix_caching and any(length >= (size // 4 + 1) * limits.block_size for length, size in texts):
        raise InvalidInputError("a request lacks the numbers of its pages")
