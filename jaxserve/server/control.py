"""What the supervisor and its processes say to each other, and how such a process begins and ends.

Each process has a socket to the supervisor. Either side takes its closing for the other's death.
"""

import logging
import os
import select
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

import msgspec

from jaxserve.config import EngineInfo, EngineOptions
from jaxserve.engine.link import Link, Message
from jaxserve.engine.loop import describe
from jaxserve.engine.messages import Failed
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.frontends.options import ServerOptions
from jaxserve.net.ports import Addresses
from jaxserve.server.log import log_to_stderr

logger = logging.getLogger("jaxserve")


class Start(Message):
    """A process's first order."""

    options: EngineOptions
    server: ServerOptions
    addresses: Addresses
    metrics: int  # the descriptor of the shared table
    pulse: int | None = None  # the descriptor of the engine's
    number: int = 0  # its row there: 0 for the engine
    descriptors: list[int] = msgspec.field(default_factory=list)  # its ends of the engine's sockets to the front ends


class Drain(Message):
    """Take no new call, and exit when the open ones have ended."""


class Halt(Message):
    """End the open calls with this reason, and exit."""

    reason: str


class Hung(Message):
    """Before `Halt`: a front end ends its calls and fails its probes; the engine writes its history, and reports."""

    reason: str


class Dump(Message):
    """The engine writes the scheduler's history, and goes on."""


class Loaded(Message):
    """The engine's report, which is passed on to the front ends."""

    info: EngineInfo


class Listening(Message):
    """A front end answers probes."""


class Dumping(Message):
    """The engine has heard `Hung`, so the hang does not hold the GIL. `Failed` follows."""


class Ready(Message):
    pass


type Order = Start | Loaded | Drain | Dump | Hung | Halt
type Report = Listening | Loaded | Ready | Dumping | Failed


class Supervisor:
    """The supervisor, as one of its processes sees it."""

    def __init__(self, descriptor: int) -> None:
        self._link = Link(socket.socket(fileno=descriptor), Order)
        self._orders: list[Order] = []

    def next_order(self) -> Order:
        """Blocks until there is one."""
        while not self._orders:
            select.select([self._link], [], [])
            received = self._link.receive()
            self._orders += [Halt("the server has stopped")] if received is None else received
        return self._orders.pop(0)

    def report(self, message: Report) -> None:
        self._link.send(message)


def run_process(main: Callable[[Supervisor, Start, list[socket.socket]], None]) -> NoReturn:
    """The life of a supervised process, whose one argument is its socket to the supervisor."""
    log_to_stderr()
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers would spend seconds importing it
    supervisor, status = Supervisor(int(sys.argv[1])), 1
    try:
        if isinstance(start := supervisor.next_order(), Start):
            log_to_stderr(as_json=start.server.json_output)
            main(supervisor, start, [socket.socket(fileno=number) for number in start.descriptors])
        status = 0
    except (InvalidInputError, CheckpointError) as error:
        supervisor.report(Failed(str(error)))
    except Exception as error:
        logger.exception("A process of the server failed")
        supervisor.report(Failed(describe(error)))
    os._exit(status)  # a thread that still tokenises or compiles must not hold up the exit
