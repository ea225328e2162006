"""A request's settings. Each is declared once, with its default, its check and its line of help."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from jaxserve import checks, speculation
from jaxserve.errors import InvalidInputError
from jaxserve.text.grammar import checked_choices, checked_file, checked_schema, checked_text
from jaxserve.watermark import GAMMA, KEY

MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_ALLOWED_TOKEN_IDS = 1 << 18
MAX_WORDS = 1024  # bad words, or sequence breakers
MAX_WORD_LENGTH = 128  # characters
MAX_BAD_WORD_TOKENS = 2048  # of all bad words together
MAX_MATCH = 32  # the longest repeat that is looked for, in tokens
MAX_CHOICES = 1024
MAX_BEAMS = 64
MAX_OFFERS = 128  # tokens that a beam offers in a step: enough for every beam, even if each end token is among them
MAX_PROCESSORS = 16

type Check = Callable[[str, Any], Any]


def _setting(default: object, check: Check, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"check": check, "help": description})


def _integer(default: int | None, low: int, high: int, description: str, *, optional: bool = False) -> Any:
    def check(name: str, value: Any) -> int | None:
        return None if optional and value is None else checks.integer(name, value, low, high)

    return _setting(default, check, description)


def _number(default: float, low: float, high: float, description: str, *, above_low: bool = False) -> Any:
    return _setting(default, partial(checks.number, low=low, high=high, above_low=above_low), description)


def _switch(default: bool, description: str) -> Any:
    return _setting(default, checks.boolean, description)


def _choice(choices: tuple[Any, ...], description: str) -> Any:
    return _setting(
        choices[0], lambda name, value: choices[choices.index(checks.one_of(name, value, choices))], description
    )


def _biases(name: str, biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        checks.refuse(name, "a mapping from token id to bias", biases)
    return {
        checks.integer(f"a {name} key", token, 0): checks.number(f"a {name} value", biases[token], -100, 100)
        for token in checks.items(name, biases, MAX_LOGIT_BIASES)
    }


def _stops(name: str, stops: object) -> tuple[str, ...]:
    listed = [stops] if isinstance(stops, str) else checks.items(name, stops, MAX_STOPS)
    return tuple(checks.text("each stop", stop, MAX_STOP_LENGTH) for stop in listed)


def _words(name: str, words: object) -> tuple[str, ...]:
    return tuple(checks.text(f"each of {name}", word, MAX_WORD_LENGTH) for word in checks.items(name, words, MAX_WORDS))


def _ids(name: str, ids: object, most: int, *, empty: bool = True) -> tuple[int, ...]:
    listed = checks.items(name, ids, most)
    if not (listed or empty):
        checks.refuse(name, "a list that is not empty", ids)
    if set(map(type, listed)) == {int}:  # quick, since the step loop checks a long list again as it decodes it
        checks.token_ids(f"each of {name}", listed, checks.INT32_MAX + 1)
        return tuple(listed)
    return tuple(checks.integer(f"each of {name}", token, 0) for token in listed)


def _id_lists(name: str, lists: object) -> tuple[tuple[int, ...], ...]:
    words, room = [], MAX_BAD_WORD_TOKENS
    for word in checks.items(name, lists, MAX_BAD_WORD_TOKENS):
        words.append(_ids(f"a word of {name}", word, MAX_BAD_WORD_TOKENS, empty=False))
        if (room := room - len(words[-1])) < 0:
            raise InvalidInputError(f"bad_words and {name} may have at most {MAX_BAD_WORD_TOKENS} tokens in all")
    return tuple(words)


def _processors(name: str, chosen: Any) -> dict[str, float]:
    return {
        checks.text(f"each name in {name}", key, 256): (
            checks.number(f"each argument in {name}", chosen[key], -1e38) if isinstance(chosen, Mapping) else 1.0
        )
        for key in checks.items(name, chosen, MAX_PROCESSORS)
    }


_MANY, _HUGE = checks.INT32_MAX, 1e6


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How a request's tokens are chosen and when it ends. `docs/sampling.md` describes each field."""

    max_tokens: int | None = _integer(16, 0, _MANY, "Most tokens to generate.", optional=True)
    min_tokens: int = _integer(0, 0, _MANY, "Tokens to generate before any stop counts.")
    temperature: float = _number(1.0, 0, float("inf"), "0 is greedy.")
    top_k: int = _integer(0, -1, _MANY, "Sample among this many of the likeliest tokens; 0 is off.")
    top_p: float = _number(1.0, 0, 1, "Sample among the likeliest tokens that add up to this.", above_low=True)
    min_p: float = _number(0.0, 0, 1, "Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: float = _number(1.0, 1e-6, _HUGE, "Above 1, discourages the prompt's and the output's tokens.")
    frequency_penalty: float = _number(0.0, -2, 2, "Taken from a token's logit for each time it was generated.")
    presence_penalty: float = _number(0.0, -2, 2, "Taken from a token's logit once it was generated.")
    logit_bias: Mapping[int, float] | None = _setting(None, _biases, "TOKEN_ID=BIAS, added to that token's logit.")
    seed: int | None = _integer(None, -(2**63), 2**64 - 1, "Makes sampling repeatable.", optional=True)
    stop: str | Sequence[str] | None = _setting(None, _stops, "Text that ends the output.")
    stop_token_ids: Collection[int] | None = _setting(
        None, partial(_ids, most=MAX_STOP_TOKEN_IDS), "A token that ends the output."
    )
    ignore_eos: bool = _switch(False, "Go on past the model's end tokens.")
    include_stop_str_in_output: bool = _switch(False, "Keep the stop in the text.")
    skip_special_tokens: bool = _switch(True, "Leave special tokens out of the text.")
    truncate_prompt_tokens: int | None = _integer(
        None, -1, _MANY, "Keep this many of the prompt's tokens; -1 keeps what fits.", optional=True
    )
    truncation_side: str = _choice(("left", "right"), "Where the prompt is cut: left or right.")

    logprobs: int | None = _integer(
        None, 0, MAX_LOGPROBS, "Score each token and this many of the likeliest.", optional=True
    )
    prompt_logprobs: int | None = _integer(
        None, 0, MAX_LOGPROBS, "Score each token of the prompt and this many of the likeliest.", optional=True
    )
    logprobs_mode: str = _choice(("raw_logprobs", "processed_logprobs"), "raw_logprobs or processed_logprobs.")
    prompt_logits: bool = _switch(False, "Return the logits at each position of the prompt.")
    output_logits: bool = _switch(False, "Return the logits that each token was chosen from.")

    n: int = _integer(1, 1, MAX_CHOICES, "Outputs to return.")
    best_of: int | None = _integer(None, 1, MAX_CHOICES, "Outputs or beams to run. Default: n.", optional=True)
    use_beam_search: bool = _switch(False, "Search with best_of beams, in place of sampling.")
    length_penalty: float = _number(1.0, -10, 10, "Outputs rank by logprob / length ** this.")
    early_stopping: bool | Literal["never"] = _choice((False, True, "never"), "true, false or never.")
    beam_search_diversity_rate: float = _number(0.0, 0, _HUGE, "A beam's handicap for each likelier sibling.")

    allowed_token_ids: Collection[int] | None = _setting(
        None, partial(_ids, most=MAX_ALLOWED_TOKEN_IDS, empty=False), "A token that may be chosen; no other is."
    )
    bad_words: Sequence[str] | None = _setting(None, _words, "A word that is never completed.")
    bad_words_ids: Sequence[Sequence[int]] | None = _setting(None, _id_lists, "ID,ID,...: tokens never completed.")
    no_repeat_ngram_size: int = _integer(0, 0, MAX_MATCH, "No run of this many tokens comes twice; 0 is off.")
    penalty_mode: str = _choice(
        ("output", "all", "relative"), "What the frequency and presence penalties count: output, all or relative."
    )
    watermark: bool = _switch(False, "Favour a green list of tokens, which the token before decides.")
    watermark_gamma: float = _number(GAMMA, 0.01, 0.99, "The green share of the vocabulary.")
    watermark_delta: float = _number(2.0, 0, 100, "Added to the green tokens' logits.")
    watermark_key: int = _integer(KEY, 0, 2**32 - 1, "Decides the green lists.")
    dry_multiplier: float = _number(0.0, 0, _HUGE, "The penalty for extending a repeat; 0 is off.")
    dry_base: float = _number(1.75, 1, _HUGE, "How the penalty grows with each further token of the repeat.")
    dry_allowed_length: int = _integer(2, 0, _MANY, "The shortest repeat that is penalised.")
    dry_sequence_breakers: Sequence[str] | None = _setting(None, _words, "Text that no repeat runs through.")
    dry_sequence_breaker_ids: Collection[int] | None = _setting(
        None, partial(_ids, most=2 * MAX_WORDS), "A token that no repeat runs through."
    )
    dry_range: int = _integer(0, 0, _MANY, "How many of the last tokens are searched; 0 is all.")
    dry_max_ngram: int = _integer(12, 1, MAX_MATCH - 1, "How many tokens before the last are compared.")
    dry_max_occurrences: int = _integer(8, 1, _MANY, "How many earlier places of the last token are tried.")
    dry_early_exit_match_len: int = _integer(8, 1, _MANY, "A repeat this long ends the search.")
    logits_processors: Mapping[str, float] | Sequence[str] | None = _setting(
        None, _processors, "The names of the engine's logits processors to apply, or a mapping to their arguments."
    )

    dynatemp_min: float = _number(0.0, 0, _HUGE, "The temperature when one token is certain.")
    dynatemp_max: float = _number(0.0, 0, _HUGE, "The temperature when all are equally likely; 0 is off.")
    dynatemp_exponent: float = _number(1.0, 0, _HUGE, "The curve between those two.")
    temperature_last: bool = _switch(False, "Apply the temperature after the filters.")
    nsigma: float = _number(0.0, 0, _HUGE, "Drop logits this many standard deviations below the best; 0 is off.")
    top_p_decay: float = _number(1.0, 0, 1, "Multiplies top_p after each token.", above_low=True)
    top_p_min: float = _number(1e-6, 0, 1, "Where that decay stops.", above_low=True)
    top_p_reset_id: int | None = _integer(None, 0, _MANY, "A token after which top_p starts over.", optional=True)
    top_a: float = _number(0.0, 0, _HUGE, "Drop tokens less likely than this times the likeliest's share squared.")
    min_p_last: bool = _switch(False, "Apply min_p after top_k, top_p and top_a.")
    tfs: float = _number(1.0, 0, 1, "Tail-free sampling; 1 is off.", above_low=True)
    eta_cutoff: float = _number(0.0, 0, 1, "Drop tokens less likely than this, or less if the entropy is high.")
    epsilon_cutoff: float = _number(0.0, 0, 1, "Drop tokens less likely than this.")
    typical_p: float = _number(1.0, 0, 1, "Keep the most typical tokens that add up to this.", above_low=True)
    smoothing_factor: float = _number(0.0, 0, 100, "Quadratic smoothing of the logits; 0 is off.")
    smoothing_curve: float = _number(1.0, 1, 10, "Above 1, makes that smoothing cubic.")
    xtc_threshold: float = _number(0.1, 0, 1, "How likely a token must be for XTC to drop it.")
    xtc_probability: float = _number(0.0, 0, 1, "How often XTC drops all such tokens but the least likely.")
    skew: float = _number(0.0, -10, 10, "Raises the cumulative distribution to the power exp(skew).")
    mirostat_mode: int = _choice((0, 2), "2 steers the output's surprise towards mirostat_tau.")
    mirostat_tau: float = _number(0.0, 0, 100, "The surprise to aim for, in bits.")
    mirostat_eta: float = _number(0.0, 0, 100, "How quickly mirostat corrects.")

    json_schema: str | Mapping[str, Any] | None = _setting(
        None, checked_schema, "A JSON schema that the output follows."
    )
    json_object: bool = _switch(False, "The output is a JSON object.")
    regex: str | None = _setting(None, checked_text, "A regular expression that the whole output matches.")
    choice: Sequence[str] | None = _setting(None, checked_choices, "A text that the output may be; no other is.")
    grammar: str | None = _setting(None, checked_file, "A grammar in GBNF or Lark that the output follows.")

    draft_token_ids: Sequence[int] | None = _setting(
        None, speculation.checked_draft_ids, "A guess at the output's next token, to verify with the prompt."
    )
    draft_logits: Any = _setting(None, speculation.checked_draft_logits, "The logits that each draft was drawn from.")

    def __post_init__(self) -> None:
        changed = set()
        for (name, default, check), value in zip(_CHECKS, _values(self), strict=True):
            # Most fields keep their default, and the step loop comes here for each request that it decodes.
            if value is not default and (type(value) is not type(default) or value != default):
                object.__setattr__(self, name, check(name, value))
                changed.add(name)
        for name in ("stop", "stop_token_ids"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, ())
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidInputError(f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})")
        if not changed <= _COMMON:
            _check_together(self)


