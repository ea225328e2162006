import itertools

import numpy as np
import pytest

from jaxserve import scheduler
from jaxserve.runner.sharing import Sharing
from jaxserve.scheduler.lookahead import Wanted, extend
from jaxserve.scheduler.pages import unpack
from tests.scheduler.simulation import Simulation, request

PAGE = 2


@pytest.mark.parametrize("seed", range(4))
def test_neighbours_share_exactly_what_the_hint_says_and_no_order_shares_more(seed):
    rng = np.random.default_rng(seed)
    stems = rng.integers(0, 5, (3, 12)).tolist()
    simulation = Simulation(num_pages=50, max_model_len=40, block_size=PAGE, max_num_seqs=7, max_num_batched_tokens=12)
    sharing, found = Sharing(7, PAGE), 0
    for name in range(60):
        prompt = stems[rng.integers(3)][: rng.integers(1, 13)] + rng.integers(0, 5, rng.integers(4)).tolist()
        simulation.submit(request(str(name), prompt, max_tokens=int(rng.integers(1, 12))))

    def common(a, b):
        pairs = zip(unpack(simulation.state.tables[a]), unpack(simulation.state.tables[b]), strict=False)
        return PAGE * len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    while simulation.busy:
        plan = simulation.launch()
        sharing.admit(plan)
        rows = plan.rows[plan.counts == 1]
        order, shared = sharing.arrange(rows)
        rows = rows[order].tolist()
        assert shared.tolist() == [0, *itertools.starmap(common, itertools.pairwise(rows))][: len(rows)]
        for first, last in itertools.combinations(range(len(rows)), 2):
            assert shared[first + 1 : last + 1].min() == common(rows[first], rows[last])
        found += np.count_nonzero(shared)
        simulation.land()
    assert found > 50


def test_a_page_for_one_rows_drafts_is_not_taken_for_a_new_rows():
    """Here it goes on to a row that shares all of the new row's prompt, and so would seem to be shared too."""
    limits = scheduler.Limits(num_pages=20, max_model_len=20, block_size=PAGE, max_num_seqs=3)
    state, sharing = scheduler.initial_state(limits), Sharing(3, PAGE)

    def step(state, *requests, drafts=0):
        state, plan = scheduler.schedule(scheduler.submit(state, requests))
        counts = drafts * (plan.rows == 0)
        state, plan = extend(state, plan, Wanted(counts, counts, counts < 0))
        sharing.admit(plan)
        return scheduler.commit(state, plan, [0] * plan.num_samples)[0]

    state = step(state, request("drafting", [9], 9))
    state = step(state, request("short", [1, 2], 9), drafts=1)
    drafted = unpack(state.tables[0])[-1]
    state = step(scheduler.abort(step(state), ["drafting"]), request("long", [1, 2, 3, 4, 5], 9))
    assert unpack(state.tables[0])[1] == drafted
    assert sharing.arrange(np.arange(2))[1].tolist() == [0, PAGE]
