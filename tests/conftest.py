"""Skips the tests that this host cannot run, and keeps the rest repeatable."""

import functools
import importlib.util
import os
import signal
import tempfile

import pytest
from hypothesis import settings

from jaxserve import xla_flags

# Tests start engines and servers side by side, so no process may claim the card for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # for tests/parallel
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # so that the CUDA plugin loads with no driver
xla_flags.keep_one_trace()  # as a server does. JAX's cache shares programs only among processes with equal flags
_STATE = tempfile.TemporaryDirectory()  # servers write their histories there, and not to the user's home
os.environ["XDG_STATE_HOME"] = _STATE.name

# A shell starts a background job with Ctrl-C ignored, and every process that a test interrupts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
# With `--hypothesis-profile=fuzz`, the tests whose count is `examples(n)` run that many times more, on fresh seeds.
FUZZ_FACTOR = int(os.environ.get("JAXSERVE_FUZZ_FACTOR", "30"))
settings.register_profile("fuzz", derandomize=False, deadline=None, database=None, max_examples=100 * FUZZ_FACTOR)
settings.load_profile("seeded")

pytest_plugins = ["tests.server.shared"]

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def examples(count):
    """Settings for `count` examples under the usual profile, and more under a longer one."""
    return settings(max_examples=count * settings().max_examples // 100)


@functools.cache
def compute_capability():
    import jax

    return getattr(jax.devices()[0], "compute_capability", None)


@functools.cache
def hub_is_reachable():
    """True if SmolLM2 is cached or can be downloaded. CI must not lose these tests to an outage, so there it raises."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(SMOLLM, "model.safetensors", etag_timeout=10)
    except OSError:
        if os.environ.get("CI"):
            raise
        return False
    return True


NEEDS = {
    "gpu": (lambda: compute_capability() is not None, "no CUDA device"),
    "hopper": (lambda: compute_capability() == "9.0", "no Hopper card"),
    "cuda_plugin": (
        lambda: any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)),
        "neither CUDA extra is installed",
    ),
    "torch": (lambda: importlib.util.find_spec("torch") is not None, "PyTorch is not installed"),
    "hub": (hub_is_reachable, f"{SMOLLM} is neither cached nor reachable"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and "slow" not in config.getoption("markexpr"):
            item.add_marker(pytest.mark.skip(reason="runs with `-m slow`"))
        if item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.gpu)  # so that `-m gpu` selects it


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker, (met, reason) in NEEDS.items():
        if item.get_closest_marker(marker) and not met():
            pytest.skip(reason)
