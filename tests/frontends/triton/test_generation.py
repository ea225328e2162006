"""TensorRT-LLM's defaults and tensors on the real engine, against transformers' answers."""

import json
import re
import time

import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import Tokenizer
from tritonclient.utils import InferenceServerException

from tests.checkpoints import END_OF_TURN, EOS
from tests.frontends.triton.client import infer, streamed, texts
from tests.references import load_reference
from tests.server.harness import ask, tokens

CASES, DECODING = load_reference("tiny")["cases"], load_reference("decoding")
CASE, OTHER = CASES[:2]
PROMPT, GREEDY, VOCAB = CASE["prompt_token_ids"], CASE["token_ids"], 512


def engine(server, count=8, prompt=PROMPT, call=infer, **values):
    given = {"input_ids": prompt, "input_lengths": len(prompt), "request_output_len": count}
    return call(server, "tensorrt_llm", **given | {"exclude_input_in_output": True} | values)


def beams(outputs, row=0):
    return [
        ids[:size].tolist()
        for ids, size in zip(outputs["output_ids"][row], outputs["sequence_length"][row], strict=True)
    ]


def word_list(*words):
    ids, ends = [token for word in words for token in word], np.cumsum(list(map(len, words))).tolist()
    return [ids, ends + [-1] * (len(ids) - len(ends))]


def decoded(server, ids):
    return Tokenizer.from_file(str(server.folder / "tokenizer.json")).decode(ids)


def test_the_default_is_greedy_and_starts_with_the_prompt(tiny_server):
    for model in ("ensemble", "tensorrt_llm_bls"):
        outputs = infer(
            tiny_server, model, text_input=CASE["prompt"], max_tokens=32, temperature=5.0, top_k=0, top_p=0.0
        )
        assert list(outputs) == ["text_output"] and texts(outputs) == [CASE["prompt"] + CASE["text"]]
    outputs = infer(tiny_server, "tensorrt_llm", input_ids=[*PROMPT, 0, 0], input_lengths=7, request_output_len=5)
    assert outputs["output_ids"].tolist() == [[PROMPT + GREEDY[:5]]] and outputs["sequence_length"].tolist() == [[12]]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"runtime_top_k": 40}, {"top_k": 40, "seed": 0}),
        ({"runtime_top_p": 0.75, "temperature": 2.0, "seed": 7}, {"top_p": 0.75, "temperature": 2, "seed": 7}),
        ({"runtime_top_p": 1.0, "random_seed": 2**63 - 1}, {"seed": 2**63 - 1}),
        (
            {"runtime_top_p": 1.0, "temperature": 3.0, "runtime_top_p_decay": 0.5, "runtime_top_p_min": 0.25},
            {"temperature": 3, "top_p_decay": 0.5, "top_p_min": 0.25, "seed": 0},
        ),
        ({"presence_penalty": -2.0, "frequency_penalty": -2.0}, {"presence_penalty": -2, "frequency_penalty": -2}),
        ({"repetition_penalty": 0.25}, {"repetition_penalty": 0.25}),
    ],
)
def test_sampling_is_that_of_the_native_service(tiny_server, theirs, ours):
    ours = ours | ({} if "seed" in ours else {"temperature": 0, "penalty_mode": "all"})
    wanted = tokens([tiny_server.stub.Generate(ask(PROMPT, max_tokens=12, ignore_eos=True, **ours))])
    assert beams(engine(tiny_server, 12, **theirs)) == [wanted] != [GREEDY[:12]]


@pytest.mark.parametrize("stream", [False, True])
def test_the_end_token_is_left_out_and_a_stop_word_is_kept(tiny_server, stream):
    def output(**values):
        responses = engine(tiny_server, call=streamed, streaming=stream, **values)
        return [token for outputs in responses for token in beams(outputs)[0]]

    assert output(end_id=GREEDY[3]) == GREEDY[:3]
    assert output(end_id=GREEDY[3], min_tokens=4)[:4] not in (GREEDY[:3], GREEDY[:4])
    assert output(end_id=GREEDY[0])[0] != GREEDY[0]  # min_tokens is 1
    assert output(stop_words_list=word_list([GREEDY[1], 5], GREEDY[3:5], [9])) == GREEDY[:5]
    assert output(stop_words_list=word_list([PROMPT[-1], GREEDY[0]])) == GREEDY[:1]


