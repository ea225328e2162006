"""With this folder on PYTHONPATH, every process of a server finds the fake engine in place of the real one."""

import sys

from tests.server import fake_engine

sys.modules["jaxserve.engine.core"] = fake_engine

if "jaxserve.server.engine_process" in sys.orig_argv:  # it has no use for a tokenizer, which takes seconds to load
    from jaxserve.engine import intake

    intake.tokenizer_for = lambda options: None