_CHECKS = tuple((field.name, field.default, field.metadata["check"]) for field in dataclasses.fields(SamplingParams))
DEFAULTS = {name: default for name, default, _ in _CHECKS}
_values = operator.attrgetter(*DEFAULTS)
_COMMON = {*list(DEFAULTS)[: list(DEFAULTS).index("truncate_prompt_tokens")], "logprobs"}

# What reshapes the distribution of a draw, and is off at its default. A greedy choice comes before them all.
FILTERS = (
    *("top_k", "top_p", "min_p", "nsigma", "top_p_decay", "top_a", "tfs", "eta_cutoff", "epsilon_cutoff", "typical_p"),
    *("smoothing_factor", "xtc_probability", "skew"),
)


GUIDES = ("json_schema", "json_object", "regex", "choice", "grammar")


def guide_field(params: SamplingParams) -> str | None:
    """The name of the field that guides a request, if any does."""
    return next((name for name in GUIDES if getattr(params, name)), None)


def group_size(params: SamplingParams) -> int:
    """How many rows a request takes."""
    return params.best_of or params.n


def is_ranked(params: SamplingParams) -> bool:
    """Whether the outputs are the best of a group, and so unknown until it ends."""
    return params.use_beam_search or group_size(params) > params.n


def scores_prompt(params: SamplingParams) -> bool:
    return params.prompt_logprobs is not None or params.prompt_logits


