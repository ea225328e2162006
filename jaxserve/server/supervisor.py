"""Starts the server's processes, watches them, and ends them all when one dies or a signal comes."""

import contextlib
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from msgspec.structs import replace

from jaxserve.config import EngineOptions
from jaxserve.engine import watchdog
from jaxserve.engine.link import Link
from jaxserve.engine.messages import Failed
from jaxserve.errors import EngineStoppedError
from jaxserve.frontends.options import ServerOptions
from jaxserve.metrics.table import Table
from jaxserve.net import ports
from jaxserve.replay import folder
from jaxserve.server.control import Drain, Dump, Dumping, Halt, Hung, Listening, Loaded, Ready, Report, Start

logger = logging.getLogger("jaxserve")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SIGNALS = (*_STOP_SIGNALS, signal.SIGUSR1)
_EXIT_SECONDS = 5.0  # from the order to halt to SIGKILL
_FAILING_SECONDS = 2.0  # after a hang, in which probes and callers get an answer in place of a closed port
_STACKS_SECONDS = 0.5  # of those. Stacks are read with no lock, so a thread that runs meanwhile may crash the engine
_DUMP_SECONDS = 20.0  # for the engine to write its history then


class _Process:
    """A child of the supervisor. It takes over `connections`."""

    def __init__(self, name: str, module: str, start: Start, connections: Sequence[socket.socket]) -> None:
        self.name = name
        ours, theirs = socket.socketpair()
        descriptors = [connection.fileno() for connection in connections]
        # The child inherits the blocked signals. A terminal or a service manager signals the whole group, and the
        # engine must outlast the drain.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            self._child = subprocess.Popen(
                # Our import path and no other: -P keeps the files of the working directory from being imported.
                [sys.executable, "-P", "-m", f"jaxserve.server.{module}", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=[
                    theirs.fileno(),
                    start.metrics,
                    *([] if start.pulse is None else [start.pulse]),
                    *descriptors,
                ],
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for connection in (theirs, *connections):
                connection.close()
        self.pid, self.link = self._child.pid, Link(ours, Report)
        self.link.send(replace(start, descriptors=descriptors))

    def fileno(self) -> int:
        return self.link.fileno()

    def reports(self) -> list[Report] | None:
        """What it has said, or None if it has ended well. Raises if it has failed."""
        if (reports := self.link.receive()) is None and self.reap(_EXIT_SECONDS) != 0:
            raise self.death()
        for report in reports or ():
            if isinstance(report, Failed):
                raise EngineStoppedError(report.reason)
        return reports

    def reap(self, seconds: float) -> int:
        """Its exit status. It is killed if it still runs after `seconds`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(max(seconds, 0))
        self._child.kill()
        return self._child.wait()

    def death(self) -> EngineStoppedError:
        status = self._child.returncode
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        return EngineStoppedError(f"the {self.name} process {how}")


class _Watch:
    """Waits for sockets, and meanwhile sees to it that no step of the engine hangs."""

    def __init__(self, engine: _Process, front_ends: list[_Process], pulse: watchdog.Pulse, limit: float) -> None:
        self._engine, self._front_ends = engine, front_ends
        self._watchdog = watchdog.Watchdog(pulse, limit, lambda: watchdog.is_stopped(engine.pid))

    def readable(self, *sources: socket.socket | _Process, timeout: float | None = None) -> list[object]:
        """It may return early, with none."""
        waits = [seconds for seconds in (timeout, self._watchdog.period) if seconds is not None]
        ready = select.select(sources, [], [], min(waits, default=None))[0]
        if self._watchdog.sees_hang(time.monotonic()):
            self._fail(self._watchdog.reason)
        return list(ready)

    def _fail(self, reason: str) -> NoReturn:
        logger.error("A step hangs. The engine's threads are here:")
        os.kill(self._engine.pid, watchdog.ALARM)
        for process in self._front_ends:
            process.link.send(Hung(reason))
        time.sleep(_STACKS_SECONDS)
        self._engine.link.send(Hung(reason))
        time.sleep(_FAILING_SECONDS - _STACKS_SECONDS)
        if self._engine.link.receive() == [Dumping()]:
            select.select([self._engine], [], [], _DUMP_SECONDS)
        raise EngineStoppedError(reason)


def serve(
    options: EngineOptions, server: ServerOptions, when_ready: Callable[[ports.Addresses], None] = lambda _: None
) -> None:
    """Returns after a signal and the drain. Raises `EngineStoppedError` if a process fails, once all have ended."""
    options = folder.for_server(options)
    processes: list[_Process] = []
    with contextlib.ExitStack() as stack:
        addresses = stack.enter_context(ports.reserve_all(server))
        start = Start(options, server, addresses, stack.enter_context(watchdog.shared_file()))
        pulse = stack.enter_context(watchdog.shared_file())
        Table.make_room(start.metrics, 1 + server.front_ends)
        signals = stack.enter_context(_signals())
        scheme = "https" if server.ssl_certfile else "http"
        places = f"HTTP on {scheme}://{addresses.http}, metrics on http://{addresses.metrics}"
        reason, grace = "the server is shutting down", 0.0
        try:
            pairs = [socket.socketpair() for _ in range(server.front_ends)]
            engine = _Process("engine", "engine_process", replace(start, pulse=pulse), [ours for ours, _ in pairs])
            processes.append(engine)
            for number, (_, theirs) in enumerate(pairs, 1):
                processes.append(_Process("front-end", "front_end_process", replace(start, number=number), [theirs]))
            front_ends = processes[1:]
            watch = _Watch(engine, front_ends, watchdog.Pulse(pulse), options.step_timeout)
            started, listening, ready = time.monotonic(), 0, 0
            for report in _reports_until_signal(processes, signals, watch):
                if isinstance(report, Loaded):
                    grace = _EXIT_SECONDS  # from here on there may be callers to tell
                    for process in front_ends:
                        process.link.send(report)
                elif isinstance(report, Listening) and (listening := listening + 1) == len(front_ends):
                    logger.info("Live, and loading the model: %s, gRPC at %s", places, addresses.grpc)
                elif isinstance(report, Ready) and (ready := ready + 1) == len(front_ends):
                    logger.info(
                        "Ready after %.1f s: %s, gRPC on %s", time.monotonic() - started, places, addresses.grpc
                    )
                    when_ready(addresses)
            if grace:
                _drain(engine, front_ends, signals, watch, server.drain_timeout)
        except EngineStoppedError as error:
            reason = str(error)
            raise
        finally:
            deadline = time.monotonic() + grace
            for process in processes[1:]:
                process.link.send(Halt(reason))
            for process in reversed(processes):  # the engine last, so that callers get `reason` and not its absence
                process.reap(0 if process is processes[0] else deadline - time.monotonic())
                process.link.socket.close()


@contextlib.contextmanager
def _signals() -> Iterator[socket.socket]:
    """Turns each signal of ours into a byte on a socket: its number."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    with reader, writer, contextlib.ExitStack() as restore:
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in _SIGNALS:
            restore.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield reader


def _stops(signals: socket.socket, engine: _Process) -> set[int]:
    """The stop signals among those that have come. SIGUSR1 is passed on."""
    if signal.SIGUSR1 in (numbers := set(signals.recv(64))):
        engine.link.send(Dump())
    return numbers.intersection(_STOP_SIGNALS)


def _reports_until_signal(processes: list[_Process], signals: socket.socket, watch: _Watch) -> Iterator[Report]:
    while True:
        ready = watch.readable(signals, *processes)
        for process in processes:
            if process in ready:
                if (reports := process.reports()) is None:
                    raise process.death()
                yield from reports
        if signals in ready and _stops(signals, processes[0]):
            return


def _drain(engine: _Process, front_ends: list[_Process], signals: socket.socket, watch: _Watch, seconds: float) -> None:
    """Waits for the front ends to finish their calls. Ctrl-C cuts it short; SIGTERM often comes twice, and does not."""
    logger.info("Stopping: open calls have %g s to finish", seconds)
    for process in front_ends:
        process.link.send(Drain())
    deadline, draining = time.monotonic() + seconds, set(front_ends)
    while draining and (left := deadline - time.monotonic()) > 0:
        ready = watch.readable(signals, engine, *draining, timeout=left)
        if engine in ready and engine.reports() is None:
            raise engine.death()
        draining -= {process for process in draining if process in ready and process.reports() is None}
        if signals in ready and signal.SIGINT in _stops(signals, engine):
            return
