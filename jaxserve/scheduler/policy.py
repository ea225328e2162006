"""Decides what runs next: a token for each decoding row first, then prompts in the order of their rank."""

import numpy as np
from jaxtyping import Int

from jaxserve.params import group_size, scores_prompt
from jaxserve.scheduler import groups, pages
from jaxserve.scheduler.pages import KEY_BYTES, frozen
from jaxserve.scheduler.plan import IN_FLIGHT, Admission, Plan
from jaxserve.scheduler.state import SEARCHING, TOKEN, VACANT, Draft, Job, State

type Rows = Int[np.ndarray, " rows"]

# `max_utilization` leaves this share of the pages for running rows to grow into, or each admission would be undone.
HEADROOM = 0.01
# A job waits for this many tokens of its prefix if a running row is computing them, or it would keep a copy for good.
WORTH_WAITING = 256
_MOST_PASSED = 16  # jobs that a step looks past while they wait for that

_PAGE_BYTES = np.dtype(f"V{pages.PAGE.itemsize}")


def schedule(state: State) -> tuple[State, Plan]:
    """Plans one step. Earlier plans may still be in flight. A plan with no tokens need not be run or committed."""
    draft = Draft(state)
    draft.num_plans += 1
    columns = draft.columns
    if draft.groups:
        groups.release_followers(draft)
    decoding, growing, short = _fit_decodes(draft)
    draft.pool, grown = pages.allocate(draft.pool, len(growing))
    for row, page in zip(growing.tolist(), grown.view(_PAGE_BYTES).tolist(), strict=True):
        draft.tables[row] += page
    new_pages = [np.array([growing, columns.held[growing], grown], np.int64)]
    columns.held[growing] += 1

    chunks, admitted = _fit_prompts(draft, draft.limits.max_num_batched_tokens - len(decoding), admit=not short)
    copies = _announce_forks(draft, admitted, new_pages) if draft.forks and (chunks or len(decoding)) else ()
    for admission in admitted:
        table = pages.unpack(draft.tables[admission.row])
        changes = np.empty((3, len(table)), np.int64)
        changes[0], changes[1], changes[2] = admission.row, np.arange(len(table)), table
        new_pages.append(changes)

    rows, counts = np.empty((2, len(decoding) + len(chunks)), np.int64)
    rows[: len(decoding)], counts[: len(decoding)] = decoding, 1
    rows[len(decoding) :], counts[len(decoding) :] = list(chunks), list(chunks.values())
    starts = columns.computed[rows]
    tokens = [columns.last[decoding]]
    tokens[0][(columns.promised > columns.known)[decoding]] = IN_FLIGHT
    for row, count in chunks.items():
        start = int(columns.computed[row])
        tokens.append(np.frombuffer(draft.tokens(row, start, start + count), TOKEN))
    ends, promised = starts + counts, columns.promised[rows]
    samples = ends == promised
    columns.computed[rows], columns.promised[rows] = ends, promised + samples
    if draft.groups:  # a beam's step gives it no token, so it is idle until its group forks
        columns.promised[rows] -= samples & (columns.beam[rows] > 0)
    return draft.freeze(), Plan(
        number=draft.num_plans,
        rows=frozen(rows),
        starts=frozen(starts),
        counts=frozen(counts),
        samples=frozen(samples),
        tokens=frozen(np.concatenate(tokens)),
        admitted=tuple(admitted),
        new_pages=frozen(np.concatenate(new_pages, axis=1).T),
        copies=copies,
    )


def _announce_forks(
    draft: Draft, admitted: list[Admission], new_pages: list[np.ndarray]
) -> tuple[tuple[int, int], ...]:
    """Adds the forks to a plan's admissions and changes of pages, and gives its copies."""
    forks, draft.forks = draft.forks, ()
    for row, places, _ in forks:
        if places is None:
            admitted.append(_admission(row, draft.job(row)))
        elif places:
            new_pages.append(np.array([[row] * len(places), places, pages.unpack(draft.tables[row]).take(places)]))
    return tuple(fork.copy for fork in forks if fork.copy)


