"""The commands that measure and explain: `bench`, `simulate` and `replay`. Each imports its work when it runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxserve.bench.options import LoadOptions, OfflineOptions
from jaxserve.cli.flags import SERVER_ONLY, Model, engine_options, fields_of, flags_of, with_flags
from jaxserve.config import EngineOptions
from jaxserve.simulate.options import SimulateOptions

_OF_PREFIXES = ("enable_prefix_caching", "kv_cache_host_memory_bytes")
_NOT_COMPARED = (*SERVER_ONLY, *_OF_PREFIXES, "tokenizer", "lora_modules", "logits_processors", "step_timeout")


@with_flags(flags_of(OfflineOptions), flags_of(EngineOptions, without=("max_queued_requests", "step_timeout")))
def bench_throughput(model: Model, **flags: Any) -> None:
    """Time LLM.generate, with all requests queued at once."""
    from jaxserve.bench import offline

    offline.benchmark(engine_options(model, flags), OfflineOptions(**fields_of(OfflineOptions, flags)))


@with_flags(flags_of(EngineOptions, without=_NOT_COMPARED))
def bench_parallel(model: Model, **flags: Any) -> None:
    """Check the results of --tensor-parallel-size against one device's, and time both.

    If the model does not fit on one device, give --gpu-weights-percent, which applies to that one alone.
    """
    options = engine_options(model, flags | {"skip_tokenizer_init": True})

    from jaxserve.bench import parallel  # imports JAX

    parallel.benchmark(options)


@with_flags(flags_of(LoadOptions))
def bench_serve(**flags: Any) -> None:
    """Put load on a running server."""
    from jaxserve.bench import load

    load.benchmark(LoadOptions(**flags))


@with_flags(flags_of(EngineOptions))
def bench_fit(model: Model, output: Annotated[Path, typer.Option(help="The profile's file.")], **flags: Any) -> None:
    """Time a server's steps on this machine, and write a profile for `jaxserve simulate`."""
    from jaxserve.simulate import fit

    fit.benchmark(engine_options(model, flags), output)


@with_flags(flags_of(SimulateOptions))
def simulate(
    profile: Annotated[
        str, typer.Argument(help="A file of `jaxserve bench fit`, or h100-llama-8b.", metavar="PROFILE")
    ],
    **flags: Any,
) -> None:
    """Predict throughput and latency, or the cards that some traffic needs, with no GPU."""
    from jaxserve.simulate import command

    command.simulate(profile, SimulateOptions(**flags))


def replay(
    file: Annotated[Path, typer.Argument(help="A history that a server or an LLM has written.", metavar="FILE")],
    request: Annotated[str | None, typer.Option(help="Say why this request waited.", metavar="ID")] = None,
    perfetto: Annotated[Path | None, typer.Option(help="Write a timeline for Perfetto to this JSON file.")] = None,
) -> None:
    """Reproduce and explain the scheduler's recorded decisions, with no GPU and no weights."""
    from jaxserve.replay import command

    if not command.replay(file, request=request, timeline=perfetto):
        raise typer.Exit(3)
