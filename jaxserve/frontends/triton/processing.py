"""The preprocessing and postprocessing models, for clients that call `tensorrt_llm` between the two."""

import numpy as np

from jaxserve import checks
from jaxserve.frontends.limits import MAX_DETOKENIZE_IDS
from jaxserve.frontends.triton import tensors, words
from jaxserve.frontends.triton.calls import Call, Outputs
from jaxserve.text.tokenizer import Tokenizer


def preprocess(call: Call, tokenizer: Tokenizer, vocab_size: int) -> Outputs:
    rows, special = call.rows, call.model.habits.add_special_tokens
    end = -1 if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    prompts = [tokenizer.encode(row["text_input"], add_special_tokens=special) for row in rows]

    def column(name: str, default: int = 0) -> np.ndarray:
        return np.array([[checks.integer(name, row.get(name, default), -1)] for row in rows], np.int32)

    outputs = {
        "input_ids": tensors.stacked("INPUT_ID", prompts, end, np.int32),
        "input_lengths": np.array([[len(prompt)] for prompt in prompts], np.int32),
        "end_id": column("end_id", end),
        "pad_id": column("pad_id", end),
        "embedding_bias": np.empty((len(rows), 0), np.float32),
    }
    if "max_tokens" in rows[0]:
        outputs["max_tokens"] = column("max_tokens")
    for name in ("stop_words", "bad_words"):
        outputs[f"{name}_list"] = words.packed([words.read_words(tokenizer, row, name, vocab_size) for row in rows])
    if words.has_word_biases(rows[0]):
        tensors.check_size("EMBEDDING_BIAS", (len(rows), vocab_size))
        with np.errstate(over="ignore"):
            biases = [words.word_biases(tokenizer, row, vocab_size).astype(np.float32) for row in rows]
        outputs["embedding_bias"] = np.stack(biases)
    return call.select(outputs if call.model.max_batch_size else {name: one[0] for name, one in outputs.items()})


def postprocess(call: Call, tokenizer: Tokenizer, vocab_size: int) -> Outputs:
    sequences: list[np.ndarray] = []
    for row in call.rows:
        lengths = row.get("sequence_length", ())
        beams = row.get("output_ids", np.empty((len(lengths), 0), np.int32))  # a stream may end with no token
        checks.one_of("the number of beams in SEQUENCE_LENGTH", len(lengths), [len(beams)])
        checks.integer("the number of beams in the batch", len(sequences) + len(beams), 0, tensors.MAX_STRINGS)
        for ids, length in zip(beams, lengths, strict=True):
            sequences.append(ids[: checks.integer("each of SEQUENCE_LENGTH", int(length), 0, len(ids))])
    checks.integer("the number of tokens in the batch", sum(map(len, sequences)), 0, MAX_DETOKENIZE_IDS)
    texts = []
    for sequence in sequences:
        checks.token_ids("each of TOKENS_BATCH", ids := sequence.tolist(), vocab_size)
        texts.append(tokenizer.decode(ids, skip_special_tokens=call.model.habits.skip_special_tokens))
    # Older configurations pass the other outputs of `tensorrt_llm` through this model.
    passed = {
        name: np.array([row[name] for row in call.rows]).reshape(len(call.rows), *(np.shape(value) or (1,)))
        for name, value in call.rows[0].items()
        if not isinstance(value, str | list)
    }
    return call.select(passed | {"text_output": tensors.strings(texts)})
