"""Tells a step that hangs from an engine that is idle, compiles or was stopped.

A hang may hold the GIL, so a server's watchdog is in another process. This file is also the whole program of the one
that `guard` starts, and hence imports only the standard library.
"""

import contextlib
import faulthandler
import mmap
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

ALARM = signal.SIGALRM  # from a watchdog to the process that hangs
_PULSE_BYTES = 8
_EXIT_SECONDS = 5.0  # from `guard`'s alarm to SIGKILL


class Pulse:
    """The number of the piece of work that is under way, or 0. Other processes see it if it is in a `shared_file`."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is not None:
            os.ftruncate(descriptor, _PULSE_BYTES)
        memory = mmap.mmap(-1 if descriptor is None else descriptor, _PULSE_BYTES)
        self._cell, self._count = memoryview(memory).cast("Q"), 0

    def work(self) -> None:
        self._cell[0] = self._count = self._count + 1

    def rest(self) -> None:
        self._cell[0] = 0

    def read(self) -> int:
        return self._cell[0]


class Watchdog:
    """Its owner calls `sees_hang` every `period` seconds. A `limit` of 0 is none."""

    def __init__(self, pulse: Pulse, limit: float, excused: Callable[[], bool]) -> None:
        self.period = min(limit / 8, 1.0) or None
        self.reason = f"a step hangs: it has taken more than the {limit:g} s of step_timeout"
        self._pulse, self._limit, self._excused = pulse, limit, excused
        self._work, self._looked, self._seconds = 0, 0.0, 0.0

    def sees_hang(self, now: float) -> bool:
        if self.period is None:
            return False
        work = self._pulse.read()
        if not work or work != self._work or self._excused():
            self._seconds = 0.0
        else:  # a look is late if this process was stopped too, and that time does not count
            self._seconds += min(now - self._looked, 2 * self.period)
        self._work, self._looked = work, now
        return self._seconds >= self._limit


@contextlib.contextmanager
def shared_file() -> Iterator[int]:
    """One with no name, in memory where the system has such: a container's own files may be read-only."""
    with open(os.memfd_create("jaxserve"), "rb+") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        yield file.fileno()


def is_stopped(pid: int) -> bool:
    """By a signal or a debugger. Only Linux tells."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t")
    return False


def show_stacks_on_alarm(*, chain: bool = False) -> None:
    """On stderr, even while the GIL is held. With `chain`, the signal's own handler runs too."""
    faulthandler.register(ALARM, 2, chain=chain)


def guard(limit: float, on_hang: Callable[[str], None]) -> Pulse:
    """For a process that has no supervisor. `on_hang` is called as a signal's handler, and must end the process."""
    with shared_file() as descriptor:
        pulse = Pulse(descriptor)
        if limit:
            reason = Watchdog(pulse, limit, bool).reason
            signal.signal(ALARM, lambda *_: on_hang(reason))
            show_stacks_on_alarm(chain=True)
            theirs, _ours = os.pipe()  # which stays open until this process ends
            command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(descriptor), str(limit)]
            subprocess.Popen(command, stdin=theirs, pass_fds=[descriptor])
            os.close(theirs)
    return pulse


def _watch(pid: int, descriptor: int, limit: float) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # they go to the whole group, and a process that hangs ignores them
        signal.signal(number, signal.SIG_IGN)
    watchdog = Watchdog(Pulse(descriptor), limit, lambda: is_stopped(pid))

    def has_ended(seconds: float | None) -> bool:
        return bool(select.select([sys.stdin], [], [], seconds)[0])

    while not has_ended(watchdog.period):
        if watchdog.sees_hang(time.monotonic()):
            os.kill(pid, ALARM)
            if not has_ended(_EXIT_SECONDS):
                print(f"error: {watchdog.reason}", file=sys.stderr, flush=True)
                os.kill(pid, signal.SIGKILL)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
