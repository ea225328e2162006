"""`jaxserve convert`: writes a model as a folder that loads with no more work. JAX is imported only when it runs."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from jaxserve.checkpoint import INDEX, MANIFEST, TOKENIZER_FILES, PathLike, open_checkpoint
from jaxserve.config import QUANTIZATIONS
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.text.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from jaxserve.models.config import ModelConfig
    from jaxserve.models.source import Source


def convert(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.", metavar="MODEL")],
    out: Annotated[Path, typer.Argument(help="The folder to make.", metavar="OUT")],
    quantization: Annotated[
        str | None, typer.Option(help="fp8, fp8_static, int8, int4 (groups of 64) or int4_g128. Default: as stored.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of the model on the hub.")] = None,
    download_dir: Annotated[
        str | None, typer.Option(help="Where downloads are kept, in place of the Hugging Face cache.")
    ] = None,
    skip_tokenizer_init: Annotated[bool, typer.Option("--skip-tokenizer-init", help="Store no tokenizer.")] = False,
) -> None:
    """Save a model, quantised if asked, with its tokenizer."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # Orbax starts JAX, which would claim a card that may be serving
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the partial folder is removed
    write_converted(
        model,
        out,
        quantization=quantization,
        revision=revision,
        download_dir=download_dir,
        with_tokenizer=not skip_tokenizer_init,
    )


def write_converted(
    model: PathLike,
    out: PathLike,
    *,
    quantization: str | None = None,
    revision: str | None = None,
    download_dir: PathLike | None = None,
    with_tokenizer: bool = True,
) -> None:
    from jaxserve.models import converted
    from jaxserve.models.config import CONFIG_FILES, read_config
    from jaxserve.models.source import choose_quantization, open_source

    out = Path(os.path.realpath(os.path.expanduser(out)))
    if "[" in str(out.parent) or "\\" in str(out):
        raise InvalidInputError(f"Orbax cannot write to {out}, for its [ or \\. Convert to another place, and move it.")
    _check_free(out)
    copied = [*(file for file in CONFIG_FILES if file != MANIFEST), *(TOKENIZER_FILES if with_tokenizer else ())]
    checkpoint = open_checkpoint(model, (*copied, MANIFEST, INDEX), revision=revision, download_dir=download_dir)
    config = read_config(checkpoint)
    quantization = choose_quantization(checkpoint, config, quantization)
    if config.scheme and (config.scheme.levels == "int4" or quantization not in QUANTIZATIONS):
        raise InvalidInputError(
            f"{checkpoint.name} is stored as {config.scheme}, which a converted folder cannot hold. Serve it as it is: "
            "it has no rounding left to do."
        )
    if with_tokenizer:
        if not (checkpoint.folder / "tokenizer.json").is_file():
            raise checkpoint.missing("tokenizer.json", "Add it, or give --skip-tokenizer-init to store no tokenizer.")
        load_tokenizer(checkpoint.folder)  # a broken one is better found now than when the folder is served
    with _new_folder(out) as folder:
        tensors = _read(open_source(checkpoint, config, quantization), config)
        for file in copied:
            if (checkpoint.folder / file).is_file():
                shutil.copyfile(checkpoint.folder / file, folder / file)
        with _interrupts_deferred():  # Orbax's threads cannot be stopped, and would refill a folder that was removed
            converted.write_weights(folder, tensors, quantization)


def _read(source: "Source", config: "ModelConfig") -> dict[str, np.ndarray]:
    """Every tensor under its name in transformers. What is not quantised keeps its type."""
    from jaxserve.models import llama
    from jaxserve.models.source import kv_scale_names
    from jaxserve.models.weights import read_each

    def read(weight: str) -> dict[str, np.ndarray]:
        if weight not in source.quantized:
            return {name: source.read_plain(name) for name in source.layout[weight]}
        parts = [source.read_quantized(name) for name in source.layout[weight]]
        if len(parts) > len(layout[weight]):  # GPTQModel saves apart what Phi-3 joins
            parts = [{key: np.concatenate([part[key] for part in parts]) for key in parts[0]}]
        return {
            name.removesuffix("weight") + key: values
            for name, part in zip(layout[weight], parts, strict=True)
            for key, values in part.items()
        }

    layout, names = llama.layout(config, own_head=False), kv_scale_names(config.num_layers)
    tensors = {names[weight]: source.read_scale(name) for weight, name in source.kv_scales.items()}
    for group in read_each(source.layout, source.tensors, read).values():
        tensors |= group
    return tensors


def _check_free(out: Path) -> None:
    """An empty folder will do, unless a rename cannot take its place."""
    if not os.path.lexists(out):
        return
    if not (out.is_dir() and os.access(out, os.R_OK)) or any(out.iterdir()):
        raise InvalidInputError(f"{out} exists, and convert overwrites nothing. Name a new folder, or remove it.")
    if out.is_mount() or out == Path.cwd():
        raise InvalidInputError(f"{out} is a mount point or the current folder. Name a new folder inside it.")


@contextlib.contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` in one rename, once all of it is on the disk, or else is removed."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".jaxserve-partial-", dir=out.parent) as scratch:
            folder = Path(scratch) / "model"  # the scratch folder itself is private to its owner
            folder.mkdir()
            yield folder
            for path in [*folder.rglob("*"), folder]:
                _flush(path)
            if out.is_dir():
                shutil.copymode(out, folder)
            folder.rename(out)  # fails if something has put files there in the meantime
        _flush(out.parent)
    except OSError as error:
        raise CheckpointError(f"{out} could not be written: {error}") from error


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    caught: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
