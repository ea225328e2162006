"""Adapters, tables, images and decoder prompts in Triton's protocol, up to the engine's door."""

import json
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from jaxserve.config import EncoderInfo
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.triton.pixels import check_batch
from jaxserve.request import Media
from tests.frontends.features.conftest import TOWER
from tests.frontends.features.files import data_url
from tests.frontends.features.test_tgi import LETTER_A, their_digest
from tests.frontends.triton.client import grpc_client, http_client, infer, read, streamed, tensors, texts
from tests.references.vision import their_image_processor
from tests.server.fake_engine import adapter_tensors, requests
from tests.vision_checkpoints import picture

IDS = {"input_ids": [5, 6, 7], "request_output_len": 3, "exclude_input_in_output": True}
TEXT = {"text_input": "<image>a", "max_tokens": 2}
TABLE = np.arange(32, dtype=np.float16).reshape(1, 4, 8)
PIXELS = np.zeros((1, 1, 9, 9, 3), np.uint8)


def task(number, shift=None):
    values = {"lora_task_id": np.uint64([[number]])}
    if shift is not None:
        weights, config = adapter_tensors(shift)
        values |= {"lora_weights": weights[None], "lora_config": config[None]}
    return values


def made(server, **values):
    return infer(server, "tensorrt_llm", **IDS | values)["output_ids"].ravel().tolist()


def processed(folder, *images):
    return np.array([their_image_processor(folder)(list(images))["pixel_values"]], np.float16)


def last_media(server):
    return [(one["start"], one["digest"]) for one in requests(server.folder)[-1]["media"]]


def test_a_task_id_alone_works_through_any_front_end_until_it_is_evicted(llava):
    assert made(llava, **task(2**64 - 1, 10)) == [15, 16, 17]
    for _ in range(8):  # each on a new connection
        assert made(llava, **task(2**64 - 1)) == [15, 16, 17]
    body = {"text_input": "a", "max_tokens": 2, "lora_task_id": 2**64 - 1, "exclude_input_in_output": True}
    assert json.load(llava.http("/v2/models/ensemble/generate", body))["text_output"] == "\ak"
    assert made(llava) == [5, 6, 7]
    for number in (1, 2):
        assert made(llava, **task(number, 20 * number)) == [5 + 20 * number, 6 + 20 * number, 7 + 20 * number]
    with pytest.raises(InferenceServerException, match=rf"NOT_FOUND.*lora_task_id {2**64 - 1}"):
        made(llava, **task(2**64 - 1))
    assert llava.http("/v2/models/ensemble/generate", body).status == 404


def test_batch_rows_have_adapters_of_their_own(llava):
    rows = [task(number, number) for number in (3, 4)]
    values = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    values["lora_config"] = np.pad(values["lora_config"], ((0, 0), (0, 0), (0, 1)))  # as the converter writes it
    values |= {"input_ids": np.int32([[5], [5]]), "request_output_len": np.int32([[1], [1]])}
    assert infer(llava, "tensorrt_llm", **values)["output_ids"].tolist() == [[[5, 8]], [[5, 9]]]


def test_generate_keeps_the_shape_of_nested_lists(llava):
    weights = [[40] * 8 + [1] * 8, [1] * 16]
    body = IDS | {"lora_task_id": 6, "lora_weights": weights, "lora_config": [[1, 0, 1], [3, 1, 1]]}
    assert json.load(llava.http("/v2/models/tensorrt_llm/generate", body))["output_ids"] == [45, 46, 47]


def test_a_batch_may_not_grow_into_more_tiles_than_a_limit():
    tower = EncoderInfo(**TOWER | {"shape": (512, 512, 3), "settings": {"max_items_per_image": 17}})
    info, row = SimpleNamespace(encoder=tower, max_num_images=8), {"image_bytes_input": PIXELS[0]}
    check_batch(SimpleNamespace(rows=[row] * 20), info)
    with pytest.raises(InvalidInputError, match="a batch may have 20 images, got 21"):
        check_batch(SimpleNamespace(rows=[row] * 21), info)


def test_weights_in_bfloat16(llava):
    values = task(5, 30)
    weights = values.pop("lora_weights").astype(ml_dtypes.bfloat16)
    given = tritonclient.grpc.InferInput("lora_weights", weights.shape, "BF16")
    given._raw_content = weights.tobytes()  # releases of the client differ in the array that they take for it
    with grpc_client(llava) as client:
        assert client.infer("tensorrt_llm", [*tensors(IDS | values), given]).as_numpy("output_ids")[0, 0, 0] == 35


