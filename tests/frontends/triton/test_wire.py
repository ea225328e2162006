"""KServe's protocol over both transports, on the engine that repeats each prompt."""

import contextlib
import json

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub
from tritonclient.utils import InferenceServerException

from jaxserve.frontends.triton.models import standard_catalogue
from tests.frontends.triton.client import (
    array,
    conversation,
    grpc_client,
    http_client,
    infer,
    read,
    streamed,
    tensors,
    texts,
)
from tests.server.fake_engine import FAIL, HOLD
from tests.server.harness import PATIENCE, eventually, fails

MODELS = ["ensemble", "postprocessing", "preprocessing", "tensorrt_llm", "tensorrt_llm_bls"]
IDS = {"input_ids": [5, 6, 7], "input_lengths": 3, "request_output_len": 4}
TEXT = {"text_input": "é the", "max_tokens": 4, "exclude_input_in_output": True}  # BOS, two bytes and a word


def post(server, path, body, **options):
    reply = server.http(f"/v2/models/{path}", body, **options)
    return reply.status, json.load(reply)


def events(server, path, body):
    text = server.http(f"/v2/models/{path}/generate_stream", body).read().decode()
    return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-1]]


def test_both_transports_describe_the_same_models(echo_server):
    with grpc_client(echo_server) as rpc, http_client(echo_server) as web:
        for client in (rpc, web):
            assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("ensemble", "1")
            assert not client.is_model_ready("ensemble", "2") and not client.is_model_ready("other")
            with pytest.raises(InferenceServerException, match="unknown model: 'other'"):
                client.get_model_metadata("other")
            for lacking in (client.load_model, client.get_trace_settings):
                with pytest.raises(InferenceServerException, match=r"501|UNIMPLEMENTED"):
                    lacking("ensemble")
        assert "binary_tensor_data" in web.get_server_metadata()["extensions"]
        assert rpc.get_server_metadata(as_json=True) == web.get_server_metadata()
        index = [{"name": name, "version": "1", "state": "READY"} for name in MODELS]
        assert rpc.get_model_repository_index(as_json=True)["models"] == web.get_model_repository_index() == index
        for name in MODELS:
            shown, listed = rpc.get_model_metadata(name), web.get_model_metadata(name, "1")
            assert [dict(name=one.name, datatype=one.datatype, shape=one.shape) for one in shown.inputs] == listed[
                "inputs"
            ]
            config = rpc.get_model_config(name).config
            assert [one["dims"] for one in web.get_model_config(name)["output"]] == [one.dims for one in config.output]
        assert {"name": "stop_words", "datatype": "BYTES", "shape": [-1, -1]} in listed["inputs"]
        steps = web.get_model_config("ensemble")["ensemble_scheduling"]["step"]  # as perf_analyzer reads them
        assert [step["model_version"] for step in steps if web.is_model_ready(step["model_name"])] == [-1] * 3
        first = web.get_model_config("ensemble")["input"][0]
        assert (first["name"], first["data_type"], first["optional"]) == ("text_input", "TYPE_STRING", False)


def test_an_ensembles_calls_are_counted_under_its_engine_too(echo_server):
    def counts(client):
        return {
            one["name"]: np.array(
                [int(one.get(name, 0)) for name in ("inference_count", "execution_count")]
                + [int(one["inference_stats"][name].get("count", 0)) for name in ("success", "fail")]
            )
            for one in client["model_stats"]
        }

    with grpc_client(echo_server) as rpc, http_client(echo_server) as web:
        before, metrics = counts(web.get_inference_statistics()), echo_server.metrics()
        infer(echo_server, "ensemble", text_input=np.array([["a"], ["b"]], object), max_tokens=np.int32([[2], [3]]))
        assert post(echo_server, "ensemble/generate", {})[0] == 400
        after = counts(rpc.get_inference_statistics(as_json=True))
        (own,) = web.get_inference_statistics("ensemble", "1")["model_stats"]
    grown = {name: (after[name] - before[name]).tolist() for name in MODELS}
    assert grown == dict.fromkeys(MODELS, [0] * 4) | {"ensemble": [2, 1, 1, 1], "tensorrt_llm": [2, 1, 1, 0]}
    assert own["inference_stats"]["success"]["ns"] > own["inference_stats"]["compute_infer"]["ns"] > 0
    name = 'nv_inference_first_response_histogram_ms_count{model="ensemble",version="1"}'
    assert echo_server.metrics()[name] - metrics[name] == 1


