"""What is sent and when: seeded random prompts or a file's, and their arrival times."""

import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from jaxserve import checks, files
from jaxserve.bench.options import (
    BACKGROUND_INPUT_LEN,
    INPUT_LEN,
    NUM_PROMPTS,
    OUTPUT_LEN,
    BenchOptions,
    TrafficOptions,
)
from jaxserve.errors import InvalidInputError

logger = logging.getLogger("jaxserve")

_KEYS = {"prompt", "prompt_token_ids", "output_tokens"}


class Sample(msgspec.Struct, frozen=True):
    """One request. It is greedy and ignores end tokens, so its output has exactly `output_len` tokens."""

    name: str  # where it came from, for messages
    prompt: str | list[int]
    output_len: int


class Limits(msgspec.Struct, frozen=True):
    """What the engine under test can take."""

    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    kv_cache_tokens: int
    block_size: int


class Load(msgspec.Struct, frozen=True):
    """The requests of one run."""

    samples: list[Sample]
    concurrency: int | None = None  # that many are kept open; else each is sent at its time
    arrivals: list[float] | None = None  # seconds from the start
    rate: float | None = None  # of those, unless all come at once
    background: list[Sample] = msgspec.field(default_factory=list)


def loads(options: TrafficOptions, samples: list[Sample], limits: Limits) -> list[Load]:
    """One for each run of a sweep."""
    if (most := max(options.max_concurrency or [0])) > len(samples):
        raise InvalidInputError(f"--max-concurrency {most} needs at least as many prompts, got {len(samples)}")
    background = []
    if options.background_streams:
        # A text has hardly more tokens than bytes.
        sizes = (
            len(one.prompt.encode() if isinstance(one.prompt, str) else one.prompt) + one.output_len for one in samples
        )
        longest, length = min(max(sizes), limits.max_model_len), options.background_input_len or BACKGROUND_INPUT_LEN
        background = background_samples(options.background_streams, length, longest, options.seed, limits)
    if options.max_concurrency:
        return [Load(samples, count, background=background) for count in options.max_concurrency]
    return [at_rate(options, samples, background, rate) for rate in options.request_rate or [math.inf]]


def at_rate(options: TrafficOptions, samples: list[Sample], background: list[Sample], rate: float) -> Load:
    arrivals = arrival_times(len(samples), rate, options.burstiness or 1, options.seed)
    return Load(samples, None, arrivals, rate if math.isfinite(rate) else None, background)


def random_samples(options: BenchOptions, limits: Limits) -> list[Sample]:
    """Token ids, so that the lengths are exact and prompts share no prefix but the one that is asked for."""
    ratio, count = options.random_range_ratio or 0, options.num_prompts or NUM_PROMPTS
    means = np.array([options.input_len or INPUT_LEN, options.output_len or OUTPUT_LEN])
    spread, shared = np.floor(means * ratio).astype(int), options.random_prefix_len or 0
    longest_prompt, longest_output = (means + spread).tolist()
    _check_length("the longest random request", longest_prompt + shared, longest_output, limits)
    prefix = np.random.default_rng([options.seed, 3]).integers(limits.vocab_size, size=shared).tolist()
    random = np.random.default_rng(options.seed)
    lengths = random.integers(means - spread, means + spread, size=(count, 2), endpoint=True).tolist()
    return [
        Sample(f"request {number}", prefix + random.integers(limits.vocab_size, size=prompt_len).tolist(), output_len)
        for number, (prompt_len, output_len) in enumerate(lengths, 1)
    ]


