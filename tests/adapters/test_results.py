"""The engine with adapters, against what PEFT answered."""

import asyncio
import json
import shutil

import numpy as np
import pytest

from jaxserve import LLM, AsyncLLM, CheckpointError, InvalidInputError, SamplingParams
from jaxserve.engine import core
from jaxserve.errors import UnknownAdapterError
from jaxserve.models import load_config
from jaxserve.runner.programs import compiles_so_far
from tests.adapters.converted import write_tensorrt
from tests.checkpoints import write_json
from tests.conftest import SMOLLM
from tests.engine.conftest import preempting
from tests.references import load_reference
from tests.references.adapters import BEAMS, MODELS, NEW_TOKENS, PROMPTS, SAVED, write_for_smollm

REFERENCE = load_reference("adapters")
GREEDY = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)
NAMES = ("all", "plain", "patterns", "rslora")
SMALL = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 8, "max_lora_rank": 8, "max_loras": 2}
ONE_BUCKET = SMALL | {"max_num_seqs": 2, "max_num_batched_tokens": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return MODELS["llama"](tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def llm(folder):
    """It has more adapters than fit on the host, more there than slots, and too few pages."""
    modules = {name: SAVED / name for name in NAMES}
    with LLM(folder, **SMALL, lora_modules=modules, max_cpu_loras=3, block_size=4, kv_cache_tokens=128) as llm:
        yield llm


def errors_of(output, case):
    logprobs = [scores[token].logprob for token, scores in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.token_ids == case["token_ids"]
    return np.abs(np.subtract(logprobs, case["logprobs"]))


def check(llm, pairs, **options):
    """Each pair is an adapter's name and PEFT's answer."""
    prompts = [case["prompt_token_ids"] for _, case in pairs]
    results = llm.generate(prompts, GREEDY, adapter=[None if name == "none" else name for name, _ in pairs], **options)
    for result, (name, case) in zip(results, pairs, strict=True):
        assert errors_of(result.outputs[0], case).max() < 0.001, name
    return results


def mixed(*names):
    return [(name, REFERENCE[name][index]) for index in range(len(PROMPTS)) for name in names]


def test_adapters_and_none_share_batches_through_eviction_and_preemption(llm):
    assert len({tuple(REFERENCE[name][0]["token_ids"]) for name in ("none", *NAMES)}) == 5
    with preempting(llm):
        check(llm, mixed("none", *NAMES))


def test_beams_use_the_adapter(llm):
    results = llm.generate([PROMPTS[1]] * 2, SamplingParams(**BEAMS), adapter=list(REFERENCE["beams"]))
    assert [[beam.token_ids for beam in one.outputs] for one in results] == list(REFERENCE["beams"].values())


def test_a_grammar_waits_for_its_adapter_too(llm):
    params = SamplingParams(temperature=0, max_tokens=3, regex="(.|\n)*")
    results = llm.generate([PROMPTS[1]] * len(NAMES), params, adapter=NAMES)
    assert [one.outputs[0].token_ids for one in results] == [REFERENCE[name][1]["token_ids"][:3] for name in NAMES]


def test_prefixes_are_shared_by_content_and_loading_compiles_nothing(llm, tmp_path):
    def cached(name, content):
        (result,) = llm.generate({"prompt_token_ids": PROMPTS[0], "cache_salt": "mine"}, GREEDY, adapter=name)
        assert errors_of(result.outputs[0], REFERENCE[content][0]).max() < 0.001
        return result.num_cached_tokens

    assert [cached(None, "none"), cached("all", "all"), cached("all", "all")] == [0, 0, 36]
    compiles = compiles_so_far()
    llm.load_adapter("new", shutil.copytree(SAVED / "all", tmp_path / "copy"))
    assert cached("new", "all") == 36
    llm.load_adapter("new", SAVED / "rslora")
    assert cached("new", "rslora") == 0
    llm.unload_adapter("new")
    assert compiles_so_far() == compiles
    with pytest.raises(UnknownAdapterError, match=r"at index 1: there is no adapter named 'new'.*'rslora'"):
        llm.generate(["a", "b"], adapter=["all", "new"])


def test_chat_takes_an_adapter(llm):
    messages = [{"role": "user", "content": "the water"}]
    adapted, plain = llm.chat([messages] * 2, GREEDY, adapter=["all", None])
    (expected,) = llm.generate(adapted.prompt_token_ids, GREEDY, adapter="all")
    assert adapted.outputs[0].token_ids == expected.outputs[0].token_ids != plain.outputs[0].token_ids


def test_tensorrts_layout_gives_the_same(llm, tmp_path):
    llm.load_adapter("converted", write_tensorrt(SAVED / "all", tmp_path / "all"))
    check(llm, [("converted", REFERENCE["all"][1])])
    llm.unload_adapter("converted")


def test_phi3s_joined_projections(tmp_path):
    modules = {"joined": SAVED / "joined", "converted": write_tensorrt(SAVED / "joined", tmp_path / "converted")}
    with LLM(MODELS["phi3"](tmp_path / "phi3"), **ONE_BUCKET, lora_modules=modules) as llm:
        check(llm, [(name, REFERENCE["joined"][1]) for name in modules])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_the_language_part_of_a_vision_model(tmp_path, name):
    options = SMALL | {"max_num_batched_tokens": 64}
    with LLM(MODELS[name](tmp_path), **options, lora_modules={name: SAVED / name}) as llm:
        check(llm, mixed(name))


@pytest.mark.parametrize("kind", ["int4", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("int8", "fp8"))])
def test_over_quantised_weights(folder, kind):
    cases, modules = REFERENCE[kind], {name: SAVED / name for name in ("all", "patterns")}
    with LLM(folder, **ONE_BUCKET, quantization=kind, lora_modules=modules) as llm:
        results = llm.generate([PROMPTS[1]] * 3, GREEDY, adapter=[None, *modules])
    errors = np.array([errors_of(one.outputs[0], case) for one, case in zip(results, cases.values(), strict=True)])
    # An activation on the edge between two of FP8's values may round either way.
    assert (np.median(errors, 1) if kind == "fp8" else errors).max() < 0.001


@pytest.mark.slow
def test_speculation_changes_no_token(folder):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    options = SMALL | {"max_num_batched_tokens": 16, "max_num_seqs": 4}
    with LLM(folder, **options, lora_modules={name: SAVED / name for name in NAMES}, speculative_config=drafts) as llm:
        results = check(llm, mixed("all", "none", "plain", "rslora"))
    assert sum(one.outputs[0].num_draft_tokens for one in results[::4]) > 0


def test_a_running_request_keeps_its_adapter(folder):
    async def tokens(results):
        return [token async for result in results for token in result.outputs[0].token_ids]

    async def main():
        async with AsyncLLM(folder, **ONE_BUCKET, enable_lora=True) as llm:
            await llm.load_adapter("mine", SAVED / "all")
            old = llm.generate(
                PROMPTS[1], SamplingParams(temperature=0, max_tokens=100, ignore_eos=True), adapter="mine"
            )
            first = (await anext(old)).outputs[0].token_ids
            await llm.load_adapter("mine", SAVED / "plain")
            new = llm.generate(PROMPTS[1], GREEDY, adapter="mine")
            start = (await anext(new)).outputs[0].token_ids
            await llm.unload_adapter("mine")
            assert start + await tokens(new) == REFERENCE["plain"][1]["token_ids"]
            disturbed = first + await tokens(old)
            with pytest.raises(UnknownAdapterError):
                await anext(llm.chat([{"role": "user", "content": "a"}], adapter="mine"))
            await llm.load_adapter("again", SAVED / "all")
            alone = llm.generate(
                PROMPTS[1], SamplingParams(temperature=0, max_tokens=100, ignore_eos=True), adapter="again"
            )
            assert disturbed == await tokens(alone)
            assert disturbed[:NEW_TOKENS] == REFERENCE["all"][1]["token_ids"]

    asyncio.run(main())


def test_a_bad_adapter_fails_the_start_before_the_weights_load(folder, tmp_path, monkeypatch):
    monkeypatch.delattr(core, "start")
    dora = shutil.copytree(SAVED / "all", tmp_path / "dora")
    write_json(dora / "adapter_config.json", json.loads((dora / "adapter_config.json").read_bytes()) | {"use_dora": 1})
    with pytest.raises(CheckpointError, match="use_dora"):
        LLM(folder, lora_modules={"good": SAVED / "all", "bad": dora})


def test_an_adapter_is_not_taken_for_a_model(folder, tmp_path):
    for load in (LLM, load_config):
        with pytest.raises(CheckpointError, match=r"It is an adapter: .* lora_modules"):
            load(SAVED / "all")
    both = shutil.copytree(SAVED / "all", shutil.copytree(folder, tmp_path / "both"), dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="It is not applied"):
        load_config(both)


def test_an_engine_without_slots_says_so(folder):
    with LLM(folder) as llm:
        with pytest.raises(InvalidInputError, match="enable_lora"):
            llm.load_adapter("a", SAVED / "all")
        with pytest.raises(InvalidInputError, match="enable_lora"):
            llm.generate("a", adapter="a")


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2(tmp_path):
    (adapted,), plain = REFERENCE["smollm2"], load_reference("smollm2")["cases"][0]
    plain |= {key: plain[key][:NEW_TOKENS] for key in ("token_ids", "logprobs")}
    assert plain["prompt_token_ids"] == adapted["prompt_token_ids"] and plain["token_ids"] != adapted["token_ids"]
    modules = {"mine": write_for_smollm(tmp_path)}
    with LLM(SMOLLM, dtype="float32", kv_cache_tokens=256, max_loras=1, lora_modules=modules) as llm:
        check(llm, [("mine", adapted), ("none", plain)])
