"""The host's cache and the names, with real files and no model. Each adapter is staged as its number."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve import InvalidInputError, OverloadedError
from jaxserve.config import EngineOptions
from jaxserve.engine import adapters
from jaxserve.errors import UnknownAdapterError
from jaxserve.request import Request
from tests.server import fake_engine
from tests.server.fake_engine import adapter_tensors, save_adapter


def cache_of(folders, capacity=2):
    modules = {folder.name: folder for folder in folders}
    options = EngineOptions(model="-", enable_lora=True, lora_modules=modules, max_loras=1, max_cpu_loras=capacity)
    return fake_engine.Engine(options, None).adapters


@pytest.fixture
def folders(tmp_path):
    return [save_adapter(tmp_path / str(number), number) for number in range(4)]


def ask(cache, request_id, name):
    """The number of its content, or None if it is held."""
    ready = cache.admit([Request(request_id=request_id, prompt_token_ids=[1], adapter=name)])
    return cache.staged(ready[0].adapter) if ready else None


def settle(cache):
    """What became of the held requests that could go on."""
    outcomes = {}
    while True:
        ready, failed = cache.release(idle=bool(cache._reading))
        outcomes |= {request.request_id: cache.staged(request.adapter) for request in ready}
        outcomes |= {event.request_id: event.error for event in failed}
        if not (cache._reading or ready or failed):
            return outcomes


def put(cache, name, number):
    cache.install(name, cache.prepare_tensors(*adapter_tensors(number)))


def test_the_least_recently_used_is_evicted_and_read_again(folders):
    cache = cache_of(folders)
    assert [ask(cache, "a", "1"), ask(cache, "b", "0")] == [1, 0]
    cache.forget("ab")
    assert (ask(cache, "c", "2"), settle(cache)) == (None, {"c": 2})
    assert [ask(cache, "d", "0"), ask(cache, "e", "1")] == [0, None]
    assert cache.in_use(running=["c"]) == {"running_adapters": ("2",), "waiting_adapters": ("0", "1")}


def test_a_changed_or_lost_file_is_not_served_under_the_old_digest(folders, tmp_path):
    cache = cache_of([*folders, save_adapter(tmp_path / "twin", 2)])
    save_adapter(folders[2], 9)
    (folders[3] / "adapter_model.safetensors").unlink()
    assert [ask(cache, "a", "2"), ask(cache, "b", "3"), ask(cache, "c", "twin")] == [None] * 3
    outcomes = settle(cache)
    assert "has changed since it was loaded" in outcomes["a"] and "has no adapter_model.safetensors" in outcomes["b"]
    assert outcomes["c"] == 2
    cache.install("2", cache.prepare(str(folders[2])))
    assert ask(cache, "d", "2") == 9


def test_a_relative_path_outlasts_the_working_directory(folders, monkeypatch):
    monkeypatch.chdir(folders[0].parent)
    cache = cache_of([folder.relative_to(folder.parent) for folder in folders])
    monkeypatch.chdir(folders[0])
    assert (ask(cache, "a", "3"), settle(cache)) == (None, {"a": 3})


def test_busy_adapters_cannot_keep_another_out(folders):
    cache = cache_of(folders)
    assert [ask(cache, "a", "0"), ask(cache, "b", "1"), ask(cache, "c", "2"), settle(cache)] == [0, 1, None, {}]
    assert [ask(cache, "d", "0"), ask(cache, "e", "1"), settle(cache)] == [None, 1, {}]
    cache.forget("a")
    assert settle(cache) == {"c": 2}
    cache.forget("c")
    assert settle(cache) == {"d": 0}


def test_tensors_wait_for_their_request_and_are_gone_once_evicted():
    cache = cache_of([])
    put(cache, "lora_task_id 1", 1)
    put(cache, "lora_task_id 2", 2)
    with pytest.raises(OverloadedError, match="max_cpu_loras is 2"):
        put(cache, "lora_task_id 3", 3)
    assert ask(cache, "a", "lora_task_id 1") == 1
    with pytest.raises(OverloadedError):
        put(cache, "lora_task_id 3", 3)
    cache.forget("a")
    put(cache, "lora_task_id 3", 3)
    assert cache.paths() == {"lora_task_id 2": None, "lora_task_id 3": None}
    with pytest.raises(UnknownAdapterError, match="send its lora_weights and lora_config again"):
        cache.check("lora_task_id 1")


def test_names_are_bounded(folders, monkeypatch):
    monkeypatch.setattr(adapters, "MOST_ADAPTERS", 4)
    cache = cache_of(folders)
    cache.install("3", prepared := cache.prepare(str(folders[0])))
    with pytest.raises(InvalidInputError, match="at most 4 adapters"):
        cache.install("4", prepared)


def test_any_history_keeps_each_request_its_content_and_the_cache_its_bound(folders, monkeypatch):
    monkeypatch.setattr(adapters, "_FRESH_SECONDS", -1)
    verbs = st.sampled_from(["ask", "ask", "ask", "end", "load", "put", "unload", "release"])

    @settings(max_examples=40)
    @given(st.lists(st.tuples(verbs, st.sampled_from("0123"), st.integers(0, 3)), min_size=15, max_size=40))
    def run(history):
        cache, meant, wanted = cache_of(folders), {str(number): number for number in range(4)}, {}
        for index, (verb, name, number) in enumerate(history):
            with contextlib.suppress(UnknownAdapterError, OverloadedError):
                if verb == "ask":
                    cache.check(name)
                    wanted[str(index)] = meant[name]
                    ask(cache, str(index), name)
                elif verb == "end" and wanted:
                    del wanted[ended := list(wanted)[number % len(wanted)]]
                    cache.forget([ended])
                elif verb in ("load", "put"):
                    cache.install(name, cache.prepare(str(folders[number]))) if verb == "load" else put(
                        cache, name, number
                    )
                    meant[name] = number
                elif verb == "unload":
                    cache.unload(name)
                elif verb == "release":
                    assert settle(cache).items() <= wanted.items()
            assert len(cache._staged) + len(cache._reading) <= 2
            assert all(cache.staged(digest) == wanted[one] for one, (_, digest) in cache.users.items())
            assert cache.users.keys() | cache.held.keys() == wanted.keys()
            assert set(cache.in_use(running=[])["waiting_adapters"]) == {history[int(one)][1] for one in wanted}
            assert all(one.digest in cache._staged for one in cache._names.values() if one.origin is None)
        while cache.held:
            cache.forget(list(cache.users))
            assert (outcomes := settle(cache)) and outcomes.items() <= wanted.items()
        cache.forget(list(cache.users))
        for name in cache.paths():
            cache.unload(name)
        assert not cache._staged

    run()
