"""Adapters, images, soft prompts and T5 through OpenAI's client, gRPC and the commands, over the fake engine."""

import base64
import dataclasses
import io
import json
import sys

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from jaxserve import cli
from jaxserve.errors import InvalidInputError
from jaxserve.models.seq2seq.loading import load_config
from jaxserve.request import Media
from jaxserve.text.tokenizer import load_tokenizer
from jaxserve.v1 import inference_pb2 as pb
from tests.checkpoints import write_json
from tests.frontends.features.conftest import READER, TOWER
from tests.frontends.openai.conftest import connect
from tests.frontends.openai.test_any_input import places
from tests.seq2seq.checkpoints import encoded, sound, write_t5, write_whisper
from tests.server import fake_engine
from tests.server.fake_engine import HOLD, VOCAB_SIZE, save_adapter
from tests.server.files_host import files_host
from tests.server.harness import Server, ask, fails, tokens
from tests.vision_checkpoints import IMAGE, picture, write_tiny_vision

KEY = {"Authorization": "Bearer k"}
METADATA = {"metadata": [("authorization", "Bearer k")]}
SIZES = {"hidden_size": 8, "encoder_pages": 64, "max_num_images": 3, "max_prompt_embedding_table_size": 4}
MOST_TEXT, MOST_MEDIA = 10_000, 100_000


def png(seed, width=30, height=30):
    picture(seed, width, height).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(file):
    return "data:image/jpeg;base64," + base64.b64encode(file).decode()


