"""Reads a text that arrives in pieces, for parsers written as generators.

A step yields when it needs more text, so a parser reads as if it had the whole, and cannot tell where the pieces were
cut. Nothing is read twice but the start of a marker.
"""

import re
from collections.abc import Callable, Generator

type Step[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_IN_BRACKETS = re.compile(r'[^"{}\[\]]*')
_BARE_VALUE = re.compile(r"[\w.+-]*")


class Scanner:
    """Each step gives what it consumes to a sink, as soon as that is certain."""

    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def peek(self) -> Step[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, literal: str, sink: Sink) -> Step[bool]:
        """Consumes `literal` if it comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        self._consume(self._at + len(literal), sink)
        return True

    def run(self, characters: re.Pattern[str], sink: Sink) -> Step[None]:
        """Consumes a run of a class of characters, given as `[...]*`."""
        while True:
            match = characters.match(self._text, self._at)
            assert match is not None
            self._consume(match.end(), sink)
            if self._at < len(self._text) or self._ended:
                return
            yield

    def space(self, sink: Sink) -> Step[None]:
        return self.run(_SPACE, sink)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Step[None]:
        """Consumes all that comes before the first marker, or the end."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        longest = max(map(len, markers), default=0)
        while not (match := pattern.search(self._text, self._at)):
            text = self._text
            if self._ended:
                return self._consume(len(text), sink)
            starts = range(max(self._at, len(text) - longest + 1), len(text))
            open_starts = (start for start in starts for marker in markers if marker.startswith(text[start:]))
            self._consume(next(open_starts, len(text)), sink)
            yield
        return self._consume(match.start(), sink)

    def json_value(self, sink: Sink) -> Step[bool]:
        """Consumes one JSON value, by its quotes and brackets alone. False if the text ends inside it."""
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self.run(_BARE_VALUE, sink)
            return bool((yield from self.peek()))
        depth, quoted = 0, False
        while character := (yield from self.peek()):
            self._consume(self._at + 1, sink)
            if character == '"':
                quoted = not quoted
            elif character == "\\":
                if (yield from self.peek()):
                    self._consume(self._at + 1, sink)
            else:
                depth += 1 if character in "{[" else -1
            if not (depth or quoted):
                return True
            yield from self.run(_IN_STRING if quoted else _IN_BRACKETS, sink)
        return False

    def _consume(self, end: int, sink: Sink) -> None:
        if end > self._at:
            sink(self._text[self._at : end])
            self._at = end
