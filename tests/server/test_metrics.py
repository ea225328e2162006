"""/metrics against what the clients saw, with the real engine and two front ends."""

import json
import threading
from unittest import mock

import pynvml
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxserve.frontends import probes
from jaxserve.metrics import gpu
from jaxserve.metrics.exposition import Page
from jaxserve.v1.inference_pb2_grpc import InferenceStub
from tests.server.harness import ask, eventually, tokens

LABELS = '{engine="0",model_name="tiny"}'
ENDED = 'vllm:request_success_total{{engine="0",finished_reason="{}",model_name="tiny"}}'
MODEL = 'model="tensorrt_llm",version="1"'


def since(server, before):
    server.wait_until_idle()
    return {name: value - before.get(name, 0) for name, value in server.metrics().items()}


def test_every_front_end_shows_all_requests_under_all_names(tiny_server):
    before, prompt = tiny_server.metrics(), list(range(300, 340))
    for _ in range(12):  # each on a connection of its own, so that both front ends get some
        InferenceStub(tiny_server.connect()).Generate(ask(prompt, max_tokens=5, ignore_eos=True))
    asked = {"prompt": prompt, "max_tokens": 3, "n": 2, "ignore_eos": True}
    assert tiny_server.http("/v1/completions", asked).status == 200
    assert tiny_server.http("/generate", {"inputs": ""}).status == 422

    wanted = {
        f"vllm:prompt_tokens_total{LABELS}": 13 * 40,
        f"vllm:prefix_cache_queries_total{LABELS}": 13 * 40,
        f"vllm:prefix_cache_hits_total{LABELS}": 12 * 32,
        f"vllm:generation_tokens_total{LABELS}": 12 * 5 + 6,
        f"vllm:request_generation_tokens_sum{LABELS}": 12 * 5 + 6,
        f"vllm:request_max_num_generation_tokens_sum{LABELS}": 12 * 5 + 3,
        f"vllm:request_params_n_sum{LABELS}": 14,
        f"vllm:time_to_first_token_seconds_count{LABELS}": 13,
        'vllm:request_prompt_tokens_bucket{engine="0",model_name="tiny",le="20.0"}': 0,
        'vllm:request_prompt_tokens_bucket{engine="0",model_name="tiny",le="50.0"}': 13,
        ENDED.format("length"): 13,
        "tgi_request_count": 14,
        "tgi_request_success": 13,
        'tgi_request_failure{err="validation"}': 1,
        "tgi_request_input_length_sum": 13 * 40,
        'tgi_request_generated_tokens_bucket{le="5"}': 12,
    }
    for _ in range(8):
        grown = since(tiny_server, before)
        assert {name: grown[name] for name in wanted} == wanted

    def seconds(name):
        return grown[f"vllm:{name}_seconds_sum{LABELS}"]

    stages = [seconds(f"request_{stage}_time") for stage in ("queue", "prefill", "decode")]
    assert min(stages) > 0 and seconds("inter_token_latency") == pytest.approx(stages[2])
    assert seconds("e2e_request_latency") == pytest.approx(grown["tgi_request_validation_duration_sum"] + sum(stages))
    computed = 40 + 12 * 8 + 1 + 12 * 4 + 2 * 2  # uncached prompts, the second choice's last token, and outputs
    assert grown[f"vllm:iteration_tokens_total_sum{LABELS}"] == computed
    for method in ('{method="prefill"}', '{method="decode"}'):
        steps = grown[f"tgi_batch_inference_count{method}"]
        assert steps == grown[f"tgi_batch_filter_duration_count{method}"] > 0
        assert steps >= grown[f"tgi_batch_decode_duration_count{method}"] > 0
    assert before["tgi_batch_max_total_tokens"] == 2048


@pytest.mark.slow
def test_the_load_is_shown_and_a_request_that_waits_has_queue_time(tiny_server):
    def while_crowded():
        """Five requests for four rows. Gives nothing if they end between two readings."""
        before, seen = tiny_server.metrics(), None
        calls = [tiny_server.stub.Generate.future(ask(max_tokens=400, ignore_eos=True, seed=seed)) for seed in range(5)]
        while not (seen or any(call.done() for call in calls)):
            now = tiny_server.metrics()
            seen = now["tgi_queue_size"] == 1 and now["tgi_batch_current_size"] == 4 and now
        assert len(tokens(call.result() for call in calls)) == 2000
        return seen and (seen, since(tiny_server, before))

    load, grown = eventually(while_crowded)
    active = 'nv_trt_llm_request_metrics{model="tensorrt_llm",request_type="active",version="1"}'
    assert load[f"vllm:num_requests_running{LABELS}"] == load["tgi_batch_current_size"] == load[active] == 4
    assert load[f"vllm:num_requests_waiting{LABELS}"] == load[f"nv_inference_pending_request_count{{{MODEL}}}"] == 1
    assert load[f"vllm:kv_cache_usage_perc{LABELS}"] == load["tgi_batch_current_max_tokens"] / 2048 > 0
    assert grown["tgi_request_queue_duration_sum"] > 0.5 * grown["tgi_request_inference_duration_sum"] / 5
    assert grown[f"vllm:kv_cache_usage_perc{LABELS}"] == grown[active] == 0


def test_hang_ups_failures_and_tritons_calls_are_counted(echo_server):
    before, path = echo_server.metrics(), "/v2/models/tensorrt_llm/generate"
    echo_server.held_stream().cancel()
    echo_server.http("/v1/completions", {"prompt": "a", "seed": 1, "stream": True}).read()
    asked = {"input_ids": [5, 6], "input_lengths": 2, "request_output_len": 11}
    assert len(json.load(echo_server.http(path, asked))["output_ids"]) == 13
    assert echo_server.http(path, asked | {"input_ids": [5, 9999]}).status == 400
    wanted = {
        ENDED.format("abort"): 1,
        ENDED.format("error"): 1,
        'tgi_request_failure{err="generation"}': 1,
        f"nv_inference_request_success{{{MODEL}}}": 1,
        f"nv_inference_exec_count{{{MODEL}}}": 1,
        'nv_inference_request_failure{model="tensorrt_llm",reason="BACKEND",version="1"}': 1,
        'nv_llm_output_token_len_sum{model="tensorrt_llm",response_metric_type="total_output_tokens",version="1"}': 11,
    }
    grown = since(echo_server, before)
    assert {name: grown[name] for name in wanted} == wanted

    text = echo_server.http("/metrics").read().decode()
    kinds = {family.name: family.type for family in text_string_to_metric_families(text)}
    assert "unknown" not in kinds.values() and kinds["tgi_request_count"] == kinds["nv_inference_count"] == "counter"
    assert 'nv_inference_request_success{model="tensorrt_llm_bls",version="1"} ' in text


def test_a_label_stays_text():
    page, name = Page(), 'a"} 1\nb\\n'
    page.gauge("a", "b", 0.5, {"model": name})
    ((sample,),) = (family.samples for family in text_string_to_metric_families(page.text()))
    assert (sample.labels, sample.value) == ({"model": name}, 0.5)


def test_nvidias_library_is_loaded_before_any_scrape(monkeypatch):
    read = threading.Event()
    monkeypatch.setattr(gpu, "read_cards", read.set)
    probes.mount(mock.Mock(), mock.Mock())
    assert read.wait(10)


@pytest.mark.gpu
def test_the_card_is_read():
    readings = gpu.read_cards()[0].readings
    assert readings["memory_total_bytes"] == pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total
    assert 0 <= readings["utilization"] <= 1 and 10 < readings["power_usage"] < 2 * readings["power_limit"] < 4000
