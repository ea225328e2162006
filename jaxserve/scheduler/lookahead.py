"""Makes room in a plan for draft tokens.

A row is planned as if all its drafts will be rejected, and `commit` adds those that were not. So while a step with
drafts is in flight, the next plan may place the row too early by up to `slack` tokens, which the device corrects.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxserve.scheduler import pages
from jaxserve.scheduler.pages import frozen
from jaxserve.scheduler.plan import Lookahead, Plan
from jaxserve.scheduler.state import Draft, State

_UNBOUNDED = 2**40  # a row that may be this far ahead may have ended, so it gets no further step meanwhile


class Wanted(NamedTuple):
    """For each sequence of a plan."""

    drafts: Int[np.ndarray, " seqs"]
    depths: Int[np.ndarray, " seqs"]  # how many of them can be accepted
    waits: Bool[np.ndarray, " seqs"]  # its next step must wait for this one's result


def extend(state: State, plan: Plan, wanted: Wanted) -> tuple[State, Plan]:
    """For the plan that was just made. Drafts take only pages that are free, and never reach past a row's limit."""
    draft, rows = Draft(state), plan.rows
    columns, limits = draft.columns, draft.limits
    slack, last_slot = columns.ahead[rows], columns.limit[rows] - 1
    computed, held = columns.computed[rows] + slack, columns.held[rows]
    drafts = np.minimum(wanted.drafts, last_slot - computed).clip(0) * plan.samples
    # One slot more, for the token after them: the plan that computes it will not know where it lies.
    needed = (limits.pages_for(np.minimum(computed + drafts + 1, last_slot)) - held).clip(0) * (drafts > 0)
    if limits.window:  # or they might take pages that are promised to other rows
        inside = held + needed <= columns.dropped[rows] + columns.span[rows]
        drafts, needed = drafts * inside, needed * inside
    fits = (np.cumsum(needed) <= len(draft.pool.free)) | (needed == 0)
    drafts, needed = drafts * fits, needed * fits
    if not drafts.any():
        return state, plan
    changes = [plan.new_pages]
    for seq in needed.nonzero()[0].tolist():
        row = rows.item(seq)
        draft.pool, grown = pages.allocate(draft.pool, needed.item(seq))
        draft.tables[row] += grown.tobytes()
        changes.append(np.stack([np.full_like(grown, row), held[seq] + np.arange(len(grown)), grown], axis=1))
    reach = np.where(wanted.waits & (drafts > 0), _UNBOUNDED, np.minimum(drafts, wanted.depths))
    columns.held[rows] += needed
    columns.ahead[rows] += reach
    lookahead = Lookahead(frozen(drafts), frozen(reach), frozen(slack))
    return draft.freeze(), replace(plan, new_pages=frozen(np.concatenate(changes)), lookahead=lookahead)
