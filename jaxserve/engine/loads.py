"""Loads adapters for a step loop's clients in threads, so that no step waits for a file."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from jaxserve.engine.adapters import Adapters, Prepared
from jaxserve.engine.messages import Load, LoadTensors
from jaxserve.errors import OverloadedError

_MOST_LOADS = 256
_MOST_BYTES = 1 << 30  # of tensors that wait


class _Pending(NamedTuple):
    client: Any
    order: Load | LoadTensors
    size: int
    future: Future[Prepared]


class Loads:
    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters
        self.pending: list[_Pending] = []
        # Apart, since a path may be a long download, and requests wait for tensors.
        self._paths, self._tensors = (ThreadPoolExecutor(1, "jaxserve-adapter") for _ in range(2))

    def begin(self, client: Any, order: Load | LoadTensors) -> None:
        size = 0 if isinstance(order, Load) else len(order.weights.data)
        if len(self.pending) >= _MOST_LOADS or size + sum(load.size for load in self.pending) > _MOST_BYTES:
            raise OverloadedError("too many adapters are waiting to be loaded")
        if isinstance(order, Load):
            future = self._paths.submit(self._adapters.prepare, order.path)
        else:
            future = self._tensors.submit(self._adapters.prepare_tensors, order.weights.array(), order.config.array())
        self.pending.append(_Pending(client, order, size, future))

    def finish(self) -> list[tuple[Any, int, Exception | None]]:
        """Gives names to those that are ready. For each: its client, its ticket and what went wrong."""
        outcomes: list[tuple[Any, int, Exception | None]] = []
        pending, self.pending = self.pending, []
        for load in pending:
            if not load.future.done():
                self.pending.append(load)
                continue
            order, failure = load.order, None
            try:
                overwrite = not isinstance(order, Load) or order.replace
                self._adapters.install(order.name, load.future.result(), overwrite=overwrite)
            except Exception as error:  # no file may cost the running requests their engine
                failure = error
            outcomes.append((load.client, order.ticket, failure))
        return outcomes

    def close(self) -> None:
        for threads in (self._paths, self._tensors):
            threads.shutdown(wait=False, cancel_futures=True)
