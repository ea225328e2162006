"""What the engine promises about the device: a step in flight, no copy of the cache, no late compile."""

import gc
import logging
from collections import Counter

import jax
import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine import announce, core
from jaxserve.parallel import mesh
from jaxserve.request import Request
from jaxserve.runner.programs import compiles_so_far
from jaxserve.runner.step import Launched, Runner
from tests.engine.conftest import SMALL

OPTIONS = SMALL | {"dtype": "auto", "kv_cache_tokens": 2**18}


@pytest.fixture(scope="module")
def engine(tiny_folder):
    engine = core.Engine(EngineOptions(model=tiny_folder, **OPTIONS), None)
    engine.warm_up()
    yield engine
    engine.close()


def drain(engine, prompts, params):
    requests = [
        Request(request_id=str(i), prompt_token_ids=p, params=params[i % len(params)]) for i, p in enumerate(prompts)
    ]
    engine.submit(requests)
    events = []
    while engine.busy:
        events += engine.step()
    return events


def fewest_runs(runner):
    """Of any program, when it rehearses as on a GPU."""
    runs, run = Counter(), jax.stages.Compiled.__call__
    with mesh.using(runner.mesh), pytest.MonkeyPatch.context() as patch:
        programs = runner.compile()
        patch.setattr(jax.stages.Compiled, "__call__", lambda self, *args: runs.update([self]) or run(self, *args))
        patch.setattr(jax, "default_backend", lambda: "gpu")
        runner.rehearse()
    return min(runs[program] for program in programs)


@pytest.mark.slow
def test_nothing_compiles_after_warm_up(engine):
    rng = np.random.default_rng(0)
    kinds = [
        {"temperature": 0},
        {},
        {"top_p": 0.5},
        {"top_k": 3},
        {"logprobs": 5},
        {"presence_penalty": 1},
        {"min_tokens": 2},
        {"tfs": 0.9, "typical_p": 0.9, "top_a": 0.1, "bad_words_ids": [[3, 4]], "output_logits": True},
        {"use_beam_search": True, "best_of": 3, "prompt_logprobs": 1, "prompt_logits": True},
    ]
    params = [SamplingParams(max_tokens=6, ignore_eos=True, **kind) for kind in kinds]
    before = engine.stats().compiles_since_ready
    for count in (1, 2, 3, 20):
        for chosen in (*([one] for one in params), params):
            prompts = [rng.integers(0, 500, rng.integers(1, 70)).tolist() for _ in range(count)]
            assert sum(event.token_id is not None for event in drain(engine, prompts, chosen)) == 6 * count
    assert engine.stats().compiles_since_ready == before == 0
    jax.jit(lambda x: x + 1)(np.zeros(3))
    assert engine.stats().compiles_since_ready == 1


def test_a_gpu_rehearses_every_program_twice(engine):
    """XLA records a CUDA graph in the second run, and takes megabytes for it."""
    assert fewest_runs(engine._runner) == 2


def test_the_cache_is_updated_in_place(engine):
    def addresses():
        return [array.unsafe_buffer_pointer() for array in jax.tree.leaves(engine._runner.forward.cache)]

    before, one_array = addresses(), jax.tree.leaves(engine._runner.forward.cache)[0].nbytes
    drain(engine, [[3] * 50], [SamplingParams()])
    assert addresses() == before
    # cuBLAS's workspace of 32 MiB counts too, so the cache's arrays are larger than that.
    assert max(program.memory_analysis().temp_size_in_bytes for program in engine._runner.compile()) < one_array


def test_the_next_step_is_launched_before_the_last_is_awaited(engine, monkeypatch):
    calls, launch, wait = [], Runner.launch, Launched.wait
    monkeypatch.setattr(Runner, "launch", lambda *args: calls.append("launch") or launch(*args))
    monkeypatch.setattr(Launched, "wait", lambda *args: calls.append("wait") or wait(*args))
    drain(engine, [[3]], [SamplingParams(max_tokens=3, ignore_eos=True)])
    assert calls == ["launch", "launch", "wait", "launch", "wait", "wait"]


def test_only_sampled_rows_reach_the_head(engine, monkeypatch):
    sampler, sizes = engine._runner._sampler, []
    for name in ("head", "head_and_pick"):
        head = getattr(sampler, name)
        monkeypatch.setattr(sampler, name, lambda size, *args, head=head: sizes.append(size) or head(size, *args))
    drain(engine, [list(range(200, 300))], [SamplingParams(max_tokens=1)])  # four chunks
    assert len(sizes) == 1 and sizes[0] <= 8


def test_the_library_compiles_on_first_use_and_frees_on_close(tiny_folder):
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    before = live_bytes()
    with LLM(tiny_folder, **OPTIONS) as llm:
        ready = compiles_so_far()
        llm.generate([3], SamplingParams(max_tokens=2))
        # The model and the head, then the page table and one way to pick, unless another engine has compiled those.
        assert 2 <= compiles_so_far() - ready <= 4
        assert live_bytes() > before + 2**25
    assert live_bytes() <= before


@pytest.mark.parametrize("kv_cache_dtype", ["fp8_e4m3", "fp8_e5m2"])
@pytest.mark.slow
def test_an_fp8_cache_halves_the_bytes_and_keeps_the_answer_close(tiny_folder, kv_cache_dtype):
    def start(**options):
        with LLM(tiny_folder, **SMALL | {"dtype": "bfloat16"} | options) as llm:
            prompts = np.random.default_rng(0).integers(3, 500, (16, 40))
            results = llm.generate(prompts, SamplingParams(max_tokens=1, temperature=0, logprobs=20))
            size = sum(array.nbytes for array in jax.tree.leaves(llm._engine._runner.forward.cache))
        return size, [result.outputs[0] for result in results]

    (wide, exact), (narrow, rounded) = start(), start(kv_cache_dtype=kv_cache_dtype)
    assert narrow * 2 == wide
    assert all(ours.token_ids[0] in theirs.logprobs[0] for ours, theirs in zip(rounded, exact, strict=True))
    assert [one.cumulative_logprob for one in rounded] != [one.cumulative_logprob for one in exact]


def test_a_gpu_that_jax_cannot_use_gets_a_warning_with_the_extra(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(announce, "_NVIDIA_DRIVER", tmp_path / "driver")
    with caplog.at_level(logging.WARNING, "jaxserve"):
        announce.warn_of_unused_gpu()
        assert not caplog.text
        (tmp_path / "driver").touch()
        announce.warn_of_unused_gpu()
    assert "jaxserve[cuda13]" in caplog.text
