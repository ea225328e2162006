"""The transition for when nothing that was computed can be used again: the weights changed, or the cache was freed."""

import numpy as np

from jaxserve.scheduler import host, pages
from jaxserve.scheduler.state import Draft, State


def drop_cache(state: State) -> State:
    """Sends every running request back to the queue with its output, and forgets all prefixes, the host's too.

    As after a preemption, the results of plans in flight are dropped, so their pages are never offered either.
    """
    draft = Draft(state)
    for row in range(state.limits.max_num_seqs):
        if (job := draft.jobs[row]) is not None:
            draft.requeue(row, borrows=job.borrows)
    draft.let_go(list(draft.inbound))
    draft.pool = pages.forget(draft.pool, np.arange(state.limits.num_pages))._replace(marks=None)
    if tier := draft.host:
        emptied = host.empty_pool(len(tier.used), tier.block_pages, state.limits.num_pages)
        draft.host = emptied._replace(num_stored=tier.num_stored, num_loaded=tier.num_loaded)
        draft.pool = draft.pool._replace(evicted=())
    return draft.freeze()
