"""The `jaxserve` command. Its flags are made from the fields of the option classes, so each is declared once."""

import asyncio
import contextlib
import dataclasses
import inspect
import json
import logging
import os
import sys
from collections.abc import AsyncIterable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer
from typer.core import TyperCommand, TyperOption

from jaxserve import __version__, checks, files
from jaxserve.bench.options import LoadOptions, OfflineOptions
from jaxserve.config import EngineOptions, flag
from jaxserve.convert import convert
from jaxserve.engine.async_llm import AsyncLLM
from jaxserve.errors import CheckpointError, EngineStoppedError, GenerationError, InvalidInputError
from jaxserve.media import audio, images
from jaxserve.params import DEFAULTS, SamplingParams
from jaxserve.replicas.options import ReplicaOptions
from jaxserve.request import RequestOutput
from jaxserve.server import arguments, supervisor
from jaxserve.server.log import log_to_stderr
from jaxserve.server.options import ServerOptions
from jaxserve.simulate.options import SimulateOptions

logger = logging.getLogger("jaxserve")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
bench = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
app.add_typer(bench, name="bench", help="Measure throughput and latency.")

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.", metavar="MODEL")]
Adapter = Annotated[str | None, typer.Option(help="A PEFT adapter: a folder, a hub name, or one of --lora-modules.")]
Images = Annotated[list[Path] | None, typer.Option("--image", help="A PNG, JPEG or WebP file. May be repeated.")]

_REPEATED_FLAGS = {
    **dict.fromkeys(
        ("stop_token_ids", "allowed_token_ids", "dry_sequence_breaker_ids", "draft_token_ids"), list[int] | None
    ),
    **dict.fromkeys(("stop", "logit_bias", "bad_words", "bad_words_ids", "dry_sequence_breakers"), list[str] | None),
    **dict.fromkeys(("logits_processors", "choice", "lora_modules"), list[str] | None),
}
# What only the whole result can show.
_JSON_ONLY = ("logprobs", "prompt_logprobs", "prompt_logits", "output_logits", "n")
_SERVER_ONLY = ("skip_tokenizer_init", "max_queued_requests")  # of no use to one text prompt at a time
_OF_PREFIXES = ("enable_prefix_caching", "kv_cache_host_memory_bytes")
_NOT_COMPARED = (*_SERVER_ONLY, *_OF_PREFIXES, "tokenizer", "lora_modules", "logits_processors", "step_timeout")
_FAILURES = (InvalidInputError, CheckpointError, EngineStoppedError, GenerationError)
# JAX refuses to start with both set.
_MEMORY_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def _flags(options: type, *, without: tuple[str, ...] = (), **defaults: object) -> Iterator[inspect.Parameter]:
    """A flag for each field of a dataclass that has a default."""
    types = (
        get_type_hints(options)
        | _REPEATED_FLAGS
        | {"early_stopping": str, "json_schema": str | None, "speculative_config": str | None}
        | {"gpu_device_ids": str | None}
    )
    for field in dataclasses.fields(options):
        if field.default is dataclasses.MISSING or field.name in without:
            continue
        text = field.metadata["help"] + (" May be repeated." if field.name in _REPEATED_FLAGS else "")
        # A switch that is off by default needs no --no- form.
        names = [flag(field.name)] if field.default is False and types[field.name] is bool else []
        yield inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(field.name, field.default),
            annotation=Annotated[types[field.name], typer.Option(*names, help=text)],
        )


def _sampling_flags(*without: str, max_tokens: int) -> Iterator[inspect.Parameter]:
    # The engine's flag for logits_processors switches them on too, and logits are too many for a command line.
    without = (*without, "logits_processors", "draft_logits")
    return _flags(SamplingParams, without=without, max_tokens=max_tokens, early_stopping="false")


def _command(
    *groups: Iterator[inspect.Parameter], under: typer.Typer = app, name: str | None = None, **settings: Any
) -> Callable[[Callable[..., None]], None]:
    """Registers a command whose `**flags` stands for these groups of flags."""

    def register(function: Callable[..., None]) -> None:
        *own, _ = inspect.signature(function).parameters.values()
        parameters = [*own, *(parameter for group in groups for parameter in group)]
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        under.command(name, **settings)(function)

    return register


