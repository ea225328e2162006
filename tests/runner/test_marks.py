"""A row's marks and biases on the device, against a count of each token in plain Python."""

import math

import numpy as np
import pytest

from jaxserve import SamplingParams
from jaxserve.request import Request
from jaxserve.runner import marks
from jaxserve.scheduler.plan import Admission

VOCAB, EOS = 5000, (2, 4999)


def admission(row, prompt, outputs=(), banned_first=(), **params):
    request = Request(
        request_id="", prompt_token_ids=prompt, params=SamplingParams(**params), banned_first=banned_first
    )
    return Admission(row, request, np.array([*prompt, *outputs], np.int32))


@pytest.mark.parametrize("count", [0, 40, 4000])
def test_a_row_holds_its_last_request_alone(count):
    random, tables = np.random.default_rng(count), marks.Tables(None, 3, VOCAB, EOS)
    prompt, outputs, allowed = (random.integers(VOCAB, size=size).tolist() for size in (count + 1, count, count))
    bias, settings = {0: 1.5, 4999: -2.0, prompt[0]: 3.0}, {"repetition_penalty": 1.1, "stop_token_ids": [7]}
    settings |= {"allowed_token_ids": allowed or None, "bad_words_ids": [[9], [10, 11]], "logit_bias": bias}
    tables.admit(admission(1, list(range(VOCAB)), [8], repetition_penalty=2, allowed_token_ids=[8]))
    tables.admit(admission(1, prompt, outputs, (3,), dry_sequence_breaker_ids=[5, 7], **settings))
    tables.rehearse()

    flags = {
        marks.IN_PROMPT: set(prompt),
        marks.ENDS_REQUEST: {7, *EOS},
        marks.BREAKS_REPEATS: {5, 7},
        marks.NEVER_FIRST: {3},
    }
    expected = [sum(flag for flag, ids in flags.items() if token in ids) for token in range(VOCAB)]
    for token in outputs:
        expected[token] += marks.ONE_OUTPUT
    usable = set(allowed or range(VOCAB)) - {9}
    biases = [bias.get(token, 0) if token in usable else -math.inf for token in range(VOCAB)]
    assert tables.marks.tolist() == [[0] * VOCAB, expected, [0] * VOCAB]
    assert tables.biases.tolist() == [[0] * VOCAB, biases, [0] * VOCAB]


@pytest.mark.parametrize(
    ("length", "settings", "most_bytes"),
    [
        (100_000, {"min_tokens": 1}, 4000),  # Triton's default
        (4000, {"repetition_penalty": 1.1}, 100_000),
        (100_000, {"repetition_penalty": 1.1}, 8 * 128_257),
    ],
)
def test_an_upload_is_small_where_it_can_be(length, settings, most_bytes, monkeypatch):
    tables, sent = marks.Tables(None, 1, 128_256, EOS), []
    monkeypatch.setattr(tables, "_write", lambda size, packed: sent.append(packed.nbytes))
    tables.admit(admission(0, list(range(length)), **settings))
    assert 0 < sum(sent) <= most_bytes
