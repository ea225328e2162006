"""`--model-repository`: what its files ask of the engine, and a server that has read them."""

import json

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from jaxserve.config import EngineInfo, EngineOptions
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.triton import words
from jaxserve.frontends.triton.calls import read_call
from jaxserve.frontends.triton.jobs import make_jobs
from jaxserve.frontends.triton.models import standard_catalogue
from jaxserve.frontends.triton.repository import read_repository
from jaxserve.frontends.triton.startup import plan_startup
from jaxserve.frontends.triton.tensors import Tensor
from jaxserve.runner import memory
from tests.checkpoints import of_family, write_json, write_tiny_llama, write_tokenizer
from tests.frontends.triton import repositories as made
from tests.frontends.triton.client import conversation, grpc_client, http_client, infer, streamed, tensors, texts
from tests.frontends.triton.repositories import write_llmapi, write_model, write_repository
from tests.server.fake_engine import HOLD
from tests.server.harness import Server

IDS = {"input_ids": [5, 6, 7], "input_lengths": 3, "request_output_len": 4}
YAML = """
model: acme/llama
backend: "pytorch"
tensor_parallel_size: 1
max_batch_size: 16
max_num_tokens: 512
max_seq_len: 300
kv_cache_config:
  free_gpu_memory_fraction: 0.5
  dtype: fp8
scheduler_config: {capacity_scheduler_policy: MAX_UTILIZATION}
speculative_config: {decoding_type: NGram, max_draft_len: 3}
triton_config:
  max_batch_size: 0
  decoupled: True
"""


def planned(path, model=None, **given):
    startup = plan_startup(str(path), model, given)
    EngineOptions(model=startup.model, **startup.options)
    return startup


@pytest.mark.parametrize(
    ("ids", "flags", "size", "devices"),
    [
        ("0,1;2,3", {}, 2, (0, 1)),
        ("4;5", {}, None, (4,)),
        ("4,5", {"tensor_parallel_size": 1}, 1, (4,)),
        ("4,5", {"gpu_device_ids": "1"}, None, ()),
    ],
)
def test_the_first_instances_cards_are_one_replica(tmp_path, ids, flags, size, devices):
    startup = planned(write_repository(tmp_path, "/weights", gpu_device_ids=ids), **flags)
    assert (startup.options.get("tensor_parallel_size"), startup.devices) == (size, devices)
    assert any("several instances" in note for note in startup.notes) == (";" in ids)


def test_the_engine_takes_the_repositorys_settings(tmp_path):
    parameters = {"batch_scheduler_policy": "MAX_UTILIZATION", "enable_kv_cache_reuse": "True", "max_beam_width": 2}
    parameters |= {
        "max_tokens_in_paged_kv_cache": 2560,
        "kv_cache_free_gpu_mem_fraction": 0.5,
        "gpu_device_ids": "2, 3",
    }
    parameters |= {"gpt_model_type": "V1", "decoding_mode": "lookahead", "lookahead_ngram_size": 4, "num_nodes": 1}
    startup = planned(write_repository(tmp_path, "/weights", **parameters))
    assert (startup.model, startup.devices) == ("/weights", (2, 3))
    assert startup.options == {
        "max_queued_requests": 50,
        "batch_scheduler_policy": "max_utilization",
        "enable_prefix_caching": True,
        "kv_cache_tokens": 2560,
        "tensor_parallel_size": 2,
        "kv_cache_free_gpu_mem_fraction": 0.5,
        "speculative_config": {"method": "lookahead", "model": None, "num_speculative_tokens": 3},
    }
    notes = "\n".join(startup.notes)
    assert all(word in notes for word in ("V1", "max_queue_delay_microseconds", "no effect: split"))
    assert startup.notes[-1].endswith(". llama: gpt_model_path, instance_group, num_nodes, preferred_batch_size")

    flagged = planned(tmp_path, "other", max_num_seqs=3, kv_cache_tokens=64)
    assert (flagged.model, flagged.options["max_num_seqs"], flagged.options["kv_cache_tokens"]) == ("other", 3, 64)
    assert "kv_cache_free_gpu_mem_fraction" not in flagged.options and "split: tokenizer_dir" in flagged.notes[-1]


