"""A recording of any history replays, and a replay notices when it should."""

import collections
import re
import subprocess
import sys
import typing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxserve
from jaxserve import scheduler
from jaxserve.replay import export, player, schema
from jaxserve.replay.history import History
from jaxserve.replay.lives import Lives
from jaxserve.scheduler import invariants, pages, policy
from jaxserve.scheduler.queue import Queue
from jaxserve.scheduler.state import Columns, Draft, Job
from tests.conftest import examples
from tests.replay.traffic import Loop, Traffic, ask


@examples(25)
@given(st.integers(0, 2**32))
def test_any_history_replays(seed):
    with mock.patch.object(policy, "WORTH_WAITING", 3):  # these prompts are too short to wait otherwise
        traffic = Traffic(seed).go()
        recording = traffic.recording()
        assert player.play(recording) is None
    last, state = recording.steps[-1].outcome, traffic.state
    assert (last.waiting, last.running, last.free_pages) == (state.num_waiting, state.num_running, state.num_free_pages)
    assert not any(step.outcome.error for step in recording.steps)
    ends = [(recording.names[name].id, *rest) for step in recording.steps for name, *rest in step.outcome.ended]
    seen = [(event.request_id, event.index, event.finish_reason) for event in traffic.events if event.finish_reason]
    assert ends == seen[len(seen) - len(ends) :]
    live = {recording.names[n].id for n, life in Lives(recording).by_name.items() if life.phases[-1].last is None}
    assert live == {job.request.request_id for job in (*state.waiting, *state.jobs) if job}


@examples(10)
@given(st.integers(0, 2**32), st.integers(1, 100_000))
def test_a_history_that_is_cut_for_its_size_may_start_at_any_transition(seed, most_bytes):
    traffic = Traffic(seed)
    traffic.ledger.recorder.history = History(traffic.state, 4096, most_bytes)
    for _ in range(6):
        assert player.play(traffic.go(1).recording()) is None


def test_the_histories_reach_every_transition_and_every_part_of_a_snapshot():
    seen = collections.Counter()
    for seed in range(12):
        traffic = Traffic(seed, steps=8)
        for _ in range(6):
            recording = traffic.go(2).recording()
            assert player.play(recording) is None
            seen.update(type(step.input) for step in recording.steps)
            seen.update(name for name, value in msgspec.structs.asdict(recording.snapshot).items() if value)
    wanted = {*typing.get_args(schema.Input.__value__), *schema.Snapshot.__struct_fields__}
    assert wanted - seen.keys() <= {"held"}  # no step comes between a hold and its end here


def test_a_snapshot_knows_of_every_field_of_the_state():
    """A new field must be saved and restored in replay/snapshots.py, or be one that no decision reads."""
    derived = {"known", "limit", "last", "recent", "own_ends", "held", "carried"}
    assert set(Columns._fields) - derived == set(schema.Row.__struct_fields__) - {"row", "job", "table"}
    assert {*scheduler.Limits.__annotations__} - {"eos_token_ids"} == {*schema.Limits.__struct_fields__}
    assert (len(Job._fields), len(scheduler.State.__annotations__), len(pages.PagePool._fields)) == (14, 20, 7)


def test_every_transition_that_the_engine_applies_has_a_record():
    sources = [path.read_text() for path in Path(jaxserve.__file__).parent.rglob("*.py")]
    calls = r"(?:ledger\.|= )apply\(\s*(?:\w+\.)?(\w+)"
    applied = {name for text in sources if "ledger.apply" in text for name in re.findall(calls, text)}
    known = set(re.findall(r"case \w+\.(\w+),", Path(export.__file__).read_text()))
    assert applied == known


def test_hits_on_output_and_stops_replay_though_the_file_has_no_tokens():
    loop = Loop(eos_token_ids=[7])
    params = jaxserve.SamplingParams(max_tokens=20, min_tokens=9)
    loop.run(replace(ask("a", 6), params=params))
    turn = [*range(6), *[7] * 10, 1]
    loop.run(replace(ask("b", 1), prompt_token_ids=turn), replace(ask("c", 1, cache_salt="s"), prompt_token_ids=turn))
    recording = loop.recording()
    replaying = player.Player(recording)
    outcomes = [replaying.apply(step.input) for step in recording.steps]
    assert [cached for each in outcomes if each.plan for *_, cached in each.plan.admitted] == [0, 12, 0]
    assert [end for each in outcomes for end in each.ended] == [(0, 0, "stop"), (1, 0, "stop"), (2, 0, "stop")]


