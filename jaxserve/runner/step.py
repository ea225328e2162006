"""Launches plans without waiting for them, and fetches what they gave."""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int32

from jaxserve.config import EngineOptions
from jaxserve.runner import batch
from jaxserve.runner.batch import Layout
from jaxserve.runner.forward import Forward, Weights
from jaxserve.runner.programs import compile_all
from jaxserve.runner.sampler import Needs, Sampler, Scores
from jaxserve.runner.settings import METHODS
from jaxserve.runner.sharing import Sharing
from jaxserve.runner.store import ProgramStore
from jaxserve.scheduler.plan import Plan
from jaxserve.text.tokenizer import Tokenizer

type Logprobs = dict[int, list[tuple[int, float, int]]]


@dataclass(frozen=True, slots=True)
class Launched:
    """A plan that the device has been given."""

    plan: Plan
    tokens: Int32[Array, " padded"]
    scores: Scores | None = None
    logprobs_wanted: Int32[np.ndarray, " samples"] | None = None

    def wait(self) -> tuple[Int32[np.ndarray, " samples"], Logprobs]:
        """What `commit` takes."""
        tokens = np.asarray(self.tokens)[: self.plan.num_samples]
        if self.scores is None or self.logprobs_wanted is None:
            return tokens, {}
        ids, values, ranks = (np.asarray(array).tolist() for array in self.scores)
        return tokens, {
            place: list(zip(ids[place], values[place], [ranks[place], *range(1, top + 1)], strict=False))
            for place, top in enumerate(self.logprobs_wanted.tolist())
            if top >= 0
        }


class Runner:
    """Owns the device's state. It needs a cache, from `attach`, before it can run."""

    forward: Forward

    def __init__(
        self,
        model: Any,
        options: EngineOptions,
        tokenizer: Tokenizer | None,
        *,
        max_rows: int,
        max_tokens: int,
        eos_token_ids: tuple[int, ...],
    ) -> None:
        gpu = jax.default_backend() == "gpu"
        self._weights, self._max_rows = Weights(model), max_rows
        folder = options.compile_cache_dir
        self._store = None if folder is None else ProgramStore(folder, self._weights.structure)
        self._hidden = jax.ShapeDtypeStruct((max_rows, model.config.hidden_size), model.dtype)
        self._token_buckets = batch.token_buckets(max_tokens, gpu=gpu)
        self._sample_buckets = batch.sample_buckets(min(max_rows, max_tokens), gpu=gpu)
        self._sampler = Sampler(
            self._weights,
            self._store,
            max_rows=max_rows,
            vocab_size=model.config.vocab_size,
            known_ids=tokenizer.known_ids if tokenizer else None,
            eos_token_ids=eos_token_ids,
        )

    def attach(self, cache: Any, max_model_len: int) -> None:
        max_pages = -(-max_model_len // cache.page_size)
        self.forward = Forward(self._weights, cache, self._store, max_rows=self._max_rows, max_pages=max_pages)
        self._sharing = Sharing(self._max_rows, cache.page_size)

    def launch(self, plan: Plan) -> Launched:
        sampler, layout = self._sampler, Layout(self._token_buckets.fit(plan.num_tokens), self._max_rows)
        self.forward.set_pages(plan.new_pages)
        if plan.admitted:
            self._sharing.admit(plan)
        hidden, samples = self.forward.run(layout, layout.pack(plan, self._sharing), sampler.last)
        if plan.admitted:  # after the model's launch, so that the device has work meanwhile
            sampler.admit(plan.admitted)
        rows = plan.rows[plan.samples]
        if not len(rows):  # still wait for something, or a long prompt's chunks would all be queued at once
            return Launched(plan, samples.rows)
        needs = sampler.needs(rows, (plan.starts + plan.counts)[plan.samples])
        tokens, scores = sampler.run(self._sample_buckets.fit(len(rows)), needs, hidden, samples)
        for array in (tokens, *(scores or ())):
            array.copy_to_host_async()
        return Launched(plan, tokens, scores, sampler.logprobs_wanted(rows) if scores else None)

    def compile(self, *, largest_only: bool = False) -> list[jax.stages.Compiled]:
        layouts, sizes = self._variants(largest_only)
        calls = self.forward.calls(layouts, self._sampler.last), self._sampler.calls(sizes, self._hidden)
        return compile_all(itertools.chain(*calls))

    def rehearse(self, *, largest_only: bool = False) -> None:
        """Runs each variant on padding alone: a program's first run loads its kernels and records its CUDA graph."""
        layouts, sizes = self._variants(largest_only)
        self.forward.rehearse_pages()
        for layout in layouts:
            hidden, samples = self.forward.run(layout, layout.idle(), self._sampler.last)
        for size, method in itertools.product(sizes, METHODS):
            jax.block_until_ready(self._sampler.run(size, Needs(True, method, True), hidden, samples))

    def _variants(self, largest_only: bool) -> tuple[list[Layout], tuple[int, ...]]:
        largest_first = slice(None, -2 if largest_only else None, -1)
        layouts = [Layout(size, self._max_rows) for size in self._token_buckets.sizes[largest_first]]
        return layouts, self._sample_buckets.sizes[largest_first]
