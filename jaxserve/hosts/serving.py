"""What `jaxserve serve` runs on each of several hosts."""

import gc
import logging
import os
import signal
from typing import NoReturn

from jaxserve.config import EngineOptions
from jaxserve.engine import intake
from jaxserve.engine.core import Engine
from jaxserve.engine.grammars import Grammars
from jaxserve.engine.loop import describe
from jaxserve.engine.start import start
from jaxserve.errors import CheckpointError, EngineStoppedError, InvalidInputError
from jaxserve.hosts import plans
from jaxserve.hosts.links import End, Followers, Leader
from jaxserve.hosts.options import HostOptions
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger("jaxserve")


def leading_engine(options: EngineOptions, hosts: HostOptions, tokenizer: Tokenizer | None, end: End) -> Engine:
    """Returns when all hosts are ready. If one is lost, then or later, `end` is called and the process exits."""
    followers = Followers(options, hosts, tokenizer, end)
    engine = Engine(options, tokenizer, warm=True)
    plans.lead(engine.runner, followers.send)
    return engine


def follow(options: EngineOptions, hosts: HostOptions) -> NoReturn:
    """Ends the process when the replica ends. An orderly exit would wait for the other hosts."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot run during a collective
    tokenizer, leader = intake.tokenizer_for(options), None
    try:
        leader = Leader(options, hosts, tokenizer, lambda reason: logger.error("%s", reason))
        gc.disable()  # as in the leader's engine process
        runner, info = start(options, tokenizer, warm=True)
        grammars = Grammars(tokenizer, info)
        if tokenizer:
            grammars.vocabulary().exception()
        gc.collect()
        gc.freeze()
        gc.enable()
        logger.info("Host %d is ready, and runs the plans of host 0", hosts.node_rank)
        plans.follow(runner, grammars, leader.receive)
    except Exception as error:
        foreseen = isinstance(error, InvalidInputError | CheckpointError | EngineStoppedError)
        reason = str(error) if foreseen else describe(error)
        logger.error("%s", reason, exc_info=not foreseen)
        if leader:
            leader.report(reason)
    os._exit(1)
