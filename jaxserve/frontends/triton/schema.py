"""The tensors of each kind of model, and what each one means.

The models spell one thing in several ways: `QUERY` is `text_input`, and `runtime_top_k` is `top_k`. The rest of the
package knows a tensor by its *meaning*, which is the ensemble's name for it where the ensemble has one.
"""

from typing import Literal, NamedTuple

type Role = Literal["ensemble", "bls", "engine", "llmapi", "preprocessing", "postprocessing", "encoders", "whisper"]


class Form(NamedTuple):
    datatype: str
    dims: tuple[int, ...]  # without the batch axis


def _forms(datatype: str, names: str, *dims: int) -> dict[str, Form]:
    return dict.fromkeys(names.split(), Form(datatype, dims or (1,)))


_TIMES = "arrival_time_ns first_scheduled_time_ns first_token_time_ns last_token_time_ns"
_PERFORMANCE = f"""
    {_TIMES} kv_cache_alloc_new_blocks kv_cache_alloc_total_blocks acceptance_rate total_accepted_draft_tokens
    total_draft_tokens
"""
_LOOKAHEAD = "lookahead_window_size lookahead_ngram_size lookahead_verification_set_size"
_RANGES = " ".join(f"retention_token_range_{name}" for name in ("starts", "ends", "priorities", "durations_ms"))
_DECODE_RETENTION = "retention_decode_priority retention_decode_duration_ms"
LOOKAHEAD_SIZES = _LOOKAHEAD.split()

FORMS = {
    **_forms("BYTES", "text_input guided_decoding_guide_type guided_decoding_guide"),
    **_forms("BYTES", "stop_words bad_words embedding_bias_words stop_strings", -1),
    **_forms("BYTES", "text_output finish_reason stop_reason", -1),
    **_forms("BOOL", "stream stop exclude_input_in_output early_stopping use_draft_logits"),
    **_forms("BOOL", "return_log_probs return_context_logits return_generation_logits return_perf_metrics"),
    **_forms("BOOL", "return_num_input_tokens return_num_output_tokens"),
    **_forms("BOOL", "return_finish_reason return_stop_reason return_cumulative_logprob"),
    **_forms("INT32", "max_tokens min_tokens input_lengths end_id pad_id top_k top_p_reset_id beam_width best_of"),
    **_forms("INT32", f"num_return_sequences num_draft_tokens {_LOOKAHEAD}"),
    **_forms("INT32", "batch_index sequence_index num_input_tokens num_output_tokens"),
    **_forms("INT32", "kv_cache_alloc_new_blocks kv_cache_alloc_total_blocks kv_cache_reused_blocks"),
    **_forms("INT32", "kv_cache_missed_block total_accepted_draft_tokens total_draft_tokens"),
    **_forms("INT32", "input_ids draft_input_ids sequence_length", -1),
    **_forms("INT32", _RANGES, -1),
    **_forms("INT32", _DECODE_RETENTION),
    **_forms("INT32", "stop_words_list bad_words_list", 2, -1),
    **_forms("INT32", "output_ids", -1, -1),
    **_forms("INT64", _TIMES),
    **_forms("UINT64", "seed"),
    **_forms("UINT8", "context_phase_params", -1),
    **_forms("FP32", "temperature top_p top_p_min top_p_decay length_penalty beam_search_diversity_rate"),
    **_forms("FP32", "repetition_penalty presence_penalty frequency_penalty acceptance_rate kv_cache_hit_rate"),
    **_forms("FP32", "embedding_bias embedding_bias_weights cum_log_probs", -1),
    **_forms("FP32", "draft_logits output_log_probs context_logits", -1, -1),
    **_forms("FP32", "generation_logits", -1, -1, -1),
    # Adapters, soft prompts, images and encoders
    **_forms("BYTES", "decoder_text_input text_prefix transcripts"),
    **_forms("BYTES", "image_url_input", -1),
    **_forms("UINT8", "image_bytes_input", -1, -1, -1, -1),
    **_forms("INT32", "prompt_vocab_size decoder_input_lengths wav_lens"),
    **_forms("INT32", "decoder_input_ids", -1),
    **_forms("INT32", "lora_config", -1, 3),
    **_forms("INT64", "image_sizes_input", -1, 2),
    **_forms("UINT64", "lora_task_id prompt_table_extra_id"),
    **_forms("UINT64", "prompt_table_extra_ids", -1),
    **_forms("FP16", "lora_weights prompt_embedding_table", -1, -1),
    **_forms("FP16", "image_input", -1, -1, -1, -1),
    **_forms("FP32", "wav", -1),
}
# These count against max_media_bytes, and all others against max_request_bytes.
MEDIA = ("lora_weights", "prompt_embedding_table", "image_input", "image_bytes_input", "image_url_input", "wav")

