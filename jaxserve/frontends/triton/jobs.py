"""From a batch row's inputs to a request of the engine's, with TensorRT-LLM's defaults."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.limits import MAX_REPEATED
from jaxserve.frontends.triton import phases, words
from jaxserve.frontends.triton.adapters import adapter_name
from jaxserve.frontends.triton.calls import Call, Row
from jaxserve.frontends.triton.models import Model
from jaxserve.frontends.triton.prompts import Prompt, read_prompt
from jaxserve.frontends.triton.retention import read_retention
from jaxserve.frontends.triton.schema import LOOKAHEAD_SIZES
from jaxserve.frontends.triton.tensors import MAX_ELEMENTS
from jaxserve.params import MAX_CHOICES, SamplingParams, group_size
from jaxserve.request import Handover, Retention
from jaxserve.text.tokenizer import Tokenizer

_MAX_TOP_K = 1024  # TensorRT-LLM lowers a larger one to this
_LLMAPI_MAX_TOKENS = 32
_GUIDES = {"json": "json_object", "json_schema": "json_schema", "regex": "regex", "ebnf_grammar": "grammar"}


@dataclass(frozen=True, kw_only=True)
class Job:
    row: Row
    prompt: Prompt
    adapter: str | None
    params: SamplingParams
    stop_words: words.Words  # each ends the output, and stays in it
    streams: bool
    echo: bool  # the output starts with the prompt
    echo_text: str
    handover: Handover | None
    retention: tuple[Retention, ...]


def make_jobs(call: Call, info: EngineInfo, tokenizer: Tokenizer | None) -> list[Job]:
    jobs = [_job(call, phases.limited(call, row), info, tokenizer) for row in call.rows]
    if (sequences := sum(group_size(job.params) for job in jobs)) > MAX_CHOICES:
        raise InvalidInputError(f"a call may run at most {MAX_CHOICES} sequences and beams, got {sequences}")
    if (repeated := sum(job.echo * len(job.prompt.ids) * (job.params.n - 1) for job in jobs)) > MAX_REPEATED:
        raise InvalidInputError(
            f"the sequences and beams would repeat {repeated} tokens of the prompts, and the limit is {MAX_REPEATED}: "
            "set exclude_input_in_output"
        )
    if len(jobs) > 1 and sum(_logit_rows(job, info) for job in jobs) > (most := MAX_ELEMENTS // info.vocab_size):
        raise InvalidInputError(f"a call's logits may cover {most} positions: send fewer batch rows")
    if len(jobs) > 1 and "prompt_embedding_table" in call.rows[0]:  # a row is copied each time that it is selected
        selected = sum(token >= info.vocab_size for job in jobs for token in job.prompt.ids)
        if selected > (most := MAX_ELEMENTS // max(info.hidden_size, 1)):
            raise InvalidInputError(f"a call's ids may select {most} rows of its tables: send fewer batch rows")
    return jobs


def _logit_rows(job: Job, info: EngineInfo) -> int:
    params = job.params
    outputs = min(params.max_tokens or 0, info.max_model_len) * group_size(params)
    return params.prompt_logits * len(job.prompt.ids) + params.output_logits * outputs


def _job(call: Call, row: Row, info: EngineInfo, tokenizer: Tokenizer | None) -> Job:
    model, habits, vocab_size = call.model, call.model.habits, info.vocab_size
    prompt = read_prompt(model, row, info, tokenizer)
    max_tokens = checks.integer("max_tokens", row.get("max_tokens", _LLMAPI_MAX_TOKENS), 1)
    beams = checks.integer("beam_width", row.get("beam_width", 1), 1, habits.max_beam_width)
    settings: dict[str, Any] = {
        "max_tokens": max_tokens,
        "skip_special_tokens": habits.skip_special_tokens,
        "bad_words_ids": words.read_words(tokenizer, row, "bad_words", vocab_size) or None,
        "prompt_logits": row.get("return_context_logits", False),
        "output_logits": row.get("return_generation_logits", False),
        **words.bias_settings(tokenizer, row, vocab_size),
        **_penalties(row),
        **(_search(row, beams) if beams > 1 else _draws(model, row)),
        **_guide(row),
        **_drafts(row, info, max_tokens),
    }
    if row.get("return_log_probs") or row.get("return_cumulative_logprob"):
        settings["logprobs"] = 0
        if habits.normalize_log_probs and beams == 1 and settings["temperature"]:
            settings["logprobs_mode"] = "processed_logprobs"
    stop_words = words.read_words(tokenizer, row, "stop_words", vocab_size)
    if model.role == "llmapi":
        settings["stop"] = list(filter(None, row.get("stop_strings", ())))
    else:
        least = checks.integer("min_tokens", row.get("min_tokens", 1), 0)
        settings["min_tokens"] = min(least, settings["max_tokens"])
        settings |= _ends(model, row, info, tokenizer, stop_words if beams > 1 else [])
    streams = row.get("stream", False)
    echo = not (streams or row.get("exclude_input_in_output", habits.exclude_input_in_output))
    shown = prompt.shown if echo and "text_input" in row else None
    return Job(
        row=row,
        prompt=prompt,
        adapter=adapter_name(row),
        params=SamplingParams(**settings),
        stop_words=stop_words,
        handover=phases.handover(call, row, prompt.ids, info),
        retention=read_retention(row),
        streams=streams,
        echo=echo,
        echo_text=tokenizer.decode(shown, skip_special_tokens=habits.skip_special_tokens)
        if shown and tokenizer
        else "",
    )


def _penalties(row: Row) -> dict[str, Any]:
    counted = {name: row[name] for name in ("presence_penalty", "frequency_penalty") if row.get(name)}
    mode = "all" if counted else "output"  # the same without them, and the quicker
    return {"repetition_penalty": row.get("repetition_penalty", 1.0), "penalty_mode": mode, **counted}


def _draws(model: Model, row: Row) -> dict[str, Any]:
    temperature = checks.number("temperature", row.get("temperature", 1.0), 0)
    top_k = checks.integer("top_k", row.get("top_k", 0), 0)
    top_p = checks.number("top_p", row.get("top_p", 0.0), 0, 1)
    mode, llmapi = model.habits.decoding_mode, model.role == "llmapi"
    top_k, top_p = top_k * (mode != "top_p"), top_p * (mode != "top_k")
    settings = {
        "n": checks.integer("num_return_sequences", row.get("num_return_sequences", 1), 1, MAX_CHOICES),
        "best_of": row.get("best_of"),
        "seed": checks.integer("seed", row["seed"], 0, 2**64 - 1) if "seed" in row else None if llmapi else 0,
    }
    if top_k == 1 or not (top_k or top_p or (llmapi and "temperature" in row)):
        return settings | {"temperature": 0.0}
    settings |= {"temperature": temperature, "top_k": min(top_k, _MAX_TOP_K), "top_p": top_p or 1.0}
    if row.get("top_p_decay", 1) != 1:
        settings |= {name: row[name] for name in ("top_p_decay", "top_p_min") if name in row}
        if row.get("top_p_reset_id", -1) != -1:
            settings["top_p_reset_id"] = row["top_p_reset_id"]
    return settings


def _search(row: Row, beams: int) -> dict[str, Any]:
    """As in TensorRT-LLM, top_k and top_p count for nothing here: its clients send them with every request."""
    return {
        "use_beam_search": True,
        "best_of": beams,
        "n": checks.integer("num_return_sequences", row.get("num_return_sequences", beams), 1, beams),
        "temperature": row.get("temperature", 1.0),
        "length_penalty": row.get("length_penalty", 0.0),
        "early_stopping": {0: False, 1: True}.get(row.get("early_stopping", 1), "never"),
        "beam_search_diversity_rate": row.get("beam_search_diversity_rate", 0.0),
    }


def _guide(row: Row) -> dict[str, Any]:
    kind, guide = row.get("guided_decoding_guide_type"), row.get("guided_decoding_guide")
    if not (kind or guide):
        return {}
    field = _GUIDES[checks.one_of("guided_decoding_guide_type", kind or "", _GUIDES)]
    if kind == "json" and guide:
        raise InvalidInputError("the guide type json takes no guided_decoding_guide: use json_schema")
    return {field: True if kind == "json" else checks.text("guided_decoding_guide", guide, checks.INT32_MAX)}


def _drafts(row: Row, info: EngineInfo, max_tokens: int) -> dict[str, Any]:
    if checks.integer("num_draft_tokens", row.get("num_draft_tokens", 0), 0) and not info.speculative_method:
        raise InvalidInputError("num_draft_tokens needs a draft model: start the server with --speculative-config")
    for name in LOOKAHEAD_SIZES:
        if name in row and info.speculative_method != "lookahead":
            raise InvalidInputError(f"{name} needs a server whose decoding_mode is lookahead")
    if "draft_input_ids" not in row and "draft_logits" not in row:
        return {}
    if info.deterministic:
        raise InvalidInputError("draft_input_ids cannot be used with a deterministic server")
    ids = row.get("draft_input_ids", np.empty(0, int))
    checks.integer("the length of draft_input_ids", len(ids), 1, info.max_draft_tokens)
    return {
        "draft_token_ids": ids,
        "draft_logits": row.get("draft_logits"),
        "max_tokens": min(max_tokens, len(ids) + 1),
    }


def _ends(model: Model, row: Row, info: EngineInfo, tokenizer: Tokenizer | None, stops: words.Words) -> dict[str, Any]:
    """A guided output also ends at the model's own end tokens, since its grammar allows no other."""
    usual = tokenizer.eos_token_id if tokenizer and model.role != "engine" else None
    end_id = checks.integer("end_id", row.get("end_id", -1 if usual is None else usual), -1, info.vocab_size - 1)
    if any(len(word) > 1 for word in stops):
        raise InvalidInputError("with beam_width above 1, each stop word must be one token")
    return {
        "stop_token_ids": [end_id] * (end_id >= 0) + [token for (token,) in stops],
        "ignore_eos": not row.get("guided_decoding_guide_type"),
    }
