"""What must hold after any sequence of submissions, aborts and steps."""

import pickle
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.config import POLICIES
from jaxserve.scheduler import invariants, policy
from jaxserve.scheduler.state import window_pages
from tests.scheduler.simulation import EOS, Simulation, expected_output, request


@st.composite
def histories(draw):
    size = draw(st.sampled_from([1, 2, 3, 4, 7, 16]))
    longest = draw(st.integers(2, 32))
    window = draw(st.sampled_from([None, 3, None, 1, None, 8, None]))
    sinks = draw(st.sampled_from([0, 0, 1, 5])) if window else 0
    least = -(-longest // size) if window is None else min(-(-longest // size), window_pages(window, sinks, size))
    simulation = {
        "window": window,
        "sinks": sinks,
        "depth": draw(st.sampled_from([1, 1, 1, 0, 2])),
        "block_size": size,
        "max_model_len": longest,
        "num_pages": least + draw(st.sampled_from([0, 1, 3, 8, 200])),
        "max_num_seqs": draw(st.sampled_from([4, 8, 2, 1])),
        "max_num_batched_tokens": draw(st.sampled_from([8, 64, 3, 1])),
        "enable_prefix_caching": draw(st.sampled_from([True, True, False])),
        "batch_scheduler_policy": draw(st.sampled_from([POLICIES[0], *POLICIES])),
        "eos_token_ids": [EOS],
    }
    # Mostly zeros, so that prompts share prefixes.
    prompts = st.builds(lambda n, tail: ([0] * n + tail)[: longest - 1], st.integers(0, 20), tails())
    fields = st.fixed_dictionaries(
        {
            "prompt": prompts,
            "max_tokens": st.none() | st.integers(1, 20),
            "ignore_eos": st.booleans(),
            "priority": st.integers(-1, 1),
            "cache_salt": st.sampled_from([None, None, "a"]),
        }
    )
    action = st.one_of(
        st.tuples(st.just("submit"), st.lists(fields, min_size=1, max_size=4)),
        st.tuples(st.just("step"), st.integers(1, 6)),
        st.tuples(st.sampled_from(["abort", "abort between launch and commit"]), st.integers(0, 8)),
    )
    return simulation, draw(st.lists(action, min_size=3, max_size=14))


def tails():
    return st.lists(st.integers(0, 2), min_size=1, max_size=6)


@settings(max_examples=330)
@given(histories(), st.sampled_from([1, 3, policy.WORTH_WAITING]))
def test_any_history(history, worth_waiting):
    with mock.patch.object(policy, "WORTH_WAITING", worth_waiting):  # these prompts are too short to wait otherwise
        check_history(*history)


def check_history(options, actions):
    simulation, requests, aborted, snapshots = Simulation(**options), {}, {}, []

    def observe():
        invariants.check_state(simulation.state)
        invariants.check_writes(simulation.state, [plan for plan, _ in simulation.in_flight])
        snapshots.append((simulation.state, pickle.dumps(simulation.state)))

    def abort(number):
        request_id = str(number % max(len(requests), 1))
        simulation.abort(request_id)
        if request_id in requests and request_id not in simulation.finished:
            aborted.setdefault(request_id, len(simulation.outputs[request_id]))

    def step(between=lambda: None):
        invariants.check_plan(simulation.launch(), simulation.limits)
        observe()
        between()
        simulation.land()

    for action, argument in actions:
        if action == "submit":
            new = [request(str(len(requests) + i), **fields) for i, fields in enumerate(argument)]
            requests.update({each.request_id: each for each in new})
            simulation.submit(*new)
        elif action == "step":
            for _ in range(argument):
                step()
        elif action == "abort":
            abort(argument)
        else:
            step(lambda number=argument: abort(number))
        observe()
    while simulation.busy:
        step()
        assert len(snapshots) < 10_000, "the scheduler makes no progress"

    for request_id, each in requests.items():
        output, reason = expected_output(each, simulation.limits)
        if request_id in aborted:
            output, reason = output[: aborted[request_id]], None
        assert (simulation.outputs[request_id], simulation.finished.get(request_id)) == (output, reason)
    assert simulation.state.num_free_pages == simulation.limits.num_pages
    if options["batch_scheduler_policy"] == "guaranteed_no_evict":
        assert simulation.state.num_preemptions == 0
    for state, frozen in snapshots:
        assert pickle.dumps(state) == frozen, "an old state changed"
