"""Images and soft prompts through `LLM`, against transformers' recorded answers."""

import asyncio
import base64
import io
import threading
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LLM, AsyncLLM, SamplingParams
from jaxserve.media import images
from tests.checkpoints import write_tiny_llama
from tests.engine.conftest import preempting
from tests.models.stepping import relative_error
from tests.references import load_reference, vision
from tests.references.vision import CASES, SOFT_IDS, prompt_of
from tests.vision_checkpoints import IMAGE, MODELS, picture, write_tiny_vision

GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
# A tile has 9 or 16 tokens, so each straddles chunks and pages. The cache holds the longest request and little more.
CROWDED = {"dtype": "float32", "block_size": 4, "max_num_batched_tokens": 8, "max_num_seqs": 4}
CROWDED |= {"kv_cache_tokens": 232, "max_num_images": 3, "max_prompt_embedding_table_size": 16}
ROOMY = {"kv_cache_tokens": 512, "max_num_batched_tokens": 32, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_vision(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **CROWDED) as llm:
        yield llm


@pytest.fixture(scope="module")
def answers():
    return load_reference("vision")["smolvlm"]


def assert_equal(results, cases):
    for result, case in zip(results, cases, strict=True):
        assert result.prompt_token_ids == case.get("prompt_token_ids", result.prompt_token_ids)
        for output in result.outputs:
            assert output.token_ids == case["token_ids"]
            ours = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
            np.testing.assert_allclose(ours, case["logprobs"], atol=0.001, rtol=0)


def as_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def soft_prompt():
    return {"prompt_token_ids": SOFT_IDS, "prompt_embedding_table": vision.table()}


def test_images_text_and_soft_prompts_run_together_and_outlive_preemption(llm, answers):
    first, second, text = map(prompt_of, CASES)
    cases = [answers["cases"][0], answers["soft"], *answers["cases"][:0:-1]]
    assert_equal(llm.generate([first, soft_prompt(), text, second], GREEDY), cases)
    with preempting(llm):  # salts keep them from sharing pages
        results = llm.generate([first | {"cache_salt": salt} for salt in "abc"], replace(GREEDY, max_tokens=140))
    undisturbed, *others = (result.outputs[0].token_ids for result in results)
    assert undisturbed[:16] == cases[0]["token_ids"]
    assert others == [undisturbed] * 2


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n == "llava" else pytest.mark.slow) for n in MODELS])
def test_each_model_equals_transformers_with_drafts(tmp_path, name):
    answers = load_reference("vision")[name]
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    options = CROWDED | {"speculative_config": drafts}
    with LLM(write_tiny_vision(tmp_path, name), **options) as llm:
        results = llm.generate([*map(prompt_of, CASES), soft_prompt()], GREEDY) + llm.chat(
            vision.conversation(), GREEDY
        )
    assert_equal(results, [*answers["cases"], answers["soft"], answers["chat"]])
    assert sum(result.outputs[0].num_draft_tokens for result in results) > 0


def test_every_kind_of_image_part_gives_transformers_chat(llm, answers):
    parts = [as_url, lambda image: {"type": "image_pil", "image_pil": image}]
    conversations = [vision.conversation(), *map(vision.conversation, parts)]
    conversations[1][1]["content"] = "water"  # the template prints nothing for a string
    assert_equal(llm.chat(conversations, GREEDY), [answers["chat"]] * 3)


def test_ids_may_have_one_placeholder_an_image_or_all(llm, answers):
    case, data = answers["cases"][0], {"multi_modal_data": {"image": np.asarray(picture(0))}}
    ids = [llm._tokenizer.encode(CASES[0][0]), case["prompt_token_ids"]]
    assert [each.count(IMAGE) for each in ids] == [1, 45]
    assert_equal(llm.generate([{"prompt_token_ids": each} | data for each in ids], GREEDY), [case] * 2)


def test_the_choices_of_a_group_share_an_image(llm, answers):
    params = SamplingParams(n=3, top_k=1, max_tokens=16, ignore_eos=True, logprobs=0)
    results = llm.generate(prompt_of(CASES[0]) | {"cache_salt": "group"}, params)
    assert len(results[0].outputs) == 3
    assert_equal(results, answers["cases"][:1])


