"""What intake makes of a prompt with images or a soft prompt, and what it refuses."""

from dataclasses import replace

import numpy as np
import pytest

from jaxserve import SamplingParams
from jaxserve.config import EngineInfo
from jaxserve.engine import intake
from jaxserve.errors import InvalidInputError
from jaxserve.media import images
from jaxserve.models.kinds import open_model
from jaxserve.text.tokenizer import load_tokenizer
from tests.checkpoints import CHAT_TEMPLATE
from tests.references import vision
from tests.vision_checkpoints import IMAGE, picture, write_tiny_vision

WIDE = picture(0, 60, 20)  # three tiles of 9 tokens
TABLE = vision.table()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_vision(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer(folder)


@pytest.fixture(scope="module")
def info(folder):
    sizes = {"vocab_size": 512, "hidden_size": 128, "max_model_len": 100, "block_size": 4, "kv_cache_tokens": 100}
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "max_num_images": 3, "encoder_pages": 27}
    return EngineInfo(
        **{"model": "tiny", "dtype": "float16", "device": "cpu", "attention": "xla"} | sizes | limits,
        eos_token_ids=(1, 511),
        encoder=open_model(folder).outline().encoder_info,
        max_prompt_embedding_table_size=5,
    )


def request(info, tokenizer, prompt, **params):
    return intake.make_request(info, tokenizer, prompt, SamplingParams(**params), request_id="a")


def shown(text, *pictures):
    return {"prompt" if isinstance(text, str) else "prompt_token_ids": text, "multi_modal_data": {"image": pictures}}


def soft(ids, table=TABLE):
    return {"prompt_token_ids": ids, "prompt_embedding_table": table}


def test_images_and_runs_of_rows_come_in_the_prompts_order(info, tokenizer):
    made = request(info, tokenizer, shown([514, 512, 7, IMAGE, 516], WIDE) | {"prompt_embedding_table": TABLE})
    first, *tiles, last = made.media
    ids = np.array(made.prompt_token_ids)
    assert (first.start, last.start, ids[[0, 1, 2, -1]].tolist()) == (0, len(ids) - 1, [510, 510, 7, 510])
    np.testing.assert_array_equal(np.concatenate([first.array(), last.array()]), TABLE[[2, 0, 4]])
    assert [tile.start + at for tile in tiles for at in range(tile.length)] == np.flatnonzero(ids == IMAGE).tolist()
    assert [medium.encoded for medium in made.media] == [True, False, False, False, True]


