"""Puts a caller's device arrays in place of the runner's weights.

The runner always has a copy of its own, so the caller may donate or delete what it gave. A weight is freed before its
successor is made, so an update needs little memory. Each is cast and cut on the caller's devices, whatever its layout
there, and each of the runner's devices then takes its shard from the nearest of them.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding
from jaxtyping import Array

from jaxserve.errors import InvalidInputError
from jaxserve.models.config import DTYPES, ModelConfig
from jaxserve.models.families import FAMILIES
from jaxserve.models.given import check_array, named_arrays, weight_name
from jaxserve.models.streamed import is_hosted
from jaxserve.parallel import mesh as meshes
from jaxserve.parallel import rules
from jaxserve.runner.forward import Weights

# What a module's arrays do not show, and changes its results.
_SETTINGS = ("model_type", "num_layers", "num_heads", "num_kv_heads", "rms_norm_eps", "rope")


class _Cut(NamedTuple):
    """How the caller's weight becomes the runner's."""

    shape: tuple[int, ...]  # the caller's
    dtype: np.dtype  # the runner's
    axis: int | None  # None if each device has all of it
    spans: tuple[tuple[tuple[int, int], ...], ...] = ()  # for each shard, its runs of that axis


class _Form(NamedTuple):
    """How a caller's array lies in memory."""

    dtype: np.dtype
    sharding: Sharding
    order: Layout | None  # of its axes; None for the usual one, which the steps are compiled for


class Checked(NamedTuple):
    """One weight that fits, and what makes its shards with no further compile."""

    name: str
    array: Array  # the caller's own
    cutter: Callable[[Array], Sequence[Array]]


