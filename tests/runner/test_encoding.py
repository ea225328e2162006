"""The rider with an encoder whose output is known, so that each value can be followed to where the model would read."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxserve.config import EncoderInfo, EngineOptions
from jaxserve.request import Media
from jaxserve.runner.batch import Layout
from jaxserve.runner.encoding import Encoding
from jaxserve.runner.forward import Weights
from jaxserve.runner.programs import compile_all, compiles_so_far
from jaxserve.runner.sharing import Sharing
from jaxserve.scheduler import Limits, initial_state, schedule, submit
from tests.scheduler.simulation import request

HIDDEN, ROWS, TOKENS, PAGES = 3, 16, 1024, 128
TILES = EncoderInfo(kind="tiles", cross=False, dtype="uint8", shape=(5, HIDDEN), length=5)
TEXTS = EncoderInfo(kind="texts", cross=True, dtype="int32", shape=(40,), length=40, ragged=True)


class Doubler(nnx.Module):
    def __init__(self):
        self.config, self.dtype, self.factor = SimpleNamespace(hidden_size=HIDDEN), jnp.float32, nnx.Param(jnp.ones(()))

    def encode(self, data, lengths, implementation="auto"):
        doubled = data * (1 + self.factor[...])
        return doubled if data.ndim == 3 else ((doubled[..., None], (doubled + lengths[:, None])[..., None]),)


def steps(encoder, requests, table_size=0):
    """Each step's fields and the rider's inputs, from a rider that has been readied as a server's is."""
    options = EngineOptions(model="none", block_size=4, max_prompt_embedding_table_size=table_size)
    rider = Encoding(Weights(Doubler()), None, options, encoder, max_rows=ROWS, max_tokens=TOKENS)
    rider.pool = rider.make_pool(PAGES)
    compile_all(rider.calls())
    rider.rehearse()
    sizes = {"block_size": 4, "max_num_seqs": ROWS, "max_num_batched_tokens": 200, "num_encoder_pages": PAGES}
    state, compiles = (
        submit(initial_state(Limits(num_pages=256, max_model_len=512, **sizes)), requests),
        compiles_so_far(),
    )
    layout, sharing = Layout(256, ROWS), Sharing(ROWS, 4)
    for _ in range(3):
        state, plan = schedule(state)
        sharing.admit(plan)
        rider.prepare(plan)
        fields = layout.unpack(layout.pack(plan, sharing))
        yield rider, fields, rider.inputs(fields)
    assert compiles_so_far() == compiles


def test_tiles_and_soft_prompts_reach_their_tokens():
    rng = np.random.default_rng(0)
    tiles, soft = rng.integers(1, 256, (8, 5, HIDDEN), np.uint8), rng.random((301, HIDDEN), np.float32)
    media = [Media.of(tile, length=5, start=1 + 6 * index) for index, tile in enumerate(tiles)]
    requests = [
        request("soft", [1] * 4, media=(Media.of(soft[:2], length=2, start=1, encoded=True),)),
        request("both", [1] * 351, media=(*media, Media.of(soft, length=301, start=50, encoded=True))),
        request("tile", [1] * 6, media=(media[0],)),
    ]
    expected, found = np.zeros((3, 360, HIDDEN)), np.zeros((3, 360, HIDDEN))
    expected[1, :48].reshape(8, 6, HIDDEN)[:, 1:], expected[1, 50:351] = 2.0 * tiles, soft
    expected[0, 1:3], expected[2, 1:6] = soft[:2], 2.0 * tiles[0]
    for rider, fields, inputs in steps(TILES, requests, table_size=400):
        pool, slots = map(np.asarray, inputs["embedded"])
        states = np.where(slots[:, None] < 0, 0, pool.reshape(-1, HIDDEN)[slots])
        for row, end, part in zip(
            fields.rows, fields.kv_lengths, np.split(states, fields.query_starts[1:]), strict=False
        ):
            found[row, end - len(part) : end] = part
        assert (slots[fields.query_starts[-1] :] == -1).all()
        np.testing.assert_array_equal(rider.outputs(media[:5]), 2.0 * tiles[:5].reshape(-1, HIDDEN))
    np.testing.assert_array_equal(found, expected)


def test_texts_of_any_length_reach_their_rows():
    lengths = [40, 1, 32, 33, *range(2, 11)]
    texts = [np.arange(length, dtype=np.int32) + 100 * length for length in lengths]
    requests = [request(str(len(text)), [1], media=(Media.of(text, length=len(text)),)) for text in texts]
    for _, fields, inputs in steps(TEXTS, requests):
        ((keys, values),), table, found = inputs["cross"]
        assert sorted(found) == [0] * (ROWS - len(texts)) + sorted(lengths)
        for row, pages, length in zip(fields.rows[: len(texts)], table, found, strict=False):
            np.testing.assert_array_equal(np.asarray(keys)[pages].ravel()[:length], 2 * texts[row])
            np.testing.assert_array_equal(np.asarray(values)[pages].ravel()[:length], 2 * texts[row] + length)