def test_what_is_unset_has_tritons_default(tmp_path):
    options = planned(write_repository(tmp_path, "/weights", enable_kv_cache_reuse="${enable_kv_cache_reuse}")).options
    assert (options["batch_scheduler_policy"], options["enable_prefix_caching"]) == ("guaranteed_no_evict", False)


def test_a_calls_batch_size_does_not_lower_how_many_run_at_once(tmp_path):
    for batch, beams, rows in ((1, 1, None), (256, 1, None), (128, 4, 512), (2048, 1, 1024)):
        write_model(tmp_path, "llama", made.ENGINE, batch=batch, max_beam_width=beams)
        assert planned(tmp_path, "m").options.get("max_num_seqs") == rows


@pytest.mark.parametrize("policy", ["guaranteed_completion", "STATIC_BATCH"])
def test_the_other_scheduler_policies_never_evict(tmp_path, policy):
    startup = planned(write_repository(tmp_path, "/weights", batch_scheduler_policy=policy))
    assert startup.options["batch_scheduler_policy"] == "guaranteed_no_evict"
    assert ("static_batch" in "".join(startup.notes)) == (policy == "STATIC_BATCH")


def test_fields_that_do_not_shape_a_call_may_be_left_unfilled(tmp_path):
    write_repository(tmp_path, "/weights")
    text = (path := tmp_path / "llama/config.pbtxt").read_text()
    for filled in ("count: 1", "size: [ 8", "microseconds: 100", "max_queue_size: 50", "data_type: TYPE_FP16"):
        assert filled in text
        text = text.replace(filled, filled.rpartition(" ")[0] + " ${unfilled}")
    path.write_text(text)
    assert "max_queued_requests" not in planned(tmp_path).options
    assert read_repository(str(tmp_path)).main.outputs["cum_log_probs"].datatype == "FP32"


def test_the_llmapi_layout(tmp_path):
    write_llmapi(tmp_path, "tensorrt_llm", YAML)
    startup = planned(tmp_path)
    assert startup.model == "acme/llama" and [note.split(". ")[-1] for note in startup.notes] == [
        "tensorrt_llm: backend"
    ]
    assert startup.options == {
        "max_num_seqs": 16,
        "max_num_batched_tokens": 512,
        "max_model_len": 300,
        "batch_scheduler_policy": "max_utilization",
        "enable_prefix_caching": True,
        "kv_cache_free_gpu_mem_fraction": 0.5,
        "kv_cache_dtype": "fp8",
        "speculative_config": {"method": "ngram", "model": None, "num_speculative_tokens": 3},
    }


