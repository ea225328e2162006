"""Engine options, declared once for `LLM`, `AsyncLLM` and the commands, and what they resolve to."""

import contextlib
import difflib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from jaxserve import checks, speculation
from jaxserve.errors import InvalidInputError
from jaxserve.params import MAX_PROCESSORS

POLICIES = ("max_utilization", "guaranteed_no_evict")
QUANTIZATIONS = ("fp8", "fp8_static", "int8", "int4", "int4_g128")
# vLLM's and TGI's names for a checkpoint that is quantised already, and the quant_method that it must then have.
QUANTIZED_FORMATS = {
    name: name.removesuffix("_marlin")
    for name in ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "modelopt")
}
MOST_LORAS, MOST_LORA_RANK, MOST_SLOT_RANKS = 64, 256, 2048
MOST_SHARDS = 1024
MOST_REPLAY_STEPS = 65536
MOST_ADAPTERS = 4096  # that have a name at one time
MOST_ROWS = 2**16 - 1  # a page's references are counted in 16 bits


def option(default: object, description: str) -> Any:
    """A field that the commands turn into a flag."""
    return field(default=default, metadata={"help": description})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Every field but `model` is a keyword of `LLM` and a flag of the commands."""

    model: str
    dtype: str = option("auto", "bfloat16, float16 or float32. auto: the checkpoint's on a GPU, float32 on a CPU.")
    quantization: str | None = option(
        None,
        "fp8, fp8_static, int8, int4 or int4_g128; or the checkpoint's own awq, gptq or compressed-tensors. "
        "Default: as it is stored.",
    )
    revision: str | None = option(None, "A branch, tag or commit of the model on the hub.")
    tokenizer: str | None = option(None, "A hub name or folder to take the tokenizer from, in place of the model's.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: prompts and results are token ids alone.")
    download_dir: str | None = option(None, "Where downloads are kept, in place of the Hugging Face cache.")
    load_format: str = option("auto", "auto or safetensors; dummy gives random weights.")
    trust_remote_code: bool = option(False, "Always refused: a checkpoint's code is never run.")
    max_model_len: int | None = option(
        None, "Most tokens of a prompt and its output. Default: the model's limit, lowered to fit the cache."
    )
    max_attention_window_size: int | None = option(
        None, "Most tokens that a token attends to, its own included. Default: as the model was trained."
    )
    sink_token_length: int = option(0, "Leading tokens that stay in sight beside max_attention_window_size's.")
    max_num_seqs: int | None = option(None, "Most requests running at once. Default: 256 on a GPU, 32 on a CPU.")
    max_num_batched_tokens: int | None = option(None, "Most tokens in a step. Default: 2048 on a GPU, 256 on a CPU.")
    block_size: int = option(16, "Tokens in a page of the cache.")
    gpu_memory_utilization: float = option(0.9, "Share of the card for the weights, the largest step and the cache.")
    kv_cache_tokens: int | None = option(
        None, "Tokens that the cache holds. Default: the rest of the GPU's share; 1 GiB's worth on a CPU."
    )
    kv_cache_free_gpu_mem_fraction: float | None = option(
        None, "The cache's most of the GPU memory that the model leaves. With kv_cache_tokens, the smaller wins."
    )
    kv_cache_host_memory_bytes: int = option(0, "Pinned host memory for evicted prefixes and preempted requests.")
    kv_cache_dtype: str = option(
        "auto", "auto: the model's type. fp8_e4m3 (or fp8) and fp8_e5m2 hold twice the tokens."
    )
    cross_kv_cache_fraction: float | None = option(
        None,
        "With an encoder-decoder model, the share of the cache for the encoder's outputs. Default: 0.5.",
    )
    gpu_weights_percent: float = option(1.0, "The fraction of the layers that stays on the GPU. The rest is streamed.")
    tensor_parallel_size: int = option(1, "Devices that share each layer's weights and cache.")
    gpu_device_ids: Any = field(
        default=None, metadata={"help": "ID,ID,... of this host's devices to use. Default: the first ones."}
    )  # then a sorted tuple
    attention_backend: str = option("auto", "The kernels: hopper, ampere or xla. auto: the best for the card.")
    deterministic: bool = option(
        False, "A request's tokens and logprobs have the same bits in any batch. It is slower."
    )
    enable_prefix_caching: bool = option(True, "Reuse the cached pages of earlier prompts that start the same way.")
    batch_scheduler_policy: str = option(
        "max_utilization", "max_utilization preempts when pages run out; guaranteed_no_evict admits only what can end."
    )
    compile_cache_dir: str | None = option(None, "A folder to keep compiled programs in, for a quicker next start.")
    replay_dir: str | None = option(
        None,
        "A folder for the scheduler's history, after a crash or a stall. A server's: ~/.local/state/jaxserve/replay.",
    )
    replay_steps: int = option(2048, "Most steps of that history. 0 keeps none.")
    replay_tokens: bool = option(False, "Put the token ids of prompts and outputs in it.")
    max_queued_requests: int = option(4096, "Most requests waiting to run. A server or AsyncLLM refuses more.")
    step_timeout: float = option(
        300.0, "Seconds after which a server or AsyncLLM takes a step to hang, and ends. 0: never."
    )
    enable_lora: bool = option(False, "Keep slots for adapters, even with no lora_modules.")
    lora_modules: Any = field(default=None, metadata={"help": "NAME=PATH of a PEFT adapter."})  # then a dict
    max_loras: int = option(8, "Slots on the device: most adapters in one step.")
    max_lora_rank: int = option(16, "The highest rank of an adapter.")
    max_cpu_loras: int | None = option(None, "Most adapters kept in host memory. Default: four for each slot.")
    max_num_images: int | None = option(None, "Most images in a prompt. Default: 8.")
    max_prompt_embedding_table_size: int = option(0, "Most rows of a request's soft prompt. 0 takes none.")
    # Once checked, a mapping from name to function or "module:function". Only strings reach a server's processes.
    logits_processors: Any = field(default=None, metadata={"help": "MODULE:FUNCTION of a logits processor."})
    speculative_config: Any = field(
        default=None, metadata={"help": "JSON: method, model, num_speculative_tokens."}
    )  # then a SpeculativeConfig

    def __post_init__(self) -> None:
        plain: dict[str, object] = {
            "gpu_memory_utilization": checks.number(
                "gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above_low=True
            ),
            "block_size": checks.integer("block_size", self.block_size, 1),
            "sink_token_length": checks.integer("sink_token_length", self.sink_token_length, 0, 2**30),
            "kv_cache_host_memory_bytes": checks.integer(
                "kv_cache_host_memory_bytes", self.kv_cache_host_memory_bytes, 0, 2**63 - 1
            ),
            "gpu_weights_percent": checks.number("gpu_weights_percent", self.gpu_weights_percent, 0, 1),
            "tensor_parallel_size": checks.integer("tensor_parallel_size", self.tensor_parallel_size, 1, MOST_SHARDS),
            "max_loras": checks.integer("max_loras", self.max_loras, 1, MOST_LORAS),
            "max_lora_rank": checks.integer("max_lora_rank", self.max_lora_rank, 1, MOST_LORA_RANK),
            "max_prompt_embedding_table_size": checks.integer(
                "max_prompt_embedding_table_size", self.max_prompt_embedding_table_size, 0
            ),
            "max_queued_requests": checks.integer("max_queued_requests", self.max_queued_requests, 1),
            "step_timeout": checks.number("step_timeout", self.step_timeout, 0, 86400),
            "replay_steps": checks.integer("replay_steps", self.replay_steps, 0, MOST_REPLAY_STEPS),
        }
        for name in ("model", "tokenizer", "download_dir", "compile_cache_dir", "replay_dir"):
            if isinstance(value := getattr(self, name), os.PathLike):
                plain[name] = os.fspath(value)
        for name, low in {
            "max_model_len": 2,
            "max_attention_window_size": 1,
            "max_num_seqs": 1,
            "max_num_batched_tokens": 1,
            "kv_cache_tokens": 1,
            "max_cpu_loras": 1,
            "max_num_images": 0,
        }.items():
            if (value := getattr(self, name)) is not None:
                plain[name] = checks.integer(
                    name, value, low, MOST_ROWS if name == "max_num_seqs" else checks.INT32_MAX
                )
        for name in ("kv_cache_free_gpu_mem_fraction", "cross_kv_cache_fraction"):
            if (fraction := getattr(self, name)) is not None:
                plain[name] = checks.number(name, fraction, 0, 1, above_low=True)
        for name in (
            "skip_tokenizer_init",
            "trust_remote_code",
            "enable_prefix_caching",
            "enable_lora",
            "replay_tokens",
            "deterministic",
        ):
            plain[name] = checks.boolean(name, getattr(self, name))
        if self.lora_modules is not None:
            plain["lora_modules"] = _named_adapters(self.lora_modules) or None
            plain["enable_lora"] = plain["enable_lora"] or bool(plain["lora_modules"])
        if self.gpu_device_ids is not None:
            plain["gpu_device_ids"] = _device_ids(self.gpu_device_ids)
        if self.logits_processors is not None:
            plain["logits_processors"] = _named_processors(self.logits_processors)
        if self.speculative_config is not None:
            plain["speculative_config"] = speculation.read_config(self.speculative_config)
        if self.dtype in ("half", "float"):  # as vLLM spells them
            plain["dtype"] = "float16" if self.dtype == "half" else "float32"
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        checks.text("model", self.model, 4096)
        for name in ("compile_cache_dir", "replay_dir"):
            if (folder := getattr(self, name)) is not None:
                checks.text(name, folder, 4096)
        if not self.replay_steps and (self.replay_dir or self.replay_tokens):
            raise InvalidInputError("replay_dir and replay_tokens cannot be given with a replay_steps of 0")
        checks.one_of("quantization", self.quantization, (None, *QUANTIZATIONS, *QUANTIZED_FORMATS))
        checks.one_of("attention_backend", self.attention_backend, ("auto", "hopper", "ampere", "xla"))
        checks.one_of("kv_cache_dtype", self.kv_cache_dtype, ("auto", "fp8", "fp8_e4m3", "fp8_e5m2"))
        checks.one_of("batch_scheduler_policy", self.batch_scheduler_policy, POLICIES)
        if self.skip_tokenizer_init and self.tokenizer is not None:
            raise InvalidInputError("tokenizer cannot be given with skip_tokenizer_init")
        checks.no_remote_code(self.trust_remote_code)
        if self.kv_cache_host_memory_bytes and not self.enable_prefix_caching:
            raise InvalidInputError("kv_cache_host_memory_bytes needs enable_prefix_caching")
        if self.deterministic and self.speculative_config is not None:
            raise InvalidInputError("speculative_config cannot be used with deterministic: drafts depend on the batch")
        self._check_slots()

    @property
    def moves_pages(self) -> bool:
        """Whether pages of the cache may leave the device."""
        return bool(self.kv_cache_host_memory_bytes)

    @property
    def host_loras(self) -> int:
        """What `max_cpu_loras` means."""
        return self.max_cpu_loras or 4 * self.max_loras

    def _check_slots(self) -> None:
        for name in ("max_loras", "max_lora_rank", "max_cpu_loras"):
            if not self.enable_lora and getattr(self, name) != getattr(EngineOptions, name):
                raise InvalidInputError(f"{name} needs enable_lora or lora_modules")
        checks.integer("max_loras times max_lora_rank", self.max_loras * self.max_lora_rank, 1, MOST_SLOT_RANKS)
        if self.deterministic and self.max_lora_rank % 16:  # else a slot's place decides how its products are grouped
            checks.refuse("max_lora_rank", "a multiple of 16 with deterministic", self.max_lora_rank)
        if self.max_cpu_loras is not None:
            checks.integer("max_cpu_loras, which counts those in the slots too,", self.max_cpu_loras, self.max_loras)


def adapter_name(field: str, name: Any) -> str:
    """It will be shown in logs and metrics, where names are joined with commas."""
    if not (plain := checks.text(field, name, 256)).isprintable() or "," in plain:
        checks.refuse(field, "printable, with no comma", name)
    return plain


def adapter_path(field: str, path: Any) -> str:
    if "\0" in (plain := checks.text(field, os.fspath(path) if isinstance(path, os.PathLike) else path, 4096)):
        checks.refuse(field, "a folder or a hub name", path)
    return plain


def _device_ids(given: Any) -> tuple[int, ...]:
    listed = given
    if isinstance(given, str):
        words = given.replace(",", " ").split()
        listed = [int(word) if word.isdecimal() and len(word) < 10 else word for word in words]
    ids = [checks.integer("each of gpu_device_ids", i, 0) for i in checks.items("gpu_device_ids", listed, MOST_SHARDS)]
    if not ids or len(set(ids)) < len(ids):
        checks.refuse("gpu_device_ids", "one or more different ids", given)
    return tuple(sorted(ids))


def _named_adapters(given: Any) -> dict[str, str]:
    named: dict[str, str] = {}
    for entry in checks.items("lora_modules", [given] if isinstance(given, str) else given, MOST_ADAPTERS):
        name, path = (entry, given[entry]) if isinstance(given, Mapping) else _name_and_path(entry)
        if (name := adapter_name("each name in lora_modules", name)) in named:
            raise InvalidInputError(f"lora_modules has two that are named {name!r}")
        named[name] = adapter_path(f"the path of {name!r} in lora_modules", path)
    return named


def _name_and_path(entry: Any) -> tuple[Any, Any]:
    """vLLM's JSON may have a base_model_name too, which is only a label there."""
    read = entry
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            read = json.loads(entry)
    elif isinstance(entry, str) and "=" in entry:
        name, _, path = entry.partition("=")
        return name.strip(), path.strip()
    if not isinstance(read, Mapping) or read.keys() - {"base_model_name"} != {"name", "path"}:
        checks.refuse("each of lora_modules", 'NAME=PATH or {"name": NAME, "path": PATH}', entry)
    return read["name"], read["path"]


