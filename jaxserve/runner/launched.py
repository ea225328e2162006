"""A step that the device has been given, and how its results come back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int, Int32

from jaxserve.request import Detail
from jaxserve.runner.pipeline import Chosen
from jaxserve.runner.sampler import Scores, listed_scores
from jaxserve.runner.scoring import ScoredSlice
from jaxserve.runner.speculative import verify
from jaxserve.runner.speculative.nodes import Forest
from jaxserve.scheduler.plan import Plan, Sampled, Verified


class Results(NamedTuple):
    """What `commit_scored` takes."""

    tokens: Int32[np.ndarray, " tokens"]
    extras: dict[int, Sampled]
    prompts: list[tuple[int, Detail]]
    verified: Verified | None


@dataclass(slots=True, kw_only=True)
class Launched:
    plan: Plan
    forest: Forest | None
    # The plain sampler's, or the verifier's outcome. If neither ran, anything of the step to wait for.
    tokens: Int32[Array, "..."]
    prompts: Sequence[ScoredSlice]
    scores: Scores | None = None
    logprobs_wanted: Int32[np.ndarray, " samples"] | None = None
    chosen: Sequence[Chosen] = ()
    guided: bool = False
    _results: Results | None = None

    def wait(self) -> Results:
        self._results = self._results or self._fetch()
        return self._results

    def token_rows(self) -> Int[np.ndarray, " tokens"]:
        rows, verified = self.plan.rows[self.plan.samples], self.wait().verified
        return np.repeat(rows, verified.accepted + 1) if verified else rows

    def _fetch(self) -> Results:
        fetched, extras = np.asarray(self.tokens), {}
        tokens = fetched[0] if self.forest else fetched[: self.plan.num_samples]
        if self.scores is not None and self.logprobs_wanted is not None:
            listed = listed_scores(self.scores, self.logprobs_wanted.tolist())
            extras = dict(zip(listed, map(Sampled, listed.values()), strict=True))
        if self.chosen:
            tokens = tokens.copy()
            for chosen in self.chosen:
                chosen.fetch(tokens, extras)
        prompts = [detail for part in self.prompts for detail in part.fetch()]
        if not self.forest:
            return Results(tokens, extras, prompts, None)
        places, verified = verify.read(self.forest, fetched)
        extras = {index: extras[place] for index, place in enumerate(places.tolist()) if place in extras}
        return Results(fetched[0, places], extras, prompts, verified)
