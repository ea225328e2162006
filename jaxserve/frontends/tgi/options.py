"""The flags of `jaxserve serve` that concern TGI's protocols alone. The defaults are TGI's."""

from dataclasses import dataclass

from jaxserve import checks
from jaxserve.config import flag, option
from jaxserve.params import DEFAULTS, MAX_LOGPROBS, MAX_STOPS, SamplingParams

_MOST_REQUESTS = 1024  # that one call may open


@dataclass(frozen=True, kw_only=True)
class TgiOptions:
    max_input_tokens: int | None = option(None, "TGI's routes: most tokens of a prompt. Default: all that fit.")
    max_best_of: int = option(2, "TGI's routes: the largest best_of.")
    max_stop_sequences: int = option(4, "TGI's routes: most stop sequences.")
    max_top_n_tokens: int = option(5, "TGI's routes: the largest top_n_tokens.")
    max_client_batch_size: int = option(4, "TGI's routes: most instances in a call of /vertex.")
    disable_grammar_support: bool = option(False, "TGI's routes: refuse grammars.")
    watermark_gamma: float = option(DEFAULTS["watermark_gamma"], "TGI's watermark: the green share of the vocabulary.")
    watermark_delta: float = option(DEFAULTS["watermark_delta"], "TGI's watermark: added to the green logits.")
    shard_uds_path: str | None = option(None, "Be a shard for TGI's router, on the Unix socket PATH-0 and no port.")

    def __post_init__(self) -> None:
        if self.max_input_tokens is not None:
            checks.integer("--max-input-tokens", self.max_input_tokens, 1)
        for name, low, high in (
            ("max_best_of", 1, _MOST_REQUESTS),
            ("max_stop_sequences", 0, MAX_STOPS),
            ("max_top_n_tokens", 0, MAX_LOGPROBS),
            ("max_client_batch_size", 1, _MOST_REQUESTS),
        ):
            checks.integer(flag(name), getattr(self, name), low, high)
        SamplingParams(watermark_gamma=self.watermark_gamma, watermark_delta=self.watermark_delta)  # checks them
        if self.shard_uds_path is not None:
            checks.text("--shard-uds-path", self.shard_uds_path, 4096)