def test_only_the_text_models_end_at_the_tokenizers_end_token(tiny_server):
    bias = np.zeros((1, VOCAB), np.float32)
    bias[0, EOS] = 1000
    assert beams(engine(tiny_server, 3, embedding_bias=bias)) == [[EOS] * 3]
    asked = {"text_input": CASE["prompt"], "max_tokens": 9, "exclude_input_in_output": True}
    asked |= {"embedding_bias_words": ["</s>"], "embedding_bias_weights": [50.0], "return_num_output_tokens": True}
    outputs = infer(tiny_server, "ensemble", **asked)
    assert texts(outputs) == [" ge"] and outputs["num_output_tokens"].tolist() == [[1]]
    assert infer(tiny_server, "ensemble", **asked, end_id=-1)["num_output_tokens"].tolist() == [[9]]


def test_words_as_text_and_through_preprocessing(tiny_server):
    case = DECODING["greedy"][1]
    assert case["params"]["bad_words_ids"] == [GREEDY[:2]] == [[481, 302]]
    (wanted,) = case["outputs"]
    words = {"bad_words": ["", " ge from"], "stop_words": ["\n\n", decoded(tiny_server, wanted[5:7])]}
    text = CASE["prompt"] + decoded(tiny_server, wanted[:7])
    assert texts(infer(tiny_server, "ensemble", text_input=CASE["prompt"], max_tokens=24, **words)) == [text]

    dicts = {f"{name.upper()}_DICT": value for name, value in words.items()}
    made = infer(tiny_server, "preprocessing", QUERY=CASE["prompt"], REQUEST_OUTPUT_LEN=24, **dicts)
    assert made["INPUT_ID"].tolist() == [PROMPT] and made["BAD_WORDS_IDS"].tolist() == [[GREEDY[:2], [2, -1]]]
    names = {"input_ids": "INPUT_ID", "input_lengths": "REQUEST_INPUT_LEN", "request_output_len": "REQUEST_OUTPUT_LEN"}
    names |= {"bad_words_list": "BAD_WORDS_IDS", "stop_words_list": "STOP_WORDS_IDS", "end_id": "OUT_END_ID"}
    names |= {"embedding_bias": "EMBEDDING_BIAS", "pad_id": "OUT_PAD_ID"}
    ran = infer(tiny_server, "tensorrt_llm", **{name: made[source] for name, source in names.items()})
    shown = infer(tiny_server, "postprocessing", TOKENS_BATCH=ran["output_ids"], SEQUENCE_LENGTH=ran["sequence_length"])
    assert texts(shown, "OUTPUT") == [text]


def test_logprobs_and_logits_whole_and_a_token_at_a_time(tiny_server):
    asked = {"return_log_probs": True, "return_context_logits": True, "return_generation_logits": True}
    whole, wanted = engine(tiny_server, 6, **asked), CASE["logprobs"][:6]
    np.testing.assert_allclose(whole["output_log_probs"], [[wanted]], atol=1e-3)
    np.testing.assert_allclose(whole["cum_log_probs"], [[sum(wanted)]], atol=1e-3)
    assert (whole["context_logits"].shape, whole["generation_logits"].shape) == ((1, 7, VOCAB), (1, 1, 6, VOCAB))
    np.testing.assert_allclose(
        log_softmax(whole["generation_logits"][0, 0], 1)[range(6), GREEDY[:6]], wanted, atol=1e-3
    )
    np.testing.assert_allclose(whole["context_logits"][0, -1], whole["generation_logits"][0, 0, 0], atol=1e-3)

    parts = engine(tiny_server, 6, call=streamed, streaming=True, **asked)
    assert [beams(part) for part in parts] == [[[token]] for token in GREEDY[:6]]
    assert ["context_logits" in part for part in parts] == [True] + [False] * 5
    np.testing.assert_allclose([part["cum_log_probs"].item() for part in parts], np.cumsum(wanted), atol=1e-3)
    for name in ("output_log_probs", "generation_logits"):
        np.testing.assert_allclose(np.concatenate([part[name] for part in parts], 2), whole[name], atol=1e-3)


