"""Tiny Whispers and T5s through `LLM`, against transformers' recorded answers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy import special

from jaxserve import LLM, SamplingParams
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.models.seq2seq import loading, t5
from tests.checkpoints import write_json
from tests.references import load_reference
from tests.seq2seq.checkpoints import (
    BANNED,
    BANNED_FIRST,
    DE,
    MODELS,
    RATE,
    START,
    encoded,
    sound,
    write_t5,
    write_whisper,
)
from tests.seq2seq.conftest import SMALL

REFERENCE = load_reference("seq2seq")
GREEDY = SamplingParams(temperature=0, max_tokens=24, logprobs=0)
MAIN = ["whisper80", "t5_gated"]


def heard(samples):
    return {"multi_modal_data": {"audio": (samples, RATE)}}


def prompts(name):
    return REFERENCE[name]["given"] or [heard(sound(seed, seconds)) for seed, seconds in enumerate([1.5, 2, 0.3])]


def apart(prompt, ids):
    return {"encoder_prompt": prompt, "decoder_prompt": {"prompt_token_ids": ids}}


def assert_equal(result, case):
    output = result.outputs[0]
    assert (result.encoder_prompt_token_ids, result.prompt_token_ids) == (case["encoder"], case["prompt"])
    assert (output.token_ids, output.text) == (case["tokens"], case["text"])
    logprobs = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
    np.testing.assert_allclose(logprobs, case["logprobs"], atol=0.001, rtol=0)


def all_logprobs(llm, givens, cases):
    texts = [apart(given, (case["prompt"] + case["tokens"])[:-1]) for given, case in zip(givens, cases, strict=False)]
    results = llm.generate(texts, SamplingParams(max_tokens=1, temperature=0, prompt_logits=True))
    return special.log_softmax(np.concatenate([result.prompt_logits for result in results]), axis=1)


def error_in(dtype, name, givens, cases, attention, **options):
    """Against our own float32, which the other tests hold to transformers'."""
    found = []
    for kind in ("float32", dtype):
        with LLM(name, dtype=kind, max_num_seqs=4, max_num_batched_tokens=32, **options) as llm:
            found.append(all_logprobs(llm, givens, cases))
    assert llm._engine.info.attention == attention
    return np.sqrt(np.mean((found[0] - found[1]) ** 2))


@pytest.mark.parametrize("name", [*MAIN, "whisper128", pytest.param("t5_tied", marks=pytest.mark.slow)])
def test_a_batch_equals_transformers_though_it_is_preempted(engines, name):
    llm = engines(name)
    before = llm._engine.stats().preemptions
    givens, cases = prompts(name), REFERENCE[name]["cases"]
    if name.startswith("t5"):  # a longer row, since two of the others would fit
        longer = REFERENCE[name]["apart"]
        givens, cases = [apart(givens[1], longer["prompt"]), *givens], [longer, *cases]
    for result, case in zip(llm.generate(givens, GREEDY), cases, strict=True):
        assert_equal(result, case)
    assert llm._engine.stats().preemptions > before


@pytest.mark.parametrize("name", MAIN)
def test_a_prefix_is_reused_only_with_the_same_encoder_input(engines, name):
    llm, case, given = engines(name), REFERENCE[name]["apart"], prompts(name)
    own = given[name == "t5_gated"]
    first, other, again = (llm.generate(apart(one, case["prompt"]), GREEDY)[0] for one in (own, given[2], own))
    assert_equal(first, case)
    assert other.num_cached_tokens == 0 and other.outputs[0].token_ids != case["tokens"]
    assert again.num_cached_tokens > 0
    assert_equal(again, case)


@pytest.mark.parametrize("name", ["whisper80", pytest.param("t5_gated", marks=pytest.mark.slow)])
def test_beams_equal_transformers_and_samples_share_the_encoders_output(engines, name):
    llm, prompt = engines(name), prompts(name)[1]
    (result,) = llm.generate(prompt, SamplingParams(use_beam_search=True, best_of=3, max_tokens=10))
    assert result.prompt_token_ids + result.outputs[0].token_ids == REFERENCE[name]["beams"]
    (result,) = llm.generate(prompt, SamplingParams(n=3, temperature=0, max_tokens=10))
    assert [output.token_ids for output in result.outputs] == [REFERENCE[name]["cases"][1]["tokens"][:10]] * 3


@pytest.mark.parametrize("rare", [{}, {"no_repeat_ngram_size": 30}], ids=["sampler", "pipeline"])
def test_whisper_bans_some_tokens_always_and_others_at_first(engines, rare):
    always, at_first = BANNED[0], BANNED_FIRST[1]
    params = SamplingParams(temperature=0, max_tokens=3, logit_bias={always: 100, at_first: 50}, **rare)
    first, *rest = engines("whisper80").generate(heard(sound(0)), params)[0].outputs[0].token_ids
    assert first not in (always, at_first) and rest == [at_first] * 2


def test_every_form_of_a_prompt_gives_the_same(engines):
    case, text = REFERENCE["whisper80"]["cases"][0], "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    assert case["prompt"][:2] == [START, DE]
    forms = [
        heard(sound(0)) | {"prompt": text, "cache_salt": "a"},
        {"prompt": "", "multi_modal_data": {"audio": [encoded(sound(0), subtype="FLOAT")]}},
        {"encoder_prompt": heard(sound(0)) | {"prompt": ""}, "decoder_prompt": text},
        apart({"multi_modal_data": {"audio": sound(0)}}, case["prompt"][1:]),
    ]
    for result in engines("whisper80").generate(forms, GREEDY):
        assert_equal(result, case)
    case, text = REFERENCE["t5_gated"]["cases"][0], prompts("t5_gated")[0]
    forms = [case["encoder"], {"prompt": text}, {"encoder_prompt": text, "decoder_prompt": None}, apart(text, [0])]
    for result in engines("t5_gated").generate(forms, GREEDY):
        assert_equal(result, case)
    cut = SamplingParams(temperature=0, max_tokens=24, logprobs=0, truncate_prompt_tokens=len(case["encoder"]))
    assert_equal(engines("t5_gated").generate([7] * 100 + case["encoder"], cut)[0], case)