def _check_together(params: SamplingParams) -> None:
    def refuse_any(names: Sequence[str], reason: str) -> None:
        for name in names:
            if getattr(params, name) not in (DEFAULTS[name], (), -1 if name == "top_k" else None):
                raise InvalidInputError(f"{name} {reason}")

    if params.truncate_prompt_tokens == 0:
        checks.refuse("truncate_prompt_tokens", "at least 1, or -1", 0)
    if group_size(params) < params.n:
        raise InvalidInputError(f"best_of ({params.best_of}) must be at least n ({params.n})")
    if params.dynatemp_min > params.dynatemp_max:
        raise InvalidInputError(f"dynatemp_min must not exceed dynatemp_max ({params.dynatemp_max})")
    if guide := guide_field(params):
        refuse_any(
            [name for name in GUIDES if name != guide], f"cannot be given with {guide}: a request has one grammar"
        )
        refuse_any(["ignore_eos"], f"cannot be used with {guide}, whose output must end")
    if params.draft_logits is not None:
        speculation.check_draft_rows(params.draft_token_ids or (), params.draft_logits)
        if group_size(params) > 1:
            raise InvalidInputError("draft_logits cannot be used with n or best_of above 1, whose draws must differ")
    if params.mirostat_mode:
        refuse_any(
            (*FILTERS, "temperature_last"), "cannot be used with mirostat_mode 2, which takes the filters' place"
        )
    if params.use_beam_search:
        refuse_any(
            (*FILTERS, "dynatemp_max", "mirostat_mode"), "cannot be used with use_beam_search, which draws nothing"
        )
        refuse_any(["draft_token_ids"], "cannot be used with use_beam_search, which keeps several tokens at each step")
        refuse_any(["stop"], "cannot be used with use_beam_search, which sees no text; use stop_token_ids")
        checks.integer("with use_beam_search, best_of (or n)", group_size(params), 1, MAX_BEAMS)
        if params.max_tokens == 0:
            raise InvalidInputError("max_tokens of 0 cannot be used with use_beam_search")
    else:
        refuse_any(("early_stopping", "beam_search_diversity_rate"), "needs use_beam_search")
    if not is_ranked(params):
        refuse_any(["length_penalty"], "needs use_beam_search, or a best_of above n")
