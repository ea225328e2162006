import math
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxserve import LLM, EngineStoppedError, SamplingParams
from tests.engine.conftest import SMALL
from tests.references import load_reference
from tests.tracing import tracing

CASE = load_reference("tiny")["cases"][0]
IDS, GREEDY = CASE["prompt_token_ids"], SamplingParams(temperature=0, max_tokens=4)


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def test_every_form_of_prompt(tiny_llm):
    forms = [CASE["prompt"], IDS, tuple(IDS), np.array(IDS), {"prompt": CASE["prompt"]}, {"prompt_token_ids": IDS}]
    forms.append(list(np.array(IDS)))
    expected = [CASE["token_ids"][:4]]
    assert tokens(tiny_llm.generate(forms, GREEDY)) == expected * len(forms)
    assert [tokens(tiny_llm.generate(form, GREEDY)) for form in forms] == [expected] * len(forms)
    assert tokens(tiny_llm.generate(np.array([IDS, IDS]), GREEDY)) == expected * 2
    assert tiny_llm.generate([]) == []


def test_results_keep_the_order_of_their_prompts(tiny_llm):
    prompts = [[5 + index] * (1 + index % 7) for index in range(40)]
    results = tiny_llm.generate(prompts, GREEDY, priority=[-index for index in range(40)])
    assert [result.prompt_token_ids for result in results] == prompts
    assert tokens(results) == tokens(tiny_llm.generate(prompts, GREEDY))


def test_a_prompt_of_a_large_job_costs_no_more(tiny_llm):
    def cost(count):
        """Lines of `LLM` that ran for each prompt, and the most requests that the engine had queued."""
        lines, queued = 0, 0

        def trace(frame, *_):
            nonlocal lines, queued
            if frame.f_globals.get("__name__") == LLM.generate.__module__:
                lines, queued = lines + 1, max(queued, tiny_llm._engine.num_waiting)
                return trace

        with tracing(trace):
            assert len(tiny_llm.generate([[5, 6]] * count, SamplingParams(temperature=0, max_tokens=1))) == count
        return lines / count, queued

    (few, _), (many, queued) = cost(64), cost(640)
    assert many <= few and 0 < queued < 2 * SMALL["max_num_seqs"]


def test_several_conversations(tiny_llm):
    chats = [[{"role": "user", "content": text}] for text in ("one", "two")]
    assert tokens(tiny_llm.chat(chats, GREEDY)) == [tokens(tiny_llm.chat(chat, GREEDY))[0] for chat in chats]


def test_a_salt_keeps_prefixes_apart(tiny_llm):
    def cached(salt):
        prompt = {"prompt_token_ids": list(range(100, 140)), "cache_salt": salt}
        return tiny_llm.generate(prompt, GREEDY)[0].num_cached_tokens

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 32]


@pytest.mark.parametrize(
    ("prompt", "field"),
    [
        ("", "prompt"),
        ("\ud800", "Unicode|surrogate"),
        ([], "prompt_token_ids"),
        ([1, -1], "prompt_token_ids"),
        ([1, 512], "prompt_token_ids"),
        ([1, 2**32 + 1], "prompt_token_ids"),
        ([1.0], "prompt_token_ids"),
        ([True], "prompt_token_ids"),
        (None, "prompt_token_ids"),
        (b"bytes", "prompt_token_ids"),
        ({"prompt": "a", "multi_modal_data": {"video": b""}}, "multi_modal_data"),
        ("word " * 600, "max_model_len is 512"),
        ("word " * 1_000_000, "the first 4608 characters of prompt"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_named_and_nothing_runs(tiny_llm, prompt, field):
    with pytest.raises(ValueError, match=f"index 1: .*({field})"):
        tiny_llm.generate([IDS, prompt], GREEDY)
    assert tiny_llm._engine.stats().waiting_requests == 0


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((name, math.nan) for name in ("temperature", "top_p", "min_p", "top_k", "max_tokens")),
        *((f"{name}_penalty", math.nan) for name in ("repetition", "frequency", "presence")),
        ("temperature", -1),
        ("temperature", math.inf),
        ("top_p", 0),
        ("seed", 2**64),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("logprobs", 21),
        ("logit_bias", {512: 1}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {1: math.nan}),
        ("stop_token_ids", [512]),
        ("stop", [""]),
        ("ignore_eos", "no"),
    ],
)
def test_a_bad_parameter_is_named(tiny_llm, field, value):
    with pytest.raises(ValueError, match=field):
        tiny_llm.generate(IDS, SamplingParams(**{field: value}))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("dtype", "int8"),
        ("kv_cache_dtype", "int8"),
        ("attention_backend", "flash"),
        ("block_size", 0),
        ("gpu_memory_utilization", 1.5),
        ("batch_scheduler_policy", "fifo"),
        ("load_format", "pt"),
        ("trust_remote_code", True),
    ],
)
def test_a_bad_option_is_named(tiny_folder, option, value):
    with pytest.raises(ValueError, match=option):
        LLM(tiny_folder, **{option: value})


def test_kernels_that_cannot_run_are_refused_at_the_start(tiny_folder):
    with pytest.raises(ValueError, match="'hopper' needs"):  # a GPU, or else 16 bits
        LLM(tiny_folder, attention_backend="hopper", **SMALL)


def test_a_mistyped_option_is_named(tiny_folder):
    with pytest.raises(TypeError, match=r"no option 'max_model_length'\. Did you mean 'max_model_len'"):
        LLM(tiny_folder, max_model_length=8)


def test_the_context_limit(tiny_llm):
    params = SamplingParams(max_tokens=5, ignore_eos=True)
    results = tiny_llm.generate([[9] * length for length in (506, 507, 508, 511)], params)
    assert [len(output) for output in tokens(results)] == [5, 5, 4, 1]
    assert {result.outputs[0].finish_reason for result in results} == {"length"}
    for length in (512, 513):
        with pytest.raises(ValueError, match=f"has {length} tokens, but at most 511 fit"):
            tiny_llm.generate([9] * length, params)


def test_ctrl_c_frees_the_requests_and_keeps_the_engine(tiny_llm, monkeypatch):
    runner = tiny_llm._engine._runner

    def interrupted(plan, launch=runner.launch):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return launch(plan)

    monkeypatch.setattr(runner, "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiny_llm.generate([IDS] * 30, SamplingParams(max_tokens=400, ignore_eos=True))
    stats = tiny_llm._engine.stats()
    assert (stats.free_pages, stats.waiting_requests) == (stats.total_pages, 0)
    assert tokens(tiny_llm.generate(IDS, GREEDY)) == [CASE["token_ids"][:4]]


def test_threads_take_turns(tiny_llm):
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: tokens(tiny_llm.generate(IDS, GREEDY)), range(8)))
    assert outputs == [[CASE["token_ids"][:4]]] * 8


def test_a_closed_llm_says_so(tiny_folder):
    with LLM(tiny_folder, **SMALL) as llm:
        pass
    with pytest.raises(EngineStoppedError):
        llm.generate(IDS)


def test_importing_the_package_or_the_scheduler_starts_no_jax():
    code = "import sys, jaxserve, jaxserve.scheduler; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
