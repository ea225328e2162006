"""Adapters, images and encoder prompts behind the router."""

import contextlib
import random
from types import SimpleNamespace

import numpy as np
import pytest

from jaxserve.config import EncoderInfo, EngineInfo, EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.tgi.options import TgiOptions
from jaxserve.params import SamplingParams
from jaxserve.request import Media, Request
from jaxserve.scheduler.plan import Sampled
from jaxserve.shard import generate_pb2 as pb
from jaxserve.shard.requests import prompt_of
from jaxserve.shard.rows import Rows
from jaxserve.shard.service import Service
from jaxserve.text.tokenizer import load_tokenizer
from tests.checkpoints import write_tokenizer
from tests.frontends.features.files import data_url, png
from tests.references import adapters, load_reference, vision
from tests.seq2seq.checkpoints import write_t5, write_whisper
from tests.server.harness import QUICK_COMPILES, fails
from tests.shard.router import BLOCK, Router, Shard, request
from tests.vision_checkpoints import picture, write_tiny_vision

BUDGET = 24
SIZES = {"vocab_size": 9, "max_model_len": 64, "max_num_seqs": 3, "max_num_batched_tokens": 5, "block_size": 4}
SIZES |= {"kv_cache_tokens": 4096, "max_loras": 2, "encoder_pages": 6}


class Device:
    """Stands in for the runner. It checks that each token reads its own adapter and its own encoder's output."""

    def __init__(self):
        self.rows, self.slots, self.pages, self.encoded = {}, {}, {}, []

    def launch(self, plan):
        for admission in plan.admitted:
            self.rows[admission.row], self.slots[admission.slot] = admission, admission.request.adapter
        for medium, pages in plan.encodes:
            self.pages |= dict.fromkeys(pages.tolist(), medium.digest)
            self.encoded.append(medium.digest)
        for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            admission = self.rows[row]
            assert self.slots[admission.slot] == admission.request.adapter
            for medium in admission.request.media:
                if medium.start is None or (medium.start < start + count and start < medium.start + medium.length):
                    assert {self.pages[page] for page in dict(admission.media)[medium].tolist()} == {medium.digest}
        results = SimpleNamespace(
            prompts=(), tokens=np.ones(plan.num_samples, int), extras=[Sampled()] * len(plan.rows)
        )
        return SimpleNamespace(plan=plan, wait=lambda: results)


def some_request(draw, number, cross):
    spans = [(None, draw.randint(1, 24))] if cross else [(start, draw.randint(1, 7)) for start in (1, 9, 17)]
    media = [Media.of(np.array([number, start or 0]), length=length, start=start) for start, length in spans]
    return Request(
        request_id=str(number),
        prompt_token_ids=[0] * (1 if cross else 24),
        params=SamplingParams(max_tokens=draw.randint(1, 6)),
        adapter=draw.choice([None, *"abcd"]),
        media=tuple(media if cross else media[: draw.randint(0, 3)]),
    )


def rows_on(device, cross):
    encoder = EncoderInfo(kind="", cross=cross, dtype="", shape=(), length=24)
    names = dict.fromkeys(("model", "dtype", "device", "attention"), "")
    return Rows(device, EngineInfo(**names, **SIZES, eos_token_ids=(), encoder=encoder))


@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_requests_wait_for_slots_and_pages_and_all_end(seed, cross):
    draw, rows = random.Random(seed), rows_on(device := Device(), cross)
    requests = [some_request(draw, number, cross) for number in range(40)]
    runs = [rows.begin(one, range(8 * number, 8 * number + 8), 0) for number, one in enumerate(requests)]
    cancelled, waited = set(), False
    for _ in range(2000):
        if not runs:
            break
        # A call for another batch, as a health check is, puts requests out of their rows.
        chosen = rows.runnable(runs[-2:] if draw.random() < 0.2 else runs)
        waited |= len(rows.runnable(runs)) < min(len(runs), 3)
        rows.step(chosen, [(run, min(draw.randint(1, 9), run.prompt_left or 1)) for run in chosen if not run.owed])
        for run in chosen:
            if run.ready:
                run.take()
            made = len(run.tokens) - len(run.request.prompt_token_ids) - len(run.ready)
            if (leaves := draw.random() < 0.03) or made == run.request.params.max_tokens:
                cancelled |= {medium.digest for medium in run.request.media if leaves}
                rows.release([run])
                runs.remove(run)
    assert not runs and waited and len(set(device.encoded)) == len(device.encoded)
    assert set(device.encoded) | cancelled == {medium.digest for one in requests for medium in one.media}


def test_blocks_that_a_router_offers_as_cached_are_used_only_for_the_same_adapter():
    rows = rows_on(Device(), False)

    def begin(adapter, cached):
        asked = Request(request_id=f"{adapter}{cached}", prompt_token_ids=[0] * 9, adapter=adapter)
        return rows.begin(asked, [1, 2, 3 + cached], cached)

    rows.step(rows.runnable([first := begin("a", 0)]), [(first, 9)])
    second = begin("a", 8)
    assert second.computed == 8
    with pytest.raises(InvalidInputError, match="in use with another adapter"):
        begin("b", 8)
    rows.release([first, second])
    assert begin("b", 8).computed == 0


