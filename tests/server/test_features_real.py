"""Adapters, images, soft prompts, T5 and Whisper on the real engine, through OpenAI's client and gRPC."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.v1 import inference_pb2 as pb
from tests.frontends.openai.conftest import connect
from tests.references import adapters, load_reference, vision
from tests.seq2seq.checkpoints import encoded, sound, write_t5, write_whisper
from tests.server.harness import Server, ask, tokens
from tests.server.test_features import data_url, post, showing
from tests.vision_checkpoints import picture, write_tiny_vision

pytestmark = pytest.mark.slow

SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_tokens": 1024}
GREEDY = {"temperature": 0, "extra_body": {"return_token_ids": True}}


def served(folder, *flags):
    return Server(folder, *(f"--{name}={value}" for name, value in SMALL.items()), *flags, fake=False)


def assert_completes(server, model, prompt, ids, logprobs):
    with connect(server) as client:  # a new connection, which may reach either front end
        (choice,) = client.completions.create(
            model=model, prompt=prompt, max_tokens=len(ids), logprobs=0, **GREEDY
        ).choices
    assert choice.token_ids == ids
    np.testing.assert_allclose(choice.logprobs.token_logprobs, logprobs, atol=1e-3)


def test_adapters_equal_pefts_through_two_front_ends_and_nothing_compiles(tmp_path):
    answers, saved = load_reference("adapters"), adapters.SAVED
    flags = "--served-model-name=none", "--api-server-count=2", "--max-loras=2", f"--allowed-lora-path={saved}"
    with served(adapters.MODELS["llama"](tmp_path), *flags, f"--lora-modules=all={saved / 'all'}") as server:
        server.ready()

        def check(model, name):
            for case in answers[name]:
                assert_completes(server, model, case["prompt_token_ids"], case["token_ids"], case["logprobs"])

        with ThreadPoolExecutor(4) as pool:
            meanwhile = [pool.submit(check, name, name) for name in ("all", "none") * 4]
            for name in ("plain", "patterns", "rslora"):  # the prefix cache has the same prompts under the same name
                assert (
                    post(server, "/v1/load_lora_adapter", lora_name="new", lora_path=name, load_inplace=True)[0] == 200
                )
                check("new", name)
            assert post(server, "/v1/unload_lora_adapter", lora_name="new")[0] == 200
            assert {post(server, "/v1/completions", model="new", prompt="a")[0] for _ in range(16)} == {404}
            for future in meanwhile:
                future.result()
        case = answers["all"][0]
        request = ask(case["prompt_token_ids"], temperature=0, max_tokens=adapters.NEW_TOKENS)
        request.adapter = "all"
        assert tokens(server.stub.GenerateStream(request)) == case["token_ids"]
        assert server.stats().compiles_since_ready == 0


def as_file(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("name", ["smolvlm", "llava"])
def test_images_and_soft_prompts_equal_the_librarys_and_transformers(tmp_path, name):
    folder, answers = write_tiny_vision(tmp_path, name), load_reference("vision")[name]
    with LLM(folder, **SMALL) as llm:
        (wanted,) = llm.chat(vision.conversation(), SamplingParams(temperature=0, max_tokens=8))
    messages = vision.conversation(lambda image: {"type": "image_url", "image_url": {"url": data_url(as_file(image))}})
    with served(folder, "--max-prompt-embedding-table-size=16") as server, connect(server.ready()) as client:
        reply = client.chat.completions.create(model="", messages=messages, max_tokens=8, **GREEDY)
        assert (reply.prompt_token_ids, reply.choices[0].token_ids) == (
            wanted.prompt_token_ids,
            wanted.outputs[0].token_ids,
        )
        picture(0, 4000, 3000).save(photograph := io.BytesIO(), "JPEG", quality=95)
        assert photograph.tell() > 4 << 20
        client.chat.completions.create(model="", messages=showing(data_url(photograph.getvalue())), max_tokens=1)
        server.stub.Generate(pb.GenerateRequest(prompt="<image>", images=[photograph.getvalue()]))
        for prompt, case in zip(map(vision.prompt_of, vision.CASES), answers["cases"], strict=True):
            request = ask(prompt["prompt"], temperature=0, max_tokens=len(case["token_ids"]))
            request.images.extend(map(as_file, prompt["multi_modal_data"]["image"]))
            assert tokens(server.stub.GenerateStream(request)) == case["token_ids"]
        request = ask(vision.SOFT_IDS, temperature=0, max_tokens=len(answers["soft"]["token_ids"]))
        request.prompt_embedding_table = vision.table().tobytes()
        assert tokens([server.stub.Generate(request)]) == answers["soft"]["token_ids"]
        assert server.stats().compiles_since_ready == 0


def test_t5_equals_transformers(tmp_path):
    answers = load_reference("seq2seq")["t5_gated"]
    with served(write_t5(tmp_path), "--max-model-len=64") as server:
        server.ready()
        for text, case in zip(answers["given"], answers["cases"], strict=True):
            assert_completes(server, "", text, case["tokens"], case["logprobs"])
        case = answers["apart"]
        request = ask(case["encoder"], temperature=0, max_tokens=len(case["tokens"]))
        request.decoder_prompt_token_ids.extend(case["prompt"])
        assert tokens([server.stub.Generate(request)]) == case["tokens"]
        assert server.stats().compiles_since_ready == 0


def test_whisper_takes_audio_over_grpc_and_no_text_alone(tmp_path):
    case = load_reference("seq2seq")["whisper80"]["cases"][0]
    with served(write_whisper(tmp_path)) as server, connect(server.ready()) as client:
        params = pb.SamplingParams(temperature=0, max_tokens=len(case["tokens"]))
        for decoder in ({}, {"decoder_prompt_token_ids": case["prompt"]}, {"prompt_token_ids": case["prompt"]}):
            request = pb.GenerateRequest(audio=encoded(sound(0), subtype="FLOAT"), sampling_params=params, **decoder)
            assert tokens([server.stub.Generate(request)]) == case["tokens"]
        with pytest.raises(openai.BadRequestError, match="/v1/audio/transcriptions"):
            client.completions.create(model="", prompt="a")
        with pytest.raises(openai.BadRequestError, match="/v1/audio/transcriptions"):
            client.chat.completions.create(model="", messages=[{"role": "user", "content": "a"}])
        assert server.stats().compiles_since_ready == 0
