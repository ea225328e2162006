"""Images and recordings on a client that is busy, over the fake engine."""

import asyncio
import dataclasses
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve import SamplingParams
from jaxserve.config import EngineOptions
from jaxserve.engine import intake, loop, transcription
from jaxserve.engine.client import EngineClient
from jaxserve.errors import OverloadedError
from jaxserve.media import images
from jaxserve.models.seq2seq.loading import load_config
from jaxserve.text.tokenizer import load_tokenizer
from tests.checkpoints import write_json
from tests.frontends.features.conftest import TOWER
from tests.seq2seq.checkpoints import RATE, write_whisper
from tests.seq2seq.test_transcription import LONG
from tests.server import fake_engine
from tests.vision_checkpoints import IMAGE, picture

TWO = SamplingParams(max_tokens=2)


def serve(test, folder, info, tokenizer=None, *, queued):
    async def main():
        client = EngineClient(ours, engine.info, tokenizer, max_queued_requests=queued)
        try:
            await asyncio.wait_for(test(client), 30)
        finally:
            client.close("the test has ended")

    write_json(folder / "engine-info.json", info | {"encoder_pages": 64})
    engine, (ours, theirs) = fake_engine.Engine(EngineOptions(model=folder, max_num_seqs=4), None), socket.socketpair()
    (thread := threading.Thread(target=loop.StepLoop(engine, [theirs], 64).run)).start()
    try:
        asyncio.run(main())
    finally:
        thread.join()


def test_text_and_decoded_images_do_not_wait_behind_files(tmp_path, monkeypatch):
    prompt = {"prompt_token_ids": [5, IMAGE], "multi_modal_data": {"image": picture(0, 9, 9)}}
    gate, read = threading.Event(), images.read_image

    async def whole(client, prompt):
        with await client.open(prompt, TWO) as stream:
            return (await stream.whole()).outputs[0].token_ids

    async def test(client):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(4))  # as a server's
        decoded = intake.expanded(client.info, None, prompt)
        monkeypatch.setattr(images, "read_image", lambda *given: gate.wait() and read(*given))
        slow = asyncio.gather(*(whole(client, prompt) for _ in range(8)))
        try:
            await asyncio.sleep(0)
            assert await whole(client, [6] * 5000) == [6, 6]
            assert await whole(client, decoded) == [5, IMAGE]
        finally:
            gate.set()
        assert await slow == [[5, IMAGE]] * 8

    serve(test, tmp_path, {"encoder": TOWER, "max_num_images": 1, "vocab_size": 600, "max_model_len": 8000}, queued=64)


def test_a_full_queue_refuses_a_transcriptions_start_and_only_delays_the_rest(tmp_path):
    config, held = load_config(folder := write_whisper(tmp_path)), []
    options = {"language": "de", "prompt": "the water"}

    def new_job(client):
        return transcription.Job(client.info, client.tokenizer, (LONG, RATE), SamplingParams(max_tokens=3), **options)

    async def crowd(client):
        prompt = (job := new_job(client)).prompt(next(job.pieces))
        with pytest.raises(OverloadedError):
            while True:
                held.append(await client.open(prompt, TWO))  # never read, so each keeps its place

    async def test(client):
        texts = (job := new_job(client)).follow(client)
        text = await anext(texts)
        await crowd(client)
        with pytest.raises(OverloadedError):
            await new_job(client).finish(client)
        # Each place that the job gives up is taken at once, until it has none and has been refused.
        prepare, refusals = client.prepare, []

        async def crowded(*given):
            if len(refusals) == 4:
                client.prepare = prepare
                held.pop().close()
            elif given[1] is transcription.FILES:
                await crowd(client)
                refusals.append(given)
            return await prepare(*given)

        client.prepare = crowded
        text += "".join([piece async for piece in texts])
        assert len(refusals) == 4
        assert text.strip() == job.result().text == " ".join(["the water"] * 6)

    info = {"encoder": dataclasses.asdict(config.encoder_info), "vocab_size": config.vocab_size, "max_model_len": 16}
    serve(test, folder, info, load_tokenizer(folder), queued=0)
