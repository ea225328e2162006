"""The host's tier, pages from other servers, and retention priorities."""

import collections
import pickle

import numpy as np
import pytest

from jaxserve import scheduler
from jaxserve.config import POLICIES
from jaxserve.request import Retention
from jaxserve.scheduler import invariants, retention, transfers
from jaxserve.scheduler.pages import KEY_BYTES
from jaxserve.scheduler.state import window_pages
from tests.scheduler.simulation import EOS, Simulation, expected_output, request

SIZES = {"block_size": 2, "max_model_len": 24, "num_pages": 12, "max_num_seqs": 4, "max_num_batched_tokens": 8}
HOST = {"num_host_blocks": 16, "host_block_pages": 2}


class Tiered(Simulation):
    """With the engine's part in transfers. `pace()` blocks arrive before a step."""

    def __init__(self, pace=lambda: 99, **limits):
        super().__init__(**limits)
        self.pace, self.blocks, self.on_the_way, self.now = pace, {}, collections.deque(), 0.0
        self.choices = collections.defaultdict(list)

    def read(self, pages):
        return [[self.device.slots[page, at] for at in range(self.limits.block_size)] for page in pages.tolist()]

    def move(self, room=0):
        self.state, stores, loads = transfers.moves(self.state, room)
        self.on_the_way += [(keys, self.blocks[block]) for block, keys in loads]
        self.blocks |= {block: self.read(pages) for block, pages in stores}

    def launch(self):
        self.state = retention.advance(self.state, self.now)
        self.move()
        for _ in range(min(self.pace(), len(self.on_the_way))):
            keys, block = self.on_the_way.popleft()
            self.state, targets = transfers.arrive(self.state, keys)
            for place, page in ((place, page) for pages in targets for place, page in enumerate(pages) if page >= 0):
                self.device.slots |= {(page, at): slot for at, slot in enumerate(block[place])}
        self.state, plan = scheduler.schedule(self.state)
        self.move()
        self.in_flight.append((plan, self.device.run(plan)))
        self.move(min(self.pace(), 2))
        return plan

    def land(self):
        while len(self.in_flight) > self.depth:
            self.state, events = scheduler.commit(self.state, *self.in_flight.popleft())
            for event in events:
                self.choices[event.request_id, event.index].append(event.token_id)
                self.cached[event.request_id] = event.num_cached_tokens
        self.state = retention.advance(self.state, self.now)

    def hit(self, prompt, **fields):
        """The tokens that a prompt takes from a cache, and how many of them from the host's."""
        name, before = str(len(self.cached)), self.state.host.num_loaded if self.state.host else 0
        self.run(request(name, prompt, 1, **fields))
        return self.cached[name], ((self.state.host.num_loaded if self.state.host else 0) - before) * self.device.size


def exported(limits, one):
    """The keys and contents of the pages that another server would send for a request."""
    other = Tiered(**{name: getattr(limits, name) for name in (*SIZES, "window", "sinks")})
    other.run(request("it", one.prompt_token_ids, 1, cache_salt=one.cache_salt))
    state, keys, pages = transfers.pin(other.state, "it", transfers.keys_of(one, limits))
    invariants.check_state(state)
    return [(keys[at * KEY_BYTES : (at + 1) * KEY_BYTES], [page]) for at, page in enumerate(other.read(pages))]


def run_history(seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    size, window, policy = pick(1, 2, 3), pick(None, None, 3, 8), pick(POLICIES[0], *POLICIES)
    sinks = pick(0, 1, 4) if window else 0
    pages = (2 * window_pages(window, sinks, size) if window else 24 // size) + pick(0, 1, 6)
    simulation = Tiered(
        lambda: pick(0, 0, 1, 2, 9),
        **SIZES | {"block_size": size, "num_pages": pages, "max_num_batched_tokens": pick(2, 8, 64)},
        **{"num_host_blocks": pick(0, 1, 4, 40, 40, 40), "host_block_pages": pick(1, 2, 3), "depth": pick(0, 1, 1, 2)},
        **{"window": window, "sinks": sinks, "batch_scheduler_policy": policy, "eos_token_ids": [EOS]},
    )
    stems, requests, aborted, deadlines, pinned = random.integers(5, size=(3, 18)).tolist(), {}, set(), {}, False

    def step():
        before, frozen = simulation.state, pickle.dumps(simulation.state)
        simulation.now += 1
        simulation.state = transfers.release(before, [name for name, end in deadlines.items() if end == simulation.now])
        invariants.check_plan(simulation.launch(), simulation.limits)
        invariants.check_state(simulation.state)
        invariants.check_writes(simulation.state, [plan for plan, _ in simulation.in_flight])
        simulation.land()
        assert pickle.dumps(before) == frozen, "an old state changed"
        assert simulation.now < 2000, "the scheduler makes no progress"

    for name in map(str, range(12)):
        kept = [Retention(pick(None, 0, 3), pick(None, 9), pick(0, 50, 100), pick(None, 0, 9)) for _ in range(2)]
        fields = {"priority": pick(0, 0, 1), "cache_salt": pick(None, None, "a"), "retention": pick((), (), (*kept,))}
        fields |= {"ignore_eos": pick(True, False)}
        prompt = [*pick(*stems)[: pick(3, 12, 18, 18)], pick(0, 1)]
        fields["n"] = pick(1, 1, 2) if len(prompt) < 14 else 1
        one = requests[name] = request(name, prompt, pick(1, 4, 12) if fields["n"] == 1 else 3, **fields)
        keys = transfers.keys_of(one, simulation.limits)
        if not random.integers(4):  # from a server, which may die part way
            simulation.state, _ = transfers.expect(simulation.state, name, keys)
            simulation.on_the_way += exported(simulation.limits, one)[: pick(1, 99, 99)]
            deadlines[name] = simulation.now + pick(2, 30)
        elif not random.integers(12):  # at any moment, so it may take pages that were promised
            simulation.state, *_ = transfers.pin(simulation.state, f"pin {name}", keys)
            deadlines[f"pin {name}"], pinned = simulation.now + pick(2, 30), True
        simulation.submit(one)
        for _ in range(pick(0, 1, 3, 12)):
            step()
        if not random.integers(6):
            aborted.add(victim := pick(*requests))
            simulation.abort(victim)
    while simulation.busy or simulation.state.pins:
        step()

    for name, one in requests.items():
        for index in range(one.params.n):
            output, wanted = simulation.choices[name, index], expected_output(one, simulation.limits, index)[0]
            assert output == (wanted[: len(output)] if name in aborted else wanted)
    state = simulation.state
    assert state.num_free_pages == pages and not state.inbound
    assert policy == "max_utilization" or pinned or not state.num_preemptions
    return state.host.num_loaded if state.host else 0, state.num_preemptions


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 500), marks=pytest.mark.slow)], ids=str)
def test_any_history_with_transfers_in_flight(seeds):
    loaded, preempted = np.array([run_history(seed) for seed in seeds]).T > 0
    assert loaded.mean() > 0.4 and (loaded & preempted).any()


