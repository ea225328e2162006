"""With `deterministic`, results are compared bit for bit: there is no tolerance in this file but the reference's."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine.outline import Outline
from jaxserve.errors import InvalidInputError
from jaxserve.kernels import tiling
from jaxserve.models import fused, load_model, make_cache
from jaxserve.parallel import mesh as meshes
from jaxserve.runner import pieces
from jaxserve.runner.batch import Layout
from jaxserve.runner.forward import Weights
from tests.checkpoints import WORDS, write_tiny_llama
from tests.engine.conftest import flatten, preempting
from tests.models.dense import dense_logits
from tests.models.stepping import relative_error
from tests.references import adapters, vision
from tests.seq2seq import checkpoints as seq2seq
from tests.server.harness import QUICK_COMPILES, Server, ask
from tests.shard.router import EVERY_SAMPLER, Router, Shard, request
from tests.split.nodes import Node, pair, write_secret
from tests.vision_checkpoints import write_tiny_vision

EXACT = {"dtype": "bfloat16", "deterministic": True}
CROWDED = {"kv_cache_tokens": 400, "max_num_seqs": 12, "max_num_batched_tokens": 45}
ROOMY = {"kv_cache_tokens": 4096, "max_num_seqs": 3, "max_num_batched_tokens": 200, "enable_prefix_caching": False}
PLAIN = [
    {"temperature": 0},
    {"temperature": 1.3},
    {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2},
    {"top_p": 0.95, "frequency_penalty": 0.3, "n": 2},
]
RARE = [
    {"typical_p": 0.9, "no_repeat_ngram_size": 2},
    {"mirostat_mode": 2, "logprobs_mode": "processed_logprobs"},
    {"tfs": 0.95, "top_a": 0.1},
    {"use_beam_search": True, "n": 2, "temperature": 0, "seed": None},
    {"regex": "[a-z ]{40}", "ignore_eos": False},
]


def work(settings, count=12, seed=0):
    """Half of the prompts begin alike, and some pass the keys of a step of attention."""
    random = np.random.default_rng(seed)
    common = random.integers(3, 500, 150).tolist()
    prompts = [
        common[: i % 2 * random.integers(20, 150)] + random.integers(3, 500, random.integers(1, 40)).tolist()
        for i in range(count)
    ]
    base = {"max_tokens": 24, "logprobs": 3, "ignore_eos": True}
    return prompts, [SamplingParams(**base | {"seed": i} | settings[i % len(settings)]) for i in range(count)]


def bits(result):
    return [
        (out.token_ids, [{token: entry.logprob for token, entry in at.items()} for at in out.logprobs])
        for out in result.outputs
    ]


def alone(llm, prompts, params, **each):
    return [
        bits(llm.generate([prompt], params[i], **{name: values[i] for name, values in each.items()})[0])
        for i, prompt in enumerate(prompts)
    ]


def check_any_batch(llm, prompts, params, **each):
    """The first pass has the cache's pages as chunks made them; the last finds those that decoding made."""
    with preempting(llm):
        together = llm.generate(prompts, params, **each)
        backwards = llm.generate(prompts[::-1], params[::-1], **{name: its[::-1] for name, its in each.items()})[::-1]
    assert any(result.num_cached_tokens for result in backwards)
    assert [*map(bits, together)] == [*map(bits, backwards)] == alone(llm, prompts, params, **each)
    return together


def scores_equal(llm, results, **each):
    texts = [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results]
    scored = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=3), **each)
    return all(
        [
            {token: entry.logprob for token, entry in at.items()}
            for at in its.prompt_logprobs[len(one.prompt_token_ids) :]
        ]
        == bits(one)[0][1]
        for one, its in zip(results, scored, strict=True)
    )


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder, **EXACT, **CROWDED) as llm:
        yield llm


def test_batch_chunks_hits_and_preemption_change_no_bit_and_scoring_agrees(llm):
    assert scores_equal(llm, check_any_batch(llm, *work([*PLAIN, {"no_repeat_ngram_size": 2}])))


@pytest.mark.slow
def test_nor_do_they_with_the_rare_settings(llm):
    results = check_any_batch(llm, *work(PLAIN + RARE, 18))
    assert scores_equal(llm, [results[4], results[6]])