def _fit_decodes(draft: Draft) -> tuple[Rows, Rows, bool]:
    """The rows that decode a token, those of them that need a page for it, and whether pages ran short."""
    columns, limits, short = draft.columns, draft.limits, False
    while True:
        unfinished = columns.promised + columns.ahead < columns.limit
        decoding = (unfinished & (columns.promised - columns.computed == 1)).nonzero()[0]
        if len(decoding) > limits.max_num_batched_tokens:
            decoding = _by_rank(draft, decoding)[: limits.max_num_batched_tokens]
        growing = decoding[(columns.computed == columns.held * limits.block_size)[decoding]]
        free = len(draft.pool.free)
        if len(growing) <= free:
            return decoding, growing, short
        if np.any(~unfinished & (columns.since != VACANT)):
            # A row's last token is in flight. Waiting a step for its pages costs less than a recompute.
            growing = _by_rank(draft, growing)
            return np.setdiff1d(decoding, growing[free:]), growing[:free], True
        row = int(_by_rank(draft, np.flatnonzero(unfinished))[-1])
        draft.requeue(row, borrows=draft.job(row).borrows)
        draft.num_preemptions += 1
        short = True


def _fit_prompts(draft: Draft, budget: int, *, admit: bool) -> tuple[dict[int, int], list[Admission]]:
    """Spends `budget` tokens on rows part way through a prompt and on waiting jobs. Gives each row's share."""
    columns = draft.columns
    begun = (columns.promised - columns.computed > 1).nonzero()[0].tolist()
    begun.sort(key=lambda row: draft.job(row).rank)
    chunks: dict[int, int] = {}
    admitted: list[Admission] = []
    passed: list[Job] = []
    while budget:
        place = len(admitted) + len(passed)
        job = draft.waiting[place] if admit and place < len(draft.waiting) else None
        if job is not None and not (begun and draft.job(begun[0]).rank < job.rank):
            row = int(columns.since.argmax())
            if draft.jobs[row] is not None or len(passed) == _MOST_PASSED:
                admit = False
                continue
            hits = pages.lookup(draft.pool, _reusable_keys(draft, job), pages.unpack(job.guess))
            if _is_being_computed(draft, job, len(hits)):
                passed.append(job._replace(guess=hits.tobytes()))
                continue
            if (admission := _admit(draft, job, row, hits)) is None:
                passed.append(job._replace(guess=hits.tobytes()))  # it will look again every step
                admit = False  # nothing overtakes it, so a long prompt is not starved by short ones
                continue
            admitted.append(admission)
        elif begun:
            row = begun.pop(0)
        else:
            break
        stop = columns.leads.item(row) - 1 if columns.leads[row] else columns.promised.item(row)
        chunks[row] = min(stop - columns.computed.item(row), budget)
        budget -= chunks[row]
    if admitted or passed:
        draft.waiting = tuple(passed) + draft.waiting[len(admitted) + len(passed) :]
    return chunks, admitted


