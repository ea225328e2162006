"""`jaxserve serve --shard-uds-path`: one process, which owns the device and listens on a Unix socket alone."""

import contextlib
import dataclasses
import logging
import os
import queue
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import grpc

from jaxserve.config import EngineOptions, flag
from jaxserve.engine import watchdog
from jaxserve.engine.loop import describe
from jaxserve.errors import CheckpointError, EngineStoppedError, GenerationError, InvalidInputError
from jaxserve.frontends.options import ServerOptions
from jaxserve.frontends.rpc import parse
from jaxserve.net.options import DEFAULT_PORTS
from jaxserve.shard import generate_pb2 as pb
from jaxserve.shard.service import Service

logger = logging.getLogger("jaxserve")

_SERVICE = pb.DESCRIPTOR.services_by_name["TextGenerationService"]
_OWN_OPTIONS = ("shard_uds_path", "json_output", "max_input_tokens", "watermark_gamma", "watermark_delta")
_LISTENING_OPTIONS = ("host", *DEFAULT_PORTS, "api_server_count")
_ROUTERS_ENGINE_OPTIONS = (
    "batch_scheduler_policy",
    "max_queued_requests",
    "replay_dir",
    "replay_steps",
    "replay_tokens",
)
_MAX_MESSAGE_BYTES = 2**31 - 1
_MAX_DETAIL_LENGTH = 512  # escaped, it stays under the 8 KiB of metadata that clients accept
_FAREWELL_SECONDS = 1.0  # for the last reply to reach the router


def serve_shard(options: EngineOptions, server_options: ServerOptions) -> NoReturn:
    """Until a signal comes, or the device fails or hangs. The socket's file exists only while calls are answered."""
    _check_options(options, server_options)
    path = os.path.abspath(f"{server_options.shard_uds_path}-0")
    _check_socket(path)
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # or transformers would spend seconds importing it
    service = Service(options, server_options, path)

    statuses: queue.SimpleQueue[int] = queue.SimpleQueue()

    def hung(reason: str) -> None:
        logger.error("%s", reason)
        statuses.put(1)

    pulse = watchdog.guard(options.step_timeout, hung)
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(_handler(service, name, statuses, pulse))
        for name in _SERVICE.methods_by_name
    }
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES)])
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: statuses.put(0))
    server.add_insecure_port(f"unix:{path}")
    server.start()
    logger.info("A shard for TGI's router on unix://%s", path)

    status = statuses.get()
    server.stop(_FAREWELL_SECONDS).wait(2 * _FAREWELL_SECONDS)
    Path(path).unlink(missing_ok=True)
    os._exit(status)  # a Warmup that still compiles must not hold up the exit


def _handler(
    service: Service, name: str, statuses: queue.SimpleQueue[int], pulse: watchdog.Pulse
) -> Callable[[bytes, grpc.ServicerContext], bytes]:
    method, kind = getattr(service, name), getattr(pb, f"{name}Request")

    def handle(raw: bytes, context: grpc.ServicerContext) -> bytes:
        if name != "Warmup":  # which loads and compiles
            pulse.work()
        try:
            return method(parse(kind, raw, _MAX_MESSAGE_BYTES)).SerializeToString()
        except (InvalidInputError, CheckpointError, GenerationError, EngineStoppedError) as error:
            reason = str(error)
            logger.warning("%s failed: %r", name, reason)
        except Exception as error:
            reason = describe(error)
            logger.exception("%s failed", name)
            if service.is_warm:  # the cache may have been donated to a step that never ran
                statuses.put(1)
        finally:
            pulse.rest()
        context.set_code(grpc.StatusCode.INTERNAL)
        context.set_details(reason[:_MAX_DETAIL_LENGTH])
        return b""

    return handle


def _check_options(options: EngineOptions, server_options: ServerOptions) -> None:
    routers = [name for name in _changed(server_options) if name not in _OWN_OPTIONS]
    routers += [name for name in _changed(options) if name in _ROUTERS_ENGINE_OPTIONS]
    if refused := [name for name in routers if name not in _LISTENING_OPTIONS]:
        raise InvalidInputError(
            f"{flag(refused[0])} cannot be used with --shard-uds-path: TGI's router faces the clients and forms the "
            "batches, so such settings are its own"
        )
    if routers:
        logger.warning("A shard opens no port, so these are not used: %s", ", ".join(map(flag, routers)))
    for name in (
        "speculative_config",
        "logits_processors",
        "skip_tokenizer_init",
        "max_cpu_loras",
        "kv_cache_host_memory_bytes",
        "max_prompt_embedding_table_size",
    ):
        if getattr(options, name):
            raise InvalidInputError(f"{flag(name)} is not supported with --shard-uds-path")


def _changed(options: EngineOptions | ServerOptions) -> list[str]:
    return [field.name for field in dataclasses.fields(options) if getattr(options, field.name) != field.default]


def _check_socket(path: str) -> None:
    """gRPC would take the place of a shard that is running, and gives no reason when it cannot listen."""
    try:
        if Path(path).is_socket():
            with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionRefusedError):
                probe.connect(path)
                raise InvalidInputError(f"another process listens on {path}: stop it, or change --shard-uds-path")
            os.unlink(path)
        if os.path.lexists(path):
            raise InvalidInputError(f"--shard-uds-path cannot be used: {path} exists, and is not a socket")
        beside = f"{path[:-1]}_"  # whoever waits for `path` takes its existence to mean that the shard is ready
        with socket.socket(socket.AF_UNIX) as trial:
            trial.bind(beside)
        os.unlink(beside)
    except OSError as error:
        raise InvalidInputError(f"--shard-uds-path cannot be used: {path}: {error.strerror or error}") from None
