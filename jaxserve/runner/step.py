"""Launches plans without waiting for them, and fetches what they gave."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int32

from jaxserve.config import EngineOptions
from jaxserve.request import Detail
from jaxserve.runner import batch
from jaxserve.runner.batch import Layout
from jaxserve.runner.forward import Forward, Weights
from jaxserve.runner.pipeline import Chosen, Pipeline
from jaxserve.runner.processors import load_processors
from jaxserve.runner.programs import compile_all
from jaxserve.runner.sampler import Needs, Sampler, Scores, listed_scores
from jaxserve.runner.scoring import PromptScorer, ScoredSlice
from jaxserve.runner.settings import METHODS
from jaxserve.runner.sharing import Sharing
from jaxserve.runner.store import ProgramStore
from jaxserve.scheduler.plan import Plan, Sampled
from jaxserve.text.tokenizer import Tokenizer

# Entries in a slice of the pipeline, and positions in a slice of a prompt.
_GPU_SLICES, _CPU_SLICES = (32, 256), (8, 32)
_NO_PLACES = np.zeros(0, np.int64)


@dataclass(frozen=True, slots=True)
class Launched:
    """A plan that the device has been given."""

    plan: Plan
    tokens: Int32[Array, " padded"]  # or, if the plain sampler did not run, anything of the step to wait for
    scores: Scores | None = None
    logprobs_wanted: Int32[np.ndarray, " samples"] | None = None
    chosen: Sequence[Chosen] = ()
    prompts: Sequence[ScoredSlice] = ()

    def wait(self) -> tuple[Int32[np.ndarray, " samples"], dict[int, Sampled], list[tuple[int, Detail]]]:
        """What `commit_scored` takes."""
        tokens, extras = np.asarray(self.tokens)[: self.plan.num_samples], {}
        if self.scores is not None and self.logprobs_wanted is not None:
            listed = listed_scores(self.scores, self.logprobs_wanted.tolist())
            extras = dict(zip(listed, map(Sampled, listed.values()), strict=True))
        if self.chosen:
            tokens = tokens.copy()
            for chosen in self.chosen:
                chosen.fetch(tokens, extras)
        return tokens, extras, [detail for part in self.prompts for detail in part.fetch()]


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
        self._hidden = jax.ShapeDtypeStruct((max_rows + max_tokens, model.config.hidden_size), model.dtype)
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
        entries, positions = _GPU_SLICES if gpu else _CPU_SLICES
        sizes = {"max_rows": max_rows, "vocab_size": model.config.vocab_size, "size": min(entries, max_rows)}
        processors = load_processors(options.logits_processors or {}, model.config.vocab_size)
        self._pipeline = Pipeline(self._weights, self._store, self._sampler, processors, **sizes)
        self._scorer = PromptScorer(self._weights, self._store, max_rows=max_rows, size=min(positions, max_tokens))

    def attach(self, cache: Any, max_model_len: int) -> None:
        max_pages = -(-max_model_len // cache.page_size)
        hidden = jax.device_put(np.zeros(self._hidden.shape, self._hidden.dtype))
        self.forward = Forward(self._weights, cache, self._store, hidden, max_rows=self._max_rows, max_pages=max_pages)
        self._sharing = Sharing(self._max_rows, cache.page_size)

    def launch(self, plan: Plan) -> Launched:
        forward, sampler, pipeline, scorer = self.forward, self._sampler, self._pipeline, self._scorer
        layout, rows = Layout(self._token_buckets.fit(plan.num_tokens), self._max_rows), plan.rows[plan.samples]
        forward.set_pages(plan.new_pages)
        if plan.copies:
            forward.copy_pages(plan.copies)
        if plan.admitted:
            self._sharing.admit(plan)
            pipeline.admit(plan.admitted, forward)
        packed = layout.pack(plan, self._sharing)
        if len(claimed := pipeline.own(rows) if pipeline.params else _NO_PLACES):
            pipeline.claim(layout.unpack(packed).sample_rows, claimed)
        samples = forward.run(layout, packed, sampler.last)
        if plan.admitted:  # after the model's launch, so that the device has work meanwhile
            sampler.admit(plan.admitted, pipeline.params)
            scorer.admit(plan.admitted)
        prompts = scorer.run(layout.unpack(packed), plan.num_seqs, forward.hidden) if scorer.has_any(plan.rows) else ()
        plain, positions, chosen = rows, (plan.starts + plan.counts)[plan.samples], []
        if len(claimed):
            chosen = pipeline.run(plan, claimed, forward, samples)
            plain, positions = np.delete(rows, claimed), np.delete(positions, claimed)
        if not len(plain):  # still wait for something, or a long prompt's chunks would all be queued at once
            return Launched(plan, samples.rows, None, None, chosen, prompts)
        size, needs = self._sample_buckets.fit(len(rows)), sampler.needs(plain, positions)
        tokens, scores = sampler.run(size, needs, forward.hidden, samples)
        for array in (tokens, *(scores or ())):
            array.copy_to_host_async()
        return Launched(plan, tokens, scores, sampler.logprobs_wanted(rows) if scores else None, chosen, prompts)

    def compile(self, *, largest_only: bool = False) -> list[jax.stages.Compiled]:
        forward, (layouts, sizes) = self.forward, self._variants(largest_only)
        plain = forward.calls(layouts, self._sampler.last), self._sampler.calls(sizes, forward.hidden)
        return compile_all(itertools.chain(*plain, self._pipeline.calls(forward), self._scorer.calls(forward.hidden)))

    def rehearse(self, *, largest_only: bool = False) -> None:
        """Runs each variant on padding alone: a program's first run loads its kernels and records its CUDA graph."""
        forward, (layouts, sizes) = self.forward, self._variants(largest_only)
        forward.rehearse_pages()
        for layout in layouts:
            samples = forward.run(layout, layout.idle(), self._sampler.last)
        for size, method in itertools.product(sizes, METHODS):
            jax.block_until_ready(self._sampler.run(size, Needs(True, method, True), forward.hidden, samples))
        self._pipeline.rehearse(forward, samples)
        self._scorer.rehearse(forward.hidden)

    def _variants(self, largest_only: bool) -> tuple[list[Layout], tuple[int, ...]]:
        largest_first = slice(None, -2 if largest_only else None, -1)
        layouts = [Layout(size, self._max_rows) for size in self._token_buckets.sizes[largest_first]]
        return layouts, self._sample_buckets.sizes[largest_first]
