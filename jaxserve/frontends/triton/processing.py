"""The preprocessing and postprocessing models, for clients that call `tensorrt_llm` between the two."""

import itertools

import numpy as np

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.engine import intake
from jaxserve.frontends.limits import MAX_DETOKENIZE_IDS
from jaxserve.frontends.triton import pixels, prompts, tensors, words
from jaxserve.frontends.triton.calls import Call, Outputs, Row
from jaxserve.media.tiles import Tiled
from jaxserve.text.tokenizer import Tokenizer


def preprocess(call: Call, tokenizer: Tokenizer, info: EngineInfo) -> Outputs:
    rows, vocab_size = call.rows, info.vocab_size
    end = -1 if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    texts, tiles = zip(*(_tokens_and_tiles(call, row, tokenizer, info) for row in rows), strict=True)

    def column(name: str, default: int = 0) -> np.ndarray:
        return np.array([[checks.integer(name, row.get(name, default), -1)] for row in rows], np.int32)

    outputs = {
        "input_ids": tensors.stacked("INPUT_ID", texts, end, np.int32),
        "input_lengths": np.array([[len(ids)] for ids in texts], np.int32),
        "end_id": column("end_id", end),
        "pad_id": column("pad_id", end),
        "embedding_bias": np.empty((len(rows), 0), np.float32),
    }
    if decoders := [ids for row in rows if (ids := prompts.decoder_ids(row, info, tokenizer))]:
        outputs["decoder_input_ids"] = tensors.stacked("DECODER_INPUT_ID", decoders, end, np.int32)
        outputs["decoder_input_lengths"] = np.array([[len(ids)] for ids in decoders], np.int32)
    if tiles[0]:
        tensors.check_size("PIXEL_VALUES", (len(rows), max(map(len, tiles)), *tiles[0][0].shape))
        values = [pixels.from_tiles(some, info) for some in tiles]
        outputs["image_input"] = tensors.stacked("PIXEL_VALUES", values, 0, np.float32)
    if "prompt_table_extra_id" in rows[0]:
        extra = [[checks.integer("prompt_table_extra_id", row["prompt_table_extra_id"], 0, 2**64 - 1)] for row in rows]
        outputs["prompt_table_extra_ids"] = np.array(extra, np.uint64) * (outputs["input_ids"] >= vocab_size)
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


def _tokens_and_tiles(
    call: Call, row: Row, tokenizer: Tokenizer, info: EngineInfo
) -> tuple[list[int], list[pixels.Tile]]:
    """An image's tokens select the rows of the table that `multimodal_encoders` makes of the tiles."""
    if found := pixels.read_images(row, info):
        ids = prompts.encode(call.model, row, info, tokenizer, len(found), info.max_model_len)
    else:
        ids = tokenizer.encode(row["text_input"], add_special_tokens=call.model.habits.add_special_tokens)
    if not info.encoder or info.encoder.cross:
        return ids, []
    mark = info.encoder.settings["image_token_id"]
    # LLaVA's callers process their images themselves, and send them to the encoder alone.
    unseen = [Tiled((np.empty(0, np.uint8),))] * ids.count(mark) * (info.encoder.settings["longest_edge"] is None)
    if not (found or mark in ids):
        return ids, []
    whole = intake.expanded(info, tokenizer, {"prompt_token_ids": ids, "multi_modal_data": {"image": found or unseen}})
    rows = itertools.count(info.vocab_size)
    tiles = [tile for image in whole["multi_modal_data"]["image"] for tile in image.tiles] if found else []
    return [next(rows) if token == mark else token for token in whole["prompt_token_ids"]], tiles


def postprocess(call: Call, tokenizer: Tokenizer, info: EngineInfo) -> Outputs:
    """An id that selects a row of a table has no text."""
    vocab_size = info.vocab_size + info.max_prompt_embedding_table_size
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
