"""The output tensors of a generating model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxserve.config import EngineInfo
from jaxserve.frontends.triton.calls import Call, Outputs
from jaxserve.frontends.triton.jobs import Job
from jaxserve.frontends.triton.schema import FORMS
from jaxserve.frontends.triton.sequences import Piece
from jaxserve.frontends.triton.tensors import DTYPES, stacked, strings
from jaxserve.metrics.progress import Progress
from jaxserve.split import tickets


def piece_outputs(call: Call, job: Job, index: int, piece: Piece, progress: Progress, info: EngineInfo) -> Outputs:
    """By meaning, with no batch axis. `index` is the job's batch row."""
    row, beams, outputs = job.row, piece.beams, {}
    start = job.prompt.ids if job.echo else []
    if call.model.role == "engine":
        outputs["output_ids"] = stacked("output_ids", [start + beam.ids for beam in beams], -1, np.int32)
        outputs["sequence_length"] = np.array([len(start) + len(beam.ids) for beam in beams], np.int32)
    else:
        outputs["text_output"] = strings([job.echo_text + "".join(beam.texts) for beam in beams])
    if job.handover and job.handover.keep:
        outputs["context_phase_params"] = np.frombuffer(tickets.write(job.handover, job.prompt.ids), np.uint8)
    if job.params.logprobs is not None:
        outputs["cum_log_probs"] = np.array([beam.cumulative_logprob for beam in beams], np.float32)
        outputs["output_log_probs"] = stacked("output_log_probs", [beam.logprobs for beam in beams], 0, np.float32)
    if piece.prompt_logits is not None:
        outputs["context_logits"] = piece.prompt_logits
    if job.params.output_logits:
        logits = [np.reshape(beam.logits, (-1, info.vocab_size)) for beam in beams]
        outputs["generation_logits"] = stacked("generation_logits", logits, 0, np.float32)
    if row.get("return_finish_reason"):  # the LLM API's model writes "None" where there is none
        outputs["finish_reason"] = strings([str(beam.finish_reason).replace("abort", "cancelled") for beam in beams])
    if row.get("return_stop_reason"):
        outputs["stop_reason"] = strings([str(beam.stop_reason) for beam in beams])
    figures: dict[str, Any] = {}
    if len(call.rows) > 1 or "batch_index" in call.named:
        figures["batch_index"] = index
    if (job.params.n > 1 and not job.params.use_beam_search) or "sequence_index" in call.named:
        figures["sequence_index"] = piece.sequence_index
    if row.get("return_num_input_tokens"):
        figures["num_input_tokens"] = job.prompt.length
    if row.get("return_num_output_tokens"):
        figures["num_output_tokens"] = sum(len(start) + len(beam.ids) for beam in beams)
    if row.get("return_perf_metrics"):
        figures |= _performance(piece, progress, len(job.prompt.ids), info.block_size)
    return outputs | {name: np.array([value], DTYPES[FORMS[name].datatype]) for name, value in figures.items()}


def _performance(piece: Piece, progress: Progress, prompt_tokens: int, block_size: int) -> dict[str, float]:
    """The pages are those that the first beam's text fills. Its last token is never in the cache."""
    beam, reused = piece.beams[0], piece.cached_tokens // block_size
    prompt_pages = -(-prompt_tokens // block_size)
    allocated = -(-(prompt_tokens + max(beam.generated - 1, 0)) // block_size) - reused
    return {
        "kv_cache_reused_blocks": reused,
        "kv_cache_missed_block": prompt_pages - reused,
        "kv_cache_hit_rate": reused / prompt_pages,
        "kv_cache_alloc_new_blocks": allocated,
        "kv_cache_alloc_total_blocks": allocated,
        "arrival_time_ns": int(1e9 * progress.arrived),
        "first_scheduled_time_ns": int(1e9 * progress.scheduled),
        "first_token_time_ns": int(1e9 * progress.first_token),
        "last_token_time_ns": int(1e9 * progress.last_token),
        "total_draft_tokens": beam.drafted,
        "total_accepted_draft_tokens": beam.accepted,
        "acceptance_rate": beam.accepted / max(beam.drafted, 1),
    }


def response(call: Call, parts: Sequence[Outputs]) -> Outputs:
    """One response, with the parts along its batch axis. Strings have no such axis, as in Triton."""
    if len(parts) == 1:
        batched = call.model.max_batch_size
        return call.select(
            {name: array[None] if batched and array.dtype.kind != "O" else array for name, array in parts[0].items()}
        )
    merged = {}
    for name, like in {name: array for part in parts for name, array in part.items()}.items():
        lacking = np.empty((0,) * like.ndim, like.dtype)  # batch rows may ask for different outputs
        arrays = [part.get(name, lacking) for part in parts]
        padding = -1 if name == "output_ids" else 0
        merged[name] = np.concatenate(arrays) if like.dtype.kind == "O" else stacked(name, arrays, padding, like.dtype)
    return call.select(merged)
