"""A request with several choices has a row for each. They share the prompt's pages, and come and go together.

The first row leads: it computes all of the prompt but the last token, while the others are idle. Then each gets a copy
of the page that is only part full, and computes that token itself, so no row waits for another's logits.
"""

from collections.abc import Sequence

import numpy as np

from jaxserve.errors import InvalidInputError
from jaxserve.params import group_size
from jaxserve.request import Request
from jaxserve.scheduler import pages, window
from jaxserve.scheduler.pages import PAGE
from jaxserve.scheduler.state import OFFERED, SEARCHING, Draft, Fork, Job, Limits, State


def length_limit(request: Request, limits: Limits) -> int:
    """The most tokens that a choice can reach, prompt included. It raises if the group could never run to its end."""
    params, length, size = request.params, len(request.prompt_token_ids), group_size(request.params)
    # With max_tokens of 0, a token is sampled all the same, and dropped.
    wanted = limits.max_model_len if params.max_tokens is None else max(params.max_tokens, 1)
    limit = min(limits.max_model_len, length + wanted)
    if size == 1:
        return limit
    name = "best_of" if params.best_of else "n"
    if size > limits.max_num_seqs:
        raise InvalidInputError(f"{name} is {size}, but max_num_seqs is {limits.max_num_seqs}")
    if limits.holds_windows(size):
        return limit
    shared = (length - 1) // limits.block_size
    most = (shared + (limits.num_pages - shared) // size) * limits.block_size + 1
    if most < (length + max(params.min_tokens, 1) if params.max_tokens is None else limit):
        raise InvalidInputError(
            f"{name} is {size}, and the cache holds only {max(most - length, 0)} tokens for each after this prompt: "
            f"lower {name} or max_tokens"
        )
    return min(limit, most)


def shared_pages(job: Job, limits: Limits) -> int:
    return job.fork_at // limits.block_size


def release_followers(draft: Draft) -> None:
    """Starts the other rows of each group whose leader has computed the prompt."""
    columns = draft.columns
    for leader in ((columns.leads > 0) & (columns.computed >= columns.leads - 1)).nonzero()[0].tolist():
        job = draft.job(leader)
        columns.leads[leader], shared = 0, shared_pages(job, draft.limits)
        for row in draft.groups[job.request.request_id][1:]:
            columns.computed[row], columns.filled[row], columns.sealed[row] = job.fork_at, shared, shared
            if draft.limits.window:  # the leader had no pages yet for the end of a long prompt
                prompt, columns.dropped[row] = pages.unpack(draft.tables[leader])[:shared], columns.dropped[leader]
                draft.pool = pages.share(draft.pool, prompt[draft.limits.sink_pages + columns.dropped[row] :])
                draft.tables[row] = prompt.tobytes() + draft.tables[row][prompt.nbytes :]
            draft.forks += (Fork(row, None, _partial_copy(draft, leader, row, job.fork_at), leader),)


def fork_beams(state: State, request_id: str, parents: Sequence[int], tokens: Sequence[int]) -> State:
    """Makes beam i the beam `parents[i]`, followed by `tokens[i]`. A beam that is a parent must be its own."""
    draft = Draft(state)
    rows, columns = np.array(draft.groups[request_id]), draft.columns
    if draft.limits.window:  # so that all have dropped the same places
        window.drop(draft, rows)
    for row, parent in zip(rows.tolist(), rows[list(parents)].tolist(), strict=True):
        if row != parent:
            _take_over(draft, row, parent)
    draft.append(rows, np.array(tokens))
    columns.promised[rows], columns.beam[rows] = columns.known[rows], SEARCHING
    return draft.freeze()


def all_beams_offered(state: State, request_id: str) -> bool:
    """Whether each beam has had its step since the group last forked or was admitted."""
    rows = state.groups.get(request_id)
    return rows is not None and bool((state.columns.beam[list(rows)] == OFFERED).all())


def abort_choice(state: State, request_id: str, index: int) -> State:
    """Ends one choice of a group with no event, if it is still there. The others go on."""
    draft = Draft(state)
    rows = draft.groups.get(request_id, ())
    if rows and draft.columns.leads[rows[0]]:  # the others depend on the leader
        draft.requeue(rows[0], borrows=draft.job(rows[0]).borrows)
    for row in draft.groups.get(request_id, ()):
        if draft.job(row).choice == index:
            draft.vacate(row)
    if job := draft.waiting.find(request_id):
        left = [one for one in (job._replace(followers=()), *job.followers) if one.choice != index]
        regrouped = [left[0]._replace(followers=tuple(left[1:]))] if left else []
        draft.waiting = draft.waiting.changed(remove=[job], add=regrouped)
    return draft.freeze()


def _take_over(draft: Draft, row: int, parent: int) -> None:
    """Shares the parent's full pages. A row keeps its last page, which it writes to, so no page is allocated."""
    columns = draft.columns
    known = columns.known.item(row)
    full = known // draft.limits.block_size
    own, theirs = pages.unpack(draft.tables[row])[:full], pages.unpack(draft.tables[parent])[:full]
    places = (own != theirs).nonzero()[0]
    sinks = draft.limits.sink_pages
    places = places[(places < sinks) | (places >= sinks + columns.dropped[row])]
    if len(places):
        draft.pool = pages.release(pages.share(draft.pool, theirs[places]), own[places])
        draft.tables[row] = theirs.tobytes() + draft.tables[row][full * PAGE.itemsize :]
    draft.inherit(row, parent)
    draft.forks += (Fork(row, tuple(places.tolist()), _partial_copy(draft, parent, row, known), parent),)


def _partial_copy(draft: Draft, source: int, target: int, tokens: int) -> tuple[int, int] | None:
    place, inside = divmod(tokens, draft.limits.block_size)
    if not inside:
        return None
    return pages.unpack(draft.tables[source]).item(place), pages.unpack(draft.tables[target]).item(place)
