"""Lets a test count the lines that run."""

import contextlib
import sys


@contextlib.contextmanager
def tracing(function):
    """Puts back the tracer that was there, which may be a debugger's."""
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)