@pytest.mark.slow
def test_nor_in_float16_with_a_processor_ranked_choices_and_the_other_filters(tiny_folder):
    """Each row meets the stages that only its neighbours need."""
    settings = [
        {"logits_processors": {"flatten": 2.0}, "logprobs_mode": "processed_logprobs"},
        {"best_of": 3, "n": 2, "min_p": 0.05, "min_tokens": 5},
        {"skew": 0.5, "xtc_probability": 0.5, "smoothing_factor": 0.3, "logprobs_mode": "processed_logprobs"},
        {"dynatemp_max": 1.5, "nsigma": 2.0, "logprobs_mode": "processed_logprobs"},
        {"tfs": 0.9, "dry_multiplier": 0.8, "watermark": True},
    ]
    with LLM(tiny_folder, **EXACT | {"dtype": "float16"}, **CROWDED, logits_processors=[flatten]) as llm:
        check_any_batch(llm, *work(settings, 10))


def test_an_answer_is_the_same_on_the_pages_that_decoding_left(llm):
    (prompt, *_), (params, *_) = work([{"temperature": 0, "max_tokens": 60}], seed=1)
    (first,) = llm.generate([prompt], params)
    (rest,) = llm.generate(
        [prompt + first.outputs[0].token_ids[:40]],
        SamplingParams(max_tokens=20, temperature=0, logprobs=3, ignore_eos=True),
    )
    assert rest.num_cached_tokens > len(prompt)
    assert bits(rest) == [tuple(part[40:] for part in bits(first)[0])]


def test_another_start_with_other_limits_gives_the_same(llm, tiny_folder):
    prompts, params = work(PLAIN[:2], 6)
    with LLM(tiny_folder, **EXACT, **ROOMY) as other:
        assert [*map(bits, other.generate(prompts, params))] == [*map(bits, llm.generate(prompts, params))]


@pytest.mark.slow
def test_by_default_the_bits_differ(tiny_folder):
    prompts, params = work(PLAIN)
    with LLM(tiny_folder, dtype="bfloat16", **CROWDED) as llm:
        together = llm.generate(prompts, params)
        assert [*map(bits, together)] != alone(llm, prompts, params)
        assert not scores_equal(llm, together)


@pytest.mark.slow
def test_in_float32_it_is_the_default_engines_answer(tiny_llm, tiny_folder):
    prompts, params = work(PLAIN + RARE, 9)
    with LLM(tiny_folder, **EXACT | {"dtype": "float32"}, **CROWDED) as llm:
        llm._engine.warm_up()
        results = check_any_batch(llm, prompts, params)
        assert llm._engine.stats().compiles_since_ready == 0
    for ours, theirs in zip(results, tiny_llm.generate(prompts, params), strict=True):
        assert [out.token_ids for out in ours.outputs] == [out.token_ids for out in theirs.outputs]
        assert ours.outputs[0].cumulative_logprob == pytest.approx(theirs.outputs[0].cumulative_logprob, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "fp8", "kv_cache_dtype": "fp8"},
        {"quantization": "int4"},
        {"max_attention_window_size": 40, "sink_token_length": 4, "kv_cache_tokens": 208},
        {"tensor_parallel_size": 4},
        {"kv_cache_host_memory_bytes": 2**21, "gpu_weights_percent": 0.5},
    ],
    ids=str,
)
def test_it_goes_with(tiny_folder, options):
    with LLM(tiny_folder, **EXACT, **CROWDED | options) as llm:
        assert scores_equal(llm, check_any_batch(llm, *work(PLAIN[:2])))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.hopper), "ampere", "xla"])
def test_on_a_card(tmp_path, backend):
    """Steps have every size of piece, and more rows than a slice. The narrow matrices are split among blocks."""
    folder = write_tiny_llama(tmp_path, hidden_size=1024, intermediate_size=2048, num_attention_heads=8)
    limits = {"kv_cache_tokens": 4096, "max_num_seqs": 96, "max_num_batched_tokens": 300}
    with LLM(folder, **EXACT, **limits, attention_backend=backend) as llm:
        assert scores_equal(llm, check_any_batch(llm, *work(PLAIN + RARE[:1], 120)))


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_an_adapter_in_any_slot(tmp_path, shards):
    names, (prompts, params) = ["all", "rslora", None, "patterns", "plain"], work(PLAIN[:2], 15)
    options = {"lora_modules": {name: adapters.SAVED / name for name in filter(None, names)}, "max_loras": 3}
    prompts = [[token % 250 for token in prompt] for prompt in prompts]
    with LLM(
        adapters.MODELS["llama"](tmp_path),
        **EXACT,
        **CROWDED | {"kv_cache_tokens": 256},
        **options,
        tensor_parallel_size=shards,
    ) as llm:
        assert scores_equal(llm, check_any_batch(llm, prompts, params, adapter=names * 3), adapter=names * 3)


