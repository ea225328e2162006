"""The flags of `jaxserve serve` that come from TGI's launcher and have no other name here. The defaults are TGI's."""

from dataclasses import dataclass

from jaxserve import checks
from jaxserve.config import flag, option
from jaxserve.errors import InvalidInputError
from jaxserve.params import DEFAULTS, MAX_LOGPROBS, MAX_STOPS, SamplingParams, guide_field
from jaxserve.request import Request

MOST_REQUESTS = 1024  # that one call may open


@dataclass(frozen=True, kw_only=True)
class TgiOptions:
    max_input_tokens: int | None = option(None, "Most tokens of a prompt. Default: all that fit.")
    max_best_of: int = option(2, "TGI's routes: the largest best_of.")
    max_stop_sequences: int = option(4, "TGI's routes: most stop sequences.")
    max_top_n_tokens: int = option(5, "TGI's routes: the largest top_n_tokens.")
    max_client_batch_size: int | None = option(None, "Most prompts in a call of /v1/completions or /vertex.")
    disable_grammar_support: bool = option(False, "Refuse every request that has a grammar.")
    watermark_gamma: float = option(DEFAULTS["watermark_gamma"], "TGI's watermark: the green share of the vocabulary.")
    watermark_delta: float = option(DEFAULTS["watermark_delta"], "TGI's watermark: added to the green logits.")
    shard_uds_path: str | None = option(None, "Be a shard for TGI's router, on the Unix socket PATH-0 and no port.")

    def __post_init__(self) -> None:
        for name, low, high in (
            ("max_input_tokens", 1, checks.INT32_MAX),
            ("max_best_of", 1, MOST_REQUESTS),
            ("max_stop_sequences", 0, MAX_STOPS),
            ("max_top_n_tokens", 0, MAX_LOGPROBS),
            ("max_client_batch_size", 1, MOST_REQUESTS),
        ):
            if (value := getattr(self, name)) is not None:
                checks.integer(flag(name), value, low, high)
        SamplingParams(watermark_gamma=self.watermark_gamma, watermark_delta=self.watermark_delta)  # checks them
        if self.shard_uds_path is not None:
            checks.text("--shard-uds-path", self.shard_uds_path, 4096)

    def check_request(self, request: Request) -> None:
        """The limits that hold whatever the protocol: in TGI they hold on the `/v1` routes too."""
        encoded = [one.length for one in request.media if len(one.shape) == 1]  # an encoder's prompt
        if (most := self.max_input_tokens) and (length := max([len(request.prompt_token_ids), *encoded])) > most:
            raise InvalidInputError(f"prompt has {length} tokens, but the server's --max-input-tokens is {most}")
        if self.disable_grammar_support and (field := guide_field(request.params)):
            raise InvalidInputError(f"{field} is refused: the server has --disable-grammar-support")
