"""From TGI's way of choosing tokens to `SamplingParams`."""

from typing import Any, NamedTuple

from jaxserve.frontends.tgi.options import TgiOptions
from jaxserve.params import SamplingParams


class Chooser(NamedTuple):
    """TGI's settings once they are validated, as its router hands them to a shard."""

    temperature: float
    top_k: int
    top_p: float
    typical_p: float
    do_sample: bool
    seed: int
    repetition_penalty: float
    frequency_penalty: float
    watermark: bool

    @property
    def is_filtered(self) -> bool:
        return (self.temperature, self.top_k, self.top_p, self.typical_p) != (1, 0, 1, 1)

    @property
    def samples(self) -> bool:
        return self.do_sample or self.is_filtered

    @property
    def reported_seed(self) -> int | None:
        return self.seed if self.samples else None


def sampling_params(
    chooser: Chooser,
    options: TgiOptions,
    guide: dict[str, Any],
    *,
    max_tokens: int,
    logprobs: int | None,
    prefill: bool,
    ignore_eos: bool = False,
) -> SamplingParams:
    """Stop sequences are left to `Output`, since TGI's rule for them is its own."""
    penalised = chooser.repetition_penalty != 1 or chooser.frequency_penalty or chooser.watermark
    # TGI's logprobs are those that the token was drawn from. Where the model's own are the same, they cost less.
    processed = logprobs is not None and (chooser.is_filtered or penalised or guide)
    return SamplingParams(
        max_tokens=max_tokens,
        ignore_eos=ignore_eos,
        temperature=chooser.temperature if chooser.samples else 0,
        top_k=chooser.top_k,
        top_p=chooser.top_p,
        typical_p=chooser.typical_p,
        seed=chooser.seed,
        repetition_penalty=chooser.repetition_penalty,
        frequency_penalty=chooser.frequency_penalty,
        penalty_mode="relative" if chooser.frequency_penalty else "output",
        watermark=chooser.watermark,
        watermark_gamma=options.watermark_gamma,
        watermark_delta=options.watermark_delta,
        logprobs=logprobs,
        logprobs_mode="processed_logprobs" if processed else "raw_logprobs",
        prompt_logprobs=0 if prefill else None,
        **guide,
    )
