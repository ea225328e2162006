"""Compiled functions that exist in a known set of variants, and a count of what the process compiles."""

import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

import jax

from jaxserve.parallel import mesh as meshes
from jaxserve.runner.store import ProgramStore

# On an H100, cuBLAS's own choice of matmul is as fast as the tuned one. Not tuning shortens the start, needs no memory
# beside the cache, and gives the same kernels each time. A CUDA graph that is one chain is the cheapest to launch.
_GPU_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_command_buffer_scheduling_mode": "SERIALIZE",
}

# Lowering holds the GIL, and XLA does not. In turn, the first program reaches XLA at once; all together, none would
# until the last did, and the threads that read weights would starve.
_lowering = threading.Lock()
_compiles = 0


def _count(event: str, duration_secs: float, **details: object) -> None:
    global _compiles
    _compiles += event == "/jax/core/compile/backend_compile_duration"


jax.monitoring.register_event_duration_secs_listener(_count)


def compiles_so_far() -> int:
    """All of this process's compiles, so also one that a stray array operation causes."""
    return _compiles


class Program:
    """A function whose first argument names a variant. Each is compiled once, by `compile` or on first use.

    Unlike with `jax.jit`, a call with other shapes raises, and never compiles. One that is made while a mesh is in
    use runs on each of its devices: `mesh.on_each` says how, and what `own_results` means.
    """

    # For the whole process. What came from the store is not counted.
    built = 0
    lowering_seconds = 0.0
    under_way: ClassVar[set[object]] = set()  # the programs that a call is compiling or loading, on first use

    def __init__(
        self,
        function: Callable[..., Any],
        store: ProgramStore | None,
        *,
        donate: tuple[str, ...] = (),
        own_results: bool = False,
        **fixed: Any,
    ) -> None:
        self._name, self._store = function.__name__, store
        # JAX reuses what it has compiled for the same function, but a CPU program that has run cannot be saved.
        if fixed or store:
            function = functools.update_wrapper(functools.partial(function, **fixed), function)
        self._function, self._jit = function, functools.partial(jax.jit, static_argnums=0, donate_argnames=donate)
        self._mesh, self._own_results = meshes.current(), own_results
        self._variants: dict[Hashable, jax.stages.Compiled] = {}
        self._shapes: dict[Hashable, str] = {}

    def compile(self, variant: Hashable, *args: Any, stop: threading.Event | None = None) -> jax.stages.Compiled:
        """Anew if the shapes have changed, as the cache's may during the start."""
        shapes = repr(jax.tree.map(lambda x: (x.shape, x.dtype.name), args))
        if self._shapes.get(variant) != shapes:
            self._variants[variant], self._shapes[variant] = self._load_or_build(variant, args, shapes, stop), shapes
        return self._variants[variant]

    def trace(self, variant: Hashable, *args: Any) -> jax.stages.Traced:
        function = self._function
        if self._mesh:
            args = meshes.placed(self._mesh, args)
            function = meshes.on_each(self._mesh, function, args, own_results=self._own_results)
        return self._jit(function).trace(variant, *args)

    def _load_or_build(
        self, variant: Hashable, args: tuple[Any, ...], shapes: str, stop: threading.Event | None
    ) -> jax.stages.Compiled:
        if self._store:
            key = self._store.key(self._name, variant, shapes)
            if stored := self._store.load(key):
                return stored
        with _lowering:
            if stop and stop.is_set():
                raise CancelledError
            began = time.monotonic()
            lowered = self.trace(variant, *args).lower()
            Program.built += 1
            Program.lowering_seconds += time.monotonic() - began
        compiled = lowered.compile(_GPU_OPTIONS if jax.default_backend() == "gpu" else None)
        if self._store:
            self._store.save(key, compiled)
        return compiled

    def __call__(self, variant: Hashable, *args: Any) -> Any:
        return (self._variants.get(variant) or self._first_use(variant, args))(*args)

    def _first_use(self, variant: Hashable, args: tuple[Any, ...]) -> jax.stages.Compiled:
        Program.under_way.add(self)
        try:
            return self.compile(variant, *args)
        finally:
            Program.under_way.discard(self)


class Call(NamedTuple):
    """A variant, with arguments or their shapes."""

    program: Program
    variant: Hashable
    args: tuple[Any, ...]


def compile_all(calls: Iterable[Call], stop: threading.Event | None = None) -> list[jax.stages.Compiled]:
    """Once `stop` is set, or this is interrupted, no further program is begun."""
    pool, stop = ThreadPoolExecutor(min(os.cpu_count() or 1, 16) + 1, "jaxserve-compile"), stop or threading.Event()
    try:
        return list(pool.map(lambda call: call.program.compile(call.variant, *call.args, stop=stop), calls))
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