def test_only_equal_content_hits_the_prefix_cache(llm):
    def run(salt, **media):
        ids = [0, *[300] * 7, *([IMAGE] if "multi_modal_data" in media else range(512, 517)), *[301] * 8]
        (result,) = llm.generate({"prompt_token_ids": ids, "cache_salt": salt} | media, GREEDY)
        return result.num_cached_tokens, result.outputs[0].cumulative_logprob

    image, table = np.array(picture(0, 94, 94)), vision.table()
    touched, other = image.copy(), table.copy()
    touched[0, 0], other[0, 0] = 255 - image[0, 0], 5
    for first, changed in (
        ({"multi_modal_data": {"image": image}}, {"multi_modal_data": {"image": touched}}),
        ({"prompt_embedding_table": table}, {"prompt_embedding_table": other}),
    ):
        salt = next(iter(first))
        (cold, score), (warm, again), (hit, own) = run(salt, **first), run(salt, **first), run(salt, **changed)
        assert (cold, hit) == (0, 8)
        assert warm >= 20
        assert again == pytest.approx(score, abs=0.001)
        assert own == pytest.approx(run(salt + "apart", **changed)[1], abs=0.001)
        assert own != pytest.approx(score, abs=0.002)


def test_a_plain_llama_reads_its_own_embeddings_as_their_tokens(tmp_path):
    case = load_reference("tiny")["cases"][1]
    ids, folder = case["prompt_token_ids"], write_tiny_llama(tmp_path)
    rows = load_file(folder / "model.safetensors")["model.embed_tokens.weight"][ids]
    prompts = [{"prompt_embeds": jnp.asarray(rows)}]
    prompts += [{"prompt_token_ids": [ids[0], 513, 512, *ids[3:]], "prompt_embedding_table": rows[[2, 1]]}]
    with LLM(folder, **CROWDED | {"max_num_images": None}) as llm:
        results = llm.generate(prompts, GREEDY)
    assert_equal(results, [{key: case[key][:16] for key in ("token_ids", "logprobs")}] * 2)
    assert results[1].prompt_token_ids == [ids[0], 511, 511, *ids[3:]]


@pytest.mark.slow
def test_the_language_part_may_be_streamed(folder, answers):
    with LLM(folder, **CROWDED, gpu_weights_percent=0.5) as llm:
        assert_equal(llm.generate(prompt_of(CASES[0]), GREEDY), answers["cases"][:1])


@pytest.mark.slow
def test_nothing_compiles_after_warm_up(folder, answers):
    with LLM(folder, **CROWDED | {"max_num_batched_tokens": 64}) as llm:
        llm._engine.warm_up()
        results = llm.generate([*map(prompt_of, CASES), soft_prompt()], GREEDY)
        assert llm._engine.stats().compiles_since_ready == 0
    assert_equal(results, [*answers["cases"], answers["soft"]])


@pytest.mark.slow
def test_async_llm_decodes_off_its_loop(folder, answers, monkeypatch):
    threads, read = set(), images.read_image
    monkeypatch.setattr(images, "read_image", lambda *given: threads.add(threading.get_ident()) or read(*given))

    async def main():
        async with AsyncLLM(folder, **CROWDED) as llm:
            results = [result async for result in llm.generate(prompt_of(CASES[0]), GREEDY)]
            return [token for result in results for token in result.outputs[0].token_ids]

    assert asyncio.run(main()) == answers["cases"][0]["token_ids"]
    assert threads and threading.get_ident() not in threads


@pytest.mark.parametrize("name", ["smolvlm", "llava", "llava_siglip_qwen2"])
@pytest.mark.parametrize(
    "attention", [pytest.param("hopper", marks=pytest.mark.hopper), pytest.param("xla", marks=pytest.mark.slow)]
)
def test_bfloat16_loses_no_more_than_transformers_does(tmp_path, name, attention):
    def logits(dtype, attention):
        with LLM(write_tiny_vision(tmp_path, name), dtype=dtype, attention_backend=attention, **ROOMY) as llm:
            results = llm.generate(list(map(prompt_of, CASES[:2])), SamplingParams(max_tokens=0, prompt_logits=True))
        return np.concatenate([result.prompt_logits for result in results])

    error = relative_error(logits("bfloat16", attention), logits("float32", "xla"))
    assert 0 < error <= 1.5 * load_reference("vision")[name]["error"]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.timeout(1800)
def test_smolvlm_describes_a_photograph_as_transformers_does():
    case = load_reference("smolvlm")
    params = SamplingParams(temperature=0, max_tokens=len(case["token_ids"]), ignore_eos=True, logprobs=0)
    with LLM(vision.SMOLVLM, dtype="float32", max_model_len=1280, kv_cache_tokens=1280, max_num_seqs=1) as llm:
        assert_equal(llm.chat(vision.photograph_chat(), params), [case])
