"""Adapters and large messages between a step loop and two clients, with the engine that has no model."""

import asyncio
import select
import socket
import threading
import time

import numpy as np
import pytest

from jaxserve import (
    CheckpointError,
    EngineStoppedError,
    GenerationError,
    InvalidInputError,
    OverloadedError,
    SamplingParams,
)
from jaxserve.config import EngineOptions
from jaxserve.engine import loop, messages
from jaxserve.engine.client import EngineClient
from jaxserve.engine.link import Link
from jaxserve.engine.messages import Abort, Answer, Tensor
from jaxserve.errors import UnknownAdapterError
from jaxserve.request import Media
from tests.checkpoints import write_json
from tests.server import fake_engine
from tests.server.fake_engine import HOLD, adapter_tensors, save_adapter

TWO, HELD = SamplingParams(max_tokens=2), SamplingParams(max_tokens=2, seed=HOLD)


@pytest.fixture
def serve(tmp_path):
    def serve(test, **options):
        async def main():
            clients = [
                EngineClient(ours, engine.info, None, max_queued_requests=64, name=str(number))
                for number, (ours, _) in enumerate(pairs)
            ]
            try:
                await asyncio.wait_for(test(*clients), 60)
            finally:
                for one in clients:
                    one.close("the test has ended")

        write_json(
            tmp_path / "engine-info.json", {"hidden_size": 4, "max_prompt_embedding_table_size": 64, "encoder_pages": 4}
        )
        engine = serve.engine = fake_engine.Engine(EngineOptions(model=tmp_path, enable_lora=True, **options), None)
        pairs = [socket.socketpair() for _ in range(2)]
        thread = threading.Thread(target=loop.StepLoop(engine, [theirs for _, theirs in pairs], 64).run)
        thread.start()
        try:
            asyncio.run(main())
        finally:
            thread.join()

    return serve


async def tokens(stream):
    with stream:
        return (await stream.whole()).outputs[0].token_ids


def test_what_one_client_loads_the_other_has_at_once(serve, tmp_path):
    async def test(one, other):
        await one.load_adapter("a", path := save_adapter(tmp_path / "a", 100))
        running = await other.open([5, 6], HELD, adapter="a")
        await other.load_adapter_tensors("t", *adapter_tensors(200))
        assert await tokens(await one.open([5, 6], TWO, adapter="t")) == [205, 206]
        assert await one.adapters() == {"a": str(path), "t": None}
        assert (await one.stats()).running_adapters == ("a",)
        await one.unload_adapter("a")
        with pytest.raises(UnknownAdapterError, match=r"no adapter named 'a'; those loaded are \['t'\]"):
            await other.open([5, 6], TWO, adapter="a")
        fake_engine.release(tmp_path)
        assert await tokens(running) == [105, 106]

    serve(test)


def test_errors_keep_their_types_and_change_nothing(serve, tmp_path):
    async def test(one, other):
        with pytest.raises(CheckpointError, match="has no adapter_config"):
            await one.load_adapter("a", tmp_path)
        with pytest.raises(InvalidInputError, match="loaded already"):
            await one.load_adapter("a", save_adapter(tmp_path / "b", 200), replace=False)
        with pytest.raises(InvalidInputError, match="another model"):
            await one.load_adapter_tensors("a", np.ones((1, 2**20), np.float16), adapter_tensors(1)[1])
        with pytest.raises(UnknownAdapterError):
            await one.unload_adapter("b")
        assert await tokens(await other.open([5, 6], TWO, adapter="a")) == [105, 106]
        save_adapter(tmp_path / "c", 1)
        with pytest.raises(GenerationError, match="has changed since it was loaded"):
            await tokens(await one.open([5], TWO, adapter="c"))
        one._adapters = {"gone": None}  # as if an unload had overtaken the request
        with pytest.raises(UnknownAdapterError):
            await tokens(await one.open([5], TWO, adapter="gone"))

    modules = {"a": save_adapter(tmp_path / "a", 100), "c": save_adapter(tmp_path / "c", 300)}
    serve(test, lora_modules=modules, max_loras=1, max_cpu_loras=1)


def test_steps_go_on_while_an_adapter_loads_for_a_client_that_leaves(serve, tmp_path):
    began, may_end = threading.Event(), threading.Event()

    def stage(adapter):
        began.set()
        assert may_end.wait(60)
        return 100

    async def test(one, other):
        serve.engine.adapters.begin(stage)
        loading = asyncio.create_task(one.load_adapter("a", save_adapter(tmp_path / "a", 100)))
        await asyncio.to_thread(began.wait, 60)
        assert await tokens(await other.open([5, 6], TWO)) == [5, 6]
        one.close("it left")
        with pytest.raises(EngineStoppedError):
            await loading
        may_end.set()
        while "a" not in await other.adapters():
            await asyncio.sleep(0.001)

    serve(test)


def soft_prompt(rows):
    return {"prompt_embeds": np.ones((rows, 4), np.float32)}


def test_the_arrays_of_queued_requests_are_bounded(serve, monkeypatch):
    monkeypatch.setattr(messages, "MAX_QUEUED_BYTES", 1000)

    async def test(one, other):
        with await one.open(soft_prompt(50), HELD) as running:
            await anext(running)  # it has begun, so it counts no more
            waiting = await one.open(soft_prompt(50), TWO)
            await one.stats()
            with pytest.raises(OverloadedError, match="arrays"):
                await tokens(await other.open(soft_prompt(50), TWO))
            waiting.close()
            await one.stats()
            later = await other.open(soft_prompt(50), TWO)
            await other.stats()
        assert len(await tokens(later)) == 2

    serve(test, max_num_seqs=1, max_model_len=64)


def test_a_client_bounds_what_it_has_not_sent(serve, monkeypatch):
    monkeypatch.setattr(messages, "MAX_QUEUED_BYTES", 12 << 20)
    media = [Media.of(np.zeros(8 << 20, np.uint8), length=2)]

    async def test(one, other):
        sent, queued, refused = await asyncio.gather(*(one.encode(media) for _ in range(3)), return_exceptions=True)
        assert sent.shape == queued.shape == (2, 4) and isinstance(refused, OverloadedError)

    serve(test)


@pytest.mark.parametrize("size", [2**18 - 30, 2**18, 5 << 20])
def test_a_link_keeps_large_and_small_messages_whole_and_in_order(size):
    data, received = np.random.default_rng(0).integers(0, 256, size, np.uint8), []
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender, receiver = Link(ours, Abort), Link(theirs, Abort | Answer)
        for message in (Abort("a"), Answer(1, Tensor.of(data)), Answer(2, Tensor.of(data[::-1])), Abort("b")):
            sender.send(message)
        while len(received) < 4:
            sender.flush()
            received += receiver.receive()
        assert received[::3] == [Abort("a"), Abort("b")]
        np.testing.assert_array_equal([one.value.array() for one in received[1:3]], [data, data[::-1]])
        sender.send(Answer(3, Tensor.of(np.zeros(8 << 20, np.uint8))))
        ours.close()
        while (rest := receiver.receive()) is not None:
            assert rest == []


def test_given_time_a_link_reads_a_large_message_in_one_call():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender, receiver = Link(ours, Abort), Link(theirs, Answer)
        sender.send(Answer(1, Tensor.of(np.zeros(16 << 20, np.uint8))))
        assert receiver.receive() == []
        ours.setblocking(True)
        (thread := threading.Thread(target=sender.flush)).start()
        select.select([receiver], [], [], 60)
        assert len(receiver.receive(time.monotonic() + 60)) == 1
        thread.join()
