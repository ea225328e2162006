"""A shard whose step fails or hangs ends the router's call with an error, and exits."""

import grpc
import pytest

from tests.server.harness import PATIENCE, QUICK_COMPILES
from tests.shard.router import Shard


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [("exhaust", 1, "Lower gpu_memory_utilization"), ("hang", 1, "in hang\n"), ("hang_with_the_gil", -9, "the_gil\n")],
)
def test_a_fault_in_a_step(model, fault, status, words):
    flags = "--max-num-seqs=1", "--kv-cache-tokens=256", "--step-timeout=2"
    with Shard(model, *flags, FAKE_FAULT=fault, JAX_PLATFORMS="cpu", **QUICK_COMPILES) as shard:
        if fault == "exhaust":  # until then it has no cache to lose
            shard.warm_up(1, 8, 1, max_total_tokens=64)  # it compiles for longer than the limit
        with pytest.raises(grpc.RpcError) as caught:
            shard.call("Decode")
        assert caught.value.code().name != "DEADLINE_EXCEEDED"
        assert shard.process.wait(PATIENCE) == status
        assert words in caught.value.details() + shard.log
        assert ("the 2 s of step_timeout" in shard.log) == ("hang" in fault)
        assert status < 0 or not shard.socket.exists()
