"""Adapters, images and encoder prompts in TGI's HTTP API, up to the engine's door."""

import json
import re

import numpy as np
import pytest
from huggingface_hub.errors import ValidationError

from jaxserve.request import Media
from tests.frontends.features.files import data_url, linked
from tests.frontends.test_tgi import client, hub, post
from tests.references.vision import their_image_processor
from tests.server.fake_engine import requests
from tests.vision_checkpoints import IMAGE, picture

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")

LETTER_A = 100


def their_digest(folder, image):
    """Of the tile that transformers makes."""
    processor = their_image_processor(folder, do_rescale=False, do_normalize=False)
    tile = np.moveaxis(np.asarray(processor(image)["pixel_values"][0]), 0, 2).astype(np.uint8)
    return Media.of(np.ascontiguousarray(tile), length=16).digest.hex()


def test_adapter_id_names_one_of_the_servers_adapters(llava):
    def ids(**parameters):
        reply = hub(llava).text_generation("aa", max_new_tokens=3, details=True, **parameters)
        return [token.id for token in reply.details.tokens]

    assert ids() == [0, LETTER_A, LETTER_A]
    assert ids(adapter_id="up") == [1]  # BOS became the end token
    stream = hub(llava).text_generation("aa", max_new_tokens=2, truncate=2, adapter_id="up", stream=True)
    assert list(stream) == ["b", "b"]
    with pytest.raises(ValidationError, match=r"`adapter_id`.*'down'"):
        ids(adapter_id="down")


def test_each_link_becomes_its_images_tokens(llava):
    images = [picture(0), picture(1, 200, 150)]  # the second is larger than max_request_bytes
    inputs = linked("a<image>(a)<image>![](", images)
    *_, last = client(llava).generate_stream(inputs, max_new_tokens=1)
    sent = requests(llava.folder)[-1]
    assert [(one["start"], one["digest"]) for one in sent["media"]] == [
        (start, their_digest(llava.folder, image)) for start, image in zip((2, 21), images, strict=True)
    ]
    assert sent["prompt"].count(IMAGE) == 32 and len(sent["prompt"]) == 41 and last.details.finish_reason == "length"
    reply = post(llava, "/", inputs, max_new_tokens=2)
    assert reply.headers["x-prompt-tokens"] == "41" and json.load(reply) == [{"generated_text": "a"}]
    assert post(llava, "/invocations", inputs, max_new_tokens=1).headers["x-prompt-tokens"] == "41"
    short = linked("a<image>a", [picture(2, 9, 9)])
    assert [one["id"] for one in json.load(post(llava, "/tokenize", short))] == [0, LETTER_A, *[IMAGE] * 16, LETTER_A]
    assert post(llava, "/generate", short, truncate=17, max_new_tokens=1).headers["x-prompt-tokens"] == "17"
    assert json.load(llava.http("/info"))["model_pipeline_tag"] == "image-text-to-text"


def test_a_conversations_images_in_vertex_and_chat_tokenize(llava):
    part = {"type": "image_url", "image_url": {"url": data_url(picture(3, 20, 20))}}
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "a"}]}]
    assert llava.http("/vertex", {"instances": [{"messages": messages, "max_tokens": 1}]}).status == 200
    sent = requests(llava.folder)[-1]
    assert [one["digest"] for one in sent["media"]] == [their_digest(llava.folder, picture(3, 20, 20))]
    reply = json.load(llava.http("/chat_tokenize", {"messages": messages}))
    assert reply["templated_text"] == "user:<image> a<|end|>assistant:"
    assert [0, *(one["id"] for one in reply["tokenize_response"])] == sent["prompt"]


@pytest.mark.parametrize(
    ("inputs", "parameters", "status", "cause"),
    [
        ("![](file:///picture.png)", {}, 422, "image 1 of `inputs` names a file.*--allowed-local-media-path"),
        ("![](picture.png)", {}, 422, "image 1 of `inputs` must be a URL"),
        ("![](data:image/png;base64,AAAA)", {}, 422, "image 1 must be a PNG, JPEG or WebP"),
        (linked("<image>" * 3, [picture(0, 9, 9)] * 3), {}, 422, "3 images, but max_num_images is 2"),
        (linked("<image>a", [picture(0, 9, 9)]), {"truncate": 16}, 422, "`truncate` would cut into an image"),
        (linked("<image>", [picture(0, 9, 9)]), {"max_new_tokens": 190}, 422, "Given: 17 `inputs` tokens"),
        ("<image>", {}, 422, "1 image placeholders .* and 0 images"),
        ("a" * 30_000, {}, 413, "max_request_bytes is 20000"),
    ],
    ids=range(8),
)
def test_bad_images_are_refused(llava, inputs, parameters, status, cause):
    reply = post(llava, "/generate", inputs, **parameters)
    assert reply.status == status
    assert re.search(cause, json.load(reply)["error"])


def test_a_url_is_not_fetched_unless_its_host_is_allowed(llava):
    with pytest.raises(ValidationError, match="not among the server's --allowed-media-domains"):
        hub(llava).text_generation(f"![]({llava.url}/health)")


def test_a_link_is_text_to_a_model_that_takes_no_images(echo_server):
    assert hub(echo_server).text_generation("![](a)", max_new_tokens=7, return_full_text=False) == "![](a)"


def test_an_encoders_prompt_takes_no_room_from_the_output(t5):
    reply = post(t5, "/", "the water " * 5 + "the", max_new_tokens=15, decoder_input_details=True)
    (body,), (medium,) = json.load(reply), requests(t5.folder)[-1]["media"]
    assert (medium["length"], medium["start"], reply.headers["x-prompt-tokens"]) == (12, None, "12")
    assert body["generated_text"] == "" and body["details"]["generated_tokens"] == 15
    assert [token["id"] for token in body["details"]["prefill"]] == [0]
    client(t5).generate("the water " * 9, truncate=5, max_new_tokens=1)
    assert requests(t5.folder)[-1]["media"][0]["length"] == 5
    with pytest.raises(ValidationError, match=r"less than 12 tokens\. Given: 13"):
        hub(t5).text_generation("the water " * 5 + "the the")
