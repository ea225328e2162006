"""Reserves ports for front-end processes to share."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple

from jaxserve.errors import InvalidInputError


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
