"""Runs the `jaxserve` command as a user would, and talks to its server."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

import grpc
import psutil
import pytest

from jaxserve.server.foreign_flags import VARIABLES
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceStub
from tests.server.fake_engine import HOLD

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "jaxserve"]
PATIENCE = 240  # seconds; only a test that is failing waits this long
NO_RETRIES = ("grpc.enable_retries", 0)  # they can spin as a server begins to drain
FREE_PORTS = ["--port=0", "--grpc-port=0", "--metrics-port=0"]
QUICK_COMPILES = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # compiling is most of a real engine's time here
SMALL_ENGINE = ["--dtype=float32", "--kv-cache-tokens=2048", "--max-num-seqs=4", "--max-num-batched-tokens=16"]


def environment(*, fake):
    path = [ROOT / "tests/server/site"] * fake + [ROOT, os.environ.get("PYTHONPATH")]
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.endswith("CLIENT_MEM_FRACTION") and name not in VARIABLES
    }
    return kept | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path))), "HF_HUB_OFFLINE": "1"}


def eventually(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def ask(prompt=(5, 6, 7), **params):
    field = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    return pb.GenerateRequest(**{field: prompt}, sampling_params=pb.SamplingParams(**params))


def tokens(responses):
    return [token for response in responses for token in response.outputs[0].token_ids]


@contextlib.contextmanager
def fails(code, detail=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    assert re.search(detail, caught.value.details()), caught.value.details()


class Server:
    """`jaxserve serve` on free ports, in a process group of its own."""

    def __init__(self, model, *flags, fake=True, variables=None):
        self.folder, self.tls = model, None
        self.resources = contextlib.ExitStack()
        self.log_path = Path(self.resources.enter_context(tempfile.TemporaryDirectory()), "log")
        with self.log_path.open("w") as log:
            command = [*COMMAND, "serve", str(model), *FREE_PORTS, "--api-server-count=1", *flags]
            env = environment(fake=fake) | QUICK_COMPILES | (variables or {})
            self.process = subprocess.Popen(command, stderr=log, env=env, process_group=0)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        print(self.log)  # pytest shows it beside a failure
        self.resources.close()

    @property
    def log(self):
        return self.log_path.read_text()

    def loading(self):
        eventually(lambda: "HTTP on" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url, self.metrics_url = re.search(r"HTTP on (\S+), metrics on ([^\s,\"]+)", self.log).groups()
        self.address = re.search(r'gRPC (?:at|on) ([^\s"]+)', self.log)[1]
        self.channel = self.connect()
        self.stub = InferenceStub(self.channel)
        return self

    def ready(self):
        eventually(lambda: "Ready after" in self.log or self.process.poll() is not None)
        return self.loading()

    def connect(self, *options):
        """A new connection, which may reach any of the front ends."""
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), NO_RETRIES, *options]
        return self.resources.enter_context(grpc.insecure_channel(self.address, options))

    def http(self, path, body=None, *, method=None, headers=None):
        """The reply, unread and whatever its status, on a new connection. A body that is not bytes is sent as JSON."""
        place = self.url.partition("://")[2]
        connection = (
            HTTPSConnection(place, timeout=PATIENCE, context=self.tls)
            if self.tls
            else HTTPConnection(place, timeout=PATIENCE)
        )
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Connection": "close", **(headers or {})}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection.getresponse()

    def metrics(self):
        """Each sample's value, by its name and labels as they are written."""
        lines = self.http("/metrics").read().decode().splitlines()
        return {key: float(value) for key, _, value in (line.rpartition(" ") for line in lines if line[0] != "#")}

    def stats(self):
        return self.stub.Info(pb.InfoRequest(), timeout=PATIENCE).stats

    def wait_until_idle(self):
        eventually(lambda: (stats := self.stats()).free_pages == stats.total_pages and not stats.waiting_requests)

    def held_stream(self, stub=None, timeout=PATIENCE):
        """A stream of the fake engine that has given the first of its four tokens, and waits."""
        stream = (stub or self.stub).GenerateStream(ask(seed=HOLD, max_tokens=4), timeout=timeout)
        assert tokens([next(stream)]) == [5]
        return stream

    def children(self, module=""):
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if f"jaxserve.server.{module}" in " ".join(child.cmdline())]

    def exit_status(self):
        return self.process.wait(PATIENCE)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