def _fields(options: type, flags: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: flags[field.name] for field in dataclasses.fields(options) if field.name in flags}


def _engine_options(model: str, flags: Mapping[str, Any]) -> EngineOptions:
    """Also gives JAX its share of the card, which it reads once, as it starts."""
    options = EngineOptions(model=model, **_fields(EngineOptions, flags))
    if name := next((name for name in _MEMORY_VARIABLES if os.environ.get(name)), None):
        logger.warning("%s is set: JAX takes that share of the card, whatever --gpu-memory-utilization asks", name)
    else:
        os.environ[_MEMORY_VARIABLES[0]] = str(options.gpu_memory_utilization)
    return options


def _with_adapter(adapter: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    """An adapter that --lora-modules does not name is named after its path."""
    named = EngineOptions(model="-", lora_modules=flags["lora_modules"]).lora_modules or {}
    if adapter is None and named:
        raise InvalidInputError("--lora-modules needs --adapter, which chooses among them")
    return flags if adapter is None else flags | {"lora_modules": {adapter: adapter} | named}


def _read_images(paths: list[Path] | None) -> list[bytes]:
    return [files.read_bytes(path, f"--image {path}", images.MAX_IMAGE_BYTES) for path in paths or ()]


def _was_given(context: typer.Context, name: str) -> bool:
    return (source := context.get_parameter_source(name)) is not None and source.name == "COMMANDLINE"


def _sampling_params(flags: Mapping[str, Any], options: EngineOptions) -> SamplingParams:
    biases = {}
    for entry in flags["logit_bias"] or ():
        token, _, bias = entry.partition("=")
        try:
            biases[int(token)] = float(bias)
        except ValueError:
            checks.refuse("--logit-bias", "TOKEN_ID=BIAS", entry)
    try:
        words = [[int(token) for token in word.split(",")] for word in flags["bad_words_ids"] or ()]
    except ValueError:
        checks.refuse("--bad-words-ids", "ID,ID,...", flags["bad_words_ids"])
    parsed = {
        "logit_bias": biases or None,
        "bad_words_ids": words or None,
        "early_stopping": {"true": True, "false": False}.get(flags["early_stopping"].lower(), flags["early_stopping"]),
        "logits_processors": list(options.logits_processors or ())
        or None,  # there is no other request to keep them for
    }
    return SamplingParams(**_fields(SamplingParams, {**flags, **parsed}))


@contextlib.contextmanager
def _streaming(options: EngineOptions) -> Iterator[tuple[AsyncLLM, asyncio.Runner]]:
    llm = AsyncLLM(**vars(options))
    with asyncio.Runner() as runner:
        try:
            yield llm, runner
        except KeyboardInterrupt:
            os._exit(130)  # closing would wait for the step that is compiling; all output is flushed as it is printed
        finally:
            runner.run(llm.close())


async def _show(results: AsyncIterable[RequestOutput]) -> str:
    """Prints an output as it comes, and returns it."""
    pieces = []
    try:
        async for result in results:
            pieces.append(result.outputs[0].text)
            print(pieces[-1], end="", flush=True)
    finally:
        if pieces:
            print(flush=True)
    return "".join(pieces)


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


class _Serve(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own: dict[str, arguments.Kind] = {
            name.removeprefix("--"): "switch" if option.is_flag else "list" if option.multiple else "value"
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for name in (*option.opts, *option.secondary_opts)
        }
        args, ctx.meta["variables"] = arguments.translate(args, os.environ, own)
        return super().parse_args(ctx, args)


@_command(_flags(ServerOptions), _flags(ReplicaOptions), _flags(EngineOptions), cls=_Serve)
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
    if variables := context.meta["variables"]:
        logger.info("Taken from the environment: %s", ", ".join(variables))
    try:
        replicas = ReplicaOptions(**_fields(ReplicaOptions, flags))
        replicas.check_beside(flags)
        if flags["model_repository"] is not None:
            model, flags = _with_repository(context, model, flags)
        if model is None:
            context.fail("Missing argument 'MODEL'.")
        options, server = _engine_options(model, flags), ServerOptions(**_fields(ServerOptions, flags))
        server.check_shares(options)
        if replicas.num_replicas:
            from jaxserve.replicas import command

            command.serve(options, server, replicas)
        elif server.node_rank:
            from jaxserve.parallel.serving import follow  # imports JAX

            follow(options, server)
        elif server.shard_uds_path:
            from jaxserve.parallel.mesh import show_only
            from jaxserve.shard.process import serve_shard  # imports JAX

            show_only(options.gpu_device_ids)
            serve_shard(options, server)
        else:
            supervisor.serve(options, server)
    except _FAILURES as error:
        if not flags["json_output"]:
            raise
        logger.error("%s", error)
        raise typer.Exit(1) from None


def _with_repository(context: typer.Context, model: str | None, flags: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model, and the flags with a Triton repository's settings in place of their defaults."""
    from jaxserve.frontends.triton.startup import plan_startup

    given = {name: value for name, value in _fields(EngineOptions, flags).items() if _was_given(context, name)}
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


@_command(_sampling_flags(max_tokens=128), _flags(EngineOptions, without=_SERVER_ONLY))
def generate(
    context: typer.Context,
    model: Model,
    text: Annotated[
        str | None,
        typer.Argument(help="The text to continue, with no chat template. Optional with --audio.", metavar="PROMPT"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON, at the end.")] = False,
    adapter: Adapter = None,
    image_paths: Images = None,
    recording: Annotated[Path | None, typer.Option("--audio", help="A WAV, FLAC or MP3 file to transcribe.")] = None,
    language: Annotated[str | None, typer.Option(help="The recording's language. Default: it is detected.")] = None,
    decoder_prompt: Annotated[str | None, typer.Option(help="How an encoder-decoder's output starts.")] = None,
    **flags: Any,
) -> None:
    """Continue a prompt, or transcribe a recording."""
    if text is None and recording is None:
        context.fail("Missing argument 'PROMPT'.")
    options = _engine_options(model, _with_adapter(adapter, flags))
    if recording is not None:
        if image_paths or decoder_prompt is not None or adapter is not None:
            raise InvalidInputError("--audio cannot be given with --image, --decoder-prompt or --adapter")
        greedy = {"temperature": 0, "max_tokens": None}
        flags |= {name: value for name, value in greedy.items() if not _was_given(context, name)}
        return _transcribe(
            options, recording, _sampling_params(flags, options), as_json, prompt=text, language=language
        )
    if language is not None:
        raise InvalidInputError("--language needs --audio")
    params = _sampling_params(flags, options)
    prompt: dict[str, Any] = {"prompt": checks.text("prompt", text, checks.INT32_MAX)}
    if image_paths:
        prompt["multi_modal_data"] = {"image": _read_images(image_paths)}
    if decoder_prompt is not None:
        prompt = {"encoder_prompt": prompt, "decoder_prompt": decoder_prompt}
    if as_json:
        from jaxserve.engine.llm import LLM

        with LLM(**vars(options)) as batch:
            (result,) = batch.generate([prompt], params, adapter=adapter)
        print(json.dumps(dataclasses.asdict(result), default=lambda logits: logits.tolist()))
        if result.outputs[0].finish_reason == "error":  # its cause is in the log
            raise typer.Exit(1)
    elif asked := [name for name in _JSON_ONLY if getattr(params, name) != DEFAULTS[name]]:
        raise InvalidInputError(f"{flag(asked[0])} needs --json")
    else:
        with _streaming(options) as (llm, runner):
            runner.run(_show(llm.generate(prompt, params, adapter=adapter)))


def _transcribe(options: EngineOptions, path: Path, params: SamplingParams, as_json: bool, **settings: Any) -> None:
    if asked := [name for name in _JSON_ONLY if getattr(params, name) != DEFAULTS[name]]:
        raise InvalidInputError(f"{flag(asked[0])} cannot be given with --audio")
    recording = files.read_bytes(path, f"--audio {path}", audio.MAX_BYTES)
    with _streaming(options) as (llm, runner):
        result = runner.run(llm.transcribe(recording, params, **settings))
        print(json.dumps(dataclasses.asdict(result)) if as_json else result.text, flush=True)


@_command(_sampling_flags(*_JSON_ONLY, max_tokens=1024), _flags(EngineOptions, without=_SERVER_ONLY))
def chat(
    model: Model,
    system_prompt: Annotated[str | None, typer.Option(help="The conversation's system message.")] = None,
    adapter: Adapter = None,
    image_paths: Images = None,
    **flags: Any,
) -> None:
    """Talk to a model, a line at a time. Ctrl-D ends. Images go with the first line."""
    options = _engine_options(model, _with_adapter(adapter, flags))
    shown = [{"type": "image", "image": file} for file in _read_images(image_paths)]
    params = _sampling_params(flags, options)
    history: list[dict[str, Any]] = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
    with _streaming(options) as (llm, runner):
        for line in _typed_lines():
            asked = [*history, {"role": "user", "content": [*shown, {"type": "text", "text": line}] if shown else line}]
            try:
                reply = runner.run(_show(llm.chat(asked, params, adapter=adapter)))
                history, shown = [*asked, {"role": "assistant", "content": reply}], []
            except InvalidInputError as error:
                if not sys.stdin.isatty():
                    raise
                _complain(error)  # a line that is too long need not cost the conversation


def _typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.removesuffix("\n") for line in files.lines(sys.stdin.buffer, "standard input") if line.strip())
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` editing and history
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> ")).strip():
                yield line


app.command()(convert)


@_command(_flags(OfflineOptions), _flags(EngineOptions, without=("max_queued_requests", "step_timeout")), under=bench)
def throughput(model: Model, **flags: Any) -> None:
    """Time LLM.generate, with all requests queued at once."""
    from jaxserve.bench import offline

    offline.benchmark(_engine_options(model, flags), OfflineOptions(**_fields(OfflineOptions, flags)))


@_command(_flags(EngineOptions, without=_NOT_COMPARED), under=bench, name="parallel")
def bench_parallel(model: Model, **flags: Any) -> None:
    """Check the results of --tensor-parallel-size against one device's, and time both.

    If the model does not fit on one device, give --gpu-weights-percent, which applies to that one alone.
    """
    options = _engine_options(model, flags | {"skip_tokenizer_init": True})

    from jaxserve.bench import parallel  # imports JAX

    parallel.benchmark(options)


@_command(_flags(LoadOptions), under=bench, name="serve")
def bench_serve(**flags: Any) -> None:
    """Put load on a running server."""
    from jaxserve.bench import load

    load.benchmark(LoadOptions(**flags))


@_command(_flags(EngineOptions), under=bench, name="fit")
def bench_fit(model: Model, output: Annotated[Path, typer.Option(help="The profile's file.")], **flags: Any) -> None:
    """Time a server's steps on this machine, and write a profile for `jaxserve simulate`."""
    from jaxserve.bench import fit

    fit.benchmark(_engine_options(model, flags), output)


@_command(_flags(SimulateOptions))
def simulate(
    profile: Annotated[
        str, typer.Argument(help="A file of `jaxserve bench fit`, or h100-llama-8b.", metavar="PROFILE")
    ],
    **flags: Any,
) -> None:
    """Predict throughput and latency, or the cards that some traffic needs, with no GPU."""
    from jaxserve.simulate import command

    command.simulate(profile, SimulateOptions(**flags))


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(help="A history that a server or an LLM has written.", metavar="FILE")],
    request: Annotated[str | None, typer.Option(help="Say why this request waited.", metavar="ID")] = None,
    perfetto: Annotated[Path | None, typer.Option(help="Write a timeline for Perfetto to this JSON file.")] = None,
) -> None:
    """Reproduce and explain the scheduler's recorded decisions, with no GPU and no weights."""
    from jaxserve.replay import command

    if not command.replay(file, request=request, timeline=perfetto):
        raise typer.Exit(3)


def _complain(error: Exception) -> None:
    print("error:", *str(error).splitlines(), file=sys.stderr)


def main() -> None:
    try:
        app(prog_name="jaxserve")
    except _FAILURES as error:
        _complain(error)
        sys.exit(1)