@pytest.mark.parametrize(
    "dtype", [pytest.param("float32", marks=pytest.mark.slow), pytest.param("bfloat16", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("kind", ["images", "whisper80", "t5_gated"])
def test_with_an_encoder(tmp_path, kind, dtype):
    if kind == "images":
        folder, prompts = write_tiny_vision(tmp_path), [vision.prompt_of(case) for case in vision.CASES] * 2
    elif kind == "whisper80":
        sounds = [seq2seq.sound(seed, 0.5 + seed / 4) for seed in range(6)]
        folder, prompts = (
            seq2seq.MODELS[kind](tmp_path),
            [{"multi_modal_data": {"audio": (one, seq2seq.RATE)}} for one in sounds],
        )
    else:
        folder, prompts = seq2seq.MODELS[kind](tmp_path), [list(range(3, 3 + size)) for size in (1, 9, 31, 5, 40, 17)]
    params = work(PLAIN[:2], 6)[1]
    sizes = {"max_num_seqs": 6, "max_num_batched_tokens": 1024, "kv_cache_tokens": 16384}
    with LLM(folder, **EXACT | {"dtype": dtype}, **sizes, enable_prefix_caching=False) as llm:
        assert [*map(bits, llm.generate(prompts, params))] == alone(llm, prompts, params)


def fused_pass(folder):
    model = load_model(folder, dtype="float16")
    cache, hidden = (
        dataclasses.replace(make_cache(model, num_pages=12), implementation="hopper"),
        np.zeros((2 + 140, model.config.hidden_size), "f2"),
    )
    return model, pieces.Piecewise(
        Weights(model), cache, None, jax.device_put(hidden), max_rows=2, max_pages=12, slides=False
    )


@pytest.mark.slow
def test_the_fused_pieces_are_right_in_the_interpreter(tmp_path, monkeypatch):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder, tokens = write_tiny_llama(tmp_path, **shape, num_hidden_layers=1), np.arange(3, 23)
    find, attend = tiling.find_target, fused._attend
    monkeypatch.setattr(tiling, "find_target", lambda name, _, **options: find(name, True, **options))
    monkeypatch.setattr(fused, "_attend", lambda *args: attend(*args[:5], "xla"))
    model, forward = fused_pass(folder)
    assert forward.describe() == "fused layers; deterministic, 16 tokens at a time"
    forward.set_pages(np.array([[0, 0, 3], [0, 1, 1]], np.int32))
    layout = Layout(32, 2)
    packed = layout.idle()
    fields = layout.unpack(packed)
    fields.tokens[:20], fields.kv_lengths[0], fields.query_starts[1:], fields.sample_indices[0] = tokens, 20, 20, 19
    forward.run(layout, packed, np.zeros(2, np.int32))
    assert relative_error(np.asarray(model.logits(forward.hidden[2:22])), dense_logits(folder, tokens)) < 0.003
    np.testing.assert_array_equal(forward.hidden[0], forward.hidden[21])


@pytest.mark.slow
def test_the_fused_pieces_lower_for_cuda_with_no_matmul_of_xlas(tiny_folder, monkeypatch):
    monkeypatch.setattr(pieces, "on_gpu", lambda: True)
    calls = list(
        fused_pass(tiny_folder)[1]._step_calls([Layout(size, 2) for size in (140, 130, 8)], np.zeros(2, np.int32))
    )
    assert [call.variant.tokens for call in calls] == [192, 8]
    for program, variant, arguments in calls:
        text = program.trace(variant, *arguments).lower(lowering_platforms=("cuda",)).as_text()
        assert text.count("@mosaic_gpu") == 4 and "dot_general" not in text


def as_on_hopper(folder, monkeypatch, **options):
    """A runner that has the shapes of its arrays, and an H100's attention."""
    monkeypatch.setattr(pieces, "on_gpu", lambda: True)
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 256, "kv_cache_tokens": 2048}
    runner = Outline(EngineOptions(model=folder, **EXACT | limits | options), None).runner
    runner.attach(dataclasses.replace(runner.forward.cache, implementation="hopper"), None, 64)
    return runner


@pytest.mark.parametrize("deterministic", [True, False])
def test_an_encoder_decoder_starts_on_hopper(tmp_path, monkeypatch, deterministic):
    folder = seq2seq.write_t5(tmp_path)
    forward = as_on_hopper(folder, monkeypatch, deterministic=deterministic).forward
    assert forward.describe().startswith("layers in XLA, since the fused ones have no cross-attention")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "options", "present", "absent"),
    [
        (seq2seq.write_t5, {}, "attention_unsplit", "attention_decode"),
        (seq2seq.write_whisper, {}, "attention_unsplit", "attention_decode"),
        (write_tiny_vision, {}, "attention_unsplit", "attention_decode"),
        (write_tiny_llama, {"quantization": "fp8", "kv_cache_dtype": "fp8", "enable_lora": True}, "layer", "dot_gen"),
    ],
)
def test_a_piece_lowers_for_hopper(tmp_path, monkeypatch, write, options, present, absent):
    runner = as_on_hopper(write(tmp_path), monkeypatch, **options)
    ((program, variant, arguments),) = runner.forward._step_calls([Layout(256, 4)], np.zeros(4, np.int32))
    traced = program.trace(variant, *arguments)
    assert present in str(traced.jaxpr) and absent not in str(traced.jaxpr)
    assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [True, False])
