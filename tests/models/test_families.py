"""Mistral, Qwen and Phi-3, and the kinds of RoPE that came with them, against transformers' recorded answers."""

import functools

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve.convert import write_converted
from jaxserve.errors import CheckpointError, InvalidInputError
from jaxserve.models import fused, llama, load_config, load_model, make_batch, make_cache
from jaxserve.models.loading import open_model
from jaxserve.models.rope import frequencies
from jaxserve.text.tokenizer import load_tokenizer
from tests.checkpoints import CONFIG, declare_tokenizer, of_family, write_json, write_tiny_llama
from tests.models import rounding
from tests.models.stepping import logits_of, relative_error
from tests.models.test_convert import assert_same
from tests.models.test_llama import assert_answers, sequences_of
from tests.references import FAMILIES, SETTINGS, SIZES, TOKENIZERS, load_reference

REFERENCE = load_reference("families")
SUPPORTED = r"Llama 2 or 3 \(LlamaForCausalLM\), Mistral .* Qwen2 or 2.5 .* Qwen3 .* Phi-3 \(Phi3ForCausalLM\)"

jitted_batch = jax.jit(functools.partial(make_batch, page_size=16))


def config_of(folder, raw):
    write_json(folder / "config.json", raw)
    return load_config(folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_equals_transformers(tmp_path, monkeypatch, name):
    # Op by op, the cases share what is compiled, which takes a fifth of the time.
    monkeypatch.setattr(llama.Layer, "__call__", llama.Layer.__call__.__wrapped__)
    (overrides, length), case = FAMILIES[name], REFERENCE["cases"][name]
    model = load_model(write_tiny_llama(tmp_path, **overrides), dtype="float32", max_model_len=length)
    cache, logits = make_cache(model, num_pages=7), []
    for chunk, end in zip(np.reshape(sequences_of([case]), (2, 56)), (56, 112), strict=True):
        hidden, cache = model(jitted_batch(chunk, np.array([[3, 6, 0, 5, 1, 4, 2]]), [end], [0, 56]), cache)
        logits.append(model.logits(hidden))
    assert_answers(np.concatenate(logits), [case])


@pytest.mark.parametrize(
    ("changes", "theirs"), [*zip(SETTINGS, REFERENCE["settings"], strict=True)], ids=range(len(SETTINGS))
)
def test_a_configuration_is_read_as_transformers_reads_it(tmp_path, changes, theirs):
    config, at = config_of(tmp_path, SIZES | changes), "model.layers.0."
    shapes = {name: shape for parts in llama.layout(config, own_head=True).values() for name, shape in parts.items()}
    assert {name.removeprefix(at): list(shapes[name]) for name in shapes if name.startswith(at)} == theirs["shapes"]
    for name in ("head_dim", "max_position_embeddings", "rms_norm_eps"):
        assert getattr(config, name) == theirs[name]
    assert [window or 0 for window in config.windows] == theirs["windows"]
    np.testing.assert_allclose(frequencies(config.rope), theirs["frequencies"], rtol=1e-6)
    assert config.rope.gain == pytest.approx(theirs["gain"])


@pytest.mark.parametrize(
    ("name", "default", "longest"), [("qwen2_yarn", 256, 256), ("longrope_long", 64, 512), ("dynamic_long", 64, 192)]
)
def test_the_context_limit_and_the_length_at_which_frequencies_change(tmp_path, name, default, longest):
    config = config_of(tmp_path, CONFIG | FAMILIES[name][0])
    assert (config.length(None), config.length(longest)) == (default, longest)
    short, edge, past = (frequencies(config.limited(length).rope).tolist() for length in (2, 64, 65))
    assert short == edge and (past != edge) == (default < longest)
    with pytest.raises(InvalidInputError, match=f"the model has {longest} positions"):
        load_model(tmp_path, max_model_len=longest + 1)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (of_family("mixtral"), f"MixtralForCausalLM.*{SUPPORTED}"),
        (of_family("qwen3_moe", architectures=["Qwen3MoeForCausalLM"]), f"Qwen3MoeForCausalLM.*{SUPPORTED}"),
        (of_family("gemma2"), f"Gemma2ForCausalLM.*{SUPPORTED}"),
        (of_family("mistral", architectures=["MistralModel"]), f"MistralModel.*{SUPPORTED}"),
        (of_family("qwen2", architectures=["LlamaForCausalLM"]), f"'qwen2'.*{SUPPORTED}"),
        (of_family("qwen2", is_causal=False), f"an embedding model.*{SUPPORTED}"),
        (of_family("mistral", sliding_window=0), "sliding_window must be an integer"),
        (of_family("qwen2", use_sliding_window="false"), "use_sliding_window must be True or False"),
        (of_family("qwen3", layer_types=["full_attention"]), "layer_types must be a list of 2"),
        (of_family("qwen3", layer_types=["linear_attention"] * 2), "layer_types must be a list of 2"),
        (of_family("qwen3", layer_types=["sliding_attention"] * 2), "no sliding_window is in use"),
        (of_family("phi3", partial_rotary_factor=0.1), "a whole number of pairs"),
        (of_family("phi3", rope_scaling={"type": "su", "short_factor": [1]}), "short_factor must be a list of 16"),
        (of_family("qwen2", rope_scaling={"type": "yarn", "factor": -4}), "factor must be"),
    ],
    ids=range(14),
)
def test_what_would_run_wrongly_is_refused(tmp_path, raw, message):
    with pytest.raises(CheckpointError, match=message):
        config_of(tmp_path, CONFIG | raw)


