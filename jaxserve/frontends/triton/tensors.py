"""Tensors on the wire, to and from NumPy. A BYTES tensor is an array of `bytes` objects."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxserve import checks
from jaxserve.errors import InvalidInputError
from jaxserve.request import MAX_LOGITS_BYTES

MAX_STRINGS = 1 << 16  # in a tensor
MAX_ELEMENTS = MAX_LOGITS_BYTES // 4  # in a tensor
MAX_JSON_ELEMENTS = 1 << 22  # in a reply's tensor: each becomes a Python object, while no other stream is served
_MAX_RANK = 5

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_ELEMENTS: dict[str, set[type]] = {"b": {bool}, "O": {str, bytes}, "i": {int}, "u": {int}, "f": {int, float}}


class Tensor(NamedTuple):
    """An input as it was sent. `data` is its raw bytes, or its elements in a flat or nested list."""

    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | Sequence[Any]


def to_array(tensor: Tensor) -> np.ndarray:
    name, datatype, shape, data = tensor
    if datatype == "BF16" and isinstance(data, bytes):  # the upper half of an FP32
        return (to_array(tensor._replace(datatype="UINT16")).astype(np.uint32) << 16).view(np.float32)
    dtype = DTYPES[checks.one_of(f"the datatype of input '{name}'", datatype, DTYPES)]
    most = MAX_STRINGS if dtype.kind == "O" else MAX_ELEMENTS
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or math.prod(max(size, 1) for size in shape) > most:
        checks.refuse(f"the shape of input '{name}'", f"sizes of 0 or more, for at most {most} elements", list(shape))
    count = math.prod(shape)
    if not isinstance(data, bytes):
        return _from_elements(tensor, dtype, count).reshape(shape)
    if dtype.kind == "O":
        return strings(_split(tensor, data, count)).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise _disagreement(tensor, f"{count * dtype.itemsize} bytes", len(data))
    return (np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)).reshape(shape)


def size_of(array: np.ndarray) -> int:
    """In bytes. A data URL counts as what its base64 holds."""
    if array.dtype.kind != "O":
        return array.nbytes
    return sum(len(one) * 3 // 4 if one.startswith(b"data:") else len(one) for one in array.flat)


def flattened(values: Sequence[Any]) -> Sequence[Any]:
    for _ in range(_MAX_RANK):
        if not (values and all(isinstance(value, list) for value in values)):
            break
        values = list(itertools.chain.from_iterable(values))
    return values


def _from_elements(tensor: Tensor, dtype: np.dtype, count: int) -> np.ndarray:
    values = flattened(tensor.data)
    if len(values) != count:
        raise _disagreement(tensor, f"{count} elements", len(values))
    field = f"each element of input '{tensor.name}'"
    if wrong := set(map(type, values)) - _ELEMENTS[dtype.kind]:
        checks.refuse(field, tensor.datatype, next(value for value in values if type(value) in wrong))
    if dtype.kind == "O":
        return strings(values)
    try:
        with np.errstate(over="raise"):
            return np.array(values, dtype)
    except (OverflowError, FloatingPointError):
        raise InvalidInputError(f"{field} must be within the range of {tensor.datatype}") from None


def _split(tensor: Tensor, data: bytes, count: int) -> list[bytes]:
    """Each element has its length in four bytes before it."""
    elements, end = [], 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        elements.append(data[start:end])
    if end != len(data):
        raise _disagreement(tensor, f"{count} strings, each after its length", f"{len(data)} bytes that are not")
    return elements


def _disagreement(tensor: Tensor, wanted: str, got: object) -> InvalidInputError:
    return InvalidInputError(
        f"input '{tensor.name}' is {tensor.datatype} of shape {list(tensor.shape)}, so it must have {wanted}, got {got}"
    )


def strings(values: Sequence[str | bytes]) -> np.ndarray:
    return np.array([value.encode() if isinstance(value, str) else value for value in values], object)


def to_bytes(array: np.ndarray) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    return b"".join([len(element).to_bytes(4, "little") + element for element in array.flat])


def to_elements(name: str, array: np.ndarray) -> list[Any]:
    """Flat, for JSON."""
    if array.size > MAX_JSON_ELEMENTS:
        raise InvalidInputError(
            f"output '{name}' has {array.size} elements, and JSON may hold {MAX_JSON_ELEMENTS}: "
            "ask for it as binary data, or over gRPC"
        )
    return [element.decode() for element in array.flat] if array.dtype.kind == "O" else array.ravel().tolist()


def stacked(name: str, parts: Sequence[Any], padding: float, dtype: Any) -> np.ndarray:
    """One array with the parts along a new first axis, each padded to the largest."""
    arrays = [np.asarray(part, dtype) for part in parts]
    if len(arrays) == 1:
        return arrays[0][None]
    shape = (len(arrays), *map(max, zip(*(array.shape for array in arrays), strict=True)))
    check_size(name, shape)
    whole = np.full(shape, padding, dtype)
    for number, array in enumerate(arrays):
        whole[number][tuple(map(slice, array.shape))] = array
    return whole


def check_size(name: str, shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise InvalidInputError(f"{name} would have the shape {list(shape)}, which is over {MAX_ELEMENTS} elements")
