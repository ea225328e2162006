"""Plans with drafts, against a device that alone knows how many were accepted."""

from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve import scheduler
from jaxserve.scheduler.lookahead import Wanted, extend
from jaxserve.scheduler.plan import IN_FLIGHT, Verified
from jaxserve.scheduler.step import commit_scored
from tests.scheduler.simulation import EOS, Device, expected_output, request


class DraftingDevice(Device):
    def __init__(self, limits, random):
        super().__init__(limits)
        self.random, self.ahead = random, {}

    def run_drafts(self, plan):
        ahead, self.ahead = self.ahead, {}
        in_flight = plan.tokens[np.cumsum(plan.counts) - 1] == IN_FLIGHT
        plan = replace(plan, starts=plan.starts + in_flight * [ahead.get(row, 0) for row in plan.rows.tolist()])
        firsts, tokens = self.run(plan), []
        if plan.lookahead is None:
            return firsts, None
        drafts, reach, _ = (column[plan.samples] for column in plan.lookahead)
        accepted = self.random.integers(np.minimum(drafts, reach) + 1)
        ends = (plan.starts + plan.counts)[plan.samples]
        for row, end, first, count, good in zip(plan.rows[plan.samples], ends, firsts, drafts, accepted, strict=True):
            for position in range(end, end + count):  # rejected drafts are written too
                self.slots[self.table[row, position // self.size], position % self.size] = "junk", ()
            tokens.append(first)
            for position in range(end, end + good):
                one = {"rows": [row], "starts": [position], "counts": [1], "samples": [True]}
                alone = replace(
                    plan, **one, tokens=np.array([IN_FLIGHT]), admitted=(), copies=(), new_pages=np.zeros(0)
                )
                tokens += self.run(alone)
            self.ahead[row] = good
        return tokens, Verified(drafts, accepted)


@settings(max_examples=80)
@given(st.integers(0, 2**32), st.sampled_from(["max_utilization", "guaranteed_no_evict"]), st.sampled_from([None, 3]))
def test_drafts_change_no_output_and_lose_no_page(seed, policy, window):
    random = np.random.default_rng(seed)
    sizes = {"num_pages": 24, "block_size": 2, "max_model_len": 24, "max_num_seqs": 4, "max_num_batched_tokens": 6}
    sizes |= {"num_pages": 10, "window": window, "sinks": seed % 4} if window else {}
    limits = scheduler.Limits(**sizes, batch_scheduler_policy=policy, eos_token_ids=[EOS])
    requests = [
        request(str(name), random.integers(2, size=random.integers(1, 9)), int(random.integers(1, 20)), **fields)
        for name, fields in enumerate([{}, {"n": 2}, {"ignore_eos": False}] * 2)
    ]
    state, device = scheduler.submit(scheduler.initial_state(limits), requests), DraftingDevice(limits, random)
    outputs, pending = {}, None
    for _ in range(2000):
        state, plan = scheduler.schedule(state)
        count = plan.num_seqs
        wanted = Wanted(random.integers(6, size=count), random.integers(1, 6, size=count), random.random(count) < 0.2)
        state, plan = extend(state, plan, wanted)
        launched = (plan, *device.run_drafts(plan)) if plan.num_tokens else None
        if pending:
            state, events = commit_scored(state, pending[0], pending[1], {}, (), pending[2])
            for event in events:
                outputs.setdefault((event.request_id, event.index), []).append(event.token_id)
        if not ((pending := launched) or state.num_waiting or state.num_running):
            break
    choices = [(one, index) for one in requests for index in range(one.params.n)]
    assert outputs == {(one.request_id, index): expected_output(one, limits, index)[0] for one, index in choices}
    assert state.num_free_pages == limits.num_pages
    assert policy == "max_utilization" or not state.num_preemptions
