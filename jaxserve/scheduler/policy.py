"""Decides what runs next: a token for each decoding row first, then prompts in the order of their rank."""

import itertools

import numpy as np
from jaxtyping import Bool, Int

from jaxserve.params import group_size, scores_prompt
from jaxserve.scheduler import groups, media, pages, slots, transfers, window
from jaxserve.scheduler.pages import KEY_BYTES, frozen
from jaxserve.scheduler.plan import IN_FLIGHT, Admission, Encode, Plan
from jaxserve.scheduler.reasons import Reason, Reasons, Wait
from jaxserve.scheduler.state import SEARCHING, TOKEN, VACANT, Draft, Fork, Job, Limits, State

type Rows = Int[np.ndarray, " rows"]

# `max_utilization` leaves this share of the pages for running rows to grow into, or each admission would be undone.
HEADROOM = 0.01
# A job waits for this many tokens of its prefix if a running row is computing them, or it would keep a copy for good.
WORTH_WAITING = 256
_MOST_PASSED = 16  # jobs that a step looks past while they wait for that, a transfer, an adapter's slot or the encoder
# Others pass a job during its first fetch from the host, and may take its room; none passes during the second.
_MOST_FETCHES = 2

_PAGE_BYTES = np.dtype(f"V{pages.PAGE.itemsize}")


def schedule(state: State) -> tuple[State, Plan]:
    """Plans one step. Earlier plans may still be in flight. A plan with no tokens need not be run or committed."""
    return decide(state, Reasons())


def decide(state: State, why: Reasons) -> tuple[State, Plan]:
    """`schedule`, which also fills in `why`."""
    draft = Draft(state)
    draft.num_plans += 1
    columns = draft.columns
    if draft.groups:
        groups.release_followers(draft)
    if draft.media.held:
        draft.media = media.release_passed(draft.media, columns.computed, draft.groups)
    new_pages, crowded = _slide(draft, why) if draft.limits.window else ([], False)
    decoding, growing, short = _fit_decodes(draft, why)
    draft.pool, grown = pages.allocate(draft.pool, len(growing))
    for row, page in zip(growing.tolist(), grown.view(_PAGE_BYTES).tolist(), strict=True):
        draft.tables[row] += page
    new_pages.append(np.array([growing, places := columns.held[growing], grown], np.int64))
    columns.held[growing] = places + 1

    budget = draft.limits.max_num_batched_tokens - len(decoding)
    chunks, admitted, encodes = _fit_prompts(draft, why, budget, admit=not (short or crowded))
    forks = _announce_forks(draft, admitted, new_pages) if draft.forks and (chunks or len(decoding)) else ()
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
        start = columns.computed.item(row)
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
        copies=tuple(fork.copy for fork in forks if fork.copy) if forks else (),
        heirs=tuple((fork.parent, fork.row) for fork in forks if fork.places is not None) if forks else (),
        encodes=tuple(encodes),
    )


def _announce_forks(draft: Draft, admitted: list[Admission], new_pages: list[np.ndarray]) -> tuple[Fork, ...]:
    """Adds the forks to a plan's admissions and changes of pages, and gives them."""
    forks, draft.forks = draft.forks, ()
    for row, places, *_ in forks:
        if places is None:
            admitted.append(_admission(draft, row, draft.job(row)))
        elif places:
            new_pages.append(np.array([[row] * len(places), places, pages.unpack(draft.tables[row]).take(places)]))
    return forks


def _slide(draft: Draft, why: Reasons) -> tuple[list[np.ndarray], bool]:
    """Moves each row's span on. Gives the changes of pages, and whether pages ran short."""
    columns, short = draft.columns, False
    window.drop(draft, window.started_rows(draft))
    # A prompt mostly gets back as many pages as it dropped, but not those that it shared.
    while (counts := window.lacking(draft)).sum() > len(draft.pool.free):
        if draft.inbound:
            draft.let_go(list(draft.inbound)[-1:])
        else:
            _preempt_last(draft, why, columns.promised + columns.ahead < columns.limit)
        short = True
    return window.refill(draft, counts), short


def _preempt_last(draft: Draft, why: Reasons, unfinished: Bool[np.ndarray, " rows"]) -> None:
    row = int(_by_rank(draft, np.flatnonzero(unfinished))[-1])
    why.preempted.append(draft.names[row])
    draft.requeue(row, borrows=draft.job(row).borrows)
    draft.num_preemptions += 1


