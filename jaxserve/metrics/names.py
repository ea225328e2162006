"""The recorder's series and the engine's load, under the names of vLLM, TGI and Triton."""

import time
from dataclasses import dataclass

from jaxserve.config import EngineInfo, EngineOptions, EngineStats
from jaxserve.metrics.exposition import Page
from jaxserve.metrics.gpu import Card
from jaxserve.metrics.recorder import ModelCalls, Recorder
from jaxserve.metrics.transfers import Transfers

_RUNNING, _WAITING = "Rows that are running.", "Requests that wait for a row."
_LATENCY, _QUEUEING = "Seconds from arrival to the last token.", "Seconds spent waiting for a row."
_INFERENCE, _PER_TOKEN = "Seconds from getting a row to the last token.", "A request's mean seconds between tokens."
_PROMPT, _OUTPUT, _MAX_TOKENS = "A request's prompt tokens.", "A request's output tokens.", "A request's max_tokens."
_CARD = {
    "utilization": "Share of the time that the card is busy.",
    "memory_total_bytes": "The card's memory.",
    "memory_used_bytes": "The card's memory that is allocated.",
    "power_usage": "Watts drawn.",
    "power_limit": "Watts allowed.",
}


@dataclass(frozen=True)
class Load:
    model_name: str
    options: EngineOptions
    info: EngineInfo
    stats: EngineStats
    cards: list[Card]

    @property
    def used_pages(self) -> int:
        return self.stats.total_pages - self.stats.free_pages


def render(metrics: Recorder, load: Load) -> str:
    page = Page()
    _vllm(page, metrics, load)
    _tgi(page, metrics, load)
    if load.stats.total_host_pages:
        _host_tier(page, load.stats, load.info.block_size, {"model_name": load.model_name})
    if load.info.kv_instance:
        _transfers(page, metrics.transfers, {"model_name": load.model_name})
    for name, calls in metrics.models.items():
        labels = {"model": name, "version": calls.version}
        _triton_calls(page, calls, labels)
        waiting = load.stats.waiting_requests * calls.runs_engine
        page.gauge("nv_inference_pending_request_count", _WAITING, waiting, labels)
        if calls.runs_engine:
            _triton_engine(page, metrics, load, labels)
    for card in load.cards:
        for name, value in card.readings.items():
            page.gauge(f"nv_gpu_{name}", _CARD[name], value, {"gpu_uuid": card.uuid})
    return page.text()


def _vllm(page: Page, metrics: Recorder, load: Load) -> None:
    stats, options = load.stats, load.options
    labels = {"model_name": load.model_name, "engine": "0"}
    page.gauge("vllm:num_requests_running", _RUNNING, stats.running_requests, labels)
    page.gauge("vllm:num_requests_waiting", _WAITING, stats.waiting_requests, labels)
    for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):  # the second is the older name
        page.gauge(name, "Share of the cache that requests hold, 0 to 1.", load.used_pages / stats.total_pages, labels)
    settings = {
        "engine": "0",
        "block_size": load.info.block_size,
        "cache_dtype": options.kv_cache_dtype,
        "enable_prefix_caching": options.enable_prefix_caching,
        "gpu_memory_utilization": options.gpu_memory_utilization,
        "num_gpu_blocks": stats.total_pages,
    }
    page.gauge("vllm:cache_config_info", "The cache's settings.", 1, settings)
    if load.info.max_loras:
        adapters = {
            "max_lora": load.info.max_loras,
            "running_lora_adapters": ",".join(stats.running_adapters),
            "waiting_lora_adapters": ",".join(stats.waiting_adapters),
        }
        # Routers take the series with the highest value for the newest.
        page.gauge("vllm:lora_requests_info", "The adapters that requests use, and the time.", time.time(), adapters)
    prompt_tokens = metrics.prompt_tokens.read()
    for name, meaning, count in (
        ("prompt_tokens", "Prompt tokens, cached ones too.", prompt_tokens),
        ("prompt_tokens_cached", "Prompt tokens that were not computed.", metrics.cached_tokens.read()),
        ("generation_tokens", "Output tokens.", metrics.output_tokens.read()),
        ("num_preemptions", "Requests that went back to the queue.", stats.preemptions),
        ("prefix_cache_queries", "Tokens looked for in the cache.", prompt_tokens * options.enable_prefix_caching),
        ("prefix_cache_hits", "Tokens found in the cache.", metrics.cached_tokens.read()),
        ("spec_decode_num_drafts", "Steps of a row that had drafts.", stats.draft_steps),
        ("spec_decode_num_draft_tokens", "Drafts that were verified.", stats.draft_tokens),
        ("spec_decode_num_accepted_tokens", "Drafts that were accepted.", stats.accepted_tokens),
    ):
        page.counter(f"vllm:{name}_total", meaning, count, labels)
    depth = options.speculative_config.num_speculative_tokens if options.speculative_config else 0
    for position, accepted in enumerate(metrics.accepted_at[:depth]):
        name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
        page.counter(name, "Drafts that were accepted, by position.", accepted, {**labels, "position": position})
    for reason, ended in metrics.outcomes.items():
        page.counter("vllm:request_success_total", "Requests that ended.", ended, labels | {"finished_reason": reason})
    for name, meaning, histogram in (
        ("time_to_first_token_seconds", "Seconds from arrival to the first token.", metrics.first_token),
        ("inter_token_latency_seconds", "Seconds between a request's steps.", metrics.token_gap),
        ("time_per_output_token_seconds", "The older name of inter_token_latency_seconds.", metrics.token_gap),
        ("request_time_per_output_token_seconds", _PER_TOKEN, metrics.time_per_token),
        ("e2e_request_latency_seconds", _LATENCY, metrics.latency),
        ("request_queue_time_seconds", _QUEUEING, metrics.queueing),
        ("request_inference_time_seconds", _INFERENCE, metrics.inference),
        ("request_prefill_time_seconds", "Seconds from getting a row to the first token.", metrics.prefill),
        ("request_decode_time_seconds", "Seconds from the first token to the last.", metrics.decode),
        ("request_prompt_tokens", _PROMPT, metrics.prompt_length),
        ("request_generation_tokens", _OUTPUT, metrics.output_length),
        ("request_max_num_generation_tokens", "The tokens of a request's longest choice.", metrics.longest_output),
        ("request_params_n", "A request's n.", metrics.choices),
        ("request_params_max_tokens", _MAX_TOKENS, metrics.max_tokens),
        ("iteration_tokens_total", "Tokens in a step.", metrics.step_tokens),
    ):
        page.histogram(f"vllm:{name}", meaning, histogram, labels, points=True)