@pytest.mark.parametrize("binary", [False, True])
def test_infer_over_http_in_json_and_in_binary(echo_server, binary):
    asked = tensors(TEXT | {"return_log_probs": True, "seed": 2**63 - 1}, tritonclient.http, binary_data=binary)
    wanted = [tritonclient.http.InferRequestedOutput(name, binary) for name in ("text_output", "batch_index")]
    wanted.append(tritonclient.http.InferRequestedOutput("output_log_probs", not binary))
    with http_client(echo_server) as client:
        result = client.infer("ensemble", asked, "1", wanted, "mine", request_compression_algorithm="gzip")
        assert set(read(client.infer("ensemble", asked))) == {"text_output", "cum_log_probs", "output_log_probs"}
    outputs, reply = read(result), result.get_response()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("mine", "ensemble", "1")
    assert ["data" in one for one in reply["outputs"]] == [not binary, not binary, binary]
    assert texts(outputs) == ["é the"] and outputs["batch_index"].tolist() == [[0]]
    assert outputs["output_log_probs"].dtype == np.float32 and outputs["output_log_probs"].tolist() == [[[-8] * 4]]


def test_typed_contents_nested_data_and_an_older_clients_types(echo_server):
    inputs = [
        {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "contents": {"bytes_contents": [b" the"]}},
        {"name": "max_tokens", "datatype": "UINT32", "shape": [1, 1], "contents": {"uint_contents": [2]}},
    ]
    stub = GRPCInferenceServiceStub(echo_server.channel)
    reply = stub.ModelInfer(pb.ModelInferRequest(model_name="ensemble", inputs=inputs))
    assert list(reply.raw_output_contents) == [b"\x08\0\0\0 the the"]
    for one, data in zip(inputs, ([[" the"]], [[2]]), strict=True):
        one["data"] = data
        del one["contents"]
    assert post(echo_server, "ensemble/infer", {"inputs": inputs})[1]["outputs"][0]["data"] == [" the the"]


def test_generate_takes_and_gives_flat_objects(echo_server):
    asked = {"id": "7", "text_input": " the", "bad_words": "", "stop_words": [], "top_p": None, "user": "any"}
    assert post(echo_server, "ensemble/versions/1/generate", asked | {"parameters": {"max_tokens": 2}}) == (
        200,
        {"id": "7", "model_name": "ensemble", "model_version": "1", "text_output": " the the"},
    )
    batch = {"text_input": ["a", "b"], "max_tokens": [2, 4]}
    assert post(echo_server, "ensemble/generate", batch)[1]["text_output"] == ["aa", "bbb"]
    assert sorted((one["batch_index"], one["text_output"]) for one in events(echo_server, "ensemble", batch)) == [
        (0, "aa"),
        (1, "bbb"),
    ]
    reply = post(echo_server, "tensorrt_llm/generate", IDS | {"stop_words_list": [5, 6, 2, -1]})[1]
    assert (reply["output_ids"], reply["sequence_length"]) == ([5, 6, 7, 5, 6], 5)


def test_a_stream_has_an_event_for_each_token_and_whole_characters(echo_server):
    asked, pieces = TEXT | {"stream": True, "max_tokens": 400}, ["", "", "é", " the"] * 100
    assert [one["text_output"] for one in events(echo_server, "tensorrt_llm_bls", asked)] == pieces
    assert [texts(one)[0] for one in streamed(echo_server, "ensemble", **asked)] == pieces
    ended = streamed(echo_server, "tensorrt_llm", **IDS, streaming=True, end_id=7)
    assert [one["output_ids"].tolist() for one in ended] == [[[[5]]], [[[6]]], [[[]]]]
    last = {"TOKENS_BATCH": ended[-1]["output_ids"], "SEQUENCE_LENGTH": ended[-1]["sequence_length"]}
    assert texts(infer(echo_server, "postprocessing", **last), "OUTPUT") == [""]


