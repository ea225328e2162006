"""Finds an adapter by its path or hub name, and reads it in the format that it has."""

import os
from dataclasses import replace

from jaxserve.adapters import peft, tensorrt
from jaxserve.adapters.adapter import Adapter, Base
from jaxserve.checkpoint import Checkpoint, PathLike, open_checkpoint
from jaxserve.errors import CheckpointError, InvalidInputError


def read_adapter(path: PathLike, base: Base, *, download_dir: PathLike | None = None) -> Adapter:
    return read_found(find_adapter(path, download_dir=download_dir), base)


def find_adapter(path: PathLike, *, download_dir: PathLike | None = None) -> Checkpoint:
    """Its folder, which can be read again with no network and from any working directory."""
    if os.path.isfile(os.path.expanduser(path)):
        raise CheckpointError(f"{path} is a file. Give the folder that holds {peft.CONFIG} and {peft.WEIGHTS}.")
    found = open_checkpoint(path, (peft.CONFIG, peft.WEIGHTS), download_dir=download_dir)
    return replace(found, folder=found.folder.resolve())


def read_found(found: Checkpoint, base: Base) -> Adapter:
    try:
        if (found.folder / tensorrt.WEIGHTS).exists() and not (found.folder / peft.WEIGHTS).exists():
            return tensorrt.read(found.folder, base)
        return peft.read(found, base)
    except (InvalidInputError, OSError) as error:
        raise CheckpointError(f"The adapter {found.name} cannot be used: {error}.") from error
