"""Splits a reply into the model's reasoning, which `<think>` and `</think>` enclose, and the rest."""

from collections.abc import Sequence
from typing import Literal

from jaxserve.text.scanner import Scanner, Step

OPEN, CLOSE = "<think>", "</think>"

# Whether a reply starts with reasoning: "always", with or without the opening tag; "tagged", only with it; or "never".
type Thinking = Literal["always", "tagged", "never"]

REASONING_PARSERS: dict[str, Thinking] = {"deepseek_r1": "always", "qwen3": "tagged"}


def thinking_after(parser: str | None, begun: str) -> Thinking:
    """`begun` is what the prompt already holds of the reply: a template may open the reasoning, or close it."""
    if parser is None or begun.rfind(CLOSE) > begun.rfind(OPEN):
        return "never"
    return "always" if OPEN in begun else REASONING_PARSERS[parser]


class ReasoningParser:
    def __init__(self, thinking: Thinking) -> None:
        self._scanner = Scanner()
        self._reasoning: list[str] = []
        self._rest: list[str] = []
        self._steps = self._parse(thinking)

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the rest that are now certain."""
        self._scanner.feed(text, last=last)
        next(self._steps, None)
        new = "".join(self._reasoning), "".join(self._rest)
        self._reasoning.clear()
        self._rest.clear()
        return new

    def _parse(self, thinking: Thinking) -> Step[None]:
        scanner, held = self._scanner, list[str]()
        if thinking != "never":
            yield from scanner.space(held.append)
            tagged = yield from scanner.take(OPEN, held.append)
            if not tagged:
                (self._reasoning if thinking == "always" else self._rest).extend(held)
            if tagged or thinking == "always":
                yield from scanner.until((CLOSE,), self._reasoning.append)
                yield from scanner.take(CLOSE, held.append)
        yield from scanner.until((), self._rest.append)


class ReasoningCounter:
    """Counts the tokens between the tags, for a tokenizer that has a token for each."""

    def __init__(self, opening: int | None, closing: int) -> None:
        self._opening, self._closing = opening, closing
        self._before_closing, self._closed, self._reasons = 0, False, False

    def feed(self, token_ids: Sequence[int], reasoning: str) -> None:
        """`reasoning` is what the parser made of these tokens: a reply need not have any."""
        self._reasons |= bool(reasoning)
        for token in () if self._closed else token_ids:
            if token == self._closing:
                self._closed = True
                break
            self._before_closing += token != self._opening

    @property
    def count(self) -> int:
        return self._before_closing if self._reasons else 0
