"""Each file that users write gives the same result however it was saved, or a message with its name and the cause."""

import json
import logging
import sys
from typing import NamedTuple

import msgspec
import pytest
import trustme

from jaxserve.adapters import read_adapter
from jaxserve.bench import workload
from jaxserve.bench.options import OfflineOptions
from jaxserve.cli import prompts
from jaxserve.config import EngineOptions
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.frontends.openai.options import OpenAIOptions
from jaxserve.frontends.openai.sampling import load_defaults
from jaxserve.frontends.options import ServerOptions
from jaxserve.frontends.triton.repository import read_repository
from jaxserve.frontends.triton.startup import plan_startup
from jaxserve.models import kinds
from jaxserve.net import tls
from jaxserve.server import chat_template
from jaxserve.simulate import profile
from jaxserve.split.wire import Secret
from jaxserve.text.tokenizer import load_tokenizer
from tests.adapters.test_reading import BASE
from tests.checkpoints import CHAT_TEMPLATE, CONFIG, write_json, write_tokenizer
from tests.frontends.triton.repositories import ENGINE, QUEUE, write_llmapi, write_model
from tests.frontends.triton.test_repository import YAML
from tests.parsers.test_adapters import write as write_adapter
from tests.parsers.test_settings import FLAGS, flags_of
from tests.seq2seq.checkpoints import write_whisper
from tests.simulate.profiles import made_up
from tests.vision_checkpoints import write_tiny_vision

HELLO = [{"role": "user", "content": "the water"}]
TEMPLATE = "{# é #}\n" + CHAT_TEMPLATE + "\n"
SAME = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank lines around": lambda text: f"\n \n{text}\n  \n\n".encode(),
    "blank lines between": lambda text: text.replace("\n", "\n\n").encode(),
    "all at once": lambda text: f"\n{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"),
}
OTHER_ENCODINGS = ("utf-16", "utf-16-le", "latin-1")


class Kind(NamedTuple):
    file: str
    write: object  # given the folder and the file's path
    read: object  # given the same
    blank_lines_count: bool = False  # those inside it


def text(content):
    return lambda folder, path: path.write_text(content)


def with_tokenizer(content, **options):
    def write(folder, path):
        write_tokenizer(folder, **options)
        if content:
            path.parent.mkdir(exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))

    return write


def with_config(content):
    return lambda folder, path: (write_json(folder / "config.json", CONFIG), write_json(path, content))


def tokenized(folder, path):
    tokenizer = load_tokenizer(folder)
    if path.name == "flag.jinja":
        chat_template.install(str(path), tokenizer)
    prompt = tokenizer.render_chat(
        HELLO, add_generation_prompt=True, template="other" if path.stem == "other" else None
    )
    return prompt, tokenizer.encode("é the<|end|>"), tokenizer.eos_token_id


def configured(folder, path):
    return repr(kinds.load_config(folder))


def defaults(folder, path):
    return configured(folder, path), load_defaults(EngineOptions(model=str(folder)), OpenAIOptions())


def planned(folder, path):
    return plan_startup(str(folder), None, {}), read_repository(str(folder)).catalogue


def typed(folder, path):
    with path.open() as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", file)
        return list(prompts._typed_lines())


def write_pem(folder, path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)


