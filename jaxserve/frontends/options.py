"""The options of `jaxserve serve` that are not the engine's."""

import os
from dataclasses import dataclass

from jaxserve import checks
from jaxserve.config import flag, option
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.openai.options import OpenAIOptions
from jaxserve.frontends.tgi.options import TgiOptions
from jaxserve.hosts.options import HostOptions
from jaxserve.params import MAX_LOGPROBS
from jaxserve.request import Request
from jaxserve.split.options import SplitOptions


@dataclass(frozen=True, kw_only=True)
class ServerOptions(OpenAIOptions, TgiOptions, HostOptions, SplitOptions):
    """Every field is a flag of `jaxserve serve`."""

    root_path: str = option("", "A prefix, such as /llm, under which every route is served too.")
    api_server_count: int | None = option(None, "Front-end processes. Default: one for every four cores, from 1 to 4.")
    drain_timeout: float = option(30.0, "Seconds that open calls get to finish after SIGTERM or Ctrl-C.")
    served_model_name: list[str] | None = option(None, "Names that requests may give the model. Default: MODEL.")
    model_repository: str | None = option(None, "A Triton repository to take the models' names and settings from.")
    chat_template: str | None = option(None, "A Jinja file, or a template itself, in place of the tokenizer's.")
    max_logprobs: int = option(MAX_LOGPROBS, "Most alternatives that a request may ask for at a position.")
    max_request_bytes: int = option(4 << 20, "The largest HTTP body or gRPC message, less its media.")
    max_media_bytes: int = option(32 << 20, "Most bytes of a request's images, audio and tensors together.")
    allowed_media_domains: list[str] | None = option(None, "The hosts that images may be fetched from. Default: none.")
    allowed_local_media_path: str | None = option(None, "A folder whose images requests may name by file:// URLs.")
    max_concurrent_requests: int | None = option(None, "Most requests, running or waiting. More are refused.")
    api_key: list[str] | None = option(None, "Keys, one of which every call must bear.")
    allowed_origins: list[str] | None = option(None, "The sites whose pages may call from a browser. Default: all.")
    allowed_methods: list[str] | None = option(None, "The methods that they may use. Default: all.")
    allowed_headers: list[str] | None = option(None, "The headers that they may send. Default: all.")
    allow_credentials: bool = option(False, "Let them send cookies.")
    json_output: bool = option(False, "Log each line as a JSON object.")
    log_stats_interval: float = option(10.0, "Seconds between the lines that give load, rates and cache use.")
    disable_log_stats: bool = option(False, "Log no such lines.")

    def __post_init__(self) -> None:
        for base in ServerOptions.__bases__:
            base.__post_init__(self)  # type: ignore[attr-defined]
        checks.number("drain_timeout", self.drain_timeout, 0, 86400)
        checks.number("log_stats_interval", self.log_stats_interval, 0, 86400, above_low=True)
        checks.integer("max_logprobs", self.max_logprobs, 0, MAX_LOGPROBS)
        checks.integer("max_request_bytes", self.max_request_bytes, 1)
        checks.integer("max_media_bytes", self.max_media_bytes, 1, 1 << 30)
        for name in ("allowed_local_media_path", "allowed_lora_path"):
            if (folder := getattr(self, name)) is not None and not os.path.isdir(folder):
                checks.refuse(flag(name), "a folder", folder)
        if self.max_concurrent_requests is not None:
            checks.integer("max_concurrent_requests", self.max_concurrent_requests, 1)
        if self.api_server_count is not None:
            checks.integer("api_server_count", self.api_server_count, 1, 64)
        if self.model_repository is not None and self.shard_uds_path is not None:
            raise InvalidInputError("--model-repository cannot be used with --shard-uds-path, which has no port")
        if self.nnodes > 1 and self.shard_uds_path is not None:
            raise InvalidInputError("--nnodes cannot be used with --shard-uds-path: a shard runs on one host")
        if self.kv_role is not None and self.shard_uds_path is not None:
            raise InvalidInputError("--kv-role cannot be used with --shard-uds-path, whose router owns the pages")
        for name in self.served_model_name or ():
            checks.text("each served_model_name", name, 4096)
        if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in self.api_key or ()):
            raise InvalidInputError("each api_key must be printable ASCII, not empty, with no space at either end")
        if self.root_path and (self.root_path[0] != "/" or set(self.root_path) & set("{}?#")):
            checks.refuse("root_path", "a path that starts with /", self.root_path)

    def check_request(self, request: Request) -> None:
        super().check_request(request)
        self.check_role(request)

    @property
    def front_ends(self) -> int:
        return self.api_server_count or max(1, min(4, usable_cores() // 4))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
