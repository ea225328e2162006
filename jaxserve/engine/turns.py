"""How another thread gets its turn at an engine, between two steps."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class FairLock:
    """A thread that waits for it gets it before the one that has it can take it again, which a plain lock lets by."""

    def __init__(self) -> None:
        self._next, self._lock = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._next:
            self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class Errands:
    """Calls that a step loop's thread makes for other threads of its process."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def put[T](self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.append((call, future))
        return future

    def run(self) -> None:
        while self._queue:
            call, future = self._queue.popleft()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
