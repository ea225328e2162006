"""The log's line of load, rates and cache use."""

import asyncio
import contextlib
import logging
import time

from jaxserve.engine.client import EngineClient
from jaxserve.errors import EngineStoppedError
from jaxserve.metrics.recorder import Recorder

logger = logging.getLogger("jaxserve")

_LINE = (
    "%(running)d running, %(waiting)d waiting; %(prompt_tokens_per_s).1f prompt and %(output_tokens_per_s).1f output "
    "tokens/s; cache %(cache_used_percent).1f%% used, %(prefix_hit_percent).1f%% of prompt tokens found there"
)


async def log_load(metrics: Recorder, client: EngineClient, seconds: float) -> None:
    """Rates are of the time since the last line. An idle server logs one line, and then none."""

    def totals() -> list[float]:
        counters = metrics.prompt_tokens, metrics.cached_tokens, metrics.output_tokens
        return [time.monotonic(), *(counter.read() for counter in counters)]

    before, was_busy = totals(), False
    with contextlib.suppress(EngineStoppedError):
        while True:
            await asyncio.sleep(seconds)
            stats, now = await client.stats(), totals()
            elapsed, prompt, cached, output = (new - old for new, old in zip(now, before, strict=True))
            busy = bool(prompt or output or stats.running_requests or stats.waiting_requests)
            if busy or was_busy:
                figures = {
                    "running": stats.running_requests,
                    "waiting": stats.waiting_requests,
                    "prompt_tokens_per_s": prompt / elapsed,
                    "output_tokens_per_s": output / elapsed,
                    "cache_used_percent": 100 * (1 - stats.free_pages / stats.total_pages),
                    "prefix_hit_percent": 100 * cached / max(prompt, 1),
                }
                logger.info(_LINE, figures)
            before, was_busy = now, busy
