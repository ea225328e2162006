"""Makes and frees the arrays that have pages: the cache, and the proposer's and the encoder's pools."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, Sharding

from jaxserve.parallel import mesh as meshes
from jaxserve.runner.encoding import Encoding
from jaxserve.runner.forward import Forward
from jaxserve.runner.memory import size_of


class PageMemory:
    """It is made while their owners have shapes in their place, as they have again after `free`."""

    def __init__(self, forward: Forward, encoding: Encoding | None) -> None:
        self._forward, self._encoding = forward, encoding
        self._shapes, mesh = self._held(), meshes.current()
        whole = mesh and NamedSharding(mesh, meshes.split_on(None))
        self._makers = [
            _maker(shape.shape, shape.dtype, shape.sharding or whole, jax.config.jax_default_device)
            for shape in jax.tree.leaves(self._shapes)
        ]
        self.nbytes = size_of(self._shapes)  # on each device
        self.taken = False

    def take(self) -> None:
        """Compiles nothing. If it raises, it has kept nothing."""
        arrays: list[jax.Array] = []
        try:
            for make in self._makers:
                arrays.append(make())
            jax.block_until_ready(arrays)
        except BaseException:  # the traceback would keep them
            for array in arrays:
                array.delete()
            raise
        self._install(jax.tree.unflatten(jax.tree.structure(self._shapes), arrays))
        self.taken = True

    def free(self) -> None:
        """Waits for the step in flight, so that the memory is back when it returns."""
        arrays = jax.block_until_ready(jax.tree.leaves(self._held()))
        self.taken = False
        self._install(self._shapes)
        for array in arrays:
            array.delete()

    def _held(self) -> tuple[Any, Any, Any]:
        return self._forward.cache, self._forward.pools, self._encoding and self._encoding.pool

    def _install(self, arrays: tuple[Any, Any, Any]) -> None:
        self._forward.cache, self._forward.pools, encoded = arrays
        if self._encoding:
            self._encoding.pool = encoded


@functools.cache
def _maker(shape: tuple[int, ...], dtype: jnp.dtype, sharding: Sharding | None, _: Any) -> Callable[[], jax.Array]:
    """With no sharding it is for the default device, which the last argument names."""
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding).lower().compile()
