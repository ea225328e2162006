"""The gRPC service through a real client and server, over an engine that repeats each prompt."""

import math
import subprocess
import sys

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import jaxserve
from jaxserve.text.tokenizer import load_tokenizer
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceStub
from tests.server.fake_engine import EOS, FAIL, HOLD, VOCAB_SIZE
from tests.server.harness import PATIENCE, ROOT, ask, environment, eventually, fails, tokens

MAX_MODEL_LEN = 100_000  # of echo_server
HELLO = [pb.ChatMessage(role="user", content="hello")]


@pytest.fixture
def server(echo_server):
    return echo_server


@pytest.fixture(scope="module")
def tokenizer(_echo_server):
    return load_tokenizer(_echo_server.folder)


def test_text_ids_and_messages_are_all_prompts(server, tokenizer):
    ids = tokenizer.encode("the time of day")
    by_text = server.stub.Generate(ask("the time of day", max_tokens=len(ids)))
    assert by_text == server.stub.Generate(ask(ids, max_tokens=len(ids)))
    assert by_text.num_prompt_tokens == len(ids)
    assert by_text.outputs == [pb.CompletionOutput(text="the time of day", token_ids=ids, finish_reason="length")]

    chat = tokenizer.encode_chat([{"role": "user", "content": "hello"}])
    request = pb.GenerateRequest(messages=HELLO, sampling_params=pb.SamplingParams(max_tokens=len(chat)))
    assert tokens([server.stub.Generate(request)]) == chat


def test_an_unset_parameter_has_the_librarys_default(server):
    assert len(tokens([server.stub.Generate(pb.GenerateRequest(prompt="a"))])) == jaxserve.SamplingParams().max_tokens


def test_the_protocol_has_every_sampling_parameter():
    assert set(pb.SamplingParams.DESCRIPTOR.fields_by_name) == set(jaxserve.SamplingParams.__dataclass_fields__)


def test_a_stream_joins_to_the_whole_answer(server):
    request = ask("5 € for 日本 🙂", max_tokens=60, logprobs=1, seed=2**64 - 1, logit_bias={3: 1.5})
    whole = server.stub.Generate(request).outputs[0]
    parts = [response.outputs[0] for response in server.stub.GenerateStream(request)]
    assert "".join(part.text for part in parts) == whole.text
    assert whole.text.startswith("5 € for 日本 🙂")
    assert [scores for part in parts for scores in part.logprobs] == list(whole.logprobs)
    assert [part.finish_reason for part in parts] == [""] * (len(parts) - 1) + ["length"]
    assert parts[-1].cumulative_logprob == whole.cumulative_logprob == -8.0 * 60


def test_logprobs_hold_the_chosen_token_and_the_likeliest(server, tokenizer):
    (position,) = server.stub.Generate(ask([70], max_tokens=1, logprobs=1)).outputs[0].logprobs
    assert dict(position.by_token_id) == {
        70: pb.Logprob(logprob=-8.0, rank=30, decoded_token=tokenizer.token_text(70)),
        101: pb.Logprob(logprob=-0.25, rank=1, decoded_token=tokenizer.token_text(101)),
    }


def test_each_way_to_stop_is_named(server):
    by_text = server.stub.Generate(ask("one two three", stop=["wo th"], max_tokens=90_000)).outputs[0]
    assert (by_text.text, by_text.finish_reason, by_text.stop_string) == ("one t", "stop", "wo th")
    by_id = server.stub.Generate(ask([9, 0, 8], stop_token_ids=[0])).outputs[0]
    assert (by_id.token_ids, by_id.WhichOneof("stop_reason"), by_id.stop_token_id) == ([9, 0], "stop_token_id", 0)
    by_model = server.stub.Generate(ask([9, EOS])).outputs[0]
    assert (by_model.finish_reason, by_model.WhichOneof("stop_reason")) == ("stop", None)


def test_tokenize_and_detokenize(server, tokenizer):
    def tokenize(**fields):
        return list(server.stub.Tokenize(pb.TokenizeRequest(**fields)).token_ids)

    def detokenize(**fields):
        return server.stub.Detokenize(pb.DetokenizeRequest(**fields)).text

    ids = tokenize(prompt="the 日本")
    assert ids == tokenizer.encode("the 日本")
    assert tokenize(prompt="the 日本", add_special_tokens=False) == ids[1:]
    assert detokenize(token_ids=ids) == "the 日本"
    assert detokenize(token_ids=ids, skip_special_tokens=False) == "<s>the 日本"
    assert detokenize() == ""
    assert detokenize(token_ids=tokenize(messages=HELLO)) == "user: hello\nassistant:"
    assert detokenize(token_ids=tokenize(messages=HELLO, add_generation_prompt=False)) == "user: hello\n"


