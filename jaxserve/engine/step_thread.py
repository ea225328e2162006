"""Runs a step loop in a thread of the caller's process, and gives it up if a step hangs."""

import contextlib
import logging
import threading
import time
from typing import TYPE_CHECKING

from jaxserve.engine.loop import StepLoop
from jaxserve.engine.watchdog import Watchdog

if TYPE_CHECKING:
    from jaxserve.engine.core import Engine

logger = logging.getLogger("jaxserve")


class StepThread:
    """It starts at once, and closes the engine when the loop ends. Nothing can end a thread that hangs."""

    def __init__(self, loop: StepLoop, engine: "Engine", watchdog: Watchdog) -> None:
        self._stepper = threading.Thread(target=_step, args=(loop, engine), name="jaxserve-engine", daemon=True)
        watched = self._stepper, loop, engine, watchdog
        self._watcher = threading.Thread(target=_watch, args=watched, name="jaxserve-watchdog", daemon=True)
        self._stepper.start()
        self._watcher.start()

    def join(self) -> None:
        """Returns when the loop has ended, or has been given up."""
        if threading.current_thread() not in (self._stepper, self._watcher):  # the garbage collector may run in any
            self._watcher.join()


def _step(loop: StepLoop, engine: "Engine") -> None:
    with contextlib.closing(engine):
        try:
            loop.run()
        except Exception:
            logger.exception("The engine failed")


def _watch(stepper: threading.Thread, loop: StepLoop, engine: "Engine", watchdog: Watchdog) -> None:
    while stepper.is_alive():
        if watchdog.sees_hang(time.monotonic()):
            logger.error("The engine is given up, since %s", watchdog.reason)
            engine.ledger.dump("stall")
            return loop.abandon(watchdog.reason)
        stepper.join(watchdog.period)
