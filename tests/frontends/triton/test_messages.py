from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from jaxserve.frontends.triton import messages

ROOT = Path(__file__).parents[3]
COMPILED = FileDescriptorSet.FromString((ROOT / "jaxserve/frontends/triton/messages.binpb").read_bytes())


def described(field):
    kind = field.message_type or field.enum_type
    values = {value.name: value.number for value in field.enum_type.values} if field.enum_type else None
    return field.number, field.type, field.is_repeated, field.has_presence, kind and kind.full_name, values


def test_every_field_and_method_is_as_tritonclient_has_it():
    from tritonclient.grpc import service_pb2  # here, so that the next test runs with grpcio-tools alone

    theirs = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    pending = []
    for method in messages.SERVICE.methods:
        other = theirs.methods_by_name[method.name]
        assert (method.client_streaming, method.server_streaming) == (other.client_streaming, other.server_streaming)
        pending += [(method.input_type, other.input_type), (method.output_type, other.output_type)]
    while pending:
        ours, other = pending.pop()
        assert ours.full_name == other.full_name and ours.file.pool is not other.file.pool
        for field in ours.fields:
            assert described(field) == described(other.fields_by_name[field.name]), field.full_name
            if field.message_type:
                pending.append((field.message_type, other.fields_by_name[field.name].message_type))


def test_the_compiled_messages_are_those_of_the_protos(tmp_path):
    protoc = pytest.importorskip("grpc_tools.protoc")
    flags = f"-I{ROOT / 'protos'}", "--include_imports", f"-o{tmp_path / 'set'}"
    assert protoc.main(["protoc", *flags, "jaxserve/frontends/triton/service.proto"]) == 0
    assert FileDescriptorSet.FromString((tmp_path / "set").read_bytes()) == COMPILED
