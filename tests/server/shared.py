"""The fixtures that the protocols' tests share, so that a pytest process starts each server once."""

import os

import pytest

from tests.checkpoints import write_tiny_llama, write_tokenizer
from tests.server.harness import SMALL_ENGINE, Server


@pytest.fixture(scope="session")
def _tiny_server(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    programs = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "programs"  # one worker compiles for all
    flags = *SMALL_ENGINE, "--served-model-name=tiny", "--api-server-count=2", f"--compile-cache-dir={programs}"
    variables = {"JAX_COMPILATION_CACHE_DIR": ""}  # a CPU cannot use both
    with Server(write_tiny_llama(tmp_path_factory.mktemp("tiny")), *flags, fake=False, variables=variables) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def _echo_server(tmp_path_factory):
    flags = "--served-model-name=tiny", "--max-model-len=100000", "--gpu-memory-utilization=0.5"
    with Server(write_tokenizer(tmp_path_factory.mktemp("echo")), *flags) as server:
        yield server.ready()


def _left_clean(server):
    start = len(server.log)
    yield server
    server.wait_until_idle()
    assert "Traceback" not in server.log[start:], server.log[start:]


@pytest.fixture
def tiny_server(_tiny_server):
    """The real engine, with the model of references/tiny.json under the name "tiny", and two front ends."""
    yield from _left_clean(_tiny_server)


@pytest.fixture
def echo_server(_echo_server):
    """The fake engine, which repeats each prompt."""
    yield from _left_clean(_echo_server)
