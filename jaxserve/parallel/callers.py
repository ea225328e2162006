"""Chooses the devices for a module that the caller has on devices, or on a mesh, of its own."""

import logging
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.models.given import check_array, check_module, named_arrays
from jaxserve.parallel import mesh as meshes
from jaxserve.parallel import rules

logger = logging.getLogger("jaxserve")


def choose(module: Any, options: EngineOptions, *, sized: bool) -> tuple[EngineOptions, Mesh | None]:
    """The module's own devices, unless the options name others or ask for more. With none `sized`, all that can."""
    check_module(module)
    if jax.process_count() > 1:
        raise InvalidInputError("a module cannot be served on several hosts")
    devices = _devices_of(module)
    if not sized:
        most = len(options.gpu_device_ids or devices)
        size = most if options.gpu_device_ids else max(rules.sizes(module.config, module.quantization, most))
        if size < most:
            logger.warning("The model's shape lets only %d of the module's %d devices share it", size, most)
        options = replace(options, tensor_parallel_size=size)
    if options.gpu_device_ids or options.tensor_parallel_size > len(devices):
        return options, meshes.choose(options)
    used = devices[: options.tensor_parallel_size]
    is_default = used == jax.local_devices()[:1] and jax.config.jax_default_device is None
    return options, None if is_default else Mesh(used, (meshes.AXIS,))


def _devices_of(module: Any) -> list[jax.Device]:
    """In the order of the caller's mesh, whose neighbours are the best connected."""
    found: list[jax.Device] = []
    for name, array in named_arrays(module).items():
        check_array(name, array)
        own = array.sharding.mesh.devices.flat if isinstance(array.sharding, NamedSharding) else array.devices()
        found = max(found, list(own), key=len)
    return found
