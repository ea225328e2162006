"""Writes model repositories as users have them: with renamed models and tensors, and placeholders left unfilled."""

from pathlib import Path


def _tensors(side, *entries):
    """Each entry is a name, a type and dims."""
    rows = []
    for entry in entries:
        name, kind, *dims = entry.split()
        optional = "\n    optional: true" if side == "input" and rows else ""
        rows.append(
            f'  {{\n    name: "{name}"\n    data_type: TYPE_{kind}\n    dims: [ {", ".join(dims)} ]{optional}\n  }}'
        )
    return f"{side} [\n" + ",\n".join(rows) + "\n]\n"


def _step(model, inputs, outputs):
    maps = [
        f'      {side}_map {{ key: "{inner}" value: "{outer}" }}\n'
        for side, names in (("input", inputs), ("output", outputs))
        for inner, outer in names.items()
    ]
    return f'    {{\n      model_name: "{model}"\n      model_version: -1\n{"".join(maps)}    }}'


ENGINE = (
    _tensors(
        *("input", "input_ids INT32 -1", "input_lengths INT32 1", "request_output_len UINT32 1", "streaming BOOL 1"),
        *("beam_width INT32 1", "random_seed UINT64 1", "stop BOOL 1", "lora_task_id UINT64 1", "own_knob INT32 1"),
        *("return_log_probs BOOL 1",),
    )
    + _tensors("output", "output_ids INT32 -1 -1", "sequence_length INT32 -1", "cum_log_probs FP16 -1")
    + "instance_group [\n  {\n    count: 1\n    kind : KIND_CPU\n  }\n]\n"
)
QUEUE = """
dynamic_batching {
    preferred_batch_size: [ 8 ]
    max_queue_delay_microseconds: 100  # a comment
    priority_levels: 3
    default_priority_level: 2
    default_queue_policy: { max_queue_size: 50 }
}
"""
DECOUPLED = "model_transaction_policy {\n  decoupled: True\n}\n"
BEFORE = _tensors("input", "QUERY STRING 1", "REQUEST_OUTPUT_LEN INT32 1") + _tensors(
    "output", "INPUT_ID INT32 -1", "REQUEST_INPUT_LEN INT32 1", "REQUEST_OUTPUT_LEN INT32 1"
)
AFTER = _tensors("input", "TOKENS_BATCH INT32 -1 -1", "SEQUENCE_LENGTH INT32 -1", "CUM_LOG_PROBS FP32 -1") + _tensors(
    "output", "OUTPUT STRING -1", "OUT_CUM_LOG_PROBS FP32 -1"
)
BLS = _tensors("input", "text_input STRING -1", "max_tokens INT32 -1", "stream BOOL 1") + _tensors(
    "output", "text_output STRING -1"
)
FEATURES_ENGINE = _tensors(
    *("input", "input_ids INT32 -1", "request_output_len INT32 1", "lora_task_id UINT64 1", "lora_weights FP16 -1 -1"),
    *("lora_config INT32 -1 3", "return_log_probs BOOL 1", "exclude_input_in_output BOOL 1"),
) + _tensors("output", "output_ids INT32 -1 -1", "output_log_probs FP32 -1 -1")
ENCODERS = _tensors("input", "IMAGE FP16 3 -1 -1", "aspect_ratio_ids INT64 -1") + _tensors(
    "output", "OUT_PROMPT_EMBEDDING_TABLE FP16 -1 -1", "OUT_PROMPT_VOCAB_SIZE INT32 1"
)
WHISPER = _tensors("input", "TEXT_PREFIX STRING 1", "WAV FP32 -1", "WAV_LENS INT32 1") + _tensors(
    "output", "TRANSCRIPTS STRING 1"
)
LLMAPI = _tensors(
    *("input", "text_input STRING -1", "streaming BOOL 1", "sampling_param_max_tokens INT32 1"),
    *("sampling_param_stop STRING -1", "sampling_param_exclude_input_from_output BOOL 1", "stop BOOL 1"),
    *("return_finish_reason BOOL 1", "return_stop_reason BOOL 1", "return_cumulative_logprob BOOL 1"),
) + _tensors(
    "output", "text_output STRING -1", "finish_reason STRING -1", "stop_reason STRING -1", "cumulative_logprob FP32 -1"
)


def ensemble(engine, encoders=None):
    steps = [
        _step("split", {"QUERY": "prompt", "REQUEST_OUTPUT_LEN": "count"}, {"INPUT_ID": "_IDS"}),
        _step(engine, {"input_ids": "_IDS", "streaming": "flow"}, {"output_ids": "_MADE"}),
        _step("join", {"TOKENS_BATCH": "_MADE"}, {"OUTPUT": "answer"}),
    ]
    inputs = ["prompt STRING 1", "count INT32 1", "flow BOOL 1"]
    if encoders:
        steps.insert(1, _step(encoders, {"IMAGE": "photo"}, {"OUT_PROMPT_EMBEDDING_TABLE": "_TABLE"}))
        inputs.append("photo FP16 3 -1 -1")
    declared = _tensors("input", *inputs) + _tensors("output", "answer STRING -1")
    return 'platform: "ensemble"\n' + declared + "ensemble_scheduling {\n  step [\n" + ",\n".join(steps) + "\n  ]\n}\n"


def write_model(repository, name, body, *, batch=8, version=1, **parameters):
    (folder := Path(repository, name, str(version))).mkdir(parents=True, exist_ok=True)
    listed = [
        f'parameters: {{\n  key: "{key}"\n  value: {{\n    string_value: "{value}"\n  }}\n}}\n'
        for key, value in parameters.items()
    ]
    head = f'# The model {name}\nname: "{name}"\n' + (f"max_batch_size: {batch}\n" if batch else "")
    (folder.parent / "config.pbtxt").write_text(head + body + "".join(listed))
    return folder


def write_llmapi(repository, name, yaml):
    (write_model(repository, name, 'backend: "python"\n' + LLMAPI, batch=0) / "model.yaml").write_text(yaml)


def write_repository(repository, weights, **parameters):
    """`parameters` are those of the engine, `llama`."""
    usual = {"gpt_model_path": "/engines/llama", "sink_token_length": "${sink_token_length}", "participant_ids": ""}
    write_model(repository, "llama", ENGINE + QUEUE + DECOUPLED, version=3, **usual | parameters)
    (write_model(repository, "split", BEFORE, tokenizer_dir=weights, add_special_tokens="False") / "model.py").touch()
    write_model(repository, "join", AFTER, tokenizer_dir=f"{weights}/", skip_special_tokens="${skip_special_tokens}")
    write_model(repository, "chain", ensemble("llama"))
    write_model(repository, "script", BLS + DECOUPLED, accumulate_tokens="true", tensorrt_llm_model_name="llama")
    return str(repository)
