"""Makes the engine of an `LLM` or an `AsyncLLM`, from a checkpoint's name or from a module in memory."""

import copy
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxserve import checks
from jaxserve.config import EngineOptions, engine_options
from jaxserve.engine import intake
from jaxserve.errors import InvalidInputError
from jaxserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxserve.engine.core import Engine
    from jaxserve.models.llama import Llama

type Model = "str | os.PathLike[str] | Llama"

_NOT_READ, _NOT_ITS_OWN = "it is not read from a checkpoint", "its own forward pass would give other logprobs"
_NOT_FOR_A_MODULE = {
    "revision": _NOT_READ,
    "load_format": _NOT_READ,
    "quantization": "give that option to load_model",
    "gpu_weights_percent": "its weights are on the device already",
    "max_attention_window_size": _NOT_ITS_OWN,
    "sink_token_length": _NOT_ITS_OWN,
}


class Opened(NamedTuple):
    engine: "Engine"
    options: EngineOptions
    tokenizer: Tokenizer | None


def open_engine(model: Model, keywords: dict[str, Any]) -> Opened:
    """Beside the options' own values, `tokenizer` may be one of transformers'. Mistakes show before JAX is imported."""
    module, pretrained = None if isinstance(model, str | os.PathLike) else model, None
    if not isinstance(keywords.get("tokenizer"), str | os.PathLike | None):
        pretrained, keywords = keywords["tokenizer"], keywords | {"tokenizer": "an object"}
    elif module is not None and keywords.get("tokenizer") is None:
        keywords = keywords | {"skip_tokenizer_init": True}
    options = engine_options(model if isinstance(model, str | os.PathLike) else "the module", keywords)
    for name, reason in _NOT_FOR_A_MODULE.items() if module is not None else ():
        if getattr(options, name) != getattr(EngineOptions, name):
            raise InvalidInputError(f"{name} cannot be used with a module: {reason}")
    tokenizer = intake.tokenizer_for(options) if pretrained is None else _copied(pretrained)

    from jaxserve.engine.core import Engine
    from jaxserve.parallel import callers
    from jaxserve.parallel import mesh as meshes

    with meshes.apart():
        if module is None:
            return Opened(Engine(options, tokenizer), options, tokenizer)
        options, mesh = callers.choose(module, options, sized="tensor_parallel_size" in keywords)
        with meshes.using(mesh):
            return Opened(Engine(options, tokenizer, module=module), options, tokenizer)


def _copied(pretrained: Any) -> Tokenizer:
    """The engine turns padding and truncation off, and the caller's next call of its own would turn them on again."""
    if not hasattr(pretrained, "backend_tokenizer"):
        checks.refuse("tokenizer", "a hub name, a folder, or a fast tokenizer of transformers", type(pretrained))
    return Tokenizer(copy.deepcopy(pretrained))
