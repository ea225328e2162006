"""The errors that a command shows as one line, with no traceback."""

import sys

from jaxserve.errors import CheckpointError, EngineStoppedError, GenerationError, InvalidInputError

FAILURES = (InvalidInputError, CheckpointError, EngineStoppedError, GenerationError)


def complain(error: Exception) -> None:
    print("error:", *str(error).splitlines(), file=sys.stderr)
