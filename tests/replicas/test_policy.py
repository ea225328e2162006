"""Routing by prefix and load, and the flags."""

import json
import random
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from jaxserve import cli
from jaxserve.errors import InvalidInputError
from jaxserve.replicas import prompts
from jaxserve.replicas.options import ReplicaOptions
from jaxserve.replicas.policy import Sent, marks_of, rank
from jaxserve.v1 import inference_pb2 as pb


def shared(first, second):
    sent = Sent()
    sent.add(first)
    return sent.held(second)


@given(st.integers(0, 20_000), st.integers(0, 3000), st.integers(0, 3000))
def test_what_is_held_is_the_common_prefix_to_within_a_stride(length, one, other):
    common = random.Random(length).randbytes(length)
    held = shared(marks_of(common + b"a" * one), marks_of(common + b"b" * other))
    assert length - max(64, length // 16) < held <= length


def test_a_huge_prompt_has_few_marks():
    assert len(marks_of(bytes(64 << 20))) <= 200


def test_the_oldest_prompts_are_forgotten_tail_first():
    sent, (a, b, c) = Sent(capacity=10), (marks_of(letter * 256) for letter in (b"a", b"b", b"c"))
    for marks in (a, b, a, c):
        sent.add(marks)
    assert [sent.held(marks) for marks in (a, b, c)] == [256, 128, 256]


@pytest.mark.parametrize(
    ("loads", "held", "best"),
    [
        ([3, 1, 2], [0, 0, 0], 1),
        ([0, 3], [0, 4096], 1),
        ([0, 5], [0, 1 << 20], 0),  # no prefix is worth a queue
        ([100, 120], [0, 1 << 20], 1),  # but among busy replicas the margin is wider
        ([0, 1], [0, 64], 0),  # a page is not worth a call
        ([0, 2], [9000, 9500], 1),  # a system prompt that both have does not hide the chat after it
        ([9, 0, 1], [9000, 0, 0], 1),
    ],
)
def test_ranking(loads, held, best):
    assert rank(dict(enumerate(loads)), dict(enumerate(held)))[0] == best


def test_a_burst_with_one_prefix_is_spread():
    sent, loads, marks = [Sent() for _ in range(4)], Counter(), marks_of(bytes(10_000))
    for _ in range(100):
        best = rank({n: loads[n] for n in range(4)}, {n: one.held(marks) for n, one in enumerate(sent)})[0]
        sent[best].add(marks)
        loads[best] += 1
    assert list(loads.values()) == [25] * 4


def test_a_chats_next_turn_is_found_unless_its_adapter_or_salt_differs():
    turns = [{"role": "user", "content": "x" * 1000}, {"role": "assistant", "content": "y"}]

    def over_http(messages, **more):
        return prompts.of_json(json.dumps({**more, "messages": messages}).encode())

    def over_grpc(messages, model=None, seed=None, **more):
        params = pb.SamplingParams(seed=seed)
        return prompts.of_message(pb.GenerateRequest(messages=messages, adapter=model, sampling_params=params, **more))

    for marks in (over_http, over_grpc):
        assert shared(marks(turns[:1]), marks(turns, seed=1)) >= 960
        assert (
            shared(marks(turns), marks(turns, model="sql")) == shared(marks(turns), marks(turns, cache_salt="s")) == 0
        )


@pytest.mark.parametrize("body", [b"", b"[1]", b'{"prompt": ', b"\xff" * 200, b'{"prompt": ' + b"[" * 100_000])
def test_a_body_that_is_not_a_prompt_has_no_marks(body):
    assert prompts.of_json(body) == []


def test_each_replica_gets_a_card_for_each_shard():
    local, joined = ReplicaOptions(num_replicas=2, max_replicas=4), ReplicaOptions(num_replicas=2, ray_address="auto")
    assert local.cards_for_each(2, 8, on_cpu=False) == joined.cards_for_each(2, 0, on_cpu=False) == 2
    assert local.cards_for_each(2, 0, on_cpu=False) == joined.cards_for_each(2, 8, on_cpu=True) == 0
    with pytest.raises(InvalidInputError, match="need 8 cards, and this machine has 7"):
        local.cards_for_each(2, 7, on_cpu=False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-replicas 2", "jaxserve[ray]"),
        ("--num-replicas 0", "--num-replicas must be"),
        ("--num-replicas 3 --max-replicas 2", "--max-replicas must be"),
        ("--ray-address auto", "--ray-address needs --num-replicas"),
        ("--num-replicas 2 --upscale-delay-s 1", "--upscale-delay-s needs --max-replicas"),
        ("--num-replicas 2 --ray-address ray://head:10001", "--ray-address must be"),
        ("--num-replicas 2 --allowed-lora-path .", "--allowed-lora-path cannot be given with --num-replicas"),
        ("--num-replicas 2 --gpu-device-ids 0", "--gpu-device-ids cannot be given with --num-replicas"),
        ("--num-replicas 2 --nnodes 2", "--nnodes cannot be given with --num-replicas"),
    ],
)
def test_refusals(flags, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("os.environ", {})
    for module in (cli, cli.serve):
        monkeypatch.setattr(module, "log_to_stderr", lambda **_: None)
    error = CliRunner().invoke(cli.app, ["serve", "model", *flags.split()]).exception
    assert isinstance(error, InvalidInputError) and message in str(error)
