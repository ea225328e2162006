"""What `jaxserve replay` says."""

import itertools
import json
import re
import typing

import numpy as np
import pytest
from typer.testing import CliRunner

from jaxserve import InvalidInputError
from jaxserve.cli import app
from jaxserve.replay import command, container, story
from jaxserve.scheduler import policy, reset, transfers
from jaxserve.scheduler.reasons import Reason
from tests.replay.traffic import Loop, ask
from tests.scheduler.simulation import medium


@pytest.fixture
def say(tmp_path, capsys):
    def say(loop, request=None, timeline=None):
        (path := tmp_path / "file").write_bytes(container.pack(loop.recording()))
        assert command.replay(path, request=request, timeline=timeline)
        return capsys.readouterr().out

    return say


def other(name, length, max_tokens=4, **fields):
    return ask(name, length, max_tokens, first=1000 * ord(name[0]), **fields)


def image(content):
    return {"media": (medium(content, 8, 0),)}


WAITS = {
    "rows": ({"max_num_seqs": 1}, [other("a", 4), other("x", 4)], "most rows were held by 'a' 1"),
    "pages": ({"num_pages": 16}, [other("a", 30), other("x", 40)], "8 of 16 were free; most pages were held by 'a' 8"),
    "reserved_pages": (
        {"num_pages": 16, "batch_scheduler_policy": "guaranteed_no_evict"},
        [other("a", 4, 40), other("x", 4, 40)],
        "15 of 16 were free; most pages were held by 'a' 1",
    ),
    "token_budget": ({"max_num_batched_tokens": 8}, [other("a", 20), other("x", 4)], "waited in 2 steps"),
    "adapter_slot": (
        {"max_loras": 1},
        [other("a", 4, adapter="one"), other("x", 4, adapter="two")],
        "most slots were held by 'a' 1",
    ),
    "encoder_budget": (
        {"num_encoder_pages": 9, "max_num_encoder_tokens": 8},
        [other("a", 9, **image(1)), other("x", 9, **image(2))],
        "waited in 1 step ",
    ),
    "encoder_pages": (
        {"num_encoder_pages": 3},
        [other("a", 9, **image(1)), other("x", 9, **image(2))],
        "most pages were held by 'a' 2",
    ),
    "shared_prefix": (
        {"num_pages": 200, "max_model_len": 400, "max_num_batched_tokens": 600},
        [ask("a", 300), ask("x", 300)],
        "computed by 'a'\n.*running .* with 296 tokens from the prefix cache",
    ),
    "behind": (
        {"num_pages": 16},
        [other("a", 30), other("b", 40), other("x", 1)],
        "could not overtake 'b', for which too few pages were free",
    ),
    "lookahead": (
        {"max_loras": 1},
        [other("a", 4, adapter="one"), *(other(f"b{n}", 1, 1, adapter="two") for n in range(16)), other("x", 1)],
        "waited",
    ),
}


@pytest.mark.parametrize("reason", WAITS)
def test_a_wait_is_given_its_one_true_reason(say, reason):
    limits, requests, detail = WAITS[reason]
    text = say(Loop(**limits).run(*requests), "x")
    first = next(line for line in text.splitlines() if "waited in" in line)
    assert f"): {story.REASONS[reason]}" in first and re.search(detail, text) and "finished: length" in text


def test_a_wait_behind_several_requests_is_not_put_down_to_the_first(say):
    loop = Loop(num_pages=16).run(*(other(name, 40) for name in "abcd"), other("x", 40))
    assert "could not overtake 'b', for which too few pages were free, and then 2 more" in say(loop, "x")


def test_every_reason_has_words():
    assert set(typing.get_args(Reason.__value__)) <= story.REASONS.keys()


def test_waits_outside_the_scheduler_and_for_a_transfer(say):
    loop, request = Loop(steps=4), other("x", 9, label="call")
    loop.ledger.held("adapter_load", [request], [])
    loop.step(9)
    loop.ledger.held("grammar", [request], [])
    keys = loop.apply(transfers.expect, "x", transfers.keys_of(request, loop.limits))
    loop.submit(request)
    loop.step(2)
    loop.apply(transfers.arrive, keys)
    loop.step()
    lines = say(loop, "call").partition("Request 'call'")[2].splitlines()
    assert "earlier  held" in lines[1] and story.REASONS["adapter_load"] in lines[1]
    assert story.REASONS["grammar"] in lines[2] and "2 steps" in lines[4] and story.REASONS["transfer"] in lines[4]
    assert "8 tokens from the prefix cache" in lines[5] and "the recording ends" in lines[6]