def test_a_draws_logprob_is_among_the_tokens_that_were_kept(tiny_server):
    asked = {"runtime_top_k": 3, "return_log_probs": True, "return_generation_logits": True}
    outputs = engine(tiny_server, 1, **asked)
    logits = outputs["generation_logits"].ravel()
    wanted = logits[outputs["output_ids"].item()] - np.logaddexp.reduce(np.sort(logits)[-3:])
    assert outputs["output_log_probs"].item() == pytest.approx(wanted, abs=1e-4)


def test_batch_rows_are_tagged_in_a_stream_and_stacked_in_one_response(tiny_server):
    batch = {
        "text_input": np.array([[CASE["prompt"]], [OTHER["prompt"]]], object),
        "max_tokens": np.int32([[32], [32]]),
    }
    parts = streamed(tiny_server, "ensemble", **batch, stream=np.ones((2, 1), bool))
    for index, case in enumerate((CASE, OTHER)):
        own = [texts(part)[0] for part in parts if part["batch_index"].item() == index]
        assert len(own) == 32 and "".join(own) == case["text"]
    assert texts(infer(tiny_server, "ensemble", **batch)) == [case["prompt"] + case["text"] for case in (CASE, OTHER)]

    made = infer(tiny_server, "preprocessing", QUERY=batch["text_input"], REQUEST_OUTPUT_LEN=np.int32([[2], [3]]))
    given = {"input_lengths": made["REQUEST_INPUT_LEN"], "request_output_len": made["REQUEST_OUTPUT_LEN"]}
    outputs = infer(tiny_server, "tensorrt_llm", input_ids=made["INPUT_ID"], **given)
    wanted = [PROMPT + GREEDY[:2] + [-1] * 5], [OTHER["prompt_token_ids"] + OTHER["token_ids"][:3]]
    assert outputs["output_ids"].tolist() == list(wanted) and outputs["batch_index"].tolist() == [[0], [1]]


def test_each_sequence_has_its_own_responses_and_its_own_stop(tiny_server):
    drawn = tiny_server.stub.Generate(ask(PROMPT, max_tokens=8, n=3, seed=5, top_k=50, ignore_eos=True)).outputs
    wanted = [list(output.token_ids) for output in drawn]
    asked = {"num_return_sequences": 3, "seed": 5, "runtime_top_k": 50, "stop_words_list": word_list(wanted[1][1:4])}
    del wanted[1][4:]
    for stream in (False, True):
        got = [[], [], []]
        for part in engine(tiny_server, call=streamed, streaming=stream, **asked):
            got[part["sequence_index"].item()] += beams(part)[0]
        assert got == wanted
    assert [beams(engine(tiny_server, **asked), row)[0] for row in range(3)] == wanted


@pytest.mark.parametrize("penalty", [0.0, 2.0])
def test_beams_are_those_of_transformers(tiny_server, penalty):
    (case,) = [
        case
        for case in DECODING["beams"]
        if case["params"].get("length_penalty") == penalty and case["params"]["early_stopping"] is True
    ]
    stops = word_list([END_OF_TURN], *([token] for token in case["params"]["stop_token_ids"]))
    asked = {"beam_width": 3, "runtime_top_k": 1, "end_id": EOS, "stop_words_list": stops, "min_tokens": 0}
    asked |= {"len_penalty": penalty} if penalty else {}
    outputs = engine(tiny_server, 14, return_log_probs=True, **asked)
    assert beams(outputs) == case["outputs"]
    np.testing.assert_allclose(outputs["output_log_probs"].sum(axis=2), outputs["cum_log_probs"], atol=1e-3)
    (last,) = engine(tiny_server, 14, call=streamed, streaming=True, num_return_sequences=2, **asked)
    assert beams(last) == case["outputs"][:2]