def _fit_decodes(draft: Draft, why: Reasons) -> tuple[Rows, Rows, bool]:
    """The rows that decode a token, those of them that need a page for it, and whether pages ran short."""
    columns, limits, short = draft.columns, draft.limits, False
    while True:
        unfinished = columns.promised + columns.ahead < columns.limit
        decoding = (unfinished & (columns.promised - columns.computed == 1)).nonzero()[0]
        if len(decoding) > limits.max_num_batched_tokens:
            decoding, left_out = np.split(_by_rank(draft, decoding), [limits.max_num_batched_tokens])
            why.waits += [Wait(name, "token_budget") for name in draft.names[left_out]]
        growing = decoding[(columns.computed == columns.held * limits.block_size)[decoding]]
        free = len(draft.pool.free)
        if len(growing) <= free:
            return decoding, growing, short
        if draft.inbound:
            draft.let_go(list(draft.inbound)[-1:])
            short = True
            continue
        if np.any(~unfinished & (columns.since != VACANT)):
            # A row's last token is in flight. Waiting a step for its pages costs less than a recompute.
            growing = _by_rank(draft, growing)
            why.waits += [Wait(name, "pages") for name in draft.names[growing[free:]]]
            return np.setdiff1d(decoding, growing[free:]), growing[:free], True
        _preempt_last(draft, why, unfinished)
        short = True


def _fit_prompts(
    draft: Draft, why: Reasons, budget: int, *, admit: bool
) -> tuple[dict[int, int], list[Admission], list[Encode]]:
    """Spends `budget` tokens on rows part way through a prompt and on waiting jobs. Gives each row's share."""
    columns = draft.columns
    begun = (columns.promised - columns.computed > 1).nonzero()[0].tolist()
    begun.sort(key=lambda row: draft.job(row).rank)
    chunks: dict[int, int] = {}
    admitted: list[Admission] = []
    passed: list[Job] = []
    encodes: list[Encode] = []
    stuck: str | None = None  # a job that waits for a slot or for the encoder. Only those that need neither pass it
    queue, seen = iter(draft.waiting), list[Job]()

    def pass_over(job: Job, reason: Reason, other: str | None = None) -> None:
        passed.append(job)
        why.waits.append(Wait(job.request.request_id, reason, other))

    if not admit:
        why.rest = "pages_short"
    while budget:
        place = len(admitted) + len(passed)
        if admit and place == len(seen):
            seen += itertools.islice(queue, 1)
        job = seen[place] if admit and place < len(seen) else None
        if job is not None and not (begun and draft.job(begun[0]).rank < job.rank):
            row = int(columns.since.argmax())
            if draft.jobs[row] is not None or len(passed) == _MOST_PASSED:
                admit, why.rest = False, "lookahead" if draft.jobs[row] is None else "rows"
                continue
            request, name = job.request, job.request.request_id
            if stuck is not None and (request.adapter is not None or request.media):
                pass_over(job, "behind", stuck)
                continue
            if _lacks_slot(draft, request.adapter):
                pass_over(job, "adapter_slot")
                stuck = name
                continue
            hits = _lookup(draft, job)
            if (computing := _who_computes(draft, job, len(hits))) is not None:
                pass_over(job._replace(guess=hits.tobytes()), "shared_prefix", computing)
                continue
            if request.media and not _has_media_room(draft, job, len(hits), encodes):
                lack: Reason = "encoder_budget" if _has_media_room(draft, job, len(hits), []) else "encoder_pages"
                pass_over(job._replace(guess=hits.tobytes()), lack)
                stuck = name
                continue
            if (draft.host or draft.inbound) and (delayed := _await_pages(draft, job, hits)):
                pass_over(delayed._replace(guess=hits.tobytes()), "transfer")
                if delayed.fetches >= _MOST_FETCHES:
                    admit, why.rest, why.blocker = False, "behind", name
                continue
            if (admission := _admit(draft, job, row, hits) or _displace(draft, job, row, hits)) is None:
                pass_over(job._replace(guess=hits.tobytes()), _lack(draft, job))  # it will look again every step
                # Nothing overtakes it, so a long prompt is not starved by short ones.
                admit, why.rest, why.blocker = False, "behind", name
                continue
            admitted.append(admission)
            if draft.inbound:
                draft.let_go([name])
        elif begun:
            row = begun.pop(0)
        else:
            break
        stop = columns.leads.item(row) - 1 if columns.leads[row] else columns.promised.item(row)
        if draft.limits.window:
            stop = min(stop, columns.held.item(row) * draft.limits.block_size)
        start = columns.computed.item(row)
        stop = min(stop, start + budget)
        if draft.media.held and draft.names[row] in draft.media.held:
            draft.media, end = media.encode(draft.media, draft.job(row).request, start, stop, encodes, draft.limits)
            if end <= start < stop:
                why.waits.append(Wait(draft.names[row], "encoder_budget"))
            stop = end
        if stop > start:
            chunks[row] = stop - start
            budget -= stop - start
    if begun:
        why.waits += [Wait(draft.names[row], "token_budget") for row in begun]
    if admitted or passed:
        draft.waiting = draft.waiting.changed(remove=seen[: len(admitted) + len(passed)], add=passed)
    return chunks, admitted, encodes