class Reloader:
    def __init__(self, weights: Weights, config: ModelConfig, mesh: Mesh | None) -> None:
        """`weights` are still shapes. `config` is the whole model's, and not a shard's."""
        self._weights, self._config, self._mesh = weights, config, mesh
        self._shapes, self._device = list(weights.arrays), jax.device_put(np.zeros(0)).device
        self.loaded = True  # false after `discard`, and after a `write` that failed

    def begin(self, module: Any) -> None:
        """Takes the first weights, and compiles for later ones of their layout in float32 or in the served type."""
        checked = self.check(module, "a module")
        self.write(checked)
        if not self._weights.outline.quantization:
            kinds = [(self._cuts[name], _form_of(array)) for name, array, _ in checked]
            _compile_cutters((cut, form._replace(dtype=np.dtype(t))) for cut, form in kinds for t in (cut.dtype, "f4"))

    def check(self, given: Any, call: str = "update_weights") -> list[Checked]:
        """Does all that can be done while the old weights serve, and raises unless the new ones fit. For any thread."""
        self.check_supported(call)
        arrays, cuts = named_arrays(given), self._cuts
        self._check_settings(given)
        for problem, names in (("lack", cuts.keys() - arrays.keys()), ("have an unknown", arrays.keys() - cuts.keys())):
            if names:
                more = f", and {len(names) - 1} more" * (len(names) > 1)
                raise InvalidInputError(f"the weights {problem} {min(names)!r}{more}{self._hint()}")
        for name, cut in cuts.items():
            _check_fit(name, arrays[name], cut)
        jax.block_until_ready(arrays)  # if the step that makes them has failed, it shows here
        keys = {name: (cut, _form_of(arrays[name])) for name, cut in cuts.items()}
        _compile_cutters(keys.values())
        return [Checked(name, arrays[name], _cutter(*key)) for name, key in keys.items()]

    def check_again(self, checked: Sequence[Checked]) -> None:
        """Another thread or task may have donated them while the update waited for its turn."""
        for name, array, _ in checked:
            check_array(name, array)

    def write(self, checked: Sequence[Checked]) -> None:
        """Returns once the caller's arrays have been read. If it raises, no weights are left: a mix must not serve."""
        try:
            for index, (name, array, cutter) in enumerate(checked):
                self._free(index)
                placed = self._placed(cutter(_normalised(array)), self._cuts[name])
                self._weights.arrays[index] = jax.block_until_ready(placed)
        except BaseException:
            self.discard()
            raise
        self.loaded = True

    def discard(self) -> None:
        self.loaded = False
        for index in range(len(self._shapes)):
            self._free(index)

    def check_supported(self, call: str) -> None:
        if self._config.model_type not in FAMILIES:  # `load_model` gives no such module
            raise InvalidInputError(f"{call} cannot be used with an encoder-decoder model")
        if any(map(is_hosted, self._shapes)):
            raise InvalidInputError(f"{call} cannot be used with gpu_weights_percent below 1")
        if self._mesh and self._mesh.is_multi_process:
            raise InvalidInputError(f"{call} cannot be used on several hosts")
        if self._mesh and self._weights.outline.quantization:
            raise InvalidInputError(f"{call} cannot be used with quantization on a mesh of devices")

    @functools.cached_property
    def _cuts(self) -> dict[str, _Cut]:
        return {name: self._cut(name, shape) for name, shape in named_arrays(self._weights.outline).items()}

    def _cut(self, name: str, joined: jax.ShapeDtypeStruct) -> _Cut:
        spec = getattr(joined.sharding, "spec", ())
        if self._mesh is None or meshes.AXIS not in spec:
            return _Cut(joined.shape, joined.dtype, None)
        axis, count = tuple(spec).index(meshes.AXIS), self._mesh.size
        stack = [rules.Section(joined.shape[axis], joined.shape[axis] // count)]
        if (projection := weight_name((name,)).partition(".")[2].removesuffix(".bias")) in rules.BY_OUTPUTS:
            stack = rules.sections(projection, self._config, self._weights.outline.config)
        shape = (*joined.shape[:axis], sum(section.whole for section in stack), *joined.shape[axis + 1 :])
        spans = tuple(tuple((run.start, run.stop) for run in rules.spans(stack, i, count)) for i in range(count))
        return _Cut(shape, joined.dtype, axis, spans)

    def _placed(self, shards: Sequence[Array], cut: _Cut) -> Array:
        if self._mesh is None:
            return _copy_on(self._device, shards[0])
        devices = self._mesh.devices
        return meshes.joined(self._mesh, cut.axis, lambda i: _copy_on(devices[i], shards[i % len(shards)]))

    def _free(self, index: int) -> None:
        """A step in flight keeps what it reads."""
        array, self._weights.arrays[index] = self._weights.arrays[index], self._shapes[index]
        if isinstance(array, jax.Array):
            array.delete()

    def _check_settings(self, given: Any) -> None:
        if not isinstance(config := getattr(given, "config", None), ModelConfig):  # a state has none
            return
        for name in _SETTINGS:
            _check_same(name, getattr(config, name), getattr(self._config, name))
        _check_same("quantization", given.quantization, self._weights.outline.quantization)
        length = min(config.length(None), self._config.length(None))
        _check_same("window in each layer", config.limited(length).windows, self._config.limited(length).windows)

    def _hint(self) -> str:
        quantization = self._weights.outline.quantization
        return f". With quantization {quantization}, they must come quantised so" if quantization else ""


def _check_same(name: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        raise InvalidInputError(f"the module's {name} is {theirs}, but that of the served model is {ours}")


def _check_fit(name: str, array: Any, cut: _Cut) -> None:
    check_array(name, array)
    if array.shape != cut.shape:
        raise InvalidInputError(f"{name} must have the shape {cut.shape}, got {array.shape}")
    if array.dtype.name not in (types := DTYPES if cut.dtype.name in DTYPES else (cut.dtype.name,)):
        raise InvalidInputError(f"{name} must be {' or '.join(types)}, got {array.dtype}")


def _form_of(array: Any) -> _Form:
    order = array.format.layout
    is_usual = order is None or order.major_to_minor == tuple(range(array.ndim))
    return _Form(array.dtype, _plain_sharding(array.sharding), None if is_usual else order)


def _normalised(array: Array) -> Array:
    """The same buffers, under their plain sharding."""
    if not isinstance(array.sharding, NamedSharding):
        return array
    buffers = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, _plain_sharding(array.sharding), buffers)


@functools.lru_cache(256)
def _plain_sharding(sharding: Sharding) -> Sharding:
    """One that does not depend on how the caller's mesh or layout is spelled."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    mesh = sharding.mesh
    if mesh.size == 1:
        return make_single_device_sharding(mesh.devices.item())
    entries = [(entry,) if isinstance(entry, str) else entry or () for entry in sharding.spec]
    spec = [tuple(name for name in entry if mesh.shape[name] > 1) or None for entry in entries]
    while spec and spec[-1] is None:
        spec.pop()
    return NamedSharding(Mesh(mesh.devices, mesh.axis_names), PartitionSpec(*spec))


def _compile_cutters(keys: Iterable[tuple[_Cut, _Form]]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda key: _cutter(*key), set(keys)))


@functools.cache
def _cutter(cut: _Cut, form: _Form) -> Callable[[Array], Sequence[Array]]:
    """Its results are new arrays, each whole on every one of the caller's devices."""
    dtype, sharding, order = form
    if cut.axis is None and dtype == cut.dtype and sharding.num_devices == 1 and order is None:
        return lambda array: (jax.device_put(array, sharding, may_alias=False),)
    whole = NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding

    def shards(array: Array) -> tuple[Array, ...]:
        array = lax.with_sharding_constraint(array.astype(cut.dtype), whole)
        if (axis := cut.axis) is None:
            return (jnp.copy(array),)
        return tuple(
            jnp.concatenate([lax.slice_in_dim(array, *run, axis=axis) for run in runs], axis) for runs in cut.spans
        )

    given = jax.ShapeDtypeStruct(cut.shape, dtype, sharding=Format(order, sharding) if order else sharding)
    return jax.jit(shards, out_shardings=whole).lower(given).compile()


def _copy_on(device: jax.Device, array: Array) -> Array:
    copies = {shard.device: shard.data for shard in array.addressable_shards}
    return copies[device] if device in copies else jax.device_put(next(iter(copies.values())), device)
