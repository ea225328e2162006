"""Adapters, images, soft prompts, T5 and Whisper on the real engine, against transformers' and PEFT's answers."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.adapters.converted import to_tensorrt, write_tensorrt
from tests.frontends.features.files import data_url, linked
from tests.frontends.test_tgi import hub
from tests.frontends.triton import repositories as made
from tests.frontends.triton.client import infer, streamed, texts
from tests.references import adapters, load_reference, vision
from tests.seq2seq.checkpoints import encoded, sound, write_t5, write_whisper
from tests.server.harness import Server
from tests.vision_checkpoints import picture, write_tiny_vision

pytestmark = pytest.mark.slow

SMALL = "--dtype=float32", "--max-num-seqs=2", "--max-num-batched-tokens=8", "--kv-cache-tokens=512"


def served(folder, *flags):
    return Server(folder, *SMALL, *flags, fake=False)


def assert_tgi(server, inputs, ids, logprobs, **parameters):
    reply = hub(server).text_generation(inputs, max_new_tokens=len(ids), details=True, **parameters)
    assert [token.id for token in reply.details.tokens] == ids
    np.testing.assert_allclose([token.logprob for token in reply.details.tokens], logprobs, atol=1e-3)
    return reply.generated_text


def assert_triton(server, model, ids, logprobs, atol=1e-3, **values):
    values |= {"request_output_len" if "input_ids" in values else "max_tokens": len(ids)}
    (outputs,) = streamed(server, model, **values, return_log_probs=True, exclude_input_in_output=True)
    np.testing.assert_allclose(outputs["output_log_probs"].ravel(), logprobs, atol=atol)
    assert "output_ids" not in outputs or outputs["output_ids"].ravel().tolist() == ids
    return outputs


def test_adapters(tmp_path):
    folder, answers = adapters.MODELS["llama"](tmp_path / "llama"), load_reference("adapters")
    (tmp_path / "tasks").mkdir()
    write_tensorrt(adapters.SAVED / "plain", tmp_path / "tasks/7")
    made.write_model(tmp_path / "models", "llama", made.FEATURES_ENGINE, lora_prefetch_dir=tmp_path / "tasks")
    flags = f"--model-repository={tmp_path / 'models'}", f"--lora-modules=mine={adapters.SAVED / 'patterns'}"
    with served(folder, *flags, "--api-server-count=2") as server:
        server.ready()
        weights, config = to_tensorrt(adapters.SAVED / "all")
        first = {"lora_weights": weights, "lora_config": config}
        for name, task, tensors in [("all", 1, first), ("plain", 7, {}), *[("all", 1, {})] * 4]:
            case, tensors = answers[name][1], tensors | {"lora_task_id": np.uint64([[task]])}
            ids = case["prompt_token_ids"]
            assert_triton(server, "llama", case["token_ids"], case["logprobs"], input_ids=ids, **tensors)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        for name, adapter in (("patterns", "mine"), ("none", None)):
            case = answers[name][1]
            text = tokenizer.decode(case["prompt_token_ids"])
            assert_tgi(server, text, case["token_ids"], case["logprobs"], adapter_id=adapter)


@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_images_and_soft_prompts(tmp_path, name):
    answers = load_reference("vision")[name]
    with served(write_tiny_vision(tmp_path, name), "--max-prompt-embedding-table-size=128") as server:
        server.ready()
        for (text, pictures), case in zip(vision.CASES, answers["cases"], strict=True):
            images, wanted = [picture(*each) for each in pictures], (case["token_ids"], case["logprobs"])
            assert assert_tgi(server, linked(text, images), *wanted) == case["text"]
            if not images:
                continue
            urls = list(map(data_url, images))
            outputs = assert_triton(server, "ensemble", *wanted, text_input=text, image_url_input=urls)
            assert texts(outputs) == [case["text"]]
            before = infer(server, "preprocessing", QUERY=text, IMAGE_URL=urls)
            table = infer(server, "multimodal_encoders", IMAGE=before["PIXEL_VALUES"])["OUT_PROMPT_EMBEDDING_TABLE"]
            steps = {"input_ids": before["INPUT_ID"], "prompt_embedding_table": table}
            assert_triton(server, "tensorrt_llm", *wanted, atol=0.02, **steps)  # the table has 16 bits
            if name == "llava":
                values = np.array([vision.their_image_processor(tmp_path)(images)["pixel_values"]], np.float16)
                assert_triton(server, "tensorrt_llm_bls", *wanted, text_input=text, image_input=values)
        soft = {"input_ids": vision.SOFT_IDS, "prompt_embedding_table": vision.table()[None]}
        assert_triton(server, "tensorrt_llm", answers["soft"]["token_ids"], answers["soft"]["logprobs"], **soft)


def test_t5(tmp_path):
    answers = load_reference("seq2seq")["t5_gated"]
    with served(write_t5(tmp_path), "--max-model-len=64") as server:
        server.ready()
        for text, case in zip(answers["given"], answers["cases"], strict=True):
            wanted = case["tokens"], case["logprobs"]
            assert assert_tgi(server, text, *wanted) == case["text"]
            assert texts(assert_triton(server, "ensemble", *wanted, text_input=text)) == [case["text"]]
            parts = streamed(server, "tensorrt_llm_bls", text_input=text, max_tokens=24, stream=True)
            assert "".join(texts(part)[0] for part in parts) == case["text"]
        case = answers["apart"]
        apart = {"input_ids": case["encoder"], "decoder_input_ids": case["prompt"]}
        assert_triton(server, "tensorrt_llm", case["tokens"], case["logprobs"], **apart)


def test_whisper_bls(tmp_path):
    case = load_reference("seq2seq")["whisper80"]["cases"][0]
    folder, models = write_whisper(tmp_path / "whisper"), tmp_path / "models"
    made.write_model(models, "decoder", made.ENGINE, cross_kv_cache_fraction=0.75, max_attention_window_size=2560)
    made.write_model(models, "listen", made.WHISPER + made.DECOUPLED, n_mels=80, zero_pad="false")
    made.write_model(models, "large", made.WHISPER, n_mels=128)
    prefix = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(case["prompt"], skip_special_tokens=False)
    padded, file = np.pad(sound(0), (0, 999))[None], np.array([[encoded(sound(0), subtype="FLOAT")]], object)
    for flags, model in (([], "whisper_bls"), ([f"--model-repository={models}"], "listen")):
        with served(folder, *flags) as server:
            server.ready()
            for audio in ({"WAV": padded, "WAV_LENS": len(sound(0))}, {"WAV": file}):
                (outputs,) = streamed(server, model, TEXT_PREFIX=prefix, **audio)
                assert outputs["TRANSCRIPTS"].item().decode().startswith(case["text"].strip())
            if flags:
                index = {one["name"]: one for one in json.load(server.http("/v2/repository/index", {}))}
                assert "n_mels is 128" in index["large"]["reason"]