def certified(folder, path):
    """As OpenSSL takes it, and as gRPC is given it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grpc.ssl_server_credentials", lambda pairs, *_: pairs[0][1].split())
        return tls.load(ServerOptions(ssl_certfile=str(path)))[1]


UNFILLED = QUEUE.replace("100", "${delay}").replace(": ", ":\t")
KINDS = [
    Kind("server.yaml", text(FLAGS.decode().replace("[a, b]", "[é]")), lambda _, path: flags_of(path)),
    Kind("server.json", text('{\n\t"model": "é",\n\t"api-key": ["a", 1]\n}\n'), lambda _, path: flags_of(path)),
    Kind("m/config.pbtxt", lambda folder, _: write_model(folder, "m", ENGINE + UNFILLED, tokenizer_dir="/é"), planned),
    Kind("m/1/model.yaml", lambda folder, _: write_llmapi(folder, "m", YAML.replace("acme", "é")), planned),
    Kind(
        "prompts.jsonl",
        text('{"prompt": "é\\r\\n"}\n{"prompt_token_ids": [7], "output_tokens": 2}\n'),
        lambda _, path: [
            (one.prompt, one.output_len) for one in workload.file_samples(OfflineOptions(dataset_path=path))
        ],
    ),
    Kind("standard input", text("café\n  and more\n"), typed),
    Kind("flag.jinja", with_tokenizer(TEMPLATE), tokenized, blank_lines_count=True),
    Kind("chat_template.jinja", with_tokenizer(TEMPLATE, chat_template=None), tokenized, blank_lines_count=True),
    Kind("additional_chat_templates/other.jinja", with_tokenizer(TEMPLATE), tokenized, blank_lines_count=True),
    Kind("chat_template.json", with_tokenizer({"chat_template": "{{ messages[0].content }}!"}), tokenized),
    Kind("tokenizer_config.json", with_tokenizer(None), tokenized),
    Kind("tokenizer.json", with_tokenizer(None), tokenized),
    Kind("special_tokens_map.json", with_tokenizer({"eos_token": "<|end|>"}), tokenized),
    Kind("config.json", with_config(CONFIG), configured),
    Kind("generation_config.json", with_config({"eos_token_id": [2, 5], "top_k": 7}), defaults),
    Kind("quantize_config.json", with_config({"bits": 4, "group_size": 32, "sym": True}), configured),
    Kind(
        "llava/preprocessor_config.json",
        lambda _, path: write_tiny_vision(path.parent, "llava"),
        lambda _, path: repr(kinds.open_model(path.parent, load_format="dummy").processor),
    ),
    Kind(
        "whisper/preprocessor_config.json",
        lambda _, path: write_whisper(path.parent),
        lambda _, path: configured(path.parent, path),
    ),
    Kind(
        "adapter_config.json",
        lambda folder, _: write_adapter(folder),
        lambda folder, _: read_adapter(folder, BASE).digest,
    ),
    Kind("secret", text("sixteen characters\nand é\n"), lambda _, path: Secret(str(path)).proof("a", b"b"), True),
    Kind("server.pem", write_pem, certified, blank_lines_count=True),
    Kind(
        "profile.json",
        lambda _, path: path.write_bytes(msgspec.json.format(msgspec.json.encode(made_up()))),
        lambda _, path: profile.read(str(path)),
    ),
]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.file)
def test_a_file_means_the_same_however_it_is_saved(tmp_path, kind):
    kind.write(tmp_path, path := tmp_path / kind.file)
    clean, wanted = path.read_text(), kind.read(tmp_path, path)
    for name, save in SAME.items():
        if not (name == "blank lines between" and kind.blank_lines_count):
            path.write_bytes(save(clean))
            assert kind.read(tmp_path, path) == wanted, name
    for encoding in OTHER_ENCODINGS:
        path.write_bytes(clean.encode(encoding, "backslashreplace").replace(b"\\u", b"\xe9"))
        try:
            assert kind.read(tmp_path, path) == wanted, encoding
        except (InvalidInputError, CheckpointError) as error:
            assert path.name in str(error) and "UTF-8" in str(error), encoding


def test_blank_lines_beside_a_templates_text_are_kept_with_a_warning(tmp_path, caplog):
    (write_tokenizer(tmp_path) / "flag.jinja").write_text("\n\n{{ messages[0].content }}\nassistant\n\n\n")
    with caplog.at_level(logging.WARNING, "jaxserve"):
        assert tokenized(tmp_path, tmp_path / "flag.jinja")[0] == "the water\nassistant\n\n"
    assert "flag.jinja' starts or ends with blank lines" in caplog.text


def test_a_templates_error_has_its_line_in_the_file(tmp_path):
    (write_tokenizer(tmp_path) / "flag.jinja").write_text("\n \n{{ 1 }}\n{% if %}\n", "utf-8-sig", newline="\r\n")
    with pytest.raises(InvalidInputError, match=r"flag\.jinja' has an error on line 4"):
        tokenized(tmp_path, tmp_path / "flag.jinja")


def test_a_profile_may_have_its_keys_in_any_order(tmp_path):
    clean = made_up()
    assert sorted(map(str, clean.layers_ms)) != list(map(str, clean.layers_ms))
    (tmp_path / "sorted").write_text(json.dumps(json.loads(msgspec.json.encode(clean)), sort_keys=True))
    assert list(profile.read(str(tmp_path / "sorted")).layers_ms.items()) == sorted(clean.layers_ms.items())


def test_a_key_that_undoes_an_earlier_one_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 64, ' + json.dumps(CONFIG)[1:])
    with pytest.warns(UserWarning, match="config.json has the key 'max_position_embeddings' more than once"):
        assert kinds.load_config(tmp_path).max_position_embeddings == CONFIG["max_position_embeddings"]
    (tmp_path / "server.yaml").write_text("revision: a\nrevision: b\n")
    with pytest.warns(UserWarning, match="server.yaml has the key 'revision' more than once"):
        assert flags_of(tmp_path / "server.yaml") == ["--revision=b", "--"]