@pytest.mark.parametrize(("weights", "drafts"), [("/small", True), ("/weights/", False), ("${tokenizer_dir}", False)])
def test_a_draft_model_drafts_for_its_target_if_its_weights_are_named(tmp_path, weights, drafts):
    write_repository(tmp_path, "/weights")
    write_model(tmp_path, "a_draft", made.ENGINE, gpt_model_path="/engines/small", tokenizer_dir=weights)
    write_model(tmp_path, "script", made.BLS, tensorrt_llm_model_name="llama", tensorrt_llm_draft_model_name="a_draft")
    startup = planned(tmp_path)
    assert startup.model == "/weights" and "'a_draft' is not served" in startup.notes[-1]
    assert startup.options.get("speculative_config", {}).get("model") == ("/small" if drafts else None)
    assert ("without drafts" in "".join(startup.notes)) != drafts


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_with_a_bom_and_other_line_ends_read_the_same(tmp_path, newline):
    write_repository(tmp_path, "/poids é", max_beam_width=" 2 ")
    write_llmapi(tmp_path, "new", YAML.replace("acme/llama", "/engines/llama"))
    clean = planned(tmp_path), read_repository(str(tmp_path)).catalogue
    for path in [*tmp_path.glob("*/config.pbtxt"), *tmp_path.glob("*/1/model.yaml")]:
        path.write_text(path.read_text(), "utf-8-sig", newline=newline)
    assert (planned(tmp_path), read_repository(str(tmp_path)).catalogue) == clean and clean[0].model == "/poids é"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("max_batch_size: 8", "max_batch_size: ${size}", r"config.pbtxt:3 still has \$\{size\}"),
        ("decoupled: True", "decoupled: ${mode}", r"still has \$\{mode\}"),
        ("max_batch_size: 8", "max_batchsize: 8", 'cannot be parsed: 3:1 .* no field named "max_batchsize"'),
        ("max_batch_size: 8", "max_batch_size: -8", "max_batch_size must be"),
        ('name: "llama"', 'name: "alpaca"', "has the name 'alpaca', not its folder's"),
        ('"2560"', '"2,560"', "in model 'llama', max_tokens_in_paged_kv_cache must be one integer"),
        ('"0.5"', '"0,5"', "kv_cache_free_gpu_mem_fraction must be a number above 0"),
        ('"true"', '"ture"', "enable_kv_cache_reuse must be true or false"),
        ('"input_ids"', '"pixels"', "no model in .* is TensorRT-LLM's"),
        ("# The", "\udcff", "is not UTF-8"),
        ('"participant_ids"\n  value: {\n    string_value: "', '"tokenizer_dir" value { string_value: "/a', "several"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, old, new, cause):
    parameters = {"max_tokens_in_paged_kv_cache": 2560, "kv_cache_free_gpu_mem_fraction": 0.5}
    write_repository(tmp_path, "/weights", enable_kv_cache_reuse="true", **parameters)
    path = tmp_path / "llama/config.pbtxt"
    path.write_text(path.read_text().replace(old, new), errors="surrogateescape")
    with pytest.raises(InvalidInputError, match=cause):
        planned(tmp_path)


def test_a_folder_that_is_no_repository_or_names_no_weights(tmp_path):
    write_repository(tmp_path, "${tokenizer_dir}")
    for path, cause in ((tmp_path / "none", "cannot be read"), (tmp_path / "llama", "got 0"), (tmp_path, "as MODEL")):
        with pytest.raises(InvalidInputError, match=cause):
            planned(path)


@pytest.mark.parametrize(
    ("fraction", "tokens", "gib"), [(0.25, None, 15), (0.25, 16 * 1024, 1), (0.25, 16 * 20480, 15), (1, None, 51.5)]
)
def test_the_cache_is_a_share_of_what_the_model_leaves(monkeypatch, fraction, tokens, gib):
    """A card of 80 GiB, of which JAX has 72, with weights of 16 and a step of 4."""
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    monkeypatch.setattr(memory, "on_gpu", lambda: True)
    monkeypatch.setattr(memory, "device_stats", lambda: {"bytes_limit": 72 * memory.GIB, "bytes_in_use": 0})
    options = EngineOptions(model="a", kv_cache_free_gpu_mem_fraction=fraction, kv_cache_tokens=tokens)
    budget = memory.Budget(options=options, page_bytes=1 << 20, most_useful_pages=1, callers_bytes=0)
    assert budget.count_pages(unloaded_bytes=16 * memory.GIB, step_bytes=4 * memory.GIB) == gib * 1024


