"""Files of settings: what a writer of the format wrote is read back, and any edit is read or refused."""

import json
import warnings

import msgspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from jaxserve import files, speculation
from jaxserve.bench import workload
from jaxserve.bench.options import OfflineOptions
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.frontends import bodies
from jaxserve.frontends.triton.startup import plan_startup
from jaxserve.models import kinds
from jaxserve.server import arguments
from jaxserve.simulate import profile
from tests.checkpoints import CONFIG, write_json
from tests.conftest import examples
from tests.frontends.triton.repositories import ENGINE, QUEUE, write_llmapi, write_model
from tests.frontends.triton.test_repository import YAML
from tests.parsers.inputs import damaged, edited, value_or
from tests.references.adapters import SAVED
from tests.seq2seq.checkpoints import write_t5, write_whisper
from tests.simulate.profiles import made_up
from tests.vision_checkpoints import write_tiny_vision

OWN = {"api-key": "list", "revision": "value", "speculative-config": "value", "max-num-images": "value"}
OWN |= {"lora-modules": "list", "kv-cache-host-memory-bytes": "value", "enable-prefix-caching": "switch"}
FLAGS = b"""model: m
api-key: [a, b]
swap-space: 4
enable-prefix-caching: no
limit-mm-per-prompt: {image: 2}
lora-modules:
  - a=b
speculative-config: {method: ngram, num_speculative_tokens: 2}
"""
YAML_WORDS = [
    *(bytes([one]) for one in b"[]{}:-\"'\n\t&*?|#\xe9\0"),
    b" !!int ",
    b" !!bool ",
    b" !!timestamp ",
    b" !!set ",
]
YAML_WORDS += [b"2024-13-01", b'"\\UFFFFFFFF"', b"0x_", b".inf", b"1e400", b"<<: ", b"\n---\n", b"9" * 5000]
PBTXT_WORDS = [
    *(bytes([one]) for one in b"[]{}<>:-\"'\n\\#,\xe9"),
    b"${a}",
    b"\\xff",
    b"\\U99999999",
    b"9" * 5000,
    b"inf",
]
MEDUSA = {"method": "medusa", "model": "m", "num_speculative_tokens": 1}
documents = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e300, 1e300) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("settings") / "file"


def flags_of(file):
    return arguments.translate(["--config", str(file)], {}, OWN).arguments


@examples(60)
@given(st.lists(st.sampled_from([b"a", b"\n", b"\r", b"\xef\xbb\xbf", b"\xc3", b"\xa9", b"\xe2\x80\xa8", b"\0"])))
def test_text_is_read_as_python_reads_it_or_its_bad_line_is_named(file, parts):
    file.write_bytes(raw := b"".join(parts))
    lines = raw.decode(errors="replace").replace("\0", "\ufffd").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if bad := [number for number, line in enumerate(lines, 1) if "\ufffd" in line]:
        with pytest.raises(InvalidInputError, match=f"^it, line {bad[0]}: .*UTF-8"):
            files.read_text(file, "it")
    else:
        assert files.read_text(file, "it") == file.read_text("utf-8-sig")


@examples(40)
@given(documents, st.booleans(), st.data())
def test_a_body_is_read_as_json_reads_it_or_is_refused(document, escaped, data):
    raw = json.dumps(document, ensure_ascii=escaped).encode()
    assert bodies.decode(raw) == document
    raw = data.draw(damaged(raw, [b"[" * 200, b"\\ud800", b"1e999", b"NaN", b"\xff", b'"']))
    with value_or(InvalidInputError):
        assert bodies.decode(raw) == json.loads(raw)


@examples(30)
@given(st.dictionaries(st.text("ab", min_size=1), documents, max_size=2), st.sampled_from([None, False, True]))
def test_a_mapping_in_a_config_file_becomes_its_json(file, mapping, flow):
    file.write_text(yaml.safe_dump({"speculative-config": mapping}, default_flow_style=flow))
    assert json.loads(flags_of(file)[0].removeprefix("--speculative-config=")) == mapping


@pytest.mark.parametrize("word", ["0123456", "1.10", "12:30", "1_000", "0x1F", "1.0e+3", "+7"])
def test_a_config_files_value_is_what_it_is_on_the_command_line(file, word):
    file.write_text(f"revision: {word}\napi-key: [{word}]\n")
    assert flags_of(file) == [f"--revision={word}", f"--api-key={word}", "--"]


def test_a_models_yaml_has_yamls_numbers(tmp_path):
    write_llmapi(tmp_path, "llama", YAML.replace("max_seq_len: 300", "max_seq_len: 8_192"))
    assert plan_startup(str(tmp_path), None, {}).options["max_model_len"] == 8192


@examples(80)
@given(damaged(FLAGS, YAML_WORDS))
def test_any_config_file_gives_flags_or_is_refused(file, raw):
    file.write_bytes(raw)
    with value_or(InvalidInputError):
        assert "--" in flags_of(file)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new")
    body = ENGINE[: ENGINE.index('  {\n    name: "streaming')].rstrip(",\n") + ENGINE[ENGINE.index("\n]") :] + QUEUE
    write_model(old, "llama", body, gpu_device_ids="0,1", kv_cache_free_gpu_mem_fraction="0.5", max_beam_width="2")
    write_llmapi(new, "llama", YAML)
    paths = old / "llama/config.pbtxt", new / "llama/1/model.yaml"
    return [(root, path, path.read_bytes()) for root, path in zip((old, new), paths, strict=True)]


