"""What a model repository asks of the engine, and what to tell the operator about the rest of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxserve.config import POLICIES
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.triton.features import feature_options
from jaxserve.frontends.triton.models import MAX_BATCH_SIZE
from jaxserve.frontends.triton.repository import Repository, read_repository
from jaxserve.frontends.triton.settings import Settings
from jaxserve.speculation import MAX_DRAFTS

_DRAFTS = 4  # a step's, where the repository leaves the number to each request
_FREE_FRACTION = 0.9  # TensorRT-LLM's default
_USUAL_ROWS = 256  # the engine's default on a GPU
_POLICIES = (*POLICIES, "guaranteed_completion", "static_batch")  # the third is an older name of guaranteed_no_evict
_METHODS = {"ngram": "ngram", "lookahead": "lookahead", "drafttarget": "draft_model", "medusa": "medusa"} | (
    dict.fromkeys(("eagle", "eagle3"), "eagle3")
)


@dataclass
class Startup:
    model: str
    options: dict[str, Any] = field(default_factory=dict)  # of the engine
    devices: tuple[int, ...] = ()  # among the visible ones
    notes: list[str] = field(default_factory=list)


def plan_startup(path: str, model: str | None, given: dict[str, Any], kv_role: str | None = None) -> Startup:
    """`model` and the engine's options that were `given` as flags win over the repository's."""
    repository = read_repository(path, kv_role)
    main = repository.settings[repository.main.name]
    startup = Startup(model or _weights(repository, path))
    options = _engine_options(main, repository.main.habits.max_beam_width, startup.notes)
    if model is None:
        if not main.has_yaml:
            startup.notes.append(
                f"No TensorRT engine is loaded. The weights are to be in tokenizer_dir, {startup.model}"
            )
        options |= {"tokenizer": main.text("tokenizer"), "revision": main.text("revision")}
    if "speculative_config" not in given:
        options["speculative_config"] = _speculation(repository, startup)
    if "max_attention_window_size" not in given:
        options["max_attention_window_size"] = _window(main)
    options |= feature_options(repository, startup.model, options | given, startup.notes)
    if (options | given)["enable_prefix_caching"]:  # as there, it needs reuse
        options["kv_cache_host_memory_bytes"] = main.integer("kv_cache_host_memory_bytes", 0, 2**63 - 1)
    if "kv_cache_tokens" in given:
        options.pop("kv_cache_free_gpu_mem_fraction")
    startup.options = {name: value for name, value in options.items() if value is not None} | given
    if modules := options.get("lora_modules"):  # the flag's are among them
        startup.options["lora_modules"] = modules

    _share_gpus(main, given, startup)
    if kv_role is None and any(one.peek("context_model_name") for one in repository.settings.values()):
        startup.notes.append("Without --kv-role, this server computes both the prompts and the outputs")
    served = [repository.settings[name] for name in repository.catalogue.models]
    if names := [one.name for one in served if one.has_code]:
        startup.notes.append(f"No model.py is run, so changes to these have no effect: {', '.join(names)}")
    if unused := [f"{one.name}: {', '.join(keys)}" for one in served if (keys := one.unused())]:
        startup.notes.append(f"These settings mean nothing here, or a flag replaces them. {'; '.join(unused)}")
    startup.notes += [f"'{name}' is not served: {why}" for name, why in repository.catalogue.unavailable.items()]
    return startup


def _share_gpus(main: Settings, given: dict[str, Any], startup: Startup) -> None:
    """A TensorRT engine has its size built in, so only the lists of its ranks or of their devices show it."""

    def of_first_instance(key: str) -> list[int]:
        if ";" in (text := main.peek(key) or ""):
            startup.notes.append(f"{key} lists several instances, and a server is one: the first")
        return main.integers(key, 0)[: text.partition(";")[0].count(",") + 1]

    ranks, devices = of_first_instance("participant_ids"), of_first_instance("gpu_device_ids")
    if (main.integer("pipeline_parallel_size") or 1) > 1:
        startup.notes.append("There is no pipeline parallelism: raise --tensor-parallel-size in its place")
    if "gpu_device_ids" in given:
        devices = []
    size = given.get("tensor_parallel_size") or main.integer("tensor_parallel_size") or len(ranks or devices)
    if size > 1:
        startup.options["tensor_parallel_size"] = size
    startup.devices = tuple(devices[:size])


def _weights(repository: Repository, path: str) -> str:
    if named := repository.settings[repository.main.name].text("model"):
        return named
    folders = {repository.settings[name].text("tokenizer_dir") for name in repository.catalogue.models}
    found = sorted({folder.rstrip("/") for folder in folders if folder})
    if not found:
        folders = {one.text("hf_model_path") for one in repository.settings.values()}  # of multimodal_encoders
        found = sorted({folder.rstrip("/") for folder in folders if folder})
    if len(found) != 1:
        raise InvalidInputError(
            f"a TensorRT engine cannot be loaded, and {path} has "
            + (f"several tokenizer_dir ({', '.join(found)})" if found else "no tokenizer_dir")
            + " to take the weights from: give the checkpoint that the engine was built from as MODEL"
        )
    return found[0]


def _engine_options(main: Settings, beams: int, notes: list[str]) -> dict[str, Any]:
    if main.choice("gpt_model_type", ("inflight_fused_batching", "inflight_batching", "v1")) == "v1":
        notes.append("gpt_model_type is V1, but a request never waits for a batch to end: it joins the next step")
    if not main.switch("enable_chunked_context", True):
        notes.append("Long prompts are always read in chunks, of --max-num-batched-tokens")
    if main.integer("max_queue_delay_microseconds"):
        notes.append("No request waits for max_queue_delay_microseconds: it joins the next step")
    main.text("guided_decoding_backend")  # guides are always on
    if (policy := main.choice("batch_scheduler_policy", _POLICIES)) == "static_batch":
        notes.append("The policy is static_batch, but a request never waits for a batch to end: it joins the next step")
    tokens = main.integer("max_tokens_in_paged_kv_cache")
    rows = min((main.integer("max_batch_size") or 0) * beams, MAX_BATCH_SIZE)  # each beam takes a row
    return {
        # That of config.pbtxt bounds a call. How many ran at once was built into the engine, and was often more.
        "max_num_seqs": rows if rows > (0 if main.has_yaml else _USUAL_ROWS) else None,
        "max_queued_requests": main.integer("max_queue_size"),
        "batch_scheduler_policy": policy if policy in POLICIES else "guaranteed_no_evict",
        "enable_prefix_caching": main.switch("enable_kv_cache_reuse", main.has_yaml),
        "kv_cache_tokens": tokens,
        "kv_cache_free_gpu_mem_fraction": main.fraction("kv_cache_free_gpu_mem_fraction")
        or (tokens and _FREE_FRACTION),
        # Only model.yaml has these.
        "dtype": main.choice("dtype", ("auto", "bfloat16", "float16", "float32")),
        "kv_cache_dtype": main.choice("kv_cache_config.dtype", ("auto", "fp8")),
        "max_model_len": main.integer("max_seq_len", 2),
        "max_num_batched_tokens": main.integer("max_num_tokens"),
    }


def _window(main: Settings) -> int | None:
    sizes = sorted(set(main.integers("max_attention_window_size")))
    if len(sizes) > 1:
        raise InvalidInputError(
            f"max_attention_window_size gives layers windows from {sizes[0]} to {sizes[-1]} tokens, and jaxserve takes "
            "one size for all: name it with --max-attention-window-size. A model's own narrower windows still hold"
        )
    return sizes[0] if sizes else None


def _speculation(repository: Repository, startup: Startup) -> dict[str, Any] | None:
    """Drafts change the speed and not the output, so a way to draft that cannot be had is noted and left out."""
    main, mode = repository.settings[repository.main.name], repository.main.habits.decoding_mode
    asked, weights, depth = mode, None, _DRAFTS
    if kind := main.text("speculative_config.decoding_type"):
        asked, depth = kind.lower(), main.integer("speculative_config.max_draft_len") or _DRAFTS
        weights = main.text("speculative_config.speculative_model_dir") or main.text(
            "speculative_config.speculative_model"
        )
    elif repository.draft:
        asked, draft = "drafttarget", repository.settings.get(repository.draft)
        weights = draft.peek("tokenizer_dir") if draft else None
        # The two share a vocabulary, so the draft often names its target's folder.
        if weights and Path(weights) in (Path(startup.model), Path(main.peek("tokenizer_dir") or "")):
            weights = None
    elif mode == "lookahead":
        depth = (main.integer("lookahead_ngram_size") or _DRAFTS + 1) - 1
    elif mode not in ("medusa", "eagle", "redrafter"):
        return None
    method = _METHODS.get(asked)
    if method is None or not (weights or method in ("ngram", "lookahead")):
        lack = f"the checkpoint for {method} is not named" if method else f"jaxserve has no {asked}"
        startup.notes.append(f"It decodes without drafts, since {lack}: see --speculative-config")
        return None
    return {"method": method, "model": weights, "num_speculative_tokens": min(max(depth, 1), MAX_DRAFTS)}