def test_a_cancel_costs_a_dump_and_a_replay_no_pass_over_the_queue(monkeypatch):
    loop, passes = Loop(), []
    loop.submit(*(ask(str(number), 1) for number in range(300)))
    cancelled = [[str(number), "unknown"] for number in range(0, 300, 7)]
    for names in cancelled:
        loop.apply(scheduler.abort, names)
    jobs = Queue.__iter__
    monkeypatch.setattr(Queue, "__iter__", lambda queue: passes.append(len(queue)) or jobs(queue))
    recording = loop.recording()
    assert player.play(recording) is None and sum(passes) < 1000
    gone = [[recording.names[name].id for name in step.outcome.gone] for step in recording.steps[1:]]
    assert gone == [names[:1] for names in cancelled]


def crowded():
    return Loop(num_pages=16).run(*(ask(name, 20, 30, first=100 * n) for n, name in enumerate("abc")))


def test_another_policy_is_a_divergence_at_its_first_decision(monkeypatch):
    recording = crowded().recording()
    first = next(place for place, step in enumerate(recording.steps) if step.outcome.requeued)
    by_rank = policy._by_rank
    monkeypatch.setattr(policy, "_by_rank", lambda draft, rows: by_rank(draft, rows)[::-1])
    fault = player.play(recording)
    assert fault.place == first
    assert ("requeued", (2,), (0,)) in player.differences(recording.steps[first].outcome, fault.replayed)


def test_the_file_has_the_plans_that_ran_even_if_they_would_not_be_made_again(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(policy, "HEADROOM", 1)
        loop = Loop(num_pages=16)
        loop.submit(ask("a", 4), ask("b", 60, first=100))
        loop.step(2)
    recording = loop.recording()
    assert player.play(recording).place == 1 and len(recording.steps[1].outcome.plan.admitted) == 1


def test_a_leak_of_pages_is_found_where_it_happens(monkeypatch):
    monkeypatch.setattr(pages, "release", lambda pool, _: pool)
    recording = Loop().run(ask("a", 6)).recording()
    fault = player.play(recording)
    assert recording.steps[fault.place].outcome.gone == (0,) and "references" in fault.broken


def test_each_invariant_can_fail():
    loop = Loop(num_encoder_pages=2)
    loop.submit(ask("a", 6), ask("b", 6, first=9))
    plan, state = loop.plan(), loop.state
    pool, shared = state.pool, Draft(state)
    shared.pool = pages.share(pool, np.array([0]))
    for broken, words in [
        (replace(state, pool=pool._replace(free=pool.free[1:])), "free pages"),
        (replace(state, pool=pool._replace(free=pool.free + 9)), "outside"),
        (replace(state, tables=state.tables[::-1]), "length"),
        (replace(state, media=state.media._replace(free=np.array([1, 1]))), "encoder"),
        (shared.freeze(), "references"),
    ]:
        with pytest.raises(invariants.BrokenInvariantError, match=words):
            invariants.check_state(broken)
    cached = replace(state, pool=pages.remember(pool, np.array([3]), bytes(16), np.array([2])))
    for broken, words in [(shared.freeze(), "shared"), (cached, "cached")]:
        with pytest.raises(invariants.BrokenInvariantError, match=words):
            invariants.check_writes(broken, [plan])
    with pytest.raises(invariants.BrokenInvariantError, match="token budget"):
        invariants.check_plan(plan, replace(state.limits, max_num_batched_tokens=11))
    with pytest.raises(invariants.BrokenInvariantError, match="twice"):
        invariants.check_plan(replace(plan, rows=plan.rows * 0), state.limits)


def test_a_transition_that_raised_raises_again_and_its_message_is_left_out():
    loop = Loop()
    loop.submit(ask("a", 6))
    with pytest.raises(jaxserve.InvalidInputError):
        loop.submit(ask("b", 6), ask("a", 3))
    recording = loop.run().recording()
    assert [step.outcome.error for step in recording.steps[:3]] == [None, "InvalidInputError", None]
    assert player.play(recording) is None


@pytest.mark.slow
def test_a_replay_imports_no_jax():
    code = "import sys, jaxserve.replay.command, jaxserve.engine.ledger; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