def test_one_stream_carries_many_calls_and_outlives_their_errors(echo_server):
    with conversation(echo_server) as talk:
        talk.send("other", "lost", **IDS)
        assert "unknown model" in str(talk.next())
        talk.send("tensorrt_llm", **IDS, streaming=True, seed=FAIL)
        assert read(talk.next())["output_ids"].item() == 5 and "the logits were NaN" in str(talk.next())
        for number in range(10, 50):
            talk.send("tensorrt_llm", str(number), **IDS | {"input_ids": [number] * 3}, streaming=True)
        got = {name: [one["output_ids"].item() for one in parts] for name, parts in talk.until_final(40).items()}
    assert got == {str(number): [number] * 4 for number in range(10, 50)}
    late = events(echo_server, "tensorrt_llm", IDS | {"streaming": True, "seed": FAIL})
    assert [late[0]["output_ids"], late[1]] == [5, {"error": "the logits were NaN"}]


def request(model="tensorrt_llm", **values):
    given = tensors(values)
    inputs = [{"name": one.name(), "datatype": one.datatype(), "shape": one.shape()} for one in given]
    return pb.ModelInferRequest(
        model_name=model, inputs=inputs, raw_input_contents=[one._get_content() for one in given]
    )


def test_a_stream_that_is_closed_or_broken_first_finishes_its_calls(echo_server):
    stub, asked = GRPCInferenceServiceStub(echo_server.channel), request(**IDS, streaming=True)
    assert len(list(stub.ModelStreamInfer(iter([asked, asked])))) == 8
    raw = echo_server.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    replies = raw(iter([asked.SerializeToString(), b"\xff"]), timeout=PATIENCE)
    assert len([next(replies) for _ in range(4)]) == 4
    with fails("INVALID_ARGUMENT", "not a inference.ModelInferRequest"):
        next(replies)


def test_an_error_ends_the_stream_of_a_client_that_asks_for_that(echo_server):
    with conversation(echo_server, headers={"triton_grpc_error": "true"}) as talk:
        talk.send("tensorrt_llm", **IDS, streaming=True, seed=HOLD)
        assert read(talk.next())
        talk.send("other", **IDS)
        assert talk.next().status() == "StatusCode.NOT_FOUND"
        echo_server.wait_until_idle()


def test_stop_ends_the_calls_with_its_id_and_no_other(echo_server):
    with conversation(echo_server) as talk:
        talk.send("tensorrt_llm", "a", **IDS, seed=HOLD, exclude_input_in_output=True)
        talk.send("tensorrt_llm", "b", **IDS, seed=HOLD, streaming=True)
        assert talk.next().get_response().id == "b"
        talk.send("tensorrt_llm", "a", input_ids=[0], input_lengths=0, request_output_len=0, stop=True)
        answers = sorted(talk.until_final(2)["a"], key=len)
        assert answers[0] == {} and answers[1]["output_ids"].tolist() == [[[5]]]
        assert echo_server.stats().running_requests == 1
        assert post(echo_server, "tensorrt_llm/generate", {"id": "b", "stop": True})[0] == 200
        assert [one["sequence_length"].item() for one in talk.until_final()["b"]] == [0]
        talk.send("tensorrt_llm", "c", **IDS, seed=HOLD, num_return_sequences=1, stop_words_list=[[9], [1]])
        talk.send("tensorrt_llm", "c", stop=True)  # before its call has reached the engine
        assert len(talk.until_final(2)["c"]) == 2


@pytest.mark.parametrize("unary", [False, True])
def test_a_cancelled_rpc_frees_its_pages_and_is_counted(echo_server, unary):
    name = 'nv_inference_request_failure{model="tensorrt_llm",reason="CANCELED",version="1"}'
    stub, before = GRPCInferenceServiceStub(echo_server.channel), echo_server.metrics()[name]
    asked = request(**{key: array(key, one).repeat(2, 0) for key, one in (IDS | {"seed": HOLD}).items()})
    call = stub.ModelInfer.future(asked) if unary else stub.ModelStreamInfer(iter([asked]))
    eventually(lambda: echo_server.stats().running_requests == 2)
    call.cancel()
    echo_server.wait_until_idle()
    assert eventually(lambda: echo_server.metrics()[name] - before) == 1


