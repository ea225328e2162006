"""An LLM inference server for NVIDIA GPUs, in JAX and Pallas. Importing it does not start JAX."""

from jaxserve.engine.async_llm import AsyncLLM
from jaxserve.engine.llm import LLM
from jaxserve.errors import (
    CheckpointError,
    EngineAsleepError,
    EngineStoppedError,
    GenerationError,
    InvalidInputError,
    OverloadedError,
)
from jaxserve.params import SamplingParams
from jaxserve.request import CompletionOutput, Logprob, RequestOutput
from jaxserve.watermark import detect_watermark

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "CheckpointError",
    "CompletionOutput",
    "EngineAsleepError",
    "EngineStoppedError",
    "GenerationError",
    "InvalidInputError",
    "Logprob",
    "OverloadedError",
    "RequestOutput",
    "SamplingParams",
    "detect_watermark",
]