_SYNONYMS = {
    "query": "text_input",
    "output": "text_output",
    "input_id": "input_ids",
    "tokens_batch": "output_ids",
    "request_input_len": "input_lengths",
    "request_output_len": "max_tokens",
    "bad_words_dict": "bad_words",
    "stop_words_dict": "stop_words",
    "bad_words_ids": "bad_words_list",
    "stop_words_ids": "stop_words_list",
    "streaming": "stream",
    "len_penalty": "length_penalty",
    "runtime_top_p_reset_ids": "top_p_reset_id",
    "sampling_param_stop": "stop_strings",
    "sampling_param_exclude_input_from_output": "exclude_input_in_output",
    "cumulative_logprob": "cum_log_probs",
    "kv_cache_reused_block": "kv_cache_reused_blocks",
    "decoder_query": "decoder_text_input",
    "decoder_input_id": "decoder_input_ids",
    "request_decoder_input_len": "decoder_input_lengths",
    "image": "image_input",
    "pixel_values": "image_input",
    "image_bytes": "image_bytes_input",
    "image_url": "image_url_input",
    "image_sizes": "image_sizes_input",
    # Up to TensorRT-LLM 0.19
    "random_seed": "seed",
    "min_length": "min_tokens",
    "return_kv_cache_reuse_stats": "return_perf_metrics",
}


def meaning_of(name: str) -> str:
    name = name.lower()
    return _SYNONYMS.get(name) or name.removeprefix("out_").removeprefix("runtime_").removeprefix("sampling_param_")


# The meanings that each field of the library's requests is made from, where it has another name.
SOURCES = {
    **dict.fromkeys(("prompt", "prompt_token_ids", "encoder_prompt"), ("text_input", "input_ids")),
    "decoder_prompt": ("decoder_text_input", "decoder_input_ids"),
    **dict.fromkeys(("json_schema", "regex", "grammar"), ("guided_decoding_guide",)),
    **dict.fromkeys(("logit_bias", "allowed_token_ids"), ("embedding_bias", "embedding_bias_words")),
    **dict.fromkeys(("bad_words", "bad_words_ids"), ("bad_words", "bad_words_list")),
    "json_object": ("guided_decoding_guide_type",),
    "n": ("num_return_sequences",),
    "best_of": ("best_of", "beam_width"),
    "use_beam_search": ("beam_width",),
    "stop_token_ids": ("end_id",),
    "logprobs": ("return_log_probs", "return_cumulative_logprob"),
    "prompt_logits": ("return_context_logits",),
    "output_logits": ("return_generation_logits",),
    "draft_token_ids": ("draft_input_ids",),
}

# The inputs of the features that jaxserve lacks, by how their meanings start.
_MISSING = {
    "video": ("video_", "is_video_input"),
    "Mllama": ("aspect_ratio_", "cross_attention_mask", "skip_cross_attn_blocks"),
    "Qwen2-VL": ("mrope_", "image_grid_thw", "attention_mask", "vision_input_id"),
    "input of an encoder's features: send speech to whisper_bls": ("encoder_",),
    "threshold for drafts: they are accepted so as to keep the distribution": ("draft_acceptance_threshold",),
    "post-processors of TensorRT-LLM's kind": ("logits_post_processor_name",),
}


def missing_feature(meaning: str) -> str | None:
    return next((feature for feature, starts in _MISSING.items() if meaning.startswith(starts)), None)


def is_feature(meaning: str) -> bool:
    """Whether an input switches a feature on. Then it is never taken for a parameter, and counts as absent if empty."""
    starts = ("lora_", "prompt_embedding_table", "prompt_vocab_size", "prompt_table_extra_id", "image_", "decoder_")
    return meaning.startswith((*starts, "context_phase_params", "retention_")) or missing_feature(meaning) is not None