def test_no_sum_across_shards_is_left_to_a_ring(tiny_folder, deterministic):
    """A CPU's all-reduce has one order anyway, so no result shows this."""
    with LLM(tiny_folder, **EXACT | {"deterministic": deterministic}, **ROOMY, tensor_parallel_size=2) as llm:
        runner = llm._engine.runner
        with meshes.using(runner.mesh):
            ((program, variant, arguments),) = runner.forward._step_calls([Layout(8, 3)], runner._sampler.last)
            assert ("all_reduce" in program.trace(variant, *arguments).lower().as_text()) != deterministic


@pytest.mark.slow
def test_a_server_compiles_nothing_once_it_is_ready(tiny_folder):
    prompts, _ = work(PLAIN, 8)
    settings = [*PLAIN, *RARE[:4]]
    base = {"max_tokens": 8, "logprobs": 1, "prompt_logprobs": 0, "ignore_eos": True, "seed": 3}
    requests = [ask(prompt, **base | its) for prompt, its in zip(prompts, settings, strict=True)]
    flags = (f"--{name}={value}" for name, value in CROWDED.items())
    with Server(tiny_folder, "--deterministic", "--dtype=bfloat16", *flags, fake=False) as server:
        generate = server.ready().stub.Generate
        together = [call.result() for call in [generate.future(one) for one in requests]]
        for one, first in zip(requests, together, strict=True):
            again = generate(one)
            assert (again.outputs, again.prompt_logprobs) == (first.outputs, first.prompt_logprobs)
        assert server.stats().compiles_since_ready == 0


@pytest.mark.slow
def test_behind_tgis_router(tiny_folder):
    choosers = [None, EVERY_SAMPLER | {"seed": 1}, {"do_sample": True, "top_p": 0.9, "seed": 2}] * 2

    def messages():
        return [request(" ".join(WORDS.split()[: 9 + 11 * i]), 10, one) for i, one in enumerate(choosers)]

    flags = "--deterministic", "--dtype=bfloat16", "--max-num-seqs=4", "--kv-cache-tokens=2048"
    with Shard(tiny_folder, *flags, **QUICK_COMPILES, JAX_LOG_COMPILES="1") as shard:
        router = Router(shard, shard.warm_up(1, 40, 1).max_supported_total_tokens, 40)
        compiles = shard.log.count("Finished XLA compilation")
        together, apart = router.run(*messages()), [router.run(one)[0] for one in messages()]
        assert any(entry.request.cache_len for entry in apart)
        assert [(one.ids, one.logprobs) for one in together] == [(one.ids, one.logprobs) for one in apart]
        assert shard.log.count("Finished XLA compilation") == compiles > 0


@pytest.mark.slow
def test_split_servers_give_one_servers_bits_and_refuse_a_peer_that_would_not(tiny_folder, tmp_path):
    secret, params = write_secret(tmp_path), work(PLAIN[1:2], 1)[1][0]
    prompts, options = [list(range(first, first + 101)) for first in (9, 200)], EXACT | {"enable_lora": True}
    with pair(tiny_folder, secret, options, {"max_num_batched_tokens": 7}) as (context, generation):
        results = generation.generate(prompts, params)
        assert all(result.num_cached_tokens for result in results)
        assert [*map(bits, results)] == [*map(bits, context.alone(prompts, params))]
        peers = {"kv_role": "generation", "context_peers": [context.address], "kv_secret_file": secret}
        for other in ({"deterministic": False}, {"max_loras": 3}):
            with pytest.raises(InvalidInputError, match=f"is refused: its {next(iter(other))} is"):
                Node(tiny_folder, options | other, **peers).close()


def test_what_would_depend_on_the_batch_is_refused(llm, tiny_folder):
    with pytest.raises(InvalidInputError, match="draft_token_ids cannot be used with a deterministic"):
        llm.generate([3, 4], SamplingParams(draft_token_ids=[5]))
    with pytest.raises(InvalidInputError, match="speculative_config cannot be used with deterministic"):
        LLM(tiny_folder, **EXACT, speculative_config={"method": "ngram", "num_speculative_tokens": 2})
    with pytest.raises(InvalidInputError, match="a multiple of 16 with deterministic"):
        LLM(tiny_folder, **EXACT, enable_lora=True, max_lora_rank=8)
