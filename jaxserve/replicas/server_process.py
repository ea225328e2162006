"""A replica's server. Its one argument is a socket to its actor, with which it dies."""

import os
import pickle
import socket
import sys
import threading

from jaxserve import xla_flags
from jaxserve.errors import EngineStoppedError, InvalidInputError
from jaxserve.server import supervisor
from jaxserve.server.log import log_to_stderr, logger


def main(actor: socket.socket) -> None:
    log_to_stderr()
    logger.setLevel("WARNING")  # or the supervisor would announce ports that are not for callers
    xla_flags.keep_one_trace()
    options, server = pickle.load(actor.makefile("rb"))
    threading.Thread(target=_exit_if_orphaned, args=(actor,), daemon=True).start()
    try:
        supervisor.serve(options, server, when_ready=lambda addresses: actor.sendall(pickle.dumps(addresses)))
    except (InvalidInputError, EngineStoppedError) as error:
        logger.error("%s", error)
        actor.sendall(pickle.dumps(str(error)))


def _exit_if_orphaned(actor: socket.socket) -> None:
    try:
        actor.recv(1)
    finally:
        os._exit(1)  # and the supervisor's processes follow


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
