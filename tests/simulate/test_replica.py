"""The simulated server, against arithmetic, queueing theory and the real engine."""

import math

import numpy as np
import pytest

from jaxserve import SamplingParams, scheduler
from jaxserve.bench import workload
from jaxserve.bench.workload import Load, Sample
from jaxserve.config import EngineOptions
from jaxserve.request import Request
from jaxserve.simulate import replica
from jaxserve.simulate.work import Meter
from tests.checkpoints import write_tiny_llama
from tests.simulate.profiles import made_up


def samples(count, prompt, output, shared=0):
    own = np.random.default_rng(0).integers(200, size=(count, prompt)).tolist()
    return [Sample(str(number), [7] * shared + ids, output) for number, ids in enumerate(own)]


def at_once(profile, *sizes, **more):
    made = samples(*sizes, **more)
    return replica.run(profile, Load(made, arrivals=[0.0] * len(made)), {})


def test_a_lone_request_pays_each_cost_once():
    profile = made_up(
        head={8: 2.0},
        device={"key": 0.01, "pair": 0.001},
        inbound={"request": 1.0, "token": 0.01},
        intake={"request": 0.25},
        start={"launch_ms": 0.25},
        launch={"step": 2.0},
        outbound={"step": 0.75},
    )
    run = at_once(profile, 1, 70, 3)
    chunks = 30 + 64 * 32 * 0.001, 10 + 2 + 6 * 67 * 0.001  # only the second has a sample
    assert run.ttft_ms.p50 == pytest.approx(1.7 + 0.25 + 0.5 + sum(chunks) + 0.75)
    assert run.tpot_ms.p50 == pytest.approx(10 + 2 + 0.715)  # the launch hides behind the step in flight


@pytest.mark.parametrize(("host", "pace"), [(4.0, 10), (7.0, 14)])
def test_the_slower_of_host_and_device_sets_the_pace(host, pace):
    assert at_once(made_up(launch={"step": host}, commit={"step": host}), 2, 4, 50).gap_ms.p50 == pytest.approx(pace)


def test_a_step_costs_what_its_padded_size_does():
    profile = made_up(head={2: 1.0, 8: 5.0})
    first = [at_once(profile, count, prompt, 1).ttft_ms.max for count, prompt in [(1, 8), (1, 9), (2, 2), (3, 2)]]
    assert first == pytest.approx([11, 31, 11, 15])


def test_waits_are_those_of_an_m_d_1_queue():
    """Each prompt fills a step, so they are served one by one. Pollaczek and Khinchine give the mean wait."""
    service, busy, count = 0.03, 0.5, 1500
    load = Load(samples(count, 64, 1), arrivals=workload.arrival_times(count, busy / service, 1, 0))
    run = replica.run(made_up(enable_prefix_caching=False), load, {})
    assert run.ttft_ms.mean / 1e3 - service == pytest.approx(busy * service / (2 * (1 - busy)), rel=0.15)


def test_a_closed_loop_obeys_littles_law():
    run = replica.run(made_up(), Load(samples(120, 20, 6), 3), {})
    assert run.completed == 120 and run.request_throughput * run.e2el_ms.mean / 1e3 == pytest.approx(3, rel=0.02)


def test_prefix_hits_save_their_steps():
    load = Load(samples(3, 4, 1, shared=128), 1)
    cached, plain = (replica.run(made_up(enable_prefix_caching=on), load, {}) for on in (True, False))
    assert (cached.cached_tokens, plain.cached_tokens) == (256, 0)
    assert (cached.ttft_ms.p50, plain.ttft_ms.p50) == pytest.approx((10, 70))


def test_a_small_cache_preempts_unless_the_policy_forbids_it():
    small = {"kv_cache_tokens": 128, "max_model_len": 128}
    kinds = {}, small, small | {"batch_scheduler_policy": "guaranteed_no_evict"}
    roomy, evicting, careful = (at_once(made_up(**kind), 4, 8, 56) for kind in kinds)
    assert roomy.preemptions == careful.preemptions == 0 < evicting.preemptions
    assert careful.duration_s == pytest.approx(2 * roomy.duration_s, rel=0.05)  # two at a time
    assert evicting.output_tokens == 4 * 56


def test_a_full_queue_refuses():
    run = at_once(made_up(max_queued_requests=5), 20, 4, 2)
    assert (run.completed, run.failed) == (13, 7) and "max_queued_requests is 5" in run.failures[0].reason


def test_background_streams_see_a_prompt_as_a_gap():
    load = Load(samples(2, 40, 1), arrivals=[0.0, 0.2], background=samples(2, 3, 500))
    run = replica.run(made_up(), load, {})
    assert (run.background_gap_ms.p50, run.background_gap_ms.max) == pytest.approx((10, 30)) and not run.failures
    short = replica.run(made_up(), Load(load.samples, arrivals=load.arrivals, background=samples(2, 3, 5)), {})
    assert "ran out of room" in short.failures[0].reason


@pytest.mark.parametrize("window", [None, 40])
def test_counts_agree_with_a_walk_over_the_tokens(window):
    engine = made_up(window=window).engine
    state, meter = scheduler.initial_state(replica.limits_of(engine)), Meter(8, 16, window)
    params, shared = SamplingParams(max_tokens=5, ignore_eos=True), 0
    made = samples(3, 9, 5, shared=320)
    state = scheduler.submit(
        state, [Request(request_id=s.name, prompt_token_ids=s.prompt, params=params) for s in made]
    )
    while state.num_waiting or state.num_running:
        state, plan = scheduler.schedule(state)
        counts, keys, pairs = meter.count(plan), 0, 0
        for start, count in zip(plan.starts, plan.counts, strict=True):
            seen = sum(min(position + 1, window or math.inf) for position in range(start, start + count))
            keys, pairs = (keys + seen, pairs) if count == 1 else (keys, pairs + seen)
        assert counts["key"] + counts["shared_key"] == keys
        assert counts["pair"] == pytest.approx(pairs, abs=plan.num_tokens)
        shared = max(shared, counts["shared_key"])
        state, _ = scheduler.commit(state, plan, [0] * plan.num_samples)
    assert shared == (0 if window else 2 * 320)  # rows that a window cuts read their own keys


@pytest.mark.slow
def test_the_plans_are_the_real_engines(tmp_path, monkeypatch):
    from jaxserve.engine.core import Engine

    plans, schedule = [], scheduler.schedule

    def noted(state):
        state, plan = schedule(state)
        plans.append((plan.rows.tolist(), plan.starts.tolist(), plan.counts.tolist()))
        return state, plan

    monkeypatch.setattr(scheduler, "schedule", noted)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_tokens": 128, "max_model_len": 128}
    made = [Sample(s.name, s.prompt[: 18 + 2 * i], 40 - i) for i, s in enumerate(samples(7, 16, 1, shared=16))]
    run = replica.run(made_up(layers={8: 1.0}, **sizes), Load(made, arrivals=[0.0] * 7), {})
    simulated, plans = plans, []
    engine = Engine(EngineOptions(model=str(write_tiny_llama(tmp_path)), **sizes), None)
    engine.submit(
        Request(
            request_id=s.name,
            prompt_token_ids=s.prompt,
            params=SamplingParams(max_tokens=s.output_len, ignore_eos=True),
        )
        for s in made
    )
    while engine.busy:
        engine.step()
    assert plans == simulated and run.preemptions == engine.stats().preemptions > 0 < run.cached_tokens
