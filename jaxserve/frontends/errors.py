"""The errors that only a server has. Each protocol gives them, and those of `jaxserve.errors`, a form of its own."""

import contextlib
import logging
import re
import traceback
from collections.abc import Callable, Iterator

from jaxserve.engine.loop import describe
from jaxserve.errors import DeadEndError, EngineStoppedError, GenerationError, InvalidInputError, OverloadedError

logger = logging.getLogger("jaxserve")

_FIELD = re.compile(r"^[a-z_]+|\b(?:n|[a-z]+(?:_[a-z]+)+)\b")  # a message's first word, and any that is not English
_QUOTATION = re.compile(", got |cannot be used: |$")  # what follows is the caller's own text


class MalformedError(InvalidInputError):
    """A body is not JSON, or not of the route's shape."""


class TooLargeError(InvalidInputError):
    """A body is past `max_request_bytes` or `max_media_bytes`."""


class NotFoundError(InvalidInputError):
    """The request names a model that is not served."""


class UnsupportedError(InvalidInputError):
    """The protocol has this feature, and jaxserve does not."""


class UnauthorizedError(Exception):
    """The key is missing or wrong."""


def presentable(error: Exception) -> Exception:
    """The error if callers know its kind. Any other is the server's fault: it is logged, and becomes one they know."""
    if isinstance(error, DeadEndError):
        return InvalidInputError(str(error))
    if isinstance(
        error, InvalidInputError | OverloadedError | EngineStoppedError | GenerationError | UnauthorizedError
    ):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))  # and not the message, which may quote a prompt
    logger.error("A call failed with %s. Traceback:\n%s", type(error).__name__, frames.rstrip())
    return GenerationError(describe(error))


@contextlib.contextmanager
def in_callers_terms(spelt: Callable[[str], str]) -> Iterator[None]:
    """The library's refusals name its own fields. `spelt` gives the caller's name for one, and any other word back."""
    try:
        yield
    except (InvalidInputError, DeadEndError) as error:
        ours = _QUOTATION.split(message := str(error), 1)[0]
        error.args = (_FIELD.sub(lambda word: spelt(word[0]), ours) + message[len(ours) :],)
        raise


def by_kind[T](table: dict[type[Exception], T], error: Exception) -> T:
    """The entry of the error's own class, or else of its nearest base."""
    return next(table[kind] for kind in type(error).__mro__ if kind in table)
