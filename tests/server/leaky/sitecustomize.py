"""With this folder on PYTHONPATH, a server has one of each fault that the soak looks for, once it has run a while."""

import itertools
import sys
from dataclasses import replace

AFTER = 100  # requests; the fixed prompts come before

if "jaxserve.server.engine_process" in sys.orig_argv:
    import jax

    from jaxserve.engine.core import Engine
    from jaxserve.scheduler import pages

    submit, step, submitted, struck = Engine.submit, Engine.step, itertools.count(), []

    def leaky_submit(engine, requests):
        if not struck and next(submitted) > AFTER / 2 and engine.state.num_free_pages > 8:
            struck.append(jax.jit(lambda x: x + 1)(1))
            engine.ledger._state = replace(engine.state, pool=pages.allocate(engine.state.pool, 1)[0])
        submit(engine, requests)

    def wrong_step(engine):
        events = step(engine)
        for event in (event for event in events if struck and event.token_id is not None and not event.logprobs):
            event.token_id ^= 1
        return events

    Engine.submit, Engine.step = leaky_submit, wrong_step

if "jaxserve.server.front_end_process" in sys.orig_argv:
    from jaxserve.engine.stream import Stream

    add, ended, kept = Stream.add, itertools.count(), []

    def lossy_add(stream, event):
        if event.finish_reason:
            kept.append(b"x" * 50_000)
            if next(ended) - AFTER in range(5):  # some of these may have been about to leave
                return
        add(stream, event)

    Stream.add = lossy_add
