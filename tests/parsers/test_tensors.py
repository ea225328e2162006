"""Triton's tensors: what its own client encodes is read back exactly, and anything else is read or refused."""

import contextlib
import json

import ml_dtypes
import numpy as np
import tritonclient.grpc
import tritonclient.http
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tritonclient.grpc import service_pb2
from tritonclient.utils import deserialize_bytes_tensor, np_to_triton_dtype

from jaxserve.errors import InvalidInputError
from jaxserve.frontends.triton import bodies, rpcs, tensors, words
from jaxserve.frontends.triton.calls import read_call
from jaxserve.frontends.triton.messages import message
from jaxserve.frontends.triton.models import standard_catalogue
from tests.conftest import examples
from tests.parsers.inputs import EDGES, damaged, edited, value_or, values

MODELS = standard_catalogue().models
SHAPES = arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=3)
# The field of InferTensorContents for each type, as the protocol's definition gives it.
CONTENTS = {"?": "bool", "i1": "int", "i2": "int", "i4": "int", "i8": "int64", "u1": "uint", "u2": "uint", "u4": "uint"}
CONTENTS |= {"u8": "uint64", "f4": "fp32", "f8": "fp64", "O": "bytes"}
CALL = {
    "input_ids": np.int32([[5, 6, 7]]),
    "request_output_len": np.int32([[4]]),
    "temperature": np.float32([[0.5]]),
    "streaming": np.array([[True]]),
    "stop_words_list": np.int32([[[5, 6], [2, -1]]]),
}
CALLS = {"tensorrt_llm": CALL, "ensemble": {"text_input": np.array([["é a"]], object), "max_tokens": np.int32([[4]])}}


def any_array(kinds, *, for_json=False):
    def of(kind):
        if kind == "O":
            return arrays.arrays(object, SHAPES, elements=st.text().map(str.encode) if for_json else st.binary())
        finite = {"allow_nan": False, "allow_infinity": False} if for_json else None
        return arrays.arrays(np.dtype(kind), SHAPES, elements=finite)

    return st.sampled_from(kinds).flatmap(of)


def inputs_of(module, named, **encoding):
    made = [module.InferInput(name, list(one.shape), np_to_triton_dtype(one.dtype)) for name, one in named.items()]
    return [given.set_data_from_numpy(one, **encoding) for given, one in zip(made, named.values(), strict=True)]


def over_http(inputs):
    body, json_length = tritonclient.http.InferenceServerClient.generate_request_body(inputs)
    return body, json_length and str(json_length)


def over_grpc(named, *, typed=False):
    request = service_pb2.ModelInferRequest()
    for given_input, array in zip(inputs_of(tritonclient.grpc, named), named.values(), strict=True):
        request.inputs.append(given_input._get_tensor())
        if typed:
            field = next(name for kind, name in CONTENTS.items() if np.dtype(kind) == array.dtype)
            listed = [one.encode() if isinstance(one, str) else one for one in array.ravel().tolist()]
            getattr(request.inputs[-1].contents, f"{field}_contents").extend(listed)
        else:
            request.raw_input_contents.append(given_input._get_content())
    return request.SerializeToString()


def infer_body(raw, json_length, model="ensemble"):
    return bodies.InferBody(MODELS[model], raw, json_length, lambda size: None)


def grpc_inputs(raw):
    return rpcs._inputs(message("ModelInferRequest").FromString(raw))


def assert_read_back(read, sent):
    for tensor, array in zip(read, sent, strict=True):
        ours = tensors.to_array(tensor)
        assert ours.dtype == array.dtype
        np.testing.assert_array_equal(ours, array, strict=True)


@examples(50)
@given(any_array([*CONTENTS, "f2"]), any_array([*CONTENTS, "f2"], for_json=True), any_array([*CONTENTS, "f2"]))
def test_binary_and_json_inputs_share_a_body(first, second, third):
    inputs = inputs_of(tritonclient.http, {"a": first, "c": third})
    inputs.insert(1, *inputs_of(tritonclient.http, {"b": second}, binary_data=False))
    assert_read_back(infer_body(*over_http(inputs))._inputs(), [first, second, third])


@examples(30)
@given(any_array(["?", "i8", "u8", "f4", "O"], for_json=True))
def test_json_data_may_be_nested(array):
    entry = {"name": "a", "datatype": np_to_triton_dtype(array.dtype), "shape": array.shape, "data": array.tolist()}
    raw = json.dumps({"inputs": [entry]}, default=bytes.decode).encode()
    assert_read_back(infer_body(raw, None)._inputs(), [array])


