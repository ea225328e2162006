"""The form of the log: lines of text, or of JSON."""

import json
import logging
import os
from collections.abc import Mapping
from datetime import UTC, datetime

logger = logging.getLogger("jaxserve")


def log_to_stderr(*, as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if as_json:
        handler.setFormatter(_Json())
        logging.getLogger().handlers = [handler]  # for the libraries' warnings
        logging.captureWarnings(True)
        # These write to stderr by themselves.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "target": record.name,
            "message": super().format(record),
        }
        is_ours = record.name == logger.name and isinstance(record.args, Mapping)
        return json.dumps(line | ({"fields": record.args} if is_ours else {}))
