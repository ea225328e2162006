"""What holds for every protocol on HTTP: probes, drains, hang-ups, limits and bad input."""

import contextlib
import gzip
import json
import socket
from http.client import HTTPResponse

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st

from jaxserve.errors import InvalidInputError
from jaxserve.frontends import bodies
from jaxserve.server import chat_template
from jaxserve.text.tokenizer import load_tokenizer
from tests.checkpoints import write_tokenizer
from tests.server.fake_engine import HOLD, release
from tests.server.harness import PATIENCE, Server, ask, eventually, fails

OPENAI, TGI, TRITON = "/v1/completions", "/generate", "/v2/models/ensemble/generate"
STREAMS = {OPENAI: OPENAI, TGI: "/generate_stream", TRITON: f"{TRITON}_stream"}
INVALID = {OPENAI: 400, TGI: 422, TRITON: 400}
each_protocol = pytest.mark.parametrize("path", INVALID)


def body(path, prompt="the time", tokens=4, stream=False, **fields):
    if path == OPENAI:
        return {"prompt": prompt, "max_tokens": tokens, "stream": stream, **fields}
    if path == TGI:
        return {"inputs": prompt, "parameters": {"max_new_tokens": tokens, "do_sample": True, **fields}}
    return {"text_input": prompt, "max_tokens": tokens, "stream": stream, "top_k": 5, **fields}


def message(path, reply):
    """That of an error in the protocol's own form."""
    sent = json.load(reply)
    assert set(sent) == ({"error", "error_type"} if path == TGI else {"error"})
    return sent["error"]["message"] if path == OPENAI else sent["error"] + ""


@contextlib.contextmanager
def sending(server, path, value, length=None):
    """A connection that has sent a request, and has read nothing."""
    data = json.dumps(value).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length or len(data)}\r\n\r\n".encode())
        connection.sendall(data)
        yield connection


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply


def test_the_probes_through_a_start_a_full_server_and_a_drain(tmp_path):
    (write_tokenizer(tmp_path) / "stall-start").touch()
    probes = ("/v2/health/live", "/v2/health/ready", "/health", "/ping", "/v2/models/ensemble/ready")

    def check_is_live_alone():
        assert [server.http(path).status == 200 for path in probes] == [True, False, False, False, False]
        for path in INVALID:
            reply = server.http(path, body(path))
            assert reply.status == 503 and message(path, reply)

    with Server(tmp_path, "--max-concurrent-requests=3") as server:
        health = health_pb2_grpc.HealthStub(server.loading().channel)
        watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        check_is_live_alone()
        with fails("UNAVAILABLE", "loading"):
            server.stub.Generate(ask())
        release(tmp_path)
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        server.ready()
        (tmp_path / "release").unlink()
        assert {server.http(path).status for path in probes} == {200}

        streams = {path: server.http(STREAMS[path], body(path, "a the", stream=True, seed=HOLD)) for path in INVALID}
        eventually(lambda: server.stats().running_requests == 3)
        for path, status in {OPENAI: (429, 503), TGI: (429,), TRITON: (503,)}.items():
            reply = server.http(path, body(path))
            assert reply.status in status and (path == TGI or "max_concurrent_requests is 3" in message(path, reply))

        server.process.terminate()
        eventually(lambda: server.http("/health").status == 503)
        check_is_live_alone()
        assert server.metrics()["tgi_batch_current_size"] == 3
        release(tmp_path)
        for text in (stream.read() for stream in streams.values()):
            assert b"error" not in text and b" the" in text
        assert server.exit_status() == 0 and "Traceback" not in server.log


@each_protocol
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_pages(echo_server, path, stream):
    with sending(echo_server, STREAMS[path] if stream else path, body(path, stream=stream, seed=HOLD)):
        eventually(lambda: echo_server.stats().running_requests)
    echo_server.wait_until_idle()


def test_a_client_that_never_reads_frees_its_pages_and_is_told(echo_server):
    with contextlib.ExitStack() as stack:
        asked = {path: body(path, tokens=90_000, stream=True) for path in INVALID}
        replies = [reply_on(stack.enter_context(sending(echo_server, STREAMS[path], asked[path]))) for path in asked]
        echo_server.wait_until_idle()
        assert [b'"error"' in reply.read()[-400:] for reply in replies] == [True] * 3


def test_a_stream_goes_on_while_a_huge_prompt_is_tokenised(echo_server):
    """The order of the two replies shows it: were the text tokenised in the event loop, its reply would be first."""
    with sending(echo_server, "/tokenize", {"prompt": "the time of day " * 250_000}) as huge:
        for _ in range(3):
            assert b"[DONE]" in echo_server.http(OPENAI, body(OPENAI, stream=True)).read()
        huge.setblocking(False)
        with pytest.raises(BlockingIOError):
            huge.recv(1)


