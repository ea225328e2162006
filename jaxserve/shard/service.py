"""The eight calls of `generate.v3`. One thread makes them all."""

import gc

import jax
import numpy as np

from jaxserve.adapters import Base, read_adapter
from jaxserve.config import EngineOptions
from jaxserve.engine import applicable, intake
from jaxserve.engine.start import start
from jaxserve.errors import EngineStoppedError, InvalidInputError
from jaxserve.frontends.tgi.options import TgiOptions
from jaxserve.models.kinds import open_model
from jaxserve.parallel import mesh as meshes
from jaxserve.parallel.weights import check_applicable
from jaxserve.runner import memory
from jaxserve.shard import generate_pb2 as pb
from jaxserve.shard import warmup
from jaxserve.shard.batches import Batches


class Service:
    """The checkpoint and its adapters are checked at once. Its weights load in `Warmup`, while the programs compile."""

    def __init__(self, options: EngineOptions, tgi: TgiOptions, path: str) -> None:
        self._options, self._tgi, self._path = options, tgi, path
        self._tokenizer = intake.require(intake.tokenizer_for(options), "a shard")
        source = {name: getattr(options, name) for name in ("revision", "download_dir", "load_format", "quantization")}
        unread = open_model(options.model, dtype=options.dtype, **source)
        self._dtype, encoder = unread.dtype, getattr(unread.outline(), "encoder_info", None)
        if encoder and encoder.kind == "whisper":
            raise InvalidInputError("a Whisper cannot be served with --shard-uds-path: TGI's router sends no audio")
        applicable.check_encoder(options, encoder)
        if mesh := meshes.choose(options):  # now, and not in the router's Warmup
            check_applicable(options, unread.config, mesh)
        self._adapters = {
            name: read_adapter(path, Base.of(unread.config, options.max_lora_rank), download_dir=options.download_dir)
            for name, path in (options.lora_modules or {}).items()
        }
        # The router's prefix cache goes by tokens alone. It knows nothing of an adapter or of an encoder's input.
        self._shares_prefixes = options.enable_prefix_caching and not (options.enable_lora or encoder)
        self._warmed: Batches | None = None
        self._sizes: tuple[EngineOptions, int] | None = None  # what it was warmed for

    def ServiceDiscovery(self, call: pb.ServiceDiscoveryRequest) -> pb.ServiceDiscoveryResponse:
        return pb.ServiceDiscoveryResponse(urls=[f"unix://{self._path}"])

    def Info(self, call: pb.InfoRequest) -> pb.InfoResponse:
        return pb.InfoResponse(
            dtype=f"torch.{self._dtype.name}",
            device_type="cuda" if memory.on_gpu() else jax.default_backend(),
            support_chunking=True,
            use_prefix_caching=self._shares_prefixes,
            attention_impl="paged",
            block_size=self._options.block_size,
        )

    def Health(self, call: pb.HealthRequest) -> pb.HealthResponse:
        jax.device_put(np.zeros(1, np.float32)).block_until_ready()
        return pb.HealthResponse()

    def Warmup(self, call: pb.WarmupRequest) -> pb.WarmupResponse:
        """A router that restarts with the same limits finds the weights, the cache and the programs ready."""
        sizes = warmup.engine_options(self._options, call), call.max_prefill_tokens
        if self._warmed is None or sizes != self._sizes:
            self._start(*sizes)
            self._sizes = sizes
        self._batches.clear(None)
        return warmup.prove(self._batches, self._tokenizer, call, self._tgi.max_input_tokens)

    def Prefill(self, call: pb.PrefillRequest) -> pb.PrefillResponse:
        return self._batches.prefill(call)

    def Decode(self, call: pb.DecodeRequest) -> pb.DecodeResponse:
        return self._batches.decode(call)

    def FilterBatch(self, call: pb.FilterBatchRequest) -> pb.FilterBatchResponse:
        return pb.FilterBatchResponse(batch=self._batches.filter(call.batch_id, call.request_ids))

    def ClearCache(self, call: pb.ClearCacheRequest) -> pb.ClearCacheResponse:
        if self._warmed is not None:
            self._warmed.clear(call.id if call.HasField("id") else None)
        return pb.ClearCacheResponse()

    @property
    def is_warm(self) -> bool:
        return self._warmed is not None

    def _start(self, options: EngineOptions, max_prefill_tokens: int) -> None:
        self._warmed = None
        gc.unfreeze()
        gc.collect()  # memory is measured without the last Warmup's weights and cache
        gc.disable()  # collections would take a quarter of the time that lowering takes
        try:
            runner, info = start(options, self._tokenizer, warm=True)
            if slots := runner.adapters:
                slots.source = {one.digest: slots.stage(one) for one in self._adapters.values()}.__getitem__
            digests = {name: one.digest for name, one in self._adapters.items()}
            self._warmed = Batches(runner, info, self._tokenizer, self._tgi, digests, max_prefill_tokens)
        finally:
            gc.enable()
        # Compiling leaves so many objects that a full collection would hold up a step.
        gc.collect()
        gc.freeze()

    @property
    def _batches(self) -> Batches:
        if self._warmed is None:
            raise EngineStoppedError("the shard has no cache until a Warmup has succeeded")
        return self._warmed
