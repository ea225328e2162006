"""Reserves ports for front-end processes to share."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple

from jaxserve.config import flag
from jaxserve.errors import InvalidInputError
from jaxserve.net.options import DEFAULT_PORTS, NetOptions

logger = logging.getLogger("jaxserve")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Addresses(NamedTuple):
    http: Address
    grpc: Address
    metrics: Address


@contextlib.contextmanager
def reserve_all(options: NetOptions) -> Iterator[Addresses]:
    """Who names one port, as for a second server on a machine, need not know of the other two."""
    given = {name: port for name in DEFAULT_PORTS if (port := getattr(options, name)) is not None}
    with contextlib.ExitStack() as stack:
        held = {name: stack.enter_context(reserve(options.host, port)) for name, port in given.items()}
        for name in (name for name in DEFAULT_PORTS if name not in given):
            try:
                held[name] = stack.enter_context(reserve(options.host, DEFAULT_PORTS[name]))
            except InvalidInputError:
                if not given:
                    raise
                held[name] = stack.enter_context(reserve(options.host, 0))
                logger.warning("Port %d is in use, so %s is %d", DEFAULT_PORTS[name], flag(name), held[name].port)
        yield Addresses(*(held[name] for name in DEFAULT_PORTS))


@contextlib.contextmanager
def reserve(host: str, port: int) -> Iterator[Address]:
    """Yields an address which sockets with SO_REUSEPORT may listen on and another `reserve` cannot get.

    With SO_REUSEPORT alone a second server would start without a word and take half of the first one's callers.
    Nothing listens here, so connections are refused until a front end is ready for them.
    """
    with contextlib.ExitStack() as stack:
        try:
            family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
            with socket.create_server(address, family=family) as probe:  # fails if anyone else has the port
                address = probe.getsockname()
            holder = stack.enter_context(socket.socket(family))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            # On for the bind, to pass the closing connections of an earlier server; off, to fail a later one's probe.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        except (OSError, UnicodeError) as error:
            reason = os.strerror(number) if (number := getattr(error, "errno", None) or 0) > 0 else error
            raise InvalidInputError(f"cannot listen on host {host!r}, port {port}: {reason}") from None
        yield Address(*address[:2])