def showing(*urls, text="what is it"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """Its adapters "one" and "two" add that to every token id."""
    folder = write_tiny_vision(tmp_path_factory.mktemp("llava"), "llava")
    write_json(folder / "engine-info.json", SIZES | {"encoder": TOWER})
    for name, shift in (("one", 1), ("open/two", 2), ("open/three", 3)):
        save_adapter(folder / name, shift)
    return folder


@pytest.fixture(scope="module")
def host():
    with files_host() as started:
        yield started


@pytest.fixture(scope="module")
def server(llava, host):
    flags = ["--served-model-name=tiny", "--api-key=k", f"--lora-modules=one={llava / 'one'}", "--max-model-len=100"]
    flags += [f"--allowed-{name}={llava / 'open'}" for name in ("lora-path", "local-media-path")]
    flags += [f"--max-request-bytes={MOST_TEXT}", f"--max-media-bytes={MOST_MEDIA}"]
    with Server(llava, *flags, f"--allowed-media-domains={host.domain}") as started:
        yield started.ready()
        assert "Traceback" not in started.log


@pytest.fixture(scope="module")
def client(server):
    with connect(server, api_key="k") as connected:
        yield connected


def post(server, path, **body):
    reply = server.http(path, body, headers=KEY)
    return reply.status, reply.read().decode()


def completed(client, model):
    reply = client.completions.create(model=model, prompt=[5, 6], max_tokens=2, extra_body={"return_token_ids": True})
    assert reply.model == model
    return reply.choices[0].token_ids


def last(folder):
    return fake_engine.requests(folder)[-1]


def test_the_model_chooses_an_adapter(server, client):
    assert (completed(client, "tiny"), completed(client, "one")) == ([5, 6], [6, 7])
    chunks = client.chat.completions.create(model="one", messages=showing(), max_tokens=2, stream=True)
    assert {chunk.model for chunk in chunks} == {"one"} and last(server.folder)["adapter"] == "one"
    listed = [(model.id, model.parent, model.root) for model in client.models.list()]
    assert listed == [("tiny", None, str(server.folder)), ("one", "tiny", str(server.folder / "one"))]
    assert client.models.retrieve("one").parent == "tiny"
    for name in ("none", "lora_task_id 1", "x" * 5000):
        with pytest.raises(openai.NotFoundError, match="does not exist"):
            completed(client, name)

    request = ask([5, 6], max_tokens=2)
    request.adapter = "one"
    assert tokens(server.stub.GenerateStream(request, **METADATA)) == [6, 7]
    request.adapter = "none"
    with fails("NOT_FOUND", "no adapter named 'none'"):
        server.stub.Generate(request, **METADATA)


def test_adapters_come_and_go_and_their_names_stay_text(server, client):
    name = 'a"\\} é/b'
    assert post(server, "/v1/load_lora_adapter", lora_name=name, lora_path="two")[0] == 200
    assert completed(client, name) == [7, 8]
    assert server.stub.Info(pb.InfoRequest(), **METADATA).adapters == ["one", name]
    three = {"lora_name": name, "lora_path": str(server.folder / "open/three")}
    assert post(server, "/v1/load_lora_adapter", **three)[0] == 400
    assert post(server, "/v1/load_lora_adapter", **three, load_inplace=True)[0] == 200
    asked = {"prompt": [5, 6], "max_tokens": 3, "seed": HOLD, "extra_body": {"return_token_ids": True}}
    with client.completions.create(model=name, stream=True, **asked) as chunks:
        assert next(chunks).choices[0].token_ids == [8]
        families = text_string_to_metric_families(server.http("/metrics").read().decode())
        (sample,) = next(family for family in families if family.name == "vllm:lora_requests_info").samples
        assert sample.labels == {"max_lora": "8", "running_lora_adapters": name, "waiting_lora_adapters": ""}
        assert [post(server, "/v1/unload_lora_adapter", lora_name=name)[0] for _ in range(2)] == [200, 404]
        fake_engine.release(server.folder)
        assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == [9, 8]
    with pytest.raises(openai.NotFoundError):
        completed(client, name)


def test_loading_needs_the_key_a_free_name_and_a_path_inside_the_folder(server, client):
    folder = server.folder / "open"
    (folder / "link").symlink_to("../one")
    (folder / "empty").mkdir()
    (weights := save_adapter(folder / "linked", 4) / "adapter_model.safetensors").unlink()
    weights.symlink_to(server.folder / "one/adapter_model.safetensors")
    for name, path, cause in (
        *(("a", path, "inside") for path in ("../one", str(server.folder / "one"), "link", "linked", "owner/name")),
        *((name, "two", "lora_name") for name in ("tiny", "tgi", "", "lora_task_id 1", "a,b", "a\nb", 5)),
        ("a", "empty", "adapter_config.json"),
        ("a", "two\0", "lora_path"),
    ):
        status, text = post(server, "/v1/load_lora_adapter", lora_name=name, lora_path=path)
        assert status == 400 and cause in text, (name, path, text)
    assert server.http("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "two"}).status == 401
    assert server.http("/v1/unload_lora_adapter", {"lora_name": "one"}).status == 401
    assert [model.id for model in client.models.list()] == ["tiny", "one"]


def test_images_arrive_the_same_by_every_way(server, client, host):
    files, folder = [png(seed) for seed in range(3)], server.folder
    host.files["/a.png"] = files[1]
    (folder / "open/b.png").write_bytes(files[2])
    messages = showing(data_url(files[0]), f"{host.url}/a.png", (folder / "open/b.png").as_uri())
    reply = client.chat.completions.create(model="one", messages=messages, max_tokens=1)
    seen = last(folder)
    before, after = map(load_tokenizer(folder).encode, ("user:", " what is it<|end|>assistant:"))
    assert seen["prompt"] == before + [IMAGE] * 3 * TOWER["length"] + after[1:]
    assert reply.usage.prompt_tokens == len(seen["prompt"]) and len({one["digest"] for one in seen["media"]}) == 3
    assert json.loads(post(server, "/tokenize", messages=messages)[1])["tokens"] == seen["prompt"]
    assert post(server, "/invocations", model="one", messages=messages, max_tokens=1)[0] == 200

    chat = {"messages": [pb.ChatMessage(role="user", content="what is it", images=files)]}
    text = {"prompt": "user:<image><image><image> what is it<|end|>assistant:", "images": files}
    for fields in (chat, text):
        server.stub.Generate(pb.GenerateRequest(**fields, adapter="one"), **METADATA)
        assert server.stub.Tokenize(pb.TokenizeRequest(**fields), **METADATA).token_ids == seen["prompt"]
    assert fake_engine.requests(folder)[-4:] == [seen] * 4


def test_only_media_have_the_room_for_media(server):
    large, too_large, words = png(0).ljust(MOST_MEDIA), png(0).ljust(MOST_MEDIA + 1), "a" * MOST_TEXT
    for path in ("/v1/chat/completions", "/tokenize", "/invocations"):
        assert post(server, path, messages=showing(data_url(large)), max_tokens=1)[0] == 200
        assert post(server, path, messages=showing(data_url(large) * 2))[0] == 413
        assert "max_media_bytes" in post(server, path, messages=showing(data_url(too_large)))[1]
        assert post(server, path, messages=showing(data_url(png(0)), text=words))[0] == 413
        assert post(server, path, messages=showing(), other=[0] * MOST_TEXT)[0] == 413
    for path in ("/v1/completions", "/tokenize", "/invocations"):
        assert post(server, path, prompt=words)[0] == 413
    for call, kind in ((server.stub.Generate, pb.GenerateRequest), (server.stub.Tokenize, pb.TokenizeRequest)):
        call(kind(prompt="<image>", images=[large]), **METADATA)
        for fields, limit in (({"prompt": words}, "request"), ({"prompt": "<image>", "images": [too_large]}, "media")):
            with fails("INVALID_ARGUMENT", f"max_{limit}_bytes"):
                call(kind(**fields), **METADATA)


def test_bad_images_are_refused_by_name(server, client, host):
    host.asked.clear()
    good = f"{host.url}/a.png"
    for messages, cause in (
        (showing(*[good] * 4), "max_num_images is 3"),
        (showing(f"http://localhost:{host.server_port}/a.png"), r"content\[0\] .*--allowed-media-domains"),
        (showing((server.folder / "config.json").as_uri()), "--allowed-local-media-path"),
        (showing(data_url(b"words")), "PNG, JPEG or WebP"),
        (showing("data:image/png;base64,!"), "base64"),
        (showing(5), "URL is a string"),
        (showing(text="<image>"), "placeholder"),
        (showing(*[data_url(png(0, 9, 9))] * 3, text=" a" * 50), "maximum context length"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            client.chat.completions.create(model="tiny", messages=messages)
    assert host.asked == []


def test_no_value_in_a_part_is_the_servers_fault(server):
    parts = [{"type": "image_url", "image_url": {"url": (url := data_url(png(0, 9, 9))), "detail": "auto"}}]
    body = {"messages": [{"role": "user", "content": [*parts, {"type": "image", "url": url}]}], "max_tokens": 1}
    assert post(server, "/v1/chat/completions", **body)[0] == 200
    for holder, key in list(places(body["messages"])):
        sound_value = holder[key]
        for holder[key] in (None, 2, "", "image_pil", "data:", [], [None], [{}], {}, {"url": []}):
            assert post(server, "/v1/chat/completions", **body)[0] in (200, 400), body
        holder[key] = sound_value


def test_a_soft_prompt_goes_over_grpc_and_never_as_a_pickle(server, client):
    info = server.stub.Info(pb.InfoRequest(), **METADATA)
    assert (info.encoder, info.hidden_size, info.max_num_images, info.max_media_bytes) == ("llava", 8, 3, MOST_MEDIA)
    request = ask([5, VOCAB_SIZE + 1, VOCAB_SIZE, 6], max_tokens=1)
    request.prompt_embedding_table = (table := np.arange(16, dtype="<f4").reshape(2, 8)).tobytes()
    server.stub.Generate(request, **METADATA)
    (media,) = last(server.folder)["media"]
    assert (media["start"], media["digest"]) == (1, Media.of(table[::-1], length=2, encoded=True).digest.hex())
    for fields, cause in (
        ({"prompt": "a", "prompt_embedding_table": bytes(31)}, "rows of 8 float32"),
        ({"messages": [pb.ChatMessage(role="user")], "images": [png(0)]}, "images cannot be given with messages"),
        ({"prompt": "a", "decoder_prompt": "b"}, "needs an encoder-decoder"),
        ({"audio": b"a"}, "audio needs a Whisper"),
        ({"prompt": "a", "audio": b"a"}, "audio"),
    ):
        with fails("INVALID_ARGUMENT", cause):
            server.stub.Generate(pb.GenerateRequest(**fields), **METADATA)
    with pytest.raises(openai.BadRequestError, match="prompt_embeds is not supported: it is a pickle"):
        client.completions.create(model="tiny", prompt=None, extra_body={"prompt_embeds": "gAJ9"})


def test_a_plain_server_has_none_of_it(echo_server):
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        status, text = post(echo_server, path, lora_name="a", lora_path=str(echo_server.folder))
        assert status == 404 and "--allowed-lora-path" in text
    status, text = post(echo_server, "/v1/chat/completions", messages=showing(data_url(png(0))))
    assert status == 400 and "takes no images" in text
    assert not any("lora" in name for name in echo_server.metrics())


def test_t5_reads_the_prompt_with_its_encoder(tmp_path):
    write_json(
        write_t5(tmp_path) / "engine-info.json", {"encoder": READER | {"settings": {"start": 0}}, "encoder_pages": 8}
    )
    template = "--chat-template={{ messages[-1].content }}</s>"
    with Server(tmp_path, "--max-model-len=16", template) as server, connect(server.ready()) as client:
        ids, asked = load_tokenizer(tmp_path).encode("the water"), {"model": "", "max_tokens": 15}
        reply = client.completions.create(**asked, prompt="the water", extra_body={"return_token_ids": True})
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), 15)
        assert reply.choices[0].prompt_token_ids == ids
        client.chat.completions.create(**asked, messages=showing(text="the water"))
        server.stub.Generate(pb.GenerateRequest(prompt_token_ids=ids))
        first, *others = fake_engine.requests(tmp_path)
        assert others == [first] * 2 and first["prompt"] == [0] and first["media"][0]["length"] == len(ids)

        reply = server.stub.Generate(pb.GenerateRequest(prompt="the water", decoder_prompt_token_ids=[7, 8]))
        assert (reply.num_prompt_tokens, reply.num_encoder_prompt_tokens) == (3, len(ids))
        assert last(tmp_path) == first | {"prompt": [0, 7, 8]}
        assert client.completions.create(**asked, prompt=[5] * 16).usage.prompt_tokens == 16
        for fields, cause in (
            ({"prompt": [5] * 17}, "maximum context length"),
            ({"prompt": "a", "echo": True}, "echo"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                client.completions.create(**asked, **fields)


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxserve.engine.core", fake_engine)
    for module in (cli, cli.serve):
        monkeypatch.setattr(module, "log_to_stderr", lambda **_: None)

    def run(*words, typed=None):
        env = {"XLA_CLIENT_MEM_FRACTION": None}
        line = [*map(str, words), "--max-model-len=100"]
        return CliRunner().invoke(cli.app, line, input=typed, env=env, catch_exceptions=False)

    return run


def test_the_commands_take_an_adapter_and_images(command, llava, tmp_path):
    (image := tmp_path / "a.png").write_bytes(png(0))
    given = "--image", image, "--max-tokens=1"
    done = command("generate", llava, "<image><image>", *given, "--image", image, "--adapter", llava / "one", "--json")
    assert json.loads(done.stdout)["outputs"][0]["token_ids"] == [1] and len(last(llava)["media"]) == 2
    command("chat", llava, *given, f"--lora-modules=a={llava / 'one'}", "--adapter=a", typed="the\nwater\n")
    first, second = fake_engine.requests(llava)[-2:]
    assert first["adapter"] == "a" and len(first["media"]) == 1 and second["media"] == first["media"]
    for flags, cause in (
        (["--image", tmp_path / "none"], "none cannot be read"),
        (["--lora-modules=a=b"], "needs --adapter"),
        (["--language=de"], "needs --audio"),
        (["--audio", image, "--image", image], "cannot be given with"),
        (["--audio", image], "needs a Whisper"),
        (["--decoder-prompt=b"], "needs an encoder-decoder"),
    ):
        with pytest.raises(InvalidInputError, match=cause):
            command("generate", llava, "a", *flags)
    assert command("generate", llava).exit_code == 2


def test_generate_transcribes_all_of_a_recording(command, tmp_path):
    config = load_config(write_whisper(tmp_path))
    info = {"encoder": dataclasses.asdict(config.encoder_info), "encoder_pages": 64, "vocab_size": config.vocab_size}
    write_json(tmp_path / "engine-info.json", info)
    (recording := tmp_path / "a.wav").write_bytes(encoded(sound(0, seconds=5)))
    done = command("generate", tmp_path, "water", "--audio", recording, "--language=de", "--max-tokens=2", "--json")
    result = json.loads(done.stdout)
    assert (result["duration"], result["language"], result["segments"][-1]["end"]) == (5, "de", 5)
    assert result["text"].split() == ["water"] * len(fake_engine.requests(tmp_path))
