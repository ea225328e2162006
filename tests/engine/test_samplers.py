"""The rarer samplers through the whole engine, against transformers' answers and against `book.py`."""

import itertools
from collections import Counter
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxserve import LLM, InvalidInputError, SamplingParams, detect_watermark
from jaxserve.text.tokenizer import load_tokenizer
from jaxserve.watermark import is_green
from tests.checkpoints import EOS
from tests.engine import book
from tests.engine.conftest import SMALL, preempting
from tests.references import load_reference

CASE, THEIRS = load_reference("tiny")["cases"][0], load_reference("decoding")
PROMPT, GREEDY = CASE["prompt_token_ids"], CASE["token_ids"]
FEW = [300, 301, 302]
REPETITIVE = [0, 300, 301, 302, 300, 301, 300, 300, 301, 302, 300]
SHOWN = {"logprobs": 20, "logprobs_mode": "processed_logprobs"}
# The tiny model seldom repeats itself, so rules about repeats are tried where it has little else to say.
CONFINED = {"logit_bias": dict.fromkeys(FEW, 14.0)}

RULES = [
    {"no_repeat_ngram_size": 3} | CONFINED,
    {"bad_words_ids": [[300, 301], [302], [301, 301, 300], [300, 300, 300]]} | CONFINED,
    {"dry_multiplier": 0.8} | CONFINED,
    {"dry_multiplier": 0.3, "dry_allowed_length": 1, "dry_sequence_breaker_ids": [302], "dry_range": 9} | CONFINED,
    {"dry_multiplier": 0.4, "dry_max_ngram": 2, "dry_max_occurrences": 2, "dry_base": 3.0} | CONFINED,
    {"dry_multiplier": 0.4, "dry_early_exit_match_len": 2, "dry_allowed_length": 1} | CONFINED,
    {"frequency_penalty": 0.4, "presence_penalty": 0.5, "repetition_penalty": 1.2} | CONFINED,
    {"frequency_penalty": 0.3, "presence_penalty": -1.0, "penalty_mode": "all"} | CONFINED,
    {"frequency_penalty": 2.0, "penalty_mode": "relative"} | CONFINED,
    {"allowed_token_ids": range(200, 400)},
    {"min_tokens": 2, "logit_bias": {EOS: 14.0}},
    {"watermark": True, "watermark_gamma": 0.25, "watermark_key": 2**32 - 1},
    {"logits_processors": {"flatten": 2.0, "favour_successor": 0.5}},
    {"logits_processors": ["flatten"]},
    {"dynatemp_min": 0.5, "dynatemp_max": 2.5, "dynatemp_exponent": 0.7},
]
FILTERS = [
    {"top_k": 9, "top_p": 0.9, "min_p": 0.05},
    {"top_p": 0.8, "min_p": 0.1, "min_p_last": True},
    {"top_p": 0.95, "top_p_decay": 0.8, "top_p_min": 0.4, "top_p_reset_id": 301} | CONFINED,
    {"temperature_last": True, "top_p": 0.7},
    {"nsigma": 1.2},
    {"top_a": 0.5},
    {"tfs": 0.9},
    {"eta_cutoff": 0.03},
    {"epsilon_cutoff": 0.02},
    {"typical_p": 0.6},
    {"smoothing_factor": 0.3, "smoothing_curve": 1.5},
    {"xtc_probability": 1.0, "xtc_threshold": 0.05},
    {"skew": 0.7},
]
MIROSTAT = {"mirostat_mode": 2, "mirostat_tau": 2.5, "mirostat_eta": 0.4}


def check_against_the_book(llm, folder, settings, length):
    params = [
        SamplingParams(**{"temperature": 1.4, "max_tokens": length, "seed": seed} | SHOWN | fields)
        for seed, fields in enumerate(settings)
    ]
    results = llm.generate([REPETITIVE] * len(params), params)
    for fields, one, result in zip(settings, params, results, strict=True):
        (output,) = result.outputs
        assert output.finish_reason in ("stop", "length"), fields
        expected = book.distributions(folder, REPETITIVE, output.token_ids, one)
        for token, position, logprobs in zip(output.token_ids, output.logprobs, expected, strict=True):
            likely = {candidate: entry.logprob for candidate, entry in position.items() if entry.logprob > -15}
            assert likely == pytest.approx({candidate: logprobs[candidate] for candidate in likely}, abs=2e-3), fields
            assert token in likely and all(np.isfinite(entry.logprob) for entry in position.values())
            assert one.temperature or token == logprobs.argmax()
    return results


def test_each_sampler_gives_the_books_distribution_under_preemption_and_prefix_hits(crowded_llm, tiny_folder):
    greedy = [{"temperature": 0, "xtc_probability": 1.0, "skew": 2.0, "typical_p": 0.1} | rule for rule in RULES[:3]]
    with preempting(crowded_llm):
        results = check_against_the_book(crowded_llm, tiny_folder, [*RULES, *FILTERS, *greedy], 20)
    assert results[-1].num_cached_tokens == 8


