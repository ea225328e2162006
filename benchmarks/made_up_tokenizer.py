"""A tokenizer as large as a model's vocabulary, so that a benchmark on random weights pays for making text.

python benchmarks/made_up_tokenizer.py FOLDER benchmarks/shapes/8b
"""

import itertools
import json
import random
import string
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def write_tokenizer(folder: str, model: Path) -> None:
    """Byte-level BPE of made-up words, of about the lengths of Llama 3's tokens, with numbers and punctuation."""
    config = json.loads((model / "config.json").read_bytes())
    vocab_size, eos_token_id = config["vocab_size"], config["eos_token_id"]
    draw, vocab = random.Random(0), dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    letters, odds = "etaoinshrdlcumwfgypbvkjxqz", [1 / (rank + 3) for rank in range(26)]
    numbers = map(str, range(10, 1000))
    marks = ("".join(draw.choices('"{}[]:,.-_()ĠĊ', k=draw.randint(2, 4))) for _ in range(vocab_size // 40))
    words, merges = itertools.chain(numbers, marks), []
    while len(vocab) < vocab_size - 1:
        word = next(words, None)
        if word is None:
            stem = draw.choice(merges)[0] if draw.random() < 0.8 else draw.choice("ĠĠĠ" + string.ascii_letters)
            word = (stem if stem.isalpha() else "Ġ") + "".join(draw.choices(letters, odds, k=2))
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab and len(vocab) < vocab_size - 1:
                vocab[word[:end]] = None
                merges.append((word[: end - 1], word[end - 1]))
    tokens = list(vocab)
    tokens.insert(eos_token_id, "<|end|>")
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(f"{folder}/tokenizer.json")


if __name__ == "__main__":
    write_tokenizer(sys.argv[1], Path(sys.argv[2]))
