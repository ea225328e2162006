"""Guided output through the whole engine, judged by `jsonschema`, `re` and `json`."""

import asyncio
import json
import re
import threading
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from jaxserve import LLM, AsyncLLM, GenerationError, InvalidInputError, SamplingParams
from jaxserve.engine import grammars
from jaxserve.text.tokenizer import load_tokenizer
from tests.checkpoints import END_OF_TURN, EOS
from tests.engine.conftest import SMALL, preempting
from tests.models.dense import dense_logits
from tests.references import load_reference

CASE = load_reference("tiny")["cases"][0]
PROMPT = CASE["prompt_token_ids"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["é", None]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_pattern": " "},
}
SUMS = 'root ::= term ("+" term){1,2}\nterm ::= [0-9] | "(" [a-c] ")"\n'
GUIDES = [
    ({"json_schema": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    (
        {"json_object": True, "logit_bias": {3 + ord(c): 9 for c in '}":'}},
        lambda text: isinstance(json.loads(text), dict),
    ),
    ({"regex": r"\d{3}-[€😀]{2}( the)?"}, re.compile(r"\d{3}-[€😀]{2}( the)?").fullmatch),
    ({"choice": ["yes", 'no "way"', "yes, 😀"]}, {"yes", 'no "way"', "yes, 😀"}.__contains__),
    ({"grammar": SUMS}, re.compile(r"(\d|\([a-c]\))(\+(\d|\([a-c]\))){1,2}").fullmatch),
    ({"grammar": 'start: "<" INT ">"\nINT: /[0-9]{1,3}/'}, re.compile(r"<\d{1,3}>").fullmatch),
]


def test_every_output_validates_beside_plain_ones_under_preemption(crowded_llm):
    kinds = [({}, 0), ({"typical_p": 0.9}, 1), ({"n": 2, "presence_penalty": 0.5}, 2)]
    params = [SamplingParams(max_tokens=60, seed=seed, **guide, **more) for guide, _ in GUIDES for more, seed in kinds]
    params = [replace(one, max_tokens=36) if one.n > 1 else one for one in params]
    with preempting(crowded_llm):
        plain, *results = crowded_llm.generate([PROMPT] * 19, [SamplingParams(temperature=0, max_tokens=32), *params])
    assert plain.outputs[0].token_ids == CASE["token_ids"]
    for index, (guide, validates) in enumerate(GUIDES):
        outputs = [output for result in results[3 * index : 3 * index + 3] for output in result.outputs]
        assert {output.finish_reason for output in outputs} - {"length"} == {"stop"}, guide
        assert all(validates(output.text) for output in outputs if output.finish_reason == "stop"), guide
    for one, result in zip(params[:3], results, strict=False):  # alone, it is never preempted
        assert crowded_llm.generate(PROMPT, one)[0].outputs[0].token_ids == result.outputs[0].token_ids


def test_the_best_allowed_token_is_chosen_and_logprobs_stay_the_models(tiny_llm, tiny_folder):
    tokenizer = load_tokenizer(tiny_folder)
    allowed = [token for token in range(3, 500) if re.fullmatch("[a-m ]+", tokenizer.token_text(token))]
    (output,) = tiny_llm.generate(PROMPT, SamplingParams(temperature=0, regex="[a-m ]{99}", logprobs=0))[0].outputs
    logits = dense_logits(tiny_folder, PROMPT + output.token_ids)[len(PROMPT) - 1 : -1]
    assert output.token_ids == np.take(allowed, logits[:, allowed].argmax(axis=1)).tolist()
    assert max(at[token].rank for at, token in zip(output.logprobs, output.token_ids, strict=True)) > 1


def test_beams_follow_the_grammar(crowded_llm):
    params = SamplingParams(use_beam_search=True, n=3, regex="a[0-9]{2}x|b[c-f]{2}y|zq")
    outputs = crowded_llm.generate(PROMPT, params)[0].outputs
    assert len({tuple(output.token_ids) for output in outputs}) == 3
    assert all(re.fullmatch(params.regex, output.text) and output.finish_reason == "stop" for output in outputs)


def test_an_end_token_comes_only_where_the_grammar_may_end(tiny_llm):
    digit = 3 + ord("7")
    for end in (EOS, END_OF_TURN, digit):
        params = SamplingParams(regex="[0-9]{3,9}", seed=0, logit_bias={end: 50}, stop_token_ids=[digit])
        (output,) = tiny_llm.generate(PROMPT, params)[0].outputs
        assert re.fullmatch(r"[0-689]{3}", output.text) and output.token_ids[3:] == [end]


def test_a_stop_string_does_not_cut_a_valid_output_short(tiny_llm):
    (output,) = tiny_llm.generate(
        PROMPT, SamplingParams(regex="a,b(,c)*", stop=",", logit_bias={EOS: -50, END_OF_TURN: -50})
    )[0].outputs
    assert (output.text, output.stop_reason) == ("a,b", ",")


def test_a_grammar_that_fails_as_it_runs_ends_only_its_request(tiny_llm, caplog):
    params = [
        SamplingParams(grammar="start: <|nonesuch|>"),
        SamplingParams(choice=["a"], min_tokens=3),
        SamplingParams(grammar='start: "a" loop\nloop: loop'),
        SamplingParams(choice=["a"]),
    ]
    results = tiny_llm.generate([PROMPT] * 4, params)
    assert [result.outputs[0].finish_reason for result in results] == ["error", "error", "error", "stop"]
    assert re.search("grammar cannot be used: .*nonesuch", caplog.text) and "every token was ruled out" in caplog.text


def test_masks_made_in_threads_give_each_request_what_it_gets_alone(tiny_llm, pooled):
    long = [{"regex": "[a-m ]{99}"}, {"regex": "[0-9]{99}", "stop_token_ids": [3 + ord("7")]}]
    fields = [*long, {}, {"grammar": 'start: "a" "b" "c" loop\nloop: loop'}, *long, {"json_schema": SCHEMA}]
    params = [SamplingParams(max_tokens=12, seed=seed, **one) for seed, one in enumerate(fields)]
    alone = [tiny_llm.generate([5, 6], one)[0].outputs[0] for one in params]
    assert not pooled and alone[3].finish_reason == "error" and alone[3].token_ids
    together = [result.outputs[0] for result in tiny_llm.generate([[5, 6]] * len(params), params)]
    assert [(one.token_ids, one.finish_reason) for one in together] == [
        (one.token_ids, one.finish_reason) for one in alone
    ]
    assert re.fullmatch("[a-m ]+", together[4].text) and re.fullmatch("[0-689]+", together[5].text)
    assert max(map(len, pooled)) == 6


@pytest.mark.parametrize(
    ("regex", "seconds", "count", "copies", "threads"),
    [("[b-y]{97}", 60, 8, 4, True), ("[b-y]{98}", 0, 8, 1, False), ("[b-y]{99}", 60, 3, 4, False)],
    ids=["cheap", "dear", "few masks"],
)
def test_threads_need_enough_masks_and_copies_of_the_grammar(
    tiny_llm, pooled, monkeypatch, regex, seconds, count, copies, threads
):
    made = []

    def counting(*arguments, make=grammars._matcher):
        made.append(arguments)
        return make(*arguments)

    monkeypatch.setattr(grammars, "_matcher", counting)
    monkeypatch.setattr(grammars, "_COPY_SECONDS", seconds)
    results = tiny_llm.generate([[5, 6]] * count, SamplingParams(regex=regex, max_tokens=4))
    assert all(re.fullmatch("[b-y]+", result.outputs[0].text) for result in results)
    assert (len(made), bool(pooled)) == (copies, threads)


def test_beams_share_a_copy_so_threads_wait_for_as_many_other_masks(tiny_llm, pooled):
    beams = SamplingParams(use_beam_search=True, n=4, regex="[c-x]{99}", max_tokens=6)
    other = SamplingParams(regex="[0-8]{99}", max_tokens=6)
    alone = [output.token_ids for output in tiny_llm.generate([5, 6], beams)[0].outputs]
    tiny_llm.generate([5, 6], other)  # so that neither waits for its grammar
    for count, threads in [(2, False), (4, True)]:
        result, *_ = tiny_llm.generate([[5, 6]] * (1 + count), [beams] + [other] * count)
        assert [output.token_ids for output in result.outputs] == alone
        assert bool(pooled) == threads


def test_others_run_while_a_grammar_compiles_and_it_compiles_once(tiny_folder, monkeypatch):
    may_finish, compiled = threading.Event(), []

    def slowly(*arguments, compile=grammars._compile):
        compiled.append(may_finish.wait(60))
        return compile(*arguments)

    async def text(llm, **fields):
        return "".join([part.outputs[0].text async for part in llm.generate(PROMPT, SamplingParams(**fields))])

    async def main():
        async with AsyncLLM(tiny_folder, **SMALL | {"max_num_batched_tokens": 2}) as llm:
            guided = [asyncio.create_task(text(llm, choice=["zq"], temperature=0)) for _ in range(3)]
            while (await llm._client.stats()).waiting_requests < 3:
                await asyncio.sleep(0.01)
            guided.pop().cancel()
            assert await text(llm, temperature=0, max_tokens=32) == CASE["text"]
            may_finish.set()
            assert await asyncio.gather(*guided) == ["zq", "zq"] and compiled == [True]
            with pytest.raises(GenerationError, match="nonesuch"):
                await text(llm, grammar="start: <|nonesuch|>")
            assert (await llm._client.stats()).waiting_requests == 0

    monkeypatch.setattr(grammars, "_compile", slowly)
    asyncio.run(main())


def test_a_file_with_a_bom_and_crlf_gives_the_same_output(tiny_llm):
    for field, text in (("grammar", SUMS), ("json_schema", json.dumps(SCHEMA, indent=1))):
        params = [SamplingParams(seed=0, **{field: one}) for one in (text, "\ufeff" + text.replace("\n", "\r\n"))]
        clean, saved = tiny_llm.generate([PROMPT] * 2, params)
        assert clean.outputs == saved.outputs


def chained(rule, count=3000):
    return "".join(rule.format(index, index + 1) for index in range(count))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"regex": "(?=a)b"}, "regex cannot be used: .*look-around"),
        ({"regex": r"[^\s\S]"}, "no text matches it"),
        ({"regex": "a" * 200_000}, "regex must be a string of 1 to 131072 characters"),
        ({"json_schema": "{"}, "json_schema cannot be used: Expecting property name"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "Unimplemented keys"),
        ({"json_schema": {"const": float("nan")}}, "only JSON's values"),
        ({"grammar": "root ::= nothing\x1b"}, r"grammar cannot be used: .*\\x1b"),
        ({"grammar": "start: r0\n" + chained('r{}: r{} "a"\n') + 'r3000: "b"'}, "nested too deeply"),
        ({"grammar": "root ::= r0\n" + chained('r{} ::= "a" r{}\n', 6000) + 'r6000 ::= "b"'}, "more than 1 s"),
        ({"grammar": "start: <|im_end|>", "stop": "a"}, "stop cannot be used with a grammar that names tokens"),
        ({"choice": []}, "choice must be a list of strings"),
        ({"choice": "yes"}, "choice must be a list"),
        ({"regex": "a", "json_object": True}, "regex cannot be given with json_object"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot be used with regex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused_with_the_reason(tiny_llm, fields, reason):
    with pytest.raises(InvalidInputError, match=reason):
        tiny_llm.generate(PROMPT, SamplingParams(**fields))


def test_a_grammar_needs_a_tokenizer(tiny_folder):
    with (
        LLM(tiny_folder, **SMALL, skip_tokenizer_init=True) as llm,
        pytest.raises(ValueError, match="regex needs a tok"),
    ):
        llm.generate(PROMPT, SamplingParams(regex="a"))
