"""The counts of split prefill and decode. Only the step thread adds to them."""

import logging
import time

from jaxserve.metrics.table import Number, Table

logger = logging.getLogger("jaxserve")

_LOG_SECONDS = 10.0


class Transfers:
    def __init__(self, table: Table) -> None:
        self.requests, self.seconds, self.received_pages, self.sent_pages, self.expired, self.recomputed = (
            Number(table) for _ in range(6)
        )
        self._logged = -_LOG_SECONDS

    def recompute(self, cause: str | None) -> None:
        """A prompt whose pages should have come from a context server."""
        self.recomputed.add()
        if (now := time.monotonic()) > self._logged + _LOG_SECONDS:
            self._logged = now
            logger.warning("A prompt is computed here (%d so far): %s", self.recomputed.read(), cause)