def test_ids_past_the_vocabulary_select_a_tables_rows(llava):
    def digest(rows):
        return Media.of(TABLE[0, rows].astype(np.float32), length=len(rows), encoded=True).digest.hex()

    ids, table = [5, 514, 512, 6], {"prompt_embedding_table": TABLE, "prompt_vocab_size": 3}
    extra = {"prompt_table_extra_ids": np.uint64([[0, 7, 7, 0]]), "exclude_input_in_output": False}
    assert made(llava, input_ids=ids, request_output_len=1, **table, **extra) == [*ids, 5]
    assert last_media(llava) == [(1, digest([2, 0]))]
    assert texts(infer(llava, "postprocessing", TOKENS_BATCH=[[514, LETTER_A]], SEQUENCE_LENGTH=[2]), "OUTPUT") == ["a"]
    outputs = infer(llava, "ensemble", text_input="a", max_tokens=1, return_num_input_tokens=True, **table)
    assert last_media(llava) == [(0, digest([0, 1, 2]))] and outputs["num_input_tokens"].item() == 5


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
def test_every_form_of_an_image_gives_the_encoder_transformers_pixels(llava, model):
    images = [picture(0), picture(1, 60, 100)]  # together larger than max_request_bytes
    padded = np.zeros((1, 2, 100, 90, 3), np.uint8)
    padded[0, 0, :70], padded[0, 1, :, :60] = images
    forms = [
        {"image_url_input": list(map(data_url, images))},
        {"image_bytes_input": padded, "image_sizes_input": np.int64([[[70, 90], [100, 60]]])},
        {"image_input": processed(llava.folder, *images)},
    ]
    wanted = [(start, their_digest(llava.folder, image)) for start, image in zip((1, 18), images, strict=True)]
    for form in forms:
        values = {"text_input": "<image>a<image>", "max_tokens": 1, "return_num_input_tokens": True} | form
        (outputs,) = streamed(llava, model, **values)
        assert last_media(llava) == wanted and texts(outputs) == ["a"] and outputs["num_input_tokens"].item() == 34
        with http_client(llava) as client:
            assert texts(read(client.infer(model, tensors(values, tritonclient.http)))) == ["a"]


def test_a_text_with_no_placeholder_is_a_question_about_its_images(llava):
    body = {"text_input": "a", "max_tokens": 1, "image_url_input": data_url(picture(0))}
    assert json.load(llava.http("/v2/models/ensemble/generate", body))["text_output"] == "user: aassistant:"
    assert last_media(llava) == [(6, their_digest(llava.folder, picture(0)))]


def test_the_steps_of_the_multimodal_ensemble_one_by_one(llava):
    images, rows = [picture(0), picture(1)], list(range(512, 544))
    query = {"QUERY": "<image>a<image>", "PROMPT_TABLE_EXTRA_ID": np.uint64([[9]])}
    before = infer(llava, "preprocessing", **query, IMAGE_URL=list(map(data_url, images)))
    assert before["INPUT_ID"].tolist() == [[0, *rows[:16], LETTER_A, *rows[16:]]]
    assert before["OUT_PROMPT_TABLE_EXTRA_IDS"].tolist() == [[0, *[9] * 16, 0, *[9] * 16]]
    np.testing.assert_allclose(before["PIXEL_VALUES"], processed(llava.folder, *images), atol=2e-3)
    assert infer(llava, "preprocessing", **query)["INPUT_ID"].tolist() == before["INPUT_ID"].tolist()
    encoded = infer(llava, "multimodal_encoders", pixel_values=before["PIXEL_VALUES"])
    table = encoded["OUT_PROMPT_EMBEDDING_TABLE"]
    assert (table.shape, table.dtype, encoded["OUT_PROMPT_VOCAB_SIZE"].tolist()) == ((1, 32, 8), np.float16, [[32]])
    np.testing.assert_allclose(table[0, [0, 15, 16], 0], [0, 0.015, 1], atol=1e-4)


def test_only_a_checkpoint_of_their_kind_has_the_encoders_models(llava, t5):
    def names(server):
        return {one["name"] for one in json.load(server.http("/v2/repository/index", {}))}

    assert names(llava) - names(t5) == {"multimodal_encoders"} and "whisper_bls" not in names(llava)


