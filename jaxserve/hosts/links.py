"""Joins the hosts of a replica, and ends it when one is lost.

`jax.distributed` carries the collectives. Beside it, the leader has a connection to each follower. A host that waits
in a collective for a lost one cannot be interrupted, so a thread watches those connections and ends the process.
"""

import contextlib
import dataclasses
import hashlib
import hmac
import logging
import os
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import NoReturn

import jax
import msgspec
import numpy as np
from jax.sharding import Mesh

from jaxserve import __version__
from jaxserve.config import EngineOptions
from jaxserve.errors import EngineStoppedError, InvalidInputError
from jaxserve.hosts.options import HostOptions
from jaxserve.models import kinds
from jaxserve.parallel import mesh as meshes
from jaxserve.runner import memory
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger("jaxserve")

SILENT_SECONDS = 30  # after which a follower counts as lost
_JOIN_SECONDS = 600
_GREETING_SECONDS = 5
_TOKEN_BYTES = 32
# What may differ between hosts. The leader sends adapters' weights along with the plans.
_OWN_OPTIONS = ("model", "tokenizer", "download_dir", "gpu_device_ids", "lora_modules", "replay_dir")

type End = Callable[[str], object]  # reports why the replica ends. The process exits after it


class _Hello(msgspec.Struct):
    rank: int
    settings: dict[str, str]


class Followers:
    """As the leader sees them."""

    def __init__(self, options: EngineOptions, hosts: HostOptions, tokenizer: Tokenizer | None, end: End) -> None:
        settings = _settings(options, tokenizer)
        with _listen(hosts.master_addr, hosts.master_port):  # JAX would crash on a port that is taken
            pass
        self._names: dict[Connection, str] = {}
        with _listen(hosts.master_addr, 0) as listener:
            token, _ = _join(options, hosts, listener.getsockname()[1])
            settings |= _card()
            while len(self._names) < hosts.nnodes - 1:
                connection, address = _accept(listener, token)
                hello = msgspec.msgpack.decode(connection.recv_bytes(), type=_Hello)
                name = self._names[connection] = f"host {hello.rank} ({address})"
                if key := next((key for key in settings if hello.settings.get(key) != settings[key]), None):
                    raise InvalidInputError(
                        f"{key} is {settings[key]} on host 0, but {hello.settings.get(key)} on {name}: give every host "
                        "the same model, tokenizer, engine flags and kind of card"
                    )
        threading.Thread(target=self._watch, args=(end,), name="jaxserve-followers", daemon=True).start()

    def send(self, body: bytes) -> None:
        for connection in self._names:
            with contextlib.suppress(OSError):  # the watching thread reports it
                connection.send_bytes(body)

    def _watch(self, end: End) -> None:
        heard = dict.fromkeys(self._names, time.monotonic())
        while True:
            ready = wait(list(heard), 1)
            for connection, name in self._names.items():
                if connection in ready:
                    try:
                        if failure := connection.recv_bytes():
                            _exit(end, f"{name} failed: {failure.decode()}")
                    except (EOFError, OSError):
                        _exit(end, f"{name} was lost: its connection has closed")
                    heard[connection] = time.monotonic()
                elif time.monotonic() - heard[connection] > SILENT_SECONDS and not connection.poll():
                    _exit(end, f"{name} was lost: it has been silent for {SILENT_SECONDS} s")


class Leader:
    """As a follower sees it."""

    def __init__(self, options: EngineOptions, hosts: HostOptions, tokenizer: Tokenizer | None, end: End) -> None:
        settings = _settings(options, tokenizer)
        token, port = _join(options, hosts, 0)
        plain = socket.create_connection((hosts.master_addr, port), _JOIN_SECONDS)
        plain.sendall(token)
        self._connection, self._sending = _framed(plain), threading.Lock()
        self._orders = queue.SimpleQueue[bytes]()
        self._send(msgspec.msgpack.encode(_Hello(hosts.node_rank, settings | _card())))
        threading.Thread(target=self._read, args=(end,), name="jaxserve-leader", daemon=True).start()
        threading.Thread(target=self._beat, name="jaxserve-heartbeat", daemon=True).start()

    def receive(self) -> bytes:
        return self._orders.get()

    def report(self, failure: str) -> None:
        self._send(failure.encode(errors="replace"))

    def _send(self, body: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):  # the reading thread reports it
            self._connection.send_bytes(body)

    def _read(self, end: End) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._orders.put(self._connection.recv_bytes())
        _exit(end, "host 0 has stopped, or was lost")

    def _beat(self) -> None:
        while True:
            self._send(b"")
            time.sleep(1)


