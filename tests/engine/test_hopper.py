"""Drafts, groups and scoring on the Hopper kernels. Float64 NumPy scores each token, so a near tie does no harm."""

import numpy as np
import pytest
from scipy import special

from jaxserve import SamplingParams
from tests.engine import heads
from tests.engine.test_speculation import CONFINED, PROMPT, REPETITIVE, TREE, accepted, speculating
from tests.models.dense import Dense

pytestmark = pytest.mark.hopper

OPTIONS = {"dtype": "bfloat16", "kv_cache_tokens": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 32}
SETTINGS = [
    CONFINED | {"temperature": 0},
    CONFINED | {"n": 3, "prompt_logprobs": 0},
    {"use_beam_search": True, "n": 3},
    {"regex": "(ab|c){12}", "typical_p": 0.9},
]
# Logits are about 8 and pass through some twenty roundings. A wrong page or mask moves them by more than 1.
TOLERANCE = 0.25


def proposer(method, folder, target, tiny_folder):
    text = heads.greedy(target, PROMPT, 24)
    if method == "medusa":
        return {"model": heads.write_medusa(folder, target, text, len(PROMPT), 3), "speculative_token_tree": TREE}
    if method == "eagle3":
        return {"model": heads.write_eagle(folder, target, text, len(PROMPT), 3), "speculative_token_tree": TREE}
    return {"model": tiny_folder} if method == "draft_model" else {}


@pytest.mark.parametrize("method", ["ngram", "lookahead", "draft_model", "medusa", "eagle3"])
def test_every_token_has_the_models_logprob(tiny_folder, tmp_path, method):
    target = Dense(tiny_folder)
    config = {"method": method, "num_speculative_tokens": 3} | proposer(method, tmp_path, target, tiny_folder)
    requests = [(PROMPT, {"temperature": 0}), *((REPETITIVE, fields) for fields in SETTINGS)]
    with speculating(tiny_folder, OPTIONS, **config) as llm:
        assert llm._engine.info.attention == "hopper"
        results = [
            llm.generate(prompt, SamplingParams(max_tokens=24, logprobs=0, seed=0, **fields))[0]
            for prompt, fields in (requests if method == "ngram" else requests[:2])
        ]
    assert accepted(results) > 0
    for result in results:
        for output in result.outputs:
            text = result.prompt_token_ids + output.token_ids
            exact = special.log_softmax(target.logits(text), axis=-1)[np.arange(len(text) - 1), text[1:]]
            entries = [*(result.prompt_logprobs or [])[1:], *output.logprobs]
            ours = [entry[token].logprob for entry, token in zip(entries, text[-len(entries) :], strict=True)]
            np.testing.assert_allclose(ours, exact[-len(ours) :], atol=TOLERANCE, rtol=0)