def _named_processors(given: Any) -> dict[str, Any]:
    """Those in a list are named after their functions."""
    named = {}
    for key in checks.items("logits_processors", given, MAX_PROCESSORS):
        if isinstance(given, Mapping):
            name, source = key, given[key]
        else:
            name, source = key.rpartition(":")[2] if isinstance(key, str) else getattr(key, "__name__", None), key
        if not (callable(source) or isinstance(source, str)):
            checks.refuse("each of logits_processors", 'a function or "module:function"', source)
        if checks.text("each name in logits_processors", name, 256) in named:
            raise InvalidInputError(f"logits_processors has two that are named {name!r}")
        named[name] = source
    return named


def engine_options(model: str | os.PathLike[str], keywords: dict[str, Any]) -> EngineOptions:
    known = [entry.name for entry in fields(EngineOptions)]
    for name in keywords:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1, 0.8)
            raise TypeError(f"jaxserve has no option {name!r}" + (f". Did you mean {close[0]!r}?" if close else ""))
    return EngineOptions(model=os.fspath(model), **keywords)


@dataclass(frozen=True, kw_only=True)
class EncoderInfo:
    """What a model's encoder takes. It is all that turning a prompt into `Media` needs, so that needs no JAX."""

    kind: str  # the checkpoint's model_type
    cross: bool  # the decoder attends across to the output; else that takes the place of tokens in the prompt
    dtype: str  # of a `Media`'s array
    shape: tuple[int, ...]  # the same. If `ragged`, an array may be shorter in its first axis
    length: int  # tokens of output for an input of that shape; if `ragged`, one for each entry of that axis
    ragged: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # JSON, for the kind's module in `jaxserve.media`


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What a started engine serves, with every default resolved."""

    model: str
    dtype: str
    quantization: str | None = None
    device: str
    attention: str  # the kernel path
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    kv_cache_tokens: int
    window: int | None = None  # a row needs no page that is behind it
    speculative_method: str | None = None
    max_draft_tokens: int = speculation.MAX_DRAFTS  # that may come with a request
    logits_processors: tuple[str, ...] = ()
    sink_token_length: int = 0
    max_loras: int = 0  # 0 if it takes no adapters
    max_lora_rank: int = 0
    adapters: dict[str, str | None] = field(default_factory=dict)  # the paths of those loaded at the start, by name
    hidden_size: int = 0
    encoder: EncoderInfo | None = None
    encoder_pages: int = 0  # of `block_size` tokens. All of a request's media must fit, each in pages of its own
    max_num_images: int = 0
    max_prompt_embedding_table_size: int = 0
    kv_instance: str = ""  # with a server's kv_role: random, and new with each start
    deterministic: bool = False


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """An engine's load at one moment."""

    running_requests: int
    waiting_requests: int
    free_pages: int  # held by no request; they may still cache a prefix
    total_pages: int
    preemptions: int
    compiles_since_ready: int
    paused_requests: int = 0  # those of the waiting ones that were preempted
    draft_steps: int = 0  # of a row, in which it had drafts
    draft_tokens: int = 0
    accepted_tokens: int = 0
    total_host_pages: int = 0  # of the host's tier
    cached_host_pages: int = 0
    stored_pages: int = 0  # so far: to the host, and from it
    loaded_pages: int = 0
    running_adapters: tuple[str, ...] = ()  # their names, sorted
    waiting_adapters: tuple[str, ...] = ()
