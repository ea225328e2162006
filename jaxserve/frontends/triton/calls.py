"""One inference request, whichever transport it came by, checked against its model's tensors."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.frontends.errors import UnsupportedError
from jaxserve.frontends.triton import tensors
from jaxserve.frontends.triton.models import Model, Port
from jaxserve.frontends.triton.schema import FORMS, MEDIA, REQUIRED, SOURCES, is_feature, meaning_of, missing_feature
from jaxserve.frontends.triton.tensors import DTYPES, Tensor

type Row = dict[str, Any]  # a batch row's inputs by meaning: a plain value, a list of strings or an array
type Outputs = dict[str, np.ndarray]

# Releases of the back end differ in their integers' widths, so any type that holds the same kind of value is taken.
_KINDS = {"b": "b", "O": "O", "i": "iu", "u": "iu", "f": "fiu"}
_OTHER_KINDS = {"early_stopping": "iu", "wav": "O"}


@dataclass(frozen=True, kw_only=True)
class Call:
    model: Model
    rows: list[Row]
    given: list[Port]  # the inputs that were sent
    wanted: list[Port]  # the outputs to send
    named: frozenset[str]  # the meanings of those that were asked for by name
    priority: int
    request_type: Any  # `phases` checks it
    media_bytes: int
    other_bytes: int

    def spelt(self, field: str) -> str:
        """The caller's name for a meaning, or for a field of the library's."""
        meanings, ports = SOURCES.get(field, (field,)), (*self.given, *self.model.inputs.values())
        return next((port.name for port in ports if port.meaning in meanings), field)

    def select(self, outputs: Outputs) -> Outputs:
        """From meanings to the model's own names and types."""
        return {port.name: _as_declared(outputs[port.meaning], port) for port in self.wanted if port.meaning in outputs}


def read_call(model: Model, inputs: Iterable[Tensor], outputs: Sequence[str], parameters: Mapping[str, Any]) -> Call:
    for name in outputs:
        if name not in model.outputs:
            raise InvalidInputError(f"unexpected inference output {reprlib.repr(name)} for model '{model.name}'")
    wanted = [model.outputs[name] for name in dict.fromkeys(outputs)]
    given = _arrays(model, inputs)
    sizes = {meaning: tensors.size_of(array) for meaning, (_, array) in given.items()}
    media_bytes = sum(sizes.pop(meaning, 0) for meaning in MEDIA)
    return Call(
        model=model,
        rows=_rows(model, given),
        given=[port for port, _ in given.values()],
        wanted=wanted or list(model.outputs.values()),
        named=frozenset(port.meaning for port in wanted),
        priority=_priority(model, parameters),
        request_type=parameters.get("request_type", "context_and_generation"),
        media_bytes=media_bytes,
        other_bytes=sum(sizes.values()),
    )


def refuse_extensions(name: str, parameters: Iterable[str]) -> None:
    """Those parameters of a tensor that would change where its data is, or what it means."""
    for key in parameters:
        if key.startswith("shared_memory") or key == "classification":
            raise UnsupportedError(f"{reprlib.repr(name)} has {key[:32]}, an extension that jaxserve does not have")


def refuse_input(model: Model, name: str, meaning: str) -> NoReturn:
    if feature := missing_feature(meaning):
        raise UnsupportedError(f"input {reprlib.repr(name)} is not supported: jaxserve has no {feature}")
    if name in model.inputs:
        raise UnsupportedError(f"input '{name}' is not supported: the code of model '{model.name}' is not run")
    raise InvalidInputError(f"unexpected inference input {reprlib.repr(name)} for model '{model.name}'")


