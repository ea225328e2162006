"""Launches plans without waiting for them."""

import itertools
import threading
from typing import Any

import jax
import numpy as np

from jaxserve import checks
from jaxserve.config import EncoderInfo, EngineOptions
from jaxserve.parallel import mesh as meshes
from jaxserve.params import MAX_PROCESSORS
from jaxserve.runner import batch, slices
from jaxserve.runner.adapters import AdapterSlots
from jaxserve.runner.batch import Buckets, Layout
from jaxserve.runner.choosing import Chooser
from jaxserve.runner.encoding import Encoding
from jaxserve.runner.forward import Forward, Weights
from jaxserve.runner.guides import Guides
from jaxserve.runner.head import Head
from jaxserve.runner.launched import Launched
from jaxserve.runner.page_memory import PageMemory
from jaxserve.runner.paging import Paging
from jaxserve.runner.pieces import Piecewise
from jaxserve.runner.pipeline import Pipeline
from jaxserve.runner.processors import load_processors
from jaxserve.runner.programs import compile_all
from jaxserve.runner.reloading import Reloader
from jaxserve.runner.riders import Rider
from jaxserve.runner.sampler import Sampler
from jaxserve.runner.scoring import PromptScorer
from jaxserve.runner.sharing import Sharing
from jaxserve.runner.speculative.proposer import Setup
from jaxserve.runner.speculative.speculator import PROPOSERS, Speculator
from jaxserve.runner.split_adapters import SplitSlots
from jaxserve.runner.store import ProgramStore
from jaxserve.scheduler.plan import Plan
from jaxserve.text.tokenizer import Tokenizer

# Entries in a slice of the pipeline, and positions in a slice of a prompt.
_GPU_SLICES, _CPU_SLICES = (32, 256), (8, 32)


