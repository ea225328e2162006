"""Whatever a request asks for, its tokens are those of one server."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from jaxserve import SamplingParams
from jaxserve.errors import InvalidInputError
from jaxserve.split import tickets
from tests.engine import heads
from tests.models.dense import Dense
from tests.references import adapters, load_reference, vision
from tests.seq2seq import checkpoints as seq2seq
from tests.split.nodes import GREEDY, Node, ids, pair, prompt
from tests.vision_checkpoints import write_tiny_vision


def test_tokens_are_those_of_transformers_and_only_lacking_pages_move(nodes):
    context, generation = nodes
    case = max(load_reference("tiny")["cases"], key=lambda case: len(case["prompt_token_ids"]))
    tokens, params = case["prompt_token_ids"], replace(GREEDY, max_tokens=len(case["token_ids"]))
    pages = (len(tokens) - 1) // 4
    with context.counting(sent_pages=pages), generation.counting(requests=1, received_pages=pages):
        (result,) = generation.generate([tokens], params)
    assert pages and (result.outputs[0].token_ids, result.num_cached_tokens) == (case["token_ids"], 4 * pages)

    longer = tokens[: 4 * pages] + prompt(0, 45)
    with generation.counting(requests=1, received_pages=11):
        results = generation.generate([tokens, longer, [7, 8, 9]])
    assert ids(results) == ids(context.alone([tokens, longer, [7, 8, 9]]))
    with generation.counting(received_pages=pages):  # another tenant shares nothing
        generation.generate([{"prompt_token_ids": tokens, "cache_salt": "other"}])


def test_more_prompts_than_the_caches_hold_move_or_are_counted(nodes):
    context, generation = nodes
    prompts = [prompt(10 + seed, 60 + 5 * seed) for seed in range(12)]
    before, params = generation.counts.recomputed.read(), replace(GREEDY, max_tokens=40)
    results = generation.generate(prompts, params)
    assert ids(results) == ids(context.alone(prompts, params))
    short = sum(result.num_cached_tokens < len(one) - 4 for result, one in zip(results, prompts, strict=True))
    assert short <= generation.counts.recomputed.read() - before
    assert sum(result.num_cached_tokens for result in results) > sum(map(len, prompts)) / 2
    generation.wait_until_idle()


def test_an_abort_at_any_moment_frees_the_pages_of_both(nodes):
    context, generation = nodes

    async def abandon():
        for seed in range(16):
            with await generation.client.open(prompt(30 + seed), GREEDY):
                await asyncio.sleep(0.004 * seed)

    asyncio.run(abandon())
    generation.wait_until_idle()
    context.wait_until_idle()
    with generation.counting(requests=1):
        assert ids(generation.generate([prompt(45)[::-1]])) == ids(context.alone([prompt(45)[::-1]]))


def test_a_ticket_brings_its_own_prompt_once_and_expires(nodes, monkeypatch):
    context, generation = nodes

    def keep(tokens):
        handover = tickets.issue(context.engine.info.kv_instance)
        context.generate([tokens], replace(GREEDY, max_tokens=1), handover=handover)
        return handover._replace(keep=False)

    claim, expected = keep(prompt(50)), ids(context.alone([prompt(50), prompt(51)]))
    assert context.engine.state.num_free_pages == 128 - 25
    with generation.counting(recomputed=1, received_pages=0):
        assert ids(generation.generate([prompt(51)], handover=claim)) == expected[1:]
    with context.counting(), generation.counting(requests=1, received_pages=25):
        assert ids(generation.generate([prompt(50)], handover=claim)) == expected[:1]
    with generation.counting(recomputed=1):
        assert ids(generation.generate([prompt(50)], handover=claim)) == expected[:1]
    with context.counting(expired=0), generation.counting(requests=1, received_pages=0):  # it has them already
        generation.generate([prompt(50)], handover=keep(prompt(50)))

    monkeypatch.setattr(context.split._context, "_timeout", 0.05)
    with context.counting(expired=1):
        claim = keep(prompt(52))
    with generation.counting(recomputed=1):
        assert ids(generation.generate([prompt(52)], handover=claim)) == ids(context.alone([prompt(52)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"n": 3, "seed": 1},
        {"use_beam_search": True, "best_of": 3, "n": 2},
        {"seed": 2, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"regex": "[a-z ]+", "temperature": 0},
        {"prompt_logprobs": 1, "temperature": 0},
    ],
)
def test_samplers_that_read_the_prompt_or_fork_it(nodes, fields):
    (context, generation), params = nodes, SamplingParams(max_tokens=8, **fields)
    prompts = [prompt(list(repr(fields).encode()))]
    with generation.counting(received_pages=0 if "prompt_logprobs" in fields else 25):
        results = generation.generate(prompts, params)
    assert ids(results) == ids(context.alone(prompts, params))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "pages"),
    [
        ({"max_attention_window_size": 24, "kv_cache_tokens": 96}, 6),
        ({"max_attention_window_size": 22, "sink_token_length": 5}, 8),
        ({"kv_cache_dtype": "fp8", "dtype": "bfloat16", "quantization": "int4"}, 25),
        ({"batch_scheduler_policy": "guaranteed_no_evict", "kv_cache_host_memory_bytes": 1 << 20}, 25),
    ],
)
def test_windows_and_cache_types(folder, secret, options, pages):
    with pair(folder, secret, options) as (context, generation):
        for length in (101, 104):
            with context.counting(), generation.counting(received_pages=pages):
                (result,) = generation.generate([prompt(length, length)])
            assert result.num_cached_tokens == 100
            assert ids([result]) == ids(context.alone([prompt(length, length)]))


@pytest.mark.slow
def test_with_prefix_caching_off_pages_move_and_are_never_reused(folder, secret):
    generation = {"max_model_len": 120, "gpu_weights_percent": 0.5}  # neither changes a page
    with pair(folder, secret, {"enable_prefix_caching": False}, generation) as (context, generation):
        for _ in range(2):
            with generation.counting(received_pages=25):
                results = generation.generate([prompt(1)])
            (own,) = context.generate([prompt(1)])
            assert (ids(results), results[0].num_cached_tokens, own.num_cached_tokens) == (ids([own]), 100, 0)
        handover = tickets.issue(context.engine.info.kv_instance)
        with context.counting(requests=1):
            context.generate([prompt(1)], handover=handover)
            assert context.generate([prompt(1)], handover=handover._replace(keep=False))[0].num_cached_tokens == 100


@pytest.mark.slow
def test_an_adapter_is_known_by_its_content(tmp_path, secret):
    folder = adapters.MODELS["llama"](tmp_path)
    saved = {name: str(adapters.SAVED / name) for name in ("plain", "all")}
    theirs, ours = {"lora_modules": {"a": saved["plain"]}}, {"lora_modules": {"b": saved["plain"], "a": saved["all"]}}
    with pair(folder, secret, theirs, ours) as (context, generation):
        with generation.counting(received_pages=50):
            base, tuned = (ids(generation.generate([prompt(1)], adapter=name)) for name in (None, "b"))
        assert base != tuned == ids(context.alone([prompt(1)], adapter="a"))
        with generation.counting(received_pages=0, recomputed=1):
            generation.generate([prompt(1)], adapter="a")


@pytest.mark.slow
def test_images_and_soft_prompts(tmp_path, secret):
    options = {"max_num_images": 3, "max_prompt_embedding_table_size": 16, "max_model_len": 232}
    answers = load_reference("vision")["smolvlm"]
    with pair(write_tiny_vision(tmp_path), secret, options) as (context, generation):
        for case, answer in zip(vision.CASES, answers["cases"], strict=True):
            with generation.counting():
                (result,) = generation.generate([vision.prompt_of(case)], replace(GREEDY, max_tokens=16))
            assert result.outputs[0].token_ids == answer["token_ids"]
            assert result.num_cached_tokens == (len(result.prompt_token_ids) - 1) // 4 * 4
        table = np.random.default_rng(0).normal(size=(9, generation.engine.info.hidden_size))
        soft = [{"prompt_token_ids": [*range(512, 521), *prompt(1, 8)], "prompt_embedding_table": table}]
        with generation.counting(received_pages=4):
            assert ids(generation.generate(soft)) == ids(context.alone(soft))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model", "medusa", "eagle3"])
def test_drafts_are_accepted_as_on_one_server(folder, secret, tmp_path, method):
    tokens, params = prompt(1, 41), replace(GREEDY, max_tokens=24)
    config = {"method": method, "num_speculative_tokens": 2}
    if method == "ngram":
        tokens, params = [300, 301, 302] * 13 + [300, 303], replace(params, logit_bias=dict.fromkeys([300, 301], 14.0))
    elif method == "draft_model":
        config["model"] = str(folder)
    else:
        write = heads.write_medusa if method == "medusa" else heads.write_eagle
        text = heads.greedy(Dense(folder), tokens, 28)
        write(tmp_path, Dense(folder), text, len(tokens), 2)
        config["model"] = str(tmp_path)
    with pair(folder, secret, {"speculative_config": config}) as (context, generation):
        size = len(context.engine.runner.speculator.proposer.tree) - 1
        for node in (context, generation):
            speculator = node.engine.runner.speculator
            speculator.pace.counts = lambda rows, _: np.full(len(rows), size)
        with generation.counting(received_pages=10):
            (result,) = generation.generate([tokens], params)
        (own,) = context.alone([tokens], params)
    assert ids([result]) == ids([own])
    assert result.outputs[0].num_accepted_tokens == own.outputs[0].num_accepted_tokens > 0


@pytest.mark.slow
def test_an_encoder_decoder_is_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="--kv-role cannot be used with an encoder-decoder"):
        Node(seq2seq.write_t5(tmp_path), {"max_model_len": None}, kv_role="both")
