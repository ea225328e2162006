"""Takes a context server's connections as far as their knock, all in one thread, so a stranger never holds another."""

import contextlib
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable

from jaxserve.net.ports import Address
from jaxserve.split.wire import GREETING_SECONDS, KNOCK_BYTES

_MOST_CALLERS = 256  # that have not knocked yet. Past that, the oldest is dropped
_POLL_SECONDS = 0.1


class Door:
    """`knocked` gets each connection with its first bytes. It must close it, and may not block."""

    def __init__(
        self, address: Address, tls: ssl.SSLContext | None, knocked: Callable[[socket.socket, bytes], None]
    ) -> None:
        self._tls, self._knocked, self._closed = tls, knocked, threading.Event()
        family, both = socket.AF_INET6 if ":" in address.host else socket.AF_INET, address.host == "::"
        self._listener = socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, reuse_port=True, dualstack_ipv6=both
        )
        self._listener.setblocking(False)
        self._callers: dict[socket.socket, tuple[float, bytearray]] = {}  # the oldest first, with their deadlines
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="jaxserve-door", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._selector.close()
        for each in (*self._callers, self._listener):
            each.close()

    def _run(self) -> None:
        while not self._closed.is_set():
            for key, _ in self._selector.select(_POLL_SECONDS):
                self._accept() if key.data is None else self._listen(key.data)
            for caller, (deadline, _) in list(self._callers.items()):
                if len(self._callers) <= _MOST_CALLERS and deadline > time.monotonic():
                    break
                self._let_go(caller).close()

    def _accept(self) -> None:
        try:
            caller = self._listener.accept()[0]
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # as when the process has no file to spare. The caller stays in the backlog
            self._closed.wait(_POLL_SECONDS)
            return
        with contextlib.suppress(OSError):  # it has gone already
            caller.setblocking(False)
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                caller = self._tls.wrap_socket(caller, server_side=True, do_handshake_on_connect=False)
            self._selector.register(caller, selectors.EVENT_READ, caller)
            self._callers[caller] = time.monotonic() + GREETING_SECONDS, bytearray()

    def _listen(self, caller: socket.socket) -> None:
        knock = self._callers[caller][1]
        try:
            if isinstance(caller, ssl.SSLSocket):
                caller.do_handshake()
            while len(knock) < KNOCK_BYTES:
                if not (more := caller.recv(KNOCK_BYTES - len(knock))):
                    raise ConnectionError
                knock += more
        except (BlockingIOError, ssl.SSLWantReadError):
            self._selector.modify(caller, selectors.EVENT_READ, caller)
        except ssl.SSLWantWriteError:
            self._selector.modify(caller, selectors.EVENT_WRITE, caller)
        except OSError:
            self._let_go(caller).close()
        else:
            self._knocked(self._let_go(caller), bytes(knock))

    def _let_go(self, caller: socket.socket) -> socket.socket:
        self._selector.unregister(caller)
        del self._callers[caller]
        return caller
