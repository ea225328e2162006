"""Builds a runner from shapes alone, and fits its cache to the device's memory."""

import logging
import math
from typing import Any

import jax

from jaxserve import models
from jaxserve.config import EncoderInfo, EngineInfo, EngineOptions
from jaxserve.engine import applicable
from jaxserve.errors import InvalidInputError
from jaxserve.models import kinds, streamed
from jaxserve.models.drafts import open_draft
from jaxserve.models.given import open_module
from jaxserve.models.llama import Llama
from jaxserve.models.loading import Unread
from jaxserve.parallel import mesh as meshes
from jaxserve.parallel import weights as sharded
from jaxserve.runner import memory, pinned
from jaxserve.runner.programs import compile_all
from jaxserve.runner.reloading import Reloader
from jaxserve.runner.shares import Shares
from jaxserve.runner.speculative.speculator import most_samples
from jaxserve.runner.step import Runner
from jaxserve.speculation import MAX_DRAFTS
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger("jaxserve")


class Outline:
    """A runner that has only the shapes of its weights and cache."""

    def __init__(self, options: EngineOptions, tokenizer: Tokenizer | None, module: Llama | None = None) -> None:
        self._options = options
        applicable.check_sinks(options)
        source: dict[str, Any] = {"revision": options.revision, "download_dir": options.download_dir}
        config = module.config if module else kinds.load_config(options.model, **source)
        if mesh := meshes.current():
            sharded.check_applicable(options, config, mesh)
        self._wanted_length = config.length(options.max_model_len)
        if options.max_model_len is None and self._wanted_length < config.longest and not module:
            logger.info(
                "max_model_len is %d. It may be up to %d, but then %s RoPE gives short texts other results too",
                *(self._wanted_length, config.longest, config.rope.kind),
            )
        ends = {*config.eos_token_ids, tokenizer.eos_token_id if tokenizer else None}
        self._ends = tuple(sorted(token for token in ends if token is not None and 0 <= token < config.vocab_size))
        gpu = jax.default_backend() == "gpu"
        if options.attention_backend not in ("auto", "xla") and not gpu:
            raise InvalidInputError(f"attention_backend {options.attention_backend!r} needs a GPU, and JAX has none")
        self._max_num_seqs = options.max_num_seqs or (256 if gpu else 32)
        self._sizes = {
            "max_rows": most_samples(options.speculative_config, self._max_num_seqs),
            "max_tokens": options.max_num_batched_tokens or (2048 if gpu else 256),
        }
        target = _open(options, module)
        target = streamed.offloaded(target, options.gpu_weights_percent)
        own = sharded.Split(target, mesh) if mesh else target
        self._model, callers_bytes = own.outline(), memory.bytes_in_use()
        encoder: EncoderInfo | None = getattr(self._model, "encoder_info", None)
        applicable.check_encoder(options, encoder)
        draft: Any = options.speculative_config and open_draft(options.speculative_config, options, target)
        self.unread = [own, sharded.Copied(draft, mesh) if mesh else draft] if draft else [own]
        shares = self._shares = Shares(
            options=options,
            encoder=encoder,
            max_num_images=applicable.max_num_images(options, encoder),
            max_model_len=self._wanted_length,
            max_num_seqs=self._max_num_seqs,
            max_tokens=self._sizes["max_tokens"],
        )
        # What the runner allocates now, as the adapters' slots, shows in the device's own count.
        self.runner = Runner(
            self._model,
            options,
            tokenizer,
            draft=draft and draft.outline(),
            encoder=encoder if shares.cross_fraction or shares.max_num_images else None,
            **self._sizes,
            eos_token_ids=self._ends,
        )
        self.runner.reloader = Reloader(self.runner.weights[0], target.config, mesh)
        self._fit(callers_bytes, memory.guess_step_bytes(self._model.config, **self._sizes))

    def _fit(self, callers_bytes: int, step_bytes: int) -> None:
        """Sizes the pages by a guess of the largest step."""
        options, shares, encoding = self._options, self._shares, self.runner.encoding
        own, encoders = memory.size_of(self._page_shapes(1)), memory.size_of(self._pool_shapes(1))
        arrays = [weights.arrays for weights in self.runner.weights]
        weight_bytes = memory.size_on_device(arrays)
        hosted_bytes = memory.size_of(arrays) - weight_bytes
        adapter_bytes = self.runner.adapters.nbytes if self.runner.adapters else 0
        pinned.check(
            {
                "gpu_weights_percent": hosted_bytes,
                "max_cpu_loras": options.host_loras * adapter_bytes,
                "kv_cache_host_memory_bytes": options.kv_cache_host_memory_bytes,
            }
        )
        self._reserved_bytes = shares.embedded_pages * encoders + adapter_bytes  # an adapter and blocks in transit
        if paging := self.runner.paging:
            cache, pools = self._page_shapes(1)
            self.runner.attach(cache, pools, options.block_size)
            self._reserved_bytes += paging.size(memory.size_of(self.runner.forward.travelling), self._wanted_length)
        self._budget = memory.Budget(
            options=options,
            page_bytes=math.ceil(own + shares.cross_fraction * (encoders - own)),
            most_useful_pages=shares.most_useful_pages,
            callers_bytes=callers_bytes,
        )
        if memory.is_fitted(options):
            self._budget.note_limit()
            if encoding and (programs := compile_all(encoding.encoder_calls())):
                step_bytes += memory.planned_bytes(programs)
        if hosted_bytes:
            hosted, layers = len(self._model.hosted), self._model.config.num_layers
            step_bytes += min(hosted, memory.STREAMED_AT_ONCE) * hosted_bytes // hosted
            logger.info(
                "%d of %d layers (%.1f GiB) are streamed from host memory in every step",
                *(hosted, layers, hosted_bytes / memory.GIB),
            )
        try:
            self._resize(weight_bytes, step_bytes)
        except InvalidInputError:
            if not memory.is_fitted(options):
                raise
            # A guess refuses nothing: ask XLA, unless the weights alone leave too little.
            self._resize(weight_bytes, 0)
            self._resize(weight_bytes, memory.planned_bytes(self.runner.compile(largest_only=True)))

    def _make_pages(self, num_pages: int) -> tuple[Any, Any]:
        """One device's cache, and what the proposer keeps beside it."""
        options, proposer = self._options, self.runner.speculator.proposer
        cache = models.make_cache(
            self._model,
            num_pages=num_pages,
            page_size=options.block_size,
            dtype=options.kv_cache_dtype,
            implementation=options.attention_backend,
        )
        return cache, proposer.make_pools(num_pages) if proposer else None

    def shrink_to_fit(self, step_bytes: int) -> bool:
        """Checks the cache's size against the memory that the weights took, and says whether it had to change."""
        budget, before = self._budget, self._total_pages
        spare = budget.spare(unloaded_bytes=self._reserved_bytes, step_bytes=step_bytes) + memory.ROUNDING_BYTES
        if spare < before * budget.page_bytes:
            self._resize(0, step_bytes)
            logger.warning("Less memory is free than foreseen, so the steps are compiled again for a smaller cache")
        sizes = step_bytes / memory.GIB, self._total_pages * budget.page_bytes / memory.GIB
        logger.info("The largest step needs %.2f GiB, and the cache has %.2f GiB", *sizes)
        return self._total_pages != before

    def info(self) -> EngineInfo:
        options, model = self._options, self._model
        if self._max_model_len < self._wanted_length:
            lengths = self._wanted_length, self._max_model_len
            logger.warning("max_model_len is lowered from the model's %d to the %d tokens of the cache", *lengths)
        return EngineInfo(
            model=options.model,
            dtype=jax.numpy.dtype(model.dtype).name,
            quantization=model.quantization,
            device=jax.local_devices()[0].device_kind,
            attention=self.runner.forward.cache.implementation,
            vocab_size=model.config.vocab_size,
            eos_token_ids=self._ends,
            max_model_len=self._max_model_len,
            max_num_seqs=self._max_num_seqs,
            max_num_batched_tokens=self._sizes["max_tokens"],
            block_size=options.block_size,
            kv_cache_tokens=self.num_pages * options.block_size,
            window=self.runner.window,
            speculative_method=options.speculative_config and options.speculative_config.method,
            max_draft_tokens=0 if options.deterministic else min(MAX_DRAFTS, min(self._sizes.values()) - 1),
            sink_token_length=options.sink_token_length,
            max_loras=options.max_loras * options.enable_lora,
            max_lora_rank=options.max_lora_rank * options.enable_lora,
            hidden_size=model.config.hidden_size,
            deterministic=options.deterministic,
            encoder=self._shares.encoder,
            encoder_pages=self.encoder_pages,
            max_num_images=self._shares.max_num_images,
            max_prompt_embedding_table_size=options.max_prompt_embedding_table_size,
        )

    def _page_shapes(self, num_pages: int) -> Any:
        shapes = jax.eval_shape(lambda: self._make_pages(num_pages))
        return meshes.page_shapes(self.runner.mesh, shapes) if self.runner.mesh else shapes

    def _pool_shapes(self, num_pages: int) -> Any:
        encoding = self.runner.encoding
        return encoding and jax.eval_shape(lambda: encoding.make_pool(num_pages))

    def _resize(self, unloaded_bytes: int, step_bytes: int) -> None:
        unloaded_bytes += self._reserved_bytes
        self._total_pages = self._budget.count_pages(unloaded_bytes=unloaded_bytes, step_bytes=step_bytes)
        self.num_pages, self.encoder_pages = self._shares.split(self._total_pages)
        if self.runner.encoding:
            self.runner.encoding.pool = self._pool_shapes(self.encoder_pages)
        tokens = self.num_pages * self._options.block_size
        self._max_model_len = memory.fitted_length(self._options, self._wanted_length, tokens, self.runner.window)
        cache, pools = self._page_shapes(self.num_pages)
        self.runner.attach(cache, pools, self._max_model_len)


def _open(options: EngineOptions, module: Llama | None) -> Unread:
    if module:
        return open_module(module, dtype=options.dtype, max_model_len=options.max_model_len)
    return kinds.open_model(
        options.model,
        dtype=options.dtype,
        load_format=options.load_format,
        quantization=options.quantization,
        max_model_len=options.max_model_len,
        max_window=options.max_attention_window_size,
        sinks=options.sink_token_length,
        revision=options.revision,
        download_dir=options.download_dir,
    )
