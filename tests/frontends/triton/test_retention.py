"""The `retention_*` inputs, and the host's tier from a repository."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from jaxserve.frontends.triton.retention import read_retention
from jaxserve.frontends.triton.startup import plan_startup
from jaxserve.request import Retention
from tests.checkpoints import write_tiny_llama
from tests.frontends.triton.client import infer
from tests.frontends.triton.repositories import write_repository
from tests.server.harness import Server

RANGE = "retention_token_range_"


def ranges(**columns):
    return {
        RANGE + name: column for name, column in ({"starts": [0], "ends": [-1], "priorities": [90]} | columns).items()
    }


def generate(server, prompt, **values):
    given = {"input_ids": prompt, "input_lengths": len(prompt), "request_output_len": 2}
    return infer(server, "tensorrt_llm", **given, **values)["output_ids"].tolist()


def test_ranges_and_durations_are_read():
    given = ranges(starts=[0, 8], ends=[8, -1], priorities=[100, 0], durations_ms=[-1, 1500])
    row = {name: np.array(column, np.int32) for name, column in given.items()} | {"retention_decode_priority": 7}
    assert read_retention(row) == (Retention(0, 8, 100), Retention(8, None, 0, 1.5), Retention(None, None, 7))
    assert read_retention({}) == ()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({RANGE + "starts": [0]}, "ends has 0 entries"),
        (ranges(durations_ms=[1, 2]), "durations_ms has 2 entries"),
        (ranges(starts=[-1]), "starts must be an integer from 0"),
        (ranges(starts=[4], ends=[4]), "ends, unless it is -1, must be an integer from 5"),
        (ranges(priorities=[101]), "priorities must be an integer from 0 to 100"),
        (ranges(starts=[0] * 257), "at most 256 entries"),
        ({"retention_decode_duration_ms": -2}, "retention_decode_duration_ms must be"),
    ],
)
def test_bad_ones_are_refused(echo_server, values, message):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        generate(echo_server, [5, 6], **values)


@pytest.mark.parametrize("reuse", [True, False])
def test_a_repository_sizes_the_hosts_tier_if_it_reuses_the_cache(tmp_path, reuse):
    folder = write_repository(tmp_path, "/weights", kv_cache_host_memory_bytes=45 * 10**9, enable_kv_cache_reuse=reuse)
    startup = plan_startup(str(folder), None, {})
    assert startup.options.get("kv_cache_host_memory_bytes") == (45 * 10**9 if reuse else None)
    assert any("kv_cache_host_memory_bytes" in note for note in startup.notes) != reuse


@pytest.mark.slow
def test_a_server_keeps_what_is_asked_for_and_loads_the_rest(tmp_path):
    flags = "--kv-cache-tokens=192", "--max-model-len=96", "--max-num-seqs=2", "--max-num-batched-tokens=16"
    with Server(write_tiny_llama(tmp_path), *flags, "--swap-space=0.01", "--served-model-name=m", fake=False) as server:
        server.ready()

        def metric(name):
            return server.metrics()[f'jaxserve:host_cache_{name}{{model_name="m"}}']

        kept, plain = [10] * 49, [11] * 49
        first = generate(server, kept, **ranges()), generate(server, plain)
        for token in range(12, 16):
            generate(server, [token] * 80)
        assert generate(server, kept) == first[0] and metric("loaded_tokens_total") == 0
        assert generate(server, plain) == first[1] and metric("loaded_tokens_total") == 48
        assert metric("stored_tokens_total") > 48 and 0 < metric("usage_perc") < 1