def _tgi(page: Page, metrics: Recorder, load: Load) -> None:
    arrived = metrics.submitted.read() + metrics.failures["validation"].read()
    page.counter("tgi_request_count", "Requests that were queued or found invalid.", arrived)
    page.counter("tgi_request_success", "Requests that ran to their end.", metrics.latency.count())
    for kind, failures in metrics.failures.items():
        page.counter("tgi_request_failure", "Calls that failed.", failures, {"err": kind})
    page.counter("tgi_request_failure", "Calls that failed.", metrics.outcomes["abort"], {"err": "dropped"})
    page.gauge("tgi_batch_max_total_tokens", "Slots in the cache.", load.info.kv_cache_tokens)
    page.gauge("tgi_queue_size", _WAITING, load.stats.waiting_requests)
    page.gauge("tgi_batch_current_size", _RUNNING, load.stats.running_requests)
    page.gauge("tgi_batch_current_max_tokens", "Slots that requests hold.", load.used_pages * load.info.block_size)
    for name, meaning, histogram in (
        ("request_duration", _LATENCY, metrics.latency),
        ("request_validation_duration", "Seconds spent checking and tokenising.", metrics.checking),
        ("request_queue_duration", _QUEUEING, metrics.queueing),
        ("request_inference_duration", _INFERENCE, metrics.inference),
        ("request_mean_time_per_token_duration", _PER_TOKEN, metrics.time_per_token),
        ("request_input_length", _PROMPT, metrics.prompt_length),
        ("request_generated_tokens", _OUTPUT, metrics.output_length),
        ("request_max_new_tokens", _MAX_TOKENS, metrics.max_tokens),
        ("request_skipped_tokens", "Drafts accepted in a row's step that had some.", metrics.accepted_lengths),
        ("batch_next_size", "Rows in a step.", metrics.step_rows),
    ):
        page.histogram(f"tgi_{name}", meaning, histogram)
    for method, seconds in metrics.step_seconds.items():
        for name in ("count", "success"):  # a step that fails ends the server
            page.counter(f"tgi_batch_inference_{name}", "Steps.", seconds.count(), {"method": method})
        for name in ("inference", "forward"):  # the host's work overlaps the device's
            page.histogram(f"tgi_batch_{name}_duration", "Seconds of a step.", seconds, {"method": method})
        for name, meaning, histograms in (
            ("filter", "Seconds taken to send a step's tokens and drop the requests that ended.", metrics.publishing),
            ("decode", "Seconds that a front end took to make text of a step.", metrics.detokenizing),
        ):
            page.histogram(f"tgi_batch_{name}_duration", meaning, histograms[method], {"method": method})


