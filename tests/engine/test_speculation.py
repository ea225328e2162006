"""Drafts through the whole engine. Whatever the drafts are, the output must be that of an engine with none."""

import itertools
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy import special, stats

from jaxserve import LLM, SamplingParams
from jaxserve.runner.speculative.tree import likeliest_first
from tests.checkpoints import EOS, write_tiny_llama
from tests.engine import heads
from tests.engine.conftest import SMALL, preempting
from tests.models.dense import Dense
from tests.references import load_reference

CASES = load_reference("tiny")["cases"]
PROMPT, GREEDY = CASES[0]["prompt_token_ids"], CASES[0]["token_ids"]
FEW = [300, 301, 302]
REPETITIVE = [0, 300, 301, 302, 300, 301, 300, 300, 301, 302, 300]
CONFINED = {"logit_bias": dict.fromkeys(FEW, 14.0)}  # so that the text repeats, and drafts are accepted
CROWDED = SMALL | {"kv_cache_tokens": 128, "block_size": 4, "max_num_batched_tokens": 8}
TREE = [(0,), (1,), (0, 0), (0, 1), (1, 0), (0, 0, 0), (1, 0, 0)]


def greedy(max_tokens=32, **fields):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **fields)


def speculating(folder, options=CROWDED, **config):
    """An engine that drafts all that it has room for, however many are rejected."""
    llm = LLM(folder, **options, speculative_config=config)
    speculator = llm._engine._runner.speculator
    speculator.pace.counts = lambda rows, tokens: np.full(len(rows), len(speculator.proposer.tree) - 1)
    return llm


def assert_same(results, expected):
    for result, plain in zip(results, expected, strict=True):
        for output, wanted in zip(result.outputs, plain.outputs, strict=True):
            assert (output.token_ids, output.text) == (wanted.token_ids, wanted.text)
            assert (output.finish_reason, output.stop_reason) == (wanted.finish_reason, wanted.stop_reason)
            assert output.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=2e-3)


def accepted(results):
    return sum(output.num_accepted_tokens for result in results for output in result.outputs)


def expected_counts(paths, is_right, length):
    """The drafts that are accepted in an output, if `is_right(position, path)` says whether a node holds its token."""
    made, total = 1, 0
    while made < length:
        nodes = paths[1 : length - made]  # a draft needs a slot, and the last token has none
        right = [path for path in nodes if all(is_right(made + at, path[: at + 1]) for at in range(len(path)))]
        depth = max(map(len, right), default=0)
        made, total = made + depth + 1, total + depth
    return total