def _lack(draft: Draft, job: Job) -> Reason:
    """What kept a job from being admitted."""
    if _lacks_rows(draft, job):
        return "rows"
    return "reserved_pages" if draft.limits.batch_scheduler_policy == "guaranteed_no_evict" else "pages"


def _lacks_rows(draft: Draft, job: Job) -> bool:
    return bool(job.followers) and len(job.followers) >= int(np.count_nonzero(draft.columns.since == VACANT))


def _lacks_slot(draft: Draft, adapter: str | None) -> bool:
    return adapter is not None and slots.find(draft.slots, draft.columns.slot, adapter) is None


def _has_media_room(draft: Draft, job: Job, hits: int, encodes: list[Encode]) -> bool:
    return media.has_room(
        draft.media, job.request, job.resumes_at(hits * draft.limits.block_size), encodes, draft.limits
    )


def _lookup(draft: Draft, job: Job) -> pages.Pages:
    """The start of the job's table, as far as the prefix cache supplies it."""
    keys = _reusable_keys(job, draft.limits)
    return (
        window.lookup(draft, keys) if draft.limits.window else pages.lookup(draft.pool, keys, pages.unpack(job.guess))
    )


def _await_pages(draft: Draft, job: Job, hits: pages.Pages) -> Job | None:
    """The job, if it is to wait for pages that are on their way. A fetch begins only once it could be admitted."""
    limits, name = draft.limits, job.request.request_id
    if draft.inbound and transfers.is_awaited(draft, job, len(hits)):
        return job
    if draft.host is None or job.fetches == _MOST_FETCHES:
        return None
    behind, span = limits.pages_behind(len(hits) * limits.block_size), limits.span(group_size(job.request.params))
    if _has_room(draft, job, hits, behind, span) and transfers.fetch(
        draft, name, _reusable_keys(job, limits), len(hits)
    ):
        return job._replace(fetches=job.fetches + 1)
    return None


