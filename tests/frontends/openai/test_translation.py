"""What needs no server: the defaults, Aphrodite's habits, and the grammars that are put together here."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from jaxserve import CheckpointError, InvalidInputError, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.frontends.openai import guides, logprobs
from jaxserve.frontends.openai.options import OpenAIOptions
from jaxserve.frontends.openai.sampling import load_defaults, sampling_fields
from jaxserve.text import grammar
from jaxserve.text.tokenizer import load_tokenizer
from tests.checkpoints import EOS, write_tokenizer

FILE = {"temperature": 0.6, "top_p": 0.9, "top_k": None, "max_new_tokens": 50, "do_sample": True, "eos_token_id": 1}


def defaults(folder, file=FILE, **options):
    (folder / "generation_config.json").write_text(json.dumps(file, indent=1), "utf-8-sig", newline="\r\n")
    return load_defaults(EngineOptions(model=folder), OpenAIOptions(**options))


def test_defaults_come_from_the_models_file(tmp_path):
    own = defaults(tmp_path)
    assert own == ({"temperature": 0.6, "top_p": 0.9}, 50, None)
    assert sampling_fields({"temperature": None, "top_p": 1}, own) == {"temperature": 0.6, "top_p": 1}
    assert sampling_fields({"use_beam_search": True}, own) == {"use_beam_search": True}
    assert defaults(tmp_path, generation_config="vllm") == ({}, None, None)
    assert defaults(tmp_path, generation_config=str(tmp_path)).most_tokens == 50
    override = '{"temperature": 0.2, "top_p": null, "max_new_tokens": 9}'
    assert defaults(tmp_path, override_generation_config=override) == ({"temperature": 0.2}, 9, 9)


def test_wrong_defaults_and_flags_are_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"top_p must be.*--generation-config vllm"):
        defaults(tmp_path, {"top_p": 2})
    (tmp_path / "empty").mkdir()
    with pytest.raises(CheckpointError, match=r"has no generation_config\.json"):
        defaults(tmp_path, generation_config=str(tmp_path / "empty"))
    for flag, value in [
        ("override_generation_config", '{"heat": 1}'),
        ("override_generation_config", "[1]"),
        ("tool_call_parser", "pythonic"),
        ("reasoning_parser", "granite"),
        ("default_chat_template_kwargs", '{"tokenize": true}'),
    ]:
        with pytest.raises(InvalidInputError, match=flag.replace("_", "-")):
            defaults(tmp_path, **{flag: value})


def test_aphrodites_habits(tmp_path):
    def params(**body):
        return SamplingParams(**sampling_fields(body, defaults(tmp_path)))

    assert not params(min_p=0.1, tfs=1, top_a=0).min_p_last and params(min_p=0.1, tfs=0.9).min_p_last
    assert params(mirostat_mode=2, top_k=40, temperature=1) == SamplingParams(mirostat_mode=2)
    assert params(dry_sequence_breakers='["\\n", ":"]').dry_sequence_breakers == ("\n", ":")
    assert [params(temperature=value).temperature for value in (0, 1e-4, 5)] == [0, 0.01, 5]


@pytest.fixture(scope="module", params=["tags are tokens", "tags are text"])
def tokenizer(request, tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("tags"))
    if request.param == "tags are tokens":
        backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_tokens(["<think>", "</think>", "<call>", "</call>"])
        backend.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


def accepted(tokenizer, body, thinking, texts):
    ((field, value),) = guides.guide_fields(guides.asked_guide(body, tokenizer), thinking, tokenizer).items()
    vocabulary = LLTokenizer(tokenizer.definition(), eos_token=EOS)

    def accepts(text):
        matcher = LLMatcher(vocabulary, grammar.translated(field, value), log_level=0)
        ids = [*tokenizer.encode(text, add_special_tokens=False), EOS]
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in ids)

    return list(map(accepts, texts))


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ({"guided_json": {"type": "array", "items": {"const": "é"}}}, '[ "é"]'),
        ({"guided_regex": "a/[}]"}, "a/}"),
        ({"guided_choice": ["yes", "no"]}, "no"),
        ({"guided_grammar": 'root ::= "a" text\ntext ::= "b"+'}, "abb"),
    ],
)
def test_a_grammar_holds_after_the_reasoning(tokenizer, body, answer):
    texts = [f"<think>Hm.\n</think>\n\n{answer}", answer, f"Hm.</think>{answer}", "<think>Hm.</think>Hm.", "<think>"]
    assert accepted(tokenizer, body, "tagged", texts) == [True, True, False, False, False]
    assert accepted(tokenizer, body, "always", texts) == [True, False, True, False, False]


def test_tgis_form_of_a_schema_allows_no_other_property(tokenizer):
    schema, texts = {"type": "object", "properties": {"a": {"const": 1}}}, ['{"a": 1}', '{"a": 2}', '{"b": 1}']
    for kind, value in [("json", schema), ("json_object", json.dumps(schema)), ("json_schema", {"schema": schema})]:
        body = {"response_format": {"type": kind, "value": value}}
        assert accepted(tokenizer, body, "never", texts) == [True, False, False]


def test_a_structural_tag_confines_what_follows_a_trigger(tokenizer):
    structures = [
        {"begin": "<call>", "schema": {"type": "boolean"}, "end": "</call>"},
        {"begin": "<f=add>", "schema": {"type": "array"}, "end": "</f>"},
        {"begin": "<f=not>", "schema": {"type": "null"}, "end": ""},
    ]
    tag = {"type": "structural_tag", "structures": structures, "triggers": ["<call>", "<f="]}
    texts = ["free", "a <call>true</call> b <f=add>[1]</f><f=not>null", "<call>1</call>", "<f=add>null</f>", "<f=x>"]
    for body in ({"response_format": tag}, {"structured_outputs": {"structural_tag": json.dumps(tag)}}):
        assert accepted(tokenizer, body, "never", texts) == [True, True, False, False, False]


def test_offsets_and_bytes_with_byte_fallback(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, sentencepiece=True))
    text, names = "the € of", logprobs.Names(tokenizer, as_ids=False)
    ids = tokenizer.encode(text)  # <s>, " the", " ", three bytes, " of"
    assert logprobs.prompt_offsets(tokenizer, text, add_special_tokens=True) == [0, 0, 3, 4, 4, 4, 5]
    assert list(map(logprobs.Offsets(tokenizer, (), 0, skip_special_tokens=True).of, ids)) == [0, 0, 3, 4, 4, 4, 5]
    assert bytes(byte for token in ids[1:] for byte in names.bytes(token)).decode() == " " + text
