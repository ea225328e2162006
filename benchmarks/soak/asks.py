"""The soak's requests, in no protocol's terms, and what a right answer to one is."""

import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MODEL = "soaked"
PROTOCOLS = ("grpc", "completions", "chat", "tgi", "triton_http", "triton_grpc")
FLAWS = ("garbage", "long prompt", "temperature", "name")
# "cancel" is the protocol's own way to stop a call, and "drop" breaks the connection.
MANNERS = {"plain": 0.70, "slow": 0.05, "cancel": 0.10, "drop": 0.05, "bad": 0.10}
PATIENT = ("plain", "slow")  # those that a server with room would serve
STOPS = ("7", "e")

_SIGNS = ";!?|~^&*+=<>@#$%"  # the made-up tokenizer merges none of these, so each is a token
_WORDS = [f" {first}{second}" for first in _SIGNS for second in _SIGNS]
_PREFIXES = 8

type Fate = Literal["served", "refused", "cancelled", "bad"]


@dataclass(frozen=True, kw_only=True)
class Ask:
    name: str
    protocol: str
    prompt: str
    max_tokens: int
    manner: str = "plain"
    flaw: str | None = None
    stream: bool = False
    n: int = 1
    stop: tuple[str, ...] = ()
    seed: int | None = None  # with one it samples, and else it is greedy
    logprobs: bool = False
    salt: str | None = None
    wait: float = 0.0  # seconds until it leaves, or between a slow reader's reads

    @property
    def temperature(self) -> float:
        return -1.0 if self.flaw == "temperature" else 0.0 if self.seed is None else 0.9

    @property
    def model(self) -> str:
        """A wrong one is new each time, so a server that remembers them grows."""
        return self.name if self.flaw == "name" else MODEL


class Piece(NamedTuple):
    """What one message says of one choice, or only how many tokens it has of all of them."""

    choice: int | None
    text: str = ""
    tokens: int = 0
    finish: str | None = None


class RefusedError(Exception):
    """The server ended a call with an error, in its protocol's form."""

    def __init__(self, message: str, *, overloaded: bool, invalid: bool) -> None:
        super().__init__(message)
        self.fate: Fate | None = "refused" if overloaded and "queue is full" in message else "bad" if invalid else None


class BreachError(Exception):
    """The server did what it never should."""


@dataclass
class Answer:
    """Holds a reply to the rule that each choice ends once, and has the tokens that its end implies."""

    ask: Ask
    text: str = ""  # of the first choice
    tokens: int = 0
    finishes: dict[int, str] = field(default_factory=dict)

    def add(self, piece: Piece) -> None:
        if piece.choice not in (None, *range(self.ask.n)):
            raise BreachError("a choice that was not asked for")
        if piece.choice in self.finishes:
            raise BreachError("a choice went on after its end")
        self.text += piece.text * (piece.choice == 0)
        self.tokens += piece.tokens
        if piece.finish:
            self.finishes[piece.choice] = piece.finish

    def check_whole(self) -> None:
        ask = self.ask
        if len(self.finishes) < ask.n:
            raise BreachError("the reply stopped before each choice had ended")
        full = Counter(self.finishes.values())["length"]
        if not full * ask.max_tokens + (ask.n - full) <= self.tokens <= ask.n * ask.max_tokens:
            raise BreachError("the reply has too few or too many tokens")


class Workload:
    """Outputs have up to `tokens` tokens. A prompt has up to as many of its own, most often after a shared prefix."""

    def __init__(self, tokens: int) -> None:
        self.tokens, self.max_model_len = tokens, 4 * tokens + 64
        draw = random.Random(0)
        self._prefixes = [_text(draw, 2 * tokens) for _ in range(_PREFIXES)]
        self.fixed_prompts = [prefix + _text(draw, tokens // 2) for prefix in self._prefixes]

    def fixed(self, prompt: str, name: str, **fields: object) -> Ask:
        return Ask(**{"protocol": "grpc"} | fields, name=name, prompt=prompt, max_tokens=self.tokens)

    def draw(self, draw: random.Random, name: str) -> Ask:
        (manner,) = draw.choices(list(MANNERS), list(MANNERS.values()))
        protocol, stream = draw.choice(PROTOCOLS), manner == "slow" or draw.random() < 0.5
        if manner == "plain" and protocol in ("grpc", "completions") and draw.random() < 0.1:
            return self.fixed(draw.choice(self.fixed_prompts), name, protocol=protocol, stream=stream)
        flaw = draw.choice(FLAWS) if manner == "bad" else None
        prefix = draw.choice(self._prefixes) if draw.random() < 0.7 else ""
        length = self.max_model_len if flaw == "long prompt" else draw.randint(1, self.tokens)
        n = draw.choice((2, 3)) if protocol != "tgi" and draw.random() < 0.1 else 1
        return Ask(
            name=name,
            protocol=protocol,
            prompt=prefix + _text(draw, length),
            max_tokens=draw.randint(1, self.tokens),
            manner=manner,
            flaw=flaw,
            stream=stream,
            n=n,
            stop=STOPS if draw.random() < 0.2 else (),
            seed=draw.getrandbits(31) if n > 1 or draw.random() < 0.3 else None,
            logprobs=manner == "slow" or draw.random() < 0.05,
            salt=name if draw.random() < 0.05 else None,
            # From a millisecond to a second, so a caller leaves in every stage of a request's life.
            wait=draw.uniform(0.01, 0.1) if manner == "slow" else 10 ** draw.uniform(-3, 0),
        )


def _text(draw: random.Random, tokens: int) -> str:
    return "".join(draw.choices(_WORDS, k=-(-tokens // 3)))