def _reusable_keys(job: Job, limits: Limits) -> bytes:
    return job.keys[KEY_BYTES : (_reusable_tokens(job, limits) // limits.block_size + 1) * KEY_BYTES]


def _reusable_tokens(job: Job, limits: Limits) -> int:
    """All but the last, whose logits choose the next. A prompt that is to be scored must be computed.

    A beam may lose any page past its prompt, so it shares none. Nor does a leader, with a window.
    """
    params = job.request.params
    if not job.borrows or (not job.output and scores_prompt(params)):
        return 0
    return job.fork_at if params.use_beam_search or (job.followers and limits.window) else job.known - 1


def _who_computes(draft: Draft, job: Job, hits: int) -> str | None:
    """A running request that is about to fill a long run of the pages that the job needs next."""
    columns, size = draft.columns, draft.limits.block_size
    count = hits + draft.limits.pages_for(WORTH_WAITING)
    key = job.keys[count * KEY_BYTES : (count + 1) * KEY_BYTES]
    if not (key and count * size <= _reusable_tokens(job, draft.limits)):
        return None
    rows = ((columns.filled < count) & (columns.known >= count * size)).nonzero()[0].tolist()
    # A row of a lower priority may be starved, and the job with it.
    for other in map(draft.job, rows):
        if other.keys.startswith(key, count * KEY_BYTES) and other.rank[0] <= job.rank[0]:
            return other.request.request_id
    return None


def _admit(draft: Draft, job: Job, row: int, hits: pages.Pages) -> Admission | None:
    """Gives each choice of the job a row, and pages for its tokens up to a span, if the policy finds room."""
    params, cached = job.request.params, len(hits) * draft.limits.block_size
    behind, span = draft.limits.pages_behind(cached), draft.limits.span(group_size(params))
    if not _has_room(draft, job, hits, behind, span) or _lacks_rows(draft, job):
        return None
    _seat(draft, job._replace(followers=()) if job.followers else job, row, hits, cached, behind, behind + span)
    draft.columns.span[row] = span
    draft.columns.computed[row] = cached
    draft.columns.filled[row] = draft.columns.sealed[row] = draft.columns.borrowed[row] = len(hits)
    if params.use_beam_search or group_size(params) > 1:
        _seat_followers(draft, job, row, cached)
    if (adapter := job.request.adapter) is not None:
        slot = slots.find(draft.slots, draft.columns.slot, adapter)
        assert slot is not None
        draft.slots, draft.columns.slot[list(draft.group(row))] = slots.used(draft.slots, slot, adapter), slot + 1
    if job.request.media:
        draft.media = media.hold(draft.media, job.request, row, job.resumes_at(cached), draft.limits)
    return _admission(draft, row, job)


def _displace(draft: Draft, job: Job, row: int, hits: pages.Pages) -> Admission | None:
    """Admits the job in place of prefixes that have arrived for others, the latest first, if that is enough.

    One that has its own waits for running rows instead: it lacks little, and the others would have to come again.
    """
    name, pool, inbound = job.request.request_id, draft.pool, draft.inbound
    if not inbound or (name in inbound and draft.columns.limit.any()):
        return None
    arrived = [other for other in list(inbound)[::-1] if not inbound[other].awaited]
    for other in sorted(arrived, key=name.__eq__):
        draft.let_go([other])
        if admission := _admit(draft, job, row, hits):
            return admission
    draft.pool, draft.inbound = pool, inbound
    return None


def _seat_followers(draft: Draft, job: Job, leader: int, cached: int) -> None:
    columns, rows = draft.columns, [leader]
    shared, span = groups.shared_pages(job, draft.limits), columns.span.item(leader)
    # With a window, they get the prompt's pages past its sinks once it has been computed.
    dropped = max(shared - draft.limits.sink_pages, 0) if draft.limits.window else 0
    prompt_pages = np.pad(pages.unpack(draft.tables[leader])[: shared - dropped], (0, dropped))
    for follower in job.followers:
        rows.append(int(columns.since.argmax()))
        _seat(draft, follower, rows[-1], prompt_pages, cached, dropped, draft.limits.pages_behind(job.fork_at) + span)
        columns.span[rows[-1]] = span
        columns.computed[rows[-1]] = follower.known  # so it is idle
    columns.borrowed[rows], columns.beam[rows] = (
        columns.borrowed[leader],
        SEARCHING * job.request.params.use_beam_search,
    )
    draft.groups = {**draft.groups, job.request.request_id: tuple(rows)}
    if job.followers:
        columns.leads[leader] = job.fork_at + 1
        groups.release_followers(draft)  # at once, if the cache has supplied the prompt


def _seat(draft: Draft, job: Job, row: int, shared: pages.Pages, cached: int, dropped: int, most: int) -> None:
    """Its table starts with `shared`, of which it has `dropped` some, and has at most `most` pages."""
    columns, known = draft.columns, job.known
    count = min(draft.limits.pages_for(known), most) - len(shared)
    draft.pool, fresh = pages.allocate(pages.share(draft.pool, draft.limits.kept(shared, dropped)), count)
    columns.dropped[row] = dropped
    draft.occupy(row, job, shared.tobytes() + fresh.tobytes())
    columns.cached[row] = cached if job.num_cached_tokens is None else job.num_cached_tokens
    columns.own_ends[row], columns.carried[row] = bool(job.request.params.stop_token_ids), job.carried
    last = int.from_bytes((job.output or job.prompt)[-TOKEN.itemsize :], "little")
    columns.since[row], columns.limit[row], columns.last[row] = draft.num_plans, job.limit, last
    columns.known[row], columns.promised[row], columns.held[row] = known, known, len(shared) + len(fresh)


def _admission(draft: Draft, row: int, job: Job) -> Admission:
    tokens, slot = np.frombuffer(job.prompt + job.output, TOKEN), draft.columns.slot.item(row) - 1
    held = draft.media.held.get(job.request.request_id)
    return Admission(row, job.request, tokens, job.choice, job.carried, slot, held.media if held else ())


def _has_room(draft: Draft, job: Job, hits: pages.Pages, behind: int, span: int) -> bool:
    columns, limits, count = draft.columns, draft.limits, len(job.followers)
    shared = count and count * groups.shared_pages(job, limits)
    # The job takes no free page for a place that is behind its window, or whose page another row holds.
    in_use = int(np.count_nonzero(draft.pool.refs.take(limits.kept(hits, behind))))
    room = len(draft.pool.free) + behind + in_use + shared
    if limits.batch_scheduler_policy == "guaranteed_no_evict":
        # A request's last token is never computed, so it needs no slot.
        own, others = limits.pages_for(job.limit - 1), limits.pages_for(columns.limit - 1).clip(0)
        total = limits.num_pages - sum(
            map(len, [*draft.pins.values(), *(each.pages for each in draft.inbound.values())])
        )
        if limits.window and (count + 1) * min(own, span) + np.minimum(others, columns.span).sum() <= total:
            return True  # every row could have its span at once, with nothing shared
        return bool((count + 1) * own + (others - columns.held).sum() <= room)
    needed = min(limits.pages_for(job.known), behind + span)
    for follower in job.followers:
        needed += min(limits.pages_for(follower.known), limits.pages_behind(job.fork_at) + span)
    running = int(np.count_nonzero(columns.limit))  # a vacant row's is 0
    return needed + min(int(limits.num_pages * HEADROOM), running) <= room


def _by_rank(draft: Draft, rows: Rows) -> Rows:
    return np.array(sorted(rows.tolist(), key=lambda row: draft.job(row).rank), np.int64)
