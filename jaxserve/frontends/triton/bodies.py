"""The bodies of `infer` and `generate`, in and out."""

import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.frontends import bodies
from jaxserve.frontends.triton import tensors
from jaxserve.frontends.triton.calls import Call, Outputs, read_call, refuse_extensions, refuse_input
from jaxserve.frontends.triton.models import Model, Port
from jaxserve.frontends.triton.schema import is_feature, meaning_of
from jaxserve.frontends.triton.tensors import DATATYPES, Tensor

JSON_LENGTH = "Inference-Header-Content-Length"  # of a body in which raw tensors follow the JSON
_MAX_KEYS = 1024
_MATRICES = ("lora_weights", "lora_config", "prompt_embedding_table", "image_input", "image_bytes_input")

type Parameters = dict[str, bool | int | float | str]


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: Parameters = {}


class _Output(msgspec.Struct):
    name: str
    parameters: Parameters = {}


class _Infer(msgspec.Struct):
    inputs: list[_Input]
    id: str = ""
    outputs: list[_Output] = []
    parameters: Parameters = {}


class InferBody:
    def __init__(self, model: Model, raw: bytes, json_length: str | None, check_size: Callable[[int], None]) -> None:
        end = len(raw)
        if json_length is not None:
            number = int(json_length) if json_length.isdecimal() and len(json_length) < 20 else json_length
            check_size(end := checks.integer(JSON_LENGTH, number, 1, len(raw)))
        self._model, self._asked, self._binary = model, bodies.decode(raw[:end], _Infer), raw[end:]
        self.id: str = self._asked.id

    def read(self) -> Call:
        asked = self._asked
        for output in asked.outputs:
            refuse_extensions(output.name, output.parameters)
        return read_call(self._model, self._inputs(), [output.name for output in asked.outputs], asked.parameters)

    def _inputs(self) -> Iterator[Tensor]:
        start = 0
        for given in self._asked.inputs:
            refuse_extensions(given.name, given.parameters)
            name, data = reprlib.repr(given.name), given.data
            if (data is None) != ("binary_data_size" in given.parameters):
                raise InvalidInputError(f"input {name} must have either data or the parameter binary_data_size")
            if data is None:
                field = f"the binary_data_size of input {name}, given the bytes that are left in the body,"
                size = checks.integer(field, given.parameters["binary_data_size"], 0, len(self._binary) - start)
                data, start = self._binary[start : start + size], start + size
            yield Tensor(given.name, given.datatype, given.shape, data)
        if start != len(self._binary):
            raise InvalidInputError(f"the body has {len(self._binary) - start} more bytes than its inputs")

    def reply(self, outputs: Outputs) -> tuple[bytes, list[bytes]]:
        """The JSON, and the raw tensors that follow it."""
        usual = self._asked.parameters.get("binary_data_output", False)
        binary = {output.name: output.parameters.get("binary_data", usual) for output in self._asked.outputs}
        listed, raw = [], []
        for name, array in outputs.items():
            entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
            if binary.get(name, usual):
                raw.append(tensors.to_bytes(array))
                entry["parameters"] = {"binary_data_size": len(raw[-1])}
            else:
                entry["data"] = tensors.to_elements(name, array)
            listed.append(entry)
        return bodies.encode(_heading(self._model, self.id) | {"outputs": listed}), raw


class GenerateBody:
    """A flat object. A key that names an input gives that tensor, and any other a parameter of the request."""

    def __init__(self, model: Model, raw: bytes) -> None:
        self._model, self._fields = model, bodies.decode(raw, dict[str, Any])
        self.id: str = self._fields.pop("id", None) or ""
        if not isinstance(self.id, str):
            checks.refuse("id", "a string", self.id)

    def read(self) -> Call:
        model, nested = self._model, self._fields.pop("parameters", None) or {}
        if not isinstance(nested, dict):
            checks.refuse("parameters", "an object", nested)
        checks.integer("the number of keys", len(self._fields) + len(nested), 0, _MAX_KEYS)
        inputs, parameters = [], {}
        for key, value in [*self._fields.items(), *nested.items()]:
            if value is None:
                continue
            if key in model.inputs:
                inputs.append(_tensor(model.inputs[key], value))
            elif is_feature(meaning := meaning_of(key)) or isinstance(value, list | dict):
                refuse_input(model, key, meaning)
            else:
                parameters[key] = value
        return read_call(model, inputs, (), parameters)

    def reply(self, outputs: Outputs) -> dict[str, Any]:
        flat = {name: tensors.to_elements(name, array) for name, array in outputs.items()}
        return _heading(self._model, self.id) | {name: one[0] if len(one) == 1 else one for name, one in flat.items()}


def _tensor(port: Port, value: Any) -> Tensor:
    """A matrix keeps its lists' shape. Else, as in Triton, the last axis of any size takes the elements."""
    values = tensors.flattened(value) if isinstance(value, list) else [value]
    shape = [abs(size) for size in port.shape]
    if port.meaning in _MATRICES and 1 < len(sizes := _sizes(value)) <= len(shape):
        shape[-len(sizes) :] = sizes
    elif free := [axis for axis, size in enumerate(port.shape) if size == -1]:
        shape[free[-1]] = len(values) // max(math.prod(shape), 1)
    return Tensor(port.name, "FP32" if port.datatype == "BF16" else port.datatype, shape, values)


def _sizes(value: Any) -> list[int]:
    """Of nested lists, as deep as those of a level are all alike."""
    sizes: list[int] = []
    level = [value]
    while level and all(isinstance(one, list) and len(one) == len(level[0]) for one in level) and len(sizes) < 6:
        sizes.append(len(level[0]))
        level = [item for one in level for item in one]
    return sizes


def _heading(model: Model, call_id: str) -> dict[str, Any]:
    return ({"id": call_id} if call_id else {}) | {"model_name": model.name, "model_version": model.version}