@pytest.mark.parametrize(
    ("name", "prompt", "message"),
    [
        ("whisper80", "hello", "needs audio"),
        ("whisper80", heard(sound(0, 2.01)), "longer than the 2 s.*LLM.transcribe"),
        ("whisper80", {"multi_modal_data": {"image": b""}}, "multi_modal_data"),
        ("whisper80", {"multi_modal_data": {"audio": [b"a", b"b"]}}, "one audio"),
        ("whisper80", {"encoder_prompt": heard(sound(0)) | {"prompt": "a"}}, "in decoder_prompt"),
        ("whisper80", heard(sound(0)) | {"prompt_token_ids": [START] * 48}, "48 tokens"),
        ("t5_gated", heard(sound(0)) | {"prompt": "a"}, "reads only text"),
        ("t5_gated", "", "not empty"),
        ("t5_gated", [5] * 49, "49 tokens, but the encoder takes 1 to 48"),
        ("t5_gated", [5, 512], "each token id"),
        ("t5_gated", [5, 1.5], "list of token ids"),
        ("t5_gated", apart("a", [-1]), "each token id of decoder_prompt"),
        ("t5_gated", {"decoder_prompt": "a"}, "encoder_prompt"),
        ("t5_gated", {"prompt": "a", "prompt_token_ids": [5]}, "keys"),
    ],
)
def test_bad_prompts_are_refused(engines, name, prompt, message):
    with pytest.raises(InvalidInputError, match=message):
        engines(name).generate([prompt], GREEDY)


def test_t5_refuses_a_grammar(engines):
    with pytest.raises(InvalidInputError, match="json_object is not supported with T5"):
        engines("t5_gated").generate("a", SamplingParams(json_object=True))


@pytest.mark.parametrize(
    "option",
    [
        {"quantization": "int8"},
        {"max_attention_window_size": 8},
        {"max_model_len": 49},
        {"enable_lora": True},
        {"gpu_weights_percent": 0.5},
        {"max_prompt_embedding_table_size": 4},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_that_cannot_apply_are_refused(folders, option):
    with pytest.raises(InvalidInputError, match=next(iter(option))):
        LLM(folders("whisper80"), skip_tokenizer_init=True, **option)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        ({"feed_forward_proj": "gated-mish"}, "feed_forward_proj"),
        ({"num_layers": 2}, "does not use"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised"),
    ],
)
def test_checkpoints_that_would_run_wrongly_are_refused(tmp_path, change, message):
    path = write_t5(tmp_path) / "config.json"
    write_json(path, json.loads(path.read_bytes()) | change)
    with pytest.raises(CheckpointError, match=message):
        loading.open_model(tmp_path)


def test_a_t5_that_transformers_5_saved_keeps_its_head_and_scale(tmp_path):
    path = write_t5(tmp_path) / "config.json"
    write_json(path, json.loads(path.read_bytes()) | {"tie_word_embeddings": True, "scale_decoder_outputs": False})
    unread = loading.open_model(tmp_path)
    assert unread.config.output_scale == 1 and "head" in unread.layout


def test_a_fine_tunes_own_language_opens_its_prompt(tmp_path):
    path = write_whisper(tmp_path) / "generation_config.json"
    write_json(path, json.loads(path.read_bytes()) | {"language": "german", "task": "translate"})
    assert loading.load_config(tmp_path).encoder_info.settings["opening"] == [START, DE, DE + 2]


def test_t5s_buckets_are_transformers():
    assert [t5.buckets(32, 128, both_ways=both).tolist() for both in (False, True)] == REFERENCE["buckets"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
def test_dummy_weights_need_only_the_configuration(tmp_path, name):
    (MODELS[name](tmp_path) / "model.safetensors").unlink()
    with LLM(tmp_path, load_format="dummy", **SMALL) as llm:
        (result,) = llm.generate(prompts(name)[0], SamplingParams(max_tokens=3, ignore_eos=True))
    assert result.outputs[0].finish_reason == "length"


ON_EACH = [pytest.param("xla", marks=pytest.mark.slow), pytest.param("hopper", marks=pytest.mark.hopper)]


@pytest.mark.parametrize("attention", ON_EACH)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", MAIN)
def test_16_bits_are_about_as_close_as_transformers(folders, name, dtype, attention):
    options = {"kv_cache_tokens": 1024} | ({"attention_backend": "xla"} if attention == "xla" else {})
    error = error_in(dtype, folders(name), prompts(name), REFERENCE[name]["cases"], attention, **options)
    assert 0 < error <= 1.5 * REFERENCE[name]["errors"][dtype]


@pytest.mark.slow
def test_t5_in_float16_survives_values_past_its_range(tmp_path):
    tensors = load_file(write_t5(tmp_path) / "model.safetensors")
    save_file({name: x * 300 if ".wi_" in name else x for name, x in tensors.items()}, tmp_path / "model.safetensors")
    options = {"kv_cache_tokens": 1024, "attention_backend": "xla"}
    error = error_in("float16", tmp_path, prompts("t5_gated"), REFERENCE["t5_gated"]["cases"], "xla", **options)
    assert error < 0.05  # false for NaN too