@examples(50)
@given(any_array(list(CONTENTS)), any_array(list(CONTENTS)), st.booleans())
def test_grpc_contents_may_be_raw_or_typed(first, second, typed):
    assert_read_back(grpc_inputs(over_grpc({"a": first, "b": second}, typed=typed)), [first, second])


def test_every_bfloat16_is_widened_exactly():
    every = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    ours = tensors.to_array(tensors.Tensor("a", "BF16", [2**16], every.tobytes()))
    np.testing.assert_array_equal(ours, every.astype(np.float32), strict=True)


@examples(20)
@given(st.lists(st.binary(), min_size=1))
def test_the_client_reads_the_strings_that_we_write(strings):
    assert deserialize_bytes_tensor(tensors.to_bytes(tensors.strings(strings))).tolist() == strings


@examples(150)
@given(
    st.sampled_from([*tensors.DTYPES, "BF16", ""]),
    st.lists(st.integers(0, 2) | st.sampled_from(EDGES), max_size=6),
    st.binary(max_size=16) | st.lists(values.filter(lambda one: "\\ud800" not in repr(one)), max_size=4),
)
def test_any_declared_shape_costs_only_what_was_sent(datatype, shape, data):
    with value_or(InvalidInputError):
        assert list(tensors.to_array(tensors.Tensor("a", datatype, shape, data)).shape) == shape


@examples(120)
@given(st.sampled_from(list(CALLS)), st.sampled_from(["binary", "json", "generate"]), st.data())
def test_any_http_body_is_a_call_or_is_refused(model, form, data):
    raw, json_length = over_http(inputs_of(tritonclient.http, CALLS[model], binary_data=form == "binary"))
    if form == "binary":
        json_length = data.draw(st.sampled_from([json_length] * 6 + ["0", "-1", "٣", "9" * 30]))
        raw = data.draw(damaged(raw[::-1], within=60))[::-1]
    elif form == "json":
        raw = json.dumps(data.draw(edited(json.loads(raw), ["id", "outputs", "parameters"]))).encode()
    else:
        flat = {name: array.tolist() for name, array in CALLS[model].items()}
        raw = json.dumps(data.draw(edited(flat, ["id", "parameters", *MODELS[model].inputs]))).encode()
    with value_or(InvalidInputError):
        body = bodies.GenerateBody(MODELS[model], raw) if form == "generate" else infer_body(raw, json_length, model)
        assert len(body.read().rows) >= 1


@examples(80)
@given(st.sampled_from(list(CALLS)), st.booleans(), st.data())
def test_any_grpc_message_is_a_call_or_is_refused(model, typed, data):
    raw = bytearray(over_grpc(CALLS[model], typed=typed))
    for at, byte in data.draw(st.lists(st.tuples(st.integers(0, len(raw) - 1), st.integers(0, 255)), max_size=2)):
        raw[at] = byte
    with value_or(InvalidInputError), contextlib.suppress(DecodeError):
        assert len(read_call(MODELS[model], grpc_inputs(bytes(raw)), (), {}).rows) >= 1


@examples(40)
@given(st.lists(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=3), max_size=4), min_size=1, max_size=3))
def test_word_lists_have_the_back_ends_layout(batch):
    width = max(1, *(sum(map(len, listed)) for listed in batch))
    for listed, ours in zip(batch, words.packed(batch), strict=True):
        ids = [token for word in listed for token in word]
        ends = [sum(map(len, listed[: count + 1])) for count in range(len(listed))]
        theirs = [ids + [0] * (width - len(ids)), ends + [-1] * (width - len(ends))]
        assert ours.tolist() == theirs
        assert words.read_words(None, {"stop_words_list": np.array(theirs)}, "stop_words", 100) == listed


@examples(60)
@given(
    arrays.arrays(
        np.int64,
        st.tuples(st.sampled_from([2, 2, 1, 3]), st.integers(1, 4)),
        elements=st.integers(-1, 4) | st.just(2**62),
    )
)
def test_any_word_list_gives_a_start_of_its_ids_or_is_refused(tensor):
    with value_or(InvalidInputError):
        ids = [token for word in words.read_words(None, {"bad_words_list": tensor}, "bad_words", 4) for token in word]
        assert ids == tensor[0, : max(0, *tensor[1])].tolist() and set(ids) <= {0, 1, 2, 3}
