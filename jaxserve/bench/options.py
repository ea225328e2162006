"""The options of `jaxserve bench`. Every field is a flag, and None means that it was not given."""

import importlib.util
import math
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from jaxserve import checks
from jaxserve.config import flag, option
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.openai.options import json_flag
from jaxserve.frontends.options import ServerOptions
from jaxserve.net.options import DEFAULT_PORTS

INPUT_LEN, OUTPUT_LEN, NUM_PROMPTS, BACKGROUND_INPUT_LEN = 1024, 128, 1000, 512
GOODPUT_METRICS = ("ttft", "tpot", "e2el")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
ENDPOINT, CHAT_ENDPOINT = "/v1/completions", "/v1/chat/completions"
VOCAB_SIZE = 32000  # Llama 2's, the smallest in common use


def _check_positive(options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None:
            checks.integer(flag(name), value, 1)


def check_output(name: str, path: Path, *others: Path | None) -> None:
    """A mistake in a path should not cost a whole run."""
    folder = path.parent
    if (
        os.path.isdir(path)
        or not os.path.isdir(folder)
        or not os.access(path if os.path.exists(path) else folder, os.W_OK)
    ):
        raise InvalidInputError(f"{flag(name)} must be a file that can be written, in a folder that exists, got {path}")
    if any(other is not None and other.resolve() == path.resolve() for other in others):
        raise InvalidInputError(f"{flag(name)} would overwrite {path}, which another flag names")


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """What is asked, and what is reported."""

    input_len: int | None = option(None, f"Tokens in a random prompt. Default: {INPUT_LEN}.")
    output_len: int | None = option(None, f"Tokens in each output. Default: a line's output_tokens, or {OUTPUT_LEN}.")
    random_range_ratio: float | None = option(
        None, "Draws both lengths from within this share of their value. Default: 0."
    )
    random_prefix_len: int | None = option(None, "Tokens that all random prompts start with, beside --input-len.")
    dataset_path: Path | None = option(None, "A JSONL file of prompts, in place of random ones.")
    num_prompts: int | None = option(None, f"Requests in a run. Default: {NUM_PROMPTS}, or all of the file.")
    seed: int = option(0, "Fixes the prompts, their order and their arrival times.")
    goodput: list[str] | None = option(None, "A latency target in ms: ttft:MS, tpot:MS or e2el:MS. May be repeated.")
    output_json: Path | None = option(None, "Also write the report to this file.")

    def __post_init__(self) -> None:
        _check_positive(self, "input_len", "output_len", "num_prompts")
        checks.integer("--seed", self.seed, 0)
        checks.integer("--random-prefix-len", self.random_prefix_len or 0, 0)
        if self.random_range_ratio is not None and not 0 <= self.random_range_ratio < 1:
            checks.refuse("--random-range-ratio", "at least 0 and below 1", self.random_range_ratio)
        for name in ("input_len", "random_range_ratio", "random_prefix_len"):
            if self.dataset_path is not None and getattr(self, name) is not None:
                raise InvalidInputError(f"{flag(name)} is for random prompts, and cannot be given with --dataset-path")
        if self.output_json is not None:
            check_output("output_json", self.output_json, self.dataset_path)
        self.targets()

    def targets(self) -> dict[str, float]:
        """The most milliseconds that a good request takes, by metric."""
        targets: dict[str, float] = {}
        for entry in self.goodput or ():
            metric, _, limit = entry.partition(":")
            checks.one_of("the metric of --goodput", metric, GOODPUT_METRICS)
            if metric in targets:
                raise InvalidInputError(f"--goodput has two targets for {metric}")
            try:
                targets[metric] = checks.number("--goodput", float(limit), 0, above_low=True)
            except ValueError:
                checks.refuse("--goodput", f"{metric}:MS, with a number of milliseconds above 0", entry)
        return targets


@dataclass(frozen=True, kw_only=True)
class OfflineOptions(BenchOptions):
    """The options of `jaxserve bench throughput` that are not the engine's."""

    profile: Path | None = option(None, "Record a JAX profile of the timed run in this folder.")


@dataclass(frozen=True, kw_only=True)
class TrafficOptions(BenchOptions):
    """When the requests come."""

    max_concurrency: list[int] | None = option(None, "Keep this many requests open. Repeat it for a sweep.")
    request_rate: list[float] | None = option(None, "Requests a second; inf sends all at once. Repeat it for a sweep.")
    burstiness: float | None = option(
        None, "Below 1, arrivals come in bursts; inf spaces them evenly. Default: 1, Poisson."
    )
    background_streams: int = option(0, "Streams that decode throughout each run; their gaps are reported apart.")
    background_input_len: int | None = option(None, f"Tokens in their prompts. Default: {BACKGROUND_INPUT_LEN}.")
    plot: Path | None = option(None, "Draw latency against throughput in this .png, .svg or .pdf file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("--background-streams", self.background_streams, 0)
        _check_positive(self, "background_input_len")
        for concurrency in self.max_concurrency or ():
            checks.integer("--max-concurrency", concurrency, 1)
        for name, value in [("burstiness", self.burstiness), *(("request_rate", r) for r in self.request_rate or ())]:
            if value is not None and not value > 0:
                checks.refuse(flag(name), "a number above 0, or inf", value)
        if self.max_concurrency and self.request_rate:
            raise InvalidInputError("give either --max-concurrency or --request-rate")
        if self.burstiness is not None and not self.has_rate:
            raise InvalidInputError("--burstiness needs a finite --request-rate")
        if self.background_input_len is not None and not self.background_streams:
            raise InvalidInputError("--background-input-len needs --background-streams")
        if self.plot is not None:
            checks.one_of("the suffix of --plot", self.plot.suffix.lower(), PLOT_SUFFIXES)
            check_output("plot", self.plot, self.dataset_path, self.output_json)
            if importlib.util.find_spec("matplotlib") is None:
                raise InvalidInputError("--plot needs matplotlib: install jaxserve[plot]")

    @property
    def has_rate(self) -> bool:
        return any(map(math.isfinite, self.request_rate or ()))


@dataclass(frozen=True, kw_only=True)
class LoadOptions(TrafficOptions):
    """The options of `jaxserve bench serve`."""

    host: str = option(ServerOptions.host, "The server's address.")
    grpc_port: int = option(DEFAULT_PORTS["grpc_port"], "The server's gRPC port.")
    base_url: str | None = option(None, "Drive the OpenAI-compatible server at this URL, in place of gRPC.")
    endpoint: str | None = option(None, f"With --base-url: {ENDPOINT}, the default, or {CHAT_ENDPOINT}.")
    model: str | None = option(None, "With --base-url: the model's name. Default: the first that the server lists.")
    vocab_size: int | None = option(None, f"With --base-url: random token ids are below this. Default: {VOCAB_SIZE}.")
    extra_body: str | None = option(None, "With --base-url: JSON fields for every request; null removes one.")
    api_key: str | None = option(None, "The server's key.")
    ready_check_timeout_sec: float = option(0.0, "Seconds to wait for a server that is still starting.")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.text("--host", self.host, 255)
        checks.integer("--grpc-port", self.grpc_port, 1, 65535)
        self._check_http()
        checks.number("--ready-check-timeout-sec", self.ready_check_timeout_sec, 0, 86400)

    def _check_http(self) -> None:
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise InvalidInputError("--api-key must be printable ASCII")
        if self.base_url is None:
            for name in ("endpoint", "model", "vocab_size", "extra_body"):
                if getattr(self, name) is not None:
                    raise InvalidInputError(f"{flag(name)} needs --base-url")
            return
        if (self.host, self.grpc_port) != (ServerOptions.host, DEFAULT_PORTS["grpc_port"]):
            raise InvalidInputError("give either --base-url, or --host and --grpc-port")
        try:
            url = urlsplit(checks.text("--base-url", self.base_url, 4096))
            plain = url.hostname and url.port != 0 and not (url.query or url.fragment or "@" in url.netloc)
        except ValueError:
            plain = False
        if not (plain and url.scheme in ("http", "https")):
            raise InvalidInputError("--base-url must be like http://127.0.0.1:8000, with no user, query or fragment")
        checks.one_of("--endpoint", self.endpoint or ENDPOINT, (ENDPOINT, CHAT_ENDPOINT))
        if self.endpoint == CHAT_ENDPOINT and self.background_streams:
            raise InvalidInputError(f"--background-streams sends token ids, which {CHAT_ENDPOINT} does not take")
        if self.model is not None:
            checks.text("--model", self.model, 4096)
        _check_positive(self, "vocab_size")
        json_flag("extra_body", self.extra_body)

    @property
    def address(self) -> str:
        if self.base_url is not None:
            return self.base_url.rstrip("/").removesuffix("/v1")  # OpenAI's client wants it with, and vLLM's without
        bare_ipv6 = ":" in self.host and not self.host.startswith("[")
        return f"[{self.host}]:{self.grpc_port}" if bare_ipv6 else f"{self.host}:{self.grpc_port}"