@each_protocol
def test_a_body_past_the_limit_is_refused_before_it_is_read(echo_server, path):
    with sending(echo_server, path, {}, length=(4 << 20) + 1) as connection:
        announced = reply_on(connection)
        packed = echo_server.http(path, gzip.compress(b" " * (5 << 20)), headers={"Content-Encoding": "gzip"})
        for reply in (announced, packed):
            assert reply.status in (400, 413) and "max_request_bytes is 4194304" in message(path, reply)


@each_protocol
def test_a_body_with_a_bom_or_compressed_is_read(echo_server, path):
    data = json.dumps(body(path), indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert echo_server.http(path, data).status == 200
    assert echo_server.http(path, gzip.compress(data), headers={"Content-Encoding": "gzip"}).status == 200


@each_protocol
def test_bad_input_gets_the_protocols_own_error(echo_server, path):
    stops = "stop_words" if path == TRITON else "stop"
    choices = {OPENAI: "n", TGI: "best_of", TRITON: "num_return_sequences"}[path]
    bad = [
        *(b"", b"{", b"[]", b"null", b"\xff", b'{"a": "\xff"}', b"[" * 100_000, b'{"a":' * 200 + b"1" + b"}" * 200),
        *(body(path, prompt) for prompt in ("\ud800", None, {}, "a" * 200_000)),
        *(body(path, tokens=count) for count in (-1, 2**64, 1.5, "a")),
        *(body(path, temperature=value) for value in (float("nan"), float("inf"), -1, 10**400)),
        *(body(path, **{stops: words}) for words in (["\udc00"], [f"a{number}" for number in range(5000)])),
        body(path, seed=2**64),
        body(path, **{choices: 10**6}),
    ]
    bad += {
        OPENAI: [body(path, logit_bias={"512": 1}), body(path, logprobs=21), body(path, [512]), body(path, [])],
        TGI: [body(path, ""), body(path, top_n_tokens=21), body(path, truncate=2**40)],
        TRITON: [
            body(path, ""),
            body(path, end_id=512),
            body(path, embedding_bias_words=["a"], embedding_bias_weights=[1, 2]),
        ],
    }[path]
    for value in bad:
        reply = echo_server.http(path, value)
        assert reply.status in (400, INVALID[path]) and message(path, reply), repr(value)[:200]
    reply = echo_server.http(path, b"not gzip", headers={"Content-Encoding": "gzip"})
    assert reply.status in (400, INVALID[path])


@each_protocol
def test_an_event_is_one_line_whatever_its_text(echo_server, path):
    text = echo_server.http(STREAMS[path], body(path, "\x85\u2028\u2029", tokens=9, stream=True)).read().decode()
    assert "\\u2028" in text and all(line.startswith("data:") for line in text.splitlines() if line)


def test_a_shared_route_is_told_apart_by_its_body(echo_server):
    ours, theirs = (json.load(echo_server.http("/tokenize", {key: "the time"})) for key in ("prompt", "inputs"))
    assert ours["tokens"] == [token["id"] for token in theirs]
    assert [echo_server.http("/nowhere").status, echo_server.http("/tokenize").status] == [404, 405]


@given(st.integers(bodies.MAX_NESTING - 2, bodies.MAX_NESTING + 2), st.text('[]{}"\\a'), st.sampled_from([1, 40_000]))
def test_nesting_is_counted_outside_strings(depth, text, width):
    value = text
    for level in range(depth - 1):
        value = [text, value] if level % 2 else {text: value}
    value = [*[""] * width, value]
    if depth <= bodies.MAX_NESTING:
        assert bodies.decode(json.dumps(value).encode()) == value
    else:
        with pytest.raises(InvalidInputError, match="nested"):
            bodies.decode(json.dumps(value).encode())


@pytest.mark.parametrize("raw", [rb'"\ud800"', rb'{"a": "\ud800"}', rb'["\udc00"]', rb'["\ud800 and more"]'])
def test_a_lone_surrogate_is_named_wherever_it_is(raw):
    with pytest.raises(InvalidInputError, match="surrogate"):
        bodies.decode(raw)


def test_json_holds_no_nan_or_infinity():
    numbers = [float("nan"), -float("inf"), np.float32("inf"), np.array([1.5, float("nan")])]
    assert bodies.encode(numbers) == b"[null,null,null,[1.5,null]]"


def test_a_chat_template_is_checked_at_the_start(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path))
    chat_template.install("{{ messages[0].content }}!" + " " * 300, tokenizer)
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "the"}])).strip() == "the!"
    (tmp_path / "wide").write_text("{{ a }}", "utf-16")
    for template, cause in (("t.jinja", "No such file"), ("\n{% if %}", "line 2"), (str(tmp_path / "wide"), "UTF-8")):
        with pytest.raises(InvalidInputError, match=cause):
            chat_template.install(template, tokenizer)
