"""From a step's hidden states to its tokens: the masks, the two samplers and the verifier, in their order."""

import numpy as np
from jaxtyping import Bool, Int

from jaxserve.runner.batch import Buckets
from jaxserve.runner.forward import Forward, Samples
from jaxserve.runner.guides import Guides, Masks
from jaxserve.runner.launched import Launched
from jaxserve.runner.pipeline import Chosen, Pipeline, Step
from jaxserve.runner.sampler import Sampler
from jaxserve.runner.speculative.speculator import Speculator

type Rows = Int[np.ndarray, " samples"]


class Chooser:
    def __init__(
        self, sampler: Sampler, pipeline: Pipeline, guides: Guides, speculator: Speculator, buckets: Buckets
    ) -> None:
        self._sampler, self._pipeline, self._guides, self._speculator = sampler, pipeline, guides, speculator
        self._buckets = buckets
        self._unread: Launched | None = None  # the last guided step, whose tokens the guides have not seen

    def run(
        self,
        launched: Launched,
        forward: Forward,
        samples: Samples,
        rows: Rows,
        positions: Rows,
        plain: Bool[np.ndarray, " samples"],
    ) -> None:
        """Completes `launched`. The samples that are not `plain` are the pipeline's."""
        sampler, speculator, forest = self._sampler, self._speculator, launched.forest
        size, observed = self._buckets.fit(len(rows)), bool(forest and speculator.observes)
        needs = sampler.needs(rows[plain], positions[plain]) if plain.any() else None
        guided = self._guides.any_of(rows)
        if needs and size <= sampler.few_rows and plain.all() and not (forest or guided or needs.adjust or needs.score):
            launched.tokens = sampler.head_and_pick(size, needs.method, forward.hidden, samples)
            launched.tokens.copy_to_host_async()
            return
        logits = allowed = sampler.head(size, forward.hidden) if needs or observed else None
        # From here the host may wait for the step before, while the device has the model's pass to run.
        masks = self._masks(launched, size, rows) if guided else None
        if masks is not None and logits is not None:
            allowed = sampler.mask(logits, masks)

        step = None if plain.all() else self._pipeline_step(launched, rows, positions, masks)
        chosen: list[Chosen] = []
        tokens = verdict = None
        for due in forest.rounds() if forest else (np.True_,):
            if step:
                chosen += self._pipeline.run(step, (due & ~plain).nonzero()[0], forward, samples)
            if needs and allowed is not None and (due & plain).any():
                tokens = launched.tokens = sampler.pick(needs, allowed, samples, speculator.guesses)
            if forest:
                verdict = speculator.verify(tokens, samples, verdict)
                samples = verdict.samples
        if verdict:
            tokens, launched.tokens = verdict.chosen, verdict.outcome
        launched.chosen = chosen
        if needs and needs.score and logits is not None and tokens is not None:
            launched.scores, launched.logprobs_wanted = sampler.score(logits, tokens), sampler.logprobs_wanted(rows)
        for array in (launched.tokens, *(launched.scores or ())):
            array.copy_to_host_async()
        if verdict:
            speculator.settle(verdict, logits if observed else None)

    def _masks(self, launched: Launched, size: int, rows: Rows) -> Masks:
        if before := self._unread:
            self._guides.advance(before.plan, before.token_rows().tolist(), before.wait().tokens.tolist())
        self._unread, launched.guided, forest = launched, True, launched.forest
        if not forest:
            return self._guides.masks(size, rows.tolist(), range(len(rows)), [-1] * len(rows))
        drafts = self._speculator.drafts_of(forest)
        return self._guides.masks(size, rows.tolist(), forest.nodes.parents.tolist(), drafts.tolist())

    def _pipeline_step(self, launched: Launched, rows: Rows, positions: Rows, masks: Masks | None) -> Step:
        plan, forest = launched.plan, launched.forest
        previous = plan.tokens[np.cumsum(plan.counts) - 1][plan.samples]
        if not forest:
            return Step(rows, positions, previous, masks, {})
        return Step(rows, positions, previous[forest.owners], masks, self._speculator.given_guesses(forest))