@pytest.mark.slow
def test_samplers_compose_in_pairs(crowded_llm, tiny_folder):
    pairs = [first | second for first, second in itertools.combinations([*RULES[:3], *RULES[7:], *FILTERS], 2)]
    check_against_the_book(crowded_llm, tiny_folder, [*pairs, *(rule | MIROSTAT for rule in RULES)], 2)


def test_mirostat_keeps_its_state_through_preemption(crowded_llm, tiny_folder):
    with preempting(crowded_llm):
        check_against_the_book(crowded_llm, tiny_folder, [MIROSTAT] * 6, 30)


def test_filters_and_bans_equal_transformers(tiny_llm):
    for case in THEIRS["drawn"]:
        (position,) = tiny_llm.generate(PROMPT, SamplingParams(**case["params"] | SHOWN))[0].outputs[0].logprobs
        best = {token: entry.logprob for token, entry in position.items() if entry.rank <= 20}
        assert best == pytest.approx(dict(zip(case["token_ids"], case["logprobs"], strict=True)), abs=1e-3)
    for case in THEIRS["greedy"]:
        output = tiny_llm.generate(PROMPT, SamplingParams(**case["params"]))[0].outputs[0].token_ids
        assert output == case["outputs"][0] != GREEDY[:24]


@pytest.mark.parametrize(
    "fields",
    [{"typical_p": 0.7, "tfs": 0.95, "skew": -0.5}, MIROSTAT, {"xtc_probability": 0.4, "top_k": 8}],
    ids=["filters", "mirostat", "xtc"],
)
def test_draws_follow_the_distribution(tiny_llm, tiny_folder, fields):
    params = SamplingParams(max_tokens=1, temperature=1.3, n=8, **fields)
    results = tiny_llm.generate([PROMPT[:1]] * 150, [replace(params, seed=seed) for seed in range(150)])
    counts = Counter(output.token_ids[0] for result in results for output in result.outputs)
    with_xtc, without = (
        np.exp(next(book.distributions(tiny_folder, PROMPT[:1], [], replace(params, xtc_probability=chance))))
        for chance in (params.xtc_probability, 0)
    )
    assert (np.abs(with_xtc - without).sum() > 0.5) == ("xtc_probability" in fields)
    shares = params.xtc_probability * with_xtc + (1 - params.xtc_probability) * without
    live = np.flatnonzero(shares)
    assert len(live) > 2 and set(counts) <= set(live)
    assert stats.chisquare([counts[token] for token in live], 1200 * shares[live]).pvalue > 1e-3


def test_neighbours_change_no_token(tiny_llm):
    """Nor does the way through the pipeline, for a request that asks it for logits alone."""
    plain = SamplingParams(seed=5, max_tokens=12, top_k=30, presence_penalty=1.0, logprobs=1)
    params = [plain, replace(plain, output_logits=True), *(replace(plain, **fields) for fields in FILTERS[4:10])]
    alone = [tiny_llm.generate(PROMPT, one)[0].outputs[0].token_ids for one in params]
    assert [result.outputs[0].token_ids for result in tiny_llm.generate([PROMPT] * 8, params)] == alone
    assert alone[0] == alone[1]


def test_plain_requests_run_none_of_the_pipeline(tiny_llm, monkeypatch):
    runner = tiny_llm._engine._runner
    tiny_llm.generate([PROMPT] * 8, SamplingParams(max_tokens=2, typical_p=0.5, prompt_logprobs=0))
    for owner, name in [(runner._pipeline, "run"), (runner._scorer, "run"), (runner.forward, "copy_pages")]:
        monkeypatch.setattr(owner, name, None)
    params = SamplingParams(temperature=0, allowed_token_ids=GREEDY[:3], bad_words_ids=[GREEDY[:1]])
    for result in tiny_llm.generate([PROMPT] * 3, params):
        assert set(result.outputs[0].token_ids) <= set(GREEDY[1:3])


def test_words_are_tokenised(tiny_llm, tiny_folder):
    tokenizer = load_tokenizer(tiny_folder)
    ids = {word: tokenizer.encode(word, add_special_tokens=False) for word in ("zq", " the", "the")}
    allowed = {token for word in ids.values() for token in word}
    params = SamplingParams(temperature=20.0, max_tokens=300, seed=0, allowed_token_ids=allowed)
    free, banned = (
        tiny_llm.generate(PROMPT, replace(params, bad_words=words))[0].outputs[0].text
        for words in (None, ["zq", "the"])
    )
    assert "zq" in free and " the" in free
    assert "zq" not in banned and "the" not in banned and "qz" in banned

    dry = replace(params, max_tokens=40, temperature=1.0, allowed_token_ids=ids["zq"], dry_multiplier=5.0)
    by_text, by_id, unbroken = (
        tiny_llm.generate(PROMPT, replace(dry, **fields))[0].outputs[0].token_ids
        for fields in ({"dry_sequence_breakers": ["q"]}, {"dry_sequence_breaker_ids": ids["zq"][-1:]}, {})
    )
    assert by_text == by_id != unbroken


