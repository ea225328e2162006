"""`drop_cache` at random moments, on a stand-in for the device that loses all its pages each time."""

import itertools

import numpy as np
import pytest

from jaxserve.scheduler.reset import drop_cache
from tests.scheduler.simulation import Simulation, expected_output, request


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("policy", ["max_utilization", "guaranteed_no_evict"])
def test_no_page_from_before_is_read_and_no_output_changes(policy, window):
    limits = {"num_pages": 14, "max_model_len": 28, "block_size": 2, "max_num_seqs": 4, "max_num_batched_tokens": 7}
    for seed, depth in itertools.product(range(6), (0, 1)):
        random = np.random.default_rng(seed)
        simulation = Simulation(depth, **limits, batch_scheduler_policy=policy, window=window)
        requests = [request(str(i), [1] * 6 + random.integers(5, size=i + 1).tolist(), 8) for i in range(6)]
        simulation.submit(*requests)
        while simulation.busy:
            simulation.step()
            if random.random() < 0.15:
                simulation.state = drop_cache(simulation.state)
                simulation.device.slots.clear()  # reading one raises
                assert simulation.state.num_free_pages == 14
        for each in requests:
            assert simulation.outputs[each.request_id] == expected_output(each, simulation.limits)[0]
