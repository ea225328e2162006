"""Checks what a peer sends before the device sees it. Having the secret does not make a peer free of faults."""

import itertools

import ml_dtypes
import numpy as np

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.engine.intake import MAX_NAME_LENGTH
from jaxserve.errors import InvalidInputError
from jaxserve.request import Media, Request, SamplingParams
from jaxserve.scheduler import media
from jaxserve.scheduler.state import limits_of
from jaxserve.split.wire import Order, PeerError, Prompt

_PROMPT_ONLY = SamplingParams(max_tokens=0, temperature=0)


def check_order(order: Order, info: EngineInfo) -> None:
    checks.integer("block_pages", order.block_pages, 1)
    checks.integer("priority", order.priority, -checks.INT32_MAX - 1)
    if any(a >= b for a, b in itertools.pairwise([-1, *order.places, info.max_model_len // info.block_size])):
        raise InvalidInputError(f"the pages must be in order, and within max_model_len, which is {info.max_model_len}")


def request_for(prompt: Prompt, name: str, priority: int, info: EngineInfo) -> Request:
    """One that computes the prompt, and has the adapter's digest in place of its name."""
    checks.integer("the prompt's length", len(prompt.token_ids), 1, info.max_model_len - 1)
    checks.token_ids("each token id", prompt.token_ids, info.vocab_size)
    if prompt.cache_salt is not None:
        checks.text("cache_salt", prompt.cache_salt, MAX_NAME_LENGTH)
    for medium in prompt.media:
        _check_medium(medium, info)
    request = Request(
        request_id=name,
        prompt_token_ids=prompt.token_ids,
        params=_PROMPT_ONLY,
        priority=priority,
        cache_salt=prompt.cache_salt,
        adapter=prompt.adapter,
        media=prompt.media,
    )
    media.check(request, limits_of(info))
    return request


def _check_medium(medium: Media, info: EngineInfo) -> None:
    form: tuple[str, tuple[int, ...], int]
    if medium.encoded:
        checks.integer("a soft prompt's rows", medium.length, 1, info.max_prompt_embedding_table_size)
        form = "float32", (medium.length, info.hidden_size), medium.length
    elif info.encoder and info.max_num_images:
        form = info.encoder.dtype, info.encoder.shape, info.encoder.length
    else:
        raise InvalidInputError("it takes no images")
    size = np.dtype(form[0]).itemsize * int(np.prod(form[1]))
    if (medium.dtype, medium.shape, medium.length) != form or len(medium.data) != size or medium.start is None:
        raise InvalidInputError("a medium does not have the model's shape")
    if Media.of(medium.array(), length=medium.length, start=medium.start, encoded=medium.encoded) != medium:
        raise InvalidInputError("a medium does not have its digest")
    if medium.encoded and not np.isfinite(medium.array()).all():
        raise InvalidInputError("a soft prompt has values that are not finite")


def check_pages(array: np.ndarray, vocab_size: int) -> None:
    """Integers are a proposer's copy of the text. Floats are judged by their bits, as NumPy is slow on 16-bit ones."""
    unsigned = np.dtype(f"u{array.itemsize}")
    if array.dtype.kind in "ib":
        if array.view(unsigned).max() >= (2 if array.dtype.kind == "b" else vocab_size):
            raise PeerError("its pages have token ids or flags that are out of range")
        return
    largest = ml_dtypes.finfo(array.dtype).max
    highest, lowest = np.array([largest, -largest], array.dtype).view(unsigned).tolist()
    # Read with a sign, the positive values have the highest bits; read with none, the negative ones do.
    if array.view(f"i{array.itemsize}").max() > highest or array.view(unsigned).max() > lowest:
        raise PeerError("its pages have values that are NaN or infinite")
