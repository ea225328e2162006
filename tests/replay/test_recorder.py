"""What the recorder keeps in memory, and how it writes it."""

import errno
import gc
import os
import stat
import threading
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jaxserve import InvalidInputError, SamplingParams, scheduler
from jaxserve.config import EngineOptions
from jaxserve.replay import container, folder, player, recorder, schema
from jaxserve.replay.history import History
from jaxserve.request import Media
from jaxserve.scheduler import reset, transfers
from tests.replay.traffic import Loop, ask


def test_the_history_is_bounded_in_steps():
    loop = Loop(steps=16)
    loop.submit(ask("a", 2, 60))
    loop.step(16)
    for _ in range(5):
        loop.step()
        assert 14 < sum(isinstance(step.input, schema.Schedule) for step in loop.recording().steps) <= 16


def kept_bytes(loop, make, count):
    tracemalloc.start()
    try:
        for number in range(count):
            loop.run(make(str(number)))
        loop.events.clear()
        gc.collect(1)
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_no_array_grammar_or_setting_is_kept_alive():
    def heavy(name):
        medium, params = Media.of(np.zeros(1 << 20, np.uint8), length=2, start=0), {"allowed_token_ids": range(9000)}
        return replace(
            ask(name, 9, media=(medium,), grammar=name * (1 << 20)), params=SamplingParams(max_tokens=4, **params)
        )

    loop = Loop(steps=16, num_encoder_pages=4, max_num_batched_tokens=1)
    loop.submit(heavy("a"), heavy("b"))  # so that snapshots have some waiting, and some with the encoder's pages
    assert kept_bytes(loop, heavy, 3) < 200_000


def test_the_history_is_bounded_in_bytes():
    sizes = {"num_pages": 16, "block_size": 1024, "max_model_len": 16384, "max_num_batched_tokens": 16384}
    loop, most = Loop(**sizes), 1 << 20
    loop.ledger.recorder.history = History(loop.state, 4096, most)
    kept = kept_bytes(loop, lambda name: replace(ask(name, 1, 1), prompt_token_ids=np.full(4000, int(name))), 60)
    assert most / 2 < kept < most * 1.1 and player.play(loop.recording()) is None


@pytest.mark.parametrize("params", [{"stop_token_ids": range(1000, 2000)}, {"n": 256}])
def test_what_snapshots_keep_of_stop_tokens_and_choices_is_counted(params):
    loop = Loop(steps=8, max_num_seqs=256, num_pages=1024, enable_prefix_caching=False)
    loop.submit(ask("all", 2, 9, n=256))  # so the others wait
    loop.step(3)
    history = loop.ledger.recorder.history = History(loop.state, 2)
    counted = history.nbytes
    tracemalloc.start()
    try:
        loop.submit(*(replace(ask(str(n), 2), params=SamplingParams(max_tokens=1, **params)) for n in range(40)))
        loop.step(2)
        loop.apply(scheduler.abort, list(map(str, range(40))))
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 1 << 20 < kept < 1.2 * (history.nbytes - counted)


def test_files_are_private_and_few_and_others_are_left(tmp_path):
    loop, place = Loop(tmp_path / "new").run(ask("a", 2, 1)), tmp_path / "new"
    paths = [loop.ledger.dump("signal")]
    (place / "0-kept.replay").write_bytes(paths[0].read_bytes())
    paths += [loop.ledger.dump("signal") for _ in range(folder.MOST_FILES + 1)]
    assert sorted(place.iterdir()) == [place / "0-kept.replay", *paths[2:]]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (place, paths[-1])] == [0o700, 0o600]
    assert loop.ledger.dump("crash") and not loop.ledger.dump("crash") and not loop.ledger.dump("stall")


def test_a_full_disk_is_logged_and_loses_no_file(tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    loop = Loop(tmp_path).run(ask("a", 2))
    monkeypatch.setattr(folder, "MOST_FILES", 2)
    earlier = [loop.ledger.dump("signal") for _ in range(2)]
    monkeypatch.setattr(os, "fsync", full)
    assert loop.ledger.dump("signal") is None and "No space left on device" in caplog.text
    assert sorted(tmp_path.iterdir()) == earlier


def test_another_thread_can_dump_while_a_transition_hangs(tmp_path):
    loop, inside, free = Loop(tmp_path).run(ask("a", 9)), threading.Event(), threading.Event()
    thread = threading.Thread(target=loop.apply, args=(lambda state: (inside.set(), free.wait(), state)[-1],))
    thread.start()
    inside.wait()
    try:
        recording = container.read(loop.ledger.dump("stall"))
    finally:
        free.set()
        thread.join()
    assert recording.steps[-1].outcome.gone == (0,) and player.play(recording) is None


@pytest.fixture
def written(tmp_path):
    def written():
        for thread in threading.enumerate():
            if thread.name == "jaxserve-replay":
                thread.join()
        return list(tmp_path.iterdir())

    return written


@pytest.mark.parametrize("rest", ["idle", "asleep"])
def test_a_long_rest_before_a_short_wait_is_no_stall(tmp_path, monkeypatch, written, rest):
    clock, request = SimpleNamespace(monotonic=lambda: now), ask("b", 40, first=100)
    monkeypatch.setattr(recorder, "time", clock)
    now = 0.0
    loop = Loop(tmp_path).run(ask("a", 4))  # its last step launches nothing
    keys = transfers.keys_of(request, loop.limits)
    if rest == "asleep":
        loop.apply(transfers.expect, "b", keys)
        loop.submit(request)
        loop.step(2)
        loop.apply(reset.drop_cache)
    now = 3600.0
    loop.apply(transfers.expect, "b", keys)
    loop.submit(*[request] * (rest == "idle"))
    loop.step(70)
    assert not written()
    now += recorder.STALL_SECONDS + 1
    loop.step()
    assert written()


def test_a_scheduler_that_makes_no_progress_is_written_once_with_what_led_to_it(tmp_path, monkeypatch, written):
    loop = Loop(tmp_path, steps=128, num_pages=16).run(first := ask("a", 40, 1))
    loop.apply(transfers.pin, "kept:a", transfers.keys_of(first, loop.limits))
    loop.submit(ask("b", 40, first=100))
    loop.step(200)
    assert not written()
    monkeypatch.setattr(recorder, "STALL_SECONDS", 0)
    loop.step(70)
    [path] = written()
    recording = container.read(path)
    assert recording.cause == "stall" and any(isinstance(step.input, schema.Pin) for step in recording.steps)
    loop.apply(transfers.release, ["kept:a"])
    loop.run().step(70)  # idle
    assert written() == [path]


def test_options_that_would_do_nothing_are_refused(tmp_path):
    (tmp_path / "file").touch()
    for options, words in [
        ({"replay_tokens": True}, "need replay_dir"),
        ({"replay_steps": 9}, "need replay_dir"),
        ({"replay_steps": 0, "replay_dir": tmp_path}, "replay_steps of 0"),
        ({"replay_steps": -1}, "replay_steps must be"),
        ({"replay_dir": tmp_path / "file"}, "cannot be written to"),
    ]:
        with pytest.raises(InvalidInputError, match=words):
            folder.prepare(EngineOptions(model="none", **options))


def test_a_server_records_by_default_and_starts_where_it_cannot(tmp_path, monkeypatch, caplog):
    options = EngineOptions(model="none")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert folder.for_server(options).replay_dir == str(tmp_path / "jaxserve/replay")
    assert folder.for_server(replace(options, replay_steps=0)).replay_dir is None
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    assert folder.for_server(options) == options and "history is not kept" in caplog.text
