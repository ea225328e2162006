"""The process that owns the device: it loads the model, compiles every step and runs the step loop."""

import gc
import logging
import os
import socket
import threading
import time

from jaxserve.engine import intake
from jaxserve.engine.loop import StepLoop
from jaxserve.engine.messages import Failed
from jaxserve.metrics.recorder import Recorder
from jaxserve.metrics.table import Table
from jaxserve.server.control import Loaded, Start, Supervisor, run_process
from jaxserve.split.role import Split

logger = logging.getLogger("jaxserve")


def main(supervisor: Supervisor, start: Start, front_ends: list[socket.socket]) -> None:
    options, metrics, split = start.options, Recorder(Table(start.metrics, start.number)), None
    threading.Thread(target=_exit_if_orphaned, args=(supervisor,), daemon=True).start()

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
        from jaxserve.parallel.serving import leading_engine

        engine = leading_engine(options, start.server, tokenizer, lambda reason: supervisor.report(Failed(reason)))
    else:
        engine = Engine(options, tokenizer, warm=True)
    if split:
        split.join(engine)
    # Compiling leaves so many objects that a full collection would hold up a step.
    gc.collect()
    gc.freeze()
    gc.enable()
    supervisor.report(Loaded(engine.info))
    queued, most = options.max_queued_requests, start.server.max_concurrent_requests
    StepLoop(engine, front_ends, queued, max_concurrent_requests=most, metrics=metrics, split=split).run()
    threading.Event().wait()  # the supervisor ends this process, and would take an earlier exit for a failure


def _exit_if_orphaned(supervisor: Supervisor) -> None:
    """Also in the middle of loading or of a step: nothing here outlives the process, so nothing needs saving."""
    supervisor.next_order()  # none comes but the supervisor's death
    os._exit(1)


if __name__ == "__main__":
    run_process(main)
