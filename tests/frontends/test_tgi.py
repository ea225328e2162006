"""TGI's HTTP API, through its two real clients. The echo server repeats each prompt, its BOS included."""

import asyncio
import json
import re

import numpy as np
import pytest
import text_generation
from aiohttp import test_utils, web
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError, ValidationError
from scipy import special
from text_generation.types import Grammar, Message

from jaxserve import detect_watermark
from jaxserve.frontends.bodies import EventStream
from jaxserve.frontends.tgi.schemas import closed
from tests.checkpoints import TOKENIZER_SIZE, write_tokenizer
from tests.models.dense import Dense
from tests.references import load_reference
from tests.server.fake_engine import FAIL, HOLD
from tests.server.harness import PATIENCE, Server, eventually, fails
from tests.server.harness import ask as native

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # of the text-generation client

CASE = load_reference("tiny")["cases"][0]
PROMPT = CASE["prompt"]
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}


def hub(server, path="", key="none"):
    return InferenceClient(server.url + path, provider="hf-inference", timeout=PATIENCE, token=key)


def client(server):
    return text_generation.Client(server.url, timeout=PATIENCE)


def post(server, path, inputs="the water", **parameters):
    return server.http(path, {"inputs": inputs, "parameters": parameters})


def events(reply):
    assert reply.status == 200 and reply.headers["Content-Type"].startswith("text/event-stream")
    return [json.loads(event.removeprefix(b"data:")) for event in reply.read().split(b"\n\n")[:-1]]


def test_greedy_text_and_logprobs_are_transformers(tiny_server):
    reply = client(tiny_server).generate(PROMPT, max_new_tokens=32, decoder_input_details=True, top_n_tokens=3)
    details = reply.details
    assert reply.generated_text == CASE["text"] == "".join(token.text for token in details.tokens)
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 32, None)
    assert [token.id for token in details.tokens] == CASE["token_ids"]
    np.testing.assert_allclose([token.logprob for token in details.tokens], CASE["logprobs"], atol=1e-3)

    ids = CASE["prompt_token_ids"]
    logprobs = special.log_softmax(Dense(tiny_server.folder).logits(ids + CASE["token_ids"]), axis=1)
    assert [token.id for token in details.prefill] == ids and details.prefill[0].logprob is None
    assert "".join(token.text for token in details.prefill) == "<s>" + PROMPT
    scored = [token.logprob for token in details.prefill[1:]]
    np.testing.assert_allclose(scored, logprobs[range(len(ids) - 1), ids[1:]], atol=1e-3)
    likeliest = logprobs[len(ids) - 1 : -1].argsort(axis=1)[:, :-4:-1]
    assert [[token.id for token in top] for top in details.top_tokens] == likeliest.tolist()


def test_a_stream_has_one_event_a_token(tiny_server):
    *early, last = hub(tiny_server).text_generation(
        PROMPT, max_new_tokens=32, stream=True, details=True, return_full_text=True
    )
    assert [(event.index, event.token.id) for event in (*early, last)] == list(enumerate(CASE["token_ids"], 1))
    assert all(event.generated_text is event.details is None for event in early)
    assert last.generated_text == PROMPT + CASE["text"]
    assert (last.details.finish_reason, last.details.generated_tokens, last.details.input_length) == ("length", 32, 7)

    async def read():
        stream = text_generation.AsyncClient(tiny_server.url, timeout=PATIENCE).generate_stream(PROMPT, top_n_tokens=2)
        return [[token.id for token in (event.token, *event.top_tokens)] async for event in stream]

    assert [(first, best, len(rest)) for first, best, *rest in asyncio.run(read())] == [
        (token, token, 1) for token in CASE["token_ids"][:20]
    ]


