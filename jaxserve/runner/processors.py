"""Users' own logits processors: finding them, checking them, and applying them to a slice."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.errors import InvalidInputError
from jaxserve.runner.entries import Entries
from jaxserve.runner.rules import Logits, Text

type Processor = Callable[..., Any]


def load_processors(sources: Mapping[str, Processor | str], vocab_size: int) -> dict[str, Processor]:
    """Traces each once, so that a faulty one stops the start and not a step."""
    shape, loaded = jax.ShapeDtypeStruct, {}
    logits, integer = shape((vocab_size,), jnp.float32), shape((), jnp.int32)
    for name, source in sources.items():
        try:
            loaded[name] = pkgutil.resolve_name(source) if isinstance(source, str) else source
            arguments = logits, shape((1024,), jnp.int32), integer, integer, shape((), jnp.float32)
            result = jax.eval_shape(loaded[name], *arguments)
        except Exception as error:
            cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
            raise InvalidInputError(f"{name!r} of logits_processors cannot be loaded and traced: {cause}") from error
        if (getattr(result, "shape", None), getattr(result, "dtype", None)) != (logits.shape, logits.dtype):
            raise InvalidInputError(f"{name!r} of logits_processors must return float32[{vocab_size}], got {result}")
    return loaded


def apply_processors(logits: Logits, entry: Entries, text: Text, processors: Iterable[Processor]) -> Logits:
    """A token that was ruled out stays so."""
    for index, processor in enumerate(processors):
        argument = entry.argument(index)
        changed = jax.vmap(processor)(logits, text.tokens, text.length[:, 0], entry.prompt_length[:, 0], argument)
        logits = jnp.where(jnp.isnan(argument)[:, None] | (logits == -jnp.inf), logits, changed)
    return logits