_SHARED_INPUTS = """
    end_id pad_id beam_width num_return_sequences min_tokens temperature repetition_penalty presence_penalty
    frequency_penalty seed exclude_input_in_output return_log_probs return_context_logits return_generation_logits
    return_perf_metrics return_num_input_tokens return_num_output_tokens guided_decoding_guide_type
    guided_decoding_guide random_seed min_length return_kv_cache_reuse_stats lora_task_id lora_weights lora_config
    prompt_embedding_table prompt_vocab_size
"""
_TEXT_INPUTS = f"""
    text_input max_tokens stop_words bad_words embedding_bias_words embedding_bias_weights top_k top_p length_penalty
    stream decoder_text_input image_input image_bytes_input image_url_input image_sizes_input prompt_table_extra_id
    {_SHARED_INPUTS}
"""
_ENGINE_INPUTS = f"""
    input_ids input_lengths request_output_len stop_words_list bad_words_list embedding_bias runtime_top_k runtime_top_p
    runtime_top_p_min runtime_top_p_decay runtime_top_p_reset_ids len_penalty beam_search_diversity_rate early_stopping
    draft_input_ids draft_logits streaming stop decoder_input_ids decoder_input_lengths prompt_table_extra_ids
    context_phase_params {_RANGES} {_DECODE_RETENTION} {_LOOKAHEAD} {_SHARED_INPUTS}
"""
_SHARED_OUTPUTS = f"""
    cum_log_probs output_log_probs context_logits generation_logits batch_index sequence_index num_input_tokens
    num_output_tokens kv_cache_reused_blocks {_PERFORMANCE}
"""
_ENGINE_OUTPUTS = f"output_ids sequence_length context_phase_params {_SHARED_OUTPUTS}"

SPLIT_MODELS = ("context", "disaggregated_serving_bls", "generation")
# The name, role, inputs and outputs of each model that is served when there is no repository.
STANDARD_MODELS: tuple[tuple[str, Role, str, str], ...] = (
    ("ensemble", "ensemble", _TEXT_INPUTS, f"text_output {_SHARED_OUTPUTS}"),
    ("postprocessing", "postprocessing", "TOKENS_BATCH SEQUENCE_LENGTH", "OUTPUT"),
    (
        "preprocessing",
        "preprocessing",
        "QUERY REQUEST_OUTPUT_LEN BAD_WORDS_DICT STOP_WORDS_DICT EMBEDDING_BIAS_WORDS EMBEDDING_BIAS_WEIGHTS END_ID "
        "PAD_ID DECODER_QUERY IMAGE_BYTES IMAGE_URL IMAGE_SIZES PROMPT_TABLE_EXTRA_ID",
        "INPUT_ID REQUEST_INPUT_LEN REQUEST_OUTPUT_LEN BAD_WORDS_IDS STOP_WORDS_IDS EMBEDDING_BIAS OUT_END_ID "
        "OUT_PAD_ID DECODER_INPUT_ID REQUEST_DECODER_INPUT_LEN PIXEL_VALUES OUT_PROMPT_TABLE_EXTRA_IDS",
    ),
    ("tensorrt_llm", "engine", _ENGINE_INPUTS, _ENGINE_OUTPUTS),
    ("tensorrt_llm_bls", "bls", f"{_TEXT_INPUTS} num_draft_tokens use_draft_logits", f"text_output {_SHARED_OUTPUTS}"),
    # These two only with a checkpoint of their kind.
    ("multimodal_encoders", "encoders", "IMAGE pixel_values", "OUT_PROMPT_EMBEDDING_TABLE OUT_PROMPT_VOCAB_SIZE"),
    ("whisper_bls", "whisper", "TEXT_PREFIX WAV WAV_LENS", "TRANSCRIPTS"),
    # These only with --kv-role.
    *((name, "engine", _ENGINE_INPUTS, _ENGINE_OUTPUTS) for name in SPLIT_MODELS),
)

REQUIRED: dict[Role, tuple[str, ...]] = {
    "ensemble": ("text_input", "max_tokens"),
    "bls": ("text_input", "max_tokens"),
    "engine": ("input_ids", "max_tokens"),
    "llmapi": ("text_input",),
    "preprocessing": ("text_input",),
    "postprocessing": ("output_ids", "sequence_length"),
    "encoders": ("image_input",),
    "whisper": ("wav",),
}
