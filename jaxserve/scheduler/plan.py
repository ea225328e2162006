"""One step's work: all that the runner sees of the scheduler."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxserve.request import Detail, Media, Request, Scored

IN_FLIGHT = -1  # stands for the token that the row's previous plan samples


class Encode(NamedTuple):
    """A medium, and the pages of the second pool that take the encoder's output for it."""

    medium: Media
    pages: Int[np.ndarray, " pages"]


class Admission(NamedTuple):
    row: int
    request: Request
    tokens: Int[np.ndarray, " known"]  # the prompt, and any output from before a preemption
    choice: int = 0  # which of its request's it is
    carried: int = 0  # the sampler's state after that output
    slot: int = -1  # on the device, for its adapter
    media: tuple[Encode, ...] = ()  # those that it will read; a plan encodes each before the row reaches it


class Sampled(NamedTuple):
    """What a step may give for a row beside its token."""

    logprobs: Scored | None = None
    detail: Detail | None = None
    carried: int = 0  # the sampler's state after this token: opaque bits, which come back with the next admission


class Lookahead(NamedTuple):
    """The drafts of a plan, for each sequence. They follow its tokens, and are in none of its counts."""

    drafts: Int[np.ndarray, " seqs"]
    reach: Int[np.ndarray, " seqs"]  # the most that can be accepted
    slack: Int[np.ndarray, " seqs"]  # the same for earlier plans in flight, which `starts` leaves out


class Verified(NamedTuple):
    """For each sample of a plan with drafts. It gave a token for each accepted draft, and one more."""

    drafted: Int[np.ndarray, " samples"]
    accepted: Int[np.ndarray, " samples"]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Plan:
    """Opaque, but for the counts below. Plans must be run, and committed, in the order in which they were made."""

    number: int
    rows: Int[np.ndarray, " seqs"]  # those with one token come first
    starts: Int[np.ndarray, " seqs"]  # the position of each row's first token
    counts: Int[np.ndarray, " seqs"]
    samples: Bool[np.ndarray, " seqs"]  # false for a chunk that does not end its prompt
    tokens: Int[np.ndarray, " tokens"]  # the rows' tokens, end to end
    admitted: tuple[Admission, ...]
    new_pages: Int[np.ndarray, "changes 3"]  # row, place in its page table, page
    copies: tuple[tuple[int, int], ...] = ()  # source and target pages, to copy before the step; no page is both
    lookahead: Lookahead | None = None
    heirs: tuple[tuple[int, int], ...] = ()  # a beam's row, and one that takes over its text; no row is both
    encodes: tuple[Encode, ...] = ()  # to run before the step

    @property
    def num_seqs(self) -> int:
        return len(self.rows)

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    @property
    def num_samples(self) -> int:
        """How many tokens `commit` expects for this plan."""
        return int(np.count_nonzero(self.samples))
