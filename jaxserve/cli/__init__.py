"""The `jaxserve` command."""

import sys
from typing import Annotated

import typer

from jaxserve import __version__
from jaxserve.cli import prompts, serve, tools
from jaxserve.cli.failures import FAILURES, complain
from jaxserve.convert import convert
from jaxserve.server.log import log_to_stderr

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(cls=serve.Command)(serve.serve)
for command in (prompts.generate, prompts.chat, convert, tools.simulate, tools.replay):
    app.command()(command)

bench = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
app.add_typer(bench, name="bench", help="Measure throughput and latency.")
bench.command("throughput")(tools.bench_throughput)
bench.command("parallel")(tools.bench_parallel)
bench.command("serve")(tools.bench_serve)
bench.command("fit")(tools.bench_fit)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jaxserve {__version__}")
        raise typer.Exit


@app.callback()
def _jaxserve(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """An LLM inference server for NVIDIA GPUs, in JAX and Pallas."""
    log_to_stderr()


def main() -> None:
    try:
        app(prog_name="jaxserve")
    except FAILURES as error:
        complain(error)
        sys.exit(1)
