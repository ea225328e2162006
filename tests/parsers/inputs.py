"""Input that is nearly right, which gets further into a parser than noise does."""

import contextlib
import copy
import itertools
import tracemalloc

from hypothesis import strategies as st

EDGES = [0, 1, -1, 2, 3, 64, 255, 2**15, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64, -(2**63) - 1, 10**400]
scalars = (
    st.sampled_from([None, True, False, 0.5, 1e308, float("nan"), float("inf"), "", "a", "\0", "\ud800", *EDGES])
    | st.integers(-3, 70)
    | st.text(max_size=4)
)
values = scalars | st.lists(scalars, max_size=3) | st.sampled_from([{}, {"a": None}, {"0": []}, [[]], [{}], [[0, 1]]])
sizes = st.lists(st.integers(1, 40), min_size=1, max_size=5)
_SIZES = [size.to_bytes(4, order) for size in EDGES if 0 <= size < 2**32 for order in ("little", "big")]


def cut(data, sizes):
    """In pieces of these sizes, again and again."""
    ends = itertools.takewhile(len(data).__gt__, itertools.accumulate(itertools.cycle(sizes)))
    return [data[start:end] for start, end in itertools.pairwise([0, *ends, len(data)])]


@st.composite
def damaged(draw, data, words=(), within=None):
    """With a few stretches of its first bytes overwritten, dropped or inserted, and perhaps cut short."""
    data, patches = bytearray(data), st.binary(max_size=3) | st.sampled_from(words or _SIZES)
    for _ in range(draw(st.integers(1, 3))):
        at, patch = draw(st.integers(0, min(within or len(data), len(data)))), draw(patches)
        data[at : at + draw(st.sampled_from([len(patch), len(patch), 0, 1, 9]))] = patch
    return bytes(data[: draw(st.integers(0, len(data)))] if draw(st.integers(0, 5)) == 5 else data)


@st.composite
def edited(draw, document, keys=(), values=values):
    """With an entry or two at any depth replaced or dropped, or one of `keys` added."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        places = [*_places(document), *((document, key) for key in keys)]
        holder, key = places[draw(st.integers(0, len(places) - 1))]
        holder[key] = copy.deepcopy(draw(values))
        if draw(st.integers(0, 7)) == 7 and len(holder) > 1:
            del holder[key]
    return document


def _places(value):
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(min(len(value), 4)):
            yield value, key
            yield from _places(value[key])


@contextlib.contextmanager
def value_or(*refusals, most_bytes=16 << 20):
    """The block ends well or with one of our errors, which is short, and asks for little memory on the way."""
    tracemalloc.start()
    try:
        yield
    except refusals as error:
        assert 0 < len(str(error)) < 4000
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert most_bytes is None or peak < most_bytes
