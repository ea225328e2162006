"""The server under the soak, and what can be seen of it from outside."""

import contextlib
import re
import subprocess
import sys
import threading
import time
import urllib.request
from dataclasses import dataclass
from typing import Self

import psutil

from benchmarks.served_decode import SERVE, BenchmarkError, server_info
from jaxserve.v1 import inference_pb2 as pb

_LOOPBACK = ["--host=127.0.0.1", "--port=0", "--grpc-port=0", "--metrics-port=0"]
_EXIT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class State:
    stats: pb.EngineStats
    metrics: dict[str, float]  # by name and labels, as they are written
    resident: dict[str, int]  # bytes, by process
    private: dict[str, int]  # of those, the ones that no file backs
    cpu_seconds: dict[str, float]

    def metric(self, name: str, label: str = "") -> int:
        found = [value for key, value in self.metrics.items() if key.partition("{")[0] == name and label in key]
        if not found:
            raise BenchmarkError(f"/metrics has no {name} {label}")
        return int(sum(found))

    @property
    def open_requests(self) -> int:
        """Those that a front end has submitted and not seen the end of."""
        submitted = self.metric("tgi_request_count") - self.metric("tgi_request_failure", "validation")
        return submitted - self.metric("vllm:request_success_total")


class Server:
    """Its log goes to stderr."""

    def __init__(self, arguments: list[str], timeout: float) -> None:
        self.complaints: list[str] = []
        self.url = self.address = ""
        self._process = subprocess.Popen([*SERVE, *arguments, *_LOOPBACK], stderr=subprocess.PIPE, errors="replace")
        self._timeout, self._settled = timeout, threading.Event()
        self._follower = threading.Thread(target=self._follow_log, daemon=True)
        self._follower.start()

    def __enter__(self) -> Self:
        try:
            if not (self._settled.wait(self._timeout) and self.url):
                raise BenchmarkError(f"the server failed, or was not ready in {self._timeout:g} s")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> int:
        """Its exit status."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._follower.join(_EXIT_SECONDS)
        return self._process.wait()

    def at_rest(self, patience: float) -> State:
        """Once it has heard that the last callers have left, or else after `patience` seconds."""
        deadline = time.monotonic() + patience
        while True:
            time.sleep(0.5)
            state = self._state()
            stats = state.stats
            held = state.open_requests or stats.running_requests or stats.waiting_requests
            if not (held or stats.free_pages < stats.total_pages) or time.monotonic() > deadline:
                return state

    def _state(self) -> State:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/metrics", None, 60) as page:
            samples = [line.rpartition(" ") for line in page.read().decode().splitlines() if line[0] != "#"]
        supervisor = psutil.Process(self._process.pid)
        processes = {"supervisor": supervisor}
        for child in supervisor.children(recursive=True):
            kind = re.search(r"jaxserve\.server\.(\w+)_process", " ".join(child.cmdline()))
            processes[f"{kind[1].replace('_', ' ') if kind else child.name()} {child.pid}"] = child
        memory = {name: process.memory_info() for name, process in processes.items()}
        return State(
            stats=server_info(self.address).stats,
            metrics={key: float(value) for key, _, value in samples},
            resident={name: sizes.rss for name, sizes in memory.items()},
            private={name: sizes.rss - getattr(sizes, "shared", 0) for name, sizes in memory.items()},
            cpu_seconds={name: sum(process.cpu_times()[:2]) for name, process in processes.items()},
        )

    def _follow_log(self) -> None:
        for line in self._process.stderr or ():
            sys.stderr.write(line)
            if ready := re.search(r"Ready .*HTTP on (\S+),.*gRPC on (\S+)", line):
                self.url, self.address = ready.groups()
                self._settled.set()
            elif self.url and re.search(r"Traceback| ERROR |never (retrieved|awaited)|was destroyed", line):
                self.complaints.append(line.strip())
        self._settled.set()
