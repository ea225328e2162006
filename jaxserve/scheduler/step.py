"""The transitions that bring news to the scheduler: a request came, a caller left, a step ended."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Int

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.params import group_size
from jaxserve.request import Detail, Event, Request, end_ids
from jaxserve.scheduler import groups, host, media, pages
from jaxserve.scheduler.plan import Plan, Sampled, Verified
from jaxserve.scheduler.state import OFFERED, TOKEN, Draft, Job, Limits, State

type Rows = Int[np.ndarray, " rows"]
type Tokens = Int[np.ndarray, " rows"]

NO_TOKEN = "the model's logits were NaN or infinite, or every token was ruled out"
_SEAL_RUN = 16  # pages


def submit(state: State, requests: Iterable[Request]) -> State:
    """Queues the requests. If one could never run, or its id is in use, it raises and queues none."""
    requests = list(requests)
    if any(request.params.use_beam_search for request in requests):
        raise InvalidInputError("use_beam_search needs a model's scores, so it cannot be simulated")
    return submit_any(state, requests)


def submit_any(state: State, requests: Iterable[Request]) -> State:
    """`submit` for the engine, which runs beams through `groups.fork_beams`."""
    draft = Draft(state)
    taken = {job.request.request_id for job in state.jobs if job}
    jobs = []
    for request in requests:
        if request.request_id in taken or request.request_id in state.waiting:
            checks.refuse("request_id", "different from those of unfinished requests", request.request_id)
        taken.add(request.request_id)
        jobs.append(make_job(request, draft.num_arrivals, state.limits))
        draft.num_arrivals += 1
    draft.waiting = state.waiting.changed(add=jobs)
    return draft.freeze()


def make_job(request: Request, arrival: int, limits: Limits) -> Job:
    length, params = len(request.prompt_token_ids), request.params
    if not 0 < length < limits.max_model_len:
        raise InvalidInputError(f"prompt_token_ids must have 1 to {limits.max_model_len - 1} tokens, got {length}")
    ids = np.asarray(request.prompt_token_ids)
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() <= checks.INT32_MAX:
        checks.refuse("prompt_token_ids", f"integers from 0 to {checks.INT32_MAX}", request.prompt_token_ids)
    if request.adapter is not None and not limits.max_loras:
        raise InvalidInputError("the request has an adapter, but max_loras is 0")
    media.check(request, limits)
    prompt = ids.astype(TOKEN).tobytes()
    ends, limit = end_ids(params, limits.eos_token_ids), groups.length_limit(request, limits)
    job = Job((request.priority, arrival), request, prompt, ends, limit, prompt_keys(request, prompt, limits))
    return job._replace(followers=tuple(job._replace(choice=choice) for choice in range(1, group_size(params))))


def prompt_keys(request: Request, prompt: bytes, limits: Limits) -> bytes:
    """The root key, then one for each full page; none without prefix caching."""
    if not limits.enable_prefix_caching:
        return b""
    cross = next((medium.digest for medium in request.media if medium.start is None), None)
    root = pages.root_key(request.cache_salt, request.adapter, cross)
    return root + limits.chain(root, prompt, media.marks(request.media, limits.block_size))


def abort(state: State, request_ids: Iterable[str]) -> State:
    """Ends these requests, waiting or running, with no event. Ids that it does not know are ignored."""
    if isinstance(request_ids, str):
        checks.refuse("request_ids", "a list", request_ids)
    draft, ids = Draft(state), set(request_ids)
    draft.waiting = state.waiting.changed(remove=filter(None, map(state.waiting.find, ids)))
    for row, job in enumerate(state.jobs):
        if job and job.request.request_id in ids:
            draft.vacate(row)
    draft.let_go([name for name in state.inbound if name in ids])
    return draft.freeze()


def commit(state: State, plan: Plan, tokens: Sequence[int] | np.ndarray) -> tuple[State, list[Event]]:
    """Takes the `plan.num_samples` tokens that a plan gave. A negative token fails its request.

    Results for rows that have since ended or been preempted are dropped.
    """
    return commit_scored(state, plan, tokens, {})


def commit_scored(
    state: State,
    plan: Plan,
    tokens: Sequence[int] | np.ndarray,
    extras: Mapping[int, Sampled],
    prompts: Sequence[tuple[int, Detail]] = (),
    verified: Verified | None = None,
) -> tuple[State, list[Event]]:
    """`commit` for the engine: `extras` go by the place in `tokens`, and the scores of `prompts` by row.

    If the plan had drafts, a sample has several tokens in a run, as `verified` counts them.
    """
    draft, rows, sampled = Draft(state), plan.rows[plan.samples], np.asarray(tokens, TOKEN)
    count = len(rows) + (int(verified.accepted.sum()) if verified else 0)
    if sampled.shape != (count,):
        raise InvalidInputError(f"tokens must have {count} entries for this plan, got shape {sampled.shape}")
    if not state.last_committed < plan.number <= state.num_plans:
        raise InvalidInputError("plan must be committed once, in order, to a state that follows from its own")
    columns, draft.last_committed = draft.columns, plan.number
    firsts = np.cumsum(verified.accepted + 1) - verified.accepted - 1 if verified else np.arange(count)
    errors = _fail_any(draft, plan, rows, sampled[firsts])
    current = columns.since[plan.rows] <= plan.number
    ran, live = plan.rows[current], current[plan.samples].nonzero()[0]
    columns.filled[ran] = (plan.starts + plan.counts)[current] // state.limits.block_size
    first_events, ended = _record_scored(draft, rows[live], firsts[live], sampled, extras)
    if verified and plan.lookahead:
        columns.ahead[ran] -= plan.lookahead.reach[current]
    events = [Event(draft.names[row], None, detail=part) for row, part in prompts if columns.since[row] <= plan.number]
    events += first_events

    # Hashing costs less in runs, and output is seldom wanted as a prefix before its request has ended.
    lag = (columns.filled - columns.sealed)[ran]
    due = ran[lag >= np.where(plan.counts[current] > 1, 1, _SEAL_RUN)]
    draft.seal({*due.tolist(), *ended})
    _end(draft, ended)
    if verified:
        later, used = _record_accepted(draft, plan, verified.accepted, firsts, sampled, extras)
        events += later
        for event, drafted, accepted in zip(
            first_events, verified.drafted[live].tolist(), used[live].tolist(), strict=True
        ):
            event.drafts = (drafted, accepted) if drafted else None
    return draft.freeze(), events + errors


def _record_accepted(
    draft: Draft, plan: Plan, accepted: Tokens, firsts: Tokens, sampled: Tokens, extras: Mapping[int, Sampled]
) -> tuple[list[Event], Tokens]:
    """Records and counts the tokens after accepted drafts, a depth at a time, since any may end its row."""
    columns, rows, events, used = draft.columns, plan.rows[plan.samples], [], np.zeros_like(accepted)
    for depth in range(1, int(accepted.max()) + 1):
        deep = (accepted >= depth).nonzero()[0]
        errors = _fail_any(draft, plan, rows[deep], sampled[firsts[deep] + depth])
        deep = deep[columns.since[rows[deep]] <= plan.number]
        used[deep] += 1
        columns.promised[rows[deep]] += 1
        columns.computed[rows[deep]] += 1
        recorded, ended = _record_scored(draft, rows[deep], firsts[deep] + depth, sampled, extras)
        _end(draft, ended)
        events += recorded + errors
    return events, used


def _record_scored(
    draft: Draft, rows: Rows, places: Rows, sampled: Tokens, extras: Mapping[int, Sampled]
) -> tuple[list[Event], dict[int, Event]]:
    events, ended = (_record_choices if draft.groups else _record)(draft, rows, sampled[places])
    if extras:
        for row, place, event in zip(rows.tolist(), places.tolist(), events, strict=True):
            if extra := extras.get(place):
                event.logprobs, event.detail, carried = extra
                if carried:
                    draft.columns.carried[row] = carried
    return events, ended


def _end(draft: Draft, ended: dict[int, Event]) -> None:
    for row, event in ended.items():
        draft.vacate(row)
        event.more = event.request_id in draft.groups


def _fail_any(draft: Draft, plan: Plan, rows: Rows, sampled: Tokens) -> list[Event]:
    failed = rows[sampled < 0].tolist()
    return [event for row in failed if draft.columns.since[row] <= plan.number and (event := _fail(draft, row))]


def _fail(draft: Draft, row: int) -> Event | None:
    """Takes a request's pages out of the prefix cache: a NaN spreads to the tokens before it in its chunk.

    So a row that took pages from the cache may have caught another request's NaN. It runs again, without them.
    """
    job, group = draft.job(row), draft.group(row)
    table = pages.unpack(b"".join(draft.tables[member] for member in group))
    retry = draft.columns.borrowed[row] > 0
    if draft.host:
        draft.host = host.forget(draft.host, b"".join(draft.job(member).keys for member in group))
    if retry:
        draft.requeue(row, borrows=False)
    else:
        for member in group:
            draft.vacate(member)
    draft.pool = pages.forget(draft.pool, table)
    return None if retry else Event(job.request.request_id, None, "error", error=NO_TOKEN)


def _record_choices(draft: Draft, rows: Rows, sampled: Tokens) -> tuple[list[Event], dict[int, Event]]:
    """`_record` where there may be groups. A beam gets an event with no token."""
    beams = draft.columns.beam[rows] > 0
    draft.columns.beam[rows[beams]] = OFFERED
    events, ended = _record(draft, rows[~beams], sampled[~beams])
    for place in beams.nonzero()[0].tolist():
        events.insert(place, Event(draft.names[rows[place]], None, None, draft.columns.cached.item(rows[place])))
    for row, event in zip(rows.tolist(), events, strict=True):
        if event.request_id in draft.groups:
            event.index = draft.job(row).choice
    return events, ended


def _record(draft: Draft, rows: Rows, sampled: Tokens) -> tuple[list[Event], dict[int, Event]]:
    """Appends a token to each row. Gives the events, and the rows that it ends."""
    columns, tokens = draft.columns, sampled.tolist()
    draft.append(rows, sampled)
    # Every row passes here in every step, so the loop is a `map`, and all that is rare is left to the next one.
    names = draft.names[rows].tolist()
    events = list(map(Event, names, tokens, itertools.repeat(None), columns.cached[rows].tolist()))
    may_end = ((columns.known == columns.limit) | (columns.own_ends > 0))[rows]
    for token in draft.limits.eos_token_ids:
        may_end |= sampled == token

    ended = {}
    for index in may_end.nonzero()[0].tolist():
        row, token, event = rows.item(index), tokens[index], events[index]
        job = draft.job(row)
        if job.request.params.max_tokens == 0:
            event.token_id, event.finish_reason = None, "length"
        elif token in job.ends and len(draft.output(row)) > job.request.params.min_tokens * TOKEN.itemsize:
            event.finish_reason = "stop"
        elif columns.known[row] == columns.limit[row]:
            event.finish_reason = "length"
        if event.finish_reason:
            ended[row] = event
    return events, ended