@pytest.mark.parametrize(
    ("model", "values", "cause"),
    [
        ("ensemble", {"text_input": np.array([[b"\xed\xa0\x80"]], object)}, "'text_input' must be UTF-8"),
        ("ensemble", {"text_input": np.array(["a"], object)}, r"shape of input 'text_input' must be \[-1, 1\]"),
        ("ensemble", {"max_tokens": 1.0}, "datatype of input 'max_tokens' must be INT32"),
        ("ensemble", {"max_tokens": np.int32([[1], [2]])}, "one batch size, got 1 and 2"),
        ("ensemble", {"max_tokens": np.zeros((1, 1), np.int32)}, "max_tokens must be an integer from 1"),
        ("ensemble", {"stream": True}, "stream is true, but this call has one response"),
        ("ensemble", {"seed": 1, "random_seed": 2}, "'seed' and 'random_seed' give the same thing twice"),
        ("ensemble", {"top_q": 1}, "unexpected inference input 'top_q'"),
        ("ensemble", {"top_p": float("nan")}, "top_p must be a finite number"),
        ("ensemble", {"draft_acceptance_threshold": 1.0}, "UNIMPLEMENTED.*no threshold"),
        ("ensemble", {"guided_decoding_guide": "a"}, "guided_decoding_guide_type must be one of"),
        ("ensemble", {"beam_width": 2, "stop_words": ["abc"]}, "each stop word must be one token"),
        ("ensemble", {"beam_width": 65}, "beam_width must be an integer from 1 to 64"),
        ("tensorrt_llm_bls", {"num_draft_tokens": 2}, "needs a draft model"),
        ("tensorrt_llm", {"input_lengths": 4}, "input_lengths must be an integer from 1 to 3"),
        ("tensorrt_llm", {"input_ids": [5, -1, 7]}, "each of input_ids"),
        ("tensorrt_llm", {"embedding_bias": [0.0] * 513}, "embedding_bias must be the vocabulary's, 512"),
        ("tensorrt_llm", {"embedding_bias": [float("nan")] * 512}, "may not be NaN"),
        ("tensorrt_llm", {"stop_words_list": [[5, 6], [3, -1]]}, "second row of stop_words_list"),
        ("tensorrt_llm", {"bad_words_list": [[512], [1]]}, "each token id of bad_words_list"),
        ("tensorrt_llm", {"draft_input_ids": [5], "draft_logits": [[0.0] * 9]}, "must have 512 entries"),
        ("tensorrt_llm", {"lookahead_ngram_size": 3}, "decoding_mode is lookahead"),
        ("tensorrt_llm", {"stop": True}, "needs the id"),
        # The caller's own names, whichever layer refuses.
        ("tensorrt_llm", {"request_output_len": 0}, "] request_output_len must be"),
        ("tensorrt_llm", {"min_length": -1}, "] min_length must be"),
        ("tensorrt_llm", {"streaming": True}, "] streaming is true"),
        ("tensorrt_llm", {"beam_width": 2, "len_penalty": 99.0}, "] len_penalty must be"),
        ("tensorrt_llm", {"runtime_top_p": 1.0, "runtime_top_p_decay": 2.0}, "] runtime_top_p_decay must be"),
        ("tensorrt_llm", {"draft_input_ids": [512]}, "each token id of draft_input_ids"),
        ("ensemble", {"text_input": "a" * 100_000}, "] text_input has 100001 tokens"),
        ("tensorrt_llm", {"guided_decoding_guide_type": "top_p_min"}, "got 'top_p_min'"),
        ("tensorrt_llm", {"input_ids": [5] * 9000, "input_lengths": 9000, "num_return_sequences": 500}, "repeat"),
        ("preprocessing", {"QUERY": "a", "STOP_WORDS_DICT": ["a" * 2000]}, "each of STOP_WORDS_DICT"),
        ("postprocessing", {"TOKENS_BATCH": [[5]], "SEQUENCE_LENGTH": [2]}, "each of SEQUENCE_LENGTH"),
        ("postprocessing", {"TOKENS_BATCH": [[5]], "SEQUENCE_LENGTH": [1, 1]}, "number of beams"),
        ("preprocessing", {"REQUEST_OUTPUT_LEN": 1}, "needs the input 'QUERY'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(echo_server, model, values, cause):
    usual = {} if model.endswith("processing") else IDS if model == "tensorrt_llm" else TEXT
    with pytest.raises(InferenceServerException, match=cause) as caught:
        infer(echo_server, model, **usual | values)
    assert caught.value.status() in ("StatusCode.INVALID_ARGUMENT", "StatusCode.UNIMPLEMENTED")


@pytest.mark.parametrize(
    ("datatype", "shape", "data"),
    [
        ("INT32", [1, 3], bytes(11)),
        ("INT32", [1, 3], bytes(16)),
        ("INT32", [-1, -3], bytes(12)),
        ("INT32", [2**62, 4], b""),
        ("INT32", [0, 2**62], b""),
        ("INT32", [1] * 70, bytes(4)),
        ("INT3", [1, 1], bytes(4)),
        ("BYTES", [1, 1], b"\xff\xff\xff\xffa"),
        ("BYTES", [1, 1], b"\1\0\0\0ab"),
        ("BYTES", [1, 2], b"\1\0\0\0a\0\0"),
        ("BYTES", [1, 2**20], b""),
    ],
)
def test_a_shape_that_disagrees_with_its_bytes(echo_server, datatype, shape, data):
    model, name = ("ensemble", "stop_words") if datatype == "BYTES" else ("tensorrt_llm", "input_ids")
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    asked = pb.ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=[data])
    with fails("INVALID_ARGUMENT", f"input '{name}' (is|must)"):
        GRPCInferenceServiceStub(echo_server.channel).ModelInfer(asked)
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]}).encode()
    status, reply = post(
        echo_server, f"{model}/infer", head + data, headers={"Inference-Header-Content-Length": len(head)}
    )
    assert status == 400 and f"input '{name}'" in reply["error"]


