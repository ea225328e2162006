"""The one setting that XLA takes from `XLA_FLAGS` alone, and not as a program's option."""

import os

_TRACES = "--xla_cmd_buffer_trace_cache_size="


def keep_one_trace() -> None:
    """XLA keeps a CUDA graph of each kernel for 16 sets of addresses, so a server's memory would creep up for minutes.

    Keeping one is as fast. Call this before JAX starts. A size that is set stays, and so does a file's name.
    """
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if _TRACES not in flags and flags[:1] in ("", "-"):
        os.environ["XLA_FLAGS"] = f"{_TRACES}1 {flags}".strip()


def of_programs() -> list[str]:
    """The flags that a compiled program may depend on."""
    return [flag for flag in os.environ.get("XLA_FLAGS", "").split() if not flag.startswith(_TRACES)]