@examples(60)
@given(st.sampled_from([0, 0, 1]), st.data())
def test_any_model_repository_is_planned_or_refused(repository, which, data):
    root, path, clean = repository[which]
    path.write_bytes(data.draw(damaged(clean, [PBTXT_WORDS, YAML_WORDS][which])))
    with value_or(InvalidInputError, most_bytes=None):
        assert plan_startup(str(root), str(root), {}).model == str(root)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each file of settings, with its content."""
    root = tmp_path_factory.mktemp("checkpoints")
    for name in ("smolvlm", "llava"):
        write_tiny_vision(root / name, name)
    write_whisper(root / "whisper")
    write_t5(root / "t5")
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    configs = {"llama": CONFIG | {"rope_scaling": scaling | {"original_max_position_embeddings": 64}}}
    for name in ("awq_g128", "gptq_ordered", "fp8_blocks", "w4a16_ignoring", "w8a8_qwen2"):
        configs[name] = json.loads((SAVED.parent / "quantized" / name / "config.json").read_bytes())
    for name, config in configs.items():
        (root / name).mkdir()
        write_json(root / name / "config.json", config)
    paths = [path for path in sorted(root.glob("*/*config.json")) if "tokenizer" not in path.name]
    return [(path, document) for path in paths if (document := json.loads(path.read_bytes()))]


@examples(200)
@given(st.data())
def test_any_edit_of_a_checkpoints_settings_is_read_or_refused(checkpoints, data):
    path, clean = data.draw(st.sampled_from(checkpoints))
    write_json(path, data.draw(edited(clean)))
    try:
        with (
            value_or(CheckpointError, InvalidInputError, most_bytes=300 << 20),
            warnings.catch_warnings(action="ignore"),
        ):
            assert kinds.load_config(path.parent).vocab_size > 0
            if "processor" in path.name:
                kinds.open_model(path.parent, load_format="dummy")
    finally:
        write_json(path, clean)


@examples(60)
@given(edited(json.loads(msgspec.json.encode(made_up()))))
def test_any_profile_is_read_as_it_stands_or_is_refused(file, document):
    write_json(file, document)
    with value_or(InvalidInputError):
        assert json.loads(msgspec.json.encode(profile.read(str(file))))["costs_ms"] == document["costs_ms"]


@examples(40)
@given(st.lists(st.text(min_size=1) | st.lists(st.integers(0, 999), min_size=1), min_size=1, max_size=3), st.data())
def test_a_file_of_prompts_gives_them_or_is_refused(file, prompts, data):
    records = [{"prompt" if isinstance(one, str) else "prompt_token_ids": one} for one in prompts]
    file.write_bytes(raw := "\n".join(json.dumps(one, ensure_ascii=False) for one in records).encode())
    options = OfflineOptions(dataset_path=file)
    assert [one.prompt for one in sorted(workload.file_samples(options), key=lambda one: one.name)] == prompts
    file.write_bytes(data.draw(damaged(raw, [b"[" * 99_999, b"\\ud800", b"9" * 5000, b"\xe9", b"\n", b"-"])))
    with value_or(InvalidInputError):
        assert all(one.prompt for one in workload.file_samples(options))


@examples(60)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3).map(tuple), min_size=1, max_size=4),
    st.sampled_from([repr, json.dumps, lambda tree: f"\ufeff\r\n  {json.dumps(tree, indent=1)}\r\n \r\n"]),
    st.data(),
)
def test_a_speculative_tree_gives_its_paths_or_is_refused(leaves, written, data):
    paths = sorted({leaf[: depth + 1] for leaf in leaves for depth in range(len(leaf))})
    config = MEDUSA | {"num_speculative_tokens": max(map(len, paths))}
    text = json.dumps(config | {"speculative_token_tree": written(paths[::-1])})
    assert list(speculation.read_config(text).speculative_token_tree) == paths
    words = [b"9" * 5000, b"0x" + b"f" * 5000, b"(" * 300, b"-" * 5000, b"{}", b"\\u0000", b"1j", b"None"]
    text = data.draw(damaged(text[::-1].encode(), [word[::-1] for word in words], 60))[::-1].decode(errors="replace")
    with value_or(InvalidInputError), warnings.catch_warnings(action="ignore"):
        assert speculation.read_config(text).num_speculative_tokens > 0


@pytest.mark.parametrize(
    "text",
    [
        '{"num_speculative_tokens": %s}' % ("9" * 5000),
        json.dumps(MEDUSA | {"speculative_token_tree": f"[(0x{'f' * 5000},)]"}),
    ],
    ids=["decimal", "hexadecimal"],
)
def test_a_number_that_python_will_not_convert_is_refused(text):
    with pytest.raises(InvalidInputError, match="speculative_"):
        speculation.read_config(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 10**5, "nest"),
        ("- " * 33, "nested more than 32"),
        ("a: !!bool x", "not valid YAML"),
        ("a: {b: !!int ''}", "not valid YAML"),
        ("a: !!timestamp x", "not valid YAML"),
        ('a: "\\UFFFFFFFF"', "not valid YAML"),
    ],
    ids=lambda text: text[:20],
)
def test_extreme_yaml_is_refused(file, text, message):
    file.write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        flags_of(file)


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("llama", "num_hidden_layers"),
        ("llava", "text_config num_hidden_layers"),
        ("llava", "vision_config num_hidden_layers"),
        ("whisper", "decoder_layers"),
        ("whisper", "encoder_layers"),
        ("t5", "num_layers"),
        ("t5", "num_decoder_layers"),
    ],
)
def test_a_vast_count_of_layers_is_refused(checkpoints, tmp_path, model, keys):
    (path,) = [path for path, _ in checkpoints if path.parts[-2:] == (model, "config.json")]
    config, (*section, key) = json.loads(path.read_bytes()), keys.split()
    (config[section[0]] if section else config)[key] = 10**6
    write_json(tmp_path / "config.json", config)
    with pytest.raises(CheckpointError, match=f"{key}.* from 1 to 4096"):
        kinds.load_config(tmp_path)
