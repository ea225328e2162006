import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.errors import InvalidInputError
from jaxserve.models import make_batch

SEQS, WIDTH, TOKENS, PAGE = 6, 8, 64, 5
PAGE_TABLE = np.random.default_rng(0).permutation(SEQS * WIDTH).reshape(SEQS, WIDTH)
jitted = jax.jit(make_batch, static_argnames="page_size")


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 10)), min_size=SEQS, max_size=SEQS))
def test_positions_and_slots(rows):
    cached, new = np.array(rows).T
    batch = jitted(np.arange(TOKENS) + 1, PAGE_TABLE, cached + new, np.cumsum([0, *new]), page_size=PAGE)
    places = [(row, cached[row] + index) for row in range(SEQS) for index in range(new[row])]
    padding = TOKENS - len(places)
    assert batch.tokens.tolist() == list(range(1, len(places) + 1)) + [0] * padding
    assert batch.positions.tolist() == [at for _, at in places] + [0] * padding
    slots = [PAGE_TABLE[row, at // PAGE] * PAGE + at % PAGE for row, at in places]
    assert batch.slots.tolist() == slots + [-1] * padding


def test_a_token_outside_its_pages_overwrites_nothing():
    assert (make_batch([7, 7], [[3]], [5], [0, 2], page_size=4).slots >= 0).tolist() == [True, False]
    assert (make_batch([7, 7], [[3]], [1], [0, 2], page_size=4).slots >= 0).tolist() == [False, True]


def test_it_has_no_loop_or_branch_to_split_a_cuda_graph():
    arrays = (np.zeros(shape, np.int32) for shape in (8192, (256, 512), 256, 257))
    program = jitted.trace(*arrays, page_size=16).lower(lowering_platforms=("cuda",)).as_text()
    assert not any(f"stablehlo.{op}" in program for op in ("while", "case", "if ", "sort"))


@pytest.mark.parametrize(
    "bad",
    [
        {"tokens": [[1, 2]]},
        {"tokens": []},
        {"tokens": [1.0, 2.0]},
        {"page_table": [0]},
        {"kv_lengths": [2, 2]},
        {"query_starts": [0]},
        {"shared_prefix": [0, 0]},
        {"page_size": 0},
    ],
    ids=str,
)
def test_bad_arguments_are_named(bad):
    good = {"tokens": [1, 2], "page_table": [[0]], "kv_lengths": [2], "query_starts": [0, 2], "page_size": 16}
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        make_batch(**good | bad)


def test_a_tree_has_positions_by_depth_and_slots_in_order():
    batch = make_batch([7, 8, 9, 10], [[0, 1]], [6], [0, 4], page_size=4, tree_mask=[-1, -1, ~0b10, ~0b100])
    assert (batch.positions.tolist(), batch.slots.tolist()) == ([2, 3, 3, 4], [2, 3, 4, 5])