def test_logprobs_are_taken_after_the_samplers(tiny_server):
    settings = {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.5, "frequency_penalty": 2, "max_new_tokens": 8}
    reply = client(tiny_server).generate(PROMPT, top_n_tokens=5, **settings)
    ids, dense = list(CASE["prompt_token_ids"]), Dense(tiny_server.folder)
    for token, top in zip(reply.details.tokens, reply.details.top_tokens, strict=True):
        logits = dense.logits(ids)[-1, :TOKENIZER_SIZE]
        counts = np.bincount(ids, minlength=TOKENIZER_SIZE)
        logits = np.where(counts > 0, np.where(logits < 0, logits * 1.5, logits / 1.5), logits) - 2 * counts / len(ids)
        kept = logits.argsort()[:-4:-1]
        assert [one.id for one in top] == kept.tolist() and token.logprob in [one.logprob for one in top]
        np.testing.assert_allclose([one.logprob for one in top], special.log_softmax(logits[kept] / 0.5), atol=1e-3)
        ids.append(token.id)
    # The seed that was drawn repeats it, also with no details, where another sampler runs.
    settings |= {"seed": reply.details.seed}
    assert hub(tiny_server, "/generate").text_generation(PROMPT, **settings) == reply.generated_text


@pytest.mark.parametrize("setting", [{"do_sample": True}, {"top_p": 0.9}, {"typical_p": 0.5}, {"temperature": 2}])
def test_any_filter_samples(tiny_server, setting):
    reply = client(tiny_server).generate(PROMPT, seed=2**64 - 1, **setting)
    assert reply.details.seed == 2**64 - 1 and not CASE["text"].startswith(reply.generated_text)
    plain = hub(tiny_server, "/generate").text_generation(PROMPT, seed=2**64 - 1, max_new_tokens=20, **setting)
    assert plain == reply.generated_text


def test_the_watermark_can_be_detected(tiny_server):
    for watermark in (True, False):
        reply = client(tiny_server).generate(PROMPT, max_new_tokens=120, temperature=1.5, seed=1, watermark=watermark)
        assert (detect_watermark([token.id for token in reply.details.tokens]).p_value < 1e-4) == watermark


def test_best_of_returns_the_likeliest_and_lists_the_rest(tiny_server):
    reply = client(tiny_server).generate(
        PROMPT, do_sample=True, best_of=2, max_new_tokens=12, decoder_input_details=True, top_n_tokens=2
    )
    (other,) = (details := reply.details).best_of_sequences
    for one in (details, other):
        assert [token.id for token in one.prefill] == CASE["prompt_token_ids"]
        assert [len(top) for top in one.top_tokens] == [2] * one.generated_tokens
    best, rest = (np.mean([token.logprob for token in one.tokens]) for one in (details, other))
    assert best >= rest and details.seed != other.seed
    for seed, text in [(details.seed, reply.generated_text), (other.seed, other.generated_text)]:
        assert client(tiny_server).generate(PROMPT, do_sample=True, seed=seed, max_new_tokens=12).generated_text == text


def test_grammars(tiny_server):
    reply = client(tiny_server).generate(PROMPT, grammar=Grammar(type="regex", value=r"\d{3}"))
    *digits, end = reply.details.tokens
    assert re.fullmatch(r"\d{3}", reply.generated_text) and reply.details.finish_reason == "eos_token"
    assert end.special and end.text in ("</s>", "<|end|>") and reply.details.generated_tokens == len(digits) + 1
    for kind, value in [("json", SCHEMA), ("json_object", json.dumps(SCHEMA)), ("json_schema", {"schema": SCHEMA})]:
        text = hub(tiny_server, "/generate").text_generation(PROMPT, grammar={"type": kind, "value": value})
        assert json.loads(text) in ({"a": True}, {"a": False})


def test_objects_get_only_the_properties_that_they_list():
    def nested(one):
        properties = {"properties": {"items": one}, "b": {"anyOf": [one, True]}, "c": {"const": SCHEMA}}
        return {"properties": properties, "$defs": {"d": {"allOf": [one]}}, "additionalProperties": one}

    shut = SCHEMA | {"additionalProperties": False}
    assert closed(nested(SCHEMA)) == nested(shut) and "additionalProperties" not in SCHEMA
    for extra in ({"required": ["z"]}, {"properties": {}}, {"properties": 3}, {"anyOf": [SCHEMA]}):
        assert closed(SCHEMA | extra) == SCHEMA | extra
    assert closed(joined := {"properties": {"a": {"allOf": [SCHEMA, SCHEMA]}}}) == joined


def test_with_no_length_the_output_ends_where_room_does(tiny_server):
    details = json.load(post(tiny_server, "/generate", " the" * 600, truncate=509, details=True))["details"]
    assert (details["finish_reason"], details["generated_tokens"]) == ("length", 3)


