"""Models as Flax NNX modules, with what a generation loop needs around them. `docs/models.md` is the manual."""

from jaxserve.models.batch import make_batch
from jaxserve.models.cache import make_cache
from jaxserve.models.config import ModelConfig
from jaxserve.models.differentiable import hidden_states, token_logprobs
from jaxserve.models.kinds import load_config, load_model
from jaxserve.models.sampling import sample

__all__ = [
    "ModelConfig",
    "hidden_states",
    "load_config",
    "load_model",
    "make_batch",
    "make_cache",
    "sample",
    "token_logprobs",
]
