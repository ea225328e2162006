"""`jaxserve bench serve --base-url`, against the real server and against a mock with other servers' habits."""

import asyncio
import json
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

from jaxserve import GenerationError, InvalidInputError
from jaxserve.bench import client, load
from jaxserve.bench.options import CHAT_ENDPOINT, ENDPOINT, LoadOptions
from jaxserve.bench.target import Target
from jaxserve.bench.workload import Sample


async def trace_of(target):
    sample = Sample("1", "a", 3)
    job = client.Job(target=target, salt="s", samples=[sample], arrivals=None, concurrency=1, background=[])
    async with client.connect(target) as connection:
        (trace,) = await client.keep_open(job, iter([connection]), time.monotonic())
    return trace


def with_mock(work, *, pieces=(), status=200, **target):
    """What `work` gives, and the key and the body that the mock got."""
    got = []

    async def complete(request):
        got.extend([request.headers.get("Authorization"), await request.json()])
        response = web.StreamResponse(status=status)
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0.001)
        return response

    async def run():
        app = web.Application()
        app.router.add_post(ENDPOINT, complete)
        async with LocalServer(app) as server:
            return await work(Target(f"http://127.0.0.1:{server.port}", endpoint=ENDPOINT, **target))

    return asyncio.run(run()), got


def test_the_command_counts_every_token(echo_server, tmp_path):
    output, lengths = tmp_path / "report.json", {"input_len": 20, "output_len": 30, "num_prompts": 12}
    load.benchmark(LoadOptions(base_url=f"{echo_server.url}/v1/", vocab_size=512, output_json=output, **lengths))
    report = json.loads(output.read_bytes())
    (run,) = report["runs"]
    assert (run["completed"], run["input_tokens"], run["output_tokens"], run["compiles"]) == (12, 240, 360, None)
    assert report["engine"] == {"model": "tiny", "max_model_len": 100000, "url": echo_server.url}


def test_a_chats_opening_chunk_is_no_token(echo_server):
    trace = asyncio.run(trace_of(Target(echo_server.url, endpoint=CHAT_ENDPOINT)))
    assert (trace.error, sum(trace.counts)) == (None, 3) and min(trace.counts) > 0
    with pytest.raises(InvalidInputError, match="needs a --dataset-path"):
        load.benchmark(LoadOptions(base_url=echo_server.url, endpoint=CHAT_ENDPOINT))


def test_usage_that_comes_last_corrects_the_count():
    text = b'data:{"choices": [{"text": "a"}]}\r\n\r\n'
    usage = b'data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}\r\n\r\n'
    pieces = [b": still here\r\n\r\n", text[:9], text[9:] + text, usage, b"data: [DONE]\r\n\r\n"]
    extra = {"cache_salt": None, "top_k": 1}
    trace, (key, body) = with_mock(trace_of, pieces=pieces, api_key="k", model="m", extra_body=extra)
    assert (trace.error, trace.counts, trace.prompt_tokens) == (None, [1, 2], 7)
    assert (key, body["model"], body["top_k"], "cache_salt" in body) == ("Bearer k", "m", 1, False)


@pytest.mark.parametrize(
    ("status", "piece", "reason"),
    [
        (429, b"the queue is full", "HTTP 429: the queue is full"),
        (200, b'data: {"error": {"message": "no memory"}}\n\n', "no memory"),
        (200, b"data: <html>\n\n", "an event is not a chunk of a completion"),
        (200, b'data: {"choices": [{"text": "a"}]}\n\n', "the output had 1 tokens, not 3"),
    ],
)
def test_a_failure_has_its_reason(status, piece, reason):
    trace, _ = with_mock(trace_of, pieces=[piece], status=status)
    assert trace.error.startswith(reason)


def test_a_server_with_no_list_of_models_needs_a_name():
    async def state(target):
        async with client.connect(target) as connection:
            return await connection.state()

    assert with_mock(state, model="m")[0].engine["model"] == "m"
    with pytest.raises(GenerationError, match="/v1/models gave HTTP 404"):
        with_mock(state)
