"""`jaxserve generate` and `jaxserve chat`."""

import asyncio
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import AsyncIterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxserve import checks, files
from jaxserve.cli.failures import complain
from jaxserve.cli.flags import (
    SERVER_ONLY,
    Model,
    engine_options,
    flags_of,
    sampling_flags,
    sampling_params,
    was_given,
    with_flags,
)
from jaxserve.config import EngineOptions, flag
from jaxserve.engine.async_llm import AsyncLLM
from jaxserve.errors import InvalidInputError
from jaxserve.media import audio, images
from jaxserve.params import DEFAULTS, SamplingParams
from jaxserve.request import RequestOutput

Adapter = Annotated[str | None, typer.Option(help="A PEFT adapter: a folder, a hub name, or one of --lora-modules.")]
Images = Annotated[list[Path] | None, typer.Option("--image", help="A PNG, JPEG or WebP file. May be repeated.")]

# What only the whole result can show.
_JSON_ONLY = ("logprobs", "prompt_logprobs", "prompt_logits", "output_logits", "n")


@with_flags(sampling_flags(max_tokens=128), flags_of(EngineOptions, without=SERVER_ONLY))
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
    options = engine_options(model, _with_adapter(adapter, flags))
    if recording is not None:
        if image_paths or decoder_prompt is not None or adapter is not None:
            raise InvalidInputError("--audio cannot be given with --image, --decoder-prompt or --adapter")
        greedy = {"temperature": 0, "max_tokens": None}
        flags |= {name: value for name, value in greedy.items() if not was_given(context, name)}
        return _transcribe(options, recording, sampling_params(flags, options), as_json, prompt=text, language=language)
    if language is not None:
        raise InvalidInputError("--language needs --audio")
    params = sampling_params(flags, options)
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


@with_flags(sampling_flags(*_JSON_ONLY, max_tokens=1024), flags_of(EngineOptions, without=SERVER_ONLY))
def chat(
    model: Model,
    system_prompt: Annotated[str | None, typer.Option(help="The conversation's system message.")] = None,
    adapter: Adapter = None,
    image_paths: Images = None,
    **flags: Any,
) -> None:
    """Talk to a model, a line at a time. Ctrl-D ends. Images go with the first line."""
    options = engine_options(model, _with_adapter(adapter, flags))
    shown = [{"type": "image", "image": file} for file in _read_images(image_paths)]
    params = sampling_params(flags, options)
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
                complain(error)  # a line that is too long need not cost the conversation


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


def _with_adapter(adapter: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    """An adapter that --lora-modules does not name is named after its path."""
    named = EngineOptions(model="-", lora_modules=flags["lora_modules"]).lora_modules or {}
    if adapter is None and named:
        raise InvalidInputError("--lora-modules needs --adapter, which chooses among them")
    return flags if adapter is None else flags | {"lora_modules": {adapter: adapter} | named}


def _read_images(paths: list[Path] | None) -> list[bytes]:
    return [files.read_bytes(path, f"--image {path}", images.MAX_IMAGE_BYTES) for path in paths or ()]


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
