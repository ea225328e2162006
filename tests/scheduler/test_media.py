"""When media are encoded, and how long they hold pages. The histories of groups show that rows read the right ones."""

import pytest

from jaxserve import InvalidInputError, scheduler
from jaxserve.scheduler.state import Draft
from tests.scheduler.simulation import Simulation, expected_output, medium, request

LIMITS = {"num_pages": 256, "max_model_len": 128, "block_size": 4, "num_encoder_pages": 12}


def starts(plan):
    return [each.medium.start for each in plan.encodes]


def free_pages(simulation):
    return len(simulation.state.media.free)


def test_a_chunk_stops_at_the_first_medium_past_the_budget_and_decoding_goes_on():
    simulation = Simulation(max_num_encoder_tokens=10, max_num_batched_tokens=32, **LIMITS)
    simulation.submit(request("decodes", [1], 20))
    simulation.step()
    media = medium(100, 5, 2), medium(101, 5, 8), medium(102, 11, 14), medium(103, 5, 25)
    simulation.submit(asked := request("a", [0] * 33, media=media))
    plans = [simulation.step() for _ in range(3)]
    assert [starts(plan) for plan in plans] == [[2, 8], [14], [25]]
    assert [simulation.work(plan) for plan in plans] == [{"decodes": 1, "a": count} for count in (14, 11, 8)]
    simulation.run()
    assert simulation.outputs["a"] == expected_output(asked, simulation.limits)[0]


def test_a_medium_straddles_chunks_and_is_freed_once_passed():
    simulation, seen = Simulation(max_num_batched_tokens=6, **LIMITS), []
    simulation.submit(request("a", [0] * 26, media=(medium(100, 12, 1), medium(101, 4, 20))))
    for _ in range(5):
        seen.append((starts(simulation.step()), free_pages(simulation)))
    assert seen == [([1], 8), ([], 8), ([], 8), ([20], 11), ([], 12)]


def test_a_prefix_is_shared_up_to_the_first_medium_that_differs():
    simulation = Simulation(**LIMITS)

    def run(first, second, start=13):
        name = str(simulation.state.num_arrivals)
        simulation.submit(request(name, [0] * 26, media=(medium(first, 6, 5), medium(second, 12, start))))
        encoded = starts(simulation.step())
        simulation.run()
        return simulation.cached[name], encoded

    assert run(100, 101) == (0, [5, 13])
    assert run(100, 101) == (24, [13])  # the hit ends inside it
    assert run(100, 102) == (12, [13])
    assert run(100, 101, start=14) == (12, [14])
    assert run(102, 101) == (4, [5, 13])


def test_a_medium_in_a_page_that_output_fills_is_part_of_its_key():
    simulation = Simulation(**LIMITS)
    simulation.run(request("a", [0] * 6, 8, media=(medium(100, 1, 5),)))
    text = [0] * 6 + simulation.outputs["a"]
    simulation.run(request("other", text, media=(medium(101, 1, 5),)), request("none", text))
    simulation.run(request("same", text, media=(medium(100, 1, 5),)))
    assert simulation.cached == {"a": 0, "other": 4, "none": 4, "same": 12}


def test_a_group_shares_one_encode_and_frees_it_with_its_last_choice():
    simulation, encodes, ended = Simulation(**LIMITS), [], 0
    state = scheduler.submit(simulation.state, [request("a", [0], 5, n=3, media=(medium(100, 9),))])
    while ended < 3:
        state, plan = scheduler.schedule(state)
        state, events = scheduler.commit(state, plan, simulation.device.run(plan))
        encodes, ended = encodes + starts(plan), ended + sum(bool(event.finish_reason) for event in events)
        assert len(state.media.free) == (12 if ended == 3 else 9)
    assert encodes == [None]


def test_a_preempted_group_encodes_the_end_of_its_prompt_again_whatever_its_leader_finds_cached():
    simulation = Simulation(depth=0, **LIMITS)
    simulation.submit(request("a", [0] * 3, 12, n=2, media=(medium(100, 2, 1),)))
    for _ in range(8):
        simulation.step()
    draft = Draft(simulation.state)
    draft.requeue(0, borrows=True)
    _, plan = scheduler.schedule(draft.freeze())
    assert (plan.starts.tolist(), starts(plan)) == ([8], [1])


def test_a_failure_frees_the_pages():
    state = scheduler.submit(Simulation(**LIMITS).state, [request("a", [0], n=2, media=(medium(100, 9),))])
    state, plan = scheduler.schedule(state)
    state, (event,) = scheduler.commit(state, plan, [-1])
    assert (event.finish_reason, len(state.media.free)) == ("error", 12)


def test_only_text_passes_a_request_that_waits_for_the_encoders_pages():
    simulation, order = Simulation(**LIMITS), []
    simulation.submit(request("running", [1], media=(medium(100, 4),)), request("large", [1], media=(medium(101, 48),)))
    for step in range(12):
        simulation.submit(request(f"small{step}", [1], media=(medium(102, 4),)), request(f"text{step}", [1]))
        order += [admission.request.request_id for admission in simulation.step().admitted]
    assert order[:7] == ["running", *(f"text{step}" for step in range(5)), "large"]
    assert "small0" in order


@pytest.mark.parametrize(
    ("media", "words"),
    [
        ((medium(1, 49),), "take 52 tokens, but the encoder's pages hold 48"),
        ((medium(1, 4, 5),), "inside the prompt"),
        ((medium(1, 4, -1),), "inside the prompt"),
        ((medium(1, 4, 0), medium(1, 4, 3)), "must not overlap"),
        ((medium(1, 4), medium(1, 4, 0)), "only medium"),
        ((medium(1, 0),), "length must be"),
    ],
)
def test_what_could_never_run_is_refused(media, words):
    with pytest.raises(InvalidInputError, match=words):
        Simulation(**LIMITS).submit(request("a", [0] * 8, media=media))