def test_info_gives_the_model_the_limits_and_the_load(server):
    stream = server.held_stream()
    info = server.stub.Info(pb.InfoRequest())
    stream.cancel()
    assert (info.version, info.model, info.eos_token_ids) == (jaxserve.__version__, str(server.folder), [EOS])
    assert (info.max_model_len, info.max_queued_requests, info.max_request_bytes) == (MAX_MODEL_LEN, 4096, 4 << 20)
    assert (info.stats.running_requests, info.stats.total_pages - info.stats.free_pages) == (1, 1)
    assert info.device == "fake, with 0.5 of the card"  # the engine's process saw --gpu-memory-utilization


def test_health_and_reflection(server):
    health = health_pb2_grpc.HealthStub(server.channel)
    for service in ("", "jaxserve.v1.Inference"):
        status = health.Check(health_pb2.HealthCheckRequest(service=service)).status
        assert status == health_pb2.HealthCheckResponse.SERVING
    database = ProtoReflectionDescriptorDatabase(server.channel)
    assert {"jaxserve.v1.Inference", "grpc.health.v1.Health"} <= set(database.get_services())
    (service,) = database.FindFileContainingSymbol("jaxserve.v1.Inference").service
    assert [method.name for method in service.method] == [
        "Generate",
        "GenerateStream",
        "Tokenize",
        "Detokenize",
        "Info",
    ]


