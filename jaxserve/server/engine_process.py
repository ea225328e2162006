"""The process that owns the device: it loads the model, compiles every step and runs the step loop."""

import ctypes
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING

from jaxserve.engine import intake, watchdog
from jaxserve.engine.loop import StepLoop
from jaxserve.engine.messages import Failed
from jaxserve.metrics.recorder import Recorder
from jaxserve.metrics.table import Table
from jaxserve.server.control import Dump, Dumping, Hung, Loaded, Start, Supervisor, run_process
from jaxserve.split.role import Split

if TYPE_CHECKING:
    from jaxserve.engine.ledger import Ledger

logger = logging.getLogger("jaxserve")

_PR_SET_PDEATHSIG = 1


def main(supervisor: Supervisor, start: Start, front_ends: list[socket.socket]) -> None:
    options, metrics, split = start.options, Recorder(Table(start.metrics, start.number)), None
    ledgers: list[Ledger] = []
    if sys.platform == "linux":  # no thread can notice the supervisor's death while a hang holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    threading.Thread(target=_obey, args=(supervisor, ledgers), daemon=True).start()
    watchdog.show_stacks_on_alarm()

    gc.disable()  # collections would take a quarter of the time that lowering takes
    began = time.monotonic()

    from jaxserve.engine.core import Engine  # imports JAX

    imported, tokenizer = time.monotonic(), intake.tokenizer_for(options)
    logger.info(
        "Before the start: JAX's import %.1f s, tokenizer %.1f s", imported - began, time.monotonic() - imported
    )
    if start.server.kv_role:
        split = Split(start.server, options, metrics.transfers)
        options = split.engine_options
    if start.server.nnodes > 1:
        from jaxserve.hosts.serving import leading_engine

        engine = leading_engine(options, start.server, tokenizer, lambda reason: supervisor.report(Failed(reason)))
    else:
        engine = Engine(options, tokenizer, warm=True)
    ledgers.append(engine.ledger)
    if split:
        split.join(engine)
    # Compiling leaves so many objects that a full collection would hold up a step.
    gc.collect()
    gc.freeze()
    gc.enable()
    supervisor.report(Loaded(engine.info))
    queued, most = options.max_queued_requests, start.server.max_concurrent_requests
    pulse = watchdog.Pulse(start.pulse)
    StepLoop(engine, front_ends, queued, max_concurrent_requests=most, metrics=metrics, split=split, pulse=pulse).run()
    threading.Event().wait()  # the supervisor ends this process, and would take an earlier exit for a failure


def _obey(supervisor: Supervisor, ledgers: list["Ledger"]) -> None:
    """Also in the middle of loading, when there is no ledger yet, or of a step. It exits with the supervisor."""
    while isinstance(order := supervisor.next_order(), Dump | Hung):
        if isinstance(order, Hung):
            supervisor.report(Dumping())
            ledgers[0].dump("stall")
            supervisor.report(Failed(order.reason))
        elif ledgers and ledgers[0].recorder:
            ledgers[0].dump("signal")
        else:
            logger.warning("SIGUSR1 writes no history: %s", "none is kept" if ledgers else "the model is still loading")
    os._exit(1)


if __name__ == "__main__":
    run_process(main)
