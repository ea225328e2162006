"""Decides which rows of a plan get drafts, gets them from the request or the proposer, and has them verified."""

import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxserve.errors import InvalidInputError
from jaxserve.params import SamplingParams
from jaxserve.runner.forward import Samples
from jaxserve.runner.memory import on_gpu
from jaxserve.runner.programs import Call, Program
from jaxserve.runner.sampler import Guesses, Sampler
from jaxserve.runner.speculative import pace
from jaxserve.runner.speculative.drafter import DraftModel, Eagle3
from jaxserve.runner.speculative.forward import Drafts
from jaxserve.runner.speculative.lookahead import Lookahead, lookahead_tree
from jaxserve.runner.speculative.medusa import MedusaHeads
from jaxserve.runner.speculative.ngram import Ngram
from jaxserve.runner.speculative.nodes import NO_DRAFT, Forest, Nodes
from jaxserve.runner.speculative.proposer import Proposer
from jaxserve.runner.speculative.tree import chain, likeliest_first
from jaxserve.runner.speculative.verify import UNUSED, Verdict, verify
from jaxserve.runner.store import ProgramStore
from jaxserve.scheduler.lookahead import Wanted
from jaxserve.scheduler.plan import Plan, Verified
from jaxserve.speculation import SpeculativeConfig, draft_rows

logger = logging.getLogger("jaxserve")

PROPOSERS: dict[str, type[Proposer]] = {
    "ngram": Ngram,
    "lookahead": Lookahead,
    "draft_model": DraftModel,
    "medusa": MedusaHeads,
    "eagle3": Eagle3,
}
_GPU_NODES, _CPU_NODES = 256, 64  # in a step: more would be bound by arithmetic, and save nothing
_DEAREST_LEVEL = 0.75


def most_samples(config: SpeculativeConfig | None, max_num_seqs: int) -> int:
    """The rows that a runner needs, as a draft takes a row's place among a step's samples."""
    if config is None:
        return max_num_seqs
    depth = config.num_speculative_tokens
    if config.method in ("medusa", "eagle3"):
        tree = likeliest_first(config.speculative_token_tree, depth)
    else:
        tree = lookahead_tree(depth) if config.method == "lookahead" else chain(depth)
    return max(max_num_seqs, min(max_num_seqs * len(tree), _GPU_NODES if on_gpu() else _CPU_NODES))


def _check_use(proposer: Proposer, max_tokens: int) -> None:
    if max_tokens < (least := len(proposer.tree) if proposer.whole else 2):
        raise InvalidInputError(f"this speculative_config needs a max_num_batched_tokens of at least {least}")
    if proposer.tree.branches and (window := proposer.least_window):
        raise InvalidInputError(
            f"this speculative_config drafts a tree, which cannot go with a sliding window ({window} tokens): choose "
            f"ngram, draft_model or a speculative_token_tree that is one line, or lower max_model_len to {window}"
        )
    if proposer.level_cost > _DEAREST_LEVEL:
        logger.warning(
            "The model of speculative_config takes %.0f%% of a step for a draft, so few or none will be made",
            100 * proposer.level_cost,
        )


