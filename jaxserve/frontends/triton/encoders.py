"""The `multimodal_encoders` model: from an image processor's values to a table for `tensorrt_llm`."""

from functools import partial

import numpy as np

from jaxserve import checks
from jaxserve.config import EngineInfo
from jaxserve.engine.client import EngineClient
from jaxserve.frontends.triton import pixels, tensors
from jaxserve.frontends.triton.calls import Call, Outputs, Row
from jaxserve.frontends.triton.outputs import response
from jaxserve.request import Media


async def encode(call: Call, client: EngineClient) -> Outputs:
    info, encoder = client.info, pixels.encoder_of(client.info)
    count = len(call.rows[0]["image_input"])
    checks.integer("the number of tiles in image_input", count, 1, info.max_num_images * _tiles_an_image(info))
    tensors.check_size("the table", (len(call.rows), count * encoder.length, info.hidden_size))
    parts: list[Outputs] = []
    for row in call.rows:
        table = await client.encode(await client.prepare(partial(_media, row, info), range(row["image_input"].size)))
        parts.append({"prompt_embedding_table": table, "prompt_vocab_size": np.array([len(table)], np.int32)})
    return response(call, parts)


def _tiles_an_image(info: EngineInfo) -> int:
    return pixels.encoder_of(info).settings["max_items_per_image"]


def _media(row: Row, info: EngineInfo) -> list[Media]:
    length = pixels.encoder_of(info).length
    tiles = pixels.to_tiles(row["image_input"], info)
    return [Media.of(tile, length=length, start=number * length) for number, tile in enumerate(tiles)]
