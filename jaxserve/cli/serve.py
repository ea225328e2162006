"""`jaxserve serve`: takes other servers' flags too, and starts the kind of process that they ask for."""

import logging
import os
import signal
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from jaxserve import xla_flags
from jaxserve.cli.failures import FAILURES
from jaxserve.cli.flags import engine_options, fields_of, flags_of, was_given, with_flags
from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.options import ServerOptions
from jaxserve.replicas.options import ReplicaOptions
from jaxserve.server import arguments, supervisor
from jaxserve.server.log import log_to_stderr

logger = logging.getLogger("jaxserve")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own: dict[str, arguments.Kind] = {
            name.removeprefix("--"): "switch" if option.is_flag else "list" if option.multiple else "value"
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for name in (*option.opts, *option.secondary_opts)
        }
        args, ctx.meta["variables"] = arguments.translate(args, os.environ, own)
        return super().parse_args(ctx, args)


@with_flags(flags_of(ServerOptions), flags_of(ReplicaOptions), flags_of(EngineOptions))
def serve(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(help="A name on the hub, or a folder. --model-repository may name it.", metavar="MODEL"),
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model over gRPC and HTTP, with OpenAI's, TGI's and Triton's APIs.

    vLLM's flags and --config file, and TGI's flags and variables, are taken too, or refused with advice.
    """
    log_to_stderr(as_json=flags["json_output"])
    # The supervisor takes this signal over. It must not end a gateway, a follower or a shard.
    signal.signal(signal.SIGUSR1, lambda *_: logger.warning("SIGUSR1 writes no history: this process has no scheduler"))
    if variables := context.meta["variables"]:
        logger.info("Taken from the environment: %s", ", ".join(variables))
    try:
        replicas = ReplicaOptions(**fields_of(ReplicaOptions, flags))
        replicas.check_beside(flags)
        if flags["model_repository"] is not None:
            model, flags = _with_repository(context, model, flags)
        if model is None:
            context.fail("Missing argument 'MODEL'.")
        options, server = engine_options(model, flags), ServerOptions(**fields_of(ServerOptions, flags))
        server.check_shares(options)
        xla_flags.keep_one_trace()
        if replicas.num_replicas:
            from jaxserve.replicas import command

            command.serve(options, server, replicas)
        elif server.node_rank:
            from jaxserve.hosts.serving import follow  # imports JAX

            follow(options, server)
        elif server.shard_uds_path:
            from jaxserve.parallel.mesh import show_only
            from jaxserve.shard.process import serve_shard  # imports JAX

            show_only(options.gpu_device_ids)
            serve_shard(options, server)
        else:
            supervisor.serve(options, server)
    except FAILURES as error:
        if not flags["json_output"]:
            raise
        logger.error("%s", error)
        raise typer.Exit(1) from None


def _with_repository(context: typer.Context, model: str | None, flags: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model, and the flags with a Triton repository's settings in place of their defaults."""
    from jaxserve.frontends.triton.startup import plan_startup

    given = {name: value for name, value in fields_of(EngineOptions, flags).items() if was_given(context, name)}
    startup = plan_startup(flags["model_repository"], model, given, flags["kv_role"])
    for note in startup.notes:
        logger.warning("Model repository: %s", note)
    if devices := startup.devices:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible and max(devices) >= len(visible.split(",")):
            raise InvalidInputError(f"gpu_device_ids has {max(devices)}, but CUDA_VISIBLE_DEVICES is {visible}")
        if visible != "":  # which hides every card
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[i] if visible else str(i) for i in devices)
    return startup.model, flags | startup.options
