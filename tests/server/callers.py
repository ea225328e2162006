"""A call by each protocol's own client, whole and streamed. Each gives its text, or raises what its client does."""

import json

import openai
import text_generation
import tritonclient.http

from jaxserve.v1.inference_pb2_grpc import InferenceStub
from tests.frontends.triton import client as triton
from tests.server.harness import PATIENCE, ask

TOKENS = 4


def _native(server, prompt, seed):
    return InferenceStub(server.connect()), ask(prompt, seed=seed, max_tokens=TOKENS, temperature=0)


def native(server, prompt, seed):
    stub, request = _native(server, prompt, seed)
    return stub.Generate(request, timeout=PATIENCE).outputs[0].text


def native_stream(server, prompt, seed):
    stub, request = _native(server, prompt, seed)
    return "".join(part.outputs[0].text for part in stub.GenerateStream(request, timeout=PATIENCE))


def _openai(server, seed):
    if not hasattr(server, "openai"):  # a client takes long to make
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=PATIENCE)
        server.openai = server.resources.enter_context(client)
    return server.openai, {"model": str(server.folder), "seed": seed, "max_tokens": TOKENS, "temperature": 0}


def completion(server, prompt, seed):
    client, asked = _openai(server, seed)
    return client.completions.create(prompt=prompt, **asked).choices[0].text


def completion_stream(server, prompt, seed):
    client, asked = _openai(server, seed)
    return "".join(chunk.choices[0].text for chunk in client.completions.create(prompt=prompt, stream=True, **asked))


def chat(server, prompt, seed):
    client, asked = _openai(server, seed)
    return (
        client.chat.completions.create(messages=[{"role": "user", "content": prompt}], **asked)
        .choices[0]
        .message.content
    )


def chat_stream(server, prompt, seed):
    client, asked = _openai(server, seed)
    chunks = client.chat.completions.create(messages=[{"role": "user", "content": prompt}], stream=True, **asked)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def tgi(server, prompt, seed):
    client = text_generation.Client(server.url, timeout=PATIENCE)
    return client.generate(prompt, max_new_tokens=TOKENS, seed=seed).generated_text


def tgi_stream(server, prompt, seed):
    client = text_generation.Client(server.url, timeout=PATIENCE)
    return "".join(event.token.text for event in client.generate_stream(prompt, max_new_tokens=TOKENS, seed=seed))


def _inputs(prompt, seed):
    return {"text_input": prompt, "max_tokens": TOKENS, "seed": seed, "exclude_input_in_output": True}


def triton_grpc(server, prompt, seed):
    return "".join(triton.texts(triton.infer(server, "ensemble", **_inputs(prompt, seed))))


def triton_grpc_stream(server, prompt, seed):
    responses = triton.streamed(server, "ensemble", **_inputs(prompt, seed), stream=True)
    return "".join(text for response in responses for text in triton.texts(response))


def triton_http(server, prompt, seed):
    with triton.http_client(server) as client:
        result = client.infer("ensemble", triton.tensors(_inputs(prompt, seed), tritonclient.http))
    return "".join(triton.texts(triton.read(result)))


def triton_http_stream(server, prompt, seed):
    """tritonclient lacks this route."""
    body = server.http("/v2/models/ensemble/generate_stream", _inputs(prompt, seed) | {"stream": True}).read()
    *events, last = [json.loads(event.removeprefix(b"data:")) for event in body.split(b"\n\n") if event]
    texts = [event["text_output"] for event in events]
    if "error" in last:
        raise RuntimeError(last["error"])
    return "".join([*texts, last["text_output"]])


CALLERS = (
    *(native, native_stream, completion, completion_stream, chat, chat_stream, tgi, tgi_stream),
    *(triton_grpc, triton_grpc_stream, triton_http, triton_http_stream),
)