def _join(options: EngineOptions, hosts: HostOptions, port: int) -> tuple[bytes, int]:
    """Gives the leader's port, and a secret for it, which only those learn who are in JAX's job."""
    address = f"[{hosts.master_addr}]" if ":" in hosts.master_addr else hosts.master_addr
    address += f":{hosts.master_port}"
    logger.info("Host %d of %d waits for the others, at %s", hosts.node_rank, hosts.nnodes, address)
    meshes.show_only(options.gpu_device_ids)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if jax.config.jax_compilation_cache_dir:  # a cached program's collectives may never meet those of a fresh one
        logger.warning("JAX_COMPILATION_CACHE_DIR is not used with --nnodes: each host compiles its programs")
        jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        address,
        hosts.nnodes,
        hosts.node_rank,
        cluster_detection_method="deactivate",
        initialization_timeout=_JOIN_SECONDS,
        heartbeat_timeout_seconds=2 * SILENT_SECONDS,  # so that ours come first, with a clearer message
        coordinator_bind_address=address,
    )
    own = np.array([port, *secrets.token_bytes(_TOKEN_BYTES)], np.int32)
    # Not the replica's mesh, which rests on options that have not been compared yet.
    mesh = Mesh([jax.local_devices(host)[0] for host in range(hosts.nnodes)], (meshes.AXIS,))
    port, *token = meshes.from_every_device(mesh, own)[0].tolist()
    return bytes(token), port


def _settings(options: EngineOptions, tokenizer: Tokenizer | None) -> dict[str, str]:
    """All that decides which programs a host runs, how many pages it has, and which tokens it samples."""
    config = kinds.load_config(options.model, revision=options.revision, download_dir=options.download_dir)
    values = {"jaxserve's version": __version__, "JAX's version": jax.__version__}
    values |= {name: repr(value) for name, value in vars(options).items() if name not in _OWN_OPTIONS}
    values["XLA_CLIENT_MEM_FRACTION"] = repr(memory.jax_share())
    if tokenizer:  # it gives the tokens that may be sampled, those that end a text, and a grammar's masks
        values["the tokenizer's checksum"] = hashlib.sha256(tokenizer.definition().encode()).hexdigest()[:16]
        values["the tokenizer's end token"] = repr(tokenizer.eos_token_id)
    if options.speculative_config:
        values["speculative_config"] = repr(dataclasses.replace(options.speculative_config, model=None))
    return values | {f"the model's {name}": repr(value) for name, value in vars(config).items()}


def _card() -> dict[str, str]:
    """Once JAX has joined. Each host samples for itself, so all must round alike."""
    return {"the device": jax.local_devices()[0].device_kind}


@contextlib.contextmanager
def _listen(host: str, port: int) -> Iterator[socket.socket]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise InvalidInputError(
            f"host 0 cannot listen on --master-addr {host}, --master-port {port}: {error.strerror}"
        ) from None
    with listener:
        listener.settimeout(_JOIN_SECONDS)
        yield listener


def _accept(listener: socket.socket, token: bytes) -> tuple[Connection, str]:
    """The next connection that knows the secret."""
    while True:
        try:
            plain, (address, *_) = listener.accept()
        except TimeoutError:
            raise EngineStoppedError(f"a host has joined, but not connected within {_JOIN_SECONDS} s") from None
        with plain, contextlib.suppress(OSError):
            plain.settimeout(_GREETING_SECONDS)
            if hmac.compare_digest(plain.recv(len(token), socket.MSG_WAITALL), token):
                return _framed(plain), address


def _framed(plain: socket.socket) -> Connection:
    """Only its `send_bytes` and `recv_bytes` are used, which pickle nothing."""
    plain.setblocking(True)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(plain.detach())


def _exit(end: End, reason: str) -> NoReturn:
    try:
        end(reason)
    finally:
        os._exit(1)
