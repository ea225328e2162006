"""Stop words, bad words and biases, as text and as the back end's tensors."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.triton.calls import Row
from jaxserve.params import MAX_BAD_WORD_TOKENS, MAX_LOGIT_BIASES, MAX_STOP_LENGTH, MAX_WORDS
from jaxserve.text.tokenizer import Tokenizer

type Words = list[list[int]]

_LARGEST_BIAS = 100  # the engine's, and enough to force or ban a token


def encoded(tokenizer: Tokenizer, row: Row, name: str) -> Words:
    """An empty word has no tokens."""
    return [
        tokenizer.encode(checks.text(f"each of {name}", word, MAX_STOP_LENGTH), add_special_tokens=False)
        if word
        else []
        for word in checks.items(name, row.get(name, ()), MAX_WORDS)
    ]


def read_words(tokenizer: Tokenizer | None, row: Row, name: str, vocab_size: int) -> Words:
    """From the text of `name`, or from the tensor that preprocessing makes of it."""
    if tokenizer is not None and name in row:
        words = list(filter(None, encoded(tokenizer, row, name)))
    elif (name := f"{name}_list") in row:
        words = _unpacked(name, row[name])
    else:
        return []
    if (total := sum(map(len, words))) > MAX_BAD_WORD_TOKENS:
        raise InvalidInputError(f"{name} may have at most {MAX_BAD_WORD_TOKENS} tokens in all, got {total}")
    checks.token_ids(f"each token id of {name}", list(itertools.chain(*words)), vocab_size)
    return words


def _unpacked(name: str, tensor: Int[np.ndarray, "2 length"]) -> Words:
    if len(tensor) != 2:
        checks.refuse(f"the shape of {name}", "[2, length] for each batch row", list(tensor.shape))
    ids, ends = tensor[0], [0, *checks.items(name, tensor[1][tensor[1] >= 0].tolist(), MAX_BAD_WORD_TOKENS)]
    if ends != sorted(ends) or ends[-1] > len(ids):
        checks.refuse(f"the second row of {name}", f"rising offsets of at most {len(ids)}, then -1", ends[1:])
    return [ids[start:end].tolist() for start, end in itertools.pairwise(ends) if end > start]


def packed(lists: Sequence[Words]) -> Int[np.ndarray, "batch 2 length"]:
    """For each batch row, the words' ids end to end, and where each word ends."""
    tensor = np.zeros((len(lists), 2, max(1, *(sum(map(len, words)) for words in lists))), np.int32)
    tensor[:, 1] = -1
    for row, words in zip(tensor, lists, strict=True):
        ids = list(itertools.chain(*words))
        row[0, : len(ids)], row[1, : len(words)] = ids, list(itertools.accumulate(map(len, words)))
    return tensor


def word_biases(tokenizer: Tokenizer, row: Row, vocab_size: int) -> Float[np.ndarray, " vocab"]:
    words, weights = encoded(tokenizer, row, "embedding_bias_words"), row.get("embedding_bias_weights", ())
    if len(words) != len(weights):
        raise InvalidInputError(
            f"embedding_bias_words has {len(words)} entries, but embedding_bias_weights has {len(weights)}"
        )
    sums: defaultdict[int, float] = defaultdict(float)
    for word, weight in zip(words, weights, strict=True):
        for token in word:
            sums[token] += float(weight)
    checks.token_ids("each token id of embedding_bias_words", sums, vocab_size)
    bias = np.zeros(vocab_size)
    bias[list(sums)] = list(sums.values())
    return bias


def has_word_biases(row: Row) -> bool:
    return "embedding_bias_words" in row or "embedding_bias_weights" in row


def bias_settings(tokenizer: Tokenizer | None, row: Row, vocab_size: int) -> dict[str, Any]:
    """The engine's biases are sparse, so one that bans most of the vocabulary becomes a list of what is allowed."""
    if tokenizer is not None and has_word_biases(row):
        bias = word_biases(tokenizer, row, vocab_size)
    elif "embedding_bias" in row:
        bias = row["embedding_bias"]
        # Triton's own preprocessing makes it as long as the tokenizer's vocabulary, which may be the shorter.
        if not min(len(tokenizer.known_ids) if tokenizer else vocab_size, vocab_size) <= len(bias) <= vocab_size:
            checks.refuse("the length of embedding_bias", f"the vocabulary's, {vocab_size}", len(bias))
    else:
        return {}
    if np.isnan(bias).any():
        raise InvalidInputError("an embedding bias may not be NaN")
    bias, settings = np.clip(bias.astype(float), -_LARGEST_BIAS, _LARGEST_BIAS), {}
    if np.count_nonzero(bias) > MAX_LOGIT_BIASES:
        allowed = bias > -_LARGEST_BIAS
        settings["allowed_token_ids"], bias = np.flatnonzero(allowed).tolist(), bias * allowed
    if len(ids := np.flatnonzero(bias)) > MAX_LOGIT_BIASES:
        raise InvalidInputError(
            f"an embedding bias may change at most {MAX_LOGIT_BIASES} tokens, beside those that it bans with "
            f"-{_LARGEST_BIAS} or less, got {len(ids)}"
        )
    return settings | {"logit_bias": dict(zip(ids.tolist(), bias[ids].tolist(), strict=True)) or None}
