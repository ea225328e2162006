"""The options of encoders: how they size the pages, what they can go with, and where they are refused."""

import logging

import jax
import pytest

from jaxserve import LLM, InvalidInputError, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine.outline import Outline
from jaxserve.runner import memory
from tests.checkpoints import of_family, write_tiny_llama
from tests.runner.test_memory import MIB, SMALL, Card
from tests.seq2seq.checkpoints import write_t5, write_whisper
from tests.vision_checkpoints import picture, write_tiny_vision


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    write_tiny_llama(folder / "llama", **of_family("llama"))
    write_tiny_vision(folder / "smolvlm")
    write_whisper(folder / "whisper")
    write_t5(folder / "t5")
    return folder


@pytest.fixture
def outline(folder):
    return lambda name, **options: Outline(EngineOptions(model=folder / name, **options), None)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("llama", {"sink_token_length": 4}, "sink_token_length needs max_attention_window_size"),
        ("llama", {"sink_token_length": 2**30 + 1, "max_attention_window_size": 4}, "sink_token_length must be"),
        ("llama", {"max_num_images": 1}, "max_num_images needs a model that takes images"),
        ("t5", {"max_num_images": 1}, "max_num_images needs a model that takes images"),
        ("llama", {"cross_kv_cache_fraction": 0.5}, "needs an encoder-decoder model"),
        ("smolvlm", {"cross_kv_cache_fraction": 0.5}, "needs an encoder-decoder model"),
        ("t5", {"cross_kv_cache_fraction": 1}, "must be below 1"),
        ("t5", {"enable_lora": True}, "enable_lora cannot be used with an encoder-decoder"),
        ("t5", {"max_prompt_embedding_table_size": 4}, "max_prompt_embedding_table_size cannot be used"),
        ("t5", {"max_attention_window_size": 4}, "max_attention_window_size"),
        ("t5", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 1}}, "speculative_config cannot"),
        (
            "whisper",
            {"kv_cache_tokens": 160},
            "gives the encoder 80 of the cache's 160 tokens, but one input needs 112",
        ),
    ],
)
def test_an_option_that_does_not_apply_is_refused(outline, name, options, words):
    with pytest.raises(InvalidInputError, match=words):
        outline(name, **options)


def test_cross_attention_takes_its_fraction_of_the_tokens(outline):
    for fraction, tokens, pages in [(None, 320, 20), (0.25, 480, 10)]:
        info = outline("whisper", kv_cache_tokens=640, cross_kv_cache_fraction=fraction).info()
        assert (info.kv_cache_tokens, info.encoder_pages) == (tokens, pages)


@pytest.mark.parametrize(
    ("name", "options"), [("t5", {"max_num_seqs": 256}), ("llama", {"max_prompt_embedding_table_size": 4096})]
)
def test_both_pools_together_fit_the_card(outline, monkeypatch, name, options):
    Card(monkeypatch, guess=2 * MIB)
    made = outline(name, **SMALL | options)
    runner = made.runner
    pool = memory.size_of(runner.encoding.pool)
    assert pool > 2 * MIB
    assert 9 * MIB < memory.size_of([runner.weights[0].arrays, runner.forward.cache]) + pool <= 10 * MIB


def test_the_largest_prompt_of_images_has_pages(outline):
    """An image has up to five tiles of nine tokens."""
    assert 3 * 5 * 3 <= outline("smolvlm", max_num_images=3, block_size=4).info().encoder_pages < 200
    without = outline("smolvlm", max_num_images=0)
    assert (without.runner.encoding, without.info().max_num_images, without.info().encoder_pages) == (None, 0, 0)


@pytest.mark.slow
def test_drafts_and_streamed_layers_change_no_token_about_an_image(folder):
    def tokens(**options):
        with LLM(folder / "smolvlm", dtype="float32", max_num_seqs=2, max_num_batched_tokens=8, **options) as llm:
            prompt = {"prompt": "what is <image> about", "multi_modal_data": {"image": picture(0)}}
            (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True))
        assert result.outputs[0].num_draft_tokens or "speculative_config" not in options
        return result.outputs[0].token_ids

    drafts = {"model": folder / "llama", "num_speculative_tokens": 2}
    assert tokens() == tokens(speculative_config=drafts) == tokens(gpu_weights_percent=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["smolvlm", "whisper", "t5"])
def test_an_encoder_and_its_pages_are_foreseen_in_the_share_of_the_card(folder, name, caplog):
    device = jax.devices()[0]
    stats = device.memory_stats()
    before, share = stats["bytes_in_use"], 0.02 * stats["bytes_limit"] / memory.jax_share()
    with caplog.at_level(logging.INFO, "jaxserve"), LLM(folder / name, gpu_memory_utilization=0.02, max_num_seqs=8):
        assert device.memory_stats()["bytes_in_use"] - before < share
    assert "The largest step needs" in caplog.text and "compiled again" not in caplog.text
