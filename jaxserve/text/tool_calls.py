"""Finds the tool calls in a reply as it is written.

Text that may start a call is held until the call's name and the start of its arguments are known. From then on it is a
call, and its arguments pass through as the model writes them. Held text that proves to be no call is content.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec

from jaxserve.text.scanner import Scanner, Step

# What starts a call, by parser.
MARKERS = {"hermes": "<tool_call>", "mistral": "[TOOL_CALLS]", "llama3_json": "<|python_tag|>"}

_NAME = re.compile(r"[\w.-]*")
_ARGUMENTS = ("arguments", "parameters")


@dataclass(slots=True)
class CallPiece:
    index: int
    name: str | None  # in a call's first piece
    arguments: list[str] = field(default_factory=list)


def parser_for(template: str) -> str | None:
    """The parser of the calls that a chat template writes, if it is one of ours."""
    return next((parser for parser, marker in MARKERS.items() if marker in template), None) or (
        "llama3_json" if "ipython" in template and '"parameters"' in template else None
    )


class ToolCallParser:
    """`form` is a key of `MARKERS`, or what a grammar forces: "list" of calls, or "arguments" of the one tool."""

    def __init__(self, form: str, names: Collection[str]) -> None:
        self.count = 0  # of the calls so far
        self._form, self._names, self._scanner = form, names, Scanner()
        self._content: list[str] = []
        self._held: list[str] = []
        self._hold = self._held.append
        self._pieces: list[CallPiece] = []
        self._steps = self._arguments_alone() if form == "arguments" else self._reply()

    def feed(self, text: str, *, last: bool) -> tuple[str, list[CallPiece]]:
        """The content that is now certain, and a piece for each call that has news."""
        self._scanner.feed(text, last=last)
        next(self._steps, None)
        new = "".join(self._content), self._pieces
        self._content.clear()
        self._pieces = []
        return new

    def _arguments_alone(self) -> Step[None]:
        yield from self._scanner.space(self._hold)
        if (yield from self._scanner.peek()):  # a reply may end while it still reasons
            self._begin(*self._names)
            yield from self._scanner.until((), self._add_arguments)

    def _reply(self) -> Step[None]:
        scanner = self._scanner
        read, markers = {
            "hermes": (self._hermes, (MARKERS["hermes"],)),
            "mistral": (self._mistral, (MARKERS["mistral"],)),
            "llama3_json": (self._llama, (MARKERS["llama3_json"], "{")),
            "list": (self._list, ("[",)),
        }[self._form]
        while True:
            yield from scanner.space(self._hold)  # white space around calls is not content
            if not (yield from scanner.peek()):
                return self._release() if not self.count else None
            if not (yield from read()):
                self._release()
                yield from scanner.until(markers, self._content.append)

    # Each of these is true if it has read one or more calls to their end.

    def _hermes(self) -> Step[bool]:
        """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`"""
        if not ((yield from self._take(MARKERS["hermes"])) and (yield from self._call())):
            return False
        yield from self._take("</tool_call>")
        self._held.clear()
        return True

    def _llama(self) -> Step[bool]:
        """`{"name": ..., "parameters": {...}}`, after `<|python_tag|>` or not, with `;` or `,` between several."""
        tagged = yield from self._take(MARKERS["llama3_json"])
        if not (yield from self._call(only_known=not tagged)):
            return False
        if not (yield from self._take(";")):
            yield from self._take(",")
        self._held.clear()
        return True

    def _mistral(self) -> Step[bool]:
        """`[TOOL_CALLS]`, then a list of calls or, in later models, `name[ARGS]{...}`."""
        if not (yield from self._take(MARKERS["mistral"])):
            return False
        yield from self._scanner.space(self._hold)
        start = len(self._held)
        yield from self._scanner.run(_NAME, self._hold)
        if not (name := "".join(self._held[start:])):
            return (yield from self._list())
        if (yield from self._take("[CALL_ID]")):
            yield from self._scanner.run(_NAME, self._hold)
        yield from self._take("[ARGS]")
        yield from self._scanner.space(self._hold)
        if (yield from self._scanner.peek()) != "{":
            return False
        self._begin(name)
        return (yield from self._scanner.json_value(self._add_arguments))

    def _list(self) -> Step[bool]:
        if not ((yield from self._take("[")) and (yield from self._call())):
            return False
        while (yield from self._take(",")):
            if not (yield from self._call()):
                return False
        yield from self._take("]")
        self._held.clear()
        return True

    def _call(self, *, only_known: bool = False) -> Step[bool]:
        """An object with a name and arguments, in either order. With `only_known`, the name must be a tool's."""
        if not (yield from self._take("{")):
            return False
        name, arguments, begun = None, None, False
        while True:
            key = yield from self._string()
            expected = begun or key in ("name", "type", "id", *_ARGUMENTS)
            if key is None or not (expected and (yield from self._take(":"))):
                break
            yield from self._scanner.space(self._hold)
            if key == "name" and not begun:
                name = yield from self._string()
                if not name or (only_known and name not in self._names):
                    return False
            elif key in _ARGUMENTS and name and not begun and (yield from self._scanner.peek()) == "{":
                begun = self._begin(name)
                yield from self._scanner.json_value(self._add_arguments)
            elif (value := (yield from self._value())) and key in _ARGUMENTS:
                arguments = _unquoted(value) or value  # some models write them as a string
            if not (yield from self._take(",")):
                break
        closed = yield from self._take("}")
        if closed and name and not begun:
            begun = self._begin(name)
            self._add_arguments("{}" if arguments in (None, "null", '""') else arguments or "")
        if begun:
            self._held.clear()
        return begun

    def _take(self, literal: str) -> Step[bool]:
        yield from self._scanner.space(self._hold)
        return (yield from self._scanner.take(literal, self._hold))

    def _value(self) -> Step[str]:
        start = len(self._held)
        yield from self._scanner.json_value(self._hold)
        return "".join(self._held[start:])

    def _string(self) -> Step[str | None]:
        yield from self._scanner.space(self._hold)
        return _unquoted((yield from self._value())) if (yield from self._scanner.peek()) == '"' else None

    def _begin(self, name: str) -> bool:
        self._pieces.append(CallPiece(self.count, name))
        self.count += 1
        self._held.clear()
        return True

    def _add_arguments(self, text: str) -> None:
        if not self._pieces:
            self._pieces.append(CallPiece(self.count - 1, None))
        self._pieces[-1].arguments.append(text)

    def _release(self) -> None:
        self._content += self._held
        self._held.clear()


def _unquoted(value: str) -> str | None:
    try:
        return msgspec.json.decode(value, type=str)
    except msgspec.DecodeError:
        return None
