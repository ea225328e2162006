"""Where recordings are kept: a folder that holds the newest few, each readable by its owner alone."""

import contextlib
import datetime
import logging
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from jaxserve.config import EngineOptions
from jaxserve.errors import InvalidInputError

logger = logging.getLogger("jaxserve")

MOST_FILES = 16
_OURS = re.compile(r"\d{8}T\d{6}\.\d{6}Z-[a-z]+-\d+\.replay")


def for_server(options: EngineOptions) -> EngineOptions:
    """A server records unless it is told not to. It still starts where it cannot write, as in a read-only container."""
    if options.replay_dir is not None or not options.replay_steps:
        return options
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    recording = replace(options, replay_dir=os.path.join(state, "jaxserve", "replay"))
    try:
        prepare(recording)
    except InvalidInputError as error:
        if options.replay_tokens or options.replay_steps != EngineOptions.replay_steps:
            raise
        logger.warning("The scheduler's history is not kept: %s. Give --replay-dir, or --replay-steps 0", error)
        return options
    return recording


def prepare(options: EngineOptions) -> None:
    """Raises now if a file could not be written later."""
    if (folder := options.replay_dir) is None:
        if options.replay_tokens or options.replay_steps not in (0, EngineOptions.replay_steps):
            raise InvalidInputError("replay_steps and replay_tokens need replay_dir")
        return
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidInputError(f"replay_dir {folder} cannot be written to: {reason}") from None


def save(folder: Path, cause: str, content: bytes) -> Path:
    """The file appears whole or not at all, and older ones go only once it has."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    path = folder / f"{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}Z-{cause}-{os.getpid()}.replay"
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=".part", delete_on_close=False) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, path)
    others = sorted(other for other in folder.iterdir() if _OURS.fullmatch(other.name) and other != path)
    for old in others[: 1 - MOST_FILES]:
        with contextlib.suppress(OSError):  # another server's, or removed by it
            old.unlink()
    return path