def _reusable_keys(draft: Draft, job: Job) -> bytes:
    """Leaves one token uncached: its logits choose the next."""
    return job.keys[KEY_BYTES : (_reusable_tokens(job) // draft.limits.block_size + 1) * KEY_BYTES]


def _reusable_tokens(job: Job) -> int:
    """A prompt that is to be scored must be computed. A beam may lose any page past its prompt, so it shares none."""
    params = job.request.params
    if not job.borrows or (not job.output and scores_prompt(params)):
        return 0
    return job.fork_at if params.use_beam_search else job.known - 1


def _is_being_computed(draft: Draft, job: Job, hits: int) -> bool:
    """Whether a running row is about to fill a long run of the pages that the job needs next."""
    columns, size = draft.columns, draft.limits.block_size
    count = hits + draft.limits.pages_for(WORTH_WAITING)
    key = job.keys[count * KEY_BYTES : (count + 1) * KEY_BYTES]
    if not (key and count * size <= _reusable_tokens(job)):
        return False
    rows = ((columns.filled < count) & (columns.known >= count * size)).nonzero()[0].tolist()
    # A row of a lower priority may be starved, and the job with it.
    return any(
        other.keys.startswith(key, count * KEY_BYTES) and other.rank[0] <= job.rank[0] for other in map(draft.job, rows)
    )


def _admit(draft: Draft, job: Job, row: int, hits: pages.Pages) -> Admission | None:
    """Gives each choice of the job a row, and pages for all the tokens that it has, if the policy finds room."""
    params = job.request.params
    if _pages_to_reserve(draft, job) - np.count_nonzero(draft.pool.refs[hits]) > len(draft.pool.free):
        return None
    if job.followers and len(job.followers) >= np.count_nonzero(draft.columns.since == VACANT):
        return None
    cached = len(hits) * draft.limits.block_size
    _seat(draft, job._replace(followers=()) if job.followers else job, row, hits, cached)
    draft.columns.computed[row] = cached
    draft.columns.filled[row] = draft.columns.sealed[row] = draft.columns.borrowed[row] = len(hits)
    if params.use_beam_search or group_size(params) > 1:
        _seat_followers(draft, job, row, cached)
    return _admission(row, job)


def _seat_followers(draft: Draft, job: Job, leader: int, cached: int) -> None:
    columns, rows = draft.columns, [leader]
    prompt_pages = pages.unpack(draft.tables[leader])[: groups.shared_pages(job, draft.limits)]
    for follower in job.followers:
        rows.append(int(columns.since.argmax()))
        _seat(draft, follower, rows[-1], prompt_pages, cached)
        columns.computed[rows[-1]] = follower.known  # so it is idle
    columns.borrowed[rows], columns.beam[rows] = (
        columns.borrowed[leader],
        SEARCHING * job.request.params.use_beam_search,
    )
    draft.groups = {**draft.groups, job.request.request_id: tuple(rows)}
    if job.followers:
        columns.leads[leader] = job.fork_at + 1
        groups.release_followers(draft)  # at once, if the cache has supplied the prompt


def _seat(draft: Draft, job: Job, row: int, shared: pages.Pages, cached: int) -> None:
    columns, known = draft.columns, job.known
    draft.pool, fresh = pages.allocate(pages.share(draft.pool, shared), draft.limits.pages_for(known) - len(shared))
    draft.occupy(row, job, shared.tobytes() + fresh.tobytes())
    columns.cached[row] = cached if job.num_cached_tokens is None else job.num_cached_tokens
    columns.own_ends[row], columns.carried[row] = bool(job.request.params.stop_token_ids), job.carried
    last = int.from_bytes((job.output or job.prompt)[-TOKEN.itemsize :], "little")
    columns.since[row], columns.limit[row], columns.last[row] = draft.num_plans, job.limit, last
    columns.known[row], columns.promised[row], columns.held[row] = known, known, len(shared) + len(fresh)


def _admission(row: int, job: Job) -> Admission:
    return Admission(row, job.request, np.frombuffer(job.prompt + job.output, TOKEN), job.choice, job.carried)


def _pages_to_reserve(draft: Draft, job: Job) -> int:
    """How many pages must be free for the job to be admitted, if it shares none with other requests."""
    columns, limits, count = draft.columns, draft.limits, len(job.followers)
    running, shared = columns.since != VACANT, count and count * groups.shared_pages(job, limits)
    if limits.batch_scheduler_policy == "guaranteed_no_evict":
        # A request's last token is never computed, so it needs no slot.
        owed = limits.pages_for(columns.limit - 1) - columns.held
        return (count + 1) * limits.pages_for(job.limit - 1) - shared + int(owed[running].sum())
    needed = sum([limits.pages_for(one.known) for one in (job, *job.followers)]) - shared
    return needed + min(int(limits.num_pages * HEADROOM), int(np.count_nonzero(running)))


def _by_rank(draft: Draft, rows: Rows) -> Rows:
    return np.array(sorted(rows.tolist(), key=lambda row: draft.job(row).rank), np.int64)
