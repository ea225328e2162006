"""What to tell a user whose device has run out of memory. XLA's own message names no option."""

import contextlib
import re
from collections.abc import Iterator

from jaxserve.errors import InvalidInputError

ADVICE = (
    "the device ran out of memory. Lower gpu_memory_utilization or kv_cache_tokens, which size the cache, or "
    "max_num_batched_tokens or max_num_seqs, which size a step; and see that no other process uses the card"
)
# As XLA's allocators, the CUDA driver and cuBLAS word it. JAX has no one type for these.
_SIGNS = re.compile(r"out[ _]of[ _]memory|RESOURCE_EXHAUSTED: Failed to allocate|_STATUS_ALLOC_FAILED", re.IGNORECASE)


def is_exhaustion(error: BaseException) -> bool:
    foreign = type(error).__module__.partition(".")[0] != "jaxserve"
    return foreign and isinstance(error, RuntimeError | ValueError) and bool(_SIGNS.search(str(error)))


@contextlib.contextmanager
def refusing_the_start() -> Iterator[None]:
    """Like a lack of memory that was foreseen."""
    try:
        yield
    except Exception as error:
        if is_exhaustion(error):
            raise InvalidInputError(
                f"{ADVICE}. A model larger than the card needs quantization, tensor_parallel_size or "
                f"gpu_weights_percent ({str(error).splitlines()[0]})"
            ) from error
        raise
