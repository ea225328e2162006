"""Who gets an adapter's slot, and when. The histories of groups show that no row ever runs with the wrong one."""

import pytest

from jaxserve import InvalidInputError
from jaxserve.scheduler import pages, policy
from tests.scheduler.simulation import Simulation, request

LIMITS = {"num_pages": 256, "max_model_len": 64, "block_size": 4}


def test_an_adapter_keeps_its_slot_until_it_has_been_idle_longest():
    simulation = Simulation(max_loras=2, **LIMITS)

    def slot_of(adapter):
        simulation.submit(request(str(simulation.state.num_arrivals), [1], adapter=adapter))
        (admission,) = simulation.step().admitted
        simulation.run()
        return admission.slot

    assert [slot_of(adapter) for adapter in ("a", "b", None, "a", "c", "a", "b")] == [0, 1, -1, 0, 1, 0, 1]
    simulation.run(request("first but long", [1], 9, adapter="a"), request("short", [1], 1, adapter="b"))
    assert slot_of("c") == 1


def test_only_requests_with_no_adapter_pass_one_that_waits_for_a_slot():
    simulation, order = Simulation(max_loras=1, **LIMITS), []
    simulation.submit(request("running", [1], 6, adapter="a"), request("waiting", [1], adapter="b"))
    for step in range(14):
        simulation.submit(request(f"a{step}", [1], adapter="a"), request(f"plain{step}", [1]))
        order += [admission.request.request_id for admission in simulation.step().admitted]
    assert order[:9] == ["running", *(f"plain{step}" for step in range(7)), "waiting"]
    assert "a0" in order[9:]


def test_a_step_looks_past_a_bounded_number():
    for count, running in [(policy._MOST_PASSED - 1, 2), (policy._MOST_PASSED, 1)]:
        simulation = Simulation(max_loras=1, **LIMITS)
        simulation.submit(*(request(str(i), [1], adapter=str(i)) for i in range(count + 1)), request("plain", [1]))
        simulation.step()
        assert simulation.state.num_running == running


def test_only_the_same_adapter_shares_a_prefix():
    simulation = Simulation(max_loras=1, **LIMITS)
    cases = [{}, {"adapter": "a"}, {"adapter": "b"}, {"cache_salt": "a"}, {"adapter": "a", "cache_salt": "a"}]
    for number, fields in enumerate(cases * 2):
        simulation.run(request(str(number), range(9), **fields))
    assert list(simulation.cached.values()) == [0] * 5 + [8] * 5


def test_no_part_of_a_root_key_can_pose_as_another():
    parts = [("ab",), ("a", "b"), (None, "ab"), (None, None, b"ab"), (None, "a", b"b"), ("ab", ""), ("a", None, b"b")]
    assert len({pages.root_key(*each) for each in parts}) == len(parts)


def test_an_adapter_needs_a_slot():
    with pytest.raises(InvalidInputError, match="max_loras is 0"):
        Simulation(**LIMITS).submit(request("a", [1], adapter="a"))