def test_an_expanded_prompt_is_the_same_request_and_is_not_decoded_again(info, tokenizer, monkeypatch):
    prompt = shown("a<image>b<image>", WIDE, WIDE.rotate(90, expand=True)) | {"cache_salt": "salt"}
    direct, expanded = request(info, tokenizer, prompt), intake.expanded(info, tokenizer, prompt)
    monkeypatch.setattr(images, "read_image", None)
    assert request(info, None, expanded) == direct


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (shown("none", WIDE), r"0 image placeholders \(<image>, id 500\) and 1 images"),
        (shown("<image><image>", WIDE), "2 image placeholders"),
        ("<image>", "1 image placeholders .* and 0 images"),
        (shown([IMAGE] * 4 + [7] + [IMAGE] * 23, WIDE), "unbroken runs of 9"),
        (shown("<image>" * 4, *[None] * 4), "4 images, but max_num_images is 3"),
        (shown("<image><image>", WIDE, b"GIF89a"), "image 2 must be a PNG"),
        (shown("<image>" * 3, *[WIDE] * 3), "prompt, with its images, has 1.. tokens"),
        ({"prompt": "a", "multi_modal_data": [WIDE]}, "multi_modal_data must be a mapping"),
        ({"prompt": "a", "multi_modal_data": {"audio": b""}}, "'audio', which tiny does not take"),
        ({"encoder_prompt": "a"}, "encoder_prompt needs an encoder-decoder"),
        ({"prompt": "a", "prompt_embeds": TABLE}, "a prompt's keys"),
        ({"prompt_embeds": TABLE, "prompt_embedding_table": TABLE}, "takes no prompt_embedding_table"),
        (soft([517]), "from 0 to 516"),
        (soft([-1, 512]), "from 0 to 516"),
        (soft([511]), "no token selects a row"),
        (soft([512, 7] * 28), "need 28 pages"),
        (soft([512], vision.table(6)), "6 rows, but max_prompt_embedding_table_size is 5"),
        (soft([512], TABLE[:, :64]), r"\[rows, 128\], got float32 \[5, 64\]"),
        (soft([512], TABLE[0]), r"got float32 \[128\]"),
        (soft([512], TABLE.astype(np.int32)), "got int32"),
        (soft([512], [[1.0], []]), "that NumPy can read"),
        *((soft([512], TABLE + np.float64(value)), "not finite in float16") for value in (np.nan, -np.inf, 7e4, 1e300)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_refused_with_its_cause(info, tokenizer, prompt, message):
    with pytest.raises(InvalidInputError, match=message):
        request(info, tokenizer, prompt)


def test_an_engine_refuses_what_it_was_not_started_for(info, tokenizer):
    plain = replace(info, encoder=None, max_num_images=0, max_prompt_embedding_table_size=0)
    with pytest.raises(InvalidInputError, match="tiny takes no images"):
        request(plain, tokenizer, shown("<image>", WIDE))
    with pytest.raises(InvalidInputError, match="max_prompt_embedding_table_size above 0"):
        request(plain, tokenizer, soft([512]))
    with pytest.raises(InvalidInputError, match="adapter needs an engine with enable_lora"):
        intake.make_request(plain, tokenizer, "a", SamplingParams(), request_id="a", adapter="one")
    with pytest.raises(InvalidInputError, match="labels of an image's tiles need a tokenizer"):
        request(info, None, shown([IMAGE], WIDE))


@pytest.mark.parametrize("prompt", [shown([7] * 200 + [IMAGE, 8], WIDE), soft([7] * 200 + [512] * 35 + [8])])
def test_truncation_cuts_only_text(info, tokenizer, prompt):
    cut = request(info, tokenizer, prompt, truncate_prompt_tokens=50, truncation_side="left")
    kept = intake.expanded(info, tokenizer, prompt)
    kept["prompt_token_ids"] = kept["prompt_token_ids"][-50:]
    assert cut.media and cut.media == request(info, tokenizer, kept).media
    for length, side in ((20, "left"), (1, "left"), (50, "right")):
        with pytest.raises(InvalidInputError, match="cut into an image or a soft prompt"):
            request(info, tokenizer, prompt, truncate_prompt_tokens=length, truncation_side=side)


def test_a_template_for_strings_gets_placeholders_in_them(tokenizer):
    text = tokenizer.render_chat(vision.conversation(), add_generation_prompt=False, template=CHAT_TEMPLATE)
    assert text == "<s>user: <image>\nwhat is this<|end|>\nassistant: water<|end|>\nuser: and\n<image>\nthis<|end|>\n"


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image"}, r"messages\[0\].content\[0\] must be a part with an image"),
        ({"type": "image_url", "image_url": {"url": "data:", "detail": "low"}}, "detail must be one of"),
        ({"type": "image", "path": "picture.png"}, "paths are not opened"),
        ({"type": "video", "video": b""}, "a list of text and image parts"),
    ],
)
def test_a_bad_part_is_refused(info, tokenizer, part, message):
    with pytest.raises(InvalidInputError, match=message):
        request(info, tokenizer, intake.chat_prompt(info, tokenizer, [{"role": "user", "content": [part]}], None))


def test_media_are_seen_in_prompts_and_conversations():
    heavy = [shown("a", b""), soft([512]), {"prompt_embeds": TABLE}, {"encoder_prompt": shown("a", b"")}]
    assert all(map(intake.has_media, [*heavy, vision.conversation()]))
    assert not any(map(intake.has_media, ["a", [1], [], None, {"prompt": "a"}, vision.conversation()[1:2], np.ones(2)]))