def test_the_decoding_mode_and_the_priority_levels_shape_a_request(tmp_path):
    sizes = dict.fromkeys(
        ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size", "kv_cache_tokens"), 64
    )
    info = EngineInfo(model="a", dtype="", device="", attention="", vocab_size=512, eos_token_ids=(1,), **sizes)
    values = {"input_ids": ("INT32", 5), "request_output_len": ("INT32", 2), "return_log_probs": ("BOOL", True)}
    values |= {"runtime_top_k": ("INT32", 2000), "runtime_top_p": ("FP32", 0.5)}
    inputs = [Tensor(name, kind, [1, 1], [value]) for name, (kind, value) in values.items()]
    for mode, wanted in {"top_k": (1024, 1), "top_p": (0, 0.5), "top_k_top_p": (1024, 0.5)}.items():
        write_repository(tmp_path, "/weights", decoding_mode=mode, normalize_log_probs="false")
        model = read_repository(str(tmp_path)).main
        model.inputs.update(standard_catalogue().models["tensorrt_llm"].inputs)
        params = make_jobs(read_call(model, inputs, (), {}), info, None)[0].params
        assert (params.top_k, params.top_p, params.logprobs_mode) == (*wanted, "raw_logprobs")
    assert [read_call(model, inputs, (), {"priority": level}).priority for level in range(5)] == [0, -1, 0, 1, 0]


def test_a_bias_that_bans_most_tokens_allows_the_rest():
    bias = np.full(9000, -np.inf, np.float32)
    bias[[3, 4]] = 0, 2
    assert words.bias_settings(None, {"embedding_bias": bias}, 9000) == {
        "allowed_token_ids": [3, 4],
        "logit_bias": {4: 2},
    }
    with pytest.raises(InvalidInputError, match="at most 4096 tokens"):
        words.bias_settings(None, {"embedding_bias": np.ones(9000)}, 9000)


def test_the_attention_window_is_the_engines_if_all_layers_have_one_size(tmp_path):
    for name, sizes in {"one": 40, "same": "40,40", "mixed": "40,80"}.items():
        write_repository(tmp_path / name, "/weights", max_attention_window_size=sizes)
    assert [planned(tmp_path / name).options["max_attention_window_size"] for name in ("one", "same")] == [40, 40]
    with pytest.raises(ValueError, match="windows from 40 to 80 tokens"):
        planned(tmp_path / "mixed")
    assert planned(tmp_path / "mixed", max_attention_window_size=80).options["max_attention_window_size"] == 80


def test_sinks_streamed_weights_and_adapters_become_options(tmp_path):
    weights, tasks = write_tiny_llama(tmp_path / "weights", **of_family("llama")), tmp_path / "tasks"
    (tasks / "07").mkdir(parents=True)
    parameters = {"max_attention_window_size": 64, "sink_token_length": 4, "gpu_weights_percent": 0}
    parameters |= {"lora_prefetch_dir": tasks, "lora_cache_max_adapter_size": 8, "lora_cache_gpu_memory_fraction": 0.1}
    sizes = [(64, 64), (64, 32), (64, 32), (64, 64), (64, 128), (64, 128), (128, 64)]  # of a layer's projections
    parameters["lora_cache_host_memory_bytes"] = 20 * 2 * 8 * 2 * sum(map(sum, sizes))
    startup = planned(write_repository(tmp_path / "models", weights, **parameters), lora_modules=["mine=/mine"])
    assert startup.options.items() >= {"sink_token_length": 4, "gpu_weights_percent": 0, "max_lora_rank": 8}.items()
    assert startup.options["lora_modules"] == {"lora_task_id 7": str(tasks / "07"), "mine": "/mine"}
    assert startup.options["max_cpu_loras"] == 20 and "lora_cache_gpu_memory_fraction" in "".join(startup.notes)
    assert "lora_prefetch_dir" in planned(tmp_path / "models", enable_lora=False).notes[-1]


@pytest.mark.parametrize(
    ("config", "options", "unused"),
    [
        ({"model_type": "llama"}, {"max_attention_window_size": 99}, ["cross_kv_cache_fraction", "max_num_images"]),
        ({"vision_config": {}}, {"max_attention_window_size": 99, "max_num_images": 3}, ["cross_kv_cache_fraction"]),
        ({"model_type": "t5"}, {"cross_kv_cache_fraction": 0.25}, ["max_num_images"]),
    ],
)
def test_an_encoders_parameters_hold_for_a_checkpoint_of_their_kind(tmp_path, config, options, unused):
    write_json(tmp_path / "config.json", config)
    write_repository(tmp_path / "models", tmp_path, cross_kv_cache_fraction=0.25, max_attention_window_size=99)
    write_model(tmp_path / "models", "split", made.BEFORE, max_num_images=3)
    startup, names = planned(tmp_path / "models"), ("cross_kv_cache_fraction", "max_num_images")
    assert {key: one for key, one in startup.options.items() if key in (*names, "max_attention_window_size")} == options
    assert [name for name in names if name in startup.notes[-1]] == unused