def _arrays(model: Model, inputs: Iterable[Tensor]) -> dict[str, tuple[Port, np.ndarray]]:
    """By meaning."""
    given: dict[str, tuple[Port, np.ndarray]] = {}
    for tensor in inputs:
        port = model.inputs.get(tensor.name)
        meaning = port.meaning if port else meaning_of(tensor.name)
        if 0 in tensor.shape and is_feature(meaning):  # as preprocessing gives for a feature that is off
            continue
        if port is None or meaning not in FORMS:
            refuse_input(model, tensor.name, meaning)
        if meaning in given:
            raise InvalidInputError(f"inputs '{given[meaning][0].name}' and '{port.name}' give the same thing twice")
        given[meaning] = port, _array(model, port, tensor)
    return given


def _rows(model: Model, given: dict[str, tuple[Port, np.ndarray]]) -> list[Row]:
    sizes = sorted({len(array) for _, array in given.values()}) or [1]
    if len(sizes) > 1:
        raise InvalidInputError(f"the inputs must have one batch size, got {' and '.join(map(str, sizes))}")
    rows: list[Row] = [{} for _ in range(checks.integer("the batch size", sizes[0], 1, model.max_batch_size or 1))]
    for meaning, (port, array) in given.items():
        if array.size:
            for row, value in zip(rows, array, strict=True):
                row[meaning] = _value(port, value)
    if not rows[0].get("stop"):
        for meaning in REQUIRED[model.role]:
            if meaning not in (given if model.role == "postprocessing" else rows[0]):
                raise InvalidInputError(f"model '{model.name}' needs the input '{model.input_name(meaning)}'")
    return rows


def _array(model: Model, port: Port, tensor: Tensor) -> np.ndarray:
    """With a batch axis, whether the model has one or not."""
    array, usual = tensors.to_array(tensor), FORMS[port.meaning].datatype
    if array.dtype.kind not in _KINDS[DTYPES[usual].kind] + _OTHER_KINDS.get(port.meaning, ""):
        checks.refuse(f"the datatype of input '{port.name}'", usual, tensor.datatype)
    shape = port.shape
    if port.meaning == "lora_config":  # TensorRT-LLM's converter writes a column more than its configurations declare
        shape = (*shape[:-1], -1)
    if array.ndim != len(shape) or any(size not in (-1, got) for size, got in zip(shape, array.shape, strict=True)):
        checks.refuse(f"the shape of input '{port.name}'", str(list(port.shape)), list(array.shape))
    return array if model.max_batch_size else array[None]


def _value(port: Port, array: np.ndarray) -> Any:
    datatype, dims = FORMS[port.meaning]
    if is_file := port.meaning == "wav" and np.asarray(array).dtype.kind == "O":
        dims = (1,)
    if dims == (1,) and np.size(array) != 1:
        raise InvalidInputError(f"input '{port.name}' must have one element for each batch row, got {np.size(array)}")
    if is_file:
        return array.item()
    if datatype == "BYTES":
        try:
            texts = [element.decode() for element in np.asarray(array, object).flat]
        except UnicodeDecodeError:
            raise InvalidInputError(f"input '{port.name}' must be UTF-8") from None
        return texts[0] if dims == (1,) else texts
    if dims == (1,):
        return array.item()
    if port.meaning == "image_input" and array.ndim == 3:  # older configurations take one image
        array = array[None]
    if array.ndim != len(dims):
        checks.refuse(f"each batch row of input '{port.name}'", f"of shape {list(dims)}", list(array.shape))
    return array


def _priority(model: Model, parameters: Mapping[str, Any]) -> int:
    """Triton's levels count from 1, which runs first. Its default level ranks with the other protocols' requests."""
    habits, level = model.habits, checks.integer("priority", parameters.get("priority", 0), 0, 2**64 - 1)
    return level - habits.default_priority_level if 1 <= level <= habits.priority_levels else 0


def _as_declared(array: np.ndarray, port: Port) -> np.ndarray:
    dtype = DTYPES.get(port.datatype, array.dtype)
    return array.astype(dtype) if dtype != array.dtype and array.dtype.kind in _KINDS[dtype.kind] else array
