"""The loads that a profile is fitted to. Between them they vary each thing that a step's time depends on."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxserve.bench.workload import Limits, Load, Sample, background_samples
from jaxserve.errors import InvalidInputError

_LEAST_TOKENS = 64
_BESIDE = 1  # streams that keep the device a step ahead while one prompt at a time is timed


def probes(limits: Limits, token_buckets: Sequence[int]) -> Iterator[tuple[str, Load]]:
    """Sizes are in steps of the most tokens, so a small engine gets a small load."""
    random, names = np.random.default_rng(0), map("probe {}".format, itertools.count())
    rows, step = limits.max_num_seqs, token_buckets[-1]
    longest = min(limits.max_model_len, limits.kv_cache_tokens // 2)
    if longest < (least := max(_LEAST_TOKENS, 2 * limits.block_size)):
        raise InvalidInputError(f"a fit needs a max_model_len of {least} or more, and a cache of twice that")

    def samples(prompts: Iterable[float], outputs: Iterable[float], shared: int = 0) -> list[Sample]:
        prefix, made = random.integers(limits.vocab_size, size=min(shared, longest // 2)).tolist(), []
        for prompt, output in zip(prompts, outputs, strict=False):
            output = max(min(int(output), longest // 4), 1)
            own = max(min(int(prompt), longest - output - len(prefix)), 1)
            made.append(Sample(next(names), prefix + random.integers(limits.vocab_size, size=own).tolist(), output))
        return made

    def spread(low: float, high: float, count: int) -> np.ndarray:
        return random.permutation(np.geomspace(low, high, count))

    def dwindling(count: int, first: int, halving: int) -> np.ndarray:
        """Outputs with which half of the rows end in each `halving` steps."""
        return first + halving * np.log2(2 * count / np.arange(count, 0, -1))

    def at_once(made: list[Sample]) -> Load:
        return Load(made, arrivals=[0.0] * len(made))

    yield "warming up", at_once(samples([step / 64] * rows, [8] * rows))
    yield "one prompt at a time", Load(samples(spread(4, 2 * step, 24), itertools.repeat(3)), 1)
    ends = [size for pair in itertools.pairwise((0, *token_buckets)) for size in (pair[0] + 1, pair[1] - _BESIDE)]
    beside = background_samples(_BESIDE, 1, longest, 0, limits) if rows > _BESIDE else []
    # Those streams decode a few tokens for each prompt, and can be no longer than a request.
    for sizes in itertools.batched(random.permutation(ends * 3).tolist(), longest // 8):
        yield "each size of step", Load(samples(sizes, itertools.repeat(1)), 1, background=beside)
    yield "many short rows", at_once(samples(spread(4, step / 32 + 4, rows), dwindling(rows, 8, 16)))
    half, few = max(rows // 2, 1), min(rows, 4)
    yield "many long rows", at_once(samples(spread(step / 4, 3 * step / 2, half), dwindling(half, half // 2, 8)))
    yield "a few very long rows", at_once(samples(spread(2 * step, 8 * step, few), dwindling(few, 16, 12)))
    yield "a shared prefix", at_once(samples(spread(4, step / 32 + 4, half), dwindling(half, 8, 6), shared=step))
    yield "rows that come and go", Load(samples(spread(4, step, rows), spread(2, 64, rows)), max(rows // 4, 1))