def test_the_detector_finds_the_watermark_and_no_other(tiny_llm):
    params = SamplingParams(max_tokens=150, ignore_eos=True, temperature=1.5, seed=1)
    marked, unmarked = (
        result.outputs[0].token_ids
        for result in tiny_llm.generate([PROMPT] * 2, [replace(params, watermark=True), params])
    )
    assert detect_watermark(marked).p_value < 1e-6
    assert abs(detect_watermark(unmarked).z_score) < 3 and abs(detect_watermark(marked, key=1).z_score) < 3
    assert detect_watermark([5, 6] * 100).num_tokens_scored == 2


def test_green_lists_have_their_share_and_are_independent():
    ids = np.arange(20_000, dtype=np.uint32)
    lists = is_green(np.array([7], np.uint32), np.float32(0.25), ids[:50, None], ids)
    assert np.abs(lists.mean(axis=1) - 0.25).max() < 0.015
    assert np.abs(np.corrcoef(lists) - np.eye(50)).max() < 0.035
    texts = np.random.default_rng(0).integers(0, 50_000, (200, 400))
    assert stats.kstest([detect_watermark(text).z_score for text in texts], "norm").pvalue > 1e-3


def test_a_request_with_no_token_left_fails_alone(crowded_llm):
    params = [
        SamplingParams(allowed_token_ids=[7, 8], no_repeat_ngram_size=1, typical_p=0.9, skew=1.0, n=2),
        SamplingParams(logits_processors={"favour_successor": 9e37}, max_tokens=9),
        SamplingParams(temperature=0, max_tokens=5, output_logits=True),
    ]
    spent, overflowed, good = crowded_llm.generate([PROMPT] * 3, params)
    assert [output.finish_reason for output in (*spent.outputs, *overflowed.outputs)] == ["error"] * 3
    assert good.outputs[0].token_ids == GREEDY[:5]


def test_a_prompt_is_cut_on_either_side(crowded_llm):
    def kept(prompt, **fields):
        return crowded_llm.generate(prompt, SamplingParams(**{"max_tokens": 1} | fields))[0].prompt_token_ids

    long = list(range(3, 203))
    assert kept(long, truncate_prompt_tokens=4) == long[-4:]
    assert kept(long, truncate_prompt_tokens=4, truncation_side="right") == long[:4]
    assert kept(long, truncate_prompt_tokens=-1, max_tokens=3) == long[-93:]
    assert kept(PROMPT, truncate_prompt_tokens=50) == PROMPT
    assert kept("the " * 5000 + "end", truncate_prompt_tokens=2) == kept("the end")[-2:]
    chat = [{"role": "user", "content": "the " * 5000}]
    assert len(crowded_llm.chat(chat, SamplingParams(max_tokens=1, truncate_prompt_tokens=6))[0].prompt_token_ids) == 6


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"typical_p": 0}, "typical_p"),
        ({"typical_p": True}, "typical_p"),
        ({"mirostat_mode": 1}, "mirostat_mode"),
        ({"mirostat_mode": 2, "top_p": 0.5}, "top_p cannot be used with mirostat_mode"),
        ({"dynatemp_min": 1.0}, "dynatemp_min"),
        ({"no_repeat_ngram_size": 33}, "no_repeat_ngram_size"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [512]}, "allowed_token_ids"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids"),
        ({"bad_words": "word"}, "bad_words"),
        ({"bad_words": ["zq" * 60 + str(number) for number in range(9)]}, "2048 tokens in all"),
        ({"bad_words_ids": [[]]}, "bad_words_ids"),
        ({"bad_words_ids": [[3, 512]]}, "bad_words_ids"),
        ({"dry_sequence_breaker_ids": [512]}, "dry_sequence_breaker_ids"),
        ({"top_p_reset_id": 512}, "top_p_reset_id"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"logits_processors": ["flatten"]}, "logits_processors"),
        ({"logprobs_mode": "raw"}, "logprobs_mode"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tiny_llm, fields, named):
    with pytest.raises(InvalidInputError, match=named):
        tiny_llm.generate(PROMPT, SamplingParams(**fields))


@pytest.mark.parametrize(
    ("processors", "words"),
    [
        ({"short": lambda logits, *_: logits[:3]}, r"'short' of logits_processors must return float32\[512\]"),
        (
            {"impure": lambda logits, *_: logits if logits[0] > 0 else -logits},
            "'impure' .* cannot be loaded and traced",
        ),
        (["no.such.module:function"], "No module named"),
        ([jnp.abs, jnp.abs], "two that are named"),
    ],
)
def test_a_faulty_processor_stops_the_start(tiny_folder, processors, words):
    with pytest.raises(InvalidInputError, match=words):
        LLM(tiny_folder, **SMALL, logits_processors=processors)