def test_a_prefix_is_joined_from_both_tiers_and_a_short_one_is_computed():
    simulation = Tiered(**SIZES, **HOST)
    for token in (1, 2):
        simulation.hit([token] * 17)
    assert simulation.hit([1] * 17) == (16, 10)
    assert simulation.hit([3] * 23) == (0, 0) and simulation.hit([2, 2, 2]) == (0, 0)


@pytest.mark.parametrize(("token", "least", "most"), [(1, 0, 0), (2, 4, 18), (3, 22, 22)])
def test_the_host_loses_its_oldest_blocks_and_a_prefix_its_end_first(token, least, most):
    simulation = Tiered(**SIZES, **HOST | {"num_host_blocks": 10})
    for each in (1, 2, 3, 4):
        simulation.hit([each] * 23)
    assert least <= simulation.hit([token] * 23)[1] <= most


def test_others_run_and_pass_while_a_prefix_is_on_its_way_and_it_comes_once():
    simulation = Tiered(**SIZES | {"num_pages": 14}, **HOST)
    for prompt in ([1] * 13, [2] * 23, [3] * 23):
        simulation.hit(prompt)
    simulation.pace = lambda: 0
    simulation.submit(request("first", [1] * 13, 1), request("twin", [1] * 13, 1), request("short", [4], 3))
    assert [simulation.work(simulation.step()) for _ in range(4)] == [{"short": 1}] * 3 + [{}]
    simulation.pace = lambda: 99
    assert simulation.work(simulation.step()) == {"first": 1, "twin": 1} and simulation.state.host.num_loaded == 6


def test_a_prefix_that_has_come_is_held_until_its_room_admits_a_job():
    simulation, late = Tiered(**SIZES), request("late", [2] * 9, 1)
    simulation.submit(request("running", [1] * 5, 3))
    simulation.step()
    simulation.state, _ = transfers.expect(simulation.state, "late", transfers.keys_of(late, simulation.limits))
    simulation.on_the_way += exported(simulation.limits, late)
    simulation.submit(request("long", [3] * 21, 1), late)
    simulation.step()
    assert "late" in simulation.state.inbound and simulation.state.num_waiting == 2
    simulation.run()
    assert simulation.cached["late"] == 2


def test_a_preempted_request_computes_little_again():
    work = {}
    for blocks in (0, 16):
        simulation = Tiered(**SIZES, **HOST | {"num_host_blocks": blocks})
        simulation.submit(request("a", [1] * 9, 15), request("b", [2] * 9, 15))
        work[blocks] = sum(simulation.step().num_tokens for _ in range(60))
        assert simulation.state.num_preemptions == 1 and not simulation.busy
    assert work[16] <= 2 * 23 + 2 < work[0] - 8


def test_pages_are_stored_before_their_eviction():
    simulation = Tiered(**SIZES, **HOST)
    simulation.hit([1] * 23)
    simulation.step()
    simulation.submit(request("next", [2] * 9, 1))
    _, stores, _ = transfers.moves(scheduler.schedule(simulation.state)[0], 0)
    assert not stores and simulation.state.host.num_cached == 4


@pytest.mark.parametrize("host", [{}, HOST | {"num_host_blocks": 4}], ids=["device", "host"])
@pytest.mark.parametrize(("seconds", "kept"), [(None, 8), (11, 8), (9, 0)])
def test_a_priority_keeps_a_range_and_what_precedes_it_for_its_time(host, seconds, kept):
    simulation = Tiered(**SIZES, **host)
    simulation.now = 100
    simulation.hit([1] * 13, retention=(Retention(3, 7, 80, seconds),))
    simulation.now += 10
    for token in range(2, 6):
        simulation.hit([token] * (23 if host else 13))  # the longer ones leave no page of the device alone
    assert simulation.hit([1] * 13) == (kept, kept if host else 0)
    assert retention.is_in_use(simulation.state) == bool(kept)


def test_a_low_priority_goes_first_and_the_output_has_its_own():
    simulation = Tiered(**SIZES)
    simulation.hit([1] * 7)
    simulation.run(request("low", [2] * 6, 7, retention=(Retention(None, None, 0),)))
    text = [2] * 6 + simulation.choices["low", 0]
    simulation.hit([3] * 11)
    assert simulation.hit([1] * 7) == (6, 0) and simulation.hit(text) == (6, 0)