class Runner:
    """Owns the device's state. It needs a cache, from `attach`, before it can run."""

    forward: Forward
    page_memory: PageMemory  # these two come from the start
    reloader: Reloader

    def __init__(
        self,
        model: Any,
        options: EngineOptions,
        tokenizer: Tokenizer | None,
        *,
        draft: Any,
        encoder: EncoderInfo | None,
        max_rows: int,
        max_tokens: int,
        eos_token_ids: tuple[int, ...],
    ) -> None:
        """`encoder` is None unless the model's is to be run."""
        gpu = jax.default_backend() == "gpu"
        self._weights, self._max_rows = Weights(model), max_rows
        self.weights = [self._weights, Weights(draft)] if draft else [self._weights]
        folder, config = options.compile_cache_dir, options.speculative_config
        self._store = (
            None if folder is None else ProgramStore(folder, (config, [weights.structure for weights in self.weights]))
        )
        self._hidden = jax.ShapeDtypeStruct((max_rows + max_tokens, model.config.hidden_size), model.dtype)
        self._token_buckets = batch.token_buckets(max_tokens, gpu=gpu)
        self._sample_buckets = batch.sample_buckets(min(max_rows, max_tokens), gpu=gpu)
        entries, positions = _GPU_SLICES if gpu else _CPU_SLICES
        entries, positions = min(entries, max_rows), min(positions, max_tokens)
        if options.deterministic:
            entries = positions = slices.GPU_SLICE if gpu else slices.CPU_SLICE
            self._sample_buckets = Buckets((entries,))
        self._head = Head(self._weights, self._store, {entries, positions})
        self._pass = Piecewise if options.deterministic else Forward
        self._sampler = (slices.SlicedSampler if options.deterministic else Sampler)(
            self._weights,
            self._store,
            max_rows=max_rows,
            vocab_size=model.config.vocab_size,
            known_ids=tokenizer.known_ids if tokenizer else None,
            eos_token_ids=eos_token_ids,
        )
        sizes = {"max_rows": max_rows, "vocab_size": model.config.vocab_size, "size": entries}
        sources = (options.logits_processors or {}) | getattr(model, "logits_processors", {})
        checks.items("logits_processors, with the model's own,", sources, MAX_PROCESSORS)
        processors = self.processors = load_processors(sources, model.config.vocab_size)
        self._pipeline = Pipeline(
            self._head, self._store, self._sampler, processors, **sizes, one_width=options.deterministic
        )
        self._scorer = PromptScorer(self._head, max_rows=max_rows, size=positions)
        self.guides, proposer = Guides(model.config.vocab_size, eos_token_ids), None
        if config:
            setup = Setup(
                config=config,
                options=options,
                target=self._weights,
                draft=self.weights[1] if draft else None,
                sampler=self._sampler,
                store=self._store,
                max_rows=max_rows,
                max_tokens=max_tokens,
                sample_buckets=self._sample_buckets,
                row_buckets=batch.sample_buckets(-(-min(max_rows, max_tokens) // 2), gpu=gpu),
            )
            proposer = PROPOSERS[config.method](setup)
        # Rows can do without the pages behind it.
        self.window: int | None = None if proposer and proposer.rereads else model.config.widest_window
        self.speculator = Speculator(proposer, self._sampler, self._store, max_rows=max_rows, max_tokens=max_tokens)
        slots = {"max_loras": options.max_loras, "max_rank": options.max_lora_rank, "max_rows": max_rows}
        self.mesh = meshes.current()
        kind = SplitSlots if self.mesh else AdapterSlots
        self.adapters = kind(model, self._store, **slots) if options.enable_lora else None
        self.encoding: Encoding | None = None
        if encoder or options.max_prompt_embedding_table_size:
            self.encoding = Encoding(
                self._weights, self._store, options, encoder, max_rows=max_rows, max_tokens=max_tokens
            )
        self.riders: list[Rider] = [rider for rider in (self.adapters, self.encoding) if rider]
        self.paging = Paging(self._store, options, max_tokens) if options.moves_pages else None
        parts = self._sampler, self._pipeline, self.guides, self.speculator, self._sample_buckets
        self._chooser = slices.SlicedChooser(self._head, *parts) if options.deterministic else Chooser(*parts)

    def attach(self, cache: Any, pools: Any, max_model_len: int) -> None:
        sizes: dict[str, Any] = {"max_rows": self._max_rows, "max_pages": -(-max_model_len // cache.page_size)}
        sizes["slides"] = self.window is not None
        hidden = jax.device_put(np.zeros(self._hidden.shape, self._hidden.dtype))
        if proposer := self.speculator.proposer:
            self.forward = proposer.attach(cache, pools, hidden, self.speculator.no_drafts, **sizes)
        else:
            self.forward = self._pass(self._weights, cache, self._store, hidden, **sizes)
        self.forward.riders = self.riders
        if self.paging:
            self.paging.forward = self.forward
        self._sharing = Sharing(self._max_rows, cache.page_size)

    def launch(self, plan: Plan) -> Launched:
        if self.mesh is None:
            return self._launch(plan)
        with meshes.using(self.mesh):
            return self._launch(plan)

    def _launch(self, plan: Plan) -> Launched:
        forward, sampler, pipeline, scorer = self.forward, self._sampler, self._pipeline, self._scorer
        forward.set_pages(plan.new_pages)
        if plan.copies:
            forward.copy_pages(plan.copies)
        if plan.heirs:
            forward.copy_texts(plan.heirs)
        if plan.admitted:
            self._sharing.admit(plan)
            pipeline.admit(plan.admitted, forward)
        for rider in self.riders:
            rider.prepare(plan)
        forest = self.speculator.plant(plan) if plan.lookahead else None
        layout = Layout(self._token_buckets.fit((forest or plan).num_tokens), self._max_rows)
        packed = forest.pack_step(layout, self._sharing) if forest else layout.pack(plan, self._sharing)
        rows, positions = plan.rows[plan.samples], (plan.starts + plan.counts)[plan.samples]
        if forest:
            rows, positions = rows[forest.owners], positions[forest.owners]
        plain = pipeline.leaves(rows)
        if pipeline.params:
            pipeline.claim(layout.unpack(packed).sample_rows, (~plain).nonzero()[0])
        if forest:
            self._admit(plan)
            forest.order(layout.unpack(packed).sample_rows[: len(rows)], ~plain | sampler.has_state(rows, positions))
        self.speculator.propose(plan, forest)
        samples = forward.run(layout, packed, sampler.last)
        if not forest:  # after the model's launch, so that the device has work meanwhile
            self._admit(plan)
        prompts = scorer.run(layout.unpack(packed), plan.num_seqs, forward.hidden) if scorer.has_any(plan.rows) else ()
        # With no samples, still wait for something, or a long prompt's chunks would all be queued at once.
        launched = Launched(plan=plan, forest=forest, tokens=samples.rows, prompts=prompts)
        if len(rows):
            self._chooser.run(launched, forward, samples, rows, positions, plain)
        else:  # asked for later, it might queue behind pages that wait for the next step
            samples.rows.copy_to_host_async()
        return launched

    def compile(self, *, largest_only: bool = False, stop: threading.Event | None = None) -> list[jax.stages.Compiled]:
        forward, speculator, (layouts, sizes) = self.forward, self.speculator, self._variants(largest_only)
        calls = (
            forward.calls(layouts, self._sampler.last),
            speculator.calls(),
            self._sampler.calls(sizes, forward.hidden, speculator.idle_guesses()),
            self._sampler.tables.calls(),
            self._pipeline.calls(forward),
            self._head.calls(forward.hidden),
            *(rider.calls() for rider in self.riders),
            self.paging.calls() if self.paging else (),
        )
        return compile_all(itertools.chain(*calls), stop)

    def rehearse(self, *, largest_only: bool = False) -> None:
        """Runs each variant on padding alone, so that no request pays for a first use, in time or in memory.

        On a GPU, a first run loads the kernels. With a Pallas call among them, only the second records the CUDA graph.
        """
        for _ in range(2 if jax.default_backend() == "gpu" and not largest_only else 1):
            self._run_each(largest_only)

    def _run_each(self, largest_only: bool) -> None:
        forward, (layouts, sizes) = self.forward, self._variants(largest_only)
        forward.rehearse_pages()
        if self.paging:
            self.paging.rehearse()
        for rider in self.riders:
            rider.rehearse()
        for layout in layouts:
            samples = forward.run(layout, layout.idle(), self._sampler.last)
        self.speculator.rehearse(samples)
        self._sampler.rehearse(sizes, forward.hidden, samples, self.speculator.idle_guesses())
        self._sampler.tables.rehearse()
        self._pipeline.rehearse(forward, samples)
        self._scorer.rehearse(forward.hidden)

    def _admit(self, plan: Plan) -> None:
        if plan.admitted:
            self._sampler.admit(plan.admitted, self._pipeline.seeds)
            self._scorer.admit(plan.admitted)
            self.guides.admit(plan)

    def _variants(self, largest_only: bool) -> tuple[list[Layout], tuple[int, ...]]:
        largest_first = slice(None, -2 if largest_only else None, -1)
        layouts = [Layout(size, self._max_rows) for size in self._token_buckets.sizes[largest_first]]
        return layouts, self._sample_buckets.sizes[largest_first]
