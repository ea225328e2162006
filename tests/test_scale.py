"""A step, an arrival, a cancel or a token costs no more in a large job. Work is counted in lines and bytes."""

import tracemalloc
from concurrent.futures import Future

import pytest

from jaxserve import SamplingParams, scheduler
from jaxserve.engine.grammars import Grammars
from jaxserve.engine.messages import QueuedBytes
from jaxserve.engine.transcript import Transcript
from jaxserve.frontends.tgi.output import Output
from jaxserve.request import Event, Request
from jaxserve.scheduler import groups
from jaxserve.text.tokenizer import load_tokenizer
from tests.adapters.test_cache import cache_of
from tests.checkpoints import write_tokenizer
from tests.server.fake_engine import save_adapter
from tests.tracing import tracing

PARAMS = SamplingParams(max_tokens=4)


def work(action):
    lines = 0

    def count(*event):
        nonlocal lines
        lines += 1
        return count

    tracemalloc.start()
    try:
        with tracing(count):
            action()
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return lines, peak


def assert_flat(prepare, size):
    """`prepare` gives the action for a job of a size. There is room for a binary search, but not for a scan or copy."""
    prepare(size // 20)()
    (few_lines, few_bytes), (lines, peak) = work(prepare(size // 20)), work(prepare(size))
    assert lines < 2 * few_lines and peak < few_bytes + 8000


def requests(count, **fields):
    return [
        Request(request_id=str(n), prompt_token_ids=[1, 2], params=PARAMS, priority=n % 5, **fields)
        for n in range(count)
    ]


@pytest.fixture(scope="module")
def queued():
    empty = scheduler.initial_state(scheduler.Limits(num_pages=64, max_model_len=64, max_num_seqs=4))
    return {count: scheduler.submit(empty, requests(count)) for count in (500, 10_000)}


@pytest.mark.parametrize(
    "transition",
    [
        lambda state: scheduler.submit(state, [Request(request_id="new", prompt_token_ids=[1], priority=2)]),
        lambda state: scheduler.abort(state, ["402", "unknown"]),
        lambda state: groups.abort_choice(state, "402", 0),
        scheduler.schedule,
    ],
    ids=["submit", "abort", "abort_choice", "schedule"],
)
def test_a_transition_does_not_walk_or_copy_the_queue(queued, transition):
    assert_flat(lambda count: lambda: transition(queued[count]), 10_000)


def test_requests_that_wait_for_adapters_are_not_walked(tmp_path):
    folders = [save_adapter(tmp_path / str(number), number) for number in range(3)]

    def prepare(count):
        cache = cache_of(folders)  # of two, which the first requests take
        for name in "012":
            cache.admit(Request(request_id=f"{name}:{n}", prompt_token_ids=[1], adapter=name) for n in range(count))

        def turn():
            assert cache.release(idle=False) == ([], [])
            cache.forget(["0:1", "2:1"])
            assert cache.in_use(running=["0:0"]) == {"running_adapters": ("0",), "waiting_adapters": ("0", "1", "2")}

        return turn

    assert_flat(prepare, 4000)


def test_requests_that_wait_for_grammars_are_not_walked():
    def prepare(count):
        grammars, compiling = Grammars(None, None), {"slow": Future(), "quick": Future()}
        grammars._compiled = compiling.get
        grammars.hold(
            [*requests(count, grammar="slow"), Request(request_id="q", prompt_token_ids=[1], grammar="quick")]
        )
        compiling["quick"].set_result(([None], 1))

        def release():
            assert [request.request_id for request in grammars.release(idle=True)[0]] == ["q"]

        return release

    assert_flat(prepare, 4000)


def test_a_step_late_in_a_long_prompt_runs_no_more_lines():
    def prepare(length):
        limits = scheduler.Limits(num_pages=8200, max_model_len=2**17, max_num_seqs=1)
        state = scheduler.submit(
            scheduler.initial_state(limits), [Request(request_id="a", prompt_token_ids=range(length))]
        )

        def step():
            nonlocal state
            state, plan = scheduler.schedule(state)
            state, _ = scheduler.commit(state, plan, [])

        for _ in range(length // limits.max_num_batched_tokens - 1):
            step()
        return step

    assert_flat(prepare, 128_000)


def test_a_token_late_in_a_long_output_costs_no_more(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer, stops = load_tokenizer(tmp_path), [" the of X", "e!"]
    tokens, params = tokenizer.encode(" the of and", add_special_tokens=False), SamplingParams(stop=stops, logprobs=0)

    def prepare(length):
        request = Request(request_id="a", prompt_token_ids=[5] * length, params=params)
        whole, streamed = Transcript(request, tokenizer), Transcript(request, tokenizer)
        tgi = Output(tokenizer, [5], max_new_tokens=10**6, end_ids=(), stops=stops)

        def add():
            for token in tokens:
                for transcript in (whole, streamed):
                    transcript.add(Event("a", token, logprobs=[(token, -1.0, 1)]))
                assert not (streamed.take().finished or tgi.add(token, -1.0).special)

        for _ in range(length // len(tokens)):
            add()
        return add

    assert_flat(prepare, 20_000)


def test_queued_arrays_are_counted_as_they_come_and_go(monkeypatch):
    monkeypatch.setattr("jaxserve.engine.messages.MAX_QUEUED_BYTES", 10)
    sizes = QueuedBytes()
    assert [sizes.reserve(*pair) for pair in (("a", 20), ("b", 1), ("c", 0))] == [True, False, True]
    for key in "aab":
        sizes.release(key)
    assert not sizes and [sizes.reserve(*pair) for pair in (("a", 6), ("b", 4), ("c", 1))] == [True, True, False]