class Speculator:
    """With no proposer, it still verifies the drafts that requests bring."""

    def __init__(
        self, proposer: Proposer | None, sampler: Sampler, store: ProgramStore | None, *, max_rows: int, max_tokens: int
    ) -> None:
        self.proposer, self._sampler, self._max_rows, self._max_tokens = proposer, sampler, max_rows, max_tokens
        self._given: dict[int, SamplingParams] = {}  # by row, until its first sample
        self._due: dict[int, SamplingParams] = {}  # those of the current plan
        self._since = np.zeros(max_rows, np.int64)  # the plan that admitted each row
        self._sampled = np.zeros(max_rows, bool)  # since its admission, so that its last token is on the device
        self._beams = np.zeros(max_rows, bool)
        nothing, self._unsampled, zeros = (
            jax.device_put(np.full(max_rows, x, np.int32)) for x in (NO_DRAFT, UNUSED, 0)
        )
        self.no_drafts = self._drafts = Drafts(jax.device_put(Nodes.idle(max_rows)), nothing, zeros)
        self._ahead, self.observes = zeros, bool(proposer and proposer.whole)
        self.guesses: Guesses | None = None  # the current step's
        self._verify = Program(verify, store, donate=("last",))
        if proposer:
            _check_use(proposer, max_tokens)
            ridge = pace.GPU_RIDGE if on_gpu() else pace.CPU_RIDGE
            self.pace = pace.Pace(
                proposer.tree, max_rows, level_cost=proposer.level_cost, ridge=ridge, whole=proposer.whole
            )

    def wanted(self, plan: Plan) -> Wanted | None:
        """To be called once for each plan, before it is launched."""
        if plan.admitted:
            self._admit(plan)
        if not (self.proposer or self._given):
            return None
        drafts, depths = np.zeros((2, plan.num_seqs), np.int64)
        room = min(self._max_tokens - plan.num_tokens, self._max_rows - plan.num_samples)
        self._due = {}
        for seq in (np.isin(plan.rows, list(self._given)) & plan.samples).nonzero()[0].tolist() if self._given else ():
            given = self._due[plan.rows.item(seq)] = self._given.pop(plan.rows.item(seq))
            drafts[seq] = min(len(given.draft_token_ids or ()), room)
            room -= drafts.item(seq)
        waits = drafts > 0  # only an engine with a proposer corrects positions on the device
        if self.proposer:
            self.proposer.follow(plan)
            seqs = (self._sampled[plan.rows] & plan.samples).nonzero()[0]
            self._sampled[plan.rows] = plan.samples & ~self._beams[plan.rows]
            drafts[seqs], depths[:] = self._counts(self.proposer, plan, seqs, room), self.proposer.tree.depth
        return Wanted(drafts, depths, waits) if drafts.any() else None

    def plant(self, plan: Plan) -> Forest:
        return Forest(plan, self.proposer.tree if self.proposer else None, self._due, self._max_rows)

    def propose(self, plan: Plan, forest: Forest | None) -> None:
        """Readies the model's next step, whether or not that has drafts."""
        nodes, none, zeros = self.no_drafts
        self._drafts = Drafts(jax.device_put(forest.packed) if forest else nodes, none, self._ahead)
        self._ahead, self.guesses = zeros, None
        if proposer := self.proposer:
            if forest:
                proposer.follow(plan)
            if forest and len(forest.roots):
                tokens, self.guesses = proposer.propose(forest, self._drafts)
                self._drafts = self._drafts._replace(proposed=tokens)
            proposer.forward.drafts = self._drafts

    def given_guesses(self, forest: Forest) -> dict[int, Guesses]:
        """By the place of its parent, each draft that came with its logits."""
        guesses, nodes = {}, forest.nodes
        for place in (nodes.given >= 0).nonzero()[0].tolist():
            if (params := self._due[nodes.rows[place]]).draft_logits is not None:
                row = draft_rows(params.draft_token_ids or (), params.draft_logits)[nodes.depths[place] - 1]
                guesses[place - 1] = Guesses(*jax.device_put((nodes.given[place, None], row[None])))
        return guesses

    def drafts_of(self, forest: Forest) -> Int[np.ndarray, " nodes"]:
        """Waits for the proposer, though not for the model."""
        nodes = forest.nodes
        return np.where(nodes.slots < 0, nodes.given, np.asarray(self._drafts.proposed)[: forest.count])

    def verify(self, picked: Array | None, samples: Samples, earlier: Verdict | None) -> Verdict:
        """After each round of sampling."""
        arguments = self._verify_arguments(picked, earlier.chosen if earlier else self._unsampled, samples)
        verdict, self._sampler.last = self._verify(None, *arguments)
        return verdict

    def settle(self, verdict: Verdict, logits: Array | None) -> None:
        """After the last."""
        if self.proposer:
            self._ahead = verdict.ahead
            self.proposer.forward.compact(verdict.outcome)
            if logits is not None:
                self.proposer.observe(self._drafts, logits)

    def record(self, plan: Plan, forest: Forest, verified: Verified) -> None:
        rows = forest.nodes.rows[forest.roots]
        if (current := self._since[rows] <= plan.number).any():
            accepted = verified.accepted[forest.owners[forest.roots]]
            self.pace.record(rows[current], forest.proposed_sizes[current] - 1, accepted[current])

    def calls(self) -> Iterator[Call]:
        last = self._sampler.last
        yield Call(self._verify, None, self._verify_arguments(None, self._unsampled, Samples(last, last)))
        if self.proposer:
            yield from self.proposer.calls(self.no_drafts)

    def rehearse(self, samples: Samples) -> None:
        self.settle(self.verify(None, samples, None), None)
        if self.proposer:
            self.proposer.rehearse(self.no_drafts)

    def idle_guesses(self) -> Guesses | None:
        return self.proposer.idle_guesses(self.no_drafts) if self.proposer else None

    def _verify_arguments(self, picked: Array | None, chosen: Array, samples: Samples) -> tuple[Any, ...]:
        drafts = self._drafts
        return drafts.nodes, drafts.proposed, chosen if picked is None else picked, chosen, samples, self._sampler.last

    def _admit(self, plan: Plan) -> None:
        for row, request, tokens, *_ in plan.admitted:
            if request.params.draft_token_ids and len(tokens) == len(request.prompt_token_ids):
                self._given[row] = request.params
            else:
                self._given.pop(row, None)
            if self.proposer:
                self._since[row], self._sampled[row] = plan.number, False
                self._beams[row] = request.params.use_beam_search
                self.pace.admit(row)

    def _counts(self, proposer: Proposer, plan: Plan, seqs: np.ndarray, room: int) -> np.ndarray:
        counts = self.pace.counts(plan.rows[seqs], plan.num_tokens)
        if counts.sum() > room:
            # Every row loses its last nodes first, unless a tree is of use only whole.
            caps = np.arange(1, len(proposer.tree))
            cap = int((np.minimum(counts, caps[:, None]).sum(axis=1) <= room).sum())
            counts = counts if proposer.whole else np.minimum(counts, max(cap, 1))
            counts = counts * (np.cumsum(counts) <= room)
        if len(drafting := counts.nonzero()[0]):
            counts[drafting] *= proposer.catch_up(plan.rows[seqs[drafting]], plan.starts[seqs[drafting]])
        return counts
