"""Logprobs in the three shapes that OpenAI's routes have, and where each token lies in a text."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

from jaxserve.request import Logprob
from jaxserve.text.decoder import BROKEN, Decoder
from jaxserve.text.tokenizer import Tokenizer

type Position = Mapping[int, Logprob]

_FLOOR = -9999.0
# In a byte-level vocabulary, printable bytes stand for themselves, and the others for U+0100 and on, in order.
_ALPHABET = set(ByteLevel.alphabet())
_UNPRINTABLE = [byte for byte in range(256) if chr(byte) not in _ALPHABET]
_BYTES = {char: ord(char) if ord(char) < 256 else _UNPRINTABLE[ord(char) - 256] for char in _ALPHABET}


class Offsets:
    """Follows a text token by token. A token that starts inside a character has that character's offset."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], start: int, *, skip_special_tokens: bool) -> None:
        self._tokenizer, self._length = tokenizer, start
        self._decoder = Decoder(tokenizer.vocabulary, prompt, skip_special_tokens=skip_special_tokens)

    def of(self, token: int) -> int:
        start, piece, own = self._length, self._decoder.push(token), self._tokenizer.token_text(token)
        self._length += len(piece)
        if own and not own.startswith(BROKEN):  # what comes out before its own text is a character left unfinished
            return start + len(piece) - len(piece.lstrip(BROKEN))
        return start


class Names:
    """How tokens are written."""

    def __init__(self, tokenizer: Tokenizer | None, *, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids

    def text(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids or self._tokenizer is None else self._tokenizer.token_text(token)

    def bytes(self, token: int) -> list[int] | None:
        """Its own, also where they are only part of a character."""
        if self._tokenizer is None:
            return None
        vocabulary, text = self._tokenizer.vocabulary, self._tokenizer.token_text(token)
        if BROKEN in text and _ALPHABET.issuperset(name := vocabulary.backend.id_to_token(token) or ""):
            return list(vocabulary.bytes.get(token) or map(_BYTES.__getitem__, name))
        return list(text.encode())


def prompt_offsets(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    """In the text as it was given, which decoding need not restore. A token that the tokenizer added has no width."""
    (encoding,) = tokenizer.vocabulary.backend.encode_batch([text], add_special_tokens=add_special_tokens)
    offsets, reached = [], 0
    for start, end in encoding.offsets:
        offsets.append(min(start, reached) if end > start else reached)  # some leave a leading space out of the span
        reached = max(reached, end)
    return offsets


def for_completion(
    token_ids: Sequence[int], positions: Sequence[Position | None], offsets: list[int], names: Names
) -> dict[str, Any]:
    return {
        "text_offset": offsets,
        "tokens": list(map(names.text, token_ids)),
        "token_logprobs": [_floored(at[token]) if at else None for token, at in zip(token_ids, positions, strict=True)],
        "top_logprobs": [_by_text(position, names) if position else None for position in positions],
    }


def for_chat(token_ids: Sequence[int], positions: Sequence[Position], count: int, names: Names) -> dict[str, Any]:
    def entry(token: int, scored: Logprob) -> dict[str, Any]:
        return {"token": names.text(token), "logprob": _floored(scored), "bytes": names.bytes(token)}

    return {
        "content": [
            entry(token, position[token]) | {"top_logprobs": [entry(*pair) for pair in _ranked(position)[:count]]}
            for token, position in zip(token_ids, positions, strict=True)
        ]
    }


def for_prompt(positions: Sequence[Position | None] | None) -> list[dict[str, Any] | None] | None:
    def entry(scored: Logprob) -> dict[str, Any]:
        return {"logprob": _floored(scored), "rank": scored.rank, "decoded_token": scored.decoded_token}

    if positions is None:
        return None
    return [{str(token): entry(scored) for token, scored in at.items()} if at else None for at in positions]


def _by_text(position: Position, names: Names) -> dict[str, float]:
    """Of tokens that read alike, the likeliest stays: clients take the largest value for the greedy token's."""
    found: dict[str, float] = {}
    for token, scored in _ranked(position):
        found.setdefault(names.text(token), _floored(scored))
    return found


def _ranked(position: Position) -> list[tuple[int, Logprob]]:
    return sorted(position.items(), key=lambda pair: pair[1].rank)


def _floored(scored: Logprob) -> float:
    return scored.logprob if scored.logprob > _FLOOR else _FLOOR
