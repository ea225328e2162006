"""`jaxserve serve` with the real engine and a tiny model."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special

from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceStub
from tests.checkpoints import TOKENIZER_SIZE, write_tiny_llama
from tests.models.dense import dense_logits
from tests.references import load_reference
from tests.server.harness import PATIENCE, ROOT, SMALL_ENGINE, Server, ask, fails, tokens

REFERENCE = json.loads((ROOT / "tests/references/tiny.json").read_text())


def check_decoding(stub, folder):
    prompt, theirs = REFERENCE["cases"][0]["prompt_token_ids"], load_reference("decoding")
    never = {False: pb.EARLY_STOPPING_FALSE, True: pb.EARLY_STOPPING_TRUE, "never": pb.EARLY_STOPPING_NEVER}
    for case in (*theirs["greedy"], *theirs["beams"]):
        params = case["params"] | {
            "early_stopping": never[case["params"].get("early_stopping", False)],
            "bad_words_ids": [{"token_ids": word} for word in case["params"].get("bad_words_ids", ())],
        }
        assert [output.token_ids for output in stub.Generate(ask(prompt, **params)).outputs] == case["outputs"]

    scoring = {"prompt_logprobs": 0, "prompt_logits": True, "output_logits": True, "max_tokens": 6, "ignore_eos": True}
    request = ask(prompt, n=3, seed=1, typical_p=0.9, bad_words=["the"], **scoring)
    whole, parts = stub.Generate(request), list(stub.GenerateStream(request))
    logits = dense_logits(folder, prompt + list(whole.outputs[2].token_ids))[:-1]
    sent = np.frombuffer(whole.prompt_logits + whole.outputs[2].logits[4 * 512 :], "<f4").reshape(-1, 512)
    np.testing.assert_allclose(sent, logits, atol=1e-3)
    assert [list(position.by_token_id) for position in whole.prompt_logprobs] == [
        [],
        *([token] for token in prompt[1:]),
    ]
    assert [len(part.prompt_logprobs) for part in parts] == [len(prompt)] + [0] * (len(parts) - 1)
    for output in whole.outputs:
        assert "".join(one.text for part in parts for one in part.outputs if one.index == output.index) == output.text
    assert stub.Generate(ask(prompt, max_tokens=0)).outputs == [pb.CompletionOutput(finish_reason="length")]

    assert stub.Info(pb.InfoRequest()).logits_processors == ["flatten"]
    flat = ask(prompt, max_tokens=1, logprobs=1, logprobs_mode="processed_logprobs", logits_processors={"flatten": 0})
    best = max(entry.logprob for entry in stub.Generate(flat).outputs[0].logprobs[0].by_token_id.values())
    assert best == pytest.approx(special.log_softmax(logits[len(prompt) - 1, :TOKENIZER_SIZE] / 4).max(), abs=1e-3)
    with fails("INVALID_ARGUMENT", "n is 5, but max_num_seqs is 4"):
        stub.Generate(ask(n=5))


def check_grammars_and_drafts(stub):
    prompt, greedy = (REFERENCE["cases"][0][key] for key in ("prompt_token_ids", "token_ids"))
    schema = {
        "properties": {"a": {"enum": [1, "b"]}},
        "required": ["a"],
        "type": "object",
        "additionalProperties": False,
    }
    parts = stub.GenerateStream(ask(prompt, json_schema=json.dumps(schema), max_tokens=200, seed=0))
    assert json.loads("".join(part.outputs[0].text for part in parts)) in ({"a": 1}, {"a": "b"})
    with fails("INVALID_ARGUMENT", "regex cannot be used: .*unclosed group"):
        stub.Generate(ask(prompt, regex="(a"))
    with fails("INVALID_ARGUMENT", "grammar cannot be used: .*nonesuch"):
        stub.Generate(ask(prompt, grammar="start: <|nonesuch|>"))

    before = stub.Info(pb.InfoRequest())
    (output,) = stub.Generate(ask(prompt, choice=["%" * 30], max_tokens=40)).outputs
    assert output.text == "%" * 30 and 10 < output.num_accepted_tokens <= output.num_draft_tokens
    stats = stub.Info(pb.InfoRequest()).stats
    assert stats.accepted_tokens - before.stats.accepted_tokens == output.num_accepted_tokens
    assert stats.draft_tokens - before.stats.draft_tokens == output.num_draft_tokens
    assert stats.draft_steps > before.stats.draft_steps and before.speculative_method == "ngram"

    drafts = {"draft_token_ids": greedy[:2], "draft_logits": bytes(2 * 4 * 512)}
    (output,) = stub.Generate(ask(prompt[-1:], temperature=0, max_tokens=3, **drafts)).outputs
    assert output.num_draft_tokens == 2


def test_a_server_equals_transformers_and_compiles_nothing_once_ready(tmp_path):
    flags = *SMALL_ENGINE, "--api-server-count=2", "--logits-processors=tests.engine.conftest:flatten"
    flags += ('--speculative-config={"method": "ngram", "num_speculative_tokens": 2}',)
    with Server(write_tiny_llama(tmp_path), *flags, fake=False) as server:
        greedy = {"max_tokens": 32, "temperature": 0, "logprobs": 0}
        requests = [ask(case["prompt"], **greedy) for case in REFERENCE["cases"]]
        requests.append(pb.GenerateRequest(messages=REFERENCE["chat"]["messages"], sampling_params=greedy))
        server.ready()
        streams = [InferenceStub(server.connect()).GenerateStream(request, timeout=PATIENCE) for request in requests]
        for stream, case in zip(streams, [*REFERENCE["cases"], REFERENCE["chat"]], strict=True):
            responses = list(stream)
            parts = [response.outputs[0] for response in responses]
            assert (tokens(responses), "".join(part.text for part in parts)) == (case["token_ids"], case["text"])
            scores = [entry.logprob for part in parts for at in part.logprobs for entry in at.by_token_id.values()]
            assert scores == pytest.approx(case["logprobs"], abs=1e-3)

        def cached(**fields):
            request = pb.GenerateRequest(prompt_token_ids=range(40), sampling_params={"max_tokens": 1}, **fields)
            return server.stub.Generate(request).num_cached_tokens

        assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 32, 0, 32]

        sampled = ask(seed=2**64 - 1, top_k=50, top_p=0.9, presence_penalty=1, logit_bias={9: 2}, min_tokens=16)
        assert server.stub.Generate(sampled) == server.stub.Generate(sampled)
        check_decoding(server.stub, tmp_path)
        check_grammars_and_drafts(server.stub)
        abandoned = server.stub.GenerateStream(ask(max_tokens=500, ignore_eos=True))
        next(abandoned)
        abandoned.cancel()
        server.wait_until_idle()
        assert server.stats().compiles_since_ready == 0

        if sys.platform == "linux":
            for module, wanted in (("engine_process", [True]), ("front_end_process", [False, False])):
                maps = [Path(f"/proc/{child.pid}/maps").read_text() for child in server.children(module)]
                assert ["jaxlib" in mapped for mapped in maps] == wanted
        server.process.terminate()
        assert server.exit_status() == 0