@pytest.mark.parametrize(
    ("inputs", "parameters", "text", "tokens", "reason"),
    [
        (" the water is", {"stop": ["e water"]}, " the water", 3, "stop_sequence"),
        (" the water is", {"stop": [" wat"]}, " the water is the", 6, "length"),  # it ends inside a token
        (" the water is", {"stop": ["<s>"]}, "", 1, "stop_sequence"),
        (" the water is", {"stop": [" is"], "max_new_tokens": 4}, " the water is", 4, "length"),
        (" the</s> is", {}, " the", 3, "eos_token"),
        (" the</s> is", {"max_new_tokens": 3}, " the", 3, "length"),
        (" the water is", {"truncate": 2}, " water is" * 3, 6, "length"),
    ],
)
def test_endings(echo_server, inputs, parameters, text, tokens, reason):
    parameters = {"max_new_tokens": 6, "details": True} | parameters
    whole = json.load(post(echo_server, "/generate", inputs, **parameters))
    *_, last = streamed = events(post(echo_server, "/generate_stream", inputs, **parameters))
    for reply in (whole, last):
        details = reply["details"]
        assert (reply["generated_text"], details["generated_tokens"], details["finish_reason"]) == (
            text,
            tokens,
            reason,
        )
    assert whole["details"]["tokens"] == [event["token"] for event in streamed]


def test_a_token_has_no_text_until_its_character_is_whole(echo_server):
    texts = list(hub(echo_server).text_generation("é\u2028", max_new_tokens=6, stream=True))
    assert texts == ["<s>", "", "é", "", "", "\u2028"]


def test_a_silent_stream_gets_comments_that_clients_pass_over():
    event = {"index": 1, "token": {"id": 5, "text": "a", "logprob": 0, "special": False}}

    async def main():
        async def handler(request):
            async with EventStream(request, str, heartbeat=0.01) as out:
                for _ in range(2):
                    size = request.writer.output_size
                    while request.writer.output_size == size:
                        await asyncio.sleep(0.01)
                    await out.send(event)
            return out.response

        app = web.Application()
        app.router.add_post("/", handler)
        async with asyncio.timeout(PATIENCE), test_utils.TestClient(test_utils.TestServer(app)) as session:
            assert re.fullmatch(r"((:\n\n)+data: .*\n\n){2}", await (await session.post("/")).text())
            url = str(session.make_url("/"))
            older = [one.token.text async for one in text_generation.AsyncClient(url).generate_stream("a")]
            stream = InferenceClient(url, provider="hf-inference", token="none").text_generation
            assert older == await asyncio.to_thread(lambda: list(stream("a", stream=True))) == ["a", "a"]

    asyncio.run(main())


def test_the_shapes_of_replies(echo_server):
    token = {"id": 0, "text": "<s>", "logprob": -8.0, "special": True}
    assert json.load(post(echo_server, "/generate", max_new_tokens=1)) == {"generated_text": ""}
    assert json.load(post(echo_server, "/generate", max_new_tokens=1, details=True, unknown=1))["details"] == {
        "finish_reason": "length",
        "generated_tokens": 1,
        "seed": None,
        "prefill": [],
        "tokens": [token],
    }
    assert events(post(echo_server, "/generate_stream", max_new_tokens=1)) == [
        {"index": 1, "token": token, "generated_text": "", "details": None}
    ]
    for path in ("/", "/invocations"):
        assert json.load(post(echo_server, path, " a", max_new_tokens=2)) == [{"generated_text": " a a"}]
        assert json.load(post(echo_server, path, " a", max_new_tokens=2, return_full_text=False))[0] == {
            "generated_text": " a"
        }


def test_with_no_parameters_it_samples(tiny_server):
    body = {"inputs": " the" * 490}
    sampled = {json.load(tiny_server.http("/generate", body))["generated_text"] for _ in range(2)}
    assert len(sampled) == 2


def test_headers(echo_server):
    headers = post(echo_server, "/generate", " the water", max_new_tokens=5).headers
    assert [headers[f"x-{name}"] for name in ("compute-characters", "prompt-tokens", "generated-tokens")] == [
        "10",
        "3",
        "5",
    ]
    total, *parts = (int(headers[f"x-{name}-time"]) for name in ("total", "validation", "queue", "inference"))
    assert total >= sum(parts) and min(parts) >= 0 and int(headers["x-time-per-token"]) == parts[-1] // 5
    assert float(headers["x-compute-time"]) == pytest.approx(total / 1000, abs=0.0011) and headers["x-compute-type"]


