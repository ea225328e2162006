"""A generation as TGI tells it: each token's text, the whole text, and why it ended."""

from collections.abc import Collection, Sequence
from typing import Literal

import msgspec

from jaxserve.text.decoder import Decoder
from jaxserve.text.tokenizer import Tokenizer

type FinishReason = Literal["length", "eos_token", "stop_sequence"]


class Token(msgspec.Struct, gc=False):
    id: int
    text: str
    logprob: float
    special: bool


def alternative(tokenizer: Tokenizer, token: int, logprob: float) -> Token:
    """One of the likeliest tokens at a position."""
    return Token(token, tokenizer.token_text(token), logprob, token not in tokenizer.vocabulary.ordinary)


class Output:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        max_new_tokens: int,
        end_ids: Collection[int],
        stops: Sequence[str],
    ) -> None:
        self.generated_tokens = 0
        self.finish_reason: FinishReason | None = None
        self._max_new_tokens, self._end_ids, self._stops = max_new_tokens, end_ids, tuple(stops)
        self._ordinary = tokenizer.vocabulary.ordinary
        self._decoder = Decoder(tokenizer.vocabulary, prompt, skip_special_tokens=False)
        self._pieces: list[str] = []
        self._tail, self._longest_stop = "", max(map(len, stops), default=0)

    def add(self, token: int, logprob: float) -> Token:
        """A stop sequence counts only if it ends where this token does. It may be the text of a special token."""
        text, special = self._decoder.push(token), token not in self._ordinary
        self.generated_tokens += 1
        if not special:
            self._pieces.append(text)
        if self.generated_tokens == self._max_new_tokens:
            self.finish_reason = "length"
        elif token in self._end_ids:
            self.finish_reason = "eos_token"
        elif self._stops:
            self._tail = (self._tail + text)[-self._longest_stop :]
            if self._tail.endswith(self._stops):
                self.finish_reason = "stop_sequence"
        return Token(token, text, logprob, special)

    def text(self) -> str:
        """Once it has ended. A stop sequence stays in, and special tokens are left out."""
        self._pieces.append(self._decoder.flush())
        return "".join(self._pieces)