def test_an_embedding_model_with_a_generators_architecture_is_refused(tmp_path):
    write_json(tmp_path / "modules.json", [{"type": "sentence_transformers.models.Pooling"}])
    with pytest.raises(CheckpointError, match=f"an embedding model.*{SUPPORTED}"):
        config_of(tmp_path, CONFIG | of_family("qwen3"))


@pytest.mark.parametrize("quantization", ["fp8_static", "int8", "int4"])
def test_joined_projections_are_quantised_as_a_llamas_parts_are(tmp_path, quantization):
    folders = [write_tiny_llama(tmp_path / name, **of_family(name, num_hidden_layers=1)) for name in ("phi3", "llama")]
    assert "model.layers.0.self_attn.qkv_proj.weight" in load_file(folders[0] / "model.safetensors")
    if quantization == "fp8_static":
        folders = list(map(rounding.add_input_scales, folders))
    assert_same(*(load_model(folder, quantization=quantization) for folder in folders))


@pytest.mark.parametrize(("name", "quantization"), [("phi3", "int4"), ("qwen3", "fp8")])
def test_converted_folders(tmp_path, name, quantization):
    folder = write_tiny_llama(tmp_path / "model", **FAMILIES[name][0])
    write_converted(folder, tmp_path / "out", quantization=quantization, with_tokenizer=False)
    assert_same(load_model(tmp_path / "out"), load_model(folder, quantization=quantization))


@pytest.mark.parametrize(("kind", "theirs"), [*zip(TOKENIZERS, REFERENCE["tokenizers"], strict=True)], ids=range(6))
def test_tokenizers_and_chats_equal_transformers(tmp_path, kind, theirs):
    tokenizer = load_tokenizer(declare_tokenizer(tmp_path, *kind))
    assert tokenizer.encode(theirs["text"]) == theirs["token_ids"]
    assert tokenizer.decode(theirs["token_ids"]) == theirs["text"]
    assert tokenizer.encode_chat(theirs["messages"]) == theirs["chat_ids"]


@pytest.mark.parametrize(
    ("name", "described"),
    [
        ("mistral", "fused layers"),
        ("qwen2", "fused layers"),
        ("phi3", "fused layers"),
        ("qwen3", "fused layers"),
        ("longrope_short", "layers in XLA, since the fused ones have no partial rotation"),
    ],
)
def test_the_fused_layers_serve_only_what_they_compute(tmp_path, name, described):
    write_json(tmp_path / "config.json", CONFIG | FAMILIES[name][0])
    model = open_model(tmp_path, load_format="dummy").outline()
    assert fused.describe(model, "hopper").startswith(described)
    assert fused.serves(model, "hopper", 8) == described.startswith("fused")


@pytest.mark.hopper
@pytest.mark.parametrize("name", FAMILIES)
def test_hopper_is_as_near_to_float32_as_xla_is(tmp_path, name):
    (overrides, length), sequences = FAMILIES[name], sequences_of([REFERENCE["cases"][name]] * 2)
    folder = write_tiny_llama(tmp_path, **overrides)
    exact = logits_of(load_model(folder, dtype="float32", max_model_len=length), sequences)
    model = load_model(folder, dtype="bfloat16", max_model_len=length)
    hopper, plain = (  # the first step has more tokens than one fused launch takes
        relative_error(logits_of(model, sequences, decoded=32, implementation=kernels), exact)
        for kernels in ("hopper", "xla")
    )
    assert hopper < 1.2 * plain
