"""Choices and beams against the device with real pages, which fails on a slot that was computed from another prefix."""

import collections
import itertools

import numpy as np
import pytest

from jaxserve import InvalidInputError, scheduler
from jaxserve.config import POLICIES
from jaxserve.runner.sharing import Sharing
from jaxserve.scheduler import groups, invariants
from jaxserve.scheduler.pages import unpack
from jaxserve.scheduler.step import submit_any
from tests.scheduler.simulation import EOS, Simulation, expected_output, medium, request, seen_prompt


class History(Simulation):
    """Requests come, go and fork at random. A search picks its parents and tokens at random too."""

    def __init__(self, seed, window=None, extras=False):
        """With `extras`, there are sinks, adapters and media."""
        self.rng = rng = np.random.default_rng(seed)
        size = int(rng.choice([1, 2, 4, 7]))
        limits = {"max_loras": [1, 2], "num_encoder_pages": [12 // size + 3, 40], "max_num_encoder_tokens": [1, 5, 64]}
        limits |= {"sinks": [1, 3, 6]} if window else {}
        super().__init__(
            **{name: int(rng.choice(values)) for name, values in limits.items() if extras},
            depth=int(rng.choice([0, 1, 1, 2])),
            block_size=size,
            max_model_len=28,
            window=window,
            num_pages=int(rng.choice([16, 26, 44] if window else [28, 32, 44])) // size + 1 + extras,
            max_num_seqs=int(rng.choice([4, 9, 12])),
            max_num_batched_tokens=int(rng.choice([1, 3, 8, 8, 64, 64])),
            enable_prefix_caching=bool(rng.integers(4)),
            batch_scheduler_policy=POLICIES[seed % 4 == 0],
            eos_token_ids=[EOS],
        )
        self.requests, self.beams, self.cut, self.ended = {}, {}, set(), set()
        self.sharing, self.seen = Sharing(self.limits.max_num_seqs, size), collections.Counter()

    def arrive(self):
        rng, name = self.rng, str(len(self.requests))
        prompt = [0] * rng.choice([0, 1, 4, 9]) + rng.integers(0, 3, rng.integers(1, 4)).tolist()
        fields = {
            "n": int(rng.choice([1, 2, 2, 3, 4])),
            "use_beam_search": rng.random() < 0.4,
            "ignore_eos": rng.random() < 0.8,
        }
        if self.limits.max_loras:
            fields |= {"adapter": [None, None, "a", "b", "c"][rng.integers(5)], "media": self.media(len(prompt))}
        new = request(name, prompt, int(rng.choice([1, 2, 7, 9, 12])), priority=int(rng.integers(2)), **fields)
        try:
            self.state = submit_any(self.state, [new])
        except InvalidInputError as error:
            assert "the cache holds only" in str(error)
            return
        self.requests[name] = new
        if new.params.use_beam_search:
            self.beams[name] = [tuple(seen_prompt(new))] * new.params.n

    def media(self, length):
        """Few contents and places, so that they often recur."""
        rng, kind = self.rng, self.rng.choice(["none", "across", "inside", "inside"])
        if kind != "inside":
            return (medium(rng.integers(100, 102), int(rng.choice([1, 9]))),) if kind == "across" else ()
        cuts = sorted({0, length, *rng.choice([1, 4, max(length - 1, 0)], 2).clip(0, length).tolist()})
        runs = [(start, stop) for start, stop in itertools.pairwise(cuts) if rng.random() < 0.7]
        return tuple(medium(rng.integers(100, 102), stop - start, start) for start, stop in runs)

    def leave(self):
        name = str(self.rng.integers(len(self.requests) + 1))
        if name in self.beams or self.rng.random() < 0.3:
            self.abort(name)
            self.cut |= {(name, index) for index in range(4) if name in self.requests}
        elif name in self.requests and self.requests[name].params.n > 1:
            index = int(self.rng.integers(self.requests[name].params.n))
            self.state = groups.abort_choice(self.state, name, index)
            self.cut.add((name, index))

    def step(self):
        self.state, plan = scheduler.schedule(self.state)
        invariants.check_plan(plan, self.limits)
        if plan.num_tokens:
            self.check_sharing(plan)
            self.in_flight.append((plan, self.device.run(plan)))
            self.seen["copies"] += len(plan.copies)
            self.seen["encodes"] += len(plan.encodes)
        for row in plan.rows[plan.samples].tolist():
            if (name := self.device.requests[row].request_id) in self.beams:
                assert self.device.contexts[row] == self.beams[name][self.device.choices[row]]
        while len(self.in_flight) > (self.depth if plan.num_tokens else 0):
            self.state, events = scheduler.commit(self.state, *self.in_flight.popleft())
            for event in events:
                self.note(event)
        invariants.check_state(self.state)
        running = {job.request.request_id for job in self.state.jobs if job}
        assert not running & {job.request.request_id for job in self.state.waiting}, "a group was split"

    def check_sharing(self, plan):
        self.sharing.admit(plan)
        order, shared = self.sharing.arrange(plan.rows)
        tables = [unpack(self.state.tables[row]).tolist() for row in plan.rows[order]]
        for before, table, count in zip(tables, tables[1:], shared[1:] // self.limits.block_size, strict=False):
            assert before[:count] == table[:count]

    def note(self, event):
        name, rng = event.request_id, self.rng
        assert name not in self.ended
        if name not in self.beams:
            self.outputs[name, event.index].append(event.token_id)
            if event.finish_reason:
                self.finished[name, event.index] = event.finish_reason
                if not event.more:
                    self.ended.add(name)
        elif groups.all_beams_offered(self.state, name):
            beams, asked = self.beams[name], self.requests[name]
            if len(beams[0]) + 1 == len(asked.prompt_token_ids) + asked.params.max_tokens:
                return self.abort(name)
            survivors = rng.choice(len(beams), rng.integers(1, len(beams) + 1)).tolist()
            parents = [row if row in survivors else int(rng.choice(survivors)) for row in range(len(beams))]
            tokens = rng.integers(0, 3, len(beams)).tolist()
            self.state = groups.fork_beams(self.state, name, parents, tokens)
            self.beams[name] = [(*beams[parent], token) for parent, token in zip(parents, tokens, strict=True)]
            self.seen["forks"] += 1


@pytest.mark.parametrize(
    ("windows", "extras", "count"), [([None], False, 90), ([1, 2, 5], False, 30), ([None, 1, None, 2, 5], True, 50)]
)
def test_any_history_of_groups(windows, extras, count):
    seen = collections.Counter()
    for seed in range(count):
        history = History(seed, windows[seed % len(windows)], extras)
        for action in history.rng.choice(["arrive", "leave", "step"], 50, p=[0.3, 0.08, 0.62]):
            getattr(history, action)()
        for _ in range(3000):
            if history.busy:
                history.step()
        assert not history.busy, f"history {seed} makes no progress"
        assert history.state.num_free_pages == history.limits.num_pages
        assert not (history.state.groups or history.state.forks or history.state.media.held)
        assert history.state.num_preemptions == 0 or history.limits.batch_scheduler_policy == "max_utilization"
        for name, asked in history.requests.items():
            for index in range(asked.params.n * (name not in history.beams)):
                (output, reason), got = expected_output(asked, history.limits, index), history.outputs[name, index]
                if (name, index) in history.cut:
                    assert got == output[: len(got)]
                else:
                    assert (got, history.finished[name, index]) == (output, reason)
        seen += history.seen + collections.Counter(preemptions=history.state.num_preemptions)
    assert min(seen[kind] for kind in ("copies", "forks", "preemptions")) > (50 if windows == [None] else 10)
    assert seen["encodes"] > 250 or not extras


def test_the_prompt_is_computed_and_held_once():
    simulation = Simulation(num_pages=64, max_model_len=64, block_size=4, enable_prefix_caching=False)
    simulation.submit(request("a", range(43), max_tokens=2, n=5))
    first, second = simulation.launch(), simulation.launch()
    assert (first.num_tokens, second.num_tokens, len(second.copies)) == (42, 5, 4)
    assert simulation.state.num_free_pages == 64 - 10 - 5


def test_a_group_waits_for_rows_for_all_its_choices():
    simulation = Simulation(num_pages=64, max_model_len=64, max_num_seqs=3)
    simulation.submit(request("a", [1]), request("b", [2], n=3))
    simulation.launch()
    assert (simulation.state.num_running, simulation.state.num_waiting) == (1, 1)


def test_what_could_never_run_is_refused():
    simulation = Simulation(num_pages=8, max_model_len=32, block_size=4, max_num_seqs=4)
    for fields, words in [
        ({"n": 5}, "max_num_seqs is 4"),
        ({"n": 3, "max_tokens": 9}, "only 8 tokens for each"),
        ({"use_beam_search": True}, "use_beam_search"),
    ]:
        with pytest.raises(InvalidInputError, match=words):
            simulation.submit(request("a", range(5), **fields))
    assert groups.length_limit(request("a", range(5), None, n=3), simulation.limits) == 5 + 8
