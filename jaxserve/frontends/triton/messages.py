"""Triton's protobuf messages, in a pool of their own: tritonclient puts the same names in protobuf's default pool."""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

POOL = descriptor_pool.DescriptorPool()
_COMPILED = resources.files(__package__).joinpath("messages.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_COMPILED).file:
    POOL.Add(_file)

SERVICE = POOL.FindServiceByName("inference.GRPCInferenceService")
_TYPES = POOL.FindEnumTypeByName("inference.DataType")


def message(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))


def datatype_of(number: int) -> str:
    """A configuration's `data_type`, as requests spell it."""
    name = _TYPES.values_by_number.get(number, _TYPES.values[0]).name.removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def config_type(datatype: str) -> str:
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
