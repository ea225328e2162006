"""What the log says as an engine starts: above all, the device and the kernels that it runs on."""

import logging
import os

import jax

from jaxserve.config import EngineInfo
from jaxserve.runner.step import Runner
from jaxserve.scheduler import State

logger = logging.getLogger("jaxserve")

_NVIDIA_DRIVER = "/dev/nvidiactl"


def show_log() -> None:
    """The kernel path must be seen even by a script that has set up no logging."""
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("jaxserve: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)


def warn_of_unused_gpu() -> None:
    if jax.default_backend() == "cpu" and os.path.exists(_NVIDIA_DRIVER) and os.environ.get("JAX_PLATFORMS") != "cpu":
        logger.warning(
            "This machine has an NVIDIA GPU, but JAX cannot use it, so the model runs on the CPU. Install "
            "jaxserve[cuda13], or jaxserve[cuda12] for a driver older than 580"
        )


def started(info: EngineInfo, runner: Runner, state: State) -> None:
    types = info.dtype + (f" with {info.quantization} weights" if info.quantization else "")
    devices = f"a mesh of {runner.mesh.size} x {info.device}" if runner.mesh else info.device
    logger.info(
        "%s in %s on %s: %s attention, a cache of %d tokens, max_model_len %d; %s",
        *(info.model, types, devices, info.attention, info.kv_cache_tokens, info.max_model_len),
        runner.forward.describe(),
    )
    if host := state.host:
        sizes = len(host.pool.tags) * info.block_size, host.block_pages * info.block_size
        logger.info("The host keeps %d tokens more, in blocks of %d", *sizes)
    if any((config := runner.weights[0].outline.config).windows):
        why = "the model of speculative_config reads them" if config.widest_window else "some layers have none"
        fate = "freed" if info.window else f"kept, since {why}"
        logger.info("Pages behind the sliding window of %d tokens are %s", max(filter(None, config.windows)), fate)