def test_info_and_tokenizing(echo_server):
    info = hub(echo_server).get_endpoint_info()
    assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == ("tiny", 99999, 100000)
    assert len(info) == 14 and hub(echo_server).health_check()
    spans = [
        (token["text"], token["start"], token["stop"]) for token in json.load(post(echo_server, "/tokenize", "é the"))
    ]
    assert spans == [("", 0, 0), ("é", 0, 1), ("é", 0, 1), (" the", 1, 5)]
    assert len(json.load(post(echo_server, "/tokenize", " the" * 5000))) == 5001
    chat = json.load(echo_server.http("/chat_tokenize", {"messages": [{"role": "user", "content": "hi"}]}))
    assert chat["templated_text"] == "<s>user: hi<|end|>\nassistant:"
    assert "".join(token["text"] for token in chat["tokenize_response"]) == chat["templated_text"]
    refusal = echo_server.http("/chat_tokenize", {"messages": [{"role": "judge", "content": "hi"}]})
    assert (refusal.status, json.load(refusal)["error_type"]) == (422, "template_error")


def test_chat_and_vertex(tiny_server):
    messages = [{"role": "user", "content": "Hello"}]
    chat = hub(tiny_server).chat_completion(messages, model="tgi", max_tokens=5, temperature=0)
    older = client(tiny_server).chat([Message(**messages[0])], max_tokens=5, temperature=0)
    assert older.choices[0].message.content == chat.choices[0].message.content
    instances = [
        {"inputs": PROMPT, "parameters": {"max_new_tokens": 32}},
        {"messages": messages, "max_tokens": 5, "temperature": 0},
    ]
    predictions = json.load(tiny_server.http("/vertex", {"instances": instances}))["predictions"]
    assert predictions == [CASE["text"], chat.choices[0].message.content]
    for bad in ([], instances * 513, [{}], [{"inputs": ""}], [instances[1] | {"tools": []}]):
        assert tiny_server.http("/vertex", {"instances": bad}).status == 422


@pytest.mark.parametrize(
    ("field", "parameters"),
    [
        *(("temperature", {"temperature": value}) for value in (0, -1, 1e300)),
        *((name, {name: value}) for name in ("top_p", "typical_p") for value in (0, 1.0)),
        *((name, {name: 0}) for name in ("repetition_penalty", "top_k", "max_new_tokens", "truncate", "best_of")),
        *(("seed", {"seed": value}) for value in (-1, 2**64)),
        *((name, {name: 2**32}) for name in ("top_k", "max_new_tokens")),
        ("frequency_penalty", {"frequency_penalty": 2.5}),
        ("truncate", {"truncate": 100000}),
        ("top_n_tokens", {"top_n_tokens": 6}),
        ("best_of", {"best_of": 3, "do_sample": True}),
        ("best_of", {"best_of": 2}),
        ("best_of", {"best_of": 2, "do_sample": True, "seed": 0}),
        *(("stop", {"stop": value}) for value in (list("abcde"), [""], ["a" * 1025])),
        ("adapter_id", {"adapter_id": "mine"}),
        ("grammar", {"grammar": {"type": "regex", "value": "("}}),
        *(("grammar", {"grammar": {"type": "json", "value": value}}) for value in ({"type": "string"}, "{", 3)),
        ("inputs", {"inputs": ""}),
        ("inputs", {"inputs": " the" * 99999}),
        ("inputs", {"inputs": "?" * 3_000_000}),
        ("max_new_tokens", {"inputs": " the" * 99000, "max_new_tokens": 5000}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validation_names_the_field(echo_server, field, parameters):
    reply = post(echo_server, "/generate", **parameters)
    (event,) = events(post(echo_server, "/generate_stream", **parameters))
    assert reply.status == 422
    for body in (json.load(reply), event):
        assert body["error"].startswith("Input validation error: ") and f"`{field}`" in body["error"]
        assert body["error_type"] == "validation"


def test_metrics_count_what_the_client_saw(echo_server):
    before = echo_server.metrics()
    assert post(echo_server, "/generate", " the water", stop=[" water"]).headers["x-generated-tokens"] == "3"
    held = post(echo_server, "/generate_stream", seed=HOLD)
    assert held.readline().startswith(b"data:")
    held.close()
    dropped = 'tgi_request_failure{err="dropped"}'
    after = eventually(lambda: (now := echo_server.metrics())[dropped] > before[dropped] and now)
    wanted = {dropped: 1, "tgi_request_count": 2, "tgi_request_success": 1, "tgi_request_generated_tokens_sum": 3}
    assert {name: after[name] - before[name] for name in wanted} == wanted


def test_only_the_first_1024_new_tokens_must_fit(echo_server):
    reply = post(echo_server, "/generate", " the" * 98975, max_new_tokens=2**32 - 1, top_k=2**32 - 1)
    assert reply.headers["x-generated-tokens"] == "1024"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"inputs": 1}',
        b'{"inputs": "\\ud800"}',
        b'{"inputs": "a", "parameters": {"top_p": NaN}}',
        b"[" * 999,
    ],
    ids=range(6),
)
def test_a_malformed_body(echo_server, body):
    for path in ("/", "/generate", "/generate_stream", "/chat_tokenize", "/vertex"):
        reply = echo_server.http(path, body)
        assert (reply.status, json.load(reply)["error_type"]) == (422, "validation")