@pytest.fixture
def quick_compiles():
    """For an engine that runs few steps: on a CPU, optimising its programs takes longer than running them."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", before or jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="module")
def ngram(tiny_folder):
    with speculating(tiny_folder, method="ngram", num_speculative_tokens=3, prompt_lookup_min=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def drafted(tiny_folder, tmp_path_factory):
    """The draft model is the model with noise in its head, so it is right more often than not."""
    folder = write_tiny_llama(tmp_path_factory.mktemp("draft"))
    tensors = load_file(folder / "model.safetensors")
    head = tensors["lm_head.weight"].astype(np.float32)
    tensors["lm_head.weight"] = head + np.random.default_rng(0).normal(0, 0.04, head.shape).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    with speculating(tiny_folder, model=folder, num_speculative_tokens=3) as llm:
        llm.draft = Dense(folder)
        yield llm


SETTINGS = [
    {"temperature": 0},
    {"top_k": 2, "logprobs": 1},
    CONFINED | {"top_p": 0.9},
    CONFINED | {"frequency_penalty": 0.1, "repetition_penalty": 1.1, "logprobs": 0},
    CONFINED | {"min_tokens": 9, "logit_bias": CONFINED["logit_bias"] | {EOS: 13.0}},
    CONFINED | {"stop_token_ids": [302], "min_tokens": 7},
    CONFINED | {"no_repeat_ngram_size": 5, "logprobs": 0, "logprobs_mode": "processed_logprobs"},
    CONFINED | {"mirostat_mode": 2, "mirostat_tau": 1.0, "mirostat_eta": 0.4},
    CONFINED | {"n": 2, "best_of": 3, "prompt_logprobs": 0},
    CONFINED | {"use_beam_search": True, "n": 2, "max_tokens": 6},
    {"regex": "(ab|ba){8}"},
    {"regex": "(ab|c){12}", "watermark": True},
    {"regex": "(ab|c){12}", "stop": "cab", "min_tokens": 6},
]


def test_every_setting_gives_the_same_tokens_under_preemption_and_prefix_hits(ngram, tiny_llm):
    params = [SamplingParams(**{"max_tokens": 20, "seed": seed} | fields) for seed, fields in enumerate(SETTINGS)]
    prompts, before = [REPETITIVE] * len(params), ngram._engine.stats()
    expected = tiny_llm.generate(prompts, params)
    with preempting(ngram):
        together = ngram.generate(prompts, params)
    assert_same(together, expected)
    alone = [ngram.generate(REPETITIVE, one)[0] for one in params]
    assert_same(alone, expected)
    assert all(result.num_cached_tokens for result in alone[:8])
    assert [accepted([result]) > 0 for result in alone[2:]] == [not one.use_beam_search for one in params[2:]]
    after = ngram._engine.stats()
    assert after.free_pages == after.total_pages
    assert after.draft_tokens - before.draft_tokens > after.accepted_tokens - before.accepted_tokens
    assert after.accepted_tokens - before.accepted_tokens >= accepted(together + alone)


def test_the_masks_of_drafts_are_the_same_from_threads(ngram, tiny_llm, pooled):
    params = [SamplingParams(regex=regex, max_tokens=30, seed=0) for regex in ("(ab|ba){16}", "(ab|c){30}")]
    expected = tiny_llm.generate([REPETITIVE] * 2, params)
    for one in params:  # so that neither waits for its grammar
        ngram.generate(REPETITIVE, one)
    assert not pooled
    assert_same(results := ngram.generate([REPETITIVE] * 2, params), expected)
    assert pooled and accepted(results)  # two rows have enough masks only with their drafts


def test_ngram_drafts_what_followed_the_longest_and_latest_match(ngram):
    (result,) = ngram.generate(REPETITIVE, SamplingParams(max_tokens=60, seed=1, temperature=3, allowed_token_ids=FEW))
    text = REPETITIVE + result.outputs[0].token_ids

    def is_right(position, path):
        known = text[: len(REPETITIVE) + position - len(path) + 1]
        matches = [(n, end) for n in range(1, 6) for end in range(n, len(known)) if known[end - n : end] == known[-n:]]
        guess = known[max(matches)[1] :] * 3
        return guess[len(path) - 1] == text[len(REPETITIVE) + position]

    wanted = expected_counts([(0,) * depth for depth in range(4)], is_right, 60)
    assert wanted - 3 <= result.outputs[0].num_accepted_tokens <= wanted > 10  # it holds back near the end


@pytest.mark.parametrize("max_tokens", range(1, 7))
def test_drafts_end_with_max_tokens(drafted, max_tokens):
    (output,) = drafted.generate(PROMPT, greedy(max_tokens))[0].outputs
    assert (output.token_ids, output.finish_reason) == (GREEDY[:max_tokens], "length")


def test_a_draft_model_reads_the_right_text_after_preemption_forks_and_prefix_hits(drafted):
    prompts = [case["prompt_token_ids"][-60:] for case in CASES if len(case["prompt_token_ids"]) <= 60]
    with preempting(drafted):
        results = drafted.generate(prompts * 2, greedy())
    wanted = {tuple(case["prompt_token_ids"]): case["token_ids"] for case in CASES}
    assert [result.outputs[0].token_ids for result in results] == [wanted[tuple(prompt)] for prompt in prompts * 2]

    prompt = list(range(200, 270))  # longer than it reads in one step
    for params in (greedy(40), greedy(40), greedy(16, n=2)):
        for output in drafted.generate(prompt, params)[0].outputs:
            guesses = drafted.draft.logits(prompt + output.token_ids)[len(prompt) - 1 : -1].argmax(axis=1)
            right = guesses == output.token_ids
            assert 0.3 < right.mean() < 0.95
            most = expected_counts([(0,) * depth for depth in range(4)], lambda at, _: right[at], len(right))  # noqa: B023
            assert most - 4 <= output.num_accepted_tokens <= right.sum()


def assert_drawn_from(outputs, dense, temperature, top_k):
    """Compares the counts of whole outputs with their chances."""
    chances = {(): 1.0}
    for _ in outputs[0]:
        longer = {}
        for start, chance in chances.items():
            logits = dense.logits(PROMPT + list(start))[-1] / temperature
            best = np.argsort(-logits)[:top_k]
            longer |= {
                (*start, token): chance * p for token, p in zip(best, special.softmax(logits[best]), strict=True)
            }
        chances = longer
    counts = Counter(map(tuple, outputs))
    assert set(counts) <= set(chances)
    assert (
        stats.chisquare([counts[one] for one in chances], np.array([*chances.values()]) * len(outputs)).pvalue > 0.001
    )


def test_drawn_drafts_keep_the_distribution(drafted, tiny_folder):
    params = [SamplingParams(temperature=1.5, top_k=3, max_tokens=3, seed=seed) for seed in range(300)]
    outputs = [drafted.generate(PROMPT, one)[0].outputs[0] for one in params]
    assert_drawn_from([output.token_ids for output in outputs], Dense(tiny_folder), 1.5, 3)
    assert all(output.num_draft_tokens == 1 for output in outputs)
    assert 0.5 < np.mean([output.num_accepted_tokens for output in outputs]) < 0.95


def test_an_unseeded_request_of_the_second_sampler_shares_its_noise_with_its_drafts(drafted, monkeypatch):
    seeds = itertools.count(5)
    monkeypatch.setattr("secrets.randbits", lambda bits: next(seeds))
    params = SamplingParams(temperature=2, max_tokens=24, no_repeat_ngram_size=9)
    unseeded, seeded = (drafted.generate(PROMPT, replace(params, seed=seed))[0] for seed in (None, 5))
    assert unseeded.outputs == seeded.outputs and accepted([seeded]) > 8


@pytest.mark.parametrize("layout", ["medusa", "eagle", pytest.param("speculators", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_trained_heads_have_exactly_their_right_guesses_accepted(tiny_folder, tmp_path, layout, quick_compiles):
    target, text, start = Dense(tiny_folder), PROMPT + GREEDY, len(PROMPT)
    if layout == "medusa":
        heads.write_medusa(tmp_path, target, text, start, 3)
    else:
        heads.write_eagle(tmp_path, target, text, start, 3, speculators=layout == "speculators")
    config = {"method": "medusa" if layout == "medusa" else "eagle3", "model": tmp_path, "num_speculative_tokens": 3}
    paths = likeliest_first(TREE, 3).paths
    steps = []
    with speculating(tiny_folder, **config, speculative_token_tree=str(TREE)) as llm:
        llm._engine.step = lambda step=llm._engine.step: steps.append(step()) or steps[-1]
        for _ in range(2):  # the second has a prefix hit
            steps.clear()
            assert llm.generate(PROMPT, greedy())[0].outputs[0].token_ids == GREEDY
            made, taken = 0, set()
            for events in filter(None, steps):
                drafted, depth = events[0].drafts or (0, 0)
                right = tuple(heads.rank_of(start + made + at, at + 1) for at in range(3))
                assert depth == max(size for size in range(4) if right[:size] in paths[: drafted + 1])
                made, taken = made + len(events), taken | {right[:depth]}
            assert len(steps) < 20 and any(1 in path for path in taken)
        # None of these changes the greedy text, but each samples a tree in its own way.
        ways = {"eagle": [{}], "medusa": [{"presence_penalty": 1e-6}, {"no_repeat_ngram_size": 9}, {"regex": "(?s).*"}]}
        if layout in ways:
            with preempting(llm):
                results = llm.generate([PROMPT] * 6, [greedy(**way) for way in (ways[layout] * 6)[:6]])
            assert [result.outputs[0].token_ids for result in results] == [GREEDY] * 6 and accepted(results)
            for way in ways[layout]:
                (output,) = llm.generate(PROMPT, greedy(**way))[0].outputs
                assert output.token_ids == GREEDY and output.num_accepted_tokens > 12


@pytest.mark.slow
def test_lookahead_finds_the_models_own_repeats(tiny_folder, tmp_path, quick_compiles):
    folder = write_tiny_llama(tmp_path, num_hidden_layers=1)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.o_proj.weight"] *= 0.05  # the last token all but decides the next, so text cycles
    save_file(tensors, folder / "model.safetensors")
    text = heads.greedy(Dense(folder), PROMPT, 100)
    options = SMALL | {"max_num_seqs": 1}
    with speculating(folder, options, method="lookahead", num_speculative_tokens=3) as llm:
        first, second = llm.generate([PROMPT] * 2, greedy(100, ignore_eos=True))
    assert first.outputs[0].token_ids == second.outputs[0].token_ids == text[len(PROMPT) :]
    assert first.outputs[0].num_accepted_tokens > 25
    assert (
        first.outputs[0].num_accepted_tokens == second.outputs[0].num_accepted_tokens
    )  # it learns nothing from others


def test_drafts_stop_when_none_is_accepted_and_come_back(ngram, monkeypatch):
    pace, counts = ngram._engine._runner.speculator.pace, []
    monkeypatch.setattr(pace, "counts", lambda *given: counts.append(type(pace).counts(pace, *given)) or counts[-1])
    unique = "".join(map(chr, range(48, 108)))
    (result,) = ngram.generate([0], SamplingParams(choice=[unique + "%" * 50], max_tokens=120))
    assert result.outputs[0].text == unique + "%" * 50
    drafts = np.concatenate(counts)
    assert drafts[0] == 3 and drafts[30:55].sum() <= 3 and drafts[-3] == 3


@pytest.mark.parametrize("engine", ["tiny_llm", "ngram"])
def test_drafts_that_come_with_a_request(engine, request):
    llm = request.getfixturevalue(engine)
    for right, extra in itertools.product((0, 2, 4), ({}, {"repetition_penalty": 1.0001}, {"prompt_logprobs": 0})):
        drafts = GREEDY[:right] + [7] * (4 - right)
        prompt = {"prompt_token_ids": PROMPT, "cache_salt": None if extra else str(right)}
        (result,) = llm.generate(prompt, greedy(5 if engine == "ngram" else 12, draft_token_ids=drafts, **extra))
        (output,) = result.outputs
        assert output.token_ids == GREEDY[: len(output.token_ids)] and output.finish_reason == "length"
        if engine == "tiny_llm":
            assert (output.num_draft_tokens, output.num_accepted_tokens) == (4, right)
        assert len(result.prompt_logprobs or PROMPT) == len(PROMPT)
    before = llm._engine.stats().accepted_tokens
    (output,) = llm.generate(PROMPT, greedy(draft_token_ids=GREEDY[:4], stop_token_ids=GREEDY[1:2]))[0].outputs
    assert (output.token_ids, output.stop_reason) == (GREEDY[:2], GREEDY[1])
    assert output.num_accepted_tokens == llm._engine.stats().accepted_tokens - before == 1  # none past the end
    stop = llm.generate(PROMPT, greedy(2))[0].outputs[0].text
    (output,) = llm.generate(PROMPT, greedy(draft_token_ids=GREEDY[:4], stop=stop))[0].outputs
    assert (output.stop_reason, output.num_accepted_tokens) == (stop, len(output.token_ids) - 1)
    (output,) = llm.generate(PROMPT, greedy(draft_token_ids=GREEDY[:4], choice=["zq"]))[0].outputs
    assert output.text == "zq"


@pytest.mark.slow
def test_drafts_with_logits_keep_the_distribution_and_are_accepted_more_often(tiny_llm, tiny_folder):
    dense, random = Dense(tiny_folder), np.random.default_rng(0)
    logits = dense.logits(PROMPT)[-1]
    best = np.argsort(-logits)[:4]
    guess = np.full((1, len(logits)), -np.inf)
    guess[0, best] = logits[best] + [-1.5, 1.5, 0, 0]
    p, q = special.softmax(logits[best[:3]] / 2), special.softmax(guess[0, best] / 2)
    params = SamplingParams(temperature=2, top_k=3, max_tokens=2)
    drafts = random.choice(best, 300, p=q)
    sent = [
        replace(params, seed=seed, draft_token_ids=[draft], draft_logits=guess) for seed, draft in enumerate(drafts)
    ]
    outputs = [tiny_llm.generate(PROMPT, one)[0].outputs[0] for one in sent]
    assert_drawn_from([output.token_ids for output in outputs], dense, 2, 3)
    rate = np.mean([output.num_accepted_tokens for output in outputs])
    assert rate == pytest.approx(np.minimum(p, q[:3]).sum(), abs=0.08) and rate > p @ q[:3] + 0.15
