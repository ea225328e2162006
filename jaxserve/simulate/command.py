"""`jaxserve simulate`: from options to a report."""

import logging

import msgspec
import numpy as np

from jaxserve import checks
from jaxserve.bench import workload
from jaxserve.bench.report import Sizing, load_label, new_report, publish, raise_for_failures
from jaxserve.bench.stats import Run
from jaxserve.bench.workload import Load, Sample
from jaxserve.config import flag
from jaxserve.errors import InvalidInputError
from jaxserve.scheduler.state import window_pages
from jaxserve.simulate import profile as profiles
from jaxserve.simulate import replica, sizing
from jaxserve.simulate.options import ATTAINMENT, ENGINE_FLAGS, SimulateOptions
from jaxserve.simulate.profile import Profile, Steps
from jaxserve.text.tokenizer import load_tokenizer

logger = logging.getLogger("jaxserve")


def simulate(name: str, options: SimulateOptions) -> None:
    profile = adjusted(profiles.read(name), options)
    for output in ("output_json", "plot"):
        if (path := getattr(options, output)) and path.exists() and path.samefile(profiles.locate(name)):
            raise InvalidInputError(f"{flag(output)} would overwrite the profile")
    limits = profile.engine.limits
    samples = _encoded(workload.file_samples(options) or workload.random_samples(options, limits), options.tokenizer)
    workload.check_fit(samples, limits)
    loads, report = workload.loads(options, samples, limits), new_report("simulate", {}, options)
    report.engine = msgspec.structs.asdict(profile.engine)

    def run(load: Load) -> Run:
        report.runs.append(result := replica.run(profile, load, options.targets()))
        logger.info("Simulated %.1f s of %s", result.duration_s, load_label(result))
        return result

    if options.total_rate is None:
        for load in loads:
            run(load)
    else:
        count = sizing.size(options, profile.engine, loads[0], run)
        _, full, *tried = report.runs
        report.runs = [full, *sorted(tried, key=lambda run: run.replicas or 0)]
        if (least := sizing.prompts_to_settle(next(run for run in tried if run.replicas == count))) > len(samples):
            logger.warning(
                "%d prompts end before a replica's load has settled, so it may need many more replicas than this says. "
                "Give at least %d, as with --num-prompts",
                *(len(samples), least),
            )
        cards, share = count * profile.engine.tensor_parallel_size, options.attainment or ATTAINMENT
        report.sizing = Sizing(total_rate=options.total_rate, attainment=share, replicas=count, cards=cards)
    publish(report, options.output_json, options.plot)
    if options.total_rate is None:  # a search may well overload a replica
        raise_for_failures(report)


def adjusted(profile: Profile, options: SimulateOptions) -> Profile:
    """With the engine's flags. Steps larger than those that were timed cannot be priced."""
    engine = profile.engine
    given = {name: value for name in ENGINE_FLAGS if (value := getattr(options, name)) is not None}
    for name in given.keys() & {"max_num_seqs", "max_num_batched_tokens"}:
        if given[name] > (most := getattr(engine, name)):
            checks.refuse(flag(name), f"at most {most}, with which the profile was fitted", given[name])
    pages = -(-given.get("kv_cache_tokens", engine.kv_cache_tokens) // engine.block_size)
    given["kv_cache_tokens"] = pages * engine.block_size
    if engine.window is None or pages < window_pages(engine.window, engine.sink_token_length, engine.block_size):
        given["max_model_len"] = min(engine.max_model_len, pages * engine.block_size)
    engine = type(engine)(**msgspec.structs.asdict(engine) | given)
    tokens = engine.max_num_batched_tokens
    layers, head = _up_to(profile.layers_ms, tokens), _up_to(profile.head_ms, min(tokens, engine.max_num_seqs))
    return msgspec.structs.replace(profile, engine=engine, layers_ms=layers, head_ms=head)


def _up_to(steps: Steps, most: int) -> Steps:
    """An engine has a program of exactly its largest size."""
    last = float(np.interp(most, list(steps), list(steps.values())))
    return {size: ms for size, ms in steps.items() if size < most} | {most: last}


def _encoded(samples: list[Sample], tokenizer: str | None) -> list[Sample]:
    text = next((sample for sample in samples if isinstance(sample.prompt, str)), None)
    if text is None:
        if tokenizer is not None:
            raise InvalidInputError("--tokenizer is for texts, and the prompts are all token ids")
        return samples
    if tokenizer is None:
        raise InvalidInputError(f"{text.name}: a text needs --tokenizer; or give prompt_token_ids")
    encode = load_tokenizer(tokenizer).encode
    encoded = [
        msgspec.structs.replace(one, prompt=encode(one.prompt)) if isinstance(one.prompt, str) else one
        for one in samples
    ]
    if empty := next((sample for sample in encoded if not sample.prompt), None):
        raise InvalidInputError(f"{empty.name}: the text has no tokens")
    return encoded