def test_the_clients_raise_their_own_errors(echo_server):
    with pytest.raises(ValidationError, match="`top_p`"):
        hub(echo_server).text_generation("a", top_p=1.0)
    with pytest.raises(ValidationError, match="`decoder_input_details`"):
        list(hub(echo_server).text_generation("a", stream=True, details=True, decoder_input_details=True))
    with pytest.raises(text_generation.errors.ValidationError, match="`stop`"):
        list(client(echo_server).generate_stream("a", stop_sequences=list("abcde")))
    assert post(echo_server, "/generate", seed=FAIL).status == 424
    stream = hub(echo_server).text_generation("a", seed=FAIL, stream=True)
    assert next(stream) == "<s>"
    with pytest.raises(GenerationError, match="NaN"):
        next(stream)


def test_flags_the_key_overload_and_hanging_up(tmp_path):
    flags = "--max-input-tokens=4", "--max-best-of=3", "--disable-grammar-support", "--max-request-bytes=999"
    flags += "--max-num-seqs=1", "--max-queued-requests=1", "--api-key=k", "--max-client-batch-size=1"
    with Server(write_tokenizer(tmp_path), *flags) as server:
        key = {"Authorization": "Bearer k"}

        def ask(path, inputs="a", **parameters):
            return server.http(path, {"inputs": inputs, "parameters": {"max_new_tokens": 3} | parameters}, headers=key)

        refusal = post(server.ready(), "/generate")
        assert (refusal.status, refusal.read(), server.http("/info").status) == (401, b"", 401)
        assert hub(server, key="k").get_endpoint_info()["max_best_of"] == 3
        assert "less than 4 tokens. Given: 5" in json.load(ask("/generate", "abcd"))["error"]
        assert "--disable-grammar-support" in json.load(ask("/", grammar={"type": "regex", "value": "a"}))["error"]
        for path, body, cause in [
            ("/v1/completions", {"prompt": "abcd"}, "--max-input-tokens is 4"),
            ("/v1/completions", {"prompt": "a", "guided_regex": "a"}, "--disable-grammar-support"),
            ("/v1/completions", {"prompt": ["a", "b"]}, "at most 1"),
            ("/vertex", {"instances": [{"inputs": "a"}] * 2}, "1 to 1 entries"),
        ]:
            assert cause in server.http(path, body, headers=key).read().decode()
        with fails("INVALID_ARGUMENT", "--max-input-tokens is 4"):
            server.stub.Generate(native([5] * 5), metadata=[("authorization", "Bearer k")])
        assert ask("/generate", "abc").status == 200
        assert ask("/generate", "a" * 1000).status == 413
        assert ask("/generate", best_of=3, do_sample=True).status == 429  # and the two that had begun are cancelled

        held = ask("/generate_stream", seed=HOLD)
        assert held.readline().startswith(b"data:")
        waiting = ask("/generate_stream", seed=HOLD)
        refusal = eventually(lambda: (reply := ask("/tokenize")).status == 429 and reply)
        assert json.load(refusal)["error_type"] == "overloaded"
        held.close()
        waiting.close()
        eventually(lambda: ask("/generate").status == 200)