def test_each_fault_of_an_http_call_has_its_status(echo_server):
    def status(inputs, tail=b"", length=None, **fields):
        head = json.dumps({"inputs": inputs, **fields}).encode()
        headers = {"Inference-Header-Content-Length": len(head) if length is None else length}
        code, reply = post(echo_server, "preprocessing/infer", head + tail, headers=headers)
        assert code == 200 or list(reply) == ["error"]
        return code

    bare = {"name": "QUERY", "datatype": "BYTES", "shape": [1, 1]}
    good, binary = bare | {"data": ["a"]}, bare | {"parameters": {"binary_data_size": 5}}
    assert status([good]) == status([binary], b"\1\0\0\0a") == 200
    assert {status([binary], b"\1\0\0\0"), status([good], b"a"), status([bare]), status([good, good])} == {400}
    assert {status([good], length=length) for length in (0, -1, 10**6, "a", "9" * 5000)} == {400}
    assert {status([bare | {"data": data}]) for data in ([], [1], ["a", "b"], [None], [[], "a"])} == {400}
    assert status([good], outputs=[{"name": "other"}]) == status([good], id="a" * 2000) == 400
    assert status([bare | {"parameters": {"shared_memory_region": "a"}}]) == 501
    assert status([good], parameters={"request_type": "context_only"}) == 501
    assert post(echo_server, "ensemble/generate", TEXT | {"draft_acceptance_threshold": 1})[0] == 501
    assert post(echo_server, "ensemble/generate_stream", TEXT | {"top_k": -1})[0] == 400
    assert post(echo_server, "ensemble/generate", TEXT | dict.fromkeys(map(str, range(1024)), 1))[0] == 400
    assert post(echo_server, "ensemble/versions/2/generate", TEXT)[0] == 404


SCALARS = st.sampled_from(
    [0, 1, 2, 5, -1, 511, 512, 2**31 - 1, 2**64 - 1, 0.5, 1e38, -1e300, True, False, "", "a", "json"]
)
USUAL = {"tensorrt_llm": IDS, "preprocessing": {"QUERY": "a"}}
USUAL |= {"postprocessing": {"TOKENS_BATCH": 5, "SEQUENCE_LENGTH": 1}}


@pytest.mark.parametrize("model", MODELS[1:])
@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_no_input_is_the_servers_fault(echo_server, model, data):
    # The fake engine makes one sequence, with no logits, and its seeds script faults.
    unfit = ("seed", "max_tokens", "num_return_sequences", "beam_width", "return_generation_logits")
    unfit += ("return_context_logits",)
    names = [name for name, port in standard_catalogue().models[model].inputs.items() if port.meaning not in unfit]
    values = data.draw(st.dictionaries(st.sampled_from(names), SCALARS | st.lists(SCALARS, max_size=4), max_size=3))
    with contextlib.closing(echo_server.http(f"/v2/models/{model}/generate", USUAL.get(model, TEXT) | values)) as reply:
        assert reply.status in (200, 400), reply.read()