def test_the_multimodal_and_whisper_layouts(tmp_path):
    write_repository(tmp_path, "/weights")
    write_model(tmp_path, "eyes", made.ENCODERS)
    write_model(tmp_path, "chain", made.ensemble("llama", "eyes"))
    write_model(tmp_path, "ears", made.WHISPER, n_mels=128)
    models = read_repository(str(tmp_path)).catalogue.models
    assert models["chain"].inputs["photo"].meaning == "image_input" and models["eyes"].role == "encoders"
    assert (models["ears"].role, models["ears"].engine, models["ears"].habits.n_mels) == ("whisper", "llama", 128)
    write_model(tmp_path, "ears", made.WHISPER, zero_pad="true")
    with pytest.raises(InvalidInputError, match="'ears', zero_pad must be false"):
        planned(tmp_path)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The fake engine, started with no MODEL."""
    weights, path = write_tokenizer(tmp_path_factory.mktemp("weights")), tmp_path_factory.mktemp("models")
    write_repository(path, weights, exclude_input_in_output="true", gpu_device_ids=1)
    write_model(path, "whole", made.ENGINE, gpt_model_path="/engines/llama")
    write_model(path, "whole_chain", made.ensemble("whole"))
    write_model(path, "mistral", made.ENGINE, gpt_model_path="/engines/mistral")
    write_model(path, "mistral_chain", made.ensemble("mistral"))
    write_model(path, "other", 'input [{ name: "IMAGE" data_type: TYPE_FP16 dims: [3, -1, -1] }]\n')
    write_model(path, "vision", made.ENCODERS)  # for a checkpoint that takes no images
    write_llmapi(path, "new", "model: /engines/llama\ntriton_config: {decoupled: true}")
    flags = f"--model-repository={path}", "--api-server-count=2", "--max-num-seqs=20"
    with Server(*flags, variables={"CUDA_VISIBLE_DEVICES": "98,99"}) as server:
        yield server.ready()
        server.wait_until_idle()
        assert "Traceback" not in server.log


def test_a_server_has_the_repositorys_models_and_says_once_what_it_lacks(server):
    with grpc_client(server) as rpc, http_client(server) as web:
        states = {one["name"]: one["state"] for one in web.get_model_repository_index()}
        lacking = [name for name in states if states[name] == "UNAVAILABLE"]
        assert lacking == ["mistral", "mistral_chain", "other", "vision"]
        assert len(states) == 12 and rpc.is_model_ready("llama", "3") and not rpc.is_model_ready("ensemble")
        with pytest.raises(InferenceServerException, match="'mistral_chain' is unavailable: it calls 'mistral'"):
            rpc.get_model_metadata("mistral_chain")
        assert rpc.get_model_config("llama").config.dynamic_batching.default_queue_policy.max_queue_size == 50
        assert web.get_model_config("llama")["parameters"]["gpt_model_path"] == {"string_value": "/engines/llama"}
        assert web.get_model_config("chain")["model_transaction_policy"] == {"decoupled": True}
    assert server.log.count("llama: gpt_model_path, instance_group") == 1
    assert server.metrics()['nv_trt_llm_request_metrics{model="llama",request_type="max",version="3"}'] == 20
    assert psutil.Process(server.children("engine")[0].pid).environ()["CUDA_VISIBLE_DEVICES"] == "99"


def test_an_ensembles_own_names_and_each_models_parameters_hold(server):
    asked = {"prompt": " the of", "count": 3}  # with no BOS, since add_special_tokens is false
    assert [texts(one, "answer") for one in streamed(server, "chain", **asked)] == [[" the of the"]]
    assert texts(infer(server, "whole_chain", **asked), "answer") == [" the of the of the"]
    parts = streamed(server, "script", text_input=" the of", max_tokens=3, stream=True)
    assert [texts(one) for one in parts] == [[" the"], [" the of"], [" the of the"]]
    assert infer(server, "whole", **IDS, return_log_probs=True)["cum_log_probs"].dtype == np.float16
    assert streamed(server, "llama", **IDS | {"request_output_len": 99})[0]["sequence_length"].item() == 99
    passed = infer(server, "join", TOKENS_BATCH=[[68]], SEQUENCE_LENGTH=[1], CUM_LOG_PROBS=[-2.5])
    assert texts(passed, "OUTPUT") == ["A"] and passed["OUT_CUM_LOG_PROBS"].tolist() == [[-2.5]]


@pytest.mark.parametrize(
    ("model", "values", "cause"),
    [
        ("whole", {"streaming": True}, "only supported .* decoupled mode"),
        ("whole", {"beam_width": 2}, "beam_width must be an integer from 1 to 1"),
        ("whole", {"own_knob": 2}, "the code of model 'whole' is not run"),
        ("whole", {"lora_task_id": 2}, "enable_lora"),
        ("whole", {name: np.ones((9, 1), np.int32) for name in IDS}, "batch size must be an integer from 1 to 8"),
    ],
)
def test_a_call_past_its_models_configuration_is_refused(server, model, values, cause):
    with pytest.raises(InferenceServerException, match=cause):
        streamed(server, model, **IDS | values)


def test_a_decoupled_model_refuses_infer_and_answers_generate(server):
    with pytest.raises(InferenceServerException, match=r"UNIMPLEMENTED.*decoupled transaction policy"):
        infer(server, "chain", prompt="a", count=1)
    assert server.http("/v2/models/llama/infer", {"inputs": []}).status == 501
    assert json.load(server.http("/v2/models/chain/generate", {"prompt": "a", "count": 2}))["answer"] == "aa"
    assert (
        json.load(server.http("/v2/models/chain/generate", {"prompt": "a", "count": 0}))["error"][:10] == "count must"
    )


def test_the_llmapi_model(server):
    def call(**values):
        flat = {name: np.array([one], object if isinstance(one, str) else bool) for name, one in values.items()}
        return streamed(server, "new", **flat)

    asked = {"text_input": " the of", "return_finish_reason": True, "return_stop_reason": True}
    (whole,) = call(**asked, sampling_param_stop="f", return_cumulative_logprob=True)
    assert {name: one.tolist() for name, one in whole.items()} == {
        "text_output": [b" the of the o"],
        "finish_reason": [b"stop"],
        "stop_reason": [b"f"],
        "cumulative_logprob": [-24],
    }
    parts = call(**asked, sampling_param_stop="f the", streaming=True)
    assert [texts(one)[0] for one in parts] == ["", " the", " the o", " the o", " the o"]
    assert [texts(one, "finish_reason")[0] for one in parts] == ["None"] * 4 + ["stop"]
    reply = server.http(
        "/v2/models/new/generate", {"text_input": "a", "sampling_param_exclude_input_from_output": True}
    )
    assert json.load(reply)["text_output"] == "a" * 16  # of 32 tokens, every second is BOS


def test_stop_reaches_a_call_in_the_other_front_end(server):
    """Each connection goes to either of the two, so all 12 pairs miss the relay in one run of 4,096."""
    for number in range(12):
        with conversation(server) as talk, grpc_client(server) as other:
            talk.send("llama", str(number), **IDS, streaming=True, random_seed=HOLD)
            talk.next()
            other.infer("whole", tensors({"stop": True}), request_id=str(number))
            assert [one["sequence_length"].item() for one in talk.until_final()[str(number)]] == [0]
