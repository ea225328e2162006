"""A request's output as text, cut at its first stop string."""

from collections.abc import Iterator, Sequence

from jaxserve.text.decoder import Decoder
from jaxserve.text.grammar_text import GuidedText
from jaxserve.text.tokenizer import Tokenizer


class TextStream:
    """Turns output tokens into the text that continues the prompt. What it returns is never taken back.

    The stop string that ends first wins, and the longest of those that end together, so the cut does not depend on how
    the text is split into tokens. Stops are not sought in the prompt. With a `grammar`, one counts only if the text
    that it leaves is valid.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: str | Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
        grammar: str | None = None,
    ) -> None:
        self.stopped_by: str | None = None
        self._decoder = Decoder(tokenizer.vocabulary, prompt_ids, skip_special_tokens=skip_special_tokens)
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        self._initials = {stop[:1] for stop in self._stops}
        self._include_stop = include_stop
        # The longest end of the text that starts a stop string. It is held back, unless stops are included anyway.
        self._tail = ""
        self._guided = GuidedText(grammar) if grammar and self._stops else None  # has read all but that tail

    def push(self, token: int, *, check_stops: bool = True) -> str:
        """The text that is now certain. Without `check_stops`, a stop string that ends in this token is plain text."""
        if self.stopped_by is not None:
            return ""
        piece = self._decoder.push(token)
        if not self._stops:
            return piece
        text, seen = self._tail + piece, len(self._tail)
        if check_stops and (match := self._first_stop(text, seen)):
            end, start = match
            self.stopped_by = text[start:end]
            return text[seen:end] if self._include_stop else text[:start]
        # Each failed try drops a character for good, so the search is linear over the whole output.
        starts = (i for i, char in enumerate(text) if char in self._initials and self._starts_a_stop(text[i:]))
        start = next(starts, len(text))
        self._tail = text[start:]
        if self._guided:
            self._guided.extend(text[:start])
        return piece if self._include_stop else text[:start]

    def flush(self) -> str:
        """Ends the output, and returns what was held back."""
        if self.stopped_by is not None:
            return ""
        held, self._tail = "" if self._include_stop else self._tail, ""
        return held + self._decoder.flush()

    def _first_stop(self, text: str, seen: int) -> tuple[int, int] | None:
        """The end and start of the first stop string that ends after `seen` characters."""
        for end, start in sorted(self._matches(text, seen)):
            if not self._guided or self._guided.may_end_after(text[: end if self._include_stop else start]):
                return end, start
        return None

    def _matches(self, text: str, seen: int) -> Iterator[tuple[int, int]]:
        for stop in self._stops:
            start = max(-1, seen - len(stop))
            while (start := text.find(stop, start + 1)) >= 0:
                yield start + len(stop), start

    def _starts_a_stop(self, text: str) -> bool:
        return any(len(text) < len(stop) and stop.startswith(text) for stop in self._stops)