def test_a_whisper_is_refused_at_the_start(tmp_path):
    with pytest.raises(InvalidInputError, match="Whisper cannot be served with --shard-uds-path"):
        Service(EngineOptions(model=str(write_whisper(tmp_path))), TgiOptions(), "")


def test_a_size_that_cannot_divide_the_heads_is_refused_at_the_start(model):
    with pytest.raises(InvalidInputError, match="tensor_parallel_size is 3"):
        Service(EngineOptions(model=str(model), tensor_parallel_size=3), TgiOptions(), "")


@contextlib.contextmanager
def warmed(folder, *flags, **variables):
    with Shard(folder, *flags, JAX_LOG_COMPILES="1", **QUICK_COMPILES, **variables) as shard:
        assert not shard.call("Info").use_prefix_caching
        capacity = shard.warm_up(1, BUDGET, 1).max_supported_total_tokens
        compiles = shard.log.count("Finished XLA compilation")
        yield Router(shard, capacity, BUDGET, caches=False)
        assert shard.log.count("Finished XLA compilation") == compiles > 0


def assert_equal(entries, cases, key="token_ids"):
    for entry, case in zip(entries, cases, strict=True):
        assert entry.ids == case[key]
        np.testing.assert_allclose(entry.logprobs, case["logprobs"], atol=1e-3)


def with_images(text, images, **fields):
    message = request("", 16, **fields)
    del message.input_chunks.chunks[:]
    for part, image in zip(text.split("<image>"), [*images, None], strict=True):
        message.input_chunks.chunks.add(text=part)
        if image:
            message.input_chunks.chunks.add(image=pb.Image(data=png(image), mimetype="image/jpeg"))
    return message


def test_a_text_model_passes_over_images_and_one_with_images_off_refuses_them(tmp_path):
    tokenizer, message = load_tokenizer(write_tokenizer(tmp_path)), with_images("the<image> water", [picture(0, 3, 3)])
    sizes = dict.fromkeys(("model", "dtype", "device", "attention"), "") | SIZES | {"eos_token_ids": ()}
    assert prompt_of(message, EngineInfo(**sizes), tokenizer).lead == tokenizer.encode("the water")
    tower = EncoderInfo(kind="llava", cross=False, dtype="", shape=(), length=24)
    with pytest.raises(InvalidInputError, match="max_num_images is 0"):
        prompt_of(message, EngineInfo(**sizes, encoder=tower), tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_more_adapters_than_slots_in_one_batch(tmp_path, shards):
    answers, names = load_reference("adapters"), ["all", "plain", "none", "patterns", "all", "rslora"]
    listed = ",".join(f"{name}={adapters.SAVED / name}" for name in {*names} - {"none"})
    flags = "--max-num-seqs=4", "--max-loras=2", "--kv-cache-tokens=1024", f"--num-shard={shards}"
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"} if shards > 1 else {}
    with warmed(adapters.MODELS["llama"](tmp_path), *flags, LORA_ADAPTERS=listed, **variables) as router:
        cases = [answers[name][1] for name in names]
        text = router.shard.tokenizer.decode(cases[0]["prompt_token_ids"])
        *entries, unknown = router.run(
            *(request(text, 16, adapter_id=None if name == "none" else name) for name in [*names, "other"])
        )
        assert_equal(entries, cases)
        assert "adapter_id must be one of" in unknown.generations[0].tokens.texts[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_image_chunks(tmp_path, name):
    answers = load_reference("vision")[name]["cases"]
    flags = "--max-num-seqs=4", "--max-num-images=3", "--kv-cache-tokens=4096"
    with warmed(write_tiny_vision(tmp_path, name), *flags) as router:
        router.image_tokens = 7 * BLOCK  # more than they have, as TGI's router counts for SmolVLM
        asked = [(text, [picture(*each) for each in pictures]) for text, pictures in vision.CASES]
        assert_equal(router.run(*(with_images(*each) for each in asked * 2)), answers * 2)
        for message, tokens, cause in [
            (with_images(*asked[0], truncate=12), 99, "would cut into an image"),
            (with_images(f"![]({data_url(picture(0, 3, 3))})", []), 0, "an image's link as text"),
            (with_images(*asked[1]), 1, "no fewer tokens for an image"),
        ]:
            router = Router(router.shard, 4096, BUDGET, caches=False)
            router.image_tokens = tokens
            with fails("INTERNAL", cause):
                router.run(message)


@pytest.mark.slow
def test_t5_with_too_few_of_the_encoders_pages_for_a_batch(tmp_path):
    answers = load_reference("seq2seq")["t5_gated"]
    flags = "--max-num-seqs=4", "--kv-cache-tokens=640", "--cross-kv-cache-fraction=0.1", "--max-model-len=64"
    with warmed(write_t5(tmp_path), *flags) as router:
        entries = router.run(*(request(text, 24) for text in answers["given"] * 2))
        assert_equal(entries, answers["cases"] * 2, "tokens")
        assert [entry.end.text for entry in entries] == [case["text"] for case in answers["cases"] * 2]