@pytest.mark.parametrize("name", ["num_return_sequences", "beam_width"])
def test_more_sequences_than_rows_are_refused_by_the_tensors_name(tiny_server, name):
    with pytest.raises(InferenceServerException, match=f"] {name} is 5, but max_num_seqs is 4"):
        engine(tiny_server, **{name: 5})


def test_the_ensemble_has_a_text_for_each_beam(tiny_server):
    outputs = infer(tiny_server, "ensemble", text_input=CASE["prompt"], max_tokens=14, beam_width=3)
    assert texts(outputs) == [decoded(tiny_server, PROMPT + ids) for ids in DECODING["beams"][1]["outputs"]]


def test_drafts_give_those_that_are_accepted_and_one_more_token(tiny_server):
    outputs = engine(tiny_server, 30, draft_input_ids=[*GREEDY[:1], 5, GREEDY[2]], return_perf_metrics=True)
    assert beams(outputs) == [GREEDY[:2]]
    assert (outputs["total_draft_tokens"].item(), outputs["total_accepted_draft_tokens"].item()) == (3, 1)
    assert outputs["acceptance_rate"].item() == pytest.approx(1 / 3)
    logits = engine(tiny_server, 3, runtime_top_p=1.0, seed=3, return_generation_logits=True)
    (drafts,) = beams(logits)
    # The model's own logits make any draft certain to be accepted, whatever the seed.
    outputs = engine(
        tiny_server, 30, runtime_top_p=1.0, draft_input_ids=drafts, draft_logits=logits["generation_logits"][0]
    )
    assert beams(outputs)[0][:-1] == drafts


@pytest.mark.parametrize(
    ("kind", "guide", "pattern"),
    [
        ("regex", "[a-c]{3}-[0-9]", "[a-c]{3}-[0-9]"),
        ("ebnf_grammar", 'root ::= "yes" | "no"', "yes|no"),
        ("json_schema", json.dumps({"enum": [12, 34]}), "12|34"),
        ("json", "", r"(?s)\{.*"),
    ],
)
def test_a_guide_is_followed(tiny_server, kind, guide, pattern):
    asked = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide, "exclude_input_in_output": True}
    assert re.fullmatch(pattern, texts(infer(tiny_server, "ensemble", text_input="a", max_tokens=12, **asked))[0])


def test_performance_metrics_show_the_times_and_the_reused_pages(tiny_server):
    prompt, before = list(range(477, 437, -1)), time.monotonic_ns()  # no other test has cached it
    first, second = (engine(tiny_server, 10, prompt, return_perf_metrics=True) for _ in range(2))
    pages = [[one[f"kv_cache_{kind}_blocks"].item() for kind in ("reused", "alloc_new")] for one in (first, second)]
    assert pages == [[0, 4], [2, 2]]
    stages = ("arrival", "first_scheduled", "first_token", "last_token")
    times = [before, *(first[f"{stage}_time_ns"].item() for stage in stages), second["arrival_time_ns"].item()]
    assert times == sorted(set(times))


def test_a_row_that_the_engine_refuses_ends_the_whole_call(tiny_server):
    batch = {"text_input": np.array([["a"], ["b"]], object), "max_tokens": np.int32([[400], [400]])}
    with pytest.raises(InferenceServerException, match="max_num_seqs is 4"):
        infer(tiny_server, "ensemble", **batch, num_return_sequences=np.int32([[1], [5]]))
    assert tiny_server.stats().compiles_since_ready == 0
