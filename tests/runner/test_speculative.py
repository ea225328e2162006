"""The parts of speculation that need no engine: its options, its checkpoints, its pace and rejection sampling."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import special, stats

from jaxserve import LLM, CheckpointError, InvalidInputError, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.models import sampling
from jaxserve.models.drafts import open_draft
from jaxserve.models.loading import open_model
from jaxserve.runner.speculative.pace import GPU_RIDGE, Pace
from jaxserve.runner.speculative.tree import chain, likeliest_first
from tests.checkpoints import write_tiny_llama
from tests.engine import heads
from tests.models.dense import Dense

NGRAM, MEDUSA = {"method": "ngram", "num_speculative_tokens": 2}, {"method": "medusa", "num_speculative_tokens": 2}
TEXT = list(range(300, 310))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


def opened(tiny, **config):
    options = EngineOptions(model=str(tiny), speculative_config=config)
    return open_draft(options.speculative_config, options, open_model(tiny))


def test_rejection_sampling_is_exact_and_accepts_all_that_it_can():
    random, draws = np.random.default_rng(0), 20_000
    logits, draft_logits = random.normal(0, 1, (2, 12))
    logits[0] = draft_logits[1] = -np.inf
    p, q = special.softmax(logits), special.softmax(draft_logits)
    drafts = random.choice(12, draws, p=q)
    keys = jax.random.split(jax.random.key(0), draws)
    tokens = jax.jit(sampling.draw_after)(np.tile(logits, (draws, 1)), np.tile(draft_logits, (draws, 1)), drafts, keys)
    assert tokens.min() > 0 and stats.chisquare(np.bincount(tokens)[1:], p[1:] * draws).pvalue > 0.001
    assert np.mean(tokens == drafts) == pytest.approx(np.minimum(p, q).sum(), abs=0.01)


def paced(tree, rate, rows=1, level_cost=0.0):
    """The mean number of drafts, once it has adapted to first guesses that are right at `rate`."""
    pace, random, counts = (
        Pace(tree, rows, level_cost=level_cost, ridge=GPU_RIDGE, whole=False),
        np.random.default_rng(0),
        [],
    )
    for row in range(rows):
        pace.admit(row)
    for _ in range(300):
        counts.append(count := pace.counts(np.arange(rows), rows))
        right = np.minimum(random.negative_binomial(1, 1 - rate, rows), np.maximum.accumulate(tree.depths)[count])
        pace.record(count.nonzero()[0], count[count > 0], right[count > 0])
    return np.mean(counts[60:])


def test_the_number_of_drafts_follows_acceptance_load_and_cost():
    line, tree = chain(4), likeliest_first(None, 4)
    assert paced(line, 0.9) > 3.9 > paced(line, 0.3) > 1 > 0.1 > paced(line, 0) > 0
    assert paced(line, 0.6) > paced(line, 0.6, rows=64) > paced(line, 0.6, rows=256)
    assert paced(tree, 0.7) > 12 > 6 > paced(tree, 0.7, rows=64)
    assert paced(line, 0.6, level_cost=0.3) < 2.5 and paced(line, 0, level_cost=0.3) * 0.3 < 0.011


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("{", "not valid JSON"),
        ({"num_speculative_tokens": 2}, "the method of speculative_config must be one of"),
        ({"method": "ngram"}, "num_speculative_tokens must be an integer from 1 to 15"),
        (NGRAM | {"disable_by_batch_size": 4}, "each key of speculative_config .* got 'disable_by_batch_size'"),
        (NGRAM | {"model": "x"}, "has model, which the method 'ngram' does not take"),
        (NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "prompt_lookup_min must be an integer from 1 to 3"),
        (MEDUSA, "the model of speculative_config must be a string"),
        (MEDUSA | {"model": "x", "speculative_token_tree": [[0], [1, 0]]}, r"has \[1, 0\], but not its parent"),
        (MEDUSA | {"model": "x", "speculative_token_tree": [[0]]}, "as deep as num_speculative_tokens"),
        (MEDUSA | {"model": "x", "speculative_token_tree": "[(0,"}, "a list of paths"),
    ],
)
def test_a_bad_config_is_refused(config, reason):
    with pytest.raises(InvalidInputError, match=reason):
        EngineOptions(model="m", speculative_config=config)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"draft_token_ids": [512]}, "draft_token_ids must be an integer from 0 to 511"),
        ({"draft_token_ids": [1] * 16}, "at most 15"),
        ({"draft_token_ids": [1] * 4}, "has room for 3"),
        ({"draft_token_ids": [1], "use_beam_search": True}, "draft_token_ids cannot be used with use_beam_search"),
        ({"draft_logits": np.zeros((1, 512))}, "for each of draft_token_ids"),
        ({"draft_token_ids": [1], "draft_logits": np.zeros((1, 500))}, "must have 512 entries, got 500"),
        ({"draft_token_ids": [1], "draft_logits": np.full((1, 512), np.nan)}, "no NaN"),
        ({"draft_token_ids": [1], "draft_logits": np.full((1, 512), -np.inf)}, "tokens that were not drafted"),
        ({"draft_token_ids": [1], "draft_logits": np.zeros((1, 512)), "n": 2}, "draft_logits cannot be used with n"),
    ],
)
def test_bad_drafts_are_refused(tiny, fields, reason):
    with LLM(tiny, max_num_seqs=4, kv_cache_tokens=64) as llm, pytest.raises(InvalidInputError, match=reason):
        llm.generate([5], SamplingParams(**fields))


def test_a_config_that_would_make_no_drafts_is_not_taken_in_silence(tiny, caplog):
    with pytest.raises(InvalidInputError, match="needs a max_num_batched_tokens of at least 21"):
        LLM(tiny, max_num_batched_tokens=8, speculative_config=NGRAM | {"method": "lookahead"})
    LLM(tiny, kv_cache_tokens=64, speculative_config={"model": tiny, "num_speculative_tokens": 1}).close()
    assert "few or none will be made" in caplog.text


def test_medusas_other_layouts_give_the_same_heads(tiny, tmp_path):
    folder = heads.write_medusa(tmp_path / "own", Dense(tiny), TEXT, 2, 2)
    tensors, model = load_file(folder / "medusa_lm_head.safetensors"), open_model(tiny).load()
    hidden = np.random.default_rng(0).normal(0, 1, (2, 256)).astype(np.float32)

    def logits(name, tensors):
        folder = heads.save(tmp_path / name, "model.safetensors", {}, tensors)
        return np.asarray(opened(tiny, **MEDUSA, model=folder).load().heads[1].logits(hidden, model))

    y = hidden @ tensors["1.0.linear.weight"].T + tensors["1.0.linear.bias"]
    state = hidden + y * special.expit(y)
    vllm = {f"medusa_heads.lm_heads.{head}.weight": tensors[f"{head}.1.weight"] for head in range(2)}
    vllm |= {
        f"medusa_heads.blocks.{name[0]}.layers.0.{name[11:]}": x for name, x in tensors.items() if "linear" in name
    }
    np.testing.assert_allclose(logits("vllm", vllm), state @ tensors["1.1.weight"].T, atol=1e-4)
    shared = logits("shared", {name: x for name, x in tensors.items() if "linear" in name})
    np.testing.assert_allclose(shared, state @ Dense(tiny).weights["lm_head.weight"].T, atol=1e-3)


def test_a_checkpoint_that_does_not_fit_the_model_is_refused(tiny, tmp_path):
    with pytest.raises(InvalidInputError, match=r"a vocabulary of 640 tokens, but .* has 512"):
        opened(tiny, model=write_tiny_llama(tmp_path / "wide", vocab_size=640), num_speculative_tokens=1)
    with pytest.raises(CheckpointError, match="no tensor of a Medusa head"):
        opened(tiny, **MEDUSA, model=tiny)
    with pytest.raises(InvalidInputError, match=r"num_speculative_tokens is 2, but .* has 1 heads"):
        opened(tiny, **MEDUSA, model=heads.write_medusa(tmp_path / "medusa", Dense(tiny), TEXT, 2, 1))

    folder = heads.write_eagle(tmp_path / "eagle", Dense(tiny), TEXT, 2, 1)
    eagle, config = {"method": "eagle3", "model": folder, "num_speculative_tokens": 1}, Dense(folder).config
    tensors, taps = load_file(folder / "model.safetensors"), "eagle_aux_hidden_state_layer_ids"
    for new_config, new_tensors, reason in [
        ({"hidden_size": 128}, {}, "hidden_size must be one of 256"),
        ({taps: [0, 1, 2]}, {}, f"each of {taps} must be an integer from 0 to 1"),
        ({}, {"d2t": tensors["d2t"] + 500}, "d2t leads outside the vocabulary"),
        ({}, {"input_norm.weight": np.ones(768)}, "input_norm.weight that its model does not use"),
    ]:
        heads.save(folder, "model.safetensors", config | new_config, tensors | new_tensors)
        with pytest.raises(CheckpointError, match=reason):
            opened(tiny, **eagle)
    heads.save(folder, "model.safetensors", config | {taps: None, "eagle_config": {taps: [0, 0, 0]}}, tensors)
    assert opened(tiny, **eagle).outline().taps == (1, 1, 1)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="Only safetensors are read"):
        opened(tiny, **eagle)
