"""The devices of a replica, and how a program runs on all of them.

Every program runs whole under `shard_map`, so it sees one shard, and has no collective but the model's own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int32

from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.models.cache import Cache

AXIS = "shards"
_KV_HEADS = 2  # the axis of a cache's arrays

_current = ContextVar[Mesh | None]("mesh", default=None)


def show_only(ids: Sequence[int] | None) -> None:
    """Keeps JAX off the other cards, unless it has started already."""
    if ids:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, ids)))


def choose(options: EngineOptions, *, always: bool = False) -> Mesh | None:
    """None for the default device alone, unless a mesh is wanted `always`."""
    show_only(options.gpu_device_ids)
    size, hosts, ids = options.tensor_parallel_size, jax.process_count(), options.gpu_device_ids
    if size % hosts:
        raise InvalidInputError(f"tensor_parallel_size is {size}, which {hosts} hosts cannot share equally")
    each, own = size // hosts, {device.local_hardware_id: device for device in jax.local_devices()}
    if ids and len(ids) != each:
        raise InvalidInputError(
            f"gpu_device_ids names {len(ids)} devices, but a tensor_parallel_size of {size} needs {each} on this host"
        )
    if ids and not own.keys() >= set(ids):
        raise InvalidInputError(f"gpu_device_ids has {min(set(ids) - own.keys())}, but JAX sees only {sorted(own)}")
    by_host = [[own[i] for i in ids]] if ids and hosts == 1 else [jax.local_devices(host) for host in range(hosts)]
    if (fewest := min(map(len, by_host))) < each:
        raise InvalidInputError(
            f"tensor_parallel_size is {size}, but JAX sees {fewest} {jax.default_backend().upper()} "
            f"device{'s' * (fewest > 1)}" + (f" on one of the {hosts} hosts" if hosts > 1 else "")
        )
    devices = [device for its in by_host for device in its[:each]]
    return Mesh(devices, (AXIS,)) if always or devices != jax.local_devices()[:1] else None


@contextlib.contextmanager
def using(mesh: Mesh | None) -> Iterator[None]:
    """Programs that are made here run on the mesh, and arrays that are made here start on one of its devices."""
    token = _current.set(mesh)
    try:
        with jax.default_device(mesh.local_devices[0]) if mesh else contextlib.nullcontext():
            yield
    finally:
        _current.reset(token)


def apart() -> contextlib.AbstractContextManager[None]:
    """Hides the mesh that the caller may have set for its own code, under which JAX runs nothing on another."""
    return jax.set_mesh(None)


def current() -> Mesh | None:
    return _current.get()


def tightest_stats(mesh: Mesh) -> dict[str, int]:
    """The memory of a device as small as the smallest and as full as the fullest. Every host gets the same answer."""
    stats = [device.memory_stats() or {} for device in mesh.local_devices]
    if not all(its.get("bytes_limit") for its in stats):
        return {}
    kib = np.array([(its["bytes_limit"] >> 10, -(-its["bytes_in_use"] >> 10)) for its in stats], np.int32)
    if mesh.is_multi_process:
        kib = from_every_device(mesh, np.array([kib[:, 0].min(), kib[:, 1].max()]))
    return {"bytes_limit": int(kib[:, 0].min()) << 10, "bytes_in_use": int(kib[:, 1].max()) << 10}


def from_every_device(mesh: Mesh, own: Int32[np.ndarray, " values"]) -> Int32[np.ndarray, "devices values"]:
    """Each host's values, once for each of its devices. All hosts must call it together."""
    return np.asarray(_gatherer(mesh)(joined(mesh, 0, lambda _: own[None])))


@functools.cache
def _gatherer(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, split_on(None)))


def split_on(axis: int | None) -> PartitionSpec:
    """None is whole on each device."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS)


def own_shape(array: Any) -> tuple[int, ...]:
    """Of one device's part of an array, or of its shape."""
    sharding = getattr(array, "sharding", None)
    return sharding.shard_shape(array.shape) if isinstance(sharding, NamedSharding) else array.shape


def joined_shape(mesh: Mesh, shard: Any, axis: int | None) -> jax.ShapeDtypeStruct:
    """That of all the devices' shards, end to end."""
    shape = [size * mesh.size if at == axis else size for at, size in enumerate(shard.shape)]
    return jax.ShapeDtypeStruct(shape, shard.dtype, sharding=NamedSharding(mesh, split_on(axis)))


def joined(mesh: Mesh, axis: int | None, shard: Callable[[int], Any]) -> jax.Array:
    """Asks for the shards of this host alone, by their numbers, one at a time."""
    own = [(number, device) for number, device in enumerate(mesh.devices.flat) if device in mesh.local_devices]
    arrays = [jax.device_put(shard(number), device) for number, device in own]
    whole = joined_shape(mesh, arrays[0], axis)
    return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, arrays)


def page_shapes(mesh: Mesh, shard: Any) -> Any:
    """From the shapes of one device's pages to those of all."""
    return _by_kind(lambda leaf, is_cache: joined_shape(mesh, leaf, _KV_HEADS if is_cache else None), shard)


def zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype, device=shape.sharding), shapes)


def placed(mesh: Mesh, arguments: Any) -> Any:
    """The shapes of a program's arguments. What is not on the mesh yet is copied to each device by the call."""

    def shape(leaf: Any, is_cache: bool) -> jax.ShapeDtypeStruct:
        spec = split_on(_KV_HEADS) if is_cache else getattr(getattr(leaf, "sharding", None), "spec", split_on(None))
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=NamedSharding(mesh, spec))

    return _by_kind(shape, arguments)


def on_each(mesh: Mesh, function: Callable[..., Any], shapes: Any, *, own_results: bool) -> Callable[..., Any]:
    """Runs a program's function on each device's shard of arguments that are `placed`.

    A cache among its results is split by KV head. The rest must be the same on every device, unless each has its
    `own_results`, which are then joined on their first axis.
    """
    in_specs = jax.tree.map(lambda shape: shape.sharding.spec, shapes)
    out_specs = split_on(_KV_HEADS), split_on(0 if own_results else None)

    @functools.wraps(function)
    def on_all(variant: Any, *arguments: Any) -> Any:
        structure: Any = None

        def on_one(*shards: Any) -> tuple[dict[int, Any], dict[int, Any]]:
            nonlocal structure
            results, structure = jax.tree.flatten(function(variant, *shards), is_leaf=_is_cache)
            caches = {at: result for at, result in enumerate(results) if _is_cache(result)}
            return caches, {at: result for at, result in enumerate(results) if at not in caches}

        # The kernels do not say which of their results vary between devices.
        caches, rest = jax.shard_map(on_one, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(
            *arguments
        )
        return structure.unflatten(result for _, result in sorted((caches | rest).items()))

    return on_all


def _is_cache(node: Any) -> bool:
    return isinstance(node, Cache)


def _by_kind(function: Callable[[Any, bool], Any], tree: Any) -> Any:
    def on_node(node: Any) -> Any:
        return jax.tree.map(lambda leaf: function(leaf, _is_cache(node)), node)

    return jax.tree.map(on_node, tree, is_leaf=_is_cache)