def test_a_preemption_names_the_priority_and_who_held_the_pages(say):
    loop = Loop(num_pages=16)
    loop.submit(other("x", 24, 30, priority=1))
    loop.step()
    text = say(loop.run(other("a", 28, 30)), "x")
    assert "more pages than were free, and its priority was the lowest" in text
    assert "0 of 16 were free; most pages were held by 'x' 8, 'a' 8" in text and story.REASONS["pages_short"] in text


def test_those_that_overtook_by_priority_are_named(say):
    text = say(Loop(max_num_seqs=1).run(other("x", 4, priority=1), other("a", 4), other("b", 4)), "x")
    assert "2 with a higher priority were admitted meanwhile, such as 'a'" in text


def test_the_other_ways_back_to_the_queue_and_a_running_request_that_is_starved(say):
    loop = Loop(max_num_batched_tokens=4).run(ask("a", 9))
    loop.submit(ask("x", 9, 9))
    loop.step()
    loop.sample = lambda plan: (np.full(plan.num_samples, -1), None)
    loop.step()
    del loop.sample
    loop.step()
    loop.submit(other("b", 12, priority=-1))
    loop.step(3)
    loop.apply(reset.drop_cache)
    text = say(loop.run(), "x")
    assert text.index("logits were NaN") < text.index("got no token in 3 steps") < text.index("cache was dropped")


def test_ids_stay_text(say, tmp_path):
    label = '\x1b[2J\r\n\u202e[bold]"</script>\x9b'
    loop = Loop(max_num_seqs=1).run(other("a", 4, label=label), other("x", 4))
    for text in (say(loop, label, tmp_path / "trace"), say(loop, "x"), say(loop)):
        assert repr(label) in text and text.replace("\n", "").isprintable()
    assert label in [event["args"].get("name") for event in json.loads((tmp_path / "trace").read_text())["traceEvents"]]
    with pytest.raises(InvalidInputError, match=r"no request with the id '\\x1b'"):
        say(loop, "\x1b")


def test_the_timeline_has_each_phase_and_step_and_no_slices_overlap(say, tmp_path):
    loop = Loop(num_pages=16).run(other("a", 24, 20), other("x", 28, 20))
    say(loop, timeline=tmp_path / "trace")
    count = loop.state.num_preemptions
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    threads = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    slices = {name: [e for e in events if e["ph"] == "X" and e["tid"] == tid] for name, tid in threads.items()}
    assert [each["name"] for each in slices["x"]] == ["queued", "running", *["preempted", "running"] * count]
    assert count and [each["name"] for each in slices["Why the queue waits"]][-2:] == ["pages_short", "pages"]
    assert [each["args"]["tokens"] for each in slices["Steps"][:3]] == [32, 21, 2]
    for track in slices.values():
        assert all(0 <= a["dur"] <= b["ts"] - a["ts"] for a, b in itertools.pairwise(track))
    for path, words in [(tmp_path / "file", "overwrite the recording"), (tmp_path, "cannot be written")]:
        with pytest.raises(InvalidInputError, match=words):
            say(loop, timeline=path)


def test_a_scheduler_that_decides_otherwise_still_explains_and_names_the_first_divergence(tmp_path, monkeypatch):
    path = Loop(tmp_path, num_pages=16).run(other("a", 4), other("x", 60)).ledger.dump("signal")
    same = CliRunner().invoke(app, ["replay", str(path), "--request=a"])
    monkeypatch.setattr(policy, "HEADROOM", 1)
    later = CliRunner().invoke(app, ["replay", str(path), "--request=a"])
    assert (same.exit_code, later.exit_code) == (0, 3)
    explained, _, verdict = later.stdout.partition("The first divergence is transition 2 (schedule")
    assert same.stdout.startswith(explained) and "plan.counts: recorded [4, 28], replayed [4]" in verdict