BAD_CALLS = {
    "no prompt": ("Generate", ask(""), "prompt, prompt_token_ids and messages .* none"),
    "two prompts": ("Generate", pb.GenerateRequest(prompt="a", messages=HELLO), "got prompt and messages"),
    "negative id": ("Generate", ask([5, -1]), "prompt_token_ids .* -1"),
    "id past the vocabulary": ("GenerateStream", ask([VOCAB_SIZE]), "prompt_token_ids .* 512"),
    "NaN": ("Generate", ask(temperature=math.nan), "temperature"),
    "zero that was set": ("Generate", ask(top_p=0), "top_p"),
    "negative length": ("Generate", ask(max_tokens=-1), "max_tokens"),
    "bias past the vocabulary": ("Generate", ask(logit_bias={VOCAB_SIZE: 1}), "logit_bias"),
    "empty stop": ("Generate", ask(stop=[""]), "stop"),
    "long stop": ("Generate", ask(stop=["日\r\n" * 9000]), "stop"),
    "many stop ids": ("Generate", ask(stop_token_ids=[5] * 10**6), "stop_token_ids"),
    "empty salt": ("Generate", pb.GenerateRequest(messages=HELLO, cache_salt=""), "cache_salt"),
    "unknown role": ("Generate", pb.GenerateRequest(messages=[{"role": "x", "content": "a"}]), "messages"),
    "many messages": ("Generate", pb.GenerateRequest(messages=HELLO * 8193), "messages .* at most 8192"),
    "long messages": (
        "Generate",
        pb.GenerateRequest(messages=[{"role": "user", "content": "z" * MAX_MODEL_LEN}]),
        "messages have .* max_model_len",
    ),
    "long text": ("Generate", ask("z " * MAX_MODEL_LEN), "prompt has .* max_model_len"),
    "over the size": ("Generate", ask("z" * (4 << 20)), "max_request_bytes .* prompt"),
    "far over the size": ("Tokenize", pb.TokenizeRequest(prompt="z" * (60 << 20)), "max_request_bytes .* prompt"),
    "unknown field": ("Generate", pb.GenerateRequest.FromString(b"\x0a\x01a\xa0\x06\x01"), "100 of GenerateRequest"),
    "unknown parameter": (
        "Generate",
        pb.GenerateRequest(prompt="a", sampling_params=pb.SamplingParams.FromString(b"\xa0\x06\x01")),
        "100 of SamplingParams",
    ),
    "text and messages": ("Tokenize", pb.TokenizeRequest(prompt="a", messages=HELLO), "messages .* prompt"),
    "option for messages": ("Tokenize", pb.TokenizeRequest(add_generation_prompt=True), "add_generation_prompt"),
    "detokenize below 0": ("Detokenize", pb.DetokenizeRequest(token_ids=[-1]), "token_ids"),
    "detokenize past the end": ("Detokenize", pb.DetokenizeRequest(token_ids=[VOCAB_SIZE]), "token_ids"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_input_names_its_field_and_harms_no_other_call(server, case):
    method, request, detail = BAD_CALLS[case]
    bystander = server.held_stream()
    with fails("INVALID_ARGUMENT", detail):
        answer = getattr(server.stub, method)(request, timeout=PATIENCE)
        list(answer)
    assert server.stats().running_requests == 1
    assert bystander.cancel()


@pytest.mark.parametrize("raw", [b"\xff\xff\xff", b"\x0a\x02\xc3\x28"], ids=["not protobuf", "not UTF-8"])
def test_a_malformed_message_is_the_callers_fault(server, raw):
    with fails("INVALID_ARGUMENT", "GenerateRequest"):
        server.channel.unary_unary("/jaxserve.v1.Inference/Generate")(raw)


def test_the_context_limit(server):
    assert len(tokens([server.stub.Generate(ask([5] * (MAX_MODEL_LEN - 1)))])) == 1
    for length in (MAX_MODEL_LEN, MAX_MODEL_LEN + 1):
        with fails("INVALID_ARGUMENT", f"prompt_token_ids has {length} tokens"):
            server.stub.Generate(ask([5] * length))


def test_calls_are_served_while_a_huge_prompt_is_tokenised(server):
    huge = server.stub.Generate.future(ask("some words " * 150_000))
    served = 0
    while not huge.done():
        server.stub.Generate(ask("a", max_tokens=1))
        served += 1
    with fails("INVALID_ARGUMENT", "max_model_len"):
        huge.result()
    assert served > 20  # a front end that tokenised in its event loop would answer only while the prompt was sent


def test_a_request_that_fails_does_so_alone_and_after_its_tokens(server):
    bystander = server.held_stream()
    stream = server.stub.GenerateStream(ask(seed=FAIL))
    assert tokens([next(stream)]) == [5]
    with fails("INTERNAL", "NaN"):
        next(stream)
    with fails("INTERNAL", "NaN"):
        server.stub.Generate(ask(seed=FAIL))
    assert bystander.cancel()


@pytest.mark.parametrize("how", ["cancel", "disconnect", "unary cancel"])
def test_a_caller_that_leaves_frees_its_pages(server, how):
    channel = server.connect()
    stub = InferenceStub(channel)
    call = stub.Generate.future(ask(seed=HOLD)) if how == "unary cancel" else server.held_stream(stub)
    eventually(lambda: server.stats().running_requests == 1)
    channel.close() if how == "disconnect" else call.cancel()
    server.wait_until_idle()


def test_a_passed_deadline_frees_its_pages(server):
    with fails("DEADLINE_EXCEEDED"):
        server.stub.Generate(ask(seed=HOLD), timeout=0.3)
    server.wait_until_idle()


def test_a_reader_that_falls_behind_is_cut_off(server):
    stub = InferenceStub(server.connect(("grpc.http2.bdp_probe", 0)))  # keeps gRPC's own buffer small
    stream = stub.GenerateStream(ask(max_tokens=90_000, logprobs=5))
    received = tokens([next(stream)])
    server.wait_until_idle()
    with fails("RESOURCE_EXHAUSTED", "behind"):
        for response in stream:
            received += tokens([response])
    assert len(received) >= server.stub.Info(pb.InfoRequest()).max_buffered_tokens
    assert received == ([5, 6, 7] * len(received))[: len(received)]


def test_a_whole_answer_may_be_longer_than_a_streams_buffer(server):
    assert len(tokens([server.stub.Generate(ask(max_tokens=4200))])) == 4200


def test_a_burst_of_calls_is_queued_and_each_gets_its_own_answer(server):
    prompts = [[2 + index // 500, 2 + index % 500] for index in range(3500)]
    (front_end,) = server.children("front_end_process")
    server.stats()  # connects
    front_end.suspend()  # so that the calls reach it all at once
    try:
        calls = [server.stub.Generate.future(ask(prompt, max_tokens=2), timeout=PATIENCE) for prompt in prompts]
    finally:
        front_end.resume()
    assert [tokens([call.result()]) for call in calls] == prompts


def test_the_example_client(server):
    command = [sys.executable, ROOT / "examples/grpc_client.py", "hi", "--address", server.address]
    done = subprocess.run(command, env=environment(fake=False), capture_output=True, text=True, check=True)
    assert done.stdout.startswith("user: hi\nassistant:")


def test_the_stubs_are_those_of_the_proto(tmp_path):
    protoc = pytest.importorskip("grpc_tools.protoc")
    from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

    out = tmp_path / "set"
    assert protoc.main(["protoc", f"-I{ROOT / 'protos'}", f"-o{out}", "jaxserve/v1/inference.proto"]) == 0
    (compiled,) = FileDescriptorSet.FromString(out.read_bytes()).file
    for message in compiled.message_type:
        for field in [*message.field, *(field for entry in message.nested_type for field in entry.field)]:
            field.ClearField("json_name")
    assert compiled == FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
