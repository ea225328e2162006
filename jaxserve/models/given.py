"""A module that the caller has in memory, as a model whose weights are still to come."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.models.llama import Llama
from jaxserve.models.loading import Unread, check_options
from jaxserve.models.streamed import is_hosted
from jaxserve.models.vision.tower import SeeingLlama, Tower


@dataclass(frozen=True, kw_only=True)
class Given(Unread):
    """It has shapes alone, so it keeps none of the caller's arrays alive. They come as any later weights do."""

    shapes: Mapping[str, Any]  # by the names of `llama.layout`
    tower: Tower | None

    def outline(self) -> Llama:
        place = self._placer()
        language = Llama(self.config, {name: place(name, x) for name, x in self.shapes.items()}, self.quantization)
        return language if self.tower is None else SeeingLlama(language, self.tower)


def check_module(module: Any) -> None:
    if type(module) not in (Llama, SeeingLlama):  # a subclass's own code would not be run
        checks.refuse("model", "a hub name, a folder, or a module from jaxserve.models.load_model", type(module))


def check_array(name: str, array: Any) -> None:
    if isinstance(array, jax.core.Tracer):
        raise InvalidInputError(f"{name} is being traced: give the weights outside jax.jit")
    if not isinstance(array, jax.Array) or is_hosted(array):
        raise InvalidInputError(f"{name} must be a JAX array on a device: use jax.device_put")
    if array.is_deleted():
        raise InvalidInputError(f"{name} has been deleted or donated: give the arrays that the last step returned")
    if not array.is_fully_addressable:
        raise InvalidInputError(f"{name} is spread over several hosts, which is not supported")


def open_module(module: Llama, *, dtype: DTypeLike, max_model_len: int | None) -> Given:
    """Its RoPE stays as it was set, so the engine computes what the module does."""
    check_options(dtype, "auto")
    own = module.embedding.dtype  # `module.dtype` does not follow a cast
    served = jnp.dtype(own if dtype == "auto" else dtype)
    if module.quantization and served != own:
        raise InvalidInputError(f"dtype is {served}, but the module was quantised for {own}")

    def shape(array: Any) -> jax.ShapeDtypeStruct:
        keeps_type = module.quantization or not array.ndim  # as a scale of the cache does
        return jax.ShapeDtypeStruct(array.shape, array.dtype if keeps_type else served)

    shapes = {
        weight_name(path): jax.tree.map(shape, variable.get_value())
        for path, variable in nnx.to_flat_state(nnx.state(module))
        if path[0] != "tower"
    }
    tower = jax.tree.map(shape, module.tower) if isinstance(module, SeeingLlama) else None
    config = replace(module.config.limited(max_model_len), rope=module.config.rope)
    return Given(config, served, module.quantization, None, shapes=shapes, tower=tower)


def weight_name(path: tuple[Any, ...]) -> str:
    """From a variable's path in a Llama to its name in `llama.layout`."""
    return ".".join(map(str, path)).removeprefix("layers.").removesuffix(".weight")


def named_arrays(weights: Any) -> dict[str, Any]:
    """The arrays of a module or its state by their paths, in the order of `jax.tree.leaves`."""
    state = nnx.state(weights) if isinstance(weights, nnx.Module) else weights
    if not isinstance(state, Mapping):
        checks.refuse("weights", "a module or its nnx.state", type(weights))
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.State(state)))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
