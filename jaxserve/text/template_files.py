"""A chat template in a file, where an editor may leave blank lines that Jinja would put into every prompt."""

import logging
from pathlib import Path

from jaxserve import files

logger = logging.getLogger("jaxserve")

_OPENINGS, _CLOSINGS = ("{%", "{{", "{#"), ("%}", "}}", "#}")


def read_template(path: Path, source: str) -> str:
    """Without the blank lines before a first tag and after a last one. Beside plain text, they may be meant."""
    lines = files.read_text(path, source).removesuffix("\n").split("\n")  # Jinja too drops the last line end
    if not (filled := [number for number, line in enumerate(lines) if line.strip()]):
        return ""
    start = filled[0] if lines[filled[0]].lstrip().startswith(_OPENINGS) else 0
    end = filled[-1] + 1 if lines[filled[-1]].rstrip().endswith(_CLOSINGS) else len(lines)
    if (start, end) != (filled[0], filled[-1] + 1):
        logger.warning("%s starts or ends with blank lines next to plain text, so they are in every prompt", source)
    comment = "{#" + "\n" * (start - 1) + "#}\n" if start else ""  # so that an error has its line's number
    return comment + "\n".join(lines[start:end]) + "\n"