def _host_tier(page: Page, stats: EngineStats, block_size: int, labels: dict[str, str]) -> None:
    usage = stats.cached_host_pages / stats.total_host_pages
    page.gauge("jaxserve:host_cache_usage_perc", "Share of the host's tier that holds a prefix, 0 to 1.", usage, labels)
    for name, way, count in (("stored", "to", stats.stored_pages), ("loaded", "from", stats.loaded_pages)):
        page.counter(
            f"jaxserve:host_cache_{name}_tokens_total", f"Tokens copied {way} the host.", count * block_size, labels
        )


def _transfers(page: Page, counts: Transfers, labels: dict[str, str]) -> None:
    for name, meaning, count in (
        ("requests", "Prompts whose pages came from a context server.", counts.requests),
        ("seconds", "Seconds in which pages were arriving, added up over prompts.", counts.seconds),
        ("received_pages", "Pages that came from context servers.", counts.received_pages),
        ("sent_pages", "Pages that were read out for generation servers.", counts.sent_pages),
        ("recomputed", "Prompts that were computed here because their pages did not come.", counts.recomputed),
        ("expired", "Prompts whose pages were not claimed in time.", counts.expired),
    ):
        page.counter(f"jaxserve:kv_transfer_{name}_total", meaning, count, labels)


def _triton_calls(page: Page, calls: ModelCalls, labels: dict[str, str]) -> None:
    page.counter("nv_inference_request_success", "Calls that succeeded.", calls.successes, labels)
    for reason, failures in calls.failures.items():
        page.counter("nv_inference_request_failure", "Calls that failed.", failures, labels | {"reason": reason})
    page.counter("nv_inference_count", "Batch rows of the calls that succeeded.", calls.inferences, labels)
    page.counter("nv_inference_exec_count", "Calls that succeeded.", calls.successes, labels)
    for name, meaning, seconds in (
        ("request", "in calls", calls.success_time),
        ("queue", "waiting for a row", calls.queue_time),
        ("compute_input", "reading inputs", calls.input_time),
        ("compute_infer", "running", calls.compute_time),
        ("compute_output", "writing outputs", calls.output_time),
    ):
        page.counter(f"nv_inference_{name}_duration_us", f"Microseconds {meaning}.", int(1e6 * seconds.read()), labels)
    name = "nv_inference_first_response_histogram_ms"
    page.histogram(name, "Milliseconds to a call's first response.", calls.first_response_ms, labels)
    if calls.runs_engine:
        for side, meaning, lengths in (
            ("input", _PROMPT, calls.input_length),
            ("output", _OUTPUT, calls.output_length),
        ):
            kind = {"response_metric_type": f"total_{side}_tokens"}
            page.histogram(f"nv_llm_{side}_token_len", meaning, lengths, labels | kind)


def _triton_engine(page: Page, metrics: Recorder, load: Load, labels: dict[str, str]) -> None:
    stats, busy = load.stats, bool(load.stats.running_requests)
    prompt_rows, decode_rows = busy * metrics.prompt_rows.read(), busy * metrics.decode_rows.read()

    def show(family: str, meaning: str, label: str, **values: float) -> None:
        for kind, value in values.items():
            page.gauge(f"nv_trt_llm_{family}_metrics", meaning, value, labels | {label: kind})

    show(
        *("request", "Requests and rows.", "request_type"),
        active=stats.running_requests,
        max=load.info.max_num_seqs,
        scheduled=prompt_rows + decode_rows,
        context=prompt_rows,
        waiting=stats.waiting_requests,
    )
    show(
        *("kv_cache_block", "Pages of the cache.", "kv_cache_block_type"),
        max=stats.total_pages,
        free=stats.free_pages,
        used=load.used_pages,
        tokens_per=load.info.block_size,
        reused=metrics.cached_tokens.read() // load.info.block_size,
        fraction=load.used_pages / stats.total_pages,
    )
    show(
        *("inflight_batcher", "The last step.", "inflight_batcher_specific_metric"),
        total_context_tokens=busy * metrics.prefill_tokens.read(),
        generation_requests=decode_rows,
        paused_requests=stats.paused_requests,
        micro_batch_id=0,  # there is one pipeline stage
    )
    show(
        *("general", "Steps, and the time in microseconds.", "general_type"),
        iteration_counter=metrics.step_rows.count(),
        timestamp=time.time_ns() // 1000,
    )
    moved = {
        "kv_cache_transfer_ms": 1000 * metrics.transfers.seconds.read(),
        "request_count": metrics.transfers.requests.read(),
    }
    for kind, value in moved.items():
        name, meaning = "nv_trt_llm_disaggregated_serving_metrics", "Prompts whose pages came from a context server."
        page.counter(name, meaning, value, labels | {"disaggregated_serving_type": kind})
    if used := [card.readings["memory_used_bytes"] for card in load.cards if "memory_used_bytes" in card.readings]:
        show("runtime_memory", "Bytes allocated.", "memory_type", gpu=used[0])
