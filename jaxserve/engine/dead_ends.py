"""Tells a request that its own rules brought to a halt from one that the model failed."""

from jaxserve.errors import DeadEndError, GenerationError
from jaxserve.params import SamplingParams, guide_field
from jaxserve.scheduler.step import NO_TOKEN

# Under a grammar, stop_token_ids are banned until it may end.
_BANS = ("bad_words_ids", "no_repeat_ngram_size", "min_tokens", "stop_token_ids")


def failure(reason: str | None, params: SamplingParams) -> GenerationError:
    """The error for an event's `reason`.

    The sampler reports NaN and a lack of tokens alike. The request is blamed if one of its rules leaves few tokens and
    another takes some away.
    """
    guide = guide_field(params)
    if guide and reason != NO_TOKEN:
        return DeadEndError(reason)
    narrowing = [name for name in (guide, "allowed_token_ids") if name and getattr(params, name)]
    rules = narrowing + [name for name in _BANS if getattr(params, name)]
    if reason == NO_TOKEN and narrowing and len(rules) > 1:
        names = " and ".join(rules).replace("bad_words_ids", "bad_words")  # by now the words are ids too
        return DeadEndError(f"{names} cannot all be met: every token was ruled out")
    return GenerationError(reason)