def background_samples(count: int, prompt_len: int, longest_request: int, seed: int, limits: Limits) -> list[Sample]:
    """Streams that are as long as the cache allows, with room left for one other request."""
    if count >= limits.max_num_seqs:
        raise InvalidInputError(f"--background-streams must be below the server's max_num_seqs, {limits.max_num_seqs}")
    pages = (limits.kv_cache_tokens - longest_request) // limits.block_size // count
    output_len = min(pages * limits.block_size, limits.max_model_len) - prompt_len
    if output_len < 2:
        raise InvalidInputError(
            f"{count} background streams have no room to decode after {prompt_len} tokens, with max_model_len "
            f"{limits.max_model_len} and a cache of {limits.kv_cache_tokens} tokens: lower --background-input-len"
        )
    prompts = np.random.default_rng([seed, 1]).integers(limits.vocab_size, size=(count, prompt_len)).tolist()
    return [Sample(f"background stream {number}", prompt, output_len) for number, prompt in enumerate(prompts, 1)]


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Seconds from the start. The intervals have a gamma distribution of shape `burstiness`: 1 is Poisson."""
    if math.isinf(burstiness):
        intervals = np.ones(count - 1)
    else:
        intervals = np.random.default_rng([seed, 2]).gamma(burstiness, 1 / burstiness, count - 1)
    return [0.0, *(np.cumsum(intervals) / rate).tolist()]


def file_samples(options: BenchOptions) -> list[Sample] | None:
    """The file's prompts in a seeded order, or None if there is no file."""
    if (path := options.dataset_path) is None:
        return None
    samples, unused = [], set[str]()
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        name = f"{path}, line {number}"
        try:
            record = msgspec.json.decode(line)
            samples.append(_sample(name, record, options.output_len))
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidInputError(f"{name}: each line must be one JSON object ({error})") from None
        except InvalidInputError as error:
            raise InvalidInputError(f"{name}: {error}") from None
        unused |= record.keys() - _KEYS
    if not samples:
        raise InvalidInputError(f"{path} has no prompts")
    if (options.num_prompts or 0) > len(samples):
        raise InvalidInputError(f"--num-prompts is {options.num_prompts}, but {path} has only {len(samples)}")
    if unused:
        logger.warning("These keys of %s are not used: %s", path, ", ".join(map(repr, sorted(unused))))
    order = np.random.default_rng(options.seed).permutation(len(samples))
    return [samples[index] for index in order[: options.num_prompts]]


def check_fit(samples: list[Sample], limits: Limits, encode: Callable[[str], list[int]] | None = None) -> None:
    """Refuses a request that would fail or be cut short. Without `encode`, a text's length is not known."""
    for sample in samples:
        if not isinstance(sample.prompt, str):
            checks.integer(f"{sample.name}: each token id", max(sample.prompt), 0, limits.vocab_size - 1)
            _check_length(sample.name, len(sample.prompt), sample.output_len, limits)
        elif encode is not None:
            _check_length(sample.name, len(encode(sample.prompt)), sample.output_len, limits)


def _check_length(name: str, prompt_len: int, output_len: int, limits: Limits) -> None:
    if prompt_len + output_len > limits.max_model_len:
        raise InvalidInputError(
            f"{name}: {prompt_len} tokens of prompt and {output_len} of output exceed max_model_len, "
            f"{limits.max_model_len}"
        )


def _lines(path: Path) -> Iterator[str]:
    with files.opened(path, str(path)) as file:
        yield from files.lines(file, str(path))


def _sample(name: str, record: object, output_len: int | None) -> Sample:
    if not isinstance(record, dict):
        checks.refuse("each line", "one JSON object", record)
    given = {key: value for key, value in record.items() if value is not None}  # a table's export fills gaps with null
    if ("prompt" in given) == ("prompt_token_ids" in given):
        checks.refuse("the keys", "either prompt or prompt_token_ids, and optionally output_tokens", list(given))
    prompt: str | list[int]
    if "prompt" in given:
        prompt = checks.text("prompt", given["prompt"], checks.INT32_MAX)
    elif isinstance(ids := given["prompt_token_ids"], list) and ids:
        prompt = [checks.integer("each of prompt_token_ids", token, 0) for token in ids]
    else:
        checks.refuse("prompt_token_ids", "a list of at least one token id", ids)
    own_len = given.get("output_tokens", OUTPUT_LEN)
    if isinstance(own_len, float) and own_len.is_integer():  # pandas writes a column with gaps as floats
        own_len = int(own_len)
    own_len = checks.integer("output_tokens", own_len, 1)
    return Sample(name, prompt, output_len or own_len)
