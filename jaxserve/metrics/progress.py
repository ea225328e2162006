"""When a request reached each stage, and how much it has made."""

from dataclasses import dataclass

from jaxserve.params import SamplingParams


@dataclass(slots=True)
class Progress:
    """Times are those of `time.monotonic`, and 0 until the stage is reached."""

    params: SamplingParams
    prompt_tokens: int
    arrived: float  # before it was checked and tokenised
    queued: float
    scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    cached_tokens: int = 0
    tokens: int = 0  # of all choices
    longest_output: int = 0  # known at the end
    outcome: str | None = None  # a finish reason
