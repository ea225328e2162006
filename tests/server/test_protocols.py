"""One server gives transformers' greedy text to every protocol's own client, whole and streamed, all at once."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import text_generation
import tritonclient.grpc
import tritonclient.http
from huggingface_hub import InferenceClient

from tests.references import load_reference
from tests.server.harness import PATIENCE, ask

TOKENS = 32


def native(server, prompt):
    request = ask(prompt, max_tokens=TOKENS, temperature=0)
    yield server.stub.Generate(request).outputs[0].text
    yield "".join(part.outputs[0].text for part in server.stub.GenerateStream(request))


def by_openai(server, prompt):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        asked = {"model": "tiny", "prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
        yield client.completions.create(**asked).choices[0].text
        yield "".join(chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True))


def by_huggingface_hub(server, prompt):
    client, asked = (
        InferenceClient(server.url),
        {"max_new_tokens": TOKENS, "do_sample": False, "return_full_text": False},
    )
    yield client.text_generation(prompt, **asked)
    yield "".join(client.text_generation(prompt, **asked, stream=True))


def by_text_generation(server, prompt):
    client = text_generation.Client(server.url, timeout=PATIENCE)
    yield client.generate(prompt, max_new_tokens=TOKENS).generated_text
    yield "".join(event.token.text for event in client.generate_stream(prompt, max_new_tokens=TOKENS))


def tensors(module, prompt, **switches):
    values = {"text_input": (prompt, "BYTES", object), "max_tokens": (TOKENS, "INT32", np.int32)}
    values |= {name: (on, "BOOL", bool) for name, on in {"exclude_input_in_output": True, **switches}.items()}
    return [
        module.InferInput(name, [1, 1], kind).set_data_from_numpy(np.array([[value]], dtype))
        for name, (value, kind, dtype) in values.items()
    ]


def text_output(result):
    return b"".join(result.as_numpy("text_output").ravel()).decode()


def by_triton_grpc(server, prompt):
    with tritonclient.grpc.InferenceServerClient(server.address) as client:
        yield text_output(client.infer("ensemble", tensors(tritonclient.grpc, prompt)))
        results = queue.SimpleQueue()
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer("tensorrt_llm_bls", tensors(tritonclient.grpc, prompt, stream=True))
        yield "".join(text_output(results.get(timeout=PATIENCE)) for _ in range(TOKENS))


def by_triton_http(server, prompt):
    with tritonclient.http.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield text_output(client.infer("ensemble", tensors(tritonclient.http, prompt)))
    asked = {"text_input": prompt, "max_tokens": TOKENS, "stream": True}
    events = server.http("/v2/models/ensemble/generate_stream", asked).read().split(b"\n\n")[:-1]
    yield "".join(json.loads(event.removeprefix(b"data:"))["text_output"] for event in events)


def test_the_same_greedy_text_through_every_protocol(tiny_server):
    clients = native, by_openai, by_huggingface_hub, by_text_generation, by_triton_grpc, by_triton_http
    for case in load_reference("tiny")["cases"][:2]:
        with ThreadPoolExecutor(len(clients)) as pool:
            texts = {client.__name__: pool.submit(list, client(tiny_server, case["prompt"])) for client in clients}
        assert {name: text.result() for name, text in texts.items()} == {name: [case["text"]] * 2 for name in texts}
    assert tiny_server.stats().compiles_since_ready == 0
