import jax
import numpy as np
import pytest

from jaxserve import scheduler
from jaxserve.runner import batch
from jaxserve.runner.forward import model_batch
from jaxserve.runner.sharing import Sharing
from tests.scheduler.simulation import request

ROWS, PAGE, WIDTH = 256, 4, 12
prepare = jax.jit(
    lambda layout, packed, table, last: model_batch(layout.unpack(packed), table, last, PAGE), static_argnums=0
)


def fields_and_batch(plan, sharing, table, last, budget):
    layout = batch.Layout(batch.token_buckets(budget, gpu=True).fit(plan.num_tokens), ROWS)
    sharing.admit(plan)
    packed = layout.pack(plan, sharing)
    return layout.unpack(packed), jax.tree.map(np.asarray, prepare(layout, packed, table, last))


@pytest.mark.parametrize("count", [1, 2, 3, 7, 33, 100, 255, 256])
@pytest.mark.parametrize("budget", [96, 8192])
def test_ragged_prompts_reach_their_positions_and_slots(count, budget):
    """Follows each request through its chunks and two decode steps, the second fed from the device."""
    rng = np.random.default_rng(count)
    prompts = {str(i): rng.integers(0, 1000, rng.integers(1, 40)).tolist() for i in range(count)}
    limits = scheduler.Limits(
        num_pages=ROWS * WIDTH,
        max_model_len=PAGE * WIDTH,
        block_size=PAGE,
        max_num_batched_tokens=budget,
        enable_prefix_caching=False,
    )
    state = scheduler.initial_state(limits)
    state = scheduler.submit(state, [request(name, prompt, max_tokens=3) for name, prompt in prompts.items()])
    table, last = np.full((ROWS, WIDTH), 10**6, np.int32), np.zeros(ROWS, np.int32)
    names, context, fed, pending = {}, {name: list(prompt) for name, prompt in prompts.items()}, {}, None
    sharing = Sharing(ROWS, PAGE)

    while state.num_running or state.num_waiting:
        state, plan = scheduler.schedule(state)
        names |= {row: admitted.request_id for row, admitted, *_ in plan.admitted}
        table[plan.new_pages[:, 0], plan.new_pages[:, 1]] = plan.new_pages[:, 2]
        fields, prepared = fields_and_batch(plan, sharing, table, last, budget)
        counts, rows = (
            dict(zip(plan.rows.tolist(), plan.counts.tolist(), strict=True)),
            fields.rows[: plan.num_seqs].tolist(),
        )
        assert sorted(rows) == sorted(counts)

        expected, sampled = [], []
        for row in rows:
            known, start, tokens = context[names[row]], fed.get(names[row], 0), counts[row]
            for at in range(start, start + tokens):
                expected.append((known[at], at, table[row, at // PAGE] * PAGE + at % PAGE))
            fed[names[row]] = start + tokens
            if start + tokens == len(known):
                sampled.append((len(expected) - 1, row, len(known)))
                known.append(int(rng.integers(0, 1000)))
        padding = [(0, 0, -1)] * (len(prepared.tokens) - len(expected))
        assert list(zip(prepared.tokens, prepared.positions, prepared.slots, strict=True)) == expected + padding
        assert prepared.kv_lengths[: plan.num_seqs].tolist() == [fed[names[row]] for row in rows]
        sampled.sort(key=lambda entry: plan.rows.tolist().index(entry[1]))  # as `commit` expects them
        assert not prepared.kv_lengths[plan.num_seqs :].any()
        chosen = zip(fields.sample_indices, fields.sample_rows, fields.sample_positions, strict=True)
        assert list(chosen) == sampled + [(0, ROWS, 0)] * (ROWS - len(sampled))

        last = last.copy()
        tokens = [context[names[row]][-1] for _, row, _ in sampled]
        last[[row for _, row, _ in sampled]] = tokens
        if pending:
            state, _ = scheduler.commit(state, *pending)
        pending = plan, tokens
    assert fed == {name: len(prompt) + 2 for name, prompt in prompts.items()}


@pytest.mark.parametrize("most", [1, 2, 5, 256, 2048, 2049, 20_000])
@pytest.mark.parametrize("gpu", [False, True])
def test_every_count_has_a_bucket(most, gpu):
    buckets = batch.token_buckets(most, gpu=gpu)
    assert buckets.sizes == tuple(sorted(set(buckets.sizes))) and buckets.sizes[-1] == most
    assert all(count <= buckets.fit(count) <= max(4 * count, 8) for count in range(1, most + 1))


def test_fields_start_on_256_byte_boundaries():
    layout = batch.Layout(48, 37)
    packed = layout.idle()
    assert all((field.ctypes.data - packed.ctypes.data) % 256 == 0 for field in layout.unpack(packed))
