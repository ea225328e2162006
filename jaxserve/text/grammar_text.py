"""Follows an output's text through its grammar, so that a stop string ends it only where it is valid."""

import functools

from llguidance import LLMatcher, LLParserLimits

from jaxserve.errors import InvalidInputError
from jaxserve.text.grammar import CACHED_GRAMMARS
from jaxserve.text.grammar_trial import END, byte_tokenizer


class GuidedText:
    """It reads bytes, since a stop string may start inside a token. The grammar must have passed its trial."""

    def __init__(self, grammar: str) -> None:
        self._matcher = text_matcher(grammar).deep_copy()

    def extend(self, text: str) -> None:
        self._matcher.consume_tokens(list(text.encode()))

    def may_end_after(self, text: str) -> bool:
        tokens = [*text.encode(), END]
        return self._matcher.validate_tokens(tokens) == len(tokens)


@functools.lru_cache(CACHED_GRAMMARS)
def text_matcher(grammar: str) -> LLMatcher:
    matcher = LLMatcher(byte_tokenizer(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if matcher.is_error():
        raise InvalidInputError("stop cannot be used with a grammar that names tokens; use stop_token_ids")
    return matcher
