import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.text.tokenizer import load_tokenizer
from tests.checkpoints import BOS, CHAT_TEMPLATE, EOS, TOKENIZER_SIZE, write_json, write_tiny_llama, write_tokenizer
from tests.conftest import SMOLLM
from tests.references import load_reference

HELLO = [{"role": "user", "content": "hello"}]


def assert_matches(tokenizer, reference):
    for case in reference["cases"]:
        assert tokenizer.encode(case["prompt"]) == case["prompt_token_ids"]
        assert tokenizer.decode(case["token_ids"]) == case["text"]
    assert tokenizer.encode_chat(reference["chat"]["messages"]) == reference["chat"]["prompt_token_ids"]


def change_json(path, **changes):
    write_json(path, json.loads(path.read_bytes()) | changes)


def test_the_tiny_tokenizer_equals_transformers(byte_level):
    assert_matches(byte_level, load_reference("tiny"))


@pytest.mark.hub
def test_smollm2s_tokenizer_equals_transformers():
    assert_matches(load_tokenizer(SMOLLM), load_reference("smollm2"))


def test_special_and_unknown_ids(tokenizer):
    ids = tokenizer.encode("the water", add_special_tokens=False)
    assert tokenizer.encode("the water") == [BOS, *ids]
    assert tokenizer.decode([*ids, EOS, TOKENIZER_SIZE]) == "the water"
    assert tokenizer.decode([*ids, EOS], skip_special_tokens=False) == "the water</s>"
    assert [tokenizer.token_text(token) for token in (ids[-1], EOS, TOKENIZER_SIZE)] == [" water", "</s>", ""]
    assert tokenizer.known_ids.tolist() == list(range(TOKENIZER_SIZE))
    assert tokenizer.eos_token_id == EOS


def test_bad_input(tokenizer):
    with pytest.raises(InvalidInputError, match="lone surrogate"):
        tokenizer.encode("a\ud800")
    with pytest.raises(InvalidInputError, match="prompt must be a string"):
        tokenizer.encode(b"a")
    for token in (-1, 2**32, 1.5):
        with pytest.raises(InvalidInputError, match="each token id"):
            tokenizer.decode([token])


def test_llama_2s_tokenizer_class(tmp_path):
    """transformers rebuilds this class's pipeline from the vocabulary."""
    write_tokenizer(tmp_path, sentencepiece=True)
    change_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    tokenizer = load_tokenizer(tmp_path)
    ids = tokenizer.encode("the 日 water")
    assert (ids.count(BOS), tokenizer.decode(ids), tokenizer.token_text(ids[-1])) == (1, "the 日 water", " water")
    assert tokenizer.encode_chat(HELLO).count(BOS) == 1


@pytest.mark.parametrize("declared", ["LlamaTokenizerFast", None])
def test_a_byte_level_tokenizer_with_the_wrong_class_or_none(tmp_path, byte_level, declared):
    """Some Llama 3 fine-tunes declare Llama 2's class."""
    change_json(write_tiny_llama(tmp_path) / "tokenizer_config.json", tokenizer_class=declared)
    assert load_tokenizer(tmp_path).encode("the water é") == byte_level.encode("the water é")


def test_saved_truncation_and_padding_do_not_apply(tmp_path, byte_level):
    path = str(write_tokenizer(tmp_path) / "tokenizer.json")
    saved = tokenizers.Tokenizer.from_file(path)
    saved.enable_truncation(8)
    saved.enable_padding(length=8)
    saved.save(path)
    tokenizer = load_tokenizer(tmp_path)
    for text in ("a", "a" * 20):
        assert tokenizer.encode(text) == byte_level.encode(text)


@pytest.mark.parametrize("written", [0, 1, 2])
@pytest.mark.parametrize("added", [False, True])
def test_a_chat_has_exactly_one_bos(tmp_path, byte_level, written, added):
    write_tokenizer(tmp_path, chat_template=CHAT_TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }}" * written))
    if not added:
        change_json(tmp_path / "tokenizer.json", post_processor=None)
    body = byte_level.encode("user: hello<|end|>\nassistant:", add_special_tokens=False)
    assert load_tokenizer(tmp_path).encode_chat(HELLO) == [BOS] * bool(written or added) + body


def test_chat_options(byte_level):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    ids = byte_level.encode_chat([{"role": "user", "content": parts}], add_generation_prompt=False)
    assert byte_level.decode(ids, skip_special_tokens=False) == "<s>user: one\ntwo<|end|>\n"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "messages must be a list"),
        ("hello", "messages must be a list"),
        (HELLO[0], "messages must be a list"),
        (["hello"], r"messages\[0\] must be a mapping"),
        ([*HELLO, {"content": "a"}], r"messages\[1\]\.role"),
        ([{"role": "user"}], r"messages\[0\]\.content"),
        ([{"role": "user", "content": [{"type": "image"}]}], r"messages\[0\]\.content"),
        ([{"role": "user", "content": "\ud800"}], "messages must be valid Unicode"),
        ([{"role": "robot", "content": "a"}], "messages were refused by the chat template: unknown role"),
    ],
)
def test_bad_messages_are_named(byte_level, messages, message):
    with pytest.raises(InvalidInputError, match=message):
        byte_level.encode_chat(messages)


def test_a_missing_template(tmp_path):
    with pytest.raises(InvalidInputError, match="messages need a chat template"):
        load_tokenizer(write_tokenizer(tmp_path, chat_template=None)).encode_chat(HELLO)


def test_a_plain_folder_needs_no_disk_to_write_to(tmp_path, monkeypatch, byte_level):
    (write_tokenizer(tmp_path, chat_template=None) / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert load_tokenizer(tmp_path).encode_chat(HELLO) == byte_level.encode_chat(HELLO)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json.*skip_tokenizer_init"),
        ("tokenizer.json", '{"version": "1.', "tokenizer.json is not valid JSON"),
        ("tokenizer.json", "{}", "tokenizer in .* cannot be loaded"),
        ("tokenizer_config.json", "{,}", "tokenizer_config.json is not valid JSON"),
        pytest.param("tokenizer_config.json", "[" * 10**5, "tokenizer_config.json is nested too deeply", id="deep"),
    ],
)
def test_a_broken_tokenizer(tmp_path, file, content, message):
    (write_tokenizer(tmp_path) / file).unlink()
    if content is not None:
        (tmp_path / file).write_bytes(content.encode())
    with pytest.raises(CheckpointError, match=message):
        load_tokenizer(tmp_path)


def test_a_tokenizers_code_is_not_run(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "custom.py").write_text("raise SystemExit('the code ran')")
    custom = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    change_json(tmp_path / "tokenizer_config.json", **custom)
    with pytest.raises(CheckpointError, match="code is never run"):
        load_tokenizer(tmp_path)


def test_threads_can_share_a_tokenizer(tokenizer):
    def work(index):
        text = f"the water {index} " * 50
        ids = tokenizer.encode(text, add_special_tokens=index % 2 == 0)
        return ids, tokenizer.decode(ids), tokenizer.encode_chat([{"role": "user", "content": text}])

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(64))) == list(map(work, range(64)))


def test_text_needs_no_jax_and_prints_nothing(tmp_path):
    script = (
        "import sys; from jaxserve.text import detokenize, tokenizer; "
        "tokenizer.load_tokenizer(sys.argv[1]).encode('a'); assert 'jax' not in sys.modules"
    )
    run = subprocess.run([sys.executable, "-c", script, write_tiny_llama(tmp_path)], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