@pytest.mark.parametrize(
    ("model", "values", "cause"),
    [
        ("tensorrt_llm", {"lora_weights": TABLE}, "needs lora_task_id, lora_weights and lora_config together"),
        ("tensorrt_llm", task(9, 1) | {"lora_config": np.int32([[[1, 2, 1]]])}, "made for another model"),
        ("tensorrt_llm", task(9, 1) | {"lora_weights": np.zeros((1, 1, 105_000), "f2")}, "max_media_bytes is 200000"),
        ("tensorrt_llm", {"input_ids": [5] * 9000}, "max_request_bytes is 20000"),
        ("tensorrt_llm", {"input_ids": [515], "prompt_embedding_table": TABLE, "prompt_vocab_size": 3}, "0 to 514"),
        ("tensorrt_llm", {"prompt_embedding_table": TABLE, "prompt_vocab_size": 5}, "prompt_vocab_size .* 1 to 4"),
        ("tensorrt_llm", {"prompt_embedding_table": TABLE}, "no token selects a row"),
        ("tensorrt_llm", {"prompt_vocab_size": 5}, "needs a prompt_embedding_table"),
        ("tensorrt_llm", {"decoder_input_ids": [0]}, "decoder_input_ids needs an encoder-decoder"),
        ("tensorrt_llm", {"encoder_input_features": TABLE}, "UNIMPLEMENTED.*send speech to whisper_bls"),
        ("ensemble", {"video_bytes_input": PIXELS}, "UNIMPLEMENTED.*no video"),
        ("ensemble", {"image_url_input": ["file:///picture.png"]}, r"image_url_input\[0\] names a file"),
        ("ensemble", {"image_bytes_input": PIXELS, "image_url_input": [data_url(picture(0, 9, 9))]}, "cannot both"),
        ("ensemble", {"image_bytes_input": PIXELS.repeat(3, 1)}, "max_num_images is 2"),
        ("ensemble", {"image_bytes_input": PIXELS.repeat(2, 1)}, "1 image placeholders .* and 2 images"),
        ("ensemble", {"image_bytes_input": PIXELS, "image_sizes_input": np.int64([[[9, 10]]])}, r"at most \[9, 9\]"),
        ("ensemble", {"image_input": np.zeros((1, 1, 3, 9, 9), "f2")}, r"of the shape \[3, 28, 28\]"),
        ("ensemble", {"image_input": np.full((1, 1, 3, 28, 28), 200, "f2")}, "send image_bytes_input"),
        ("multimodal_encoders", {"IMAGE": np.full((1, 1, 3, 28, 28), np.nan, "f2")}, "IMAGE has values"),
    ],
    ids=range(19),
)
def test_bad_inputs_are_refused_by_name(llava, model, values, cause):
    with pytest.raises(InferenceServerException, match=cause):
        infer(llava, model, **{"tensorrt_llm": IDS, "ensemble": TEXT}.get(model, {}) | values)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (task(1, 1), "enable_lora"),
        ({"prompt_embedding_table": TABLE}, "max_prompt_embedding_table_size"),
        ({"image_bytes_input": PIXELS}, "takes no images"),
        ({"decoder_text_input": "a"}, "decoder_text_input needs an encoder-decoder"),
    ],
)
def test_a_plain_server_says_what_each_input_needs(echo_server, values, cause):
    with pytest.raises(InferenceServerException, match=cause):
        infer(echo_server, "ensemble", **TEXT | values)


def test_an_encoder_decoders_output_continues_the_decoders_prompt(t5):
    given = {"input_ids": [5, 6, 7, 0], "input_lengths": 3, "request_output_len": 2, "return_num_input_tokens": True}
    outputs = infer(t5, "tensorrt_llm", **given, decoder_input_ids=[8, 9, 0], decoder_input_lengths=2)
    assert outputs["output_ids"].tolist() == [[[0, 8, 9, 0, 8]]] and outputs["num_input_tokens"].item() == 3
    assert last_media(t5) == [(None, Media.of(np.int32([5, 6, 7]), length=3).digest.hex())]
    outputs = infer(t5, "ensemble", text_input="the water", decoder_text_input="one", max_tokens=2)
    assert texts(outputs) == ["one one"]
    before = infer(t5, "preprocessing", QUERY="the water", DECODER_QUERY="one")
    assert before["DECODER_INPUT_ID"].tolist() == [requests(t5.folder)[-1]["prompt"]]
    assert infer(t5, "preprocessing", QUERY="the water")["REQUEST_DECODER_INPUT_LEN"].item() == 1
    with pytest.raises(InferenceServerException, match="input_ids has 13 tokens, but the server's --max-input-tokens"):
        infer(t5, "tensorrt_llm", input_ids=[5] * 13, request_output_len=1)
