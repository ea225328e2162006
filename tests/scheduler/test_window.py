"""What a sliding window saves. The tests of any history show that it changes no output."""

import pytest

from jaxserve import InvalidInputError, scheduler
from jaxserve.config import POLICIES
from tests.scheduler.simulation import Simulation, expected_output, request

LIMITS = {"max_model_len": 400, "block_size": 4, "max_num_batched_tokens": 8, "window": 10}
PROMPT = [index % 5 for index in range(150)]


def test_memory_stays_flat():
    simulation, used = Simulation(num_pages=100, **LIMITS), []
    simulation.submit(request("a", PROMPT, 150))
    while simulation.busy:
        simulation.step()
        used.append(100 - simulation.state.num_free_pages)
    assert max(used) == 6 and max(used[-140:]) == 4  # the window and a chunk, then the window


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("choices", [1, 3])
def test_the_least_cache_runs_a_request_of_any_length(policy, choices):
    simulation = Simulation(num_pages=4 * choices, batch_scheduler_policy=policy, **LIMITS)
    simulation.state = scheduler.submit(simulation.state, [asked := request("a", PROMPT, 30, n=choices)])
    outputs = [[] for _ in range(choices)]
    for _ in range(200):
        state, plan = scheduler.schedule(simulation.state)
        simulation.state, events = scheduler.commit(state, plan, simulation.device.run(plan))
        for event in events:
            outputs[event.index].append(event.token_id)
    assert outputs == [expected_output(asked, simulation.limits, index)[0] for index in range(choices)]
    assert simulation.state.num_preemptions == 0


def test_less_is_refused():
    with pytest.raises(InvalidInputError, match="the pages hold only 12 tokens"):
        scheduler.Limits(num_pages=3, **LIMITS)
    with pytest.raises(InvalidInputError, match="n is 3, and the cache holds only 0 tokens for each"):
        Simulation(num_pages=11, **LIMITS).submit(request("a", PROMPT, n=3))


def test_a_prefix_hit_needs_only_the_pages_of_its_window():
    simulation = Simulation(num_pages=8, **LIMITS)
    simulation.run(request("a", PROMPT, 11))
    simulation.run(turn := request("b", [*PROMPT, *simulation.outputs["a"], 1, 2]))
    assert simulation.cached["b"] == 160
    assert simulation.outputs["b"] == expected_output(turn, simulation.limits)[0]


@pytest.mark.parametrize(("block_size", "span"), [(4, 6), (1, 18)])
def test_no_evict_reserves_a_span_and_not_the_whole_length(block_size, span):
    limits = LIMITS | {"block_size": block_size, "batch_scheduler_policy": "guaranteed_no_evict"}
    simulation = Simulation(num_pages=4 * span - 1, **limits)
    simulation.submit(*(request(name, [1], 300) for name in "abcd"))
    simulation.step()
    assert (simulation.state.num_running, simulation.state.num_waiting) == (3, 1)


def test_sinks_add_their_pages_to_the_span():
    simulation, used = Simulation(num_pages=100, sinks=5, **LIMITS), []
    simulation.submit(request("a", PROMPT, 150))
    while simulation.busy:
        simulation.step()
        used.append(100 - simulation.state.num_free_pages)
    assert max(used) == 8 and max(used[-140:]) == 6
    with pytest.raises(InvalidInputError, match="the pages hold only 20 tokens"):
        scheduler.Limits(num_pages=5, sinks=5, **LIMITS)
    with pytest.raises(InvalidInputError, match="sinks needs a window"):
        scheduler.Limits(num_pages=100, max_model_len=400, sinks=5)


def test_sinks_are_cached_though_the_first_chunk_passes_the_window():
    simulation = Simulation(num_pages=40, sinks=5, **LIMITS | {"max_num_batched_tokens": 64})
    simulation.run(request("a", PROMPT, 11))
    simulation.run(turn := request("b", [*PROMPT, *simulation.outputs["a"], 1, 2]))
    assert simulation.cached["b"] == 160
    assert simulation.outputs["b"] == expected_output(turn, simulation.limits)[0]
