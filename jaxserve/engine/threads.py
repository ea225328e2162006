"""Decides which work on a caller's text is long enough to leave the event loop."""

import asyncio
import operator
from collections.abc import Callable, Mapping

from jaxserve.engine import intake
from jaxserve.params import guide_field
from jaxserve.request import SamplingParams

FILES = object()  # for `EngineClient.prepare`: the source of work that decodes images or audio
_INLINE_LENGTH = 2048  # characters or ids that take about a millisecond


async def off_loop_if_long[T](work: Callable[[], T], source: object) -> T:
    """Runs `work` in a thread if what it reads is long enough to hold up other streams."""
    return await asyncio.to_thread(work) if _length(source) > _INLINE_LENGTH else work()


def texts_of(prompt: object, params: SamplingParams) -> object:
    """All that checking a request will tokenise, or anything long if it has media to hash or a grammar to try."""
    if intake.has_files(prompt):
        return FILES
    if intake.has_media(prompt) or (isinstance(params, SamplingParams) and guide_field(params)):
        return range(_INLINE_LENGTH + 1)
    words = [*(getattr(params, "bad_words", None) or ()), *(getattr(params, "dry_sequence_breakers", None) or ())]
    return {"prompt": prompt, "words": "".join(words)} if words else prompt


def _length(source: object) -> int:
    """The characters and entries in a prompt, a conversation or a list of logprobs, counted until they are many."""
    pending, total = [source], 0
    while pending and total <= _INLINE_LENGTH:
        value = pending.pop()
        total += operator.length_hint(value)
        if isinstance(value, Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
            pending += value[:_INLINE_LENGTH]
    return total
